//! Tests every operation of every backend. The portable backend is the reference for eight lanes, so a wider vector is
//! compared eight lanes at a time. Operations that it lacks have scalar references in this file.

use super::portable::Portable;
use super::{MAX_LANES, Simd, Simd256, Simd512, SimdBytes, SimdI8mm};
use crate::Isa;
use crate::simd::multiversion;
use fastrand::Rng;
use std::array::from_fn;
use std::ops::Range;

type LaneBits = [u32; MAX_LANES];
/// Each operation's name and result.
type Results = Vec<(&'static str, LaneBits)>;

/// Generates a mix of random bits, small floats, and integer and float edge cases.
fn generate_lanes(rng: &mut Rng) -> LaneBits {
    const EDGES: [u32; 8] = [0, 1, u32::MAX, 0x8000_0000, 0x7f80_0000, 0x8080_8080, 0x7f7f_7f7f, 0x3f00_0000];
    from_fn(|_| [rng.u32(..), (rng.f32() * 600.0 - 300.0).to_bits(), EDGES[rng.usize(..8)]][rng.usize(..3)])
}

macro_rules! results {
    ($s:ident: $($name:ident($($argument:expr),*))* ; floats: $($float:ident($($operand:expr),*))* ; $($label:literal = $value:expr,)*) => {{
        let stored = |vector| {
            let mut lane_bits = [0; MAX_LANES];
            #[allow(unused_unsafe, reason = "one caller is already in an unsafe block")]
            // SAFETY: `lane_bits` has `MAX_LANES` elements.
            unsafe { $s.store(lane_bits.as_mut_ptr(), vector) };
            lane_bits
        };
        // A NaN's payload is not part of the contract.
        #[allow(unused_variables, reason = "one caller has no floats")]
        let floats = |lane_bits: LaneBits| lane_bits.map(|bits| if f32::from_bits(bits).is_nan() { u32::MAX } else { bits });
        vec![
            $((stringify!($name), stored($s.$name($($argument),*))),)*
            $((stringify!($float), floats(stored($s.$float($($operand),*)))),)*
            $(($label, stored($value)),)*
        ]
    }};
}

/// Runs the operations that do not cross 128-bit lanes, on the input lanes from `first` on.
///
/// # Safety
/// `first + S::LANES` must not exceed `MAX_LANES`.
#[inline(always)]
unsafe fn run_lanewise_ops<S: Simd>(s: S, inputs: &[LaneBits; 4], first: usize) -> Results {
    debug_assert!(first + S::LANES <= MAX_LANES);
    let bytes = inputs[0].as_ptr().cast::<u8>();
    // SAFETY: each input has `S::LANES` elements from `first` on.
    let ([a, b, c, d], f16_address) =
        unsafe { (from_fn(|index| s.load(inputs[index][first..].as_ptr())), bytes.add(2 * first)) };
    // Codes are at most 12, and a sum starts at zero.
    let sum = s.dot(s.zero(), s.and(a, s.splat(0x0c0c_0c0c)), b);
    let sums = s.widen_accumulator(s.add_accumulators(sum, s.divide_accumulator_by_4(sum)));
    let (bits, mut trits) = (s.movemask_lt(a, b), [a; 5]);
    s.trits(a, |digit, codes| trits[digit] = codes);
    // Within the contract: small bytes, and indices that are below 16 or from 128 up.
    let (small, indices) = (s.and(a, s.splat(0x7f7f_7f7f)), s.and(b, s.splat(0x8f8f_8f8f)));
    // SAFETY: every load lies within the 64 bytes of `inputs[0]`.
    unsafe {
        results!(s:
            and(a, b) or(a, b) xor(a, b) add16(a, b) add32(a, b) shl32(a, 5) shr32(a, 5) sar32(a, 5) shr16(a, 5) sar16(a, 5)
            maddubs(small, b) madd_i16(a, b) shuffle(a, indices) load_splat(bytes) repeat(bytes.cast::<[u8; 16]>().read()) optimization_barrier(a) abs(a)
            select_lt(a, b, c, d) shuffle_xor(a, 1) shuffle_xor(a, 2) shuffle_xor(a, 4) load_i8_as_i32(bytes.add(first).cast()) load_bf16(f16_address);
            floats: to_float(a) fadd(a, b) fsub(a, b) fmul(a, b) fdiv(a, b) fma(a, b, c) fmax(a, b) fmin(a, b) load_f16(f16_address);
            "dot" = sums,
            "accumulator_to_float" = s.accumulator_to_float(s.add32(s.sar32(a, 10), s.offset_splat(-7))),
            "dot_lane" = (0..4).fold(s.zero(), #[inline(always)] |all, element| {
                s.add32(s.add32(all, all), s.widen_accumulator(s.dot_lane(s.zero(), small, bytes.cast(), element)))
            }),
            "trits" = trits.into_iter().fold(s.zero(), #[inline(always)] |all, digit| s.xor(s.shl32(all, 3), digit)),
            "movemask_lt" = s.load(from_fn::<_, MAX_LANES, _>(|lane| bits >> lane & 1).as_ptr()),
        )
    }
}

/// Returns whether the operations that cross 128-bit lanes match their documentation.
///
/// # Safety
/// There is no precondition; `multiversion!` requires an `unsafe fn`.
#[inline(always)]
unsafe fn check_cross_lane_ops<S: Simd>(s: S, rows: &[LaneBits; MAX_LANES]) -> bool {
    // SAFETY: each of `rows` has 64 bytes, which covers a vector and 16 bytes at offset 8.
    let (mut vectors, lane_bits, lane): ([S::V; MAX_LANES], _, _) = unsafe {
        let lane_bits = s.load_u32x4(&from_fn(|lane| rows[lane].as_ptr().cast()), 8);
        (from_fn(|row| s.load(rows[row].as_ptr())), lane_bits, |vector: S::V, lane| {
            (&raw const vector).cast::<u32>().add(lane).read()
        })
    };
    // SAFETY: each of `rows` has 64 bytes, which covers `2 * S::LANES` bytes at offset 6.
    let (loaded, transposed): ([S::V; MAX_LANES], _) = unsafe {
        let starts: [*const u8; MAX_LANES] = from_fn(|row| rows[row].as_ptr().cast());
        (starts.map(|start| s.load_f16(start.add(6))), s.load_f16_transposed(&starts, 6))
    };
    let swapped = s.shuffle_xor(vectors[0], S::LANES / 2);
    s.transpose(&mut vectors);
    (0..S::LANES).all(|index| {
        (0..S::LANES).all(|other| lane(transposed[other], index) == lane(loaded[index], other))
            && (0..S::LANES).all(|other| lane(vectors[other], index) == rows[index][other])
            && (0..4).all(|element| lane(lane_bits[element], index) == rows[index][2 + element])
            && lane(swapped, index) == rows[0][index ^ (S::LANES / 2)]
    })
}

/// # Safety
/// There is no precondition; `multiversion!` requires an `unsafe fn`.
#[inline(always)]
unsafe fn run_256_bit_ops<S: Simd256>(s: S, inputs: &[LaneBits; 4]) -> Results {
    // SAFETY: each of `inputs` has 64 bytes, at least the size of a vector.
    let (all @ [a, b, ..], pair): ([S::V; 4], _) = unsafe {
        (
            from_fn(|index| s.load(inputs[index].as_ptr())),
            s.load_2x128(inputs[0].as_ptr().cast(), inputs[1].as_ptr().cast()),
        )
    };
    let small = all.map(|vector| s.sar16(vector, 4));
    results!(s:
        join(a, b) alternate(a, b) add8(a, b) sub16(a, b) shr32_variable(a, s.and(b, s.splat(31))) mul_low16(a, b) mul_high16(a, b)
        pack16(a, b) pack32(all) reduce_8_vectors(from_fn(|index| small[index % 4])) reduce_even_odd(small) round(a) mask_ge(a, b)
        mul_weights(s.and(a, s.splat(0x0303_0303)), b);
        floats: gather_f16(|lane| (lane < 7).then_some(inputs[0][lane] as u16));
        "load_2x128" = pair,
        "reduce_i16" = s.splat(s.reduce_i16(a) as u32),
        "to_f16_bits" = s.splat(s.to_f16_bits(s.floats(a)[0].max(f32::MIN)).into()),
    )
}

/// # Safety
/// There is no precondition; `multiversion!` requires an `unsafe fn`.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
unsafe fn run_512_bit_ops<S: Simd512>(s: S, inputs: &[LaneBits; 4]) -> Results {
    // SAFETY: each of `inputs` has 64 bytes, the size of a vector.
    let ([a, b, c, d], loaded): ([S::V; 4], _) = unsafe {
        (from_fn(|index| s.load(&inputs[index])), s.load_2x256(inputs[0].as_ptr().cast(), inputs[1].as_ptr().cast()))
    };
    let small = [a, b, c, d].map(|vector| s.sar32(vector, 20));
    results!(s:
        add_adjacent_i32(small[0], small[1]) reduce_256_bit_lanes(from_fn(|index| small[index % 3])) splat16(-2) mul_low16(a, b)
        shr16_variable(a, s.and(b, s.splat(0x000f_000f))) permute_u16(a, b) permute2_u16(a, b, c);
        floats: widen_f16(a);
        "load_2x256" = loaded,
        "any" = s.splat(u32::from(s.any(a)) + 2 * u32::from(s.any(s.zero()))),
    )
}

fn compute_expected_512_bit(inputs: &[LaneBits; 4]) -> Vec<LaneBits> {
    let [a, b, c, _]: [[u16; 32]; 4] = bytemuck::cast(*inputs);
    let small = |input: usize, lanes: Range<usize>| {
        inputs[input][lanes].iter().map(|&element| element as i32 >> 20).sum::<i32>() as u32
    };
    let make_u16_lanes = |lane: &dyn Fn(usize) -> u16| bytemuck::cast::<[u16; 32], LaneBits>(from_fn(lane));
    let float = |half: half::f16| if half.is_nan() { u32::MAX } else { half.to_f32_const().to_bits() };
    vec![
        from_fn(|lane| small(lane / 2 % 2, lane / 4 * 4 + lane % 2 * 2..lane / 4 * 4 + lane % 2 * 2 + 2)),
        from_fn(|lane| small(lane % 8 % 3, lane / 8 * 8..lane / 8 * 8 + 8)),
        [0xfffe_fffe; MAX_LANES],
        make_u16_lanes(&|lane| a[lane].wrapping_mul(b[lane])),
        make_u16_lanes(&|lane| a[lane] >> (b[lane] % 16)),
        make_u16_lanes(&|lane| b[usize::from(a[lane] % 32)]),
        make_u16_lanes(&|lane| [b, c].concat()[usize::from(a[lane] % 64)]),
        from_fn(|lane| float(half::f16::from_bits(a[lane]))),
        from_fn(|lane| inputs[lane / 8][lane % 8]),
        [u32::from(inputs[0] != [0; MAX_LANES]); MAX_LANES],
    ]
}

/// # Safety
/// There is no precondition; `multiversion!` requires an `unsafe fn`.
#[inline(always)]
#[cfg_attr(not(target_arch = "aarch64"), allow(dead_code))]
unsafe fn run_i8mm_ops<S: SimdI8mm>(s: S, inputs: &[LaneBits; 4]) -> Results {
    // SAFETY: each of `inputs` has 64 bytes, at least the size of a vector.
    let [a, b, c]: [S::V; 3] = from_fn(|index| unsafe { s.load(&inputs[index]) });
    results!(s:
        mmla(c, a, b) broadcast_128_bit_lane(a, 0) broadcast_128_bit_lane(a, 1);
        floats: ;
        "zip32" = s.zip32(a, b)[0], "zip32" = s.zip32(a, b)[1],
        "zip64" = s.zip64(a, b)[0], "zip64" = s.zip64(a, b)[1],
        "unzip64" = s.unzip64(s.zip64(a, b))[0], "unzip64" = s.unzip64(s.zip64(a, b))[1],
    )
}

fn compute_expected_i8mm(inputs: &[LaneBits; 4]) -> Vec<LaneBits> {
    let [a, b, ..]: [[[i8; 8]; 8]; 4] = bytemuck::cast(*inputs);
    let dot = |a: [i8; 8], b: [i8; 8]| a.into_iter().zip(b).map(|(a, b)| i32::from(a) * i32::from(b)).sum();
    let make_8_lanes = |element: &dyn Fn(usize) -> u32| from_fn(|lane| if lane < 8 { element(lane) } else { 0 });
    let zipped = |size: usize, first: usize| {
        make_8_lanes(&|lane| inputs[lane / size % 2][first + lane / (2 * size) * size + lane % size])
    };
    vec![
        make_8_lanes(&|lane| inputs[2][lane].wrapping_add_signed(dot(a[lane / 2], b[lane / 4 * 2 + lane % 2]))),
        make_8_lanes(&|lane| inputs[0][lane % 4]),
        make_8_lanes(&|lane| inputs[0][4 + lane % 4]),
        zipped(1, 0),
        zipped(1, 4),
        zipped(2, 0),
        zipped(2, 4),
        make_8_lanes(&|lane| inputs[0][lane]),
        make_8_lanes(&|lane| inputs[1][lane]),
    ]
}

/// # Safety
/// There is no precondition; `multiversion!` requires an `unsafe fn`.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
unsafe fn run_byte_ops<S: SimdBytes>(s: S, inputs: &[LaneBits; 4]) -> Results {
    // SAFETY: each input holds any vector.
    let (all @ [a, b, ..], broadcast): ([S::V; 4], _) =
        unsafe { (from_fn(|index| s.load(&inputs[index])), s.load_broadcast_128(inputs.as_ptr().cast())) };
    results!(s:
        add_i8(a, b) abs_i8(a) negate_i8(a, s.or(b, s.splat(0x0101_0101)));
        floats: ;
        "unpack8" = s.unpack8(a, b)[1], "unpack16" = s.unpack16(a, b)[0], "unpack32" = s.unpack32(a, b)[1],
        "load_broadcast_128" = broadcast,
        "transpose_to_u32_lanes" = s.transpose_to_u32_lanes(all)[2],
        "transpose_to_byte_lanes" = s.transpose_to_byte_lanes(s.transpose_to_u32_lanes(all))[1],
    )
}

fn compute_expected_bytes(inputs: &[LaneBits; 4], lane_count: usize) -> Vec<LaneBits> {
    let bytes @ [a, b, ..]: [[i8; 64]; 4] = bytemuck::cast(*inputs);
    let from_bytes = |get_byte: &dyn Fn(usize) -> i8| {
        bytemuck::cast::<[i8; 64], LaneBits>(from_fn(|index| if index < 4 * lane_count { get_byte(index) } else { 0 }))
    };
    let unpack = |size: usize, half: usize| {
        from_bytes(&|index| {
            bytes[index / size % 2][index / 16 * 16 + 8 * half + index % 16 / (2 * size) * size + index % size]
        })
    };
    vec![
        from_bytes(&|index| a[index].wrapping_add(b[index])),
        from_bytes(&|index| a[index].wrapping_abs()),
        from_bytes(&|index| if b[index] < 0 { a[index].wrapping_neg() } else { a[index] }),
        unpack(1, 1),
        unpack(2, 0),
        unpack(4, 1),
        from_bytes(&|index| a[index % 16]),
        from_bytes(&|index| bytes[index % 4][index / 16 * 16 + 8 + index % 16 / 4]),
        from_bytes(&|index| b[index]),
    ]
}

multiversion!(ByteShuffle: run_byte_ops_entry = run_byte_ops(inputs: &[LaneBits; 4]) -> Results);
multiversion!(Avx512: run_512_bit_ops_entry = run_512_bit_ops(inputs: &[LaneBits; 4]) -> Results);
multiversion!(I8mm: run_i8mm_ops_entry = run_i8mm_ops(inputs: &[LaneBits; 4]) -> Results);
multiversion!(Integer: run_lanewise_ops_entry = run_lanewise_ops(inputs: &[LaneBits; 4], first: usize) -> Results);
multiversion!(Integer: check_cross_lane_ops_entry = check_cross_lane_ops(rows: &[LaneBits; MAX_LANES]) -> bool);
multiversion!(Vector256: run_256_bit_ops_entry = run_256_bit_ops(inputs: &[LaneBits; 4]) -> Results);

#[test]
fn every_backend_matches_the_scalar_definition_of_each_operation() {
    let mut rng = Rng::with_seed(1);
    for isa in Isa::supported().flat_map(|isa| [isa; 500]) {
        let inputs = from_fn(|_| generate_lanes(&mut rng));
        // SAFETY: the CPU supports `isa`, and `first + 8` is at most `MAX_LANES`.
        unsafe {
            for first in (0..isa.params().lanes).step_by(8) {
                for ((name, actual), (_, expected)) in
                    run_lanewise_ops_entry(isa)(&inputs, 0).into_iter().zip(run_lanewise_ops(Portable, &inputs, first))
                {
                    assert_eq!(actual[first..][..8], expected[..8], "{isa} {name} of {inputs:x?}");
                }
            }
            assert!(check_cross_lane_ops_entry(isa)(&from_fn(|_| generate_lanes(&mut rng))), "{isa}");
            assert_eq!(run_256_bit_ops_entry(isa)(&inputs), run_256_bit_ops(Portable, &inputs), "{isa}");
            let (mut actual, mut expected) = match isa {
                Isa::Avx512 => (run_512_bit_ops_entry(isa)(&inputs), compute_expected_512_bit(&inputs)),
                Isa::I8mm => (run_i8mm_ops_entry(isa)(&inputs), compute_expected_i8mm(&inputs)),
                Isa::Portable | Isa::Avx2 | Isa::AvxVnni | Isa::DotProd => (Vec::new(), Vec::new()),
            };
            if matches!(isa, Isa::Avx2 | Isa::AvxVnni | Isa::Avx512) {
                actual.extend(run_byte_ops_entry(isa)(&inputs));
                expected.extend(compute_expected_bytes(&inputs, isa.params().lanes));
            }
            assert_eq!(actual.len(), expected.len());
            for ((name, actual), expected) in actual.into_iter().zip(expected) {
                assert_eq!(actual, expected, "{isa} {name} of {inputs:x?}");
            }
        }
    }
}
