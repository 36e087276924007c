//! Quantizes activations with the bits of ggml's x86 quantizers.

use super::scheme::Scheme;
use crate::format::blocks::{BlockQ8_0, BlockQ8K};
use crate::format::{MAX_BLOCK_LENGTH, SUB_BLOCK_LENGTH};
use crate::simd::{Simd256, multiversion};

/// # Safety
/// `values` must be valid for reads of `block_count * A::ACTIVATION.block_length()` floats, and `output` for
/// writes of `block_count * A::ACTIVATION.block_bytes()` bytes.
#[inline(always)]
unsafe fn quantize_activations<S: Simd256, A: Scheme>(s: S, values: *const f32, output: *mut u8, block_count: usize) {
    debug_assert!(values.is_aligned());
    for block in 0..block_count {
        // SAFETY: `block` is below `block_count`, and the writes need no alignment.
        unsafe {
            let values = values.add(block * A::ACTIVATION.block_length());
            if A::IS_Q8_K {
                output.cast::<BlockQ8K>().add(block).write_unaligned(quantize_q8_k(s, &*values.cast()));
            } else {
                output.cast::<BlockQ8_0>().add(block).write_unaligned(quantize_q8_0(s, &*values.cast()));
            }
        }
    }
}

#[inline(always)]
fn load_sub_block<S: Simd256>(s: S, values: &[f32; SUB_BLOCK_LENGTH]) -> [S::V; 4] {
    // SAFETY: `values` holds four vectors of eight floats.
    unsafe {
        [
            s.load(values.as_ptr()),
            s.load(values[8..].as_ptr()),
            s.load(values[16..].as_ptr()),
            s.load(values[24..].as_ptr()),
        ]
    }
}

#[inline(always)]
fn to_i8_array<S: Simd256>(s: S, vector: S::V) -> [i8; SUB_BLOCK_LENGTH] {
    let mut bytes = [0; SUB_BLOCK_LENGTH];
    // SAFETY: `bytes` has the 32 bytes of a vector.
    unsafe { s.store(bytes.as_mut_ptr(), vector) };
    bytes
}

/// The largest lane. The order of the comparisons is ggml's, which determines how a NaN propagates.
#[inline(always)]
fn reduce_max<S: Simd256>(s: S, vector: S::V) -> f32 {
    let max = |a: f32, b: f32| if a > b { a } else { b };
    let [a, b, c, d, e, f, g, h] = s.floats(vector);
    max(max(max(e, a), max(g, c)), max(max(f, b), max(h, d)))
}

#[inline(always)]
fn quantize_q8_0<S: Simd256>(s: S, values: &[f32; SUB_BLOCK_LENGTH]) -> BlockQ8_0 {
    let mut vectors = load_sub_block(s, values);
    let [a, b, c, d] = vectors;
    let max_abs = reduce_max(s, s.fmax(s.fmax(s.fmax(s.abs(a), s.abs(b)), s.abs(c)), s.abs(d)));
    let inverse_scale = s.splat_float(if max_abs == 0.0 { 0.0 } else { 127.0 / max_abs });
    for vector in &mut vectors {
        *vector = s.round(s.fmul(*vector, inverse_scale));
    }
    BlockQ8_0 { d: s.to_f16_bits(max_abs / 127.0), qs: to_i8_array(s, s.pack32(vectors)) }
}

#[inline(always)]
fn quantize_q8_k<S: Simd256>(s: S, values: &[f32; MAX_BLOCK_LENGTH]) -> BlockQ8K {
    let mut block = BlockQ8K { d: 0.0, qs: [0; MAX_BLOCK_LENGTH], bsums: [0; 16] };
    let sub_blocks = values.as_chunks::<SUB_BLOCK_LENGTH>().0;
    let (mut max_positive, mut max_negated) = (s.zero(), s.zero());
    for sub_block in sub_blocks {
        let (mut positive, mut negated) = (s.zero(), s.zero());
        for vector in load_sub_block(s, sub_block) {
            (positive, negated) = (s.fmax(vector, positive), s.fmax(s.fmul(vector, s.splat_float(-1.0)), negated));
        }
        (max_positive, max_negated) = (s.fmax(positive, max_positive), s.fmax(negated, max_negated));
    }
    // The value with the largest magnitude. Of two that differ only in sign, ggml takes the first.
    let extremum = match (reduce_max(s, max_positive), reduce_max(s, max_negated)) {
        (0.0, 0.0) => return block,
        (positive, negated) if positive == negated => {
            values.iter().copied().find(|value| value.abs() == positive).unwrap_or(positive)
        }
        (positive, negated) if positive > negated => positive,
        (_, negated) => -negated,
    };
    let inverse_scale = -127.0 / extremum;
    let mut pair_sums = [s.zero(); 8];
    let outputs = block.qs.as_chunks_mut::<SUB_BLOCK_LENGTH>().0;
    for ((sub_block, output), pair_sums) in sub_blocks.iter().zip(outputs).zip(&mut pair_sums) {
        let mut vectors = load_sub_block(s, sub_block);
        for vector in &mut vectors {
            // ggml rounds by adding 1.5 * 2^23 and keeping the low byte, which turns NaN into 0.
            let shifted = s.fadd(s.fmul(*vector, s.splat_float(inverse_scale)), s.splat_float(12_582_912.0));
            *vector = s.sar32(s.shl32(shifted, 24), 24);
        }
        let bytes = s.pack32(vectors);
        *output = to_i8_array(s, bytes);
        *pair_sums = s.maddubs(s.splat(0x0101_0101), bytes);
    }
    let sums_of_32 = s.reduce_8_vectors(pair_sums);
    for pair_sums in &mut pair_sums {
        *pair_sums = s.join(*pair_sums, s.zero());
    }
    let sums_of_first_16 = s.reduce_8_vectors(pair_sums);
    let sums_of_16 = s.alternate(sums_of_first_16, s.shl32(s.sub16(sums_of_32, sums_of_first_16), 16));
    // SAFETY: `bsums` has the 32 bytes of a vector.
    unsafe { s.store(block.bsums.as_mut_ptr(), sums_of_16) };
    block.d = 1.0 / inverse_scale;
    block
}

multiversion!(Vector256: pub(crate) quantize_activations_entry = quantize_activations<A: Scheme>(
    values: *const f32, output: *mut u8, block_count: usize
));
