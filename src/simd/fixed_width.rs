//! Additional operations of the backends whose vectors have a known width.

use super::Simd;

/// 256-bit vectors, for the kernels that keep one sub-block of a row, or 16 tokens, in a vector.
pub(crate) trait Simd256: Simd {
    /// Converts the f16 bits `get_bits(lane)` to f32 in each lane; `None` gives zero.
    fn gather_f16(self, get_bits: impl Fn(usize) -> Option<u16>) -> Self::V;
    /// # Safety
    /// `low` and `high` must each be valid for reads of 16 bytes.
    unsafe fn load_2x128(self, low: *const u8, high: *const u8) -> Self::V;
    /// The low 16 bytes of `low` and the high 16 of `high`.
    fn join(self, low: Self::V, high: Self::V) -> Self::V;
    /// The even 16-bit lanes of `even` and the odd ones of `odd`.
    fn alternate(self, even: Self::V, odd: Self::V) -> Self::V;

    fn add8(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub16(self, a: Self::V, b: Self::V) -> Self::V;
    fn shr32_variable(self, a: Self::V, counts: Self::V) -> Self::V;
    fn mul_low16(self, a: Self::V, b: Self::V) -> Self::V;
    /// The high 16 bits of each unsigned 16-bit product.
    fn mul_high16(self, a: Self::V, b: Self::V) -> Self::V;
    /// In each 128-bit lane: the i16 elements of `a`, then those of `b`, saturated to i8.
    fn pack16(self, a: Self::V, b: Self::V) -> Self::V;
    /// Saturates 32 i32 values to i8, in order.
    fn pack32(self, integers: [Self::V; 4]) -> Self::V;
    /// Lane i is the i32 sum of the i16 elements of `vectors[i]`. The sum of any eight of them must fit in an i16.
    fn reduce_8_vectors(self, vectors: [Self::V; 8]) -> Self::V;
    /// Lanes 2i and 2i + 1 are the i32 sums of the even and of the odd i16 elements of `vectors[i]`. Both must fit in
    /// an i16.
    fn reduce_even_odd(self, vectors: [Self::V; 4]) -> Self::V;
    /// The sum of the 16-bit lanes.
    fn reduce_i16(self, a: Self::V) -> i32;

    /// Rounds f32 to i32, ties to even. NaN and out-of-range values give `i32::MIN`.
    fn round(self, a: Self::V) -> Self::V;
    /// All ones where `a >= b`.
    fn mask_ge(self, a: Self::V, b: Self::V) -> Self::V;
    /// The f16 bits nearest to `value`.
    fn to_f16_bits(self, value: f32) -> u16;

    #[inline(always)]
    fn bytes(self, bytes: [u8; 32]) -> Self::V {
        // SAFETY: `bytes` has the size of a vector, 32 bytes.
        unsafe { self.load(&bytes) }
    }

    #[inline(always)]
    fn floats(self, a: Self::V) -> [f32; 8] {
        // SAFETY: `a` has 32 bytes, and every bit pattern is a valid f32.
        unsafe { std::mem::transmute_copy(&a) }
    }

    /// `maddubs` of `codes - 1` and `values`. Negating the values instead, as `psignb` does, would be wrong for -128.
    #[inline(always)]
    fn mul_weights(self, codes: Self::V, values: Self::V) -> Self::V {
        self.sub16(self.maddubs(codes, values), self.maddubs(self.splat(0x0101_0101), values))
    }
}

/// 256-bit vectors in which each 128-bit lane is a 2 x 8 matrix of i8, for Arm's `smmla`.
#[cfg_attr(not(target_arch = "aarch64"), allow(dead_code))]
pub(crate) trait SimdI8mm: Simd256 {
    /// In each 128-bit lane, adds the dot product of row i of `a` and row j of `b` to element 2i + j of `sum`.
    fn mmla(self, sum: Self::V, a: Self::V, b: Self::V) -> Self::V;
    /// Broadcasts the low (`half` = 0) or the high (`half` = 1) 128-bit lane.
    fn broadcast_128_bit_lane(self, a: Self::V, half: usize) -> Self::V;
    /// Interleaves the 32-bit lanes of `a` and `b`.
    fn zip32(self, a: Self::V, b: Self::V) -> [Self::V; 2];
    /// Interleaves the 64-bit lanes of `a` and `b`.
    fn zip64(self, a: Self::V, b: Self::V) -> [Self::V; 2];
    /// The inverse of `zip64`.
    fn unzip64(self, zipped: [Self::V; 2]) -> [Self::V; 2];
}

/// 512-bit vectors, which can hold a lookup table of 32 i16 entries.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(crate) trait Simd512: Simd {
    /// The 256-bit backend of the same CPU.
    type Half: Simd256;

    fn half(self) -> Self::Half;
    /// # Safety
    /// `low` and `high` must each be valid for reads of 32 bytes.
    unsafe fn load_2x256(self, low: *const u8, high: *const u8) -> Self::V;
    /// In each 128-bit lane: the sums of adjacent i32 elements of `a`, then of `b`. Each element must fit in an i16.
    fn add_adjacent_i32(self, a: Self::V, b: Self::V) -> Self::V;
    /// Lane i is the sum of the low eight i32 lanes of `vectors[i]`, and lane 8 + i that of its high eight. The sums of
    /// up to four adjacent lanes must fit in an i16.
    fn reduce_256_bit_lanes(self, vectors: [Self::V; 8]) -> Self::V;
    /// Converts the 16 f16 values in the low 256 bits to f32.
    fn widen_f16(self, a: Self::V) -> Self::V;
    fn splat16(self, value: i16) -> Self::V;
    fn mul_low16(self, a: Self::V, b: Self::V) -> Self::V;
    /// Shifts each 16-bit lane by its own count, which is below 16.
    fn shr16_variable(self, a: Self::V, counts: Self::V) -> Self::V;
    /// `vpermw`: in each 16-bit lane, the element of `table` that the low five bits of the index select.
    fn permute_u16(self, indices: Self::V, table: Self::V) -> Self::V;
    /// `vpermt2w`: as `permute_u16`, with six index bits and the table `low` followed by `high`.
    fn permute2_u16(self, indices: Self::V, low: Self::V, high: Self::V) -> Self::V;
    /// Whether any bit is set.
    fn any(self, a: Self::V) -> bool;
}
