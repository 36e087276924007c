//! Rectangles of weights, and how a kernel reads them with one row in each 32-bit lane.

use crate::Format;
use crate::codec::{Codec, read_block};
use crate::simd::{LanePointers, MAX_LANES, RowReader, Simd};
use std::ops::Range;

/// A matrix in any layout.
#[derive(Clone, Copy)]
pub(crate) struct WeightMatrix {
    pub start: *const u8,
    /// Bytes from one row to the next, in the row-major layout.
    pub row_stride: usize,
    pub row_count: usize,
}

/// `row_count` rows of `block_count` blocks each.
#[derive(Clone, Copy)]
pub(crate) struct WeightTile {
    pub start: *const u8,
    /// Bytes from one row to the next.
    pub stride: usize,
    pub row_count: usize,
    pub block_count: usize,
}

impl WeightTile {
    pub const EMPTY: Self = Self { start: std::ptr::null(), stride: 0, row_count: 0, block_count: 0 };

    #[inline(always)]
    pub fn row_ptr(&self, row: usize) -> *const u8 {
        self.start.wrapping_add(row.wrapping_mul(self.stride))
    }

    /// At most `max_row_count` rows from `first_row` on.
    #[inline(always)]
    pub fn slice_rows(&self, first_row: usize, max_row_count: usize) -> Self {
        Self { start: self.row_ptr(first_row), row_count: max_row_count.min(self.row_count - first_row), ..*self }
    }

    /// Some blocks of every row.
    pub fn slice_blocks(&self, format: Format, blocks: &Range<usize>) -> Self {
        Self { start: self.start.wrapping_add(blocks.start * format.block_bytes()), block_count: blocks.len(), ..*self }
    }

    /// The addresses of the rows from `first_row` on. Lanes past the last row repeat it.
    #[inline(always)]
    pub fn lane_pointers<S: Simd>(&self, first_row: usize) -> LanePointers {
        let mut lanes = [self.start; MAX_LANES];
        for lane in 0..S::LANES {
            lanes[lane] = self.row_ptr((first_row + lane).min(self.row_count - 1));
        }
        lanes
    }
}

/// How the bytes of a [`WeightTile`] become vectors of codes. A kernel that is generic over this reads every
/// layout that can produce such a tile.
pub(crate) trait TileLayout {
    type Reader<S: Simd>;
    /// Whether the tile may be outside the cache, so that a kernel should prefetch the rows that follow.
    const NEEDS_PREFETCH: bool;

    /// A reader of the `S::LANES` rows from `first_row` on.
    ///
    /// # Safety
    /// `tile` must have a row, and stay valid for reads of blocks of `C` in this layout while the reader is used.
    unsafe fn create_reader<S: Simd, C: Codec>(tile: &WeightTile, first_row: usize) -> Self::Reader<S>;

    /// Calls `emit` with the index and the codes of each k-group of a block, and returns the rows' scales.
    ///
    /// # Safety
    /// `block` must be below the tile's `block_count`, and not below that of an earlier call on `reader`.
    unsafe fn read_block<S: Simd, C: Codec>(
        s: S,
        reader: &mut Self::Reader<S>,
        block: usize,
        emit: impl FnMut(usize, S::V),
    ) -> S::V;
}

/// The file's layout.
pub(crate) struct RowMajor;

impl TileLayout for RowMajor {
    type Reader<S: Simd> = S::RowReader;
    const NEEDS_PREFETCH: bool = true;

    #[cfg_attr(optimized, inline(always))]
    unsafe fn create_reader<S: Simd, C: Codec>(tile: &WeightTile, first_row: usize) -> S::RowReader {
        debug_assert!(tile.row_count > 0);
        // SAFETY: each lane points to a row of `tile`, which has `block_count * C::BYTES` bytes.
        unsafe { RowReader::new(tile.lane_pointers::<S>(first_row), tile.block_count * C::BYTES) }
    }

    #[inline(always)]
    unsafe fn read_block<S: Simd, C: Codec>(
        s: S,
        reader: &mut S::RowReader,
        block: usize,
        emit: impl FnMut(usize, S::V),
    ) -> S::V {
        // SAFETY: the reader's rows contain `block`, and it has not advanced past it.
        unsafe { read_block::<S, C>(s, reader, block, emit) }
    }
}

/// Prefetches `byte_count` bytes from `start` on, and returns the address after them.
///
/// Reading eight or more rows side by side defeats the hardware prefetcher, so the kernels prefetch the rows that
/// follow as one linear stream. The prefetches target L1: on a Zen 5, those to L2 lose up to a third of the speed.
#[inline(always)]
pub(crate) fn prefetch_bytes<S: Simd>(s: S, start: *const u8, byte_count: usize) -> *const u8 {
    for line in 0..byte_count.div_ceil(64) {
        s.prefetch(start.wrapping_add(64 * line));
    }
    start.wrapping_add(byte_count)
}
