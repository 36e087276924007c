//! Q2_0, PQ2_0 and TQ2_0: four codes in a byte.

use super::{CodeMultiplier, Codec, to_le_bytes};
use crate::Format;
use crate::format::{BlockLayout, Packing};
use crate::simd::{Simd, Simd256, unroll};

/// Transposes 16 bytes as four rows of four.
const TRANSPOSE: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];

pub(crate) struct TwoBit<const FORMAT: usize>;

impl<const FORMAT: usize> TwoBit<FORMAT> {
    const IS_PLANAR: bool = matches!(Self::LAYOUT.packing, Packing::PairPlanes);
}

impl<const FORMAT: usize> Codec for TwoBit<FORMAT> {
    const LAYOUT: BlockLayout = Format::ALL[FORMAT].layout();
    const HAS_CODE_3: bool = true;

    #[inline(always)]
    unsafe fn decode_sub_block<S: Simd256>(s: S, block: *const u8, sub_block: usize) -> S::V {
        debug_assert!(sub_block < Self::SUB_BLOCKS);
        // SAFETY: `block` has `BYTES` bytes, which include the code bytes of `sub_block`: 32 if planar, otherwise 8.
        let shifted = unsafe {
            let codes = block.add(Self::LAYOUT.codes_offset);
            if Self::IS_PLANAR {
                s.shr32(s.load(codes.add(sub_block / 4 * 32)), 2 * (sub_block as u32 % 4))
            } else {
                let bytes = s.join(s.load_splat(codes.add(8 * sub_block)), s.load_splat(codes.add(8 * sub_block + 4)));
                s.shuffle(
                    s.shr32_variable(bytes, s.bytes(const { to_le_bytes([0, 2, 4, 6, 0, 2, 4, 6]) })),
                    s.repeat(TRANSPOSE),
                )
            }
        };
        s.and(shifted, s.splat(0x0303_0303))
    }

    #[cfg_attr(optimized, inline(always))]
    fn decode_k_groups<S: Simd>(
        s: S,
        packed: [S::V; 4],
        load_group: usize,
        max_multiplier: CodeMultiplier,
        mut emit: impl FnMut(usize, S::V, CodeMultiplier),
    ) {
        unroll!(index < 4 => {
            let u32_index = 4 * load_group + index;
            unroll!(digit < 4 => {
                let k_group = if Self::IS_PLANAR { u32_index / 8 * 32 + 8 * digit + u32_index % 8 } else { 4 * u32_index + digit };
                let (shift, mask, multiplier) = if max_multiplier == CodeMultiplier::Four && digit % 2 == 1 {
                    (2 * digit - 2, 0x0c0c_0c0c, CodeMultiplier::Four)
                } else {
                    (2 * digit, 0x0303_0303, CodeMultiplier::One)
                };
                emit(k_group, s.and(s.shr32(packed[index], shift as u32), s.splat(mask)), multiplier);
            });
        });
    }
}
