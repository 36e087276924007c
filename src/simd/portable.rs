//! The vector operations in plain Rust, for any CPU.
//!
//! This file uses the `_const` conversions of `half`, which are software only. The others use F16C if CPUID lists it,
//! and crash if the operating system has disabled AVX.
//!
//! The operations are not inlined: LLVM vectorizes each one separately, but not the unrolled kernels around them.

use super::{DirectReader, Fused, LanePointers, MAX_LANES, Simd, Simd256};
use crate::Isa;
use half::f16;
use std::array::from_fn;

#[derive(Clone, Copy)]
pub(crate) struct Portable;

type Vector = [u32; 8];

/// Reinterprets an array of numbers as another array of the same size.
#[inline(always)]
fn cast<A: bytemuck::Pod, B: bytemuck::Pod>(array: A) -> B {
    bytemuck::cast(array)
}

/// Implements elementwise operations with the given lane type.
macro_rules! lanewise {
    ($($name:ident($($vector:ident),+ $(; $count:ident)?): $lane:ty = $result:expr;)*) => {$(
        #[inline(never)]
        fn $name(self, $($vector: Vector),+ $(, $count: u32)?) -> Vector {
            const COUNT: usize = 32 / size_of::<$lane>();
            $(let $vector: [$lane; COUNT] = cast($vector);)+
            cast::<[_; COUNT], _>(from_fn(|lane| {
                $(let $vector = $vector[lane];)+
                $result
            }))
        }
    )*};
}

fn saturate(value: i32) -> i8 {
    value.clamp(-128, 127) as i8
}

impl Simd for Portable {
    type V = Vector;
    type RowReader = DirectReader;
    const ISA: Isa = Isa::Portable;
    const HAS_I32_ACCUMULATOR: bool = false;
    const TOKEN_TILE: usize = 1;

    unsafe fn assume() -> Self {
        Self
    }

    fn splat(self, bits: u32) -> Vector {
        [bits; 8]
    }

    fn prefetch(self, _: *const u8) {}

    #[inline(never)]
    fn shuffle(self, bytes: Vector, indices: Vector) -> Vector {
        let (bytes, indices): ([u8; 32], [u8; 32]) = (cast(bytes), cast(indices));
        cast::<[u8; 32], _>(from_fn(|position| match indices[position] {
            index @ ..16 => bytes[position & 16 | usize::from(index)],
            128.. => 0,
            // The result is unspecified. Return a poison value, so that a kernel that relies on it fails its tests.
            _ => 0xa5,
        }))
    }

    fn repeat(self, bytes: [u8; 16]) -> Vector {
        cast([bytes; 2])
    }

    #[inline(never)]
    fn dot(self, sum: Vector, codes: Vector, values: Vector) -> Vector {
        self.add16(sum, self.maddubs(codes, values))
    }

    #[inline(never)]
    fn trits(self, bytes: Vector, mut emit: impl FnMut(usize, Vector)) {
        let bytes: [u8; 32] = cast(bytes);
        for (digit, power) in [1, 3, 9, 27, 81].into_iter().enumerate() {
            emit(digit, cast(bytes.map(|byte| ((u16::from(byte.wrapping_mul(power)) * 3) >> 8) as u8)));
        }
    }

    fn optimization_barrier(self, a: Vector) -> Vector {
        a
    }

    #[inline(never)]
    fn movemask_lt(self, a: Vector, b: Vector) -> u32 {
        (0..8).map(|lane| u32::from(f32::from_bits(a[lane]) < f32::from_bits(b[lane])) << lane).sum()
    }

    fn shuffle_xor(self, a: Vector, distance: usize) -> Vector {
        from_fn(|lane| a[lane ^ distance])
    }

    #[inline(never)]
    fn transpose(self, vectors: &mut [Vector; MAX_LANES]) {
        let columns: [Vector; 8] = from_fn(|column| from_fn(|row| vectors[row][column]));
        vectors[..8].copy_from_slice(&columns);
    }

    #[inline(never)]
    unsafe fn load_u32x4(self, lanes: &LanePointers, offset: usize) -> [Vector; 4] {
        // SAFETY: each of the eight addresses in `lanes` is valid for reads of 16 bytes at `offset`.
        from_fn(|index| from_fn(|lane| unsafe { lanes[lane].add(offset + 4 * index).cast::<u32>().read_unaligned() }))
    }

    #[inline(never)]
    unsafe fn load_i8_as_i32(self, address: *const i8) -> Vector {
        // SAFETY: `address` is valid for reads of 8 bytes.
        cast(unsafe { address.cast::<[i8; 8]>().read() }.map(i32::from))
    }

    #[inline(never)]
    unsafe fn load_f16(self, address: *const u8) -> Vector {
        // SAFETY: `address` is valid for reads of 16 bytes.
        cast(unsafe { address.cast::<[f16; 8]>().read_unaligned() }.map(f16::to_f32_const))
    }

    #[inline(never)]
    unsafe fn load_bf16(self, address: *const u8) -> Vector {
        // SAFETY: `address` is valid for reads of 16 bytes.
        unsafe { address.cast::<[u16; 8]>().read_unaligned() }.map(|bits| u32::from(bits) << 16)
    }

    lanewise! {
        xor(a, b): u32 = a ^ b;
        fsub(a, b): f32 = a - b;
        fdiv(a, b): f32 = a / b;
        fmax(a, b): f32 = if a > b { a } else { b };
        fmin(a, b): f32 = if a < b { a } else { b };
        select_lt(a, b, then, otherwise): f32 = if a < b { then } else { otherwise };
        and(a, b): u32 = a & b;
        or(a, b): u32 = a | b;
        add16(a, b): i16 = a.wrapping_add(b);
        add32(a, b): i32 = a.wrapping_add(b);
        shl32(a; count): u32 = a << count;
        shr32(a; count): u32 = a >> count;
        sar32(a; count): i32 = a >> count;
        shr16(a; count): u16 = a >> count;
        sar16(a; count): i16 = a >> count;
        maddubs(a, b): i16 = (a & 0x7f) * (b << 8 >> 8) + (a >> 8 & 0x7f) * (b >> 8);
        madd_i16(a, b): i32 = ((a << 16 >> 16) * (b << 16 >> 16)).wrapping_add((a >> 16) * (b >> 16));
        to_float(a): i32 = a as f32;
        fadd(a, b): f32 = a + b;
        fmul(a, b): f32 = a * b;
        fma(a, b, c): f32 = a.fused(b, c);
    }
}

impl Simd256 for Portable {
    #[inline(never)]
    fn gather_f16(self, get_bits: impl Fn(usize) -> Option<u16>) -> Vector {
        from_fn(|lane| f16::from_bits(get_bits(lane).unwrap_or(0)).to_f32_const().to_bits())
    }

    unsafe fn load_2x128(self, low: *const u8, high: *const u8) -> Vector {
        // SAFETY: `low` and `high` are each valid for reads of 16 bytes.
        cast(unsafe { [low.cast::<[u8; 16]>().read(), high.cast::<[u8; 16]>().read()] })
    }

    fn join(self, low: Vector, high: Vector) -> Vector {
        from_fn(|lane| if lane < 4 { low[lane] } else { high[lane] })
    }

    #[inline(never)]
    fn pack16(self, a: Vector, b: Vector) -> Vector {
        let inputs_i16: [[i16; 16]; 2] = cast([a, b]);
        cast::<[i8; 32], _>(from_fn(|position| {
            saturate(inputs_i16[position / 8 % 2][position / 16 * 8 + position % 8].into())
        }))
    }

    #[inline(never)]
    fn pack32(self, integers: [Vector; 4]) -> Vector {
        cast(cast::<_, [i32; 32]>(integers).map(saturate))
    }

    #[inline(never)]
    fn reduce_8_vectors(self, vectors: [Vector; 8]) -> Vector {
        cast(vectors.map(|vector| self.reduce_i16(vector)))
    }

    #[inline(never)]
    fn reduce_even_odd(self, vectors: [Vector; 4]) -> Vector {
        from_fn(|lane| {
            vectors[lane / 2].iter().map(|pair| i32::from((pair >> (16 * (lane % 2))) as i16)).sum::<i32>() as u32
        })
    }

    #[inline(never)]
    fn reduce_i16(self, a: Vector) -> i32 {
        cast::<_, [i16; 16]>(a).into_iter().map(i32::from).sum()
    }

    fn to_f16_bits(self, value: f32) -> u16 {
        f16::from_f32_const(value).to_bits()
    }

    lanewise! {
        alternate(even, odd): u32 = even & 0xffff | odd & 0xffff_0000;
        add8(a, b): u8 = a.wrapping_add(b);
        sub16(a, b): i16 = a.wrapping_sub(b);
        shr32_variable(a, counts): u32 = a >> counts;
        mul_low16(a, b): u16 = a.wrapping_mul(b);
        mul_high16(a, b): u16 = ((u32::from(a) * u32::from(b)) >> 16) as u16;
        round(a): f32 = if a.abs() < 2_147_483_648.0 { a.round_ties_even() as i32 } else { i32::MIN };
        mask_ge(a, b): f32 = -i32::from(a >= b);
    }
}
