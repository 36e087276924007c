//! Software prefetch of the cache's next rows, interleaved with the arithmetic on the current ones.

use crate::op::CACHE_LINE;
use crate::simd::Simd;

/// The bytes that are prefetched together.
const PREFETCH_BATCH_BYTES: usize = 256;
/// The approximate distance between repeated prefetches. A Zen 5 drops a prefetch while its miss queue is full, so a
/// memory-bound stream requests each line several times; see [`Simd::prefetch_repeatedly`].
const REPEAT_DISTANCE_BYTES: usize = 2048;

/// A cursor over `row_count` rows of `row_bytes`, which are `stride` bytes apart. It never dereferences a pointer.
#[derive(Clone, Copy)]
pub(super) struct Prefetcher {
    next: *const u8,
    row_end: *const u8,
    row_bytes: usize,
    stride: usize,
    row_count: usize,
    /// Bytes requested but not yet prefetched; issued in batches of `PREFETCH_BATCH_BYTES`.
    pending_bytes: usize,
    /// The offset to the line that is read `REPEAT_DISTANCE_BYTES` later, or 0 to prefetch each line once.
    repeat_offset: usize,
}

impl Prefetcher {
    pub const EMPTY: Self = Self::new(std::ptr::null(), 1, 2, 0, false);

    #[inline(always)]
    pub const fn new(start: *const u8, row_bytes: usize, stride: usize, row_count: usize, repeats: bool) -> Self {
        let repeat_offset = if repeats { REPEAT_DISTANCE_BYTES.div_ceil(row_bytes) * stride } else { 0 };
        // Contiguous rows become one row, which a tile can prefetch by incrementing a pointer.
        let (row_bytes, row_count) = if row_bytes == stride {
            (row_count * row_bytes, (row_count > 0) as usize)
        } else {
            (row_bytes, row_count)
        };
        let (row_end, pending_bytes) = (start.wrapping_add(row_bytes), PREFETCH_BATCH_BYTES - 1);
        Self { next: start, row_end, row_bytes, stride, row_count, pending_bytes, repeat_offset }
    }

    /// The bytes to request in order to prefetch all rows.
    #[inline(always)]
    pub fn total_bytes(&self) -> usize {
        self.row_count * self.row_bytes.next_multiple_of(PREFETCH_BATCH_BYTES)
    }

    /// Requests the next `bytes`, as far as rows remain.
    #[inline(always)]
    pub fn prefetch<S: Simd>(&mut self, simd: S, bytes: usize) {
        self.pending_bytes += bytes;
        while self.pending_bytes >= PREFETCH_BATCH_BYTES && self.row_count > 0 {
            for line in 0..PREFETCH_BATCH_BYTES / CACHE_LINE {
                let address = self.next.wrapping_add(CACHE_LINE * line);
                if self.repeat_offset == 0 {
                    simd.prefetch(address)
                } else {
                    simd.prefetch_repeatedly(address, self.repeat_offset)
                }
            }
            (self.next, self.pending_bytes) =
                (self.next.wrapping_add(PREFETCH_BATCH_BYTES), self.pending_bytes - PREFETCH_BATCH_BYTES);
            if self.next >= self.row_end {
                (self.row_end, self.row_count) = (self.row_end.wrapping_add(self.stride), self.row_count - 1);
                self.next = self.row_end.wrapping_sub(self.row_bytes);
            }
        }
    }

    /// Delegates up to `bytes` to a loop of `step_count` iterations, and requests the remainder now. Returns the loop's
    /// first prefetch address and its stride per iteration.
    #[inline(always)]
    pub fn delegate<S: Simd>(&mut self, simd: S, bytes: usize, step_count: usize) -> (*const u8, usize) {
        let contiguous_bytes =
            if self.row_count == 1 { self.row_end.addr().saturating_sub(self.next.addr()) } else { 0 };
        let (start, prefetch_stride) = (self.next, (bytes.min(contiguous_bytes) / step_count).min(CACHE_LINE));
        self.next = start.wrapping_add(prefetch_stride * step_count);
        self.prefetch(simd, bytes - prefetch_stride * step_count);
        // With nothing to prefetch, the loop gets an address that stays in L1.
        (if prefetch_stride == 0 { const { &0u8 } } else { start }, prefetch_stride)
    }
}
