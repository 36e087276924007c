//! Prefetches the next k-tile's weights while the current one's entries are looked up.

use super::panel::{K_TILE, ROW_TILE};
use crate::format::SUB_BLOCK_LENGTH;
use crate::op::CACHE_LINE;
use crate::op::matmul::operands::Chunk;
use crate::op::matmul::weights::repacked::{GROUP_TILES, TILE_VECTORS};
use crate::op::matmul::weights::{WeightLayout, prefetch_bytes};
use crate::simd::Simd;

/// The rows of a repacked row group with 256-bit vectors.
const GROUP_ROWS: usize = GROUP_TILES * TILE_VECTORS * ROW_TILE;

/// Divides a k-tile's weights among the steps of the lookups. A step is one sub-block of `ROW_TILE` rows, and
/// prefetches two cache lines.
pub(super) struct PrefetchPattern {
    /// The address for each sub-block's first step.
    starts: [*const u8; K_TILE / SUB_BLOCK_LENGTH],
    /// Bytes from one step to the next within `GROUP_ROWS` rows.
    step_stride: usize,
    group_stride: usize,
}

impl PrefetchPattern {
    /// The pattern for the k-tile that starts at `first_block`, in the rows of `chunk`.
    pub fn new(chunk: &Chunk<'_>, first_block: usize) -> Self {
        let format = chunk.config.format;
        match chunk.config.layout {
            WeightLayout::RowMajor => {
                // Each eight sub-blocks prefetch the same 256 columns, each in an eighth of the rows.
                let tile = chunk.row_major_tile().slice_blocks(format, &(first_block..chunk.config.block_count()));
                let column_bytes = 8 / format.layout().sub_block_count() * format.block_bytes();
                let get_end =
                    |sub_block: usize| tile.row_ptr(sub_block % 8).wrapping_add((sub_block / 8 + 1) * column_bytes);
                Self {
                    starts: std::array::from_fn(|sub_block| get_end(sub_block).wrapping_sub(CACHE_LINE + 1)),
                    step_stride: ROW_TILE.wrapping_mul(tile.stride),
                    group_stride: GROUP_ROWS.wrapping_mul(tile.stride),
                }
            }
            WeightLayout::Repacked(layout) => {
                debug_assert_eq!(layout.group_rows(), GROUP_ROWS);
                let superblock_stride = GROUP_TILES * layout.superblock_bytes();
                let sub_block_stride = superblock_stride * SUB_BLOCK_LENGTH / layout.superblock_length();
                let offset = layout.get_matrix_bytes(chunk.rows.start / GROUP_ROWS * GROUP_ROWS)
                    + first_block / layout.blocks_per_superblock() * superblock_stride;
                Self {
                    starts: std::array::from_fn(|sub_block| {
                        chunk.weights.start.wrapping_add(offset + sub_block * sub_block_stride)
                    }),
                    step_stride: sub_block_stride * ROW_TILE / GROUP_ROWS,
                    group_stride: layout.get_matrix_bytes(GROUP_ROWS),
                }
            }
        }
    }

    #[inline(always)]
    pub fn prefetch_step<S: Simd>(&self, s: S, sub_block: usize, first_row: usize) {
        let group_offset = self.group_stride.wrapping_mul(first_row / GROUP_ROWS);
        let step_offset = self.step_stride.wrapping_mul(first_row % GROUP_ROWS / ROW_TILE);
        prefetch_bytes(s, self.starts[sub_block].wrapping_add(group_offset).wrapping_add(step_offset), 2 * CACHE_LINE);
    }
}
