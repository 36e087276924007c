//! Compares the layer ops on random operands with their references.

use super::{Elementwise, Indices, Rope, RopeMode, RowOp, TAP_COUNT, Yarn, convolve, copy, gather, reference, scatter};
use crate::Engine;
use crate::op::View;
use crate::op::fixture::Fixture;

fn choose_shape(fixture: &mut Fixture<'_>, row_lengths: &[usize]) -> [usize; 4] {
    [fixture.choose(row_lengths), fixture.rng.usize(1..5), fixture.rng.usize(1..9), fixture.rng.usize(1..3)]
}

/// Copies the rows of `view`, which an in-place op overwrites. The result looks one up by its row index.
fn save_rows(fixture: &Fixture<'_>, view: &View) -> impl Fn([usize; 3]) -> Vec<f32> + use<> {
    let rows: Vec<_> =
        view.iter_row_indices(0..view.row_count()).map(|row_index| fixture.read_floats(view, row_index)).collect();
    let [_, ne1, ne2, _] = view.ne;
    move |[i1, i2, i3]| rows[(i3 * ne2 + i2) * ne1 + i1].clone()
}

/// `input` itself, for an in-place op, or a new view of its shape.
fn choose_output(fixture: &mut Fixture<'_>, input: View) -> View {
    if fixture.rng.bool() { input } else { fixture.create_floats(input.ne, 1.0) }
}

fn check_elementwise(engine: Engine, fixture: &mut Fixture<'_>, function: Elementwise) -> bool {
    let (ne, magnitude) = (choose_shape(fixture, &[1, 5, 16, 67, 128, 768]), fixture.choose(&[1.0, 120.0]));
    let (a, b_ne) = (fixture.create_floats(ne, magnitude), ne.map(|count| fixture.choose(&[count, count, 1])));
    let first_value = fixture.choose(&[0.5, f32::NAN, f32::INFINITY, f32::NEG_INFINITY]);
    fixture.write(&a, [0; 3], 0, &[first_value]);
    let b =
        fixture.create_floats(b_ne, magnitude).broadcast(ne).expect("each dimension of `b_ne` is that of `ne` or 1");
    let (out, get_input) = (choose_output(fixture, a), save_rows(fixture, &a));
    // SAFETY: `fixture` owns `out`, `a` and `b`, which have matching shapes.
    fixture.run(engine, |planner| unsafe { function.plan(planner, out, a, b) });
    fixture.matches(&out, |row_index| {
        let operands = get_input(row_index).into_iter().zip(fixture.read_floats(&b, row_index).into_iter().cycle());
        operands.map(|(a, b)| reference::compute_elementwise(function, a, b)).collect()
    })
}

fn check_row_op(engine: Engine, fixture: &mut Fixture<'_>, function: RowOp) -> bool {
    let ne = choose_shape(
        fixture,
        if function == RowOp::Hadamard { &[16, 32, 64, 128, 1024] } else { &[1, 9, 16, 67, 256] },
    );
    let input = fixture.create_floats(ne, 30.0);
    // Equal values test that the sort is stable.
    fixture.write(&input, [0; 3], 0, &vec![0f32; ne[0]]);
    let out = if function == RowOp::Sum {
        fixture.create_floats([1, ne[1], ne[2], ne[3]], 1.0)
    } else {
        choose_output(fixture, input)
    };
    let get_input = save_rows(fixture, &input);
    // SAFETY: `fixture` owns `out` and `input`, whose shapes suit `function`.
    fixture.run(engine, |planner| unsafe { function.plan(planner, out, input) });
    fixture.matches(&out, |row_index| reference::compute_row_op(function, &get_input(row_index)))
}

fn check_rope(engine: Engine, fixture: &mut Fixture<'_>, mode: RopeMode) -> bool {
    let ne = choose_shape(fixture, &[10, 64, 80, 256]);
    let (input, positions) =
        (fixture.create_floats(ne, 1.0), fixture.create_zeros((1, 4), [ne[2] * mode.positions_per_token(), 1, 1, 1]));
    let position_values: Vec<i32> = (0..positions.ne[0]).map(|_| fixture.rng.i32(0..100_000)).collect();
    fixture.write(&positions, [0; 3], 0, &position_values);
    let rope = Rope {
        positions,
        freq_factors: fixture.rng.bool().then(|| fixture.create_floats([ne[0] / 2, 1, 1, 1], 4.0)),
        n_dims: fixture.choose(&[ne[0], ne[0] / 8 * 2]),
        mode,
        freq_base: 1e6,
        freq_scale: fixture.choose(&[1.0, 0.25]),
        attn_factor: 1.1,
        yarn: fixture.rng.bool().then_some(Yarn { ext_factor: 1.0, n_ctx_orig: 8192.0, betas: [32.0, 1.0] }),
    };
    let (out, get_input) = (choose_output(fixture, input), save_rows(fixture, &input));
    // SAFETY: `fixture` owns `out`, `input` and the views of `rope`, which have matching shapes.
    fixture.run(engine, |planner| unsafe { rope.plan(planner, out, input) });
    // SAFETY: `fixture` owns the views of `rope`, which have a position for each token of `out`.
    fixture.matches(&out, |row_index| unsafe { reference::compute_rope(&rope, row_index[1], &get_input(row_index)) })
}

/// Random floats that are contiguous in dimension 0 or in dimension 1.
fn create_maybe_transposed(fixture: &mut Fixture<'_>, ne: [usize; 4]) -> View {
    if fixture.rng.bool() {
        fixture.create_floats(ne, 1.0)
    } else {
        fixture.create_floats([ne[1], ne[0], ne[2], ne[3]], 1.0).transposed()
    }
}

fn check_convolution(engine: Engine, fixture: &mut Fixture<'_>) -> bool {
    let [channel_count, sequence_count, token_count, _] = choose_shape(fixture, &[16, 48, 512]);
    let input = create_maybe_transposed(fixture, [token_count + TAP_COUNT - 1, channel_count, sequence_count, 1]);
    let weights = View::dense(
        fixture.create_floats([TAP_COUNT * channel_count, 1, 1, 1], 1.0).data,
        4,
        [TAP_COUNT, channel_count, 1, 1],
    );
    let out = fixture.create_floats([channel_count, token_count, sequence_count, 1], 1.0);
    // SAFETY: `fixture` owns `out`, `input` and `weights`, which have matching shapes.
    fixture.run(engine, |planner| unsafe { convolve(planner, out, input, weights) });
    let compute_expected = |token: usize, sequence, channel| {
        let window = &fixture.read_floats(&input, [channel, sequence, 0])[token..];
        reference::compute_convolution(window, &fixture.read_floats(&weights, [channel, 0, 0]))
    };
    fixture.matches(&out, |[token, sequence, _]| {
        (0..channel_count).map(|channel| compute_expected(token, sequence, channel)).collect()
    })
}

/// Copies some rows, scatters them in reverse order, and gathers them back.
fn check_copies(engine: Engine, fixture: &mut Fixture<'_>) -> bool {
    unsafe extern "C" fn copy_floats(source: *const f32, out: *mut u8, count: i64) {
        // SAFETY: `scatter` passes rows of `count` floats as `source` and `out`.
        unsafe { out.copy_from(source.cast(), 4 * count as usize) }
    }
    let ne = choose_shape(fixture, &[1, 3, 40, 768]);
    let (input, index_view) = (create_maybe_transposed(fixture, ne), fixture.create_zeros((1, 8), [ne[1], 1, 1, 1]));
    let [copied, table, out] = [(); 3].map(|()| fixture.create_floats(ne, 1.0));
    fixture.write(&index_view, [0; 3], 0, &(0..ne[1] as i64).rev().collect::<Vec<_>>());
    let indices = Indices::new(index_view, 8, ne).expect("one index per row of dimension 1");
    // SAFETY: `fixture` owns all views, which are f32 of the shape `ne`, and `indices` was created for `ne`.
    fixture.run(engine, |planner| unsafe {
        copy(planner, copied, input);
        scatter(planner, table, copied, indices, copy_floats);
        gather(planner, out, table, indices);
    });
    fixture.matches(&out, |row_index| fixture.read_floats(&input, row_index))
        && fixture.matches(&table, |[i1, i2, i3]| fixture.read_floats(&input, [ne[1] - 1 - i1, i2, i3]))
}

/// Runs one random case of every op.
pub(crate) fn matches_reference(engine: Engine, fixture: &mut Fixture<'_>) -> bool {
    use {Elementwise::*, RowOp::*};
    let mut elementwise_ops = [Add, Multiply, Divide, Clamp { low: -0.5, high: 7.0 }, Sigmoid, Silu, Softplus]
        .into_iter()
        .chain([Fill { value: -1.5 }])
        .chain([0.0, 0.3].map(|bias| Scale { factor: 0.7, bias }))
        .chain([0.6, f32::INFINITY].map(|limit| SwiGlu { limit }));
    let mut row_ops = [RmsNorm { epsilon: 1e-6 }, L2Norm { epsilon: 1e-6 }, SoftMax { scale: 0.9 }, Sum, Hadamard]
        .into_iter()
        .chain([false, true].map(|is_descending| Sort { is_descending }));
    let rope_modes =
        [RopeMode::Normal, RopeMode::Neox, RopeMode::Mrope([2, 3, 1, 1]), RopeMode::Imrope([11, 11, 10, 0])];
    elementwise_ops.all(|function| check_elementwise(engine, fixture, function))
        && row_ops.all(|function| check_row_op(engine, fixture, function))
        && rope_modes.into_iter().all(|mode| check_rope(engine, fixture, mode))
        && check_convolution(engine, fixture)
        && check_copies(engine, fixture)
}

/// Runs random ops on windows of one small buffer, so that different ops' operands overlap in every way.
#[test]
fn fused_tasks_give_the_same_bits_as_one_phase_per_task() {
    const ROW_LENGTH: usize = 512;
    let (mut rng, mut phase_counts) = (fastrand::Rng::with_seed(1), [0; 2]);
    for _ in 0..300 {
        let fixture = &mut Fixture::new(&mut rng);
        let token_count = fixture.choose(&[1, 6, 96]);
        let buffers = [(); 2].map(|()| fixture.create_floats([6 * token_count * ROW_LENGTH, 1, 1, 1], 1.0));
        fixture.write(&buffers[1], [0; 3], 0, &fixture.read_bytes(&buffers[0], [0; 3]));
        let choose_task = |_| {
            let head_count = fixture.choose(&[1, 1, 4]);
            let ne = [ROW_LENGTH / head_count / fixture.choose(&[1, 1, 1, 2]), head_count, token_count, 1];
            let mut offsets = [0, 1, 2]
                .map(|region| (2 * region * token_count + fixture.choose(&[0, 0, 0, 0, 1, token_count])) * ROW_LENGTH);
            fixture.rng.shuffle(&mut offsets);
            (ne, [offsets[fixture.choose(&[0, 1])], offsets[1], offsets[2]], fixture.rng.bool())
        };
        let tasks: Vec<_> = (0..12).map(choose_task).collect();
        for (is_fenced, buffer) in buffers.into_iter().enumerate() {
            phase_counts[is_fenced] += fixture.run(Engine::default(), |planner| {
                for &(ne, offsets, is_norm) in &tasks {
                    let [out, a, b] = offsets.map(|offset| View::dense(buffer.data.wrapping_add(4 * offset), 4, ne));
                    // SAFETY: `out`, `a` and `b` have the shape `ne`, and lie in `buffer`.
                    unsafe {
                        if is_norm {
                            RowOp::RmsNorm { epsilon: 1e-6 }.plan(planner, out, a)
                        } else {
                            Elementwise::Add.plan(planner, out, a, b)
                        }
                    };
                    (is_fenced == 1).then(|| planner.fence());
                }
            });
        }
        assert!(fixture.matches(&buffers[0], |row_index| fixture.read_floats(&buffers[1], row_index)), "{tasks:?}");
    }
    assert!(
        3 * phase_counts[0] < 2 * phase_counts[1],
        "too few tasks were fused; phases with and without fusion: {phase_counts:?}"
    );
}

#[test]
fn tasks_after_a_norm_get_their_own_phase_only_if_threads_would_be_idle() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (thread_count, token_count, expected) in [(2, 1, 1), (16, 1, 2), (16, 16, 1)] {
        let fixture = &mut Fixture::new(&mut rng);
        let [rows, weights] = [(); 2].map(|()| fixture.create_floats([5120, token_count, 1, 1], 1.0));
        // SAFETY: `fixture` owns `rows` and `weights`, which have the same shape.
        let phase_count = fixture.run_with_threads(Engine::default(), thread_count, |planner| unsafe {
            RowOp::RmsNorm { epsilon: 1e-6 }.plan(planner, rows, rows);
            Elementwise::Multiply.plan(planner, rows, rows, weights);
        });
        assert_eq!(phase_count, expected, "{thread_count} threads, {token_count} tokens");
    }
}
