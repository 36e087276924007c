//! Small pieces that several kernels share.

use crate::Isa;
use crate::op::matmul::config::MatmulConfig;
use crate::simd::Simd;
use std::ops::Range;

/// Splits `token_count` tokens into tiles of at most `max_tile`. A last tile of one token would be bound by the
/// latency of its own additions, so the last two tiles are made even.
#[inline(always)]
pub(super) fn split_tokens(token_count: usize, max_tile: usize) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let (start, remaining) = (end, token_count - end);
        let is_second_to_last = remaining > max_tile && remaining < 2 * max_tile;
        end += if is_second_to_last { remaining.div_ceil(2) } else { remaining.min(max_tile) };
        (remaining > 0).then_some(start..end)
    })
}

/// In each 32-bit lane, pairs the low 16 bits of `even` and `odd`, and then their high 16 bits.
#[inline(always)]
pub(super) fn interleave_u16<S: Simd>(s: S, even: S::V, odd: S::V) -> [S::V; 2] {
    [s.or(s.and(even, s.splat(0xffff)), s.shl32(odd, 16)), s.or(s.shr32(even, 16), s.and(odd, s.splat(0xffff_0000)))]
}

/// Cycles for 32 weights of one row, in the kernels that multiply.
pub(super) struct MultiplyCosts {
    /// To decode them from the file's layout into a panel.
    pub decode: f32,
    /// To multiply them with one token.
    pub multiply: f32,
}

impl MultiplyCosts {
    /// The figures for `avx2` were measured on a Zen 3, and those for the VNNI ISAs on a Zen 5. The other ISAs
    /// only need the order of the kernels that those give.
    pub fn get(config: &MatmulConfig) -> Self {
        let (decode, multiply_by_activation) = match config.isa() {
            Isa::Portable | Isa::Avx2 | Isa::DotProd | Isa::I8mm => (1.6, [0.96, 0.81]),
            Isa::AvxVnni => (1.6, [0.68, 0.61]),
            Isa::Avx512 => (1.4, [0.35, 0.31]),
        };
        Self { decode, multiply: multiply_by_activation[config.activation as usize] }
    }
}
