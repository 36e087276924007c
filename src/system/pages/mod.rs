//! Virtual memory for the repacked weights: what a file mapping allows, how much memory is free, and anonymous pages.

#[cfg(target_os = "linux")]
#[path = "linux.rs"]
mod os;
#[cfg(windows)]
#[path = "windows.rs"]
mod os;
#[cfg(not(any(target_os = "linux", windows)))]
#[path = "unsupported.rs"]
mod os;

pub(crate) use os::{get_available_bytes, keep_library_loaded};
use std::ops::Range;
use std::ptr::NonNull;

/// The address ranges at which the process maps files shared and read-only, so that it cannot change their contents.
pub(crate) struct ReadOnlyMappings(Vec<Range<usize>>);

impl ReadOnlyMappings {
    /// Returns `None` if the operating system does not tell, or if memory is exhausted.
    pub fn list() -> Option<Self> {
        let mut ranges: Vec<Range<usize>> = Vec::new();
        os::visit_read_only_mappings(|range| {
            ranges.try_reserve(1).ok()?;
            match ranges.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => ranges.push(range),
            }
            Some(())
        })?;
        Some(Self(ranges))
    }

    pub fn contains(&self, bytes: &Range<usize>) -> bool {
        self.0.iter().any(|range| range.start <= bytes.start && bytes.end <= range.end)
    }

    pub fn total_bytes(&self) -> usize {
        self.0.iter().map(Range::len).sum()
    }
}

/// Whether the pages at the start of `bytes` are locked in memory, so that they cannot be released.
///
/// # Safety
/// `bytes` must lie in a live, read-only file mapping.
pub(crate) unsafe fn is_locked(bytes: &Range<usize>) -> bool {
    // SAFETY: the page that contains `bytes.start` belongs to the same mapping.
    unsafe { os::is_page_locked(bytes.start - bytes.start % os::get_page_bytes()) }
}

/// Removes the whole pages inside `bytes` from the resident set. A later read loads them from the file again.
///
/// # Safety
/// `bytes` must lie in a live, read-only file mapping. On Linux, anonymous memory would be zeroed.
pub(crate) unsafe fn release_file_pages(bytes: &Range<usize>) {
    let pages = shrink_to_pages(bytes);
    if !pages.is_empty() {
        // SAFETY: `pages` lies inside `bytes`.
        unsafe { os::release_file_pages(pages) };
    }
}

/// The whole pages inside `bytes`.
fn shrink_to_pages(bytes: &Range<usize>) -> Range<usize> {
    let page_bytes = os::get_page_bytes();
    bytes.start.next_multiple_of(page_bytes)..bytes.end - bytes.end % page_bytes
}

/// Anonymous memory that becomes resident as it is written, and returns to the operating system when it is dropped.
pub(crate) struct Pages {
    start: NonNull<u8>,
    byte_count: usize,
}

impl Pages {
    /// Returns `None` if the operating system refuses.
    pub fn allocate(byte_count: usize) -> Option<Self> {
        Some(Self { start: NonNull::new(os::map_pages(byte_count))?, byte_count })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Frees the whole pages within `offsets`.
    ///
    /// # Safety
    /// Nothing may access those bytes afterwards.
    pub unsafe fn discard(&self, offsets: Range<usize>) {
        assert!(offsets.end <= self.byte_count);
        let pages = shrink_to_pages(&(self.as_ptr().addr() + offsets.start..self.as_ptr().addr() + offsets.end));
        if !pages.is_empty() {
            // SAFETY: `pages` lies inside this allocation, and is no longer used.
            unsafe { os::discard_pages(pages) };
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: `map_pages` returned `start` for `byte_count` bytes.
        unsafe { os::unmap_pages(self.as_ptr(), self.byte_count) };
    }
}
