//! Builds the tables of 16 tokens, and accumulates the sums of each pass.

use super::pass::{LookupOperands, look_up_rows};
use super::tables::{MAX_PASS_BYTES, TOKEN_TILE, TableSet};
use crate::format::{MAX_BLOCK_LENGTH, SUB_BLOCK_LENGTH};
use crate::op::matmul::activations::scheme::Scheme;
use crate::op::matmul::activations::{ActivationRow, PackedActivationBlock};
use crate::op::matmul::kernels::tiling::interleave_u16;
use crate::simd::{LanePointers, MAX_LANES, Simd256, multiversion};

/// Builds the tables of one sub-block. Returns its activation scales for tokens 0 to 7, which are in the even
/// 16-bit lanes, and for tokens 8 to 15, which are in the odd ones.
///
/// # Safety
/// Each pointer in `tokens` must be valid for reads of `sub_block + 1` packed blocks, and `tables` for writes of
/// `T::BYTES` bytes.
#[inline(always)]
unsafe fn build_tables<S: Simd256, T: TableSet>(
    s: S,
    tokens: &[LanePointers; 2],
    sub_block: usize,
    tables: *mut u8,
) -> [S::V; 2] {
    let offset = sub_block * size_of::<PackedActivationBlock>();
    // SAFETY: the loads stay inside the packed block at `offset`, and `tables` has capacity for the set.
    unsafe {
        let mut activations = [[s.zero(); 4]; 8];
        for half in 0..2 {
            let even_tokens = s.load_u32x4(&tokens[0], offset + 16 * half);
            let odd_tokens = s.load_u32x4(&tokens[1], offset + 16 * half);
            for k_group in 0..4 {
                let [first, second] = interleave_u16(s, even_tokens[k_group], odd_tokens[k_group]);
                activations[4 * half + k_group] = [
                    s.sar16(s.shl32(first, 8), 8),
                    s.sar16(first, 8),
                    s.sar16(s.shl32(second, 8), 8),
                    s.sar16(second, 8),
                ];
            }
        }
        T::build(s, &activations, tables.cast());
        let last_16_bytes = offset + size_of::<PackedActivationBlock>() - 16;
        [s.load_u32x4(&tokens[0], last_16_bytes)[3], s.load_u32x4(&tokens[1], last_16_bytes)[3]]
    }
}

/// The even and the odd 16-bit lanes, sign-extended to 32 bits.
#[inline(always)]
fn widen_i16<S: Simd256>(s: S, sums: S::V) -> [S::V; 2] {
    [s.madd_i16(sums, s.splat(1)), s.sar32(sums, 16)]
}

/// Adds the panel's dot products with up to 16 tokens to `row_accumulators`.
///
/// # Safety
/// `operands.panel` must hold `block_count` blocks, and `operands.buffers` have capacity for its rows.
/// `row_accumulators` must be valid for `16 * panel.row_count` floats. `tokens` must have 1 to 16 elements, each
/// with the panel's sub-blocks from `first_sub_block` on. A pass of `T` must be one sub-block, or a block in Q8_0.
#[inline(always)]
unsafe fn look_up<S: Simd256, T: TableSet, A: Scheme>(
    s: S,
    operands: &LookupOperands<'_>,
    tokens: &[ActivationRow],
    row_accumulators: *mut f32,
) {
    const { assert!(T::PASS_SUB_BLOCKS * T::BYTES <= MAX_PASS_BYTES) };
    let LookupOperands { panel, buffers, block_count, sub_blocks_per_block, .. } = *operands;
    debug_assert!((1..=TOKEN_TILE).contains(&tokens.len()));
    debug_assert!(sub_blocks_per_block.is_multiple_of(A::GROUP_SUB_BLOCKS.max(2)));
    debug_assert!(T::PASS_SUB_BLOCKS == 1 || (T::PASS_SUB_BLOCKS == sub_blocks_per_block && !A::IS_Q8_K));
    let mut token_pointers = [[tokens[0].blocks.cast::<u8>(); MAX_LANES]; 2];
    for (index, token) in tokens.iter().enumerate() {
        token_pointers[index / 8][index % 8] = token.blocks.cast();
    }
    let int_accumulators = buffers.int_accumulators.cast::<S::V>();
    let block_accumulators = buffers.block_accumulators.cast::<[S::V; 2]>();
    let mut previous_scales = [s.zero(); 2];
    for first_sub_block in (0..block_count * sub_blocks_per_block).step_by(T::PASS_SUB_BLOCKS) {
        let (block, index_in_block) = (first_sub_block / sub_blocks_per_block, first_sub_block % sub_blocks_per_block);
        let is_last = index_in_block + 1 == sub_blocks_per_block;
        // SAFETY: the pass lies in the panel, and each `row` is below `panel.row_count`.
        unsafe {
            // `[index in the pass][tokens 0 to 7, tokens 8 to 15]`
            let mut scales = [[s.zero(); 2]; MAX_BLOCK_LENGTH / SUB_BLOCK_LENGTH];
            for index in 0..T::PASS_SUB_BLOCKS {
                let (sub_block, tables) =
                    (operands.first_sub_block + first_sub_block + index, buffers.tables.add(index * T::BYTES));
                scales[index] = build_tables::<S, T>(s, &token_pointers, sub_block, tables);
            }
            // A copy that is only indexed by constants can stay in registers.
            let scales = scales;
            let weight_scales = panel.scales.add(block * panel.row_count);
            macro_rules! for_each_row {
                (|$row:ident, $index:pat_param, $sum:ident| $body:expr) => {
                    look_up_rows::<S, T>(
                        s,
                        operands,
                        first_sub_block,
                        #[inline(always)]
                        |$row, $index, $sum| $body,
                    )
                };
            }
            macro_rules! add_sub_block {
                ($block_sums:expr, $sum:expr, $scales:expr) => {{
                    let (block_sums, sum): ([S::V; 2], _) = ($block_sums, widen_i16(s, $sum));
                    [
                        A::add_int_group(s, block_sums[0], sum[0], $scales[0]),
                        A::add_int_group(s, block_sums[1], sum[1], $scales[1]),
                    ]
                }};
            }
            macro_rules! finish_block {
                ($row:expr, $block_sums:expr) => {{
                    let (block_sums, weight_scale) = ($block_sums, s.load_splat(weight_scales.add($row)));
                    for half in 0..2 {
                        let total = row_accumulators.cast::<S::V>().add(2 * $row + half);
                        s.store(total, A::add_block(s, s.load(total), block_sums[half], weight_scale, scales[0][half]));
                    }
                }};
            }
            // Runs the float steps of the stored integers and of this sub-block's.
            macro_rules! accumulate_floats {
                (first: $is_first:literal, last: $is_last:literal) => {
                    for_each_row!(|row, _, sum| {
                        let block_sums = if $is_first { [s.zero(); 2] } else { *block_accumulators.add(row) };
                        let block_sums = add_sub_block!(block_sums, *int_accumulators.add(row), previous_scales);
                        let block_sums = add_sub_block!(block_sums, sum, scales[0]);
                        if $is_last {
                            finish_block!(row, block_sums)
                        } else {
                            *block_accumulators.add(row) = block_sums
                        }
                    })
                };
            }
            if T::PASS_SUB_BLOCKS > 1 {
                let mut block_sums = [s.zero(); 2];
                for_each_row!(|row, index, sum| {
                    block_sums =
                        add_sub_block!(if index == 0 { [s.zero(); 2] } else { block_sums }, sum, scales[index]);
                    if index + 1 == T::PASS_SUB_BLOCKS {
                        finish_block!(row, block_sums);
                    }
                });
            } else if index_in_block == 0 || (!A::IS_Q8_K && index_in_block % 2 == 0) {
                for_each_row!(|row, _, sum| *int_accumulators.add(row) = sum);
            } else if A::IS_Q8_K && !is_last {
                // Seven sub-blocks of ternary weights cannot overflow 16 bits; eight could.
                for_each_row!(|row, _, sum| *int_accumulators.add(row) = s.add16(sum, *int_accumulators.add(row)));
            } else if A::IS_Q8_K {
                for_each_row!(|row, _, sum| {
                    let (earlier, sum) = (widen_i16(s, *int_accumulators.add(row)), widen_i16(s, sum));
                    finish_block!(
                        row,
                        [s.to_float(s.add32(earlier[0], sum[0])), s.to_float(s.add32(earlier[1], sum[1]))]
                    );
                });
            } else if index_in_block == 1 && is_last {
                accumulate_floats!(first: true, last: true);
            } else if index_in_block == 1 {
                accumulate_floats!(first: true, last: false);
            } else if is_last {
                accumulate_floats!(first: false, last: true);
            } else {
                accumulate_floats!(first: false, last: false);
            }
            previous_scales = scales[0];
        }
    }
}

multiversion!(Lut256: pub(super) look_up_entry = look_up<T: TableSet, A: Scheme>(
    operands: &LookupOperands<'_>, tokens: &[ActivationRow], row_accumulators: *mut f32
));
