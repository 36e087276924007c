//! Builds the tables of a tile of tokens, and interleaves their lookups with the multiplications.

use super::panel::{HybridPanel, HybridSplit, ROW_TILE, TABLE_COUNT};
use crate::codec::Codec;
use crate::op::math::store_partial;
use crate::op::matmul::activations::scheme::{Scheme, count_groups};
use crate::op::matmul::activations::{ActivationRow, PackedActivationBlock};
use crate::op::matmul::kernels::tiling::split_tokens;
use crate::op::matmul::weights::panel::PANEL_VECTORS;
use crate::op::matmul::weights::{WeightTile, prefetch_bytes};
use crate::simd::{Simd512, multiversion, unroll};
use std::ops::Range;

/// The most tokens whose accumulators for a row tile fit in the registers.
const TOKEN_TILE: usize = 5;

/// All that a token tile reads while it multiplies one sub-block, so that one pointer addresses it.
#[repr(C, align(64))]
pub(super) struct SubBlockInputs {
    /// The tables of the sub-block one accumulation group later. The last group has those of the first, for the
    /// next row tile.
    tables: [[[i16; 32]; TABLE_COUNT]; TOKEN_TILE],
    activations: [PackedActivationBlock; TOKEN_TILE],
}

/// A filled panel, its position along K, and the working memory, which is aligned to 64 bytes.
#[derive(Clone, Copy)]
pub(super) struct HybridOperands {
    pub panel: HybridPanel,
    /// The panel's size. If `should_prefetch`, also its weights in the file's layout, which the next panel's follow.
    pub weights: WeightTile,
    pub should_prefetch: bool,
    /// One for each sub-block of the panel.
    pub inputs: *mut SubBlockInputs,
    /// `[token tile][row tile][token][row of 32]`
    pub row_accumulators: *mut f32,
    pub first_sub_block: usize,
    /// Whether the rows end with this panel, so that the results are stored.
    pub is_last: bool,
}

/// Adds the panel's dot products with each token to the row accumulators.
///
/// # Safety
/// `operands.panel` must hold `weights.row_count` rows of `weights.block_count` blocks, and `row_accumulators` must
/// be valid for those rows, rounded up to `ROW_TILE`, times `tokens.len()` floats. Each token must have the panel's
/// sub-blocks from `first_sub_block` on, and an output of `weights.row_count` floats.
#[inline(always)]
unsafe fn multiply_hybrid<S: Simd512, C: Codec, A: Scheme>(s: S, operands: &HybridOperands, tokens: &[ActivationRow]) {
    debug_assert!(!tokens.is_empty() && operands.weights.block_count > 0);
    let sub_block_count = operands.weights.block_count * C::SUB_BLOCKS;
    // The token tiles divide the prefetching of each row tile among them.
    let rows_per_token_tile = ROW_TILE.div_ceil(tokens.len().div_ceil(TOKEN_TILE));
    for (index, range) in split_tokens(tokens.len(), TOKEN_TILE).enumerate() {
        let prefetch_rows = if operands.should_prefetch {
            index * rows_per_token_tile..ROW_TILE.min((index + 1) * rows_per_token_tile)
        } else {
            0..0
        };
        let skipped_accumulators = range.start * operands.weights.row_count.next_multiple_of(ROW_TILE);
        let row_accumulators = operands.row_accumulators.wrapping_add(skipped_accumulators);
        let (operands, tokens) = (HybridOperands { row_accumulators, ..*operands }, &tokens[range]);
        // SAFETY: `inputs` has `sub_block_count` elements, each with capacity for `TOKEN_TILE` tokens.
        unsafe {
            for (index, token) in tokens.iter().enumerate() {
                for sub_block in 0..sub_block_count {
                    let activations = token.blocks.add(operands.first_sub_block + sub_block);
                    let one_group_earlier = sub_block
                        .checked_sub(A::GROUP_SUB_BLOCKS)
                        .unwrap_or(sub_block + sub_block_count - A::GROUP_SUB_BLOCKS);
                    let tables = &raw mut (*operands.inputs.add(one_group_earlier)).tables[index];
                    build_tables::<S, C>(s, activations, tables.cast());
                    (*operands.inputs.add(sub_block)).activations[index] = *activations;
                }
            }
            macro_rules! dispatch {
                ($($count:literal)*) => {$(
                    if let Ok(tokens) = tokens.try_into() {
                        multiply_token_tile::<S, C, A, $count>(s, &operands, tokens, prefetch_rows.clone());
                    }
                )*};
            }
            dispatch!(1 2 3 4 5);
        }
    }
}

/// Builds a sub-block's tables. The first includes the zero-point correction; a group's total fits 16 bits.
///
/// # Safety
/// `activations` must be valid for reads of one element, and `tables` for writes of `TABLE_COUNT` vectors.
#[cfg_attr(optimized, inline(always))]
unsafe fn build_tables<S: Simd512, C: Codec>(s: S, activations: *const PackedActivationBlock, tables: *mut S::V) {
    // SAFETY: each 16-byte read lies inside the block's 32 values, and `table` is below `TABLE_COUNT`.
    unsafe {
        unroll!(table < 4 => {
            let mut sums = if table == 0 { s.splat16((*activations).zero_point_correction as i16) } else { s.zero() };
            for pair in 0..C::LOOKUP_K_GROUPS.div_ceil(2) {
                let k_groups = s.repeat(activations.cast::<[u8; 16]>().add(pair / 2).read());
                // Byte `table` of two neighbouring k-groups, in every 16-bit lane.
                let values = s.shuffle(k_groups, s.splat16(0x0400 + 0x0101 * (pair % 2 * 8 + table) as i16));
                sums = s.add16(sums, s.maddubs(s.load(const { &C::ENTRY_CODES }[pair].as_ptr()), values));
            }
            s.store(tables.add(table), sums);
        });
    }
}

/// The lookups run one accumulation group ahead of the multiplications, whose accumulators start from their sums.
/// The two must alternate instruction by instruction, because the CPU does not look far enough ahead to overlap them.
///
/// # Safety
/// As for [`multiply_hybrid`], with `inputs` filled for `tokens`. `row_accumulators` points to the accumulator of
/// the first of `tokens`.
#[cfg_attr(optimized, inline(always))]
unsafe fn multiply_token_tile<S: Simd512, C: Codec, A: Scheme, const N: usize>(
    s: S,
    operands: &HybridOperands,
    tokens: &[ActivationRow; N],
    prefetch_rows: Range<usize>,
) {
    let HybridOperands { panel, weights, inputs, first_sub_block, is_last, .. } = *operands;
    let (WeightTile { row_count, block_count, .. }, tokens) = (weights, *tokens);
    let (mut vectors, mut scales) = (panel.vectors.cast::<S::V>(), panel.scales.cast::<S::V>());
    let mut row_accumulators = operands.row_accumulators.cast::<S::V>();
    let mut lookup_accumulators = [s.zero(); N];
    // SAFETY: the loops visit each sub-block of the panel once, and the same element of `inputs`. The last lookups
    // read their indices from the panel's padding, and a permute accepts any index.
    unsafe {
        for sub_block in 0..A::GROUP_SUB_BLOCKS {
            let input = inputs.add(block_count * C::SUB_BLOCKS - A::GROUP_SUB_BLOCKS + sub_block);
            for table in 0..TABLE_COUNT {
                let indices = s.load(vectors.add(sub_block * C::SUB_BLOCK_VECTORS + table));
                for token in 0..N {
                    let entries = s.permute_u16(indices, s.load(&(*input).tables[token][table]));
                    lookup_accumulators[token] = s.add16(lookup_accumulators[token], entries);
                }
            }
        }
        for first_row in (0..row_count).step_by(ROW_TILE) {
            for row in prefetch_rows.clone() {
                prefetch_bytes(s, weights.row_ptr(first_row + row).wrapping_add(C::K_TILE_BYTES + 63), C::K_TILE_BYTES);
            }
            if first_sub_block == 0 {
                for index in 0..N * PANEL_VECTORS {
                    s.store(row_accumulators.add(index), s.zero());
                }
            }
            let mut input = inputs;
            for _ in 0..block_count {
                let mut block_accumulators = [[s.zero(); PANEL_VECTORS]; N];
                for _ in 0..const { count_groups::<A>(C::SUB_BLOCKS) } {
                    let mut int_accumulators = [[s.zero(); PANEL_VECTORS]; N];
                    for token in 0..N {
                        let sums = std::mem::replace(&mut lookup_accumulators[token], s.zero());
                        int_accumulators[token] = [s.sar32(s.shl32(sums, 16), 16), s.sar32(sums, 16)];
                    }
                    for _ in 0..A::GROUP_SUB_BLOCKS {
                        unroll!(iteration < 5 => {
                            let codes = vectors.add(TABLE_COUNT + iteration * PANEL_VECTORS);
                            let codes = [s.load(codes), s.load(codes.add(1))];
                            let indices = s.load(vectors.add(A::GROUP_SUB_BLOCKS * C::SUB_BLOCK_VECTORS + iteration));
                            for token in 0..N {
                                if C::LOOKUP_K_GROUPS + iteration < 8 {
                                    let k_groups = (&raw const (*input).activations[token]).cast::<u32>();
                                    let values = s.load_splat(k_groups.add(C::LOOKUP_K_GROUPS + iteration));
                                    for vector in 0..PANEL_VECTORS {
                                        let accumulator = &mut int_accumulators[token][vector];
                                        *accumulator = s.optimization_barrier(s.dot(*accumulator, codes[vector], values));
                                    }
                                }
                                if iteration < TABLE_COUNT {
                                    let entries = s.permute_u16(indices, s.load(&(*input).tables[token][iteration % TABLE_COUNT]));
                                    lookup_accumulators[token] = s.optimization_barrier(s.add16(lookup_accumulators[token], entries));
                                }
                            }
                        });
                        (vectors, input) = (vectors.add(C::SUB_BLOCK_VECTORS), input.add(1));
                    }
                    for token in 0..N {
                        let scale = s.splat_float((*input.sub(1)).activations[token].scale);
                        for vector in 0..PANEL_VECTORS {
                            let accumulator = &mut block_accumulators[token][vector];
                            *accumulator = A::add_int_group(s, *accumulator, int_accumulators[token][vector], scale);
                        }
                    }
                }
                let weight_scales = [s.load(scales), s.load(scales.add(1))];
                for token in 0..N {
                    let scale = s.splat_float((*input.sub(1)).activations[token].scale);
                    for vector in 0..PANEL_VECTORS {
                        let accumulator = row_accumulators.add(token * PANEL_VECTORS + vector);
                        let block = block_accumulators[token][vector];
                        s.store(accumulator, A::add_block(s, s.load(accumulator), block, weight_scales[vector], scale));
                    }
                }
                scales = scales.add(PANEL_VECTORS);
            }
            if is_last {
                store_results(s, row_accumulators, &tokens, first_row..row_count.min(first_row + ROW_TILE));
            }
            row_accumulators = row_accumulators.add(N * PANEL_VECTORS);
        }
    }
}

/// Copies one row tile's accumulators to the tokens' outputs.
///
/// # Safety
/// `row_accumulators` must be valid for reads of `tokens.len() * PANEL_VECTORS` vectors, and each token's output
/// for writes of `rows.end` floats.
#[inline(always)]
unsafe fn store_results<S: Simd512>(s: S, row_accumulators: *const S::V, tokens: &[ActivationRow], rows: Range<usize>) {
    debug_assert!(rows.len() <= ROW_TILE);
    for (index, token) in tokens.iter().enumerate() {
        for (vector, row) in rows.clone().step_by(S::LANES).enumerate() {
            // SAFETY: `vector` is below `PANEL_VECTORS`, and the store stops at `rows.end`.
            unsafe {
                let results = s.load(row_accumulators.add(index * PANEL_VECTORS + vector));
                store_partial(s, token.output.add(row), results, rows.end - row);
            }
        }
    }
}

multiversion!(Avx512: pub(super) multiply_hybrid_entry = multiply_hybrid<C: Codec, A: Scheme>(
    operands: &HybridOperands, tokens: &[ActivationRow]
));
