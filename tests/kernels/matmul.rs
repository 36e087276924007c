//! Whole matmuls.

use crate::data::{self, Distribution};
use crate::guarded::Guarded;
use crate::{assert_same, engines, pairings, rng, step};
use fastrand::Rng;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use ternel::testing::selftest::run_each_kernel;
use ternel::{Activation, Engine, Error, Format, Kernel, Matmul, Shape, reference};

const UNTOUCHED: f32 = -7.5;
/// The stack size that the docs require of a thread.
const STACK_BYTES: usize = if cfg!(optimized) { 128 << 10 } else { 256 << 10 };

struct CountingAllocator;

thread_local! {
    static ALLOCATION_COUNT: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATION_COUNT.set(ALLOCATION_COUNT.get() + 1);
        // SAFETY: the arguments meet `GlobalAlloc`'s contract, which is the system allocator's too.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the arguments meet `GlobalAlloc`'s contract, which is the system allocator's too.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Rows of `width` with `gap` padding elements between them, and their stride.
fn insert_gaps<T: Copy>(rows: &[T], count: usize, gap: usize, padding: T) -> (Vec<T>, usize) {
    let width = rows.len().checked_div(count).unwrap_or(0);
    ((0..count).map(|row| &rows[row * width..][..width]).collect::<Vec<_>>().join(&vec![padding; gap][..]), width + gap)
}

/// Computes a matmul with random strides, guard pages and poisoned memory, and compares it with `expected`.
fn check_plan(
    rng: &mut Rng,
    plan: Matmul,
    shape: Shape,
    threads: usize,
    (weights, input): (&[u8], &[u8]),
    expected: &[f32],
) {
    let (mut gap, is_guard_at_start) = (|| if rng.bool() { 0 } else { rng.usize(..40) }, shape.rows % 4 == 1);
    let ((weights, weight_stride), (input, input_stride)) =
        (insert_gaps(weights, shape.rows, gap(), 0xff), insert_gaps(input, shape.tokens, gap(), 0xff));
    let (expected, out_stride) = insert_gaps(expected, shape.tokens, gap(), UNTOUCHED);
    let (weights, mut out) =
        (Guarded::new(&weights, is_guard_at_start), Guarded::new(&vec![UNTOUCHED; expected.len()], is_guard_at_start));
    let mut prepared = Guarded::new(&vec![0xff; plan.prepared_bytes()], is_guard_at_start);
    plan.prepare_quantized(&Guarded::new(&input, is_guard_at_start), input_stride, &mut prepared).unwrap();
    let job = plan.job(&weights, weight_stride, &prepared, &mut out, out_stride).unwrap();
    std::thread::scope(|scope| {
        for thread in 0..threads.min(plan.shares() + 1) {
            let job = &job;
            let work = move || {
                let mut scratch = Guarded::new(&vec![0xff; plan.scratch_bytes() + thread], is_guard_at_start);
                let before = ALLOCATION_COUNT.get();
                job.work(&mut scratch).unwrap();
                assert_eq!(ALLOCATION_COUNT.get(), before, "kernels allocate nothing");
            };
            std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work).unwrap();
        }
    });
    assert_same(&out, &expected, (plan, shape));
}

/// Checks the default selection, a forced family and each entry of the kernel table, on every ISA.
fn check_all_kernels(rng: &mut Rng, shape: Shape, threads: usize, weights: &[u8], input: &[u8]) {
    let Shape { format, activation, rows, length, tokens } = shape;
    let (row_bytes, token_bytes) = (format.row_bytes(length).unwrap(), activation.row_bytes(length).unwrap());
    let operands = |index: usize| {
        (&weights[index % rows * row_bytes..][..row_bytes], &input[index / rows * token_bytes..][..token_bytes])
    };
    // The reference is slow, so large matmuls use the dot product, which is itself checked against it.
    let is_large = rows * length * tokens > 1 << 22;
    let dot = |(row, token)| {
        if is_large {
            Engine::default().dot(format, row, activation, token).unwrap()
        } else {
            reference::dot(format, row, activation, token)
        }
    };
    let expected: Vec<f32> = (0..rows * tokens).map(operands).map(dot).collect();
    let iter_scales =
        |first: usize| weights.chunks(format.block_bytes()).skip(first).step_by(2).map(|block| &block[..2]);
    let has_equal_scales = format == Format::Q2_0 && iter_scales(0).eq(iter_scales(1));
    let has_code_3 = weights.chunks(format.block_bytes()).any(|block| reference::block(format, block).1.contains(&2));
    for engine in engines() {
        let plan = Matmul::new(engine, shape, threads).unwrap();
        check_plan(rng, plan, shape, threads, (weights, input), &expected);
        if length == 0 || (is_large && engine.isa() == ternel::Isa::Portable) {
            continue;
        }
        let family = Kernel::ALL[rng.usize(..Kernel::ALL.len())];
        check_plan(rng, plan.with_kernel(family), shape, threads, (weights, input), &expected);
        let allocate = |bytes: &[u8]| Guarded::new(bytes, rows % 4 == 1);
        let run = || run_each_kernel(engine, shape, (threads, 1), (weights, input), allocate).unwrap();
        let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
        let results = std::thread::scope(|scope| builder.spawn_scoped(scope, run).unwrap().join().unwrap());
        let is_x86 = [ternel::Isa::Avx2, ternel::Isa::AvxVnni, ternel::Isa::Avx512].contains(&engine.isa());
        let repacked_count = results.iter().filter(|result| result.name == "shuffle").count();
        let expected_count =
            usize::from(is_x86 && !has_code_3 && length % 128 == 0) * (1 + usize::from(has_equal_scales));
        assert!(results.len() >= 2 && repacked_count == expected_count, "{engine:?} {shape:?}");
        for result in results {
            assert!(result.ran_alone || (has_code_3 && !result.supports_code_3), "{} fell back", result.name);
            assert_same(&result.output, &expected, (result.name, engine, shape));
        }
    }
}

#[test]
fn random_shapes_strides_and_threads_match_the_reference() {
    let mut rng = rng();
    for (format, activation) in pairings() {
        for case in 0..36 {
            let length = step(format, activation) * if case < 18 { case } else { rng.usize(1..6) };
            let shape = Shape {
                format,
                activation,
                rows: rng.usize(1..70),
                length,
                tokens: rng.usize(1..if case % 3 == 0 { 40 } else { 8 }),
            };
            let distribution =
                [Distribution::Ternary, Distribution::Ternary, Distribution::Code3, Distribution::Extreme][case % 4];
            let weights = data::weights(&mut rng, format, shape.rows * length, distribution);
            let input = data::activations(
                &mut rng,
                activation,
                shape.tokens * length,
                if case % 2 == 0 { distribution } else { Distribution::Extreme },
            );
            let threads = if case % 2 == 0 { rng.usize(1..4) } else { rng.usize(1..=64) };
            check_all_kernels(&mut rng, shape, threads, &weights, &input);
        }
    }
}

#[test]
fn large_shapes_cross_every_tile_and_meet_a_late_code_3() {
    let mut rng = rng();
    for (format, activation) in pairings() {
        for (rows, length, tokens, threads) in
            [(2085, 256, 35, 1), (301, 1280, 30, 2), (70, 256, 275, 3), (777, 512, 49, 64)]
        {
            let mut weights = data::weights(&mut rng, format, rows * length, Distribution::Ternary);
            // As in Bonsai's Q2_0 files, where each 128 weights have one scale.
            if format == Format::Q2_0 && tokens == 35 {
                weights
                    .chunks_mut(2 * format.block_bytes())
                    .for_each(|pair| pair.copy_within(..2, format.block_bytes()));
            }
            // A whole block of code 3 stops every lookup kernel. AVX-512 multiplies the k-group of the single code, and continues.
            if length == 1280 && data::has_code_3(format) {
                weights.truncate(weights.len() - format.block_bytes());
                weights.extend(data::block(format, vec![0xff; format.block_bytes() - 2], half::f16::ONE));
            } else if length == 512 && data::has_code_3(format) {
                *weights.iter_mut().nth_back(4).unwrap() = 0xc0;
            }
            let input = data::activations(&mut rng, activation, tokens * length, Distribution::Ternary);
            check_all_kernels(&mut rng, Shape { format, activation, rows, length, tokens }, threads, &weights, &input);
        }
    }
}

#[test]
fn the_largest_sums_do_not_overflow() {
    const LENGTH: usize = 17408;
    for (format, activation) in pairings() {
        let scale_bytes = if activation == Activation::Q8_0 {
            half::f16::ONE.to_le_bytes().to_vec()
        } else {
            1f32.to_le_bytes().to_vec()
        };
        let token = |value: u8| {
            [scale_bytes.clone(), vec![value; activation.block_bytes() - scale_bytes.len()]]
                .concat()
                .repeat(LENGTH / activation.block_length())
        };
        let input = [token(127), token(128)].concat();
        // One row at a time, since one code 3 sends a whole chunk to the fallback kernel.
        for codes in [0x00, 0xaa, 0xff] {
            let row = data::block(format, vec![codes; format.block_bytes() - 2], half::f16::ONE)
                .repeat(LENGTH / format.block_length());
            check_all_kernels(
                &mut rng(),
                Shape { format, activation, rows: 1, length: LENGTH, tokens: 2 },
                1,
                &row,
                &input,
            );
            for (engine, token) in
                engines().flat_map(|engine| input.chunks(input.len() / 2).map(move |token| (engine, token)))
            {
                assert_eq!(
                    engine.dot(format, &row, activation, token),
                    Ok(reference::dot(format, &row, activation, token))
                );
            }
        }
    }
}

#[test]
fn results_are_invariant_to_the_batch_size() {
    let (mut rng, engine, rows, length) = (rng(), Engine::default(), 600, 2304);
    for (format, activation) in pairings() {
        let weights = data::weights(&mut rng, format, rows * length, Distribution::Ternary);
        let mut values = data::floats(&mut rng, 70 * (length + 3));
        (values[5], values[length + 9], values[2 * length + 99]) = (1e30, 6e4, f32::NAN);
        let multiply = |first: usize, tokens: usize| {
            let plan = Matmul::new(engine, Shape { format, activation, rows, length, tokens }, 1).unwrap();
            let (mut prepared, mut out) = (vec![0; plan.prepared_bytes()], vec![0.0; rows * tokens]);
            plan.prepare_f32(&values[first * (length + 3)..], length + 3, &mut prepared).unwrap();
            plan.job(&weights, weights.len() / rows, &prepared, &mut out, rows)
                .unwrap()
                .work(&mut vec![0; plan.scratch_bytes()])
                .unwrap();
            out
        };
        let alone: Vec<f32> = (0..70).flat_map(|token| multiply(token, 1)).collect();
        for tokens in [2, 3, 7, 16, 17, 31, 70] {
            assert_same(&multiply(0, tokens), &alone[..tokens * rows], (format, tokens));
        }
        let mut quantized = vec![0; activation.row_bytes(length).unwrap()];
        engine.quantize_activations(activation, &values[length + 3..][..length], &mut quantized).unwrap();
        assert_same(
            &alone[rows..][..1],
            &[reference::dot(format, &weights[..weights.len() / rows], activation, &quantized)],
            format,
        );
    }
}

#[test]
fn scratch_is_at_most_4_mib_and_empty_matmuls_have_no_chunks() {
    for (format, activation) in pairings() {
        let shape = Shape { format, activation, rows: 1 << 24, length: 1 << 20, tokens: 1 << 16 };
        assert!(engines().all(|engine| Matmul::new(engine, shape, 64).unwrap().scratch_bytes() <= 4 << 20));
        for empty in [Shape { rows: 0, ..shape }, Shape { tokens: 0, ..shape }] {
            assert_eq!(Matmul::new(Engine::default(), empty, 2).unwrap().shares(), 0);
        }
    }
}

#[test]
fn rows_of_length_0_are_prepared_into_any_buffer() {
    let shape = Shape { format: Format::Q2_0, activation: Activation::Q8_0, rows: 2, length: 0, tokens: 2 };
    let (plan, mut prepared) = (Matmul::new(Engine::default(), shape, 1).unwrap(), [7; 9]);
    assert_eq!(
        (plan.prepare_f32(&[], 5, &mut prepared), plan.prepare_quantized(&[], 5, &mut prepared)),
        (Ok(()), Ok(()))
    );
    assert_eq!(prepared, [7; 9]);
}

#[test]
fn bad_shapes_and_buffers_are_errors() {
    let shape = Shape { format: Format::PQ2_0, activation: Activation::Q8_K, rows: 2, length: 256, tokens: 2 };
    let plan = |shape| Matmul::new(Engine::default(), shape, 1);
    assert!(matches!(plan(Shape { length: 128, ..shape }), Err(Error::PartialBlock { size: 128, block: 256, .. })));
    assert!(matches!(plan(Shape { format: Format::Q2_0, ..shape }), Err(Error::Pairing { .. })));
    assert!(matches!(plan(Shape { rows: 1 << 40, tokens: 1 << 40, ..shape }), Err(Error::Overflow { .. })));
    let plan = plan(shape).unwrap();
    let (weights, mut prepared, mut out) = ([0; 136], vec![0; plan.prepared_bytes()], [UNTOUCHED; 4]);
    assert!(matches!(plan.prepare_f32(&[0.0; 511], 256, &mut prepared), Err(Error::ShortBuffer { needed: 512, .. })));
    assert!(matches!(plan.job(&weights, 68, &prepared, &mut out, 1), Err(Error::ShortStride { .. })));
    assert!(matches!(plan.job(&weights, 69, &prepared, &mut out, 2), Err(Error::ShortBuffer { needed: 137, .. })));
    assert!(matches!(
        plan.job(&weights, 68, &prepared, &mut out, 2).unwrap().work(&mut []),
        Err(Error::ShortBuffer { .. })
    ));
    assert_eq!(out, [UNTOUCHED; 4]);
}
