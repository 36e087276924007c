//! Float functions with the same bits on every ISA. They use only operations that IEEE 754 rounds correctly.

use crate::simd::{MAX_LANES, Simd};
use std::f32::consts::LOG2_E;

/// 1.5 * 2^23. Adding it to a small float leaves the nearest integer in the low bits of the mantissa.
pub(super) const ROUNDING_BIAS: f32 = 12_582_912.0;
/// ln 2 split for Cody-Waite range reduction: the first term times a small integer is exact.
const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
/// The Taylor series of exp(x), highest power first. For |x| <= ln 2 / 2, the truncation error is below 1e-8.
const EXP: [f32; 8] = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
/// The minimax polynomial for the relative error of 2^x on [-0.5, 0.5].
#[allow(clippy::approx_constant, reason = "the fitted coefficient differs from ln 2")]
const EXP_2: [f32; 6] = [0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0];
/// The Taylor series of tanh(x) / x in powers of x^2, for |x| < `TANH_SERIES_LIMIT`.
const TANH: [f32; 6] = [-1382.0 / 155_925.0, 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
const TANH_SERIES_LIMIT: f32 = 0.4;

#[inline(always)]
fn evaluate_polynomial<S: Simd>(simd: S, coefficients: &[f32], x: S::V) -> S::V {
    let mut sum = simd.splat_float(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = simd.fma(sum, x, simd.splat_float(coefficient));
    }
    sum
}

/// exp(x) for x <= 89. It returns 0 below about -87.7, and propagates NaN.
#[inline(always)]
pub(super) fn exp_below_89<S: Simd>(simd: S, x: S::V) -> S::V {
    let x = simd.fmax(simd.splat_float(-88.0), x);
    // The sum includes the exponent bias, so a left shift turns it into the power of two.
    let shifted = simd.fma(x, simd.splat_float(LOG2_E), simd.splat_float(ROUNDING_BIAS + 127.0));
    let exponent = simd.fsub(shifted, simd.splat_float(ROUNDING_BIAS + 127.0));
    let remainder = simd.fma(exponent, simd.splat_float(-LN_2[1]), simd.fma(exponent, simd.splat_float(-LN_2[0]), x));
    simd.fmul(evaluate_polynomial(simd, &EXP, remainder), simd.shl32(shifted, 23))
}

/// exp(x) for x <= 0, in fewer instructions. The relative error grows with |x|, where softmax weights are negligible.
#[inline(always)]
pub(super) fn fast_exp<S: Simd>(simd: S, x: S::V) -> S::V {
    let x = simd.fmax(simd.splat_float(-127.0), simd.fmul(x, simd.splat_float(LOG2_E)));
    let shifted = simd.fadd(x, simd.splat_float(ROUNDING_BIAS + 127.0));
    let remainder = simd.fsub(x, simd.fsub(shifted, simd.splat_float(ROUNDING_BIAS + 127.0)));
    simd.fmul(evaluate_polynomial(simd, &EXP_2, remainder), simd.shl32(shifted, 23))
}

/// exp(x) for any x. It overflows to +inf above about 88.4.
#[inline(always)]
pub(super) fn exp<S: Simd>(simd: S, x: S::V) -> S::V {
    exp_below_89(simd, simd.fmin(simd.splat_float(89.0), x))
}

/// 1 + exp(-x).
#[inline(always)]
pub(super) fn sigmoid_denominator<S: Simd>(simd: S, x: S::V) -> S::V {
    simd.fadd(simd.splat_float(1.0), exp(simd, simd.xor(x, simd.splat_float(-0.0))))
}

#[inline(always)]
pub(super) fn tanh<S: Simd>(simd: S, x: S::V) -> S::V {
    let (one, magnitude) = (simd.splat_float(1.0), simd.abs(x));
    let large =
        simd.fsub(one, simd.fdiv(simd.splat_float(2.0), simd.fadd(exp(simd, simd.fadd(magnitude, magnitude)), one)));
    let small = simd.fmul(magnitude, evaluate_polynomial(simd, &TANH, simd.fmul(magnitude, magnitude)));
    simd.xor(simd.select_lt(magnitude, simd.splat_float(TANH_SERIES_LIMIT), small, large), simd.xor(x, magnitude))
}

/// Stores the first `count` float lanes of `value`.
///
/// # Safety
/// `out` must be valid for writes of `count.min(S::LANES)` floats.
#[inline(always)]
pub(super) unsafe fn store_partial<S: Simd>(simd: S, out: *mut f32, value: S::V, count: usize) {
    // SAFETY: both branches write `count.min(S::LANES)` floats to `out`.
    unsafe {
        if count >= S::LANES {
            simd.store(out, value);
        } else {
            let copy = [value];
            out.cast::<u8>().copy_from_nonoverlapping(copy.as_ptr().cast(), 4 * count);
        }
    }
}

/// The maximum of the lanes, broadcast to every lane.
#[inline(always)]
pub(super) fn reduce_max<S: Simd>(simd: S, mut x: S::V) -> S::V {
    for step in (0..S::LANES.ilog2()).rev() {
        x = simd.fmax(x, simd.shuffle_xor(x, 1 << step));
    }
    x
}

/// 16 accumulators, at any vector width. Element `e` of a row is added to accumulator `e % 16`.
pub(super) type Accumulators16<S> = [<S as Simd>::V; 2];

/// Sums the accumulators as a tree: lane `l + 8` is added to lane `l`, then `l + 4`, `l + 2` and `l + 1`.
#[inline(always)]
pub(super) fn reduce_sum<S: Simd>(simd: S, accumulators: Accumulators16<S>) -> f32 {
    let mut x = if S::LANES == MAX_LANES { accumulators[0] } else { simd.fadd(accumulators[0], accumulators[1]) };
    for step in (0..S::LANES.ilog2()).rev() {
        x = simd.fadd(x, simd.shuffle_xor(x, 1 << step));
    }
    simd.first(x)
}

/// Scalar versions of these functions, for the reference implementations.
#[cfg(feature = "trial")]
pub(super) mod reference {
    use super::*;
    use crate::simd::Fused;

    fn evaluate_polynomial(coefficients: &[f32], x: f32) -> f32 {
        coefficients.iter().copied().reduce(|sum, coefficient| sum.fused(x, coefficient)).unwrap()
    }

    pub fn exp(x: f32) -> f32 {
        let x = x.clamp(-88.0, 89.0);
        let exponent = x.fused(LOG2_E, ROUNDING_BIAS + 127.0) - (ROUNDING_BIAS + 127.0);
        let power = if exponent < -126.0 { 0.0 } else { 2f64.powi(exponent as i32) as f32 };
        evaluate_polynomial(&EXP, exponent.fused(-LN_2[1], exponent.fused(-LN_2[0], x))) * power
    }

    pub fn fast_exp(x: f32) -> f32 {
        let x = (x * LOG2_E).clamp(-127.0, 0.0);
        let exponent = x.round_ties_even();
        evaluate_polynomial(&EXP_2, x - exponent)
            * if exponent < -126.0 { 0.0 } else { 2f64.powi(exponent as i32) as f32 }
    }

    pub fn tanh(x: f32) -> f32 {
        let magnitude = x.abs();
        if magnitude < TANH_SERIES_LIMIT {
            magnitude * evaluate_polynomial(&TANH, magnitude * magnitude)
        } else {
            1.0 - 2.0 / (exp(2.0 * magnitude) + 1.0)
        }
        .copysign(x)
    }

    pub fn reduce_sum<T: Copy + std::ops::AddAssign>(mut accumulators: [T; 16]) -> T {
        for distance in [8, 4, 2, 1] {
            for lane in 0..distance {
                accumulators[lane] += accumulators[lane + distance];
            }
        }
        accumulators[0]
    }

    #[test]
    fn exp_and_tanh_are_within_their_error_bounds() {
        for x in (-87_000..88_000).map(|step| step as f32 / 1000.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 1.0e-7, "exp({x})");
            let (negative, bound) = (-x.abs().min(87.0), 2e-7 + 1e-7 * f64::from(x.abs()));
            assert!(
                (f64::from(fast_exp(negative)) / f64::from(negative).exp() - 1.0).abs() < bound,
                "fast_exp({negative})"
            );
            let x = x / 16.0;
            assert!((f64::from(tanh(x)) - f64::from(x).tanh()).abs() <= 3e-7 * f64::from(x).tanh().abs(), "tanh({x})");
        }
        assert_eq!([f32::NEG_INFINITY, 0.0, f32::INFINITY].map(exp), [0.0, 1.0, f32::INFINITY]);
    }
}
