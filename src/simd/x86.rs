//! Macros and helpers that the x86 backends share.

use super::{Simd, unroll};

/// Implements each operation as one intrinsic with the same vector arguments.
macro_rules! intrinsics {
    ($($name:ident($($vector:ident),+) = $intrinsic:expr;)*) => {$(
        #[inline(always)]
        #[allow(clippy::missing_transmute_annotations, clippy::useless_transmute)]
        fn $name(self, $($vector: Self::V),+) -> Self::V {
            // SAFETY: `self` guarantees the instruction set, and any bits are valid in any vector type.
            unsafe { std::mem::transmute($intrinsic($(std::mem::transmute($vector)),+)) }
        }
    )*};
}
pub(super) use intrinsics;

/// Implements shifts. Their counts are constants once inlined, and compile to immediates.
macro_rules! shifts {
    ($($name:ident = $intrinsic:ident;)*) => {$(
        #[inline(always)]
        fn $name(self, a: Self::V, count: u32) -> Self::V {
            // SAFETY: `self` guarantees the instruction set.
            unsafe { $intrinsic(a, _mm_cvtsi32_si128(count as i32)) }
        }
    )*};
}
pub(super) use shifts;

/// Implements operations that return the results of an unpack-low and an unpack-high intrinsic.
macro_rules! unpacks {
    ($($name:ident = $low:ident, $high:ident;)*) => {$(
        #[inline(always)]
        fn $name(self, a: Self::V, b: Self::V) -> [Self::V; 2] {
            // SAFETY: `self` guarantees the instruction set.
            unsafe { [$low(a, b), $high(a, b)] }
        }
    )*};
}
pub(super) use unpacks;

/// Interleaves the high bytes of the 16-bit lanes of `even` and `odd`: the carries of two byte multiplications.
#[inline(always)]
fn extract_carries<S: Simd>(s: S, even: S::V, odd: S::V) -> S::V {
    s.or(s.shr16(even, 8), s.and(odd, s.splat(0xff00_ff00)))
}

/// [`Simd::trits`], two digits at a time. It relies on x86's `maddubs`, which takes any unsigned byte.
#[cfg_attr(optimized, inline(always))]
pub(super) fn trits<S: Simd>(s: S, bytes: S::V, mut emit: impl FnMut(usize, S::V)) {
    let high_digit_lut = s.repeat([0, 0, 0, 1, 1, 1, 2, 2, 2, 0, 0, 0, 0, 0, 0, 0]);
    let low_digit_lut = s.repeat([0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 0, 0, 0, 0, 0, 0]);
    // Each multiplier is paired with a zero, so that `maddubs` uses only one byte of each 16-bit lane.
    let (nine, three) = (s.splat(0x0009_0009), s.splat(0x0003_0003));
    let (even, odd) = (s.maddubs(bytes, nine), s.maddubs(bytes, s.splat(0x0900_0900)));
    let digits_0_1 = extract_carries(s, even, odd);
    let (even, odd) = (s.maddubs(even, nine), s.maddubs(odd, nine));
    let digits_2_3 = extract_carries(s, even, odd);
    let digit_4 = extract_carries(s, s.maddubs(even, three), s.maddubs(odd, three));
    let digits = [
        s.shuffle(high_digit_lut, digits_0_1),
        s.shuffle(low_digit_lut, digits_0_1),
        s.shuffle(high_digit_lut, digits_2_3),
        s.shuffle(low_digit_lut, digits_2_3),
        digit_4,
    ];
    unroll!(digit < 5 => {
        emit(digit, digits[digit]);
    });
}
