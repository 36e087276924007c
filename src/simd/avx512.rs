//! AVX-512 with VNNI: sixteen rows in a vector.

use super::avx2::Avx2;
use super::transposing::TransposingReader;
use super::x86::{self, intrinsics, shifts, unpacks};
use super::{LanePointers, MAX_LANES, Simd, Simd512, SimdBytes, unroll};
use crate::Isa;
use std::arch::asm;
use std::arch::x86_64::*;

#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

impl Avx512 {
    /// Transposes a 4 x 4 matrix of 32-bit elements in each 128-bit lane.
    #[inline(always)]
    fn transpose_4x4(self, rows: [__m512i; 4]) -> [__m512i; 4] {
        // SAFETY: `self` guarantees AVX-512.
        unsafe {
            let (a, b) = (_mm512_unpacklo_epi32(rows[0], rows[1]), _mm512_unpacklo_epi32(rows[2], rows[3]));
            let (c, d) = (_mm512_unpackhi_epi32(rows[0], rows[1]), _mm512_unpackhi_epi32(rows[2], rows[3]));
            let low = [_mm512_unpacklo_epi64(a, b), _mm512_unpackhi_epi64(a, b)];
            [low[0], low[1], _mm512_unpacklo_epi64(c, d), _mm512_unpackhi_epi64(c, d)]
        }
    }

    #[inline(always)]
    fn compare_lt(self, a: __m512i, b: __m512i) -> __mmask16 {
        // SAFETY: `self` guarantees AVX-512.
        unsafe { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(_mm512_castsi512_ps(a), _mm512_castsi512_ps(b)) }
    }
}

/// Makes `vector` opaque to LLVM, which then neither rewrites nor reorders the computation that produced it.
#[inline]
#[target_feature(enable = "avx512f")]
fn optimization_barrier(mut vector: __m512i) -> __m512i {
    // SAFETY: the template holds no instruction.
    unsafe { asm!("/* {0} */", inout(zmm_reg) vector, options(nomem, nostack, preserves_flags)) };
    vector
}

impl Simd for Avx512 {
    type V = __m512i;
    type RowReader = TransposingReader;
    const ISA: Isa = Isa::Avx512;
    const HAS_I32_ACCUMULATOR: bool = true;
    const TOKEN_TILE: usize = 6;

    #[inline(always)]
    unsafe fn assume() -> Self {
        Self(())
    }

    #[inline(always)]
    fn splat(self, bits: u32) -> __m512i {
        // SAFETY: `self` guarantees AVX-512.
        unsafe { _mm512_set1_epi32(bits as i32) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    fn repeat(self, bytes: [u8; 16]) -> __m512i {
        // SAFETY: any 64 bytes are a valid vector.
        unsafe { std::mem::transmute([bytes; 4]) }
    }

    #[inline(always)]
    fn trits(self, bytes: __m512i, emit: impl FnMut(usize, __m512i)) {
        x86::trits(self, bytes, emit);
    }

    #[inline(always)]
    fn select_lt(self, a: __m512i, b: __m512i, then: __m512i, otherwise: __m512i) -> __m512i {
        // SAFETY: `self` guarantees AVX-512.
        unsafe { _mm512_mask_blend_epi32(self.compare_lt(a, b), otherwise, then) }
    }

    #[inline(always)]
    fn movemask_lt(self, a: __m512i, b: __m512i) -> u32 {
        self.compare_lt(a, b).into()
    }

    #[inline(always)]
    fn shuffle_xor(self, a: __m512i, distance: usize) -> __m512i {
        // SAFETY: `self` guarantees AVX-512.
        unsafe {
            let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            _mm512_permutexvar_epi32(self.xor(lanes, self.splat(distance as u32)), a)
        }
    }

    #[cfg_attr(optimized, inline(always))]
    fn transpose(self, vectors: &mut [__m512i; MAX_LANES]) {
        let mut row_groups = [[self.zero(); 4]; 4];
        unroll!(row_group < 4 => {
            row_groups[row_group] = self.transpose_4x4(vectors.as_chunks().0[row_group]);
        });
        unroll!(column < 4 => {
            let [a, b, c, d] = [row_groups[0][column], row_groups[1][column], row_groups[2][column], row_groups[3][column]];
            // SAFETY: `self` guarantees AVX-512.
            unsafe {
                let even = (_mm512_shuffle_i32x4::<0x88>(a, b), _mm512_shuffle_i32x4::<0x88>(c, d));
                let odd = (_mm512_shuffle_i32x4::<0xdd>(a, b), _mm512_shuffle_i32x4::<0xdd>(c, d));
                vectors[column] = _mm512_shuffle_i32x4::<0x88>(even.0, even.1);
                vectors[column + 4] = _mm512_shuffle_i32x4::<0x88>(odd.0, odd.1);
                vectors[column + 8] = _mm512_shuffle_i32x4::<0xdd>(even.0, even.1);
                vectors[column + 12] = _mm512_shuffle_i32x4::<0xdd>(odd.0, odd.1);
            }
        });
    }

    #[cfg_attr(optimized, inline(always))]
    unsafe fn load_u32x4(self, lanes: &LanePointers, offset: usize) -> [__m512i; 4] {
        let mut rows = [self.zero(); 4];
        unroll!(lane < 4 => {
            // SAFETY: `self` guarantees AVX-512, and each address in `lanes` is valid for reads of 16 bytes at
            // `offset`.
            unsafe {
                let front = _mm256_loadu2_m128i(lanes[lane + 4].add(offset).cast(), lanes[lane].add(offset).cast());
                let back = _mm256_loadu2_m128i(lanes[lane + 12].add(offset).cast(), lanes[lane + 8].add(offset).cast());
                rows[lane] = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(front), back);
            }
        });
        self.transpose_4x4(rows)
    }

    #[inline(always)]
    unsafe fn load_i8_as_i32(self, address: *const i8) -> __m512i {
        // SAFETY: `self` guarantees AVX-512, and `address` is valid for reads of 16 bytes.
        unsafe { _mm512_cvtepi8_epi32(_mm_loadu_si128(address.cast())) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, address: *const u8) -> __m512i {
        // SAFETY: `self` guarantees AVX-512, and `address` is valid for reads of 32 bytes.
        unsafe { _mm512_castps_si512(_mm512_cvtph_ps(_mm256_loadu_si256(address.cast()))) }
    }

    /// Transposes before converting to f32, which takes half as many shuffles.
    #[cfg_attr(optimized, inline(always))]
    unsafe fn load_f16_transposed(self, lanes: &[*const u8], offset: usize) -> [__m512i; MAX_LANES] {
        let (mut pairs, mut columns) = ([[self.zero(); 4]; 2], [self.zero(); MAX_LANES]);
        // SAFETY: `self` guarantees AVX-512, and each address in `lanes` is valid for reads of 32 bytes at `offset`.
        unsafe {
            unroll!(pair < 4 => {
                let even = self.load_2x256(lanes[2 * pair].add(offset), lanes[2 * pair + 8].add(offset));
                let odd = self.load_2x256(lanes[2 * pair + 1].add(offset), lanes[2 * pair + 9].add(offset));
                (pairs[0][pair], pairs[1][pair]) = (_mm512_unpacklo_epi16(even, odd), _mm512_unpackhi_epi16(even, odd));
            });
            let permutations =
                [_mm512_setr_epi64(0, 8, 4, 12, 1, 9, 5, 13), _mm512_setr_epi64(2, 10, 6, 14, 3, 11, 7, 15)];
            unroll!(column_pair < 4 => {
                let [a, b, c, d] = pairs[column_pair / 2];
                let (front, back) = if column_pair.is_multiple_of(2) {
                    (_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d))
                } else {
                    (_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d))
                };
                unroll!(half < 2 => {
                    let two_columns = self.optimization_barrier(_mm512_permutex2var_epi64(front, permutations[half], back));
                    columns[8 * half + 2 * column_pair] = self.widen_f16(two_columns);
                    columns[8 * half + 2 * column_pair + 1] = self.widen_f16(_mm512_castsi256_si512(_mm512_extracti64x4_epi64::<1>(two_columns)));
                });
            });
        }
        columns
    }

    #[inline(always)]
    unsafe fn load_bf16(self, address: *const u8) -> __m512i {
        // SAFETY: `self` guarantees AVX-512, and `address` is valid for reads of 32 bytes.
        self.shl32(unsafe { _mm512_cvtepu16_epi32(_mm256_loadu_si256(address.cast())) }, 16)
    }

    intrinsics! {
        optimization_barrier(a) = optimization_barrier;
        xor(a, b) = _mm512_xor_si512;
        fsub(a, b) = _mm512_sub_ps;
        fdiv(a, b) = _mm512_div_ps;
        fmax(a, b) = _mm512_max_ps;
        fmin(a, b) = _mm512_min_ps;
        and(a, b) = _mm512_and_si512;
        or(a, b) = _mm512_or_si512;
        add16(a, b) = _mm512_add_epi16;
        add32(a, b) = _mm512_add_epi32;
        maddubs(unsigned, signed) = _mm512_maddubs_epi16;
        madd_i16(a, b) = _mm512_madd_epi16;
        shuffle(bytes, indices) = _mm512_shuffle_epi8;
        dot(sum, codes, values) = _mm512_dpbusd_epi32;
        to_float(a) = _mm512_cvtepi32_ps;
        fadd(a, b) = _mm512_add_ps;
        fmul(a, b) = _mm512_mul_ps;
        fma(a, b, c) = _mm512_fmadd_ps;
    }

    shifts! {
        shl32 = _mm512_sll_epi32;
        shr32 = _mm512_srl_epi32;
        sar32 = _mm512_sra_epi32;
        shr16 = _mm512_srl_epi16;
        sar16 = _mm512_sra_epi16;
    }
}

impl Simd512 for Avx512 {
    type Half = Avx2<false>;

    #[inline(always)]
    fn half(self) -> Avx2<false> {
        // SAFETY: `Isa::Avx512` includes AVX2, FMA and F16C.
        unsafe { Avx2::assume() }
    }

    #[inline(always)]
    unsafe fn load_2x256(self, low: *const u8, high: *const u8) -> __m512i {
        // SAFETY: `self` guarantees AVX-512, and `low` and `high` are each valid for reads of 32 bytes.
        unsafe { _mm512_inserti64x4::<1>(_mm512_castsi256_si512(self.half().load(low)), self.half().load(high)) }
    }

    #[inline(always)]
    fn add_adjacent_i32(self, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: `self` guarantees AVX-512.
        self.madd_i16(unsafe { _mm512_packs_epi32(a, b) }, self.splat(0x0001_0001))
    }

    #[inline(always)]
    fn widen_f16(self, a: __m512i) -> __m512i {
        // SAFETY: `self` guarantees AVX-512.
        unsafe { _mm512_castps_si512(_mm512_cvtph_ps(_mm512_castsi512_si256(a))) }
    }

    #[inline(always)]
    fn permute2_u16(self, indices: __m512i, low: __m512i, high: __m512i) -> __m512i {
        // SAFETY: `self` guarantees AVX-512.
        unsafe { _mm512_permutex2var_epi16(low, indices, high) }
    }

    #[inline(always)]
    fn reduce_256_bit_lanes(self, [a, b, c, d, e, f, g, h]: [__m512i; 8]) -> __m512i {
        let front = self.add_adjacent_i32(self.add_adjacent_i32(a, b), self.add_adjacent_i32(c, d));
        let back = self.add_adjacent_i32(self.add_adjacent_i32(e, f), self.add_adjacent_i32(g, h));
        // SAFETY: `self` guarantees AVX-512.
        unsafe {
            let even = _mm512_permutex2var_epi64(front, _mm512_setr_epi64(0, 1, 8, 9, 4, 5, 12, 13), back);
            let odd = _mm512_permutex2var_epi64(front, _mm512_setr_epi64(2, 3, 10, 11, 6, 7, 14, 15), back);
            self.add32(even, odd)
        }
    }

    #[inline(always)]
    fn splat16(self, value: i16) -> __m512i {
        // SAFETY: `self` guarantees AVX-512.
        unsafe { _mm512_set1_epi16(value) }
    }

    #[inline(always)]
    fn any(self, a: __m512i) -> bool {
        // SAFETY: `self` guarantees AVX-512.
        unsafe { _mm512_test_epi32_mask(a, a) != 0 }
    }

    intrinsics! {
        mul_low16(a, b) = _mm512_mullo_epi16;
        shr16_variable(a, counts) = _mm512_srlv_epi16;
        permute_u16(indices, table) = _mm512_permutexvar_epi16;
    }
}

impl SimdBytes for Avx512 {
    #[inline(always)]
    unsafe fn load_broadcast_128(self, address: *const u8) -> __m512i {
        // SAFETY: `self` guarantees AVX-512, and `address` is valid for reads of 16 bytes.
        unsafe { _mm512_broadcast_i32x4(_mm_loadu_si128(address.cast())) }
    }

    #[inline(always)]
    fn negate_i8(self, a: __m512i, signs: __m512i) -> __m512i {
        // SAFETY: `self` guarantees AVX-512.
        unsafe { _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(signs), self.zero(), a) }
    }

    intrinsics! {
        add_i8(a, b) = _mm512_add_epi8;
        abs_i8(a) = _mm512_abs_epi8;
    }

    unpacks! {
        unpack8 = _mm512_unpacklo_epi8, _mm512_unpackhi_epi8;
        unpack16 = _mm512_unpacklo_epi16, _mm512_unpackhi_epi16;
        unpack32 = _mm512_unpacklo_epi32, _mm512_unpackhi_epi32;
    }
}
