//! The dot product of one Q2_0 row with Q8_0 activations, in 512-bit vectors.
//!
//! Both operands are blocks in ggml's layout. One vector holds the 64 elements of a Q2_0 block, which correspond to two
//! Q8_0 blocks, and one step covers eight Q2_0 blocks.
//!
//! ```text
//! for step in row:
//!     products[b] = vpdpbusd(codes, values) - sum of values, for b in 0..8   // 16 i32 each
//!     sub_block_sums = activation_scales * reduce(products)                 // lanes b and 8 + b
//!     for b in 0..8:
//!         row_accumulator = fma(weight_scale[b], sub_block_sums[b] + sub_block_sums[8 + b], row_accumulator)
//! the 256-bit kernel adds the remaining blocks
//! ```

use crate::codec::Codec;
use crate::format::blocks::BlockQ8_0;
use crate::op::matmul::activations::scheme::Q8_0;
use crate::op::matmul::row::dot::continue_dot;
use crate::op::matmul::weights::q2_0_avx512::{
    BLOCKS_PER_STEP, Q2_0, extract_block_scales, make_u16_lanes, select_lanes,
};
use crate::simd::multiversion;
use crate::simd::{MAX_LANES, Simd512, unroll};
use std::mem::offset_of;

/// The bytes of Q8_0 activations that correspond to one Q2_0 block.
const ACTIVATION_BYTES: usize = 2 * size_of::<BlockQ8_0>();

/// # Safety
/// `weights` must be valid for reads of `block_count * Q2_0::BYTES` bytes, and `activations` of `block_count *
/// ACTIVATION_BYTES` bytes.
#[inline(always)]
unsafe fn dot_avx512<S: Simd512>(s: S, weights: *const u8, activations: *const u8, block_count: usize) -> f32 {
    let mut row_accumulator = 0.0;
    // SAFETY: the steps and the remainder together cover exactly `block_count` blocks of both operands. A step has 144
    // bytes of weights, of which the scale loads read the first 128.
    unsafe {
        let get_block_operands =
            |block: usize| (weights.add(block * Q2_0::BYTES), activations.add(block * ACTIVATION_BYTES));
        for (weights, activations) in
            (0..block_count / BLOCKS_PER_STEP).map(|step| get_block_operands(step * BLOCKS_PER_STEP))
        {
            let mut products = [s.zero(); BLOCKS_PER_STEP];
            unroll!(block < 8 => {
                let codes = weights.add(block * Q2_0::BYTES + Q2_0::LAYOUT.codes_offset);
                products[block] = multiply_block(s, codes, activations.add(block * ACTIVATION_BYTES));
            });
            // These products are exact in f32, so a separate addition gives the same bits as the reference's FMA.
            let sub_block_sums =
                s.fmul(load_activation_scales(s, activations), s.to_float(s.reduce_256_bit_lanes(products)));
            let scales =
                extract_block_scales(s, [s.load(weights), s.load(weights.add(64))], |lane| lane % BLOCKS_PER_STEP);
            let mut terms = [0f32; MAX_LANES];
            s.store(
                &raw mut terms,
                select_lanes(
                    s,
                    |lane| lane >= BLOCKS_PER_STEP,
                    scales,
                    s.fadd(sub_block_sums, s.shuffle_xor(sub_block_sums, BLOCKS_PER_STEP)),
                ),
            );
            unroll!(block < 8 => {
                // Volatile loads are cheaper than the shuffles that LLVM would use to extract the lanes.
                let [sum, scale] = [&raw const terms[block], &raw const terms[BLOCKS_PER_STEP + block]];
                row_accumulator = s.fma_scalar(scale.read_volatile(), sum.read_volatile(), row_accumulator);
            });
        }
        let (weights, activations) = get_block_operands(block_count - block_count % BLOCKS_PER_STEP);
        continue_dot::<S::Half, Q2_0, Q8_0>(
            s.half(),
            weights,
            activations,
            block_count % BLOCKS_PER_STEP,
            row_accumulator,
        )
    }
}

/// Loads a step's 16 activation scales: lane b for the first sub-block of block b, and lane 8 + b for its second.
///
/// # Safety
/// `activations` must be valid for reads of `BLOCKS_PER_STEP * ACTIVATION_BYTES` bytes.
#[inline(always)]
unsafe fn load_activation_scales<S: Simd512>(s: S, activations: *const u8) -> S::V {
    let indices = make_u16_lanes(s, |lane| {
        (lane % 2 * ACTIVATION_BYTES + lane / BLOCKS_PER_STEP % 2 * size_of::<BlockQ8_0>()) / 2
    });
    let mut f16_scales = s.zero();
    unroll!(pair < 4 => {
        let start = 2 * pair * ACTIVATION_BYTES;
        // SAFETY: the loads read the first 128 of this pair's `2 * ACTIVATION_BYTES` (136) bytes.
        let (a, b) = unsafe { (s.load(activations.add(start)), s.load(activations.add(start + 64))) };
        f16_scales = select_lanes(s, |lane| lane % 4 >= pair, s.permute2_u16(indices, a, b), f16_scales);
    });
    s.widen_f16(f16_scales)
}

/// Multiplies a block's 64 weights by their activations, and sums each k-group into an i32 lane.
///
/// # Safety
/// `codes` must be valid for reads of 16 bytes, and `activations` of `ACTIVATION_BYTES` bytes.
#[inline(always)]
unsafe fn multiply_block<S: Simd512>(s: S, codes: *const u8, activations: *const u8) -> S::V {
    let (byte_of_lane, nibble_of_lane) =
        (make_u16_lanes(s, |lane| 0x8000 + lane / 2), make_u16_lanes(s, |lane| lane % 2 * 4));
    let codes_of_nibble = make_u16_lanes(s, |index| index & 3 | (index & 12) << 6);
    // SAFETY: `codes` has 16 bytes, and `activations` has two Q8_0 blocks.
    unsafe {
        let bytes = s.shuffle(s.repeat(codes.cast::<[u8; 16]>().read()), byte_of_lane);
        let codes = s.permute_u16(s.shr16_variable(bytes, nibble_of_lane), codes_of_nibble);
        let first = activations.add(offset_of!(BlockQ8_0, qs));
        let values = s.load_2x256(first, first.add(size_of::<BlockQ8_0>()));
        // weight * value = code * value - value, and -value = !value + 1. The initial 4 is that 1, four times.
        s.dot(s.dot(s.splat(4), codes, values), s.splat(0x0101_0101), s.xor(values, s.splat(!0)))
    }
}

multiversion!(Avx512: pub(crate) dot_avx512_entry = dot_avx512(weights: *const u8, values: *const u8, block_count: usize) -> f32);
