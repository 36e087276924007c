//! The scores of Q8_0 and Q4_0 keys: exact integer dot products with queries that are quantized to 8 bits.
//!
//! ```text
//! query: [block] QueryBlock
//! panel: [block][words_per_block steps of integers, then one step of f32 scales][panel_width], a key in each lane
//!
//! for block:
//!     for word: int_accumulators[row] += dot(panel[block][word], broadcast(query[row][block].words[word]))
//!     accumulators[row] = fma(int_accumulators[row] * key_scales, query_scale, accumulators[row])
//! ```

use super::tile::{Accumulators, panel_vectors};
use crate::format::SUB_BLOCK_LENGTH;
use crate::op::DataType;
use crate::op::math::ROUNDING_BIAS;
use crate::simd::{LanePointers, MAX_LANES, Simd, unroll};

/// The number of queries whose integer and float accumulators for a panel fit in the registers.
pub(super) const QUANTIZED_QUERY_TILE: usize = 3;

/// 32 quantized elements of a query.
#[repr(C)]
struct QueryBlock {
    /// With [`Simd::HAS_I32_ACCUMULATOR`], each 32-bit word is four i8. Otherwise 16-bit sums of byte products would overflow, so
    /// each four elements are two words of i16: the even elements, then the odd ones.
    words: [[u32; 4]; 4],
    /// `-key_zero_point * sum(elements)`.
    zero_point_correction: i32,
    scale: f32,
}

/// The number of [`QueryBlock::words`] in use.
#[inline(always)]
pub(super) const fn words_per_block<S: Simd>() -> usize {
    if S::HAS_I32_ACCUMULATOR { 8 } else { 16 }
}

/// The offset of packed key elements, for a [`Simd::dot`] whose first operand is unsigned.
#[inline(always)]
const fn key_zero_point<S: Simd>() -> u8 {
    if S::HAS_I32_ACCUMULATOR && !S::SIGNED_CODES { 128 } else { 0 }
}

/// Quantizes `query`, and multiplies its block scales by `scale`.
///
/// # Safety
/// `query` must be valid for reads of `head_dim` floats, a multiple of 32. `out` must be aligned to 4 bytes and valid
/// for writes of `4 * head_dim` bytes.
#[cfg_attr(optimized, inline(always))]
pub(super) unsafe fn quantize_query<S: Simd>(query: *const u8, head_dim: usize, scale: f32, out: *mut u8) {
    const { assert!(size_of::<QueryBlock>() <= 4 * SUB_BLOCK_LENGTH) };
    debug_assert!(head_dim.is_multiple_of(SUB_BLOCK_LENGTH) && out.cast::<QueryBlock>().is_aligned());
    for block in 0..head_dim / SUB_BLOCK_LENGTH {
        // SAFETY: `block < head_dim / 32`, and a `QueryBlock` is no larger than 32 floats.
        unsafe {
            let values = query.cast::<[f32; SUB_BLOCK_LENGTH]>().add(block).read_unaligned();
            // Compared as integers, so that a NaN is the maximum and reaches the scale.
            let mut max_bits = 0;
            for value in values {
                max_bits = value.abs().to_bits().max(max_bits);
            }
            let max_abs = f32::from_bits(max_bits);
            let (factor, mut bytes, mut sum) =
                (if max_abs == 0.0 { 0.0 } else { 127.0 / max_abs }, [0i8; SUB_BLOCK_LENGTH], 0);
            for index in 0..SUB_BLOCK_LENGTH {
                bytes[index] = (values[index] * factor + ROUNDING_BIAS).to_bits() as i8;
                sum += i32::from(bytes[index]);
            }
            let out = out.cast::<QueryBlock>().add(block);
            if S::HAS_I32_ACCUMULATOR {
                out.cast::<[i8; SUB_BLOCK_LENGTH]>().write(bytes);
            } else {
                for index in 0..SUB_BLOCK_LENGTH {
                    out.cast::<i16>().add(index).write(bytes[index / 4 * 4 + [0, 2, 1, 3][index % 4]].into());
                }
            }
            ((*out).zero_point_correction, (*out).scale) =
                (-i32::from(key_zero_point::<S>()) * sum, max_abs / 127.0 * scale);
        }
    }
}

/// Transposes `S::LANES` keys into one vector of each step of a panel.
///
/// # Safety
/// Each of those `keys` must be valid for reads of `data_type.bytes(head_dim)` bytes at `head_offset`. `panel` must be
/// valid for writes of one vector in each of `head_dim` steps, `panel_vectors` vectors apart.
#[inline(always)]
pub(super) unsafe fn pack_quantized_keys<S: Simd>(
    simd: S,
    data_type: DataType,
    keys: &LanePointers,
    head_offset: usize,
    head_dim: usize,
    panel: *mut S::V,
) {
    debug_assert!(data_type.is_quantized() && head_dim.is_multiple_of(SUB_BLOCK_LENGTH));
    for block in 0..head_dim / SUB_BLOCK_LENGTH {
        let (offset, mut scales) = (head_offset + data_type.bytes(block * SUB_BLOCK_LENGTH), [0u16; MAX_LANES]);
        // SAFETY: each key has a whole block at `offset`, which takes `words_per_block + 1 <= 32` steps of `panel`.
        unsafe {
            let panel = panel.add(block * (words_per_block::<S>() + 1) * panel_vectors::<S>());
            for lane in 0..S::LANES {
                scales[lane] = keys[lane].add(offset).cast::<u16>().read_unaligned();
            }
            let low = simd.load_u32x4(keys, offset + 2);
            let high = if data_type == DataType::Q8_0 { simd.load_u32x4(keys, offset + 18) } else { low };
            for k_group in 0..8 {
                let word = if k_group < 4 { low[k_group] } else { high[k_group - 4] };
                // Each element plus 128.
                let unsigned = match data_type {
                    DataType::Q8_0 => simd.xor(word, simd.splat(0x8080_8080)),
                    _ => simd.add32(
                        simd.and(simd.shr32(word, k_group as u32 / 4 * 4), simd.splat(0x0f0f_0f0f)),
                        simd.splat(0x7878_7878),
                    ),
                };
                let signed = simd.xor(unsigned, simd.splat(0x8080_8080));
                if S::HAS_I32_ACCUMULATOR {
                    simd.store(
                        panel.add(k_group * panel_vectors::<S>()),
                        if key_zero_point::<S>() == 0 { signed } else { unsigned },
                    );
                } else {
                    simd.store(panel.add(2 * k_group * panel_vectors::<S>()), simd.sar16(simd.shl32(signed, 8), 8));
                    simd.store(panel.add((2 * k_group + 1) * panel_vectors::<S>()), simd.sar16(signed, 8));
                }
            }
            simd.store(panel.add(words_per_block::<S>() * panel_vectors::<S>()), simd.load_f16(scales.as_ptr().cast()));
        }
    }
}

/// Multiplies `N` quantized queries by `panel`, and prefetches as [`multiply_tile`](super::tile::multiply_tile) does.
///
/// # Safety
/// `panel` must hold `block_count` packed blocks, and `queries` `N` rows of `block_count` quantized blocks,
/// `query_stride` bytes apart.
#[cfg_attr(optimized, inline(always))]
pub(super) unsafe fn multiply_quantized_tile<S: Simd, const N: usize>(
    simd: S,
    mut panel: *const S::V,
    (queries, query_stride): (*const u8, usize),
    block_count: usize,
    (mut prefetch_address, prefetch_stride): (*const u8, usize),
) -> [Accumulators<S>; N] {
    debug_assert!(block_count * size_of::<QueryBlock>() <= query_stride);
    let mut accumulators = [[simd.zero(); 4]; N];
    for block in 0..block_count {
        // SAFETY: `block < block_count` and `row < N`. `panel` advances by one block's steps in each iteration.
        unsafe {
            let (queries, mut int_accumulators) = (queries.cast::<QueryBlock>().add(block), [[simd.zero(); 4]; N]);
            for row in 0..N {
                int_accumulators[row] =
                    [simd.offset_splat((*queries.byte_add(row * query_stride)).zero_point_correction); 4];
            }
            for load_group in 0..words_per_block::<S>() / 4 {
                unroll!(word < 4 => {
                    simd.prefetch(prefetch_address);
                    for row in 0..N {
                        let query = &raw const (*queries.byte_add(row * query_stride)).words[load_group];
                        for vector in 0..panel_vectors::<S>() {
                            let (keys, sum) = (simd.load(panel.add(vector)), int_accumulators[row][vector]);
                            int_accumulators[row][vector] = if S::HAS_I32_ACCUMULATOR {
                                simd.dot_lane(sum, keys, query, word)
                            } else {
                                let products = simd.madd_i16(keys, simd.splat((*query)[word]));
                                simd.optimization_barrier(simd.add32(sum, products))
                            };
                        }
                    }
                    panel = panel.add(panel_vectors::<S>());
                    prefetch_address = prefetch_address.wrapping_add(prefetch_stride);
                });
            }
            for row in 0..N {
                let scale = simd.splat_float((*queries.byte_add(row * query_stride)).scale);
                for vector in 0..panel_vectors::<S>() {
                    let scaled = simd
                        .fmul(simd.accumulator_to_float(int_accumulators[row][vector]), simd.load(panel.add(vector)));
                    accumulators[row][vector] = simd.fma(scaled, scale, accumulators[row][vector]);
                }
            }
            panel = panel.add(panel_vectors::<S>());
        }
    }
    accumulators
}
