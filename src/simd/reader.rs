//! Readers that load packed weights with one row in each 32-bit lane.

use super::{LanePointers, Simd, Simd256};

/// Reads one row per lane, sequentially. Offsets are even, and are in bytes from the start of a row.
pub(crate) trait RowReader<S: Simd> {
    /// # Safety
    /// The first `S::LANES` addresses in `lanes` must be valid for reads of `row_bytes` bytes while the reader is in
    /// use.
    unsafe fn new(lanes: LanePointers, row_bytes: usize) -> Self;
    /// Makes the three blocks before byte offset `end` readable. `end` must not decrease between calls.
    fn advance_to(&mut self, s: S, end: usize);
    /// Loads four u32 from each row: result i holds the u32 at `offset + 4 * i`.
    ///
    /// # Safety
    /// The 16 bytes at `offset` must lie within `row_bytes`, in a block that `advance_to` has made readable.
    unsafe fn load_u32x4(&self, s: S, offset: usize) -> [S::V; 4];
    /// Loads the f16 at `offset` in each row, and converts it to f32.
    ///
    /// # Safety
    /// The 2 bytes at `offset` must lie within `row_bytes`, in a block that `advance_to` has made readable.
    unsafe fn load_f16_scales(&self, s: S, offset: usize) -> S::V;
}

/// Loads directly from the rows, which is fast enough for eight lanes.
pub(crate) struct DirectReader(LanePointers);

impl<S: Simd256> RowReader<S> for DirectReader {
    #[inline(always)]
    unsafe fn new(lanes: LanePointers, _: usize) -> Self {
        Self(lanes)
    }

    #[inline(always)]
    fn advance_to(&mut self, _: S, _: usize) {}

    #[inline(always)]
    unsafe fn load_u32x4(&self, s: S, offset: usize) -> [S::V; 4] {
        // SAFETY: each row is valid for reads of 16 bytes at `offset`.
        unsafe { s.load_u32x4(&self.0, offset) }
    }

    #[inline(always)]
    unsafe fn load_f16_scales(&self, s: S, offset: usize) -> S::V {
        s.gather_f16(
            #[inline(always)]
            // SAFETY: each row is valid for reads of 2 bytes at `offset`.
            |lane| Some(unsafe { self.0[lane].add(offset).cast::<u16>().read_unaligned() }),
        )
    }
}
