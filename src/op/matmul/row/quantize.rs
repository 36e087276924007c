//! Quantizes f32 values to weights, with the same result as ggml's reference quantizers.
//!
//! Each lane processes one block. That preserves the order of Q1_0's float sum, and lets all formats share one loop:
//! add each code, times its digit weight, to the byte that holds it.

use crate::codec::Codec;
use crate::format::{BlockLayout, MAX_BLOCK_LENGTH, Packing};
use crate::op::matmul::weights::WeightTile;
use crate::simd::Simd256;
use crate::simd::multiversion;

/// The maximum number of code bytes in a block.
const MAX_CODE_BYTES: usize = 64;

/// Returns, for each element, the index of its code byte and the weight of its digit in that byte.
const fn digit_weights(layout: BlockLayout) -> [(usize, f32); MAX_BLOCK_LENGTH] {
    let mut weights = [(0, 0.0); MAX_BLOCK_LENGTH];
    let mut element = 0;
    while element < layout.length {
        let (byte, digit) = layout.locate(element);
        let value = match layout.packing {
            Packing::Bits => 1 << digit,
            Packing::Pairs | Packing::PairPlanes => 1 << (2 * digit),
            Packing::Trits { .. } => 3u32.pow(4 - digit as u32),
        };
        weights[element] = (byte, value as f32);
        element += 1;
    }
    weights
}

/// # Safety
/// `values` must be valid for reads of `block_count * C::LENGTH` floats, and `out` for writes of `block_count *
/// C::BYTES` bytes.
#[inline(always)]
unsafe fn quantize<S: Simd256, C: Codec>(s: S, values: *const f32, out: *mut u8, block_count: usize) {
    let BlockLayout { packing, codes_offset, scale_offset, .. } = C::LAYOUT;
    let is_sign_only = matches!(packing, Packing::Bits);
    let input = WeightTile { start: values.cast(), stride: 4 * C::LENGTH, row_count: block_count, block_count: 1 };
    let mut elements = [s.zero(); MAX_BLOCK_LENGTH];
    for first_block in (0..block_count).step_by(S::LANES) {
        let lanes = input.lane_pointers::<S>(first_block);
        let mut magnitude = s.zero();
        for k_group in 0..C::LENGTH / 4 {
            // SAFETY: each address in `lanes` is a block of `values`, with `4 * C::LENGTH` bytes.
            for (index, element) in unsafe { s.load_u32x4(&lanes, 16 * k_group) }.into_iter().enumerate() {
                elements[4 * k_group + index] = element;
                magnitude =
                    if is_sign_only { s.fadd(magnitude, s.abs(element)) } else { s.fmax(s.abs(element), magnitude) };
            }
        }
        let scales =
            s.floats(if is_sign_only { s.fmul(magnitude, s.splat_float(1.0 / C::LENGTH as f32)) } else { magnitude });
        let mut inverse_scales = [0.0; 8];
        for lane in 0..8 {
            inverse_scales[lane] = if scales[lane] > 0.0 { 1.0 / scales[lane] } else { 0.0 };
            // ggml's rounding is undefined where the inverse overflows. Such a block is all zeros.
            inverse_scales[lane] = if inverse_scales[lane].is_finite() { inverse_scales[lane] } else { 0.0f32 };
        }
        // SAFETY: `inverse_scales` has the size of a vector, 32 bytes.
        let inverse_scales = unsafe { s.load(inverse_scales.as_ptr()) };

        let mut byte_values = [s.zero(); MAX_CODE_BYTES];
        for (&element, &(byte, digit_weight)) in elements[..C::LENGTH].iter().zip(const { &digit_weights(C::LAYOUT) }) {
            let digit_weight = s.splat_float(digit_weight);
            let term = if is_sign_only {
                s.and(s.mask_ge(element, s.zero()), digit_weight)
            } else {
                let scaled = s.fmul(element, inverse_scales);
                let above_minus_half = s.mask_ge(scaled, s.splat_float((-0.5f32).next_up()));
                s.fadd(
                    s.and(above_minus_half, digit_weight),
                    s.and(s.mask_ge(scaled, s.splat_float(0.5)), digit_weight),
                )
            };
            byte_values[byte] = s.fadd(byte_values[byte], term);
        }
        let mut bytes = [[0i32; 8]; MAX_CODE_BYTES];
        for byte in 0..C::BYTES - 2 {
            let mut byte_value = byte_values[byte];
            if matches!(packing, Packing::Trits { .. }) {
                // Rounding this gives ceil(256 / 243 * byte_value): no such quotient is less than 1/243 above an
                // integer.
                byte_value = s.fma(byte_value, s.splat_float(256.0 / 243.0), s.splat_float(0.498));
            }
            // SAFETY: `bytes[byte]` has the size of a vector, 32 bytes.
            unsafe { s.store(bytes[byte].as_mut_ptr(), s.round(byte_value)) };
        }
        for lane in 0..S::LANES.min(block_count - first_block) {
            // SAFETY: `first_block + lane` is below `block_count`, so this block lies in `out`.
            unsafe {
                let block = out.add((first_block + lane) * C::BYTES);
                block.add(scale_offset).cast::<u16>().write_unaligned(s.to_f16_bits(scales[lane]));
                for byte in 0..C::BYTES - 2 {
                    block.add(codes_offset + byte).write(bytes[byte][lane] as u8);
                }
            }
        }
    }
}

multiversion!(Vector256: pub(crate) quantize_entry = quantize<C: Codec>(values: *const f32, out: *mut u8, block_count: usize));
