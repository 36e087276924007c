//! Lays out a buffer that the caller owns.

pub(crate) const CACHE_LINE: usize = 64;

/// Allocates regions of a buffer, each aligned to a cache line. With a null buffer it only measures.
pub(crate) struct BumpAllocator {
    start: *mut u8,
    used_bytes: usize,
}

impl BumpAllocator {
    pub fn new(buffer: *mut u8) -> Self {
        Self { start: buffer.wrapping_add(buffer.addr().wrapping_neg() % CACHE_LINE), used_bytes: 0 }
    }

    pub fn allocate<T>(&mut self, count: usize) -> *mut T {
        let region = self.start.wrapping_add(self.used_bytes);
        self.used_bytes = self.used_bytes.saturating_add(
            count.saturating_mul(size_of::<T>()).saturating_add(CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE,
        );
        region.cast()
    }

    /// The size of a buffer, at any alignment, that holds the regions allocated so far.
    pub fn required_bytes(&self) -> usize {
        self.used_bytes.saturating_add(CACHE_LINE)
    }

    /// The buffer size that `allocate_scratch` requires.
    pub fn measure<T>(allocate_scratch: impl FnOnce(&mut Self) -> T) -> usize {
        let mut allocator = Self::new(std::ptr::null_mut());
        allocate_scratch(&mut allocator);
        allocator.required_bytes()
    }
}
