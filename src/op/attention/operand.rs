//! The operands of one call of the score kernel or the value kernel, and bit sets of cells.

use super::KV_BLOCK_LENGTH;
use super::scratch::Scratch;
use super::tuning::prefers_unpacked;
use crate::op::DataType;
use crate::simd::Simd;
use std::ops::Range;

/// The smallest range that contains all cells of `cell_set`.
#[inline(always)]
pub(super) fn get_cell_range(cell_set: u128) -> Range<usize> {
    cell_set.trailing_zeros() as usize..KV_BLOCK_LENGTH - cell_set.leading_zeros() as usize
}

/// The bit set of `cells`, which must not be empty.
#[inline(always)]
pub(super) fn to_cell_set(cells: &Range<usize>) -> u128 {
    u128::MAX >> (KV_BLOCK_LENGTH - cells.len()) << cells.start
}

/// One GQA group's queries, and its keys or its values in one KV tile.
#[derive(Clone, Copy)]
pub(super) struct GroupOperands {
    pub data_type: DataType,
    /// The byte offset from a cell's KV head 0 to this group's KV head.
    pub head_offset: usize,
    pub head_dim: usize,
    /// If the values are transposed, the bytes from one element of a value to the next.
    pub value_column_stride: Option<usize>,
    /// The index of the group's first query in the scratch.
    pub first_query: usize,
    pub query_count: usize,
    /// The number of queries per token.
    pub gqa_group_size: usize,
    /// The cells of the tile that are visible to at least one query.
    pub visible: u128,
    /// Whether this is the KV block's first tile with a visible cell, and whether it is the last.
    pub is_first_tile: bool,
    pub is_last_tile: bool,
}

impl GroupOperands {
    #[inline(always)]
    pub fn has_unpacked_keys<S: Simd>(&self) -> bool {
        prefers_unpacked::<S>(self.query_count, self.data_type)
            && !self.data_type.is_quantized()
            && self.head_dim.is_multiple_of(S::LANES)
    }

    #[inline(always)]
    pub fn has_unpacked_values<S: Simd>(&self) -> bool {
        prefers_unpacked::<S>(self.query_count, self.data_type)
            && self.head_dim.is_multiple_of(4 * S::LANES)
            && self.value_column_stride.is_none()
    }

    /// The cells that are visible to at least one of the group's queries `row..row + row_count`.
    ///
    /// # Safety
    /// `scratch.visible` must be initialized for `query_count / gqa_group_size` tokens, and
    /// `1 <= row_count <= query_count - row`.
    #[inline(always)]
    pub unsafe fn find_visible_cells(&self, scratch: &Scratch, row: usize, row_count: usize) -> u128 {
        debug_assert!(row_count >= 1 && row + row_count <= self.query_count);
        let mut cell_set = 0;
        for token in row / self.gqa_group_size..(row + row_count - 1) / self.gqa_group_size + 1 {
            // SAFETY: `token < query_count / gqa_group_size`, the initialized length of `scratch.visible`.
            cell_set |= unsafe { *scratch.visible.add(token) };
        }
        cell_set
    }

    /// Divides `bytes` of prefetching in rough proportion to run time. Returns the bytes for each of `pack_count`
    /// packing steps, and for each of `tile_count` tiles.
    #[inline(always)]
    pub fn split_prefetch(&self, bytes: usize, pack_count: usize, tile_count: usize) -> (usize, usize) {
        let packing_bytes = bytes * 2 / (2 + self.query_count);
        (packing_bytes / pack_count, (bytes - packing_bytes).div_ceil(tile_count))
    }
}
