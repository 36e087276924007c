//! The float steps of a ternary matmul, which depend on the activation format.
//!
//! Integer sums are exact, so a kernel may compute them in any order. The float steps determine the result's
//! bits, so they are written once, here. Kernels vectorize them across rows or tokens, never along a row.

use crate::Activation;
use crate::simd::Simd;

/// How integer dot products become a row's float result.
pub(crate) trait Scheme {
    const ACTIVATION: Activation;
    /// The sub-blocks in an accumulation group: their dot products are summed as integers.
    const GROUP_SUB_BLOCKS: usize;
    /// Whether an activation block spans whole weight blocks, so that its scale is applied once for each.
    const IS_Q8_K: bool = matches!(Self::ACTIVATION, Activation::Q8_K);

    /// Adds an accumulation group's dot products, already converted to floats, to a block's accumulator.
    fn add_group<S: Simd>(s: S, block_accumulator: S::V, dot_products: S::V, activation_scale: S::V) -> S::V;

    /// Adds a finished block to a row's accumulator.
    fn add_block<S: Simd>(s: S, row_accumulator: S::V, block: S::V, weight_scale: S::V, activation_scale: S::V)
    -> S::V;

    /// [`Self::add_group`] for integers that include [`Simd::ACCUMULATOR_OFFSET`].
    #[inline(always)]
    fn add_int_group<S: Simd>(s: S, block_accumulator: S::V, int_accumulator: S::V, activation_scale: S::V) -> S::V {
        Self::add_group(s, block_accumulator, s.accumulator_to_float(int_accumulator), activation_scale)
    }
}

/// `block = fma(activation_scale, dot, block)` for each 32 weights, then `row = fma(weight_scale, block, row)`.
pub(crate) struct Q8_0;

/// `row = fma(weight_scale * activation_scale, dot, row)`, where `dot` covers the whole weight block.
#[allow(non_camel_case_types, reason = "ggml's name")]
pub(crate) struct Q8_K;

impl Scheme for Q8_0 {
    const ACTIVATION: Activation = Activation::Q8_0;
    const GROUP_SUB_BLOCKS: usize = 1;

    #[inline(always)]
    fn add_group<S: Simd>(s: S, block_accumulator: S::V, dot_products: S::V, activation_scale: S::V) -> S::V {
        s.fma(activation_scale, dot_products, block_accumulator)
    }

    #[inline(always)]
    fn add_block<S: Simd>(s: S, row_accumulator: S::V, block: S::V, weight_scale: S::V, _: S::V) -> S::V {
        s.fma(weight_scale, block, row_accumulator)
    }
}

impl Scheme for Q8_K {
    const ACTIVATION: Activation = Activation::Q8_K;
    const GROUP_SUB_BLOCKS: usize = 4;

    /// The addition is exact, because both operands are integers below 2^24.
    #[inline(always)]
    fn add_group<S: Simd>(s: S, block_accumulator: S::V, dot_products: S::V, _: S::V) -> S::V {
        s.fadd(block_accumulator, dot_products)
    }

    #[inline(always)]
    fn add_block<S: Simd>(
        s: S,
        row_accumulator: S::V,
        block: S::V,
        weight_scale: S::V,
        activation_scale: S::V,
    ) -> S::V {
        s.fma(s.fmul(weight_scale, activation_scale), block, row_accumulator)
    }
}

/// The accumulation groups in a block of `sub_block_count` sub-blocks. In a const context, a pairing whose
/// groups do not tile the block fails to compile.
pub(crate) const fn count_groups<A: Scheme>(sub_block_count: usize) -> usize {
    assert!(sub_block_count > 0 && sub_block_count.is_multiple_of(A::GROUP_SUB_BLOCKS));
    sub_block_count / A::GROUP_SUB_BLOCKS
}

/// Evaluates an expression with `$scheme` as the [`Scheme`] of an activation format.
macro_rules! with_scheme {
    ($activation:expr, |$scheme:ident| $body:expr) => {
        match $activation {
            $crate::Activation::Q8_0 => {
                type $scheme = $crate::op::matmul::activations::scheme::Q8_0;
                $body
            }
            $crate::Activation::Q8_K => {
                type $scheme = $crate::op::matmul::activations::scheme::Q8_K;
                $body
            }
        }
    };
}
pub(crate) use with_scheme;

/// Evaluates an expression with the codec and the scheme of a pairing that `Format::activations` lists. Only those
/// pairings are compiled.
macro_rules! with_pairing {
    ($format:expr, $activation:expr, |$codec:ident, $scheme:ident| $body:expr) => {
        $crate::op::matmul::activations::scheme::with_pairing!(@each $format, $activation, $codec, $scheme, $body,
            Q2_0 as TwoBit: Q8_0; Q1_0 as OneBit: Q8_0; TQ1_0 as Base3: Q8_K Q8_0; TQ2_0 as TwoBit: Q8_K;
            PQ2_0 as TwoBit: Q8_K Q8_0; PTQ1_0 as Base3: Q8_0)
    };
    (@each $format:expr, $activation:expr, $codec:ident, $scheme:ident, $body:expr,
     $($name:ident as $type:ident: $($paired:ident)+);+) => {
        match $format {$(
            $crate::Format::$name => {
                type $codec = $crate::codec::$type<{ $crate::Format::$name as usize }>;
                const _: () = assert!([$($crate::Activation::$paired),+].len() == $crate::Format::$name.activations().len());
                match $activation {
                    $($crate::Activation::$paired => {
                        type $scheme = $crate::op::matmul::activations::scheme::$paired;
                        $body
                    })+
                    #[allow(unreachable_patterns, reason = "some formats support every activation format")]
                    _ => unreachable!("the pairing of `format` and `activation` is checked first"),
                }
            }
        )+}
    };
}
pub(crate) use with_pairing;
