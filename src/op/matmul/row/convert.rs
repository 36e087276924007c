//! Unpacking, dequantization, and the dot product with f32 activations.
//!
//! The weights are one row of blocks in ggml's layout, and the activations are contiguous f32 values. `dot_f32` keeps
//! 32 independent accumulators, in four vectors:
//!
//! ```text
//! for block in row:
//!     weights[..] = codes - 1                  // as i8, in a stack buffer
//!     for lane in 0..32:
//!         block_accumulator = 0
//!         for e in (lane..block_length).step_by(32):
//!             block_accumulator = fma(weights[e], values[e], block_accumulator)
//!         row_accumulators[lane] = fma(scale, block_accumulator, row_accumulators[lane])
//! return the pairwise sum of row_accumulators, at distances 16, 8, 4, 2, 1
//! ```

use super::dot::load_f16_scales;
use crate::codec::Codec;
use crate::format::{MAX_BLOCK_LENGTH, SUB_BLOCK_LENGTH};
use crate::simd::multiversion;
use crate::simd::{Simd256, unroll};

/// # Safety
/// `weights` must be valid for reads of `block_count * C::BYTES` bytes, and `out` for writes of `block_count *
/// C::LENGTH` elements.
#[inline(always)]
unsafe fn unpack<S: Simd256, C: Codec>(s: S, weights: *const u8, out: *mut i8, block_count: usize) {
    for block in 0..block_count {
        unroll!(sub_block < C::SUB_BLOCKS => {
            // SAFETY: `block` is below `block_count`, so its bytes lie in `weights` and its elements in `out`.
            unsafe {
                let codes = C::decode_sub_block(s, weights.add(block * C::BYTES), sub_block);
                s.store(out.add(block * C::LENGTH + sub_block * SUB_BLOCK_LENGTH), s.add8(codes, s.splat(u32::MAX)));
            }
        });
    }
}

/// Unpacks one block into `buffer`, and returns its scale in every lane.
///
/// # Safety
/// `block` must be valid for reads of `C::BYTES` bytes.
#[inline(always)]
unsafe fn unpack_block<S: Simd256, C: Codec>(s: S, block: *const u8, buffer: &mut [i8; MAX_BLOCK_LENGTH]) -> S::V {
    // SAFETY: `block` has `C::BYTES` bytes, and `buffer` has at least `C::LENGTH` elements.
    unsafe {
        unpack::<S, C>(s, block, buffer.as_mut_ptr(), 1);
        // Forces `buffer` through memory: sign-extending loads are cheaper than the shuffles that LLVM would use.
        std::hint::black_box(buffer);
        s.splat_float(s.floats(load_f16_scales(s, block.add(C::LAYOUT.scale_offset), 0, 1))[0])
    }
}

/// # Safety
/// `weights` must be valid for reads of `block_count * C::BYTES` bytes, and `out` for writes of `block_count *
/// C::LENGTH` elements.
#[inline(always)]
unsafe fn dequantize<S: Simd256, C: Codec>(s: S, weights: *const u8, out: *mut f32, block_count: usize) {
    let mut buffer = [0; MAX_BLOCK_LENGTH];
    for block in 0..block_count {
        // SAFETY: `block` is below `block_count`, so its bytes lie in `weights` and its elements in `out`.
        unsafe {
            let scale = unpack_block::<S, C>(s, weights.add(block * C::BYTES), &mut buffer);
            for index in (0..C::LENGTH).step_by(8) {
                let weights_f32 = s.to_float(s.load_i8_as_i32(buffer.as_ptr().add(index)));
                s.store(out.add(block * C::LENGTH + index), s.fmul(weights_f32, scale));
            }
        }
    }
}

/// # Safety
/// `weights` must be valid for reads of `block_count * C::BYTES` bytes, and `values` for reads of `block_count *
/// C::LENGTH` floats.
#[inline(always)]
unsafe fn dot_f32<S: Simd256, C: Codec>(s: S, weights: *const u8, values: *const f32, block_count: usize) -> f32 {
    let mut buffer = [0; MAX_BLOCK_LENGTH];
    let mut row_accumulators = [s.zero(); 4];
    for block in 0..block_count {
        // SAFETY: `block` is below `block_count`, so its bytes lie in `weights` and its elements in `values`.
        unsafe {
            let scale = unpack_block::<S, C>(s, weights.add(block * C::BYTES), &mut buffer);
            unroll!(vector < 4 => {
                let mut block_accumulator = s.zero();
                for sub_block in 0..C::SUB_BLOCKS {
                    let index = sub_block * SUB_BLOCK_LENGTH + 8 * vector;
                    let weights_f32 = s.to_float(s.load_i8_as_i32(buffer.as_ptr().add(index)));
                    block_accumulator = s.fma(weights_f32, s.load(values.add(block * C::LENGTH + index)), block_accumulator);
                }
                row_accumulators[vector] = s.fma(scale, block_accumulator, row_accumulators[vector]);
            });
        }
    }
    let [a, b, c, d, e, f, g, h] = s.floats(
        s.fadd(s.fadd(row_accumulators[0], row_accumulators[2]), s.fadd(row_accumulators[1], row_accumulators[3])),
    );
    ((a + e) + (c + g)) + ((b + f) + (d + h))
}

multiversion!(Vector256: pub(crate) unpack_entry = unpack<C: Codec>(weights: *const u8, out: *mut i8, block_count: usize));
multiversion!(Vector256: pub(crate) dequantize_entry = dequantize<C: Codec>(weights: *const u8, out: *mut f32, block_count: usize));
multiversion!(Vector256: pub(crate) dot_f32_entry = dot_f32<C: Codec>(weights: *const u8, values: *const f32, block_count: usize) -> f32);
