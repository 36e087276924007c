//! Helpers for the 512-bit kernels that vectorize along one Q2_0 row, eight blocks per step.

use crate::Format;
use crate::codec::{Codec, TwoBit};
use crate::simd::{MAX_LANES, Simd512};
use std::array::from_fn;

pub(crate) type Q2_0 = TwoBit<{ Format::Q2_0 as usize }>;

/// The number of blocks that share one horizontal reduction.
pub(crate) const BLOCKS_PER_STEP: usize = 8;
pub(crate) const STEP_BYTES: usize = BLOCKS_PER_STEP * Q2_0::BYTES;

/// Builds a constant vector with `get_value(lane)` in each 16-bit lane.
#[inline(always)]
pub(crate) fn make_u16_lanes<S: Simd512>(s: S, get_value: impl Fn(usize) -> usize) -> S::V {
    let mut lanes = [0u16; 32];
    for lane in 0..32 {
        lanes[lane] = get_value(lane) as u16;
    }
    // SAFETY: `lanes` has the size of a vector, 64 bytes.
    unsafe { s.load(&lanes) }
}

/// Selects `then` in the 32-bit lanes for which the constant `is_selected(lane)` holds, and `otherwise` in the rest.
#[inline(always)]
pub(crate) fn select_lanes<S: Simd512>(s: S, is_selected: impl Fn(usize) -> bool, then: S::V, otherwise: S::V) -> S::V {
    let selector: [f32; MAX_LANES] = from_fn(|lane| f32::from(is_selected(lane)));
    // SAFETY: `selector` has the size of a vector, 64 bytes.
    s.select_lt(s.zero(), unsafe { s.load(&selector) }, then, otherwise)
}

/// Extracts the scale of block `block_of_lane(lane)` into each f32 lane, from the first 128 bytes of a step.
#[inline(always)]
pub(crate) fn extract_block_scales<S: Simd512>(
    s: S,
    [a, b]: [S::V; 2],
    block_of_lane: impl Fn(usize) -> usize,
) -> S::V {
    let indices = make_u16_lanes(s, |lane| (block_of_lane(lane) * Q2_0::BYTES + Q2_0::LAYOUT.scale_offset) / 2);
    s.widen_f16(s.permute2_u16(indices, a, b))
}
