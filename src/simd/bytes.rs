//! Operations for the kernels that keep one row in each byte lane.

use super::Simd;

/// Transposes 16 bytes as a 4 x 4 matrix.
const TRANSPOSE_4X4: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];

/// Byte `4v + i` of each 128-bit lane corresponds to 32-bit lane `i` of the same 128-bit lane in vector `v` of four.
/// That is the order in which [`Self::unpack8`] and [`Self::unpack16`] widen bytes.
pub(crate) trait SimdBytes: Simd {
    fn add_i8(self, a: Self::V, b: Self::V) -> Self::V;
    fn abs_i8(self, a: Self::V) -> Self::V;
    /// Negates the bytes of `a` where `signs` is negative. No byte of `signs` may be zero.
    fn negate_i8(self, a: Self::V, signs: Self::V) -> Self::V;
    /// Within each 128-bit lane, interleaves the low 8 bytes of `a` and `b`, and then their high 8 bytes.
    fn unpack8(self, a: Self::V, b: Self::V) -> [Self::V; 2];
    /// As [`Self::unpack8`], with 16-bit elements.
    fn unpack16(self, a: Self::V, b: Self::V) -> [Self::V; 2];
    /// As [`Self::unpack8`], with 32-bit elements.
    fn unpack32(self, a: Self::V, b: Self::V) -> [Self::V; 2];

    /// The same 16 bytes in every 128-bit lane.
    ///
    /// # Safety
    /// `address` must be valid for reads of 16 bytes.
    unsafe fn load_broadcast_128(self, address: *const u8) -> Self::V;

    /// Turns four vectors with a row in each byte into four with a row in each 32-bit lane. Byte `b` of a row's lane
    /// comes from input vector `b`.
    #[inline(always)]
    fn transpose_to_u32_lanes(self, [a, b, c, d]: [Self::V; 4]) -> [Self::V; 4] {
        let (first, second) = (self.unpack8(a, b), self.unpack8(c, d));
        let (low, high) = (self.unpack16(first[0], second[0]), self.unpack16(first[1], second[1]));
        [low[0], low[1], high[0], high[1]]
    }

    /// The inverse of [`Self::transpose_to_u32_lanes`].
    #[inline(always)]
    fn transpose_to_byte_lanes(self, [a, b, c, d]: [Self::V; 4]) -> [Self::V; 4] {
        let order = self.repeat(TRANSPOSE_4X4);
        let first = self.unpack32(self.shuffle(a, order), self.shuffle(c, order));
        let second = self.unpack32(self.shuffle(b, order), self.shuffle(d, order));
        let (low, high) = (self.unpack32(first[0], second[0]), self.unpack32(first[1], second[1]));
        [low[0], low[1], high[0], high[1]]
    }
}
