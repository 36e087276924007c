//! `GATED_DELTA_NET` and `GATED_DELTA_NET_TREE`. The result is every token's output, and then the snapshots of the state.
//!
//! Sources 0 to 5 are the queries, keys, values, gates, betas and states. Hosts give the later ones several meanings:
//!
//! | Form | Selected by | Sources |
//! |---|---|---|
//! | Replay | source 9 | 6 to 8: the pending keys, values, and gates followed by betas; 9: the replay counts |
//! | State rows | source 6, without source 9 | 5: a table of states; 6: each sequence's row index |
//! | Raw gates | parameter 3 | 7: `dt_bias`; 8: `a` |
//! | Tree | the op | 5 and 6: as for state rows; 7: the walk |

use crate::ggml::case::{Fill, Input, ValidationCase};
use crate::ggml::lowered_op::LoweredOp;
use crate::ggml::node::{Node, divides};
use crate::op::View;
use crate::op::delta_net::{COLUMN_TILE, DeltaNet, Extensions, IndexedStates, MAX_HEAD_DIM, PendingTokens, RawGates};
use crate::op::layer::Indices;

// The indices of sources.
pub(in crate::ggml) const STATES: usize = 5;
const STATE_ROWS: usize = 6;
const TREE_WALK: usize = 7;
const DT_BIAS: usize = 7;
const GATE_FACTORS: usize = 8;
const PENDING_KEYS: usize = 6;
const REPLAY_COUNTS: usize = 9;

// The indices of parameters.
const SNAPSHOT_COUNT: usize = 0;
const PENDING_CAPACITY: usize = 1;
const COMMITS_REPLAY: usize = 2;
const HAS_RAW_GATES: usize = 3;

pub(in crate::ggml) fn is_delta_net(node: Node<'_>) -> bool {
    node.op() == "GATED_DELTA_NET" || is_tree(node)
}

fn is_tree(node: Node<'_>) -> bool {
    node.op() == "GATED_DELTA_NET_TREE"
}

/// The operands of a delta net node, if they meet the preconditions of [`DeltaNet::plan`] on shapes.
pub(in crate::ggml) fn get_operands(node: Node<'_>) -> Option<(DeltaNet, Extensions)> {
    let [queries, keys, values, gates, betas, states] = std::array::from_fn(|index| node.source(index)?.f32_view());
    let (queries, keys, values, gates, betas, states, result) =
        (queries?, keys?, values?, gates?, betas?, states?, node.f32_view()?);
    let [head_dim, head_count, token_count, sequence_count] = values.ne;
    let snapshot_count = usize::try_from(node.integer_parameter(SNAPSHOT_COUNT)).ok()?;
    let (out, state_length) = (View::dense(result.data, 4, values.ne), head_dim * head_dim * head_count);
    let op = DeltaNet {
        queries,
        keys,
        values,
        gates,
        betas,
        states: View::dense(states.data, 4, [state_length, sequence_count, 1, 1]),
        out,
        snapshots: View::dense(
            out.row_ptr([0, 0, sequence_count]),
            4,
            [state_length, sequence_count, snapshot_count.min(token_count), 1],
        ),
    };
    let extensions = get_extensions(node, &op, states)?;
    let is_broadcastable =
        |view: &View| (view.ne[0], view.ne[2]) == (head_dim, token_count) && divides(view.ne[3], sequence_count);
    let is_supported = (snapshot_count > 0 || is_tree(node))
        && (head_dim.is_multiple_of(COLUMN_TILE) && head_dim <= MAX_HEAD_DIM)
        && (is_broadcastable(&queries) && is_broadcastable(&keys))
        && (gates.ne == values.ne || gates.ne == betas.ne)
        && betas.ne == [1, head_count, token_count, sequence_count]
        && states.is_dense(4)
        && (extensions.state_rows.is_some() || states.ne == [head_dim, head_dim, head_count, sequence_count])
        && (result.ne == [head_dim * head_count, (token_count + snapshot_count * head_dim) * sequence_count, 1, 1]
            && result.is_dense(4));
    is_supported.then_some((op, extensions))
}

/// Returns `None` if a source after [`STATES`] or a parameter belongs to no known form.
fn get_extensions(node: Node<'_>, op: &DeltaNet, states: View) -> Option<Extensions> {
    let (plain, has_scalar_gates) = (Extensions::default(), op.gates.ne[0] == 1);
    if is_tree(node) {
        let walk = get_vector(node, TREE_WALK, "i32").filter(|walk| walk.ne[0].is_multiple_of(3))?;
        let is_supported = node.has_only(TREE_WALK + 1, &[SNAPSHOT_COUNT])
            && (node.integer_parameter(SNAPSHOT_COUNT) <= 1 && op.values.ne[3] == 1 && has_scalar_gates);
        let tree_walk = Some(View::dense(walk.data, 4, [walk.ne[0] / 3, 3, 1, 1]));
        return is_supported.then_some(Extensions {
            state_rows: Some(get_state_rows(node, op, states)?),
            tree_walk,
            ..plain
        });
    }
    if node.source(REPLAY_COUNTS).is_some() {
        return Some(Extensions { pending: Some(get_pending_tokens(node, op)?), ..plain });
    }
    let state_rows = match node.source(STATE_ROWS) {
        Some(_) => Some(get_state_rows(node, op, states)?),
        None => None,
    };
    let raw_gates = match node.integer_parameter(HAS_RAW_GATES) {
        0 if node.has_only(STATE_ROWS + 1, &[SNAPSHOT_COUNT]) => None,
        1 if node.has_only(GATE_FACTORS + 1, &[SNAPSHOT_COUNT, HAS_RAW_GATES]) && has_scalar_gates => {
            let head_count = op.values.ne[1];
            let [dt_bias, a] = [DT_BIAS, GATE_FACTORS].map(|index| {
                let vector = get_vector(node, index, "f32").filter(|vector| vector.ne[0] == head_count)?;
                Some(View::dense(vector.data, 4, [1, head_count, 1, 1]))
            });
            Some(RawGates { dt_bias: dt_bias?, a: a? })
        }
        _ => return None,
    };
    Some(Extensions { state_rows, raw_gates, ..plain })
}

/// Source `index` as a single row, if it is dense and has the four-byte type `type_name`.
fn get_vector(node: Node<'_>, index: usize, type_name: &str) -> Option<View> {
    let view = node.source(index)?.typed_view(type_name).filter(|view| view.is_dense(4))?;
    Some(View::dense(view.data, 4, [view.element_count(), 1, 1, 1]))
}

/// Source `index`, if it has one i32 for each sequence of `op`.
fn get_sequence_integers(node: Node<'_>, index: usize, op: &DeltaNet) -> Option<Indices> {
    Indices::new(get_vector(node, index, "i32").filter(|vector| vector.ne[0] == op.states.ne[1])?, 4, op.states.ne)
}

fn get_state_rows(node: Node<'_>, op: &DeltaNet, table: View) -> Option<IndexedStates> {
    let indices = get_sequence_integers(node, STATE_ROWS, op)?;
    (table.ne == [op.states.ne[0], table.ne[1], 1, 1]).then_some(IndexedStates { table, indices })
}

fn get_pending_tokens(node: Node<'_>, op: &DeltaNet) -> Option<PendingTokens> {
    let [keys, values, gates_and_betas] = std::array::from_fn(|index| node.source(PENDING_KEYS + index)?.f32_view());
    let (keys, values, gates_and_betas) = (keys?, values?, gates_and_betas?);
    let capacity = usize::try_from(node.integer_parameter(PENDING_CAPACITY)).ok()?;
    let get_shape = |view: &View, token_count: usize| [view.ne[0], view.ne[1], token_count, op.values.ne[3]];
    let is_supported = node.has_only(REPLAY_COUNTS + 1, &[SNAPSHOT_COUNT, PENDING_CAPACITY, COMMITS_REPLAY])
        && (node.integer_parameter(SNAPSHOT_COUNT) == 1 && matches!(node.integer_parameter(COMMITS_REPLAY), 0 | 1))
        && (keys.ne == get_shape(&op.keys, capacity) && values.ne == get_shape(&op.values, capacity))
        && gates_and_betas.ne == get_shape(&op.gates, 2 * capacity);
    let betas = gates_and_betas.with_floats(get_shape(&op.betas, capacity), gates_and_betas.nb);
    is_supported.then_some(PendingTokens {
        keys,
        values,
        gates: gates_and_betas.with_floats(get_shape(&op.gates, capacity), gates_and_betas.nb),
        betas: View { data: gates_and_betas.row_ptr([0, capacity, 0]), ..betas },
        counts: get_sequence_integers(node, REPLAY_COUNTS, op)?,
        commits_replay: node.integer_parameter(COMMITS_REPLAY) == 1,
    })
}

pub(super) fn lower(node: Node<'_>) -> Option<LoweredOp> {
    let (op, extensions) = get_operands(node)?;
    let case = create_case(node, &op, &extensions);
    // SAFETY: the views describe the node's tensors, and `get_operands` has checked their shapes.
    Some(LoweredOp::new(case, move |planner| unsafe { op.plan(planner, false, extensions) }))
}

fn create_case(node: Node<'_>, op: &DeltaNet, extensions: &Extensions) -> ValidationCase {
    /// The tokens, load levels and save levels of a walk in which tokens 2 and 1 are children of token 0, and token 3 is a
    /// child of token 1.
    const WALK: [i32; 15] = [0, 2, 1, 3, -1, -1, -1, 1, -1, -1, 1, -1, -1, -1, -1];
    let (head_dim, head_count, token_count, pending_capacity, table_row_count) = (32, 4, 4, 3, 3);
    let sequence_count = if is_tree(node) { 1 } else { 2 };
    let snapshot_count = match node.integer_parameter(SNAPSHOT_COUNT) {
        count @ (0 | 1) => count as usize,
        _ => 3,
    };
    let gate_length = if op.gates.ne[0] > 1 { head_dim } else { 1 };
    let create_keys = |count| ([head_dim, head_count / 2, count, sequence_count], Fill::Uniform(-0.3, 0.3));
    let create_values = |count| ([head_dim, head_count, count, sequence_count], Fill::Uniform(-1.0, 1.0));
    let create_vector = |length, fill| -> Input { ([length, 1, 1, 1], fill) };
    let state_shape = match extensions.state_rows {
        Some(_) => [head_dim * head_dim * head_count, table_row_count, 1, 1],
        None => [head_dim, head_dim, head_count, sequence_count],
    };
    let mut inputs = vec![
        // Large queries give the outputs as much weight in the comparison as the states.
        (create_keys(token_count).0, Fill::Uniform(-8.0, 8.0)),
        create_keys(token_count),
        create_values(token_count),
        ([gate_length, head_count, token_count, sequence_count], Fill::Uniform(-0.7, -0.05)),
        ([1, head_count, token_count, sequence_count], Fill::Uniform(0.2, 0.9)),
        (state_shape, Fill::Uniform(-0.5, 0.5)),
    ];
    let state_rows = create_vector(sequence_count, Fill::Indices(table_row_count));
    if extensions.pending.is_some() {
        inputs.extend([
            create_keys(pending_capacity),
            create_values(pending_capacity),
            ([gate_length, head_count, 2 * pending_capacity, sequence_count], Fill::Uniform(-0.7, 0.5)),
            create_vector(sequence_count, Fill::Indices(pending_capacity + 1)),
        ]);
    } else if is_tree(node) {
        inputs.extend([state_rows, create_vector(WALK.len(), Fill::Integers(&WALK))]);
    } else {
        let [dt_bias, a] = [Fill::Uniform(-1.0, 1.0), Fill::Uniform(-0.8, -0.2)];
        inputs.extend([state_rows, create_vector(head_count, dt_bias), create_vector(head_count, a)]);
    }
    let ne = [head_dim * head_count, (token_count + snapshot_count * head_dim) * sequence_count, 1, 1];
    node.create_case(ne, &inputs)
        .with_integers([(SNAPSHOT_COUNT, snapshot_count as i32), (PENDING_CAPACITY, pending_capacity as i32)])
}
