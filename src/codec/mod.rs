//! Decodes packed weights into vectors of codes. A code is the weight plus one, so it is never negative.
//!
//! Three codecs cover the six formats. Each decodes a block in two ways:
//! - [`Codec::decode_sub_block`]: 32 codes of one row, in element order, for the single-row kernels.
//! - [`Codec::decode_k_groups`]: one row per 32-bit lane, for matmuls. A k-group is the four codes in one lane,
//!   which one `vpdpbusd` or `sdot` sums.

mod base3;
mod one_bit;
mod two_bit;

use crate::format::{BlockLayout, Packing};
use crate::simd::{RowReader, Simd, Simd256, unroll};
pub(crate) use base3::Base3;
pub(crate) use one_bit::OneBit;
pub(crate) use two_bit::TwoBit;

/// The factor by which the codes of a k-group are scaled. Leaving them multiplied by four saves a shift.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CodeMultiplier {
    One,
    Four,
}

pub(crate) trait Codec {
    const LAYOUT: BlockLayout;
    const BYTES: usize = Self::LAYOUT.bytes;
    const LENGTH: usize = Self::LAYOUT.length;
    const SUB_BLOCKS: usize = Self::LAYOUT.sub_block_count();
    /// The number of 16-byte loads that cover a block's codes.
    const LOAD_GROUPS: usize = (Self::BYTES - 2).div_ceil(16);
    /// Whether [`Self::decode_k_groups`] emits the k-groups in ascending order.
    const K_GROUPS_ARE_IN_ORDER: bool = matches!(Self::LAYOUT.packing, Packing::Bits | Packing::Pairs);
    /// Whether a block can hold code 1, the weight 0.
    const HAS_CODE_1: bool = true;
    /// Whether a block can hold code 3, the weight +2.
    const HAS_CODE_3: bool = false;

    /// Returns the 32 codes of sub-block `sub_block` of `block`.
    ///
    /// # Safety
    /// `block` must be valid for reads of `BYTES` bytes, and `sub_block` must be below `SUB_BLOCKS`.
    unsafe fn decode_sub_block<S: Simd256>(s: S, block: *const u8, sub_block: usize) -> S::V;

    /// The byte offset in a block of the 16 bytes of `load_group`.
    #[inline(always)]
    fn load_group_offset(load_group: usize) -> usize {
        Self::LAYOUT.codes_offset + 16 * load_group
    }

    /// Calls `emit(k_group, codes, multiplier)` for each k-group in `packed`, the 16 bytes of `load_group` from each
    /// row. Eight k-groups form a sub-block, in [`BlockLayout::packed_element_order`]. At most half of the k-groups of
    /// any two sub-blocks have `CodeMultiplier::Four`, and none does unless `max_multiplier` is `Four`.
    fn decode_k_groups<S: Simd>(
        s: S,
        packed: [S::V; 4],
        load_group: usize,
        max_multiplier: CodeMultiplier,
        emit: impl FnMut(usize, S::V, CodeMultiplier),
    );
}

/// Decodes block `block` of each lane's row: calls `emit(k_group, codes)` for each k-group, and returns the scales.
///
/// # Safety
/// The rows of `reader` must have at least `(block + 1) * C::BYTES` bytes, and `reader` must not have advanced past
/// that offset.
#[cfg_attr(optimized, inline(always))]
pub(crate) unsafe fn read_block<S: Simd, C: Codec>(
    s: S,
    reader: &mut S::RowReader,
    block: usize,
    mut emit: impl FnMut(usize, S::V),
) -> S::V {
    reader.advance_to(s, (block + 1) * C::BYTES);
    // SAFETY: every load group and the scale lie inside the block, which `advance_to` has made readable.
    unsafe {
        unroll!(load_group < C::LOAD_GROUPS => {
            let packed = reader.load_u32x4(s, block * C::BYTES + C::load_group_offset(load_group));
            C::decode_k_groups(s, packed, load_group, CodeMultiplier::One, #[inline(always)] |k_group, codes, _| emit(k_group, codes));
        });
        reader.load_f16_scales(s, block * C::BYTES + C::LAYOUT.scale_offset)
    }
}

/// Returns the little-endian bytes of eight 32-bit lanes.
const fn to_le_bytes(lanes: [u32; 8]) -> [u8; 32] {
    let mut bytes = [0; 32];
    let mut offset = 0;
    while offset < 32 {
        bytes[offset] = lanes[offset / 4].to_le_bytes()[offset % 4];
        offset += 1;
    }
    bytes
}

/// Evaluates an expression with `$codec` as the codec of a format.
macro_rules! with_codec {
    ($format:expr, |$codec:ident| $body:expr) => {
        $crate::codec::with_codec!(@each $format, $codec, $body,
            Q2_0: TwoBit, Q1_0: OneBit, TQ1_0: Base3, TQ2_0: TwoBit, PQ2_0: TwoBit, PTQ1_0: Base3)
    };
    (@each $format:expr, $codec:ident, $body:expr, $($name:ident: $type:ident),+) => {
        match $format {$(
            $crate::Format::$name => {
                type $codec = $crate::codec::$type<{ $crate::Format::$name as usize }>;
                $body
            }
        )+}
    };
}
pub(crate) use with_codec;
