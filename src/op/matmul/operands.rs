//! What a kernel is given to compute: some rows of a matrix, times some tokens.

use super::activations::ActivationRow;
use super::config::MatmulConfig;
use super::weights::repacked::TileColumns;
use super::weights::{WeightLayout, WeightMatrix, WeightTile};
use crate::op::View;
use crate::op::schedule::Access;
use std::ops::Range;

/// The rows and the tokens of a chunk.
#[derive(Clone, Copy)]
pub(crate) struct ChunkSize {
    pub row_count: usize,
    pub token_count: usize,
}

impl ChunkSize {
    pub fn count_multiply_adds(self, row_length: usize) -> usize {
        self.row_count.saturating_mul(row_length).saturating_mul(self.token_count)
    }
}

/// The operands of one chunk. It is *valid* if all of this holds:
/// - `weights` is valid for reads of a whole matrix in `config.layout`, and `config.row_length` is not 0.
/// - `rows` is not empty, lies in the matrix, and starts at a multiple of `config.layout.row_alignment`.
/// - `tokens` is not empty. Each token's `blocks` is valid for reads of `config.sub_block_count()` elements.
/// - Each token's `output` is the address of the result for `rows.start`, and is valid for reads and writes
///   of `rows.len()` floats that no other thread accesses.
#[derive(Clone)]
pub(crate) struct Chunk<'a> {
    pub config: &'a MatmulConfig,
    pub weights: WeightMatrix,
    pub rows: Range<usize>,
    pub tokens: &'a [ActivationRow],
}

impl Chunk<'_> {
    pub fn size(&self) -> ChunkSize {
        ChunkSize { row_count: self.rows.len(), token_count: self.tokens.len() }
    }

    /// Checks the conditions of validity that do not concern memory.
    pub fn debug_assert_valid(&self) {
        debug_assert!(self.config.row_length > 0 && !self.tokens.is_empty());
        debug_assert!(!self.rows.is_empty() && self.rows.end <= self.weights.row_count);
        debug_assert!(self.rows.start.is_multiple_of(self.config.layout.row_alignment()));
        debug_assert!(self.tokens.iter().all(|token| token.output.is_aligned()));
    }

    /// Calls `visit` with `blocks` of each tile of repacked weights, and with the tile's rows in the chunk. `blocks` must
    /// be whole superblocks.
    pub fn for_each_tile(&self, blocks: &Range<usize>, mut visit: impl FnMut(&TileColumns<'_>, Range<usize>)) {
        let layout = self.config.layout.expect_repacked();
        let next_group_offset = layout.get_matrix_bytes(layout.group_rows());
        for tile in layout.split_rows(self.weights.row_count, self.rows.clone(), 1) {
            let columns = TileColumns::new(&layout, (self.weights.start, &tile), blocks, next_group_offset);
            visit(&columns, tile.rows.start - self.rows.start..tile.rows.end - self.rows.start);
        }
    }

    /// The chunk's whole rows, for weights in the file's layout.
    pub fn row_major_tile(&self) -> WeightTile {
        debug_assert!(self.config.layout == WeightLayout::RowMajor);
        let WeightMatrix { start, row_stride, .. } = self.weights;
        WeightTile {
            start: start.wrapping_add(self.rows.start * row_stride),
            stride: row_stride,
            row_count: self.rows.len(),
            block_count: self.config.block_count(),
        }
    }
}

/// The memory of a graph node's matmul, once its activations are packed.
#[derive(Clone, Copy)]
pub(super) struct MatmulOperands {
    pub config: MatmulConfig,
    /// A matrix for each index in dimensions 2 and 3, in `config.layout`.
    pub weights: View,
    pub packed: View,
    pub output: View,
}

impl MatmulOperands {
    pub fn get_matrix(&self, i2: usize, i3: usize) -> WeightMatrix {
        let View { ne, nb, .. } = self.weights;
        WeightMatrix { start: self.weights.row_ptr([0, i2, i3]), row_stride: nb[1], row_count: ne[1] }
    }

    /// The two reads, and then the write.
    pub fn get_accesses(&self) -> [Access; 3] {
        let [weights, packed, output] =
            [self.weights, self.packed, self.output].map(|view| Access::anywhere(view.bytes()));
        [weights, packed, output.writing()]
    }
}
