//! TQ1_0 and PTQ1_0: a byte is a fraction of 256 whose base-3 digits are the codes.
//!
//! Multiplying by three carries the next digit out of the byte.

use super::{CodeMultiplier, Codec};
use crate::Format;
use crate::format::{BlockLayout, Packing, SUB_BLOCK_LENGTH};
use crate::simd::{Simd, Simd256, unroll};

pub(crate) struct Base3<const FORMAT: usize>;

/// How to decode one sub-block. Each 16 elements come from one 16-byte load, and are decoded in two sets of eight.
#[derive(Clone, Copy)]
struct GatherPlan {
    load_offsets: [usize; 2],
    /// Moves each element's byte to the top of a 16-bit lane.
    indices: [[u8; 32]; 2],
    /// The power of three that makes the element's digit the most significant one.
    powers: [[u8; 32]; 2],
}

impl<const FORMAT: usize> Base3<FORMAT> {
    /// The number of code bytes with five digits, and with four.
    const BYTE_COUNTS: (usize, usize) = match Self::LAYOUT.packing {
        Packing::Trits { five, four } => (five, four),
        _ => panic!("not a base-3 format"),
    };
    const U32_COUNT: usize = (Self::BYTE_COUNTS.0 + Self::BYTE_COUNTS.1).div_ceil(4);

    const GATHER_PLANS: [GatherPlan; 8] = {
        let mut gathers = [GatherPlan { load_offsets: [0; 2], indices: [[128; 32]; 2], powers: [[0; 32]; 2] }; 8];
        let mut element = 0;
        while element < Self::LENGTH {
            let gather = &mut gathers[element / SUB_BLOCK_LENGTH];
            let (half, set) = (element % SUB_BLOCK_LENGTH / 16, element % 16 / 8);
            let (byte, digit) = Self::LAYOUT.locate(element);
            if element % 16 == 0 {
                gather.load_offsets[half] = if byte + 16 > Self::BYTES { Self::BYTES - 16 } else { byte };
            }
            let lane = 16 * half + 2 * (element % 8);
            gather.indices[set][lane + 1] = (byte - gather.load_offsets[half]) as u8;
            gather.powers[set][lane] = 3u8.pow(digit as u32);
            element += 1;
        }
        gathers
    };

    /// Indexed by u32 of the block and by digit: the k-group that starts there.
    const K_GROUPS: [[usize; 5]; 16] = {
        let mut k_groups = [[0; 5]; 16];
        let mut k_group = 0;
        while k_group < Self::LENGTH / 4 {
            let (byte, digit) = Self::LAYOUT.locate(4 * k_group);
            k_groups[byte / 4][digit] = k_group;
            k_group += 1;
        }
        k_groups
    };
}

impl<const FORMAT: usize> Codec for Base3<FORMAT> {
    const LAYOUT: BlockLayout = Format::ALL[FORMAT].layout();

    #[inline(always)]
    unsafe fn decode_sub_block<S: Simd256>(s: S, block: *const u8, sub_block: usize) -> S::V {
        debug_assert!(sub_block < Self::SUB_BLOCKS);
        let gather = &const { &Self::GATHER_PLANS }[sub_block];
        // SAFETY: `block` has `BYTES` bytes, and both `load_offsets` are at most `BYTES - 16`.
        let bytes = unsafe { s.load_2x128(block.add(gather.load_offsets[0]), block.add(gather.load_offsets[1])) };
        let mut sets = [bytes; 2];
        for (index, set) in sets.iter_mut().enumerate() {
            let fraction = s.mul_low16(s.shuffle(bytes, s.bytes(gather.indices[index])), s.bytes(gather.powers[index]));
            *set = s.mul_high16(fraction, s.splat(0x0003_0003));
        }
        s.pack16(sets[0], sets[1])
    }

    #[inline(always)]
    fn load_group_offset(load_group: usize) -> usize {
        // The last load group overlaps the previous one, so that it stays inside the block.
        4 * (4 * load_group).min(Self::U32_COUNT - 4)
    }

    #[cfg_attr(optimized, inline(always))]
    fn decode_k_groups<S: Simd>(
        s: S,
        packed: [S::V; 4],
        load_group: usize,
        _: CodeMultiplier,
        mut emit: impl FnMut(usize, S::V, CodeMultiplier),
    ) {
        unroll!(index < 4 => {
            let u32_index = Self::load_group_offset(load_group) / 4 + index;
            let k_groups = const { &Self::K_GROUPS }[u32_index];
            if u32_index >= 4 * load_group {
                let (is_tail, mut previous) = (4 * u32_index >= Self::BYTE_COUNTS.0, s.zero());
                s.trits(packed[index], #[inline(always)] |digit, codes| {
                    if !is_tail || (Self::BYTE_COUNTS.1 == 4 && digit < 4) {
                        emit(k_groups[digit], codes, CodeMultiplier::One);
                    } else if digit % 2 == 1 {
                        // With a two-byte tail, a k-group consists of two digits of each byte.
                        emit(k_groups[digit - 1], s.or(s.and(previous, s.splat(0xffff)), s.shl32(codes, 16)), CodeMultiplier::One);
                    }
                    previous = codes;
                });
            }
        });
    }
}
