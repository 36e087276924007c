//! Compares every form of the delta net on random operands with a scalar reference that decodes one token at a time.

use super::kernel::CHAIN_LENGTH;
use super::{DeltaNet, Extensions, IndexedStates, PendingTokens, RawGates};
use crate::Engine;
use crate::op::View;
use crate::op::fixture::Fixture;
use crate::op::layer::reference::compute_elementwise;
use crate::op::layer::{Elementwise, Indices};
use crate::op::math::reference::exp;
use crate::simd::Fused;

fn compute_dot(a: &[f32], b: &[f32]) -> f32 {
    let compute_chain = |(a, b): (&[f32], &[f32])| a.iter().zip(b).fold(0.0, |sum, (a, b)| a.fused(*b, sum));
    a.chunks(CHAIN_LENGTH).zip(b.chunks(CHAIN_LENGTH)).map(compute_chain).fold(0.0, |total, sum| total + sum)
}

/// Advances `state` by `token` of `sequence`, and returns each head's output row.
fn advance_reference(
    fixture: &Fixture<'_>,
    (op, raw_gates): (&DeltaNet, Option<RawGates>),
    [token, sequence]: [usize; 2],
    state: &mut [f32],
) -> Vec<Vec<f32>> {
    let [head_dim, _, _, sequence_count] = op.values.ne;
    let advance_head = |(head, state): (usize, &mut [f32])| {
        let [query, key] = [op.queries, op.keys].map(|view| {
            fixture.read_floats(&view, [head % view.ne[1], token, sequence / (sequence_count / view.ne[3])])
        });
        let [values, mut gates, mut betas] =
            [op.values, op.gates, op.betas].map(|view| fixture.read_floats(&view, [head, token, sequence]));
        if let Some(RawGates { dt_bias, a }) = raw_gates {
            let [dt_bias, a] = [dt_bias, a].map(|view| fixture.read_floats(&view, [head, 0, 0])[0]);
            gates[0] = compute_elementwise(Elementwise::Softplus, gates[0] + dt_bias, 0.0) * a;
            betas[0] = compute_elementwise(Elementwise::Sigmoid, betas[0], 0.0);
        }
        let decays: Vec<f32> = gates.into_iter().map(exp).cycle().take(head_dim).collect();
        let decayed_key: Vec<f32> = decays.iter().zip(&key).map(|(decay, key)| decay * key).collect();
        let advance_row = |(row, value): (&mut [f32], f32)| {
            let delta = (value - compute_dot(row, &decayed_key)) * betas[0];
            (0..head_dim).for_each(|index| row[index] = key[index].fused(delta, row[index] * decays[index]));
            compute_dot(row, &query) * (1.0 / (head_dim as f32).sqrt())
        };
        state.chunks_mut(head_dim).zip(values).map(advance_row).collect()
    };
    state.chunks_mut(head_dim * head_dim).enumerate().map(advance_head).collect()
}

/// Random operands with the values' shape `ne`. The output is poisoned with NaN.
fn create_random_op(fixture: &mut Fixture<'_>, ne: [usize; 4], gate_length: usize, slot_count: usize) -> DeltaNet {
    let [head_dim, head_count, token_count, sequence_count] = ne;
    let key_ne = [head_dim, head_count / fixture.choose(&[1, 2]), token_count, fixture.choose(&[1, sequence_count])];
    let (state_length, out) = (head_dim * head_dim * head_count, fixture.create_zeros((1, 4), ne));
    for row_index in out.iter_row_indices(0..out.row_count()) {
        fixture.write(&out, row_index, 0, &vec![f32::NAN; head_dim]);
    }
    DeltaNet {
        queries: fixture.create_floats(key_ne, 0.2),
        keys: fixture.create_floats(key_ne, 0.2),
        values: fixture.create_floats(ne, 1.0),
        gates: fixture.create_floats([gate_length, head_count, token_count, sequence_count], 0.3),
        betas: fixture.create_floats([1, head_count, token_count, sequence_count], 1.0),
        states: fixture.create_floats([state_length, sequence_count, 1, 1], 1.0),
        out,
        snapshots: fixture.create_floats([state_length, sequence_count, slot_count, 1], 1.0),
    }
}

/// The i32 indices of the rows of `ne`, in the order of `values`.
fn create_indices(fixture: &mut Fixture<'_>, values: &[usize], ne: [usize; 4]) -> Indices {
    let view = fixture.create_zeros((1, 4), [values.len(), 1, 1, 1]);
    fixture.write(&view, [0; 3], 0, &values.iter().map(|&value| value as i32).collect::<Vec<_>>());
    Indices::new(View::dense(view.data, 4, [ne[1], ne[2], 1, 1]), 4, ne).expect("one index per row")
}

/// A sequence of tokens, with any combination of raw gates, pending tokens, and indexed or in-place states.
fn check_sequence(engine: Engine, fixture: &mut Fixture<'_>) -> bool {
    let (head_dim, head_count) = (fixture.choose(&[32, 32, 64, 128]), fixture.choose(&[2, 4]));
    let (token_count, sequence_count) = (fixture.choose(&[1, 1, 2, 3, 6, 9]), fixture.rng.usize(1..4));
    let (gate_length, slot_count) = (fixture.choose(&[1, 1, head_dim]), fixture.rng.usize(1..=4));
    let mut op =
        create_random_op(fixture, [head_dim, head_count, token_count, sequence_count], gate_length, slot_count);
    let mut extensions = Extensions::default();
    if gate_length == 1 && fixture.rng.bool() {
        let [dt_bias, a] = [2.0, 0.3].map(|magnitude| fixture.create_floats([1, head_count, 1, 1], magnitude));
        extensions.raw_gates = Some(RawGates { dt_bias, a });
    }
    let replay = fixture.rng.bool().then(|| {
        let capacity = fixture.rng.usize(1..=4);
        let replay_op = create_random_op(fixture, [head_dim, head_count, capacity, sequence_count], gate_length, 1);
        let replay_counts: Vec<_> = (0..sequence_count).map(|_| fixture.rng.usize(..=capacity)).collect();
        let (DeltaNet { keys, values, gates, betas, .. }, commits_replay) = (replay_op, fixture.rng.bool());
        let counts = create_indices(fixture, &replay_counts, op.states.ne);
        extensions.pending = Some(PendingTokens { keys, values, gates, betas, counts, commits_replay });
        (replay_op, replay_counts, commits_replay)
    });

    // The cache is the memory of `op.snapshots` as a table. `destinations` has a row of it for each slot and sequence.
    let cache = fixture.create_floats([op.states.ne[0], sequence_count * slot_count, 1, 1], 1.0);
    op.snapshots = View { ne: op.snapshots.ne, nb: [4, cache.nb[1], cache.nb[1] * sequence_count, 0], ..cache };
    let mut destinations: Vec<usize> = (0..cache.ne[1]).collect();
    let mut sources: Vec<usize> = (0..sequence_count).map(|_| fixture.rng.usize(..cache.ne[1])).collect();
    let (mut source_table, mut gathered_rows) = (cache, None);
    match fixture.rng.u8(..4) {
        0 => (source_table, sources) = (op.states, (0..sequence_count).collect()),
        1 => (op.states, sources) = (View { ne: op.states.ne, ..cache }, (0..sequence_count).collect()),
        2 => {
            gathered_rows =
                Some(IndexedStates { table: cache, indices: create_indices(fixture, &sources, op.states.ne) })
        }
        _ => {
            fixture.rng.shuffle(&mut destinations);
            // Each sequence starts from one of its own snapshots.
            sources = (0..sequence_count)
                .map(|sequence| destinations[fixture.rng.usize(..slot_count) * sequence_count + sequence])
                .collect();
            extensions.state_rows =
                Some(IndexedStates { table: cache, indices: create_indices(fixture, &sources, op.states.ne) });
            extensions.snapshot_rows =
                Some(IndexedStates { table: cache, indices: create_indices(fixture, &destinations, op.snapshots.ne) });
            (op.states.data, op.snapshots.data) = (std::ptr::null_mut(), std::ptr::null_mut());
        }
    }

    let mut expected_cache: Vec<_> = (0..cache.ne[1]).map(|row| fixture.read_floats(&cache, [row, 0, 0])).collect();
    let mut expected_out = vec![Vec::new(); sequence_count];
    for sequence in 0..sequence_count {
        let mut state = fixture.read_floats(&source_table, [sources[sequence], 0, 0]);
        let mut written_slots = slot_count;
        if let Some((replay_op, replay_counts, commits_replay)) = &replay {
            for token in 0..replay_counts[sequence] {
                advance_reference(fixture, (replay_op, None), [token, sequence], &mut state);
            }
            if *commits_replay {
                (expected_cache[destinations[sequence]], written_slots) = (state.clone(), 0);
            }
        }
        for token in 0..token_count {
            expected_out[sequence].push(advance_reference(
                fixture,
                (&op, extensions.raw_gates),
                [token, sequence],
                &mut state,
            ));
            let slot = token_count - 1 - token;
            if slot < written_slots {
                expected_cache[destinations[slot * sequence_count + sequence]] = state.clone();
            }
        }
    }

    // SAFETY: `fixture` owns every view that is not replaced, and no snapshot is another sequence's initial state
    // unless that is gathered first.
    fixture.run(engine, |planner| unsafe {
        if let Some(rows) = gathered_rows {
            op.plan_gathering(planner, rows);
        }
        op.plan(planner, gathered_rows.is_some(), extensions);
    });
    fixture.matches(&op.out, |[head, token, sequence]| expected_out[sequence][token][head].clone())
        && fixture.matches(&cache, |[row, ..]| expected_cache[row].clone())
}

/// A random tree in depth-first order, with its tokens permuted. Each token must get the result of its own path.
fn check_tree(engine: Engine, fixture: &mut Fixture<'_>) -> bool {
    let (head_dim, token_count, slot_count) =
        (fixture.choose(&[32, 64]), fixture.rng.usize(1..8), fixture.rng.usize(..2));
    let mut op = create_random_op(fixture, [head_dim, 2, token_count, 1], 1, 1);
    let (final_state, walk) = (op.snapshots, fixture.create_zeros((1, 4), [token_count + 1, 3, 1, 1]));
    op.snapshots.ne[2] = slot_count;
    let mut tokens: Vec<usize> = (0..token_count).collect();
    fixture.rng.shuffle(&mut tokens);
    // `path[depth]` is the state before the token at `depth`, whose own state is saved to level `depth`.
    let (mut path, mut expected_out) = (vec![fixture.read_floats(&op.states, [0; 3])], vec![Vec::new(); token_count]);
    for (step, token) in tokens.into_iter().enumerate() {
        let depth = if step == 0 { 0 } else { fixture.rng.usize(1..path.len()) };
        let load_level = if depth + 1 == path.len() { -1 } else { depth as i32 - 1 };
        let save_level = if step + 1 == token_count { -1 } else { depth as i32 };
        for (row, entry) in [token as i32, load_level, save_level].into_iter().enumerate() {
            fixture.write(&walk, [row, 0, 0], step, &[entry]);
        }
        path.truncate(depth + 1);
        let mut state = path[depth].clone();
        expected_out[token] = advance_reference(fixture, (&op, None), [token, 0], &mut state);
        path.push(state);
    }
    fixture.write(&walk, [0; 3], token_count, &[-1i32]);
    let expected_state =
        if slot_count == 1 { path[path.len() - 1].clone() } else { fixture.read_floats(&final_state, [0; 3]) };
    let extensions = Extensions { tree_walk: Some(walk), ..Extensions::default() };
    // SAFETY: `fixture` owns `walk` and the views of `op`, which has one sequence and at most one snapshot.
    fixture.run(engine, |planner| unsafe { op.plan(planner, false, extensions) });
    fixture.matches(&op.out, |[head, token, _]| expected_out[token][head].clone())
        && fixture.matches(&final_state, |_| expected_state.clone())
}

/// Runs one random sequence and one random tree.
pub(crate) fn matches_reference(engine: Engine, fixture: &mut Fixture<'_>) -> bool {
    check_sequence(engine, fixture) && check_tree(engine, fixture)
}

#[test]
fn index_out_of_range_leaves_the_output_unwritten() {
    let mut rng = fastrand::Rng::with_seed(1);
    let fixture = &mut Fixture::new(&mut rng);
    let op = create_random_op(fixture, [32, 2, 1, 1], 1, 1);
    let (DeltaNet { keys, values, gates, betas, .. }, counts) = (op, create_indices(fixture, &[2], op.states.ne));
    let rows = Some(IndexedStates { table: op.states, indices: counts });
    let mut cases = vec![
        Extensions { state_rows: rows, ..Extensions::default() },
        Extensions { snapshot_rows: rows, ..Extensions::default() },
        Extensions {
            pending: Some(PendingTokens { keys, values, gates, betas, counts, commits_replay: true }),
            ..Extensions::default()
        },
    ];
    for step in [[1i32, -1, -1], [0, 0, -1], [0, 16, -1], [0, -1, 16]] {
        let walk = fixture.create_zeros((1, 4), [3, 1, 1, 1]);
        fixture.write(&walk, [0; 3], 0, &step);
        cases.push(Extensions { tree_walk: Some(View::dense(walk.data, 4, [1, 3, 1, 1])), ..Extensions::default() });
    }
    for (case, extensions) in cases.into_iter().enumerate() {
        // SAFETY: `fixture` owns the views of `op` and `extensions`, which have matching shapes.
        fixture.run(Engine::default(), |planner| unsafe { op.plan(planner, false, extensions) });
        assert!(fixture.matches(&op.out, |_| vec![f32::NAN; 32]), "case {case}");
    }
}
