//! The dot product of one row of weights with quantized activations, in 256-bit vectors.
//!
//! Both operands are blocks in ggml's layout. One vector holds a sub-block of 32 elements, and one step covers 256
//! elements: eight Q8_0 blocks or one Q8_K block.
//!
//! ```text
//! Q8_0:  for step in row:
//!            sums[i] = sum((codes - 1) * values) of sub-block i, for i in 0..8   // one shared reduction
//!            for block in step:
//!                block_sum = sum(activation_scale[i] * sums[i] for i in block)   // in order
//!                row_accumulator = fma(weight_scale, block_sum, row_accumulator)
//! Q8_K:  for block in row:
//!            block_sum = sum((codes - 1) * values)
//!            row_accumulator = fma(block_sum, weight_scale * activation_scale, row_accumulator)
//! ```

use crate::codec::Codec;
use crate::format::blocks::{BlockQ8_0, BlockQ8K};
use crate::format::{MAX_BLOCK_LENGTH, Packing, SUB_BLOCK_LENGTH};
use crate::op::matmul::activations::scheme::Scheme;
use crate::simd::multiversion;
use crate::simd::{Simd256, unroll};
use std::mem::offset_of;

/// One ISA's build of [`dot`]: `(weights, activations, block_count)`.
pub(crate) type Dot = unsafe fn(*const u8, *const u8, usize) -> f32;

/// # Safety
/// `weights` must be valid for reads of `block_count * C::BYTES` bytes, and `activations` for reads of the blocks that
/// hold `block_count * C::LENGTH` values. With Q8_K, that count must be a multiple of 256.
#[inline(always)]
unsafe fn dot<S: Simd256, C: Codec, A: Scheme>(
    s: S,
    weights: *const u8,
    activations: *const u8,
    block_count: usize,
) -> f32 {
    // SAFETY: `weights` and `activations` each cover `block_count * C::LENGTH` elements.
    unsafe { continue_dot::<S, C, A>(s, weights, activations, block_count, 0.0) }
}

/// Continues a [`dot`] from `row_accumulator` over `block_count` more blocks.
///
/// # Safety
/// As for [`dot`].
#[inline(always)]
pub(super) unsafe fn continue_dot<S: Simd256, C: Codec, A: Scheme>(
    s: S,
    weights: *const u8,
    activations: *const u8,
    block_count: usize,
    mut row_accumulator: f32,
) -> f32 {
    debug_assert!(!A::IS_Q8_K || (block_count * C::LENGTH).is_multiple_of(MAX_BLOCK_LENGTH));
    let (step_count, blocks_per_step) = (block_count * C::LENGTH / MAX_BLOCK_LENGTH, MAX_BLOCK_LENGTH / C::LENGTH);
    let step_bytes = if A::IS_Q8_K { size_of::<BlockQ8K>() } else { 8 * size_of::<BlockQ8_0>() };
    // SAFETY: the steps and the remaining blocks together cover exactly `block_count * C::LENGTH` elements of `weights`
    // and `activations`.
    unsafe {
        let get_step_operands =
            |step: usize| (weights.add(step * blocks_per_step * C::BYTES), activations.add(step * step_bytes));
        if A::IS_Q8_K {
            for (weights, activations) in (0..step_count).map(get_step_operands) {
                row_accumulator = accumulate_q8_k_block::<S, C>(s, weights, activations, row_accumulator);
            }
            return row_accumulator;
        }
        // Software pipelining: a step's float accumulation follows the next step's integer work, so that its latency
        // does not stall that work.
        let mut pending_sums = s.zero();
        for step in 0..step_count {
            let sums = dot_sub_blocks::<S, C>(s, get_step_operands(step), 8);
            if step > 0 {
                row_accumulator =
                    accumulate_blocks::<S, C>(s, get_step_operands(step - 1), 8, pending_sums, row_accumulator);
            }
            pending_sums = sums;
        }
        if step_count > 0 {
            row_accumulator =
                accumulate_blocks::<S, C>(s, get_step_operands(step_count - 1), 8, pending_sums, row_accumulator);
        }
        let (weights, activations) = get_step_operands(step_count);
        for block in 0..block_count % blocks_per_step {
            let block =
                (weights.add(block * C::BYTES), activations.add(block * C::SUB_BLOCKS * size_of::<BlockQ8_0>()));
            row_accumulator = accumulate_blocks::<S, C>(
                s,
                block,
                C::SUB_BLOCKS,
                dot_sub_blocks::<S, C>(s, block, C::SUB_BLOCKS),
                row_accumulator,
            );
        }
    }
    row_accumulator
}

/// Multiplies the weights of `sub_block` by `values`, and adds adjacent products into i16 lanes.
///
/// # Safety
/// `weights` must be valid for reads of `sub_block / C::SUB_BLOCKS + 1` blocks, and `values` of 32 bytes.
#[cfg_attr(optimized, inline(always))]
unsafe fn multiply_sub_block<S: Simd256, C: Codec>(
    s: S,
    weights: *const u8,
    sub_block: usize,
    values: *const u8,
) -> S::V {
    // SAFETY: `weights` includes block `sub_block / C::SUB_BLOCKS`, and `values` has 32 bytes.
    unsafe {
        s.mul_weights(
            C::decode_sub_block(s, weights.add(sub_block / C::SUB_BLOCKS * C::BYTES), sub_block % C::SUB_BLOCKS),
            s.load(values),
        )
    }
}

/// [`multiply_sub_block`] for two sub-blocks in Q2_0's element order, with the first in the even i16 lanes and the
/// second in the odd ones. They share one decoding, and the result is already half reduced.
///
/// # Safety
/// `codes` must be valid for reads of 16 bytes. `values` must point to the `qs` of the first of two consecutive Q8_0
/// blocks, and be valid for reads of 66 bytes.
#[inline(always)]
unsafe fn multiply_sub_block_pair<S: Simd256>(s: S, codes: *const u8, values: *const u8) -> S::V {
    const ZERO: u8 = 128;
    const INTERLEAVE: [u8; 32] = [
        0, ZERO, 8, ZERO, 1, ZERO, 9, ZERO, 2, ZERO, 10, ZERO, 3, ZERO, 11, ZERO, 4, ZERO, 12, ZERO, 5, ZERO, 13, ZERO,
        6, ZERO, 14, ZERO, 7, ZERO, 15, ZERO,
    ];
    // SAFETY: `codes` has 16 bytes and `values` 66. The loads that are offset by 2 bytes include the second block's
    // scale, which `alternate` discards.
    unsafe {
        let bytes = s.shuffle(s.load_2x128(codes, codes), s.bytes(INTERLEAVE));
        let (spread, mask) = (s.or(bytes, s.shl32(bytes, 6)), s.splat(0x0303_0303));
        let second_values = values.add(size_of::<BlockQ8_0>());
        let low_nibble_products =
            s.mul_weights(s.and(spread, mask), s.alternate(s.load(values), s.load(second_values.sub(2))));
        let high_nibble_products =
            s.mul_weights(s.and(s.shr32(spread, 4), mask), s.alternate(s.load(values.add(2)), s.load(second_values)));
        s.add16(low_nibble_products, high_nibble_products)
    }
}

/// Loads `count` (at most 8) f16 scales that are `stride` bytes apart, as f32. The remaining lanes are zero.
///
/// # Safety
/// `first_scale + i * stride` must be valid for reads of 2 bytes, for each i below `count`.
#[cfg_attr(optimized, inline(always))]
pub(crate) unsafe fn load_f16_scales<S: Simd256>(s: S, first_scale: *const u8, stride: usize, count: usize) -> S::V {
    debug_assert!(count <= S::LANES);
    s.gather_f16(
        #[inline(always)]
        |block| {
            let scale = first_scale.wrapping_add(block * stride).cast::<u16>();
            // SAFETY: `scale` is read only if `block` is below `count`.
            if block < count { Some(unsafe { scale.read_unaligned() }) } else { None }
        },
    )
}

/// Returns the integer dot products of `sub_block_count` sub-blocks, one per lane, from one shared reduction.
///
/// # Safety
/// `sub_block_count` must be a multiple of `C::SUB_BLOCKS`, and at most 8. `weights` must be valid for reads of
/// `sub_block_count / C::SUB_BLOCKS` blocks, and `activations` of `sub_block_count` Q8_0 blocks.
#[cfg_attr(optimized, inline(always))]
unsafe fn dot_sub_blocks<S: Simd256, C: Codec>(
    s: S,
    (weights, activations): (*const u8, *const u8),
    sub_block_count: usize,
) -> S::V {
    debug_assert!(sub_block_count <= 8 && sub_block_count.is_multiple_of(C::SUB_BLOCKS));
    let values =
        |sub_block: usize| activations.wrapping_add(sub_block * size_of::<BlockQ8_0>() + offset_of!(BlockQ8_0, qs));
    if const { matches!(C::LAYOUT.packing, Packing::Pairs) } {
        let mut pair_products = [s.zero(); 4];
        unroll!(pair < 4 => {
            let sub_block = 2 * pair;
            if sub_block < sub_block_count {
                let codes = sub_block / C::SUB_BLOCKS * C::BYTES + C::LAYOUT.codes_offset + sub_block % C::SUB_BLOCKS * 8;
                // SAFETY: `sub_block_count` is even, so both sub-blocks lie in `weights` and in `activations`.
                let product = unsafe { multiply_sub_block_pair(s, weights.add(codes), values(sub_block)) };
                pair_products[pair] = s.optimization_barrier(product);
            }
        });
        return s.reduce_even_odd(pair_products);
    }
    let mut products = [s.zero(); 8];
    unroll!(sub_block < 8 => {
        if sub_block < sub_block_count {
            // SAFETY: `sub_block` is below `sub_block_count`, so it lies in `weights` and in `activations`.
            let product = unsafe { multiply_sub_block::<S, C>(s, weights, sub_block, values(sub_block)) };
            products[sub_block] = s.optimization_barrier(product);
        }
    });
    s.reduce_8_vectors(products)
}

/// Scales the `sums` from [`dot_sub_blocks`], and adds each block's result to `row_accumulator`.
///
/// # Safety
/// As for [`dot_sub_blocks`].
#[inline(always)]
unsafe fn accumulate_blocks<S: Simd256, C: Codec>(
    s: S,
    (weights, activations): (*const u8, *const u8),
    sub_block_count: usize,
    sums: S::V,
    mut row_accumulator: f32,
) -> f32 {
    // SAFETY: `activations` has `sub_block_count` Q8_0 blocks.
    let activation_scales = unsafe { load_f16_scales(s, activations, size_of::<BlockQ8_0>(), sub_block_count) };
    // SAFETY: `weights` has `sub_block_count / C::SUB_BLOCKS` blocks.
    let weight_scales = s.floats(unsafe {
        load_f16_scales(s, weights.add(C::LAYOUT.scale_offset), C::BYTES, sub_block_count / C::SUB_BLOCKS)
    });
    // These products are exact in f32, so a separate addition gives the same bits as the reference's FMA.
    let terms = s.floats(s.fmul(activation_scales, s.to_float(sums)));
    for block in 0..sub_block_count / C::SUB_BLOCKS {
        let mut block_sum = terms[block * C::SUB_BLOCKS];
        for sub_block in 1..C::SUB_BLOCKS {
            block_sum += terms[block * C::SUB_BLOCKS + sub_block];
        }
        row_accumulator = s.fma_scalar(weight_scales[block], block_sum, row_accumulator);
    }
    row_accumulator
}

/// Adds the dot product of 256 weights and one Q8_K block to `row_accumulator`.
///
/// # Safety
/// `weights` must be valid for reads of `256 / C::LENGTH` blocks, and `activations` of one Q8_K block.
#[inline(always)]
unsafe fn accumulate_q8_k_block<S: Simd256, C: Codec>(
    s: S,
    weights: *const u8,
    activations: *const u8,
    mut row_accumulator: f32,
) -> f32 {
    // SAFETY: the eight sub-blocks and their scales lie in `weights` and in `activations`.
    unsafe {
        let activation_scale = activations.cast::<f32>().read_unaligned();
        let weight_scales =
            s.floats(load_f16_scales(s, weights.add(C::LAYOUT.scale_offset), C::BYTES, 8 / C::SUB_BLOCKS));
        let mut products = s.zero();
        unroll!(sub_block < 8 => {
            let values = activations.add(offset_of!(BlockQ8K, qs) + sub_block * SUB_BLOCK_LENGTH);
            products = s.add16(products, multiply_sub_block::<S, C>(s, weights, sub_block, values));
            if (sub_block + 1).is_multiple_of(C::SUB_BLOCKS) {
                let block_sum = s.reduce_i16(std::mem::replace(&mut products, s.zero()));
                let scale = weight_scales[sub_block / C::SUB_BLOCKS] * activation_scale;
                row_accumulator = s.fma_scalar(block_sum as f32, scale, row_accumulator);
            }
        });
    }
    row_accumulator
}

multiversion!(Vector256: pub(crate) dot_entry = dot<C: Codec, A: Scheme>(weights: *const u8, values: *const u8, block_count: usize) -> f32);
