//! Plans a delta net: activates raw gates, resolves the addresses of the states, and divides the columns into chunks.

use super::kernel::{Segment, delta_net_entry, get_tile_bytes};
use super::tree::{MAX_LEVELS, get_level_bytes, walk_tree};
use super::{
    COLUMN_TILE, DeltaNet, Extensions, IndexKind, IndexedStates, InvalidIndex, MAX_HEAD_DIM, PendingTokens, RawGates,
};
use crate::Isa;
use crate::op::View;
use crate::op::layer::Elementwise;
use crate::op::schedule::{Access, BufferKind, ParallelTask, Planner, RowTask, chunk_range};
use std::ops::Range;

impl IndexedStates {
    /// The address of the state for `row_index`, or its index as the error if that is out of range.
    ///
    /// # Safety
    /// `self.indices` must be valid for reads, and include `row_index`.
    unsafe fn get_state_ptr(&self, row_index: [usize; 3]) -> Result<*mut u8, i64> {
        // SAFETY: `self.indices` has an entry for `row_index`.
        unsafe { self.indices.get(row_index, self.table.ne[1]) }.map(|index| self.table.row_ptr([index, 0, 0]))
    }
}

/// The operands of a planned delta net, with activated gates.
struct Task {
    op: DeltaNet,
    extensions: Extensions,
    /// The result of [`DeltaNet::plan_gathering`].
    state_pointers: Option<View>,
    isa: Isa,
}

impl DeltaNet {
    /// The buffer with a pointer to each sequence's initial state.
    fn get_state_pointers(&self, planner: &mut Planner) -> View {
        let sequence_count = self.states.ne[1];
        View::dense(planner.buffer(BufferKind::States, 8 * sequence_count), 8, [1, sequence_count, 1, 1])
    }

    /// Adds the task that gathers `states`. A state whose row is also its snapshot 0 is not copied, but updated in
    /// place.
    ///
    /// # Safety
    /// `table` must have rows of `states.row_bytes` bytes, `indices` must have been created for `states.ne`, and all
    /// views must be valid whenever the plan runs. [`Self::plan`] must follow with `is_gathered`, and no task in
    /// between may write `snapshots` or gather other states.
    pub unsafe fn plan_gathering(
        self,
        planner: &mut Planner,
        origin @ IndexedStates { table, indices }: IndexedStates,
    ) {
        debug_assert_eq!(table.row_bytes, self.states.row_bytes);
        let (state_pointers, Self { states, snapshots, .. }) = (self.get_state_pointers(planner), self);
        let report_index_error = planner.index_error_reporter("row index", "row count", table.ne[1]);
        // SAFETY: `sequence` is a row of `states`, `indices` and `state_pointers`, and the index is checked.
        let gather_state = move |sequence: usize| unsafe {
            let row_index = [sequence, 0, 0];
            let start = match origin.get_state_ptr(row_index) {
                Ok(state) if state == snapshots.row_ptr(row_index) => state,
                found => {
                    found.map_or_else(&report_index_error, |state| {
                        states.row_ptr(row_index).copy_from(state, states.row_bytes)
                    });
                    states.row_ptr(row_index)
                }
            };
            state_pointers.row_ptr(row_index).cast::<*mut u8>().write(start);
        };
        let [copies, state_pointers] = [&states, &state_pointers].map(|view| Access::by_row(view).writing());
        let accesses = vec![Access::anywhere(table.bytes()), indices.access(), copies, state_pointers];
        planner.add_row_task(RowTask {
            rows: states.ne[1],
            cost: 100.0,
            accesses,
            run: Box::new(move |rows| rows.for_each(&gather_state)),
        });
    }

    /// Adds the task that computes `out` and `snapshots`. An index or a count out of range is reported to the planner.
    ///
    /// # Safety
    /// The views of `self` and `extensions` must have the shapes that their fields document, with a `head_dim` that is a
    /// multiple of `COLUMN_TILE` and at most `MAX_HEAD_DIM`. They must be valid whenever the plan runs, except those that
    /// `extensions` replaces. The indices must have been created for `states.ne`, or for `snapshots.ne` in
    /// `snapshot_rows`. `is_gathered` requires an earlier [`Self::plan_gathering`]. A snapshot may be its own sequence's
    /// initial state, and must overlap no other operand.
    pub unsafe fn plan(mut self, planner: &mut Planner, is_gathered: bool, extensions: Extensions) {
        let [head_dim, head_count, token_count, sequence_count] = self.values.ne;
        let Extensions { raw_gates, pending, state_rows, snapshot_rows, tree_walk } = extensions;
        debug_assert!(
            head_dim.is_multiple_of(COLUMN_TILE) && head_dim <= MAX_HEAD_DIM && self.out.ne == self.values.ne
        );
        debug_assert!(!(is_gathered && state_rows.is_some()));
        debug_assert!(tree_walk.is_none() || (sequence_count == 1 && self.snapshots.ne[2] <= 1 && pending.is_none()));
        if let Some(raw_gates) = raw_gates {
            // SAFETY: `self.gates`, `self.betas` and the views of `raw_gates` are valid, with one gate per head.
            [self.gates, self.betas] = unsafe { self.plan_gate_activations(planner, raw_gates) };
        }
        let state_pointers = is_gathered.then(|| self.get_state_pointers(planner));
        let task = Task { op: self, extensions, state_pointers, isa: planner.isa };

        let states = state_rows.map_or(self.states, |rows| rows.table);
        let inputs = [self.queries, self.keys, self.values, self.gates, self.betas, states]
            .into_iter()
            .chain(pending.into_iter().flat_map(|tokens| [tokens.keys, tokens.values, tokens.gates, tokens.betas]))
            .chain([state_pointers, tree_walk].into_iter().flatten())
            .map(|view| view.bytes());
        let indices = [state_rows, snapshot_rows].into_iter().flatten().map(|rows| rows.indices);
        let indices = indices.chain(pending.map(|tokens| tokens.counts)).map(|indices| indices.access().bytes);
        let outputs = [self.out, snapshot_rows.map_or(self.snapshots, |rows| rows.table)];
        let accesses = inputs.chain(indices).map(Access::anywhere);
        let accesses = accesses.chain(outputs.map(|view| Access::anywhere(view.bytes()).writing())).collect();

        // With few tokens the kernel is memory-bound, and long sequential reads matter more than load balancing.
        let (column_count, chunks_per_thread) = (head_count * head_dim, if token_count < 8 { 1 } else { 4 });
        let chunks_per_sequence =
            (chunks_per_thread * planner.threads).div_ceil(sequence_count).min(column_count / COLUMN_TILE);
        let (scratch_bytes, report_index_error) = (task.get_scratch_layout().end, task.create_error_reporter(planner));
        let run = move |chunk: usize, scratch| {
            let columns = chunk_range(column_count, COLUMN_TILE, chunks_per_sequence, chunk % chunks_per_sequence);
            // SAFETY: the views of `task` are valid, its ISA is the planner's, and `scratch` has `scratch_bytes`.
            unsafe { task.compute_chunk(chunk / chunks_per_sequence, columns, scratch) }
                .unwrap_or_else(&report_index_error);
        };
        planner.add_parallel_task(ParallelTask {
            chunk_count: sequence_count * chunks_per_sequence,
            dynamic_chunk_count: None,
            scratch_bytes,
            accesses,
            run: Box::new(run),
        });
    }

    /// Activates raw gates and betas into a temporary buffer, and returns `[gates, betas]`. It uses the elementwise
    /// ops, so the bits are those of a graph that has separate nodes for them.
    ///
    /// # Safety
    /// `self.gates` and `self.betas` must be `[1, heads, tokens, sequences]`, and `dt_bias` and `a` `[1, heads]`. All
    /// must be valid whenever the plan runs.
    unsafe fn plan_gate_activations(&self, planner: &mut Planner, RawGates { dt_bias, a }: RawGates) -> [View; 2] {
        debug_assert_eq!(self.gates.ne, self.betas.ne);
        let (ne, bytes) = (self.gates.ne, size_of::<f32>() * self.gates.element_count());
        let buffer = planner.allocate_temporary(2 * bytes);
        let [gates, betas] = [0, bytes].map(|offset| View::dense(buffer.wrapping_add(offset), 4, ne));
        let [dt_bias, a] =
            [dt_bias, a].map(|view| view.broadcast(ne).expect("`dt_bias` and `a` have one value per head"));
        // SAFETY: every view has the shape `ne`, and `gates` and `betas` are the two halves of `buffer`.
        unsafe {
            Elementwise::Add.plan(planner, gates, self.gates, dt_bias);
            Elementwise::Softplus.plan(planner, gates, gates, gates);
            Elementwise::Multiply.plan(planner, gates, gates, a);
            Elementwise::Sigmoid.plan(planner, betas, self.betas, self.betas);
        }
        [gates, betas]
    }

    /// The op that replays `pending`. Its outputs all go to the row of this op's first token, which overwrites them.
    fn create_replay_op(&self, PendingTokens { keys, values, gates, betas, .. }: PendingTokens) -> Self {
        let [nb0, nb1, _, nb3] = self.out.nb;
        let out = View { ne: values.ne, nb: [nb0, nb1, 0, nb3], ..self.out };
        Self { queries: keys, keys, values, gates, betas, out, ..*self }
    }
}

impl Task {
    fn create_error_reporter(&self, planner: &Planner) -> impl Fn(InvalidIndex) + Sync + use<> {
        let Extensions { pending, state_rows, snapshot_rows, .. } = self.extensions;
        let get_row_count = |rows: Option<IndexedStates>| rows.map_or(0, |rows| rows.table.ne[1]);
        let reporters = [
            (IndexKind::StateRow, "state row index", "row count", get_row_count(state_rows)),
            (IndexKind::SnapshotRow, "snapshot row index", "row count", get_row_count(snapshot_rows)),
            (IndexKind::ReplayCount, "replay count", "maximum", pending.map_or(0, |tokens| tokens.values.ne[2])),
            (IndexKind::TreeToken, "token index", "token count", self.op.values.ne[2]),
            (IndexKind::TreeLevel, "level", "level count", MAX_LEVELS),
            (IndexKind::UnsavedTreeLevel, "unsaved level", "level count", MAX_LEVELS),
        ]
        .map(|(kind, name, limit_name, limit)| (kind, planner.index_error_reporter(name, limit_name, limit)));
        move |(kind, value)| reporters.iter().filter(|entry| entry.0 == kind).for_each(|(_, report)| report(value))
    }

    /// The number of snapshots that are written.
    fn count_snapshots(&self) -> usize {
        let commits_replay = self.extensions.pending.is_some_and(|pending| pending.commits_replay);
        self.op.snapshots.ne[2].min(if commits_replay { 1 } else { self.op.values.ne[2] })
    }

    /// The byte range of the snapshot pointers, which end the scratch. The kernel's tile and a tree's levels precede
    /// them.
    fn get_scratch_layout(&self) -> Range<usize> {
        let head_dim = self.op.values.ne[0];
        let start = get_tile_bytes(head_dim) + self.extensions.tree_walk.map_or(0, |_| get_level_bytes(head_dim));
        start..start + size_of::<*mut f32>() * self.count_snapshots()
    }

    /// Computes `columns` of `sequence`. Fails if an index or a count is out of range.
    ///
    /// # Safety
    /// `self` must meet the preconditions of [`DeltaNet::plan`], with a supported `isa`. `columns` must be
    /// multiples of `COLUMN_TILE` in the op, and `scratch` aligned to a cache line with `get_scratch_layout().end` bytes.
    unsafe fn compute_chunk(
        &self,
        sequence: usize,
        columns: Range<usize>,
        scratch: *mut u8,
    ) -> Result<(), InvalidIndex> {
        let (Self { op, extensions, .. }, row_index) = (self, [sequence, 0, 0]);
        // SAFETY: `sequence` and each `slot` are rows of their index views, and `scratch` has a pointer for each slot.
        // The states are whole rows of valid views, and each segment's tokens lie in its op.
        unsafe {
            let state = match (extensions.state_rows, self.state_pointers) {
                (Some(rows), _) => rows.get_state_ptr(row_index).map_err(|index| (IndexKind::StateRow, index))?,
                (None, Some(pointers)) => pointers.row_ptr(row_index).cast::<*mut u8>().read(),
                (None, None) => op.states.row_ptr(row_index),
            }
            .cast::<f32>();
            let pointers = scratch.add(self.get_scratch_layout().start).cast::<*mut f32>();
            for slot in 0..self.count_snapshots() {
                let snapshot = match extensions.snapshot_rows {
                    Some(rows) => {
                        rows.get_state_ptr([sequence, slot, 0]).map_err(|index| (IndexKind::SnapshotRow, index))?
                    }
                    None => op.snapshots.row_ptr([sequence, slot, 0]),
                };
                pointers.add(slot).write(snapshot.cast());
            }
            let snapshots = std::slice::from_raw_parts(pointers, self.count_snapshots());
            if let Some(walk) = &extensions.tree_walk {
                return walk_tree(self.isa, op, walk, columns, (state, snapshots.first().copied()), scratch);
            }

            let (kernel, new_tokens) =
                (delta_net_entry(self.isa), Segment { op, tokens: 0..op.values.ne[2], snapshots });
            let Some(pending) = extensions.pending else {
                kernel(&[new_tokens], sequence, columns, state, scratch);
                return Ok(());
            };
            let replay_count = pending.counts.get(row_index, pending.values.ne[2] + 1);
            let tokens = 0..replay_count.map_err(|count| (IndexKind::ReplayCount, count))?;
            let is_state_current = tokens.is_empty() && snapshots == [state];
            let replay = Segment { op: &op.create_replay_op(pending), tokens, snapshots: &[] };
            let segments = match (pending.commits_replay, is_state_current) {
                (false, _) => [replay, new_tokens],
                (true, false) => [Segment { snapshots, ..replay }, Segment { snapshots: &[], ..new_tokens }],
                (true, true) => [replay, Segment { snapshots: &[], ..new_tokens }],
            };
            kernel(&segments, sequence, columns, state, scratch);
        }
        Ok(())
    }
}
