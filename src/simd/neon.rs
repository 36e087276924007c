//! NEON with the dot product extension. With `I8MM`, it also has the int8 matrix multiply instruction `smmla`.
//!
//! A vector is two 128-bit registers. That gives the 16 vectors of eight lanes that the kernels are tiled for, and both
//! registers share each broadcast operand. Instructions without an intrinsic in stable Rust use `asm!`.

use super::{DirectReader, LanePointers, MAX_LANES, Simd, Simd256, SimdI8mm, unroll};
use crate::Isa;
use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::{transmute, transmute_copy};

#[derive(Clone, Copy)]
pub(crate) struct Neon<const I8MM: bool>(());

type Register = uint32x4_t;
type Vector = [Register; 2];

/// Reinterprets 16 bytes as another register type.
#[inline(always)]
fn cast<A, B>(register: A) -> B {
    const { assert!(size_of::<A>() == 16 && size_of::<B>() == 16) };
    // SAFETY: this file casts only numbers, for which any bits are valid.
    unsafe { transmute_copy(&register) }
}

/// Implements operations that apply one expression to each register. Operands are cast to the types that it needs.
macro_rules! per_register {
    ($($name:ident($($vector:ident),+ $(; $count:ident)?) = $result:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, reason = "most are intrinsics")]
        fn $name(self, $($vector: Vector),+ $(, $count: u32)?) -> Vector {
            // SAFETY: `self` guarantees the instruction set.
            unsafe {
                [{ $(let $vector = cast($vector[0]);)+ cast($result) }, { $(let $vector = cast($vector[1]);)+ cast($result) }]
            }
        }
    )*};
}

/// Defines a function for each accumulating instruction. Like `optimization_barrier`, calls are not reordered.
macro_rules! accumulate_instructions {
    ($($name:ident $(<$lane:ident>)? needs $feature:literal = $template:literal;)*) => {$(
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name$(<const $lane: usize>)?(mut sum: Register, a: Register, b: Register) -> Register {
            // SAFETY: `target_feature` enables the instruction, which accesses only these registers.
            unsafe {
                asm!($template, inout(vreg) sum, in(vreg) a, in(vreg) b, $(const $lane,)? options(nomem, nostack, preserves_flags))
            };
            sum
        }
    )*};
}

accumulate_instructions! {
    sdot needs "dotprod" = "sdot {:v}.4s, {:v}.16b, {:v}.16b";
    sdot_lane<LANE> needs "dotprod" = "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]";
    smmla needs "i8mm" = "smmla {:v}.4s, {:v}.16b, {:v}.16b";
}

/// Makes `register` opaque to LLVM, which then neither rewrites nor reorders the computation that produced it.
#[inline(always)]
fn optimization_barrier(mut register: Register) -> Register {
    // SAFETY: the template holds no instruction.
    unsafe { asm!("/* {0:v} */", inout(vreg) register, options(nomem, nostack, preserves_flags)) };
    register
}

#[inline(always)]
fn widen_f16(f16_bits: uint16x8_t) -> Vector {
    let (low, high);
    // SAFETY: `fcvtl` and `fcvtl2` are baseline AArch64, and access only these registers.
    unsafe {
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) low, in(vreg) f16_bits, options(pure, nomem, nostack));
        asm!("fcvtl2 {:v}.4s, {:v}.8h", lateout(vreg) high, in(vreg) f16_bits, options(pure, nomem, nostack));
    }
    [low, high]
}

impl<const I8MM: bool> Neon<I8MM> {
    #[inline(always)]
    fn transpose_4x4(self, [a, b, c, d]: [Register; 4]) -> [Register; 4] {
        // SAFETY: `self` guarantees NEON.
        unsafe {
            let (front, back) = (vzipq_u32(a, c), vzipq_u32(b, d));
            let (low, high) = (vzipq_u32(front.0, back.0), vzipq_u32(front.1, back.1));
            [low.0, low.1, high.0, high.1]
        }
    }

    /// The sum of each vector's 16-bit lanes.
    #[inline(always)]
    fn reduce_4_vectors(self, [a, b, c, d]: [Vector; 4]) -> Register {
        // SAFETY: `self` guarantees NEON.
        unsafe {
            let (a, b, c, d) =
                (self.add_registers(a), self.add_registers(b), self.add_registers(c), self.add_registers(d));
            cast(vpaddq_s32(vpaddlq_s16(vpaddq_s16(a, b)), vpaddlq_s16(vpaddq_s16(c, d))))
        }
    }

    /// Adds the two registers of a vector as i16 lanes.
    #[inline(always)]
    fn add_registers(self, [low, high]: Vector) -> int16x8_t {
        // SAFETY: `self` guarantees NEON.
        unsafe { vaddq_s16(cast(low), cast(high)) }
    }

    /// The sums of adjacent 32-bit elements of `a`, then of `b`, added as pairs of i16.
    #[inline(always)]
    fn add_adjacent(self, a: int16x8_t, b: int16x8_t) -> int16x8_t {
        // SAFETY: `self` guarantees NEON.
        unsafe { vaddq_s16(cast(vuzp1q_u32(cast(a), cast(b))), cast(vuzp2q_u32(cast(a), cast(b)))) }
    }
}

impl<const I8MM: bool> Simd for Neon<I8MM> {
    type V = Vector;
    type RowReader = DirectReader;
    const ISA: Isa = if I8MM { Isa::I8mm } else { Isa::DotProd };
    const HAS_I32_ACCUMULATOR: bool = true;
    const SIGNED_CODES: bool = true;
    /// The bits of the f32 1.5 * 2^23, whose ULP is 1.
    const ACCUMULATOR_OFFSET: i32 = 0x4b40_0000;
    const PREFETCH_REPEATS: usize = 1;
    const TOKEN_TILE: usize = 3;

    #[inline(always)]
    unsafe fn assume() -> Self {
        Self(())
    }

    #[inline(always)]
    fn splat(self, bits: u32) -> Vector {
        // SAFETY: `self` guarantees NEON.
        [unsafe { vdupq_n_u32(bits) }; 2]
    }

    #[inline(always)]
    unsafe fn load_splat<T>(self, address: *const T) -> Vector {
        // SAFETY: `address` is valid for reads of 4 bytes, and the template holds no instruction.
        unsafe {
            // The barrier keeps this a scalar load, which `fmla` uses by element. `ld1r` would also occupy a vector
            // pipeline.
            let mut value = address.cast::<f32>().read_unaligned();
            asm!("/* {0:s} */", inout(vreg) value, options(pure, nomem, nostack, preserves_flags));
            [cast(vdupq_n_f32(value)); 2]
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults, and changes nothing that a program can see.
        unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags)) }
    }

    #[inline(always)]
    fn repeat(self, bytes: [u8; 16]) -> Vector {
        [cast(bytes); 2]
    }

    #[inline(always)]
    unsafe fn dot_lane(self, [low, high]: Vector, codes: Vector, values: *const [u32; 4], index: usize) -> Vector {
        // SAFETY: `self` guarantees the dot product extension, and `values` is valid for reads of 16 bytes.
        unsafe {
            let values = values.cast::<Register>().read_unaligned();
            match index {
                0 => [sdot_lane::<0>(low, codes[0], values), sdot_lane::<0>(high, codes[1], values)],
                1 => [sdot_lane::<1>(low, codes[0], values), sdot_lane::<1>(high, codes[1], values)],
                2 => [sdot_lane::<2>(low, codes[0], values), sdot_lane::<2>(high, codes[1], values)],
                _ => [sdot_lane::<3>(low, codes[0], values), sdot_lane::<3>(high, codes[1], values)],
            }
        }
    }

    /// On Arm cores, `fsub` has four times the throughput of `scvtf`.
    #[inline(always)]
    fn accumulator_to_float(self, sum: Vector) -> Vector {
        self.fsub(sum, self.splat(Self::ACCUMULATOR_OFFSET as u32))
    }

    #[inline(always)]
    fn trits(self, mut fraction: Vector, mut emit: impl FnMut(usize, Vector)) {
        unroll!(digit < 5 => {
            let mut codes = fraction;
            for half in 0..2 {
                // SAFETY: `self` guarantees NEON.
                unsafe {
                    // The digit is the carry of `3 * byte`: the top bit from `2 * byte`, plus 1 if adding `byte` wraps.
                    let (byte, tripled) = (cast(fraction[half]), vmulq_u8(cast(fraction[half]), vdupq_n_u8(3)));
                    codes[half] = cast(vsubq_u8(vshrq_n_u8::<7>(byte), vcgtq_u8(byte, tripled)));
                    fraction[half] = cast(tripled);
                }
            }
            emit(digit, codes);
        });
    }

    #[inline(always)]
    fn movemask_lt(self, a: Vector, b: Vector) -> u32 {
        // SAFETY: `self` guarantees NEON, and any bits are a vector.
        unsafe {
            let bits = self.select_lt(a, b, transmute::<[u32; 8], Vector>([1, 2, 4, 8, 16, 32, 64, 128]), self.zero());
            vaddvq_u32(vorrq_u32(bits[0], bits[1]))
        }
    }

    #[inline(always)]
    fn shuffle_xor(self, [low, high]: Vector, distance: usize) -> Vector {
        // SAFETY: `self` guarantees NEON.
        unsafe {
            match distance {
                1 => [vrev64q_u32(low), vrev64q_u32(high)],
                2 => [vextq_u32::<2>(low, low), vextq_u32::<2>(high, high)],
                _ => [high, low],
            }
        }
    }

    #[inline(always)]
    fn transpose(self, vectors: &mut [Vector; MAX_LANES]) {
        let [a, b, c, d, e, f, g, h, ..] = *vectors;
        for half in 0..2 {
            let front = self.transpose_4x4([a[half], b[half], c[half], d[half]]);
            let back = self.transpose_4x4([e[half], f[half], g[half], h[half]]);
            for index in 0..4 {
                vectors[4 * half + index] = [front[index], back[index]];
            }
        }
    }

    #[inline(always)]
    unsafe fn load_u32x4(self, lanes: &LanePointers, offset: usize) -> [Vector; 4] {
        let mut vectors = [self.zero(); 4];
        for half in 0..2 {
            let mut rows = [vectors[0][0]; 4];
            for row in 0..4 {
                // SAFETY: each of the eight addresses in `lanes` is valid for reads of 16 bytes at `offset`.
                rows[row] = unsafe { lanes[4 * half + row].add(offset).cast::<Register>().read_unaligned() };
            }
            for (vector, column) in vectors.iter_mut().zip(self.transpose_4x4(rows)) {
                vector[half] = column;
            }
        }
        vectors
    }

    #[inline(always)]
    unsafe fn load_i8_as_i32(self, address: *const i8) -> Vector {
        // SAFETY: `self` guarantees NEON, and `address` is valid for reads of 8 bytes.
        unsafe {
            let widened = vmovl_s8(vld1_s8(address));
            [cast(vmovl_s16(vget_low_s16(widened))), cast(vmovl_high_s16(widened))]
        }
    }

    #[inline(always)]
    unsafe fn load_f16(self, address: *const u8) -> Vector {
        // SAFETY: `address` is valid for reads of 16 bytes.
        widen_f16(unsafe { address.cast::<uint16x8_t>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn load_f16_transposed(self, lanes: &[*const u8], offset: usize) -> [Vector; MAX_LANES] {
        let (mut pairs, mut columns) = ([self.zero(); 4], [self.zero(); MAX_LANES]);
        // SAFETY: `self` guarantees NEON, and each address in `lanes` is valid for reads of 16 bytes at `offset`.
        unsafe {
            for pair in 0..4 {
                let [even, odd] = self.load_2x128(lanes[2 * pair].add(offset), lanes[2 * pair + 1].add(offset));
                let zipped = vzipq_u16(cast(even), cast(odd));
                pairs[pair] = [cast(zipped.0), cast(zipped.1)];
            }
            for half in 0..2 {
                let [a, b, c, d] = pairs;
                for (element, f16_bits) in
                    self.transpose_4x4([a[half], b[half], c[half], d[half]]).into_iter().enumerate()
                {
                    columns[4 * half + element] = widen_f16(cast(f16_bits));
                }
            }
        }
        columns
    }

    #[inline(always)]
    unsafe fn load_bf16(self, address: *const u8) -> Vector {
        // SAFETY: `self` guarantees NEON, and `address` is valid for reads of 16 bytes.
        let uint16x8x2_t(low, high) =
            unsafe { vzipq_u16(vdupq_n_u16(0), address.cast::<uint16x8_t>().read_unaligned()) };
        [cast(low), cast(high)]
    }

    per_register! {
        optimization_barrier(a) = optimization_barrier(a);
        and(a, b) = vandq_u32(a, b);
        or(a, b) = vorrq_u32(a, b);
        xor(a, b) = veorq_u32(a, b);
        add16(a, b) = vaddq_u16(a, b);
        add32(a, b) = vaddq_u32(a, b);
        shl32(a; count) = vshlq_u32(a, vdupq_n_s32(count as i32));
        shr32(a; count) = vshlq_u32(a, vdupq_n_s32(-(count as i32)));
        sar32(a; count) = vshlq_s32(a, vdupq_n_s32(-(count as i32)));
        shr16(a; count) = vshlq_u16(a, vdupq_n_s16(-(count as i16)));
        sar16(a; count) = vshlq_s16(a, vdupq_n_s16(-(count as i16)));
        maddubs(a, b) = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
        madd_i16(a, b) = vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
        shuffle(bytes, indices) = vqtbl1q_u8(bytes, indices);
        dot(sum, codes, values) = sdot(sum, codes, values);
        to_float(a) = vcvtq_f32_s32(a);
        fadd(a, b) = vaddq_f32(a, b);
        fsub(a, b) = vsubq_f32(a, b);
        fmul(a, b) = vmulq_f32(a, b);
        fdiv(a, b) = vdivq_f32(a, b);
        fma(a, b, c) = vfmaq_f32(c, a, b);
        fmax(a, b) = vbslq_f32(vcgtq_f32(a, b), a, b);
        fmin(a, b) = vbslq_f32(vcltq_f32(a, b), a, b);
        select_lt(a, b, then, otherwise) = vbslq_u32(vcltq_f32(a, b), then, otherwise);
    }
}

impl<const I8MM: bool> Simd256 for Neon<I8MM> {
    #[inline(always)]
    fn gather_f16(self, get_bits: impl Fn(usize) -> Option<u16>) -> Vector {
        let mut f16_bits = [0u16; 8];
        unroll!(lane < 8 => {
            f16_bits[lane] = get_bits(lane).unwrap_or(0);
        });
        widen_f16(cast(f16_bits))
    }

    #[inline(always)]
    unsafe fn load_2x128(self, low: *const u8, high: *const u8) -> Vector {
        // SAFETY: `low` and `high` are each valid for reads of 16 bytes.
        unsafe { [low.cast::<Register>().read_unaligned(), high.cast::<Register>().read_unaligned()] }
    }

    #[inline(always)]
    fn join(self, low: Vector, high: Vector) -> Vector {
        [low[0], high[1]]
    }

    #[inline(always)]
    fn mul_weights(self, codes: Vector, values: Vector) -> Vector {
        // This backend's `maddubs` is signed on both sides.
        self.maddubs(self.add8(codes, self.splat(u32::MAX)), values)
    }

    #[inline(always)]
    fn pack32(self, integers: [Vector; 4]) -> Vector {
        let mut vectors = [self.zero(); 2];
        for (index, [low, high]) in integers.into_iter().enumerate() {
            // SAFETY: `self` guarantees NEON.
            vectors[index % 2][index / 2] = cast(unsafe { vqmovn_high_s32(vqmovn_s32(cast(low)), cast(high)) });
        }
        self.pack16(vectors[0], vectors[1])
    }

    #[inline(always)]
    fn reduce_8_vectors(self, [a, b, c, d, e, f, g, h]: [Vector; 8]) -> Vector {
        [self.reduce_4_vectors([a, b, c, d]), self.reduce_4_vectors([e, f, g, h])]
    }

    #[inline(always)]
    fn reduce_even_odd(self, [a, b, c, d]: [Vector; 4]) -> Vector {
        let (front, back) = (
            self.add_adjacent(self.add_registers(a), self.add_registers(b)),
            self.add_adjacent(self.add_registers(c), self.add_registers(d)),
        );
        let sums = self.add_adjacent(front, back);
        // SAFETY: `self` guarantees NEON.
        unsafe { [cast(vmovl_s16(vget_low_s16(sums))), cast(vmovl_high_s16(sums))] }
    }

    #[inline(always)]
    fn reduce_i16(self, [low, high]: Vector) -> i32 {
        // SAFETY: `self` guarantees NEON.
        unsafe { vaddvq_s32(vpadalq_s16(vpaddlq_s16(cast(low)), cast(high))) }
    }

    #[inline(always)]
    fn to_f16_bits(self, value: f32) -> u16 {
        let f16_bits: u16;
        // SAFETY: `fcvt` is baseline AArch64, and accesses only these registers.
        unsafe { asm!("fcvt {:h}, {:s}", lateout(vreg) f16_bits, in(vreg) value, options(pure, nomem, nostack)) };
        f16_bits
    }

    per_register! {
        alternate(even, odd) = vbslq_u32(vdupq_n_u32(0xffff), even, odd);
        add8(a, b) = vaddq_u8(a, b);
        sub16(a, b) = vsubq_u16(a, b);
        shr32_variable(a, counts) = vshlq_u32(a, vnegq_s32(counts));
        mul_low16(a, b) = vmulq_u16(a, b);
        mul_high16(a, b) = vuzp2q_u16(cast(vmull_u16(vget_low_u16(a), vget_low_u16(b))), cast(vmull_high_u16(a, b)));
        pack16(a, b) = vqmovn_high_s16(vqmovn_s16(a), b);
        round(a) = vbslq_s32(vcaltq_f32(a, vdupq_n_f32(2_147_483_648.0)), vcvtnq_s32_f32(a), vdupq_n_s32(i32::MIN));
        mask_ge(a, b) = vcgeq_f32(a, b);
    }
}

impl SimdI8mm for Neon<true> {
    per_register! {
        mmla(sum, a, b) = smmla(sum, a, b);
    }

    #[inline(always)]
    fn broadcast_128_bit_lane(self, a: Vector, half: usize) -> Vector {
        [a[half]; 2]
    }

    #[inline(always)]
    fn zip32(self, a: Vector, b: Vector) -> [Vector; 2] {
        // SAFETY: `self` guarantees NEON.
        let (front, back) = unsafe { (vzipq_u32(a[0], b[0]), vzipq_u32(a[1], b[1])) };
        [[front.0, front.1], [back.0, back.1]]
    }

    #[inline(always)]
    fn zip64(self, a: Vector, b: Vector) -> [Vector; 2] {
        let mut zipped = [a; 2];
        for half in 0..2 {
            let (a, b) = (cast(a[half]), cast(b[half]));
            // SAFETY: `self` guarantees NEON.
            zipped[half] = unsafe { [cast(vzip1q_u64(a, b)), cast(vzip2q_u64(a, b))] };
        }
        zipped
    }

    #[inline(always)]
    fn unzip64(self, [front, back]: [Vector; 2]) -> [Vector; 2] {
        let [low, high] = self.zip64([front[0], back[0]], [front[1], back[1]]);
        [[low[0], high[0]], [low[1], high[1]]]
    }
}
