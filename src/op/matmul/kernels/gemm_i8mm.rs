//! The panel GEMM for Arm's `smmla`, which multiplies two tokens by two rows over eight columns.
//!
//! The panel holds signed weights, not codes, so no zero-point correction is needed. Each 128-bit register holds
//! two k-groups of two rows. Four lanes of accumulators are two rows for one token and then for the other, and
//! the scales are duplicated to match.
//!
//! ```text
//! for tokens in pairs:
//!     for block, group in panel:
//!         for step in 8 columns:
//!             ints[row_quad] = mmla(ints[row_quad], zip(token_0[step], token_1[step]), panel[step][row_quad])
//!         block_accumulators = add_group(block_accumulators, ints)
//!     row_accumulators = add_block(row_accumulators, block_accumulators, scales)
//! ```

use super::entry::KernelEntry;
use super::gemm_panel::{self, PanelOperands};
use crate::Isa;
use crate::codec::{Codec, with_codec};
use crate::op::matmul::activations::scheme::{Scheme, with_scheme};
use crate::op::matmul::activations::{ActivationRow, PackedActivationBlock};
use crate::op::matmul::weights::panel::{PANEL_K_TILE, PANEL_VECTORS, Panel};
use crate::op::matmul::weights::{RowMajor, TileLayout, WeightLayout, WeightTile, prefetch_bytes};
use crate::simd::{SimdI8mm, multiversion, unroll};

pub(super) const ENTRY: KernelEntry = KernelEntry {
    name: "gemm_i8mm",
    supports: |config| config.layout == WeightLayout::RowMajor && config.isa() == Isa::I8mm,
    run: |chunk, scratch| {
        let (config, isa) = (chunk.config, chunk.config.isa());
        let decode = with_codec!(config.format, |C| decode_panel_entry::<C>(isa));
        let multiply = with_scheme!(config.activation, |A| multiply_panel_entry::<A>(isa));
        // SAFETY: the contract of `KernelEntry::run`; both functions are built for `config`.
        unsafe { gemm_panel::multiply_row_major(chunk, scratch, decode, multiply) };
        Ok(())
    },
    ..gemm_panel::ENTRY
};

/// Vectors of four rows in a panel.
const ROW_QUADS: usize = 2 * PANEL_VECTORS;

/// Decodes the first 16 rows of `tile`, and prefetches as many bytes from `prefetch` on.
///
/// # Safety
/// `tile` must be valid for reads of `row_count >= 1` rows of `block_count * C::BYTES` bytes, with at most
/// `PANEL_K_TILE` weights in each. `panel` must be valid for writes.
#[inline(always)]
unsafe fn decode_panel<S: SimdI8mm, C: Codec>(s: S, tile: &WeightTile, panel: *mut Panel, mut prefetch: *const u8) {
    debug_assert!(tile.block_count * C::LENGTH <= PANEL_K_TILE);
    let (codes, scales) = Panel::as_vectors::<S>(panel);
    for vector in 0..PANEL_VECTORS {
        // SAFETY: `block` is below `tile.block_count`. The panel has capacity for 32 rows, so for 16 with
        // duplicated scales.
        unsafe {
            let mut reader = RowMajor::create_reader::<S, C>(tile, vector * S::LANES);
            for block in 0..tile.block_count {
                prefetch = prefetch_bytes(s, prefetch, S::LANES * C::BYTES);
                let steps = codes.cast::<[S::V; 2]>().add(block * C::SUB_BLOCKS * 4 * PANEL_VECTORS + vector);
                // Every codec emits an even k-group before the odd one that follows it.
                let mut even_k_groups = [s.zero(); 32];
                let block_scales = RowMajor::read_block::<S, C>(
                    s,
                    &mut reader,
                    block,
                    #[inline(always)]
                    |k_group, codes| {
                        let weights = s.add8(codes, s.splat(u32::MAX));
                        if k_group % 2 == 0 {
                            even_k_groups[k_group / 2] = weights;
                        } else {
                            steps.add(k_group / 2 * PANEL_VECTORS).write(s.zip32(even_k_groups[k_group / 2], weights));
                        }
                    },
                );
                let duplicated = s.zip64(block_scales, block_scales);
                scales.cast::<[S::V; 2]>().add(block * PANEL_VECTORS + vector).write(duplicated);
            }
        }
    }
}

/// The scales of two tokens, each in the lanes of its accumulators.
///
/// # Safety
/// `first` and `second` must be valid for reads.
#[inline(always)]
unsafe fn load_activation_scales<S: SimdI8mm>(s: S, [first, second]: [*const PackedActivationBlock; 2]) -> S::V {
    // SAFETY: each load reads the `scale` field of one of the two blocks.
    let [first, second] =
        unsafe { [s.load_splat(&raw const (*first).scale), s.load_splat(&raw const (*second).scale)] };
    s.broadcast_128_bit_lane(s.zip64(first, second)[0], 0)
}

/// Adds the panel's dot products with each token to that token's row accumulators.
///
/// # Safety
/// `operands.panel` must hold `block_count` blocks from [`decode_panel`]. `operands.row_accumulators` must be valid
/// for `tokens.len() * PANEL_VECTORS` vectors. Each token must have the panel's sub-blocks.
#[inline(always)]
unsafe fn multiply_panel<S: SimdI8mm, A: Scheme>(s: S, operands: &PanelOperands, tokens: &[ActivationRow]) {
    debug_assert!(operands.sub_blocks_per_block.is_multiple_of(A::GROUP_SUB_BLOCKS));
    for first_token in (0..tokens.len()).step_by(2) {
        // An odd last token is paired with itself.
        let pair = [first_token, (first_token + 1).min(tokens.len() - 1)];
        // SAFETY: the loops visit each sub-block of the panel once, and the same sub-block of both tokens.
        unsafe {
            let accumulator_ptr = |token: usize, vector| {
                operands.row_accumulators.cast::<S::V>().add(pair[token] * PANEL_VECTORS + vector)
            };
            let mut row_accumulators = [[s.zero(); 2]; PANEL_VECTORS];
            for vector in 0..PANEL_VECTORS {
                row_accumulators[vector] = s.zip64(*accumulator_ptr(0, vector), *accumulator_ptr(1, vector));
            }
            let (mut steps, mut scales) = Panel::as_vectors::<S>(operands.panel);
            let mut activations = [
                tokens[pair[0]].blocks.add(operands.first_sub_block),
                tokens[pair[1]].blocks.add(operands.first_sub_block),
            ];
            for _ in 0..operands.block_count {
                let (mut block_accumulators, mut activation_scales) = ([s.zero(); ROW_QUADS], s.zero());
                for _ in 0..operands.sub_blocks_per_block / A::GROUP_SUB_BLOCKS {
                    let (group_start, mut int_accumulators) = (activations, [s.offset_splat(0); ROW_QUADS]);
                    for _ in 0..A::GROUP_SUB_BLOCKS {
                        unroll!(half < 2 => {
                            let first = activations[0].cast::<u8>().add(16 * half);
                            let second = activations[1].cast::<u8>().add(16 * half);
                            let values = s.zip64(s.load_2x128(first, first), s.load_2x128(second, second))[0];
                            unroll!(step < 2 => {
                                let (values, weights) = (s.broadcast_128_bit_lane(values, step), steps.add((2 * half + step) * ROW_QUADS));
                                for index in 0..ROW_QUADS {
                                    int_accumulators[index] = s.mmla(int_accumulators[index], values, *weights.add(index));
                                }
                            });
                        });
                        steps = steps.add(4 * ROW_QUADS);
                        activations = [activations[0].add(1), activations[1].add(1)];
                    }
                    activation_scales = load_activation_scales(s, group_start);
                    for (accumulator, dot_products) in block_accumulators.iter_mut().zip(int_accumulators) {
                        *accumulator = A::add_int_group(s, *accumulator, dot_products, activation_scales);
                    }
                }
                for (index, accumulator) in row_accumulators.as_flattened_mut().iter_mut().enumerate() {
                    *accumulator =
                        A::add_block(s, *accumulator, block_accumulators[index], *scales.add(index), activation_scales);
                }
                scales = scales.add(ROW_QUADS);
            }
            for vector in 0..PANEL_VECTORS {
                [*accumulator_ptr(0, vector), *accumulator_ptr(1, vector)] = s.unzip64(row_accumulators[vector]);
            }
        }
    }
}

multiversion!(I8mm: decode_panel_entry = decode_panel<C: Codec>(tile: &WeightTile, panel: *mut Panel, prefetch: *const u8));
multiversion!(I8mm: multiply_panel_entry = multiply_panel<A: Scheme>(operands: &PanelOperands, tokens: &[ActivationRow]));
