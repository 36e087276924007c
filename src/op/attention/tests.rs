//! Tests of attention's accuracy, load balance, memory use and handling of non-finite inputs.

use super::merge::Partials;
use super::plan::PARTIAL_BYTES_PER_THREAD;
use super::testing::{create_random_op, transpose_values};
use super::{Attention, Cache, KV_BLOCK_LENGTH, scatter_elements};
use crate::op::fixture::Fixture;
use crate::op::layer::Indices;
use crate::op::schedule::{BufferPool, Planner};
use crate::op::{DataType, View};
use crate::{Engine, Isa};
use fastrand::Rng;
use half::f16;

/// An op without memory, for testing plans.
fn describe_op(
    head_dim: usize,
    [head_count, kv_head_count]: [usize; 2],
    token_count: usize,
    cell_count: usize,
) -> Attention {
    let describe = |ne| View::dense(std::ptr::null_mut(), 4, ne);
    let cache = Cache { view: describe([head_dim, cell_count, kv_head_count, 1]), data_type: DataType::F32 };
    Attention::new(
        describe([head_dim, token_count, head_count, 1]),
        [cache; 2],
        describe([head_dim, head_count, token_count, 1]),
    )
}

/// Two heads on one F16 KV head of 32 elements, with a mask of zeros.
fn create_masked_op(fixture: &mut Fixture<'_>, token_count: usize, cell_count: usize) -> Attention {
    let data_type = DataType::F16;
    let caches =
        [(); 2].map(|()| Cache { view: fixture.create_random(data_type, [32, cell_count, 1, 1], 1.0), data_type });
    let (queries, out) =
        (fixture.create_floats([32, token_count, 2, 1], 8.0), fixture.create_floats([32, 2, token_count, 1], 1.0));
    Attention {
        mask: Some(fixture.create_zeros((1, 2), [cell_count, token_count, 1, 1])),
        ..Attention::new(queries, caches, out)
    }
}

/// Runs `op`, which `fixture` owns, with the shortest passes, and compares it with the reference. Returns the number of
/// phases.
fn run_and_compare(fixture: &mut Fixture<'_>, op: &Attention, isa: Isa, thread_count: usize) -> usize {
    for row_index in op.out.iter_row_indices(0..op.out.row_count()) {
        fixture.write(&op.out, row_index, 0, &vec![123f32; op.out.ne[0]]);
    }
    // SAFETY: `fixture` owns the views of `op`, which have matching shapes.
    let phase_count = fixture.run_with_threads(Engine::new(isa).unwrap(), thread_count, |planner| unsafe {
        op.plan_with_budget(planner, 0)
    });
    // SAFETY: `fixture` owns the views of `op`.
    let matches = fixture.matches(&op.out, |row_index| unsafe { op.compute_reference(row_index) });
    assert!(matches, "{isa}, {thread_count} threads: {op:?}");
    phase_count
}

#[test]
fn relative_error_against_f64_is_bounded() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..40 {
        let fixture = &mut Fixture::new(&mut rng);
        let op = create_random_op(fixture, 5000);
        // SAFETY: `fixture` owns the views of `op`, which have matching shapes.
        fixture.run(Engine::default(), |planner| unsafe { op.plan(planner) });
        let (mut squared_error, mut squared_norm) = (0.0, 0.0);
        for row_index in op.out.iter_row_indices(op.out.row_count().saturating_sub(3)..op.out.row_count()) {
            // SAFETY: `fixture` owns the views of `op`.
            let expected = unsafe { op.compute_reference_f64(row_index) };
            for (actual, expected) in fixture.read_floats(&op.out, row_index).into_iter().zip(expected) {
                squared_error += (f64::from(actual) - expected).powi(2);
                squared_norm += expected * expected;
            }
        }
        let bound: f64 = if op.keys.data_type.is_quantized() { 2e-2 } else { 5e-6 };
        assert!(squared_error <= bound.powi(2) * squared_norm, "{} in {op:?}", (squared_error / squared_norm).sqrt());
    }
}

/// For one token, a chunk's cost is its number of KV blocks times its number of groups.
#[test]
fn decode_on_two_kv_heads_is_balanced_across_many_threads() {
    for (cell_count, thread_count) in
        [(4096, 16), (4096, 64), (5000, 16), (32768, 64), (131_072, 64), (1_000_000, 16), (2_000_000, 64)]
    {
        let op = describe_op(256, [8, 2], 1, cell_count);
        let mut critical_path = 0;
        for pass in op.split_into_passes(thread_count, PARTIAL_BYTES_PER_THREAD) {
            let (partition, mut loads) = (op.partition(thread_count, pass.len()), vec![0; thread_count]);
            for chunk in (0..op.count_chunks(partition)).map(|index| op.get_chunk(partition, &pass, index)) {
                *loads.iter_mut().min().unwrap() += chunk.kv_blocks.len() * chunk.gqa_groups.len();
            }
            critical_path += loads.iter().max().unwrap();
        }
        let total_cost = 2 * op.kv_block_count();
        assert!(
            4 * critical_path * thread_count <= 5 * total_cost,
            "{cell_count} cells on {thread_count} threads: {critical_path}"
        );
    }
}

#[test]
fn partial_results_are_bounded_by_the_thread_count() {
    for (head_dim, heads) in [(512, [128, 1]), (256, [24, 4]), (128, [32, 8])] {
        for (token_count, thread_count) in
            [1, 4, 8, 64].into_iter().flat_map(|tokens| [2, 16, 64].map(|threads| (tokens, threads)))
        {
            for cell_count in [256, 32768, 1 << 20, 1 << 24] {
                let op = describe_op(head_dim, heads, token_count, cell_count);
                let passes = op.split_into_passes(thread_count, PARTIAL_BYTES_PER_THREAD);
                assert!(passes.iter().cloned().flatten().eq(0..op.kv_block_count()));
                assert!(passes.iter().all(|pass| (1..=passes[0].len()).contains(&pass.len())));
                let is_split = op.partition(thread_count, op.kv_block_count()).kv_chunks > 1;
                let bytes = usize::from(is_split) * (1 + passes[0].len()) * Partials::slot_bytes(&op.out);
                assert!(
                    bytes <= 2 * PARTIAL_BYTES_PER_THREAD * thread_count,
                    "{bytes} bytes on {thread_count} threads: {op:?}"
                );
            }
        }
    }
}

#[test]
fn decode_at_ordinary_depths_needs_one_pass() {
    for (cell_count, thread_count) in [(8192, 2), (32768, 8), (65536, 16), (262_144, 64)] {
        let op = describe_op(256, [24, 4], 1, cell_count);
        assert_eq!(
            op.split_into_passes(thread_count, PARTIAL_BYTES_PER_THREAD).len(),
            1,
            "{cell_count} cells on {thread_count} threads"
        );
    }
}

#[test]
fn several_passes_give_the_bits_of_the_reference() {
    let mut rng = Rng::with_seed(2);
    for (token_count, thread_count) in [(1, 3), (1, 16), (2, 64), (14, 16)] {
        let fixture = &mut Fixture::new(&mut rng);
        let op = create_masked_op(fixture, token_count, (2 * thread_count + 1) * KV_BLOCK_LENGTH + 5);
        // For token 0, the first pass is entirely masked.
        fixture.write(&op.mask.unwrap(), [0; 3], 0, &vec![f16::NEG_INFINITY.to_bits(); thread_count * KV_BLOCK_LENGTH]);
        assert!(run_and_compare(fixture, &op, Isa::supported().last().unwrap(), thread_count) > 2);
    }
}

#[test]
fn infinite_score_selects_its_cell_and_infinite_sink_gives_zeros() {
    const CELL: usize = 300;
    let mut rng = Rng::with_seed(3);
    for (isa, thread_count) in Isa::supported().flat_map(|isa| [(isa, 1), (isa, 3)]) {
        for (operand, token_count) in
            ["key", "mask", "sink"].into_iter().flat_map(|operand| [(operand, 1), (operand, 9)])
        {
            let fixture = &mut Fixture::new(&mut rng);
            let mut op = create_masked_op(fixture, token_count, 1000);
            let value = fixture.read_bytes(&op.values.view, [CELL, 0, 0]);
            let mut expected: Vec<f32> = (0..32).map(|column| DataType::F16.element(&value, column)).collect();
            fixture.write(&op.queries, [0; 3], 0, &[1f32]);
            match operand {
                "key" => fixture.write(&op.keys.view, [CELL, 0, 0], 0, &[f16::INFINITY.to_bits()]),
                "mask" => fixture.write(&op.mask.unwrap(), [0; 3], CELL, &[f16::INFINITY.to_bits()]),
                _ => {
                    let sinks = fixture.create_floats([2, 1, 1, 1], 1.0);
                    fixture.write(&sinks, [0; 3], 0, &[f32::INFINITY, f32::NEG_INFINITY]);
                    (op.sinks, expected) = (Some(sinks), vec![0.0; 32]);
                }
            }
            run_and_compare(fixture, &op, isa, thread_count);
            assert_eq!(fixture.read_floats(&op.out, [0; 3]), expected, "{operand} on {isa}");
        }
    }
}

/// The block's weights sum to 0, as those of a masked block do, but its infinite value still gives NaN.
#[test]
fn block_with_only_negative_infinite_scores_is_invariant_to_the_thread_count() {
    let mut rng = Rng::with_seed(4);
    let fixture = &mut Fixture::new(&mut rng);
    let op = create_masked_op(fixture, 1, 2 * KV_BLOCK_LENGTH + 1);
    fixture.write(&op.queries, [0; 3], 0, &[1f32]);
    fixture.write(&op.keys.view, [2 * KV_BLOCK_LENGTH, 0, 0], 0, &[f16::NEG_INFINITY.to_bits()]);
    fixture.write(&op.values.view, [2 * KV_BLOCK_LENGTH, 0, 0], 0, &[f16::INFINITY.to_bits()]);
    for thread_count in [1, 3] {
        run_and_compare(fixture, &op, Isa::supported().last().unwrap(), thread_count);
    }
}

#[test]
fn transposed_values_give_the_bits_of_untransposed_ones() {
    let mut rng = Rng::with_seed(5);
    for isa in Isa::supported() {
        let mut case_count = 0;
        while case_count < 25 {
            let fixture = &mut Fixture::new(&mut rng);
            let op = create_random_op(fixture, 400);
            if op.cache_rows.is_some() || op.values.data_type.is_quantized() {
                continue;
            }
            let transposed = Attention { out: fixture.create_floats(op.out.ne, 1.0), ..transpose_values(fixture, op) };
            for op in [op, transposed] {
                // SAFETY: `fixture` owns the views of `op`, which have matching shapes.
                fixture.run(Engine::new(isa).unwrap(), |planner| unsafe { op.plan(planner) });
            }
            assert!(
                fixture.matches(&transposed.out, |row_index| fixture.read_floats(&op.out, row_index)),
                "{isa}: {transposed:?}"
            );
            case_count += 1;
        }
    }
}

#[test]
fn non_finite_transposed_value_reaches_only_the_tokens_to_which_it_is_visible() {
    let mut rng = Rng::with_seed(6);
    for isa in Isa::supported() {
        let fixture = &mut Fixture::new(&mut rng);
        let op = create_masked_op(fixture, 2, 200);
        // Cell 70 is masked for both tokens, and cell 140 only for token 0.
        for (token, cell) in [(0, 70), (1, 70), (0, 140)] {
            fixture.write(&op.mask.unwrap(), [token, 0, 0], cell, &[f16::NEG_INFINITY.to_bits()]);
            fixture.write(&op.values.view, [cell, 0, 0], cell / 70, &[f16::NAN.to_bits()]);
        }
        let op = transpose_values(fixture, op);
        run_and_compare(fixture, &op, isa, 1);
        let count_nans = |token| fixture.read_floats(&op.out, [0, token, 0]).iter().filter(|x| x.is_nan()).count();
        assert_eq!([0, 1].map(count_nans), [0, 1]);
    }
}

/// Runs the tasks that `add_tasks` adds on one thread, and returns the message of their index error.
fn get_index_error(add_tasks: impl FnMut(&mut Planner)) -> Option<String> {
    let mut pool = BufferPool::default();
    for phase in Planner::plan(Engine::default(), 1, &mut pool, add_tasks, || {}).unwrap() {
        // SAFETY: `add_tasks` planned views that are valid now, `pool` is alive, and the phases run in order.
        unsafe { phase.work(0, 1) };
    }
    pool.take_index_error().map(|error| error.to_string())
}

#[test]
fn index_error_names_the_cache_row() {
    let mut rng = Rng::with_seed(7);
    let fixture = &mut Fixture::new(&mut rng);
    let cache_rows = fixture.create_zeros((1, 4), [10, 1, 1, 1]);
    fixture.write(&cache_rows, [0; 3], 4, &[12i32]);
    let op = Attention { cache_rows: Some(cache_rows), ..create_masked_op(fixture, 1, 10) };
    // SAFETY: `fixture` owns the views of `op`, which have matching shapes.
    let message = get_index_error(|planner| unsafe { op.plan(planner) });
    assert_eq!(message.unwrap(), "op: cache row index 12 is out of range (row count = 10)");
}

#[test]
fn scatter_writes_each_element_at_its_index_and_reports_one_out_of_range() {
    const COUNT: usize = 700;
    unsafe extern "C" fn convert_to_f16(input: *const f32, out: *mut u8, count: i64) {
        for index in 0..count as usize {
            // SAFETY: `input` has `count` floats, and `out` has `count` f16 values.
            unsafe { out.cast::<f16>().add(index).write_unaligned(f16::from_f32_const(*input.add(index))) };
        }
    }
    let mut input: Vec<f32> = (0..COUNT).map(|index| index as f32 + 1.0).collect();
    let mut indices: Vec<i64> = (0..COUNT as i64).map(|index| index * 37 % 1000).collect();
    let (mut actual, mut expected) = (vec![f16::ZERO; 1000], vec![f16::ZERO; 1000]);
    indices[300] = 1000;
    for (&index, &value) in indices.iter().zip(&input).filter(|&(&index, _)| index < 1000) {
        expected[index as usize] = f16::from_f32_const(value);
    }
    let table = View::dense(actual.as_mut_ptr().cast(), 2, [1, 1000, 1, 1]);
    let input = View::dense(input.as_mut_ptr().cast(), 4, [1, COUNT, 1, 1]);
    let indices = Indices::new(View::dense(indices.as_mut_ptr().cast(), 8, [COUNT, 1, 1, 1]), 8, input.ne).unwrap();
    // SAFETY: the vectors above hold the three views, and `indices` was created for `input.ne`.
    let message =
        get_index_error(|planner| unsafe { scatter_elements(planner, table, input, indices, convert_to_f16) });
    assert_eq!(message.unwrap(), "op: row index 1000 is out of range (row count = 1000)");
    assert_eq!(actual, expected);
}
