//! The vector operations that the kernels are written in, and their backends.
//!
//! A backend is a zero-sized token that exists only if the CPU supports its ISA, so its arithmetic is safe to call. One
//! untyped vector holds bytes, 16-bit or 32-bit integers, or floats; the name of an operation gives the lane width.
//! Everything here is inlined into the functions that `simd::multiversion!` generates, which enable the target
//! features.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
mod bytes;
#[cfg(test)]
mod contract;
mod fixed_width;
mod multiversion;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;
mod reader;
#[cfg(target_arch = "x86_64")]
mod transposing;
mod traps;
#[cfg(target_arch = "x86_64")]
mod x86;

use crate::Isa;
pub(crate) use bytes::SimdBytes;
pub(crate) use fixed_width::{Simd256, Simd512, SimdI8mm};
pub(crate) use multiversion::multiversion;
use reader::DirectReader;
pub(crate) use reader::RowReader;
pub(crate) use traps::FloatExceptionMask;

pub(crate) const MAX_LANES: usize = 16;

/// `mul_add` for code that is compiled without FMA. There `f32::mul_add` calls the C library's `fmaf`, and MinGW's does
/// not round correctly.
pub(crate) trait Fused {
    fn fused(self, factor: f32, addend: f32) -> f32;
}

impl Fused for f32 {
    #[inline]
    fn fused(self, factor: f32, addend: f32) -> f32 {
        libm::fmaf(self, factor, addend)
    }
}

/// One address for each 32-bit lane. A backend uses the first `LANES`.
pub(crate) type LanePointers = [*const u8; MAX_LANES];

/// Unrolls a loop with a constant index, so that the arrays that it indexes stay in registers.
macro_rules! unroll {
    ($index:ident < 2 => $body:block) => {
        unroll!(@each $index, 2, $body, 0 1)
    };
    ($index:ident < 3 => $body:block) => {
        unroll!(@each $index, 3, $body, 0 1 2)
    };
    ($index:ident < 4 => $body:block) => {
        unroll!(@each $index, 4, $body, 0 1 2 3)
    };
    ($index:ident < 5 => $body:block) => {
        unroll!(@each $index, 5, $body, 0 1 2 3 4)
    };
    ($index:ident < $count:expr => $body:block) => {
        const { assert!($count <= 8) };
        unroll!(@each $index, $count, $body, 0 1 2 3 4 5 6 7)
    };
    (@each $index:ident, $count:expr, $body:block, $($value:literal)*) => {
        $(if const { $value < $count } {
            let $index: usize = $value;
            $body
        })*
    };
}
pub(crate) use unroll;

/// Operations on vectors of any width, for the kernels that assign one row to each 32-bit lane.
pub(crate) trait Simd: Copy {
    type V: Copy;
    type RowReader: RowReader<Self>;
    const ISA: Isa;
    const LANES: usize = Self::ISA.params().lanes;
    /// Whether `dot` accumulates into one i32 per lane, instead of two i16.
    const HAS_I32_ACCUMULATOR: bool;
    /// Whether `dot` treats codes of 128 and above as negative. Such codes are allowed only with `HAS_I32_ACCUMULATOR`.
    const SIGNED_CODES: bool = false;
    /// The constant that must be added to an accumulator before `accumulator_to_float`.
    const ACCUMULATOR_OFFSET: i32 = 0;
    /// The number of prefetches that `prefetch_repeatedly` issues.
    const PREFETCH_REPEATS: usize = 4;
    /// The number of tokens whose accumulators for two vectors of rows fit in registers (NR in GEMM terms).
    const TOKEN_TILE: usize;

    /// # Safety
    /// The CPU and the operating system must support this backend.
    unsafe fn assume() -> Self;

    fn splat(self, bits: u32) -> Self::V;
    /// Returns `a` through an empty `asm!`, so that LLVM does not reorder the computations that feed such calls.
    fn optimization_barrier(self, a: Self::V) -> Self::V;
    /// Prefetches the cache line at `address`, which need not be valid.
    fn prefetch(self, address: *const u8);

    fn and(self, a: Self::V, b: Self::V) -> Self::V;
    fn xor(self, a: Self::V, b: Self::V) -> Self::V;
    fn or(self, a: Self::V, b: Self::V) -> Self::V;
    fn add16(self, a: Self::V, b: Self::V) -> Self::V;
    fn add32(self, a: Self::V, b: Self::V) -> Self::V;
    fn shl32(self, a: Self::V, count: u32) -> Self::V;
    fn shr32(self, a: Self::V, count: u32) -> Self::V;
    fn sar32(self, a: Self::V, count: u32) -> Self::V;
    fn shr16(self, a: Self::V, count: u32) -> Self::V;
    fn sar16(self, a: Self::V, count: u32) -> Self::V;
    /// Multiplies `unsigned` bytes below 128 by `signed` bytes, and adds adjacent products into i16 lanes.
    fn maddubs(self, unsigned: Self::V, signed: Self::V) -> Self::V;
    /// Multiplies i16 lanes, and adds adjacent products into i32 lanes.
    fn madd_i16(self, a: Self::V, b: Self::V) -> Self::V;
    /// `pshufb`: in each 128-bit lane, an index below 16 selects that byte, and an index of 128 or above gives zero.
    /// Other indices give an unspecified byte.
    fn shuffle(self, bytes: Self::V, indices: Self::V) -> Self::V;
    /// Broadcasts `bytes` to every 128-bit lane.
    fn repeat(self, bytes: [u8; 16]) -> Self::V;
    /// In each 32-bit lane, adds the four byte products of `codes` and signed `values` to the accumulator `sum`.
    fn dot(self, sum: Self::V, codes: Self::V, values: Self::V) -> Self::V;
    /// Reads each byte as a fraction of 256, and calls `emit(digit_index, digits)` for its first five base-3 digits.
    fn trits(self, bytes: Self::V, emit: impl FnMut(usize, Self::V));

    fn to_float(self, a: Self::V) -> Self::V;
    fn fadd(self, a: Self::V, b: Self::V) -> Self::V;
    fn fmul(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a * b + c`, rounded once.
    fn fma(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    fn fsub(self, a: Self::V, b: Self::V) -> Self::V;
    fn fdiv(self, a: Self::V, b: Self::V) -> Self::V;
    /// `if a > b { a } else { b }`, so the result is `b` if either is NaN.
    fn fmax(self, a: Self::V, b: Self::V) -> Self::V;
    /// `if a < b { a } else { b }`, so the result is `b` if either is NaN.
    fn fmin(self, a: Self::V, b: Self::V) -> Self::V;
    /// `then` where the float `a` is less than `b`, and elsewhere `otherwise`.
    fn select_lt(self, a: Self::V, b: Self::V, then: Self::V, otherwise: Self::V) -> Self::V;
    /// Bit l is set if the float `a` is less than `b` in lane l.
    fn movemask_lt(self, a: Self::V, b: Self::V) -> u32;
    /// Lane l gets lane `l ^ distance`, for a power of two below `LANES`.
    fn shuffle_xor(self, a: Self::V, distance: usize) -> Self::V;
    /// Transposes the first `LANES` vectors as a square matrix of 32-bit elements.
    fn transpose(self, vectors: &mut [Self::V; MAX_LANES]);

    /// Loads four u32 for each lane: lane l of result i is the u32 at `lanes[l] + offset + 4 * i`.
    ///
    /// # Safety
    /// `lanes[l] + offset` must be valid for reads of 16 bytes, for each l below `LANES`.
    unsafe fn load_u32x4(self, lanes: &LanePointers, offset: usize) -> [Self::V; 4];
    /// Loads `LANES` i8 values and sign-extends them to i32.
    ///
    /// # Safety
    /// `address` must be valid for reads of `LANES` bytes.
    unsafe fn load_i8_as_i32(self, address: *const i8) -> Self::V;
    /// Loads `LANES` f16 values and converts them to f32.
    ///
    /// # Safety
    /// `address` must be valid for reads of `2 * LANES` bytes.
    unsafe fn load_f16(self, address: *const u8) -> Self::V;
    /// Loads `LANES` bf16 values and converts them to f32.
    ///
    /// # Safety
    /// `address` must be valid for reads of `2 * LANES` bytes.
    unsafe fn load_bf16(self, address: *const u8) -> Self::V;

    /// Applies `load_f16` to `lanes[l] + offset` for each lane l, and transposes the results.
    ///
    /// # Safety
    /// `lanes` must hold at least `LANES` addresses, each valid for reads of `2 * LANES` bytes at `offset`.
    #[inline(always)]
    unsafe fn load_f16_transposed(self, lanes: &[*const u8], offset: usize) -> [Self::V; MAX_LANES] {
        debug_assert!(lanes.len() >= Self::LANES);
        let mut vectors = [self.zero(); MAX_LANES];
        for lane in 0..Self::LANES {
            // SAFETY: `lanes[lane] + offset` is valid for reads of `2 * LANES` bytes.
            vectors[lane] = unsafe { self.load_f16(lanes[lane].add(offset)) };
        }
        self.transpose(&mut vectors);
        vectors
    }

    /// Prefetches `address + i * distance` for each i below `PREFETCH_REPEATS`. AMD cores drop prefetches while their
    /// miss queue is full, so a memory-bound stream requests each cache line several times.
    #[inline(always)]
    fn prefetch_repeatedly(self, address: *const u8, distance: usize) {
        for repeat_index in 0..Self::PREFETCH_REPEATS {
            self.prefetch(address.wrapping_add(repeat_index * distance));
        }
    }

    #[inline(always)]
    fn abs(self, a: Self::V) -> Self::V {
        self.and(a, self.splat(0x7fff_ffff))
    }

    /// [`Simd::fma`] on scalars.
    #[inline(always)]
    fn fma_scalar(self, a: f32, b: f32, c: f32) -> f32 {
        if Self::ISA == Isa::Portable { a.fused(b, c) } else { a.mul_add(b, c) }
    }

    /// The float in lane 0.
    #[inline(always)]
    fn first(self, a: Self::V) -> f32 {
        // SAFETY: `a` is larger than an f32, and every bit pattern is a valid f32.
        unsafe { std::mem::transmute_copy(&a) }
    }

    #[inline(always)]
    fn zero(self) -> Self::V {
        self.splat(0)
    }

    #[inline(always)]
    fn splat_float(self, value: f32) -> Self::V {
        self.splat(value.to_bits())
    }

    /// # Safety
    /// `address` must be valid for reads of `4 * LANES` bytes, at any alignment.
    #[inline(always)]
    unsafe fn load<T>(self, address: *const T) -> Self::V {
        // SAFETY: `address` is valid for reads of `4 * LANES` bytes.
        unsafe { address.cast::<Self::V>().read_unaligned() }
    }

    /// # Safety
    /// `address` must be valid for writes of `4 * LANES` bytes, at any alignment.
    #[inline(always)]
    unsafe fn store<T>(self, address: *mut T, value: Self::V) {
        // SAFETY: `address` is valid for writes of `4 * LANES` bytes.
        unsafe { address.cast::<Self::V>().write_unaligned(value) }
    }

    /// # Safety
    /// `address` must be valid for reads of 4 bytes, at any alignment.
    #[inline(always)]
    unsafe fn load_splat<T>(self, address: *const T) -> Self::V {
        // SAFETY: `address` is valid for reads of 4 bytes.
        self.splat(unsafe { address.cast::<u32>().read_unaligned() })
    }

    /// `dot` with `values[index]` broadcast to every lane.
    ///
    /// # Safety
    /// `values` must be valid for reads of 16 bytes, and `index` must be below 4.
    #[inline(always)]
    unsafe fn dot_lane(self, sum: Self::V, codes: Self::V, values: *const [u32; 4], index: usize) -> Self::V {
        debug_assert!(index < 4);
        // SAFETY: `values` is valid for reads of 16 bytes, and `index` is below 4.
        self.dot(sum, codes, unsafe { self.load_splat(values.cast::<u32>().add(index)) })
    }

    /// Converts `sum - ACCUMULATOR_OFFSET` to f32. The difference must be within 2^22 of zero.
    #[inline(always)]
    fn accumulator_to_float(self, sum: Self::V) -> Self::V {
        self.to_float(sum)
    }

    /// Broadcasts `integer + ACCUMULATOR_OFFSET`.
    #[inline(always)]
    fn offset_splat(self, integer: i32) -> Self::V {
        self.add32(self.splat(integer as u32), self.splat(Self::ACCUMULATOR_OFFSET as u32))
    }

    /// Adds two accumulators of `dot`.
    #[inline(always)]
    fn add_accumulators(self, a: Self::V, b: Self::V) -> Self::V {
        if Self::HAS_I32_ACCUMULATOR { self.add32(a, b) } else { self.add16(a, b) }
    }

    /// Divides an accumulator of `dot` by four. All of its codes must have been multiples of four.
    #[inline(always)]
    fn divide_accumulator_by_4(self, sum: Self::V) -> Self::V {
        if Self::HAS_I32_ACCUMULATOR { self.sar32(sum, 2) } else { self.sar16(sum, 2) }
    }

    /// Converts an accumulator of `dot` to one i32 per lane.
    #[inline(always)]
    fn widen_accumulator(self, sum: Self::V) -> Self::V {
        if Self::HAS_I32_ACCUMULATOR { sum } else { self.madd_i16(sum, self.splat(0x0001_0001)) }
    }
}
