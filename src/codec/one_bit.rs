//! Q1_0: eight weights in a byte. Its codes are 0 and 2.

use super::{CodeMultiplier, Codec, to_le_bytes};
use crate::Format;
use crate::format::BlockLayout;
use crate::simd::{Simd, Simd256, unroll};

pub(crate) struct OneBit<const FORMAT: usize>;

impl<const FORMAT: usize> Codec for OneBit<FORMAT> {
    const LAYOUT: BlockLayout = Format::ALL[FORMAT].layout();
    const HAS_CODE_1: bool = false;

    #[inline(always)]
    unsafe fn decode_sub_block<S: Simd256>(s: S, block: *const u8, sub_block: usize) -> S::V {
        debug_assert!(sub_block < Self::SUB_BLOCKS);
        // SAFETY: `block` has `BYTES` bytes, which include the 4 code bytes of `sub_block`.
        let bits = unsafe { s.load_splat(block.add(Self::LAYOUT.codes_offset + 4 * sub_block)) };
        // Each lane takes a nibble, and each of the lane's bytes keeps one bit of it.
        let nibbles = s.shr32_variable(bits, s.bytes(const { to_le_bytes([0, 4, 8, 12, 16, 20, 24, 28]) }));
        let broadcast = s.shuffle(nibbles, s.repeat([0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12]));
        s.shuffle(s.repeat([0, 2, 2, 0, 2, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0]), s.and(broadcast, s.splat(0x0804_0201)))
    }

    #[cfg_attr(optimized, inline(always))]
    fn decode_k_groups<S: Simd>(
        s: S,
        packed: [S::V; 4],
        _: usize,
        max_multiplier: CodeMultiplier,
        mut emit: impl FnMut(usize, S::V, CodeMultiplier),
    ) {
        unroll!(sub_block < 4 => {
            unroll!(bit < 8 => {
                let (target_bit, multiplier) = if max_multiplier == CodeMultiplier::Four && bit & 2 != 0 { (3, CodeMultiplier::Four) } else { (1, CodeMultiplier::One) };
                let shifted = match bit.checked_sub(target_bit) {
                    Some(shift) => s.shr32(packed[sub_block], shift as u32),
                    None => s.add32(packed[sub_block], packed[sub_block]),
                };
                emit(8 * sub_block + bit, s.and(shifted, s.splat(0x0101_0101 << target_bit)), multiplier);
            });
        });
    }
}
