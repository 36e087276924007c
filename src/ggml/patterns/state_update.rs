//! Updates the delta net's states in place.

use super::search::{Replacements, find_all_readers};
use crate::ggml::abi::SOURCES;
use crate::ggml::case::ValidationCase;
use crate::ggml::lower::delta_net::{STATES, get_operands, is_delta_net};
use crate::ggml::lower::{LoweredOp, copy};
use crate::ggml::node::Node;
use crate::op::delta_net::{DeltaNet, Extensions, IndexedStates};
use crate::op::layer::Indices;
use crate::op::schedule::Planner;
use crate::op::{View, overlap};

/// The nodes of a pattern have been validated one by one, so a replacement needs no case.
fn create_replacement(index: usize, add_tasks: impl Fn(&mut Planner) + 'static) -> (usize, LoweredOp) {
    (index, LoweredOp::new(ValidationCase::default(), add_tasks))
}

/// The operands of the delta net at `net_index`, with its snapshots redirected to where the next node, a `CPY` or a
/// `SET_ROWS`, stores them. Of the net's sources, only the states can overlap that destination.
fn get_redirected_operands(nodes: &[Node<'_>], net_index: usize) -> Option<(DeltaNet, Extensions)> {
    let (net, store) = (nodes[net_index], *nodes.get(net_index + 1)?);
    let ((op, extensions), stored, destination) = (get_operands(net)?, store.source(0)?.f32_view()?, store.f32_view()?);
    let [state_length, sequence_count, slot_count, _] = op.snapshots.ne;
    let redirected = match store.op() {
        "CPY" if destination.ne == op.snapshots.ne => (DeltaNet { snapshots: destination, ..op }, extensions),
        "SET_ROWS" if stored.ne == [state_length, sequence_count * slot_count, 1, 1] => {
            let source = store.source(1).filter(|source| matches!(source.type_name(), "i32" | "i64"))?;
            let vector = source.view().filter(|vector| vector.ne == [stored.ne[1], 1, 1, 1])?;
            let is_overwritten = [net, store].iter().any(|node| overlap(&node.bytes(), &vector.bytes()));
            (!is_overwritten && destination.ne == [state_length, destination.ne[1], 1, 1]).then_some(())?;
            let by_slot = View::dense(vector.data, vector.nb[0], [sequence_count, slot_count, 1, 1]);
            let indices = Indices::new(by_slot, vector.nb[0], op.snapshots.ne)?;
            (op, Extensions { snapshot_rows: Some(IndexedStates { table: destination, indices }), ..extensions })
        }
        _ => return None,
    };
    let overlaps_destination = |node: Node<'_>| overlap(&node.bytes(), &destination.bytes());
    let reads_snapshots = |node: Node<'_>| node.sources().any(|source| overlap(&source.bytes(), &op.snapshots.bytes()));
    let is_supported = (stored.is_dense(4) && stored.bytes() == op.snapshots.bytes())
        && !overlaps_destination(net)
        && (0..SOURCES).all(|index| index == STATES || !net.source(index).is_some_and(overlaps_destination))
        && find_all_readers(nodes, net_index)?
            .into_iter()
            .all(|reader| reader == net_index + 1 || !reads_snapshots(nodes[reader]));
    is_supported.then_some(redirected)
}

/// Whether each snapshot is disjoint from the initial states, or is exactly its own sequence's.
fn has_safe_aliasing(op: &DeltaNet, extensions: &Extensions) -> bool {
    let states = extensions.state_rows.map_or(op.states, |rows| rows.table);
    let snapshots = extensions.snapshot_rows.map_or(op.snapshots, |rows| rows.table);
    let offset = snapshots.data.addr().abs_diff(states.data.addr());
    let has_same_rows = offset.is_multiple_of(states.row_bytes)
        && (1..3).all(|dim| snapshots.ne[dim] == 1 || snapshots.nb[dim].is_multiple_of(states.row_bytes));
    let is_indexed = extensions.state_rows.is_some() || extensions.snapshot_rows.is_some();
    let is_same_view = !is_indexed && snapshots.is_dense(4) && snapshots.bytes() == states.bytes();
    !overlap(&snapshots.bytes(), &states.bytes()) || is_same_view || (op.states.ne[1] == 1 && has_same_rows)
}

/// A delta net, and a `CPY` or a `SET_ROWS` of its snapshots: the net writes them to their destination.
pub(super) fn match_direct_state_store(nodes: &[Node<'_>], index: usize) -> Option<Replacements> {
    let (op, extensions) = get_redirected_operands(nodes, index)?;
    // SAFETY: the views describe the nodes' tensors with checked shapes, and a snapshot overlaps no operand except its
    // own sequence's initial state.
    let add_tasks = move |planner: &mut Planner| unsafe { op.plan(planner, false, extensions) };
    has_safe_aliasing(&op, &extensions)
        .then(|| vec![create_replacement(index, add_tasks), create_replacement(index + 1, |_| {})])
}

/// `GET_ROWS` of the states, the delta net, and `CPY` of the new states back: the states are updated in place.
pub(super) fn match_in_place_state_update(nodes: &[Node<'_>], index: usize) -> Option<Replacements> {
    let (gathered, table, indices) = copy::get_gather_operands(nodes[index])?;
    let [net_index] = find_all_readers(nodes, index)?[..] else { return None };
    let net = Some(nodes[net_index]).filter(|&net| is_delta_net(net))?;
    let (op, extensions) = get_redirected_operands(nodes, net_index)?;
    let is_supported = (extensions.state_rows.is_none() && extensions.snapshot_rows.is_none())
        && ((gathered.data, gathered.ne) == (op.states.data, op.states.ne) && gathered.is_dense(4))
        && net.sources().filter(|source| overlap(&source.bytes(), &gathered.bytes())).count() == 1
        && nodes[index..net_index]
            .iter()
            .all(|&node| !is_delta_net(node) && !overlap(&node.bytes(), &op.snapshots.bytes()));
    // SAFETY: the views describe the nodes' tensors with checked shapes, and no node from `index` up to `net_index` writes
    // `op.snapshots` or is a delta net.
    is_supported.then(|| unsafe {
        vec![
            create_replacement(index, move |planner| op.plan_gathering(planner, IndexedStates { table, indices })),
            create_replacement(net_index, move |planner| op.plan(planner, true, extensions)),
            create_replacement(net_index + 1, |_| {}),
        ]
    })
}
