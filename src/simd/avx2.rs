//! AVX2 with FMA and F16C. With `VNNI`, the dot step is AVX-VNNI's `vpdpbusd`; nothing else differs.

use super::x86::{self, intrinsics, shifts, unpacks};
use super::{DirectReader, LanePointers, MAX_LANES, Simd, Simd256, SimdBytes};
use crate::Isa;
use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

#[derive(Clone, Copy)]
pub(crate) struct Avx2<const VNNI: bool>(());

/// Makes `vector` opaque to LLVM, which then neither rewrites nor reorders the computation that produced it.
#[inline]
#[target_feature(enable = "avx2")]
fn optimization_barrier(mut vector: __m256i) -> __m256i {
    // SAFETY: the template holds no instruction.
    unsafe { asm!("/* {0} */", inout(ymm_reg) vector, options(nomem, nostack, preserves_flags)) };
    vector
}

/// As [`optimization_barrier`], for 128 bits. It is `pure`, so LLVM may still reorder it.
#[inline(always)]
fn optimization_barrier_128(mut vector: __m128i) -> __m128i {
    // SAFETY: the template holds no instruction.
    unsafe { asm!("/* {0} */", inout(xmm_reg) vector, options(pure, nomem, nostack, preserves_flags)) };
    vector
}

impl<const VNNI: bool> Avx2<VNNI> {
    /// Transposes a 4 x 4 matrix of 32-bit elements in each 128-bit lane.
    #[inline(always)]
    fn transpose_4x4(self, rows: [__m256i; 4]) -> [__m256i; 4] {
        // SAFETY: `self` guarantees AVX2.
        unsafe {
            let (a, b) = (_mm256_unpacklo_epi32(rows[0], rows[1]), _mm256_unpacklo_epi32(rows[2], rows[3]));
            let (c, d) = (_mm256_unpackhi_epi32(rows[0], rows[1]), _mm256_unpackhi_epi32(rows[2], rows[3]));
            let low = [_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)];
            [low[0], low[1], _mm256_unpacklo_epi64(c, d), _mm256_unpackhi_epi64(c, d)]
        }
    }

    #[inline(always)]
    fn compare_lt(self, a: __m256i, b: __m256i) -> __m256 {
        // SAFETY: `self` guarantees AVX2.
        unsafe { _mm256_cmp_ps::<_CMP_LT_OQ>(_mm256_castsi256_ps(a), _mm256_castsi256_ps(b)) }
    }

    /// In each 128-bit lane, 32-bit element k is the sum of the four elements of vector k, added as pairs of i16.
    #[inline(always)]
    fn reduce_4x4(self, [a, b, c, d]: [__m256i; 4]) -> __m256i {
        // SAFETY: `self` guarantees AVX2.
        unsafe {
            let front = self.add16(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
            let back = self.add16(_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
            self.add16(_mm256_unpacklo_epi64(front, back), _mm256_unpackhi_epi64(front, back))
        }
    }
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type V = __m256i;
    type RowReader = DirectReader;
    const ISA: Isa = if VNNI { Isa::AvxVnni } else { Isa::Avx2 };
    const HAS_I32_ACCUMULATOR: bool = VNNI;
    const TOKEN_TILE: usize = if VNNI { 5 } else { 4 };

    #[inline(always)]
    unsafe fn assume() -> Self {
        Self(())
    }

    #[inline(always)]
    fn splat(self, bits: u32) -> __m256i {
        // SAFETY: `self` guarantees AVX2.
        unsafe { _mm256_set1_epi32(bits as i32) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    fn repeat(self, bytes: [u8; 16]) -> __m256i {
        // SAFETY: any 32 bytes are a valid vector.
        unsafe { transmute([bytes; 2]) }
    }

    #[inline(always)]
    fn dot(self, sum: __m256i, codes: __m256i, values: __m256i) -> __m256i {
        // SAFETY: `self` guarantees AVX2, and AVX-VNNI if `VNNI`.
        unsafe {
            if VNNI {
                _mm256_dpbusd_avx_epi32(sum, codes, values)
            } else {
                // Without the barrier, LLVM computes all products first and spills them.
                optimization_barrier(self.add16(sum, self.maddubs(codes, values)))
            }
        }
    }

    #[inline(always)]
    fn trits(self, bytes: __m256i, emit: impl FnMut(usize, __m256i)) {
        x86::trits(self, bytes, emit);
    }

    #[inline(always)]
    fn select_lt(self, a: __m256i, b: __m256i, then: __m256i, otherwise: __m256i) -> __m256i {
        // SAFETY: `self` guarantees AVX2.
        unsafe { _mm256_blendv_epi8(otherwise, then, _mm256_castps_si256(self.compare_lt(a, b))) }
    }

    #[inline(always)]
    fn movemask_lt(self, a: __m256i, b: __m256i) -> u32 {
        // SAFETY: `self` guarantees AVX2.
        unsafe { _mm256_movemask_ps(self.compare_lt(a, b)) as u32 }
    }

    #[inline(always)]
    fn shuffle_xor(self, a: __m256i, distance: usize) -> __m256i {
        // SAFETY: `self` guarantees AVX2.
        unsafe {
            let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            _mm256_permutevar8x32_epi32(a, self.xor(lanes, self.splat(distance as u32)))
        }
    }

    #[inline(always)]
    fn transpose(self, vectors: &mut [__m256i; MAX_LANES]) {
        let [a, b, c, d, e, f, g, h, ..] = *vectors;
        let (front, back) = (self.transpose_4x4([a, b, c, d]), self.transpose_4x4([e, f, g, h]));
        for column in 0..4 {
            // SAFETY: `self` guarantees AVX2.
            unsafe {
                vectors[column] = _mm256_permute2x128_si256::<0x20>(front[column], back[column]);
                vectors[column + 4] = _mm256_permute2x128_si256::<0x31>(front[column], back[column]);
            }
        }
    }

    #[inline(always)]
    unsafe fn load_u32x4(self, lanes: &LanePointers, offset: usize) -> [__m256i; 4] {
        let mut rows = [self.zero(); 4];
        for (lane, row) in rows.iter_mut().enumerate() {
            // SAFETY: each of the eight addresses in `lanes` is valid for reads of 16 bytes at `offset`.
            *row = unsafe { self.load_2x128(lanes[lane].add(offset), lanes[lane + 4].add(offset)) };
        }
        self.transpose_4x4(rows)
    }

    #[inline(always)]
    unsafe fn load_i8_as_i32(self, address: *const i8) -> __m256i {
        // SAFETY: `self` guarantees AVX2, and `address` is valid for reads of 8 bytes.
        unsafe { _mm256_cvtepi8_epi32(_mm_loadl_epi64(address.cast())) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, address: *const u8) -> __m256i {
        // SAFETY: `self` guarantees F16C, and `address` is valid for reads of 16 bytes.
        unsafe { _mm256_castps_si256(_mm256_cvtph_ps(_mm_loadu_si128(address.cast()))) }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, address: *const u8) -> __m256i {
        // SAFETY: `self` guarantees AVX2, and `address` is valid for reads of 16 bytes.
        self.shl32(unsafe { _mm256_cvtepu16_epi32(_mm_loadu_si128(address.cast())) }, 16)
    }

    intrinsics! {
        optimization_barrier(a) = optimization_barrier;
        xor(a, b) = _mm256_xor_si256;
        fsub(a, b) = _mm256_sub_ps;
        fdiv(a, b) = _mm256_div_ps;
        fmax(a, b) = _mm256_max_ps;
        fmin(a, b) = _mm256_min_ps;
        and(a, b) = _mm256_and_si256;
        or(a, b) = _mm256_or_si256;
        add16(a, b) = _mm256_add_epi16;
        add32(a, b) = _mm256_add_epi32;
        maddubs(unsigned, signed) = _mm256_maddubs_epi16;
        madd_i16(a, b) = _mm256_madd_epi16;
        shuffle(bytes, indices) = _mm256_shuffle_epi8;
        to_float(a) = _mm256_cvtepi32_ps;
        fadd(a, b) = _mm256_add_ps;
        fmul(a, b) = _mm256_mul_ps;
        fma(a, b, c) = _mm256_fmadd_ps;
    }

    shifts! {
        shl32 = _mm256_sll_epi32;
        shr32 = _mm256_srl_epi32;
        sar32 = _mm256_sra_epi32;
        shr16 = _mm256_srl_epi16;
        sar16 = _mm256_sra_epi16;
    }
}

impl<const VNNI: bool> Simd256 for Avx2<VNNI> {
    #[inline(always)]
    fn gather_f16(self, get_bits: impl Fn(usize) -> Option<u16>) -> __m256i {
        // SAFETY: `self` guarantees F16C.
        unsafe {
            let mut f16_bits = _mm_setzero_si128();
            macro_rules! insert {
                ($($lane:literal)*) => {$(
                    // With the barrier, each lane is one `vpinsrw` from memory; without it, LLVM builds a shuffle tree.
                    if let Some(bits) = get_bits($lane) {
                        f16_bits = optimization_barrier_128(_mm_insert_epi16::<$lane>(f16_bits, bits.into()));
                    }
                )*};
            }
            insert!(0 1 2 3 4 5 6 7);
            _mm256_castps_si256(_mm256_cvtph_ps(f16_bits))
        }
    }

    #[inline(always)]
    unsafe fn load_2x128(self, low: *const u8, high: *const u8) -> __m256i {
        // SAFETY: `self` guarantees AVX2, and `low` and `high` are each valid for reads of 16 bytes.
        unsafe { _mm256_loadu2_m128i(high.cast(), low.cast()) }
    }

    #[inline(always)]
    fn join(self, low: __m256i, high: __m256i) -> __m256i {
        // SAFETY: `self` guarantees AVX2. The barriers keep two broadcast loads from becoming shuffles.
        unsafe { _mm256_blend_epi32::<0xf0>(optimization_barrier(low), optimization_barrier(high)) }
    }

    #[inline(always)]
    fn pack32(self, [a, b, c, d]: [__m256i; 4]) -> __m256i {
        // SAFETY: `self` guarantees AVX2.
        unsafe {
            let bytes = self.pack16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
        }
    }

    #[inline(always)]
    fn reduce_8_vectors(self, [a, b, c, d, e, f, g, h]: [__m256i; 8]) -> __m256i {
        let (low, high) = (self.reduce_4x4([a, b, c, d]), self.reduce_4x4([e, f, g, h]));
        // SAFETY: `self` guarantees AVX2.
        let sums =
            unsafe { self.add16(_mm256_blend_epi32::<0xf0>(low, high), _mm256_permute2x128_si256::<0x21>(low, high)) };
        self.madd_i16(sums, self.splat(0x0001_0001))
    }

    #[inline(always)]
    fn reduce_even_odd(self, vectors: [__m256i; 4]) -> __m256i {
        let sums = self.reduce_4x4(vectors);
        // SAFETY: `self` guarantees AVX2.
        unsafe {
            _mm256_cvtepi16_epi32(_mm_add_epi16(_mm256_castsi256_si128(sums), _mm256_extracti128_si256::<1>(sums)))
        }
    }

    #[inline(always)]
    fn reduce_i16(self, a: __m256i) -> i32 {
        // SAFETY: `self` guarantees AVX2.
        unsafe {
            let sums_x8 = self.madd_i16(a, self.splat(0x0001_0001));
            let sums_x4 = _mm_add_epi32(_mm256_castsi256_si128(sums_x8), _mm256_extracti128_si256::<1>(sums_x8));
            let sums_x2 = _mm_add_epi32(sums_x4, _mm_shuffle_epi32::<0x4e>(sums_x4));
            _mm_cvtsi128_si32(_mm_add_epi32(sums_x2, _mm_shuffle_epi32::<0xb1>(sums_x2)))
        }
    }

    #[inline(always)]
    fn to_f16_bits(self, value: f32) -> u16 {
        // SAFETY: `self` guarantees F16C.
        unsafe { _mm_cvtsi128_si32(_mm_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm_set_ss(value))) as u16 }
    }

    intrinsics! {
        alternate(even, odd) = _mm256_blend_epi16::<0xaa>;
        add8(a, b) = _mm256_add_epi8;
        sub16(a, b) = _mm256_sub_epi16;
        shr32_variable(a, counts) = _mm256_srlv_epi32;
        mul_low16(a, b) = _mm256_mullo_epi16;
        mul_high16(a, b) = _mm256_mulhi_epu16;
        pack16(a, b) = _mm256_packs_epi16;
        round(a) = _mm256_cvtps_epi32;
        mask_ge(a, b) = _mm256_cmp_ps::<_CMP_GE_OQ>;
    }
}

impl<const VNNI: bool> SimdBytes for Avx2<VNNI> {
    #[inline(always)]
    unsafe fn load_broadcast_128(self, address: *const u8) -> __m256i {
        // SAFETY: `self` guarantees AVX2, and `address` is valid for reads of 16 bytes.
        unsafe { _mm256_broadcastsi128_si256(_mm_loadu_si128(address.cast())) }
    }

    intrinsics! {
        add_i8(a, b) = _mm256_add_epi8;
        abs_i8(a) = _mm256_abs_epi8;
        negate_i8(a, signs) = _mm256_sign_epi8;
    }

    unpacks! {
        unpack8 = _mm256_unpacklo_epi8, _mm256_unpackhi_epi8;
        unpack16 = _mm256_unpacklo_epi16, _mm256_unpackhi_epi16;
        unpack32 = _mm256_unpacklo_epi32, _mm256_unpackhi_epi32;
    }
}
