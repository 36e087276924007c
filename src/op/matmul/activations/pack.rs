//! Turns ggml's quantized activation blocks into [`PackedActivationBlock`]s.

use super::PackedActivationBlock;
use super::scheme::Scheme;
use crate::format::SUB_BLOCK_LENGTH;
use crate::format::blocks::{BlockQ8_0, BlockQ8K};
use crate::op::matmul::row::dot::load_f16_scales;
use crate::simd::{Simd256, multiversion};
use std::mem::offset_of;

/// Packs `sub_block_count` sub-blocks, with the values of each in `order`.
///
/// # Safety
/// `quantized` must be valid for reads of `32 * sub_block_count` values in whole blocks of `A::ACTIVATION`, and
/// `packed` for writes of `sub_block_count` elements.
#[inline(always)]
unsafe fn pack_activations<S: Simd256, A: Scheme>(
    s: S,
    order: &[u8; SUB_BLOCK_LENGTH],
    quantized: *const u8,
    packed: *mut PackedActivationBlock,
    sub_block_count: usize,
) {
    debug_assert!((sub_block_count * SUB_BLOCK_LENGTH).is_multiple_of(A::ACTIVATION.block_length()));
    // A shuffle reads 16 bytes, so each half of a sub-block has its own indices. An index from 128 up gives zero.
    let (mut low_indices, mut high_indices) = (*order, *order);
    for index in 0..SUB_BLOCK_LENGTH {
        low_indices[index] |= (order[index] & 16) << 3;
        high_indices[index] = order[index].wrapping_sub(16);
    }
    let (low_indices, high_indices) = (s.bytes(low_indices), s.bytes(high_indices));
    for group_start in (0..sub_block_count).step_by(A::GROUP_SUB_BLOCKS) {
        let mut pair_sums = s.zero();
        // SAFETY: `sub_block` stays below `sub_block_count`, which is a whole number of groups.
        unsafe {
            for sub_block in group_start..group_start + A::GROUP_SUB_BLOCKS {
                let (scale, values) = if A::IS_Q8_K {
                    let block = quantized.add(sub_block / 8 * size_of::<BlockQ8K>());
                    let values = block.add(offset_of!(BlockQ8K, qs) + sub_block % 8 * SUB_BLOCK_LENGTH);
                    (block.cast::<f32>().read_unaligned(), values)
                } else {
                    let block = quantized.add(sub_block * size_of::<BlockQ8_0>());
                    (s.floats(load_f16_scales(s, block, 0, 1))[0], block.add(offset_of!(BlockQ8_0, qs)))
                };
                let (low, high) = (s.load_2x128(values, values), s.load_2x128(values.add(16), values.add(16)));
                let reordered = s.or(s.shuffle(low, low_indices), s.shuffle(high, high_indices));
                pair_sums = s.add16(pair_sums, s.maddubs(s.splat(0x0101_0101), reordered));
                s.store(packed.add(sub_block), reordered);
                (*packed.add(sub_block)).zero_point_correction = 0;
                (*packed.add(sub_block)).scale = scale;
            }
            (*packed.add(group_start)).zero_point_correction = -s.reduce_i16(pair_sums);
        }
    }
}

multiversion!(Vector256: pub(crate) pack_activations_entry = pack_activations<A: Scheme>(
    order: &[u8; SUB_BLOCK_LENGTH], quantized: *const u8, packed: *mut PackedActivationBlock, sub_block_count: usize
));
