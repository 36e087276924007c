//! Assigns each task to a phase.

use super::access::{Access, has_conflict};
use super::buffer_pool::{BufferKind, BufferPool};
use super::fused::FusedTasks;
use super::index_error::IndexError;
use super::phase::Phase;
use super::task::{ParallelTask, RowTask, SharedPtr};
use crate::op::{View, overlap};
use crate::system::memory::{AllocationMonitor, try_with_capacity};
use crate::{Engine, Isa};
use std::any::Any;
use std::ops::{Deref, Range};

/// The number of phases that a task may move back. With the next limit, it keeps planning time linear.
const MAX_LOOKBACK: usize = 6;
const MAX_TASKS_PER_PHASE: usize = 64;

#[derive(Default)]
struct PhaseBuilder {
    parallel_tasks: Vec<ParallelTask>,
    fused_groups: Vec<FusedTasks>,
    task_count: usize,
    #[cfg(feature = "simulation")]
    op_names: Vec<&'static str>,
}

impl PhaseBuilder {
    fn has_conflicting_parallel_task(&self, accesses: &[Access]) -> bool {
        self.parallel_tasks.iter().any(|task| has_conflict(&task.accesses, accesses))
    }

    fn build(self, target: &PlanTarget) -> Phase {
        // A fused group is often a single chunk. It starts first, so that the parallel tasks can balance the load.
        let fused_tasks = self.fused_groups.into_iter().map(|group| group.into_parallel_task(target.threads));
        let phase = Phase::new(fused_tasks.chain(self.parallel_tasks).collect(), target.threads, target.is_numa);
        #[cfg(feature = "simulation")]
        let phase = phase.with_op_names(self.op_names);
        phase
    }
}

/// The contents of a buffer, which stay valid until a task overwrites one of `sources`.
struct DerivedBuffer {
    kind: BufferKind,
    key: Box<dyn Any>,
    sources: Vec<Range<usize>>,
}

/// The machine that a plan is for. A [`Planner`] exposes it read-only, so its `isa` is always supported.
pub(crate) struct PlanTarget {
    pub isa: Isa,
    pub threads: usize,
    /// Whether each chunk has a fixed thread, so that the weights that it reads stay on that thread's NUMA node.
    pub is_numa: bool,
}

pub(crate) struct Planner<'a> {
    target: PlanTarget,
    pool: &'a mut BufferPool,
    phases: Vec<PhaseBuilder>,
    /// The first phase after the latest fence.
    first_open_phase: usize,
    derived_buffers: Vec<DerivedBuffer>,
    routes_count: usize,
    temporary_count: usize,
    op_name: &'static str,
    allocations: AllocationMonitor,
}

impl Deref for Planner<'_> {
    type Target = PlanTarget;

    fn deref(&self) -> &PlanTarget {
        &self.target
    }
}

impl Planner<'_> {
    /// Plans the tasks that `add_tasks` adds. Returns `None` if an allocation fails.
    ///
    /// If `pool` is too small, this calls `on_growth`, grows the pool, which invalidates all earlier plans, and calls
    /// `add_tasks` again.
    pub fn plan(
        engine: Engine,
        thread_count: usize,
        pool: &mut BufferPool,
        mut add_tasks: impl FnMut(&mut Planner),
        mut on_growth: impl FnMut(),
    ) -> Option<Vec<Phase>> {
        loop {
            let mut planner = Planner {
                target: PlanTarget { isa: engine.isa(), threads: thread_count.max(1), is_numa: false },
                pool,
                phases: Vec::new(),
                first_open_phase: 0,
                derived_buffers: Vec::new(),
                routes_count: 0,
                temporary_count: 0,
                op_name: "op",
                allocations: AllocationMonitor::start(),
            };
            planner.allocations.check()?;
            add_tasks(&mut planner);
            let phases = planner.build_phases()?;
            if !pool.needs_growth() {
                return Some(phases);
            }
            drop(phases);
            on_growth();
            pool.grow().then_some(())?;
        }
    }

    /// The address of the shared buffer of `kind`, which holds at least `bytes` bytes when the plan runs.
    pub fn buffer(&mut self, kind: BufferKind, bytes: usize) -> *mut u8 {
        self.pool.request(kind, bytes)
    }

    /// The next [`BufferKind::Routes`] buffer.
    pub fn routes(&mut self, bytes: usize) -> *mut u8 {
        self.routes_count += 1;
        self.buffer(BufferKind::Routes(self.routes_count), bytes)
    }

    /// The next [`BufferKind::Temporary`] buffer.
    pub fn allocate_temporary(&mut self, bytes: usize) -> *mut u8 {
        self.temporary_count += 1;
        self.buffer(BufferKind::Temporary(self.temporary_count), bytes)
    }

    /// Returns false once memory is exhausted. The plan will fail, so no more tasks should be created.
    pub fn has_memory(&self) -> bool {
        self.allocations.check().is_some()
    }

    /// Sets [`PlanTarget::is_numa`], before any task is added.
    pub fn set_numa(&mut self, is_numa: bool) {
        self.target.is_numa = is_numa;
    }

    /// Sets the op name for the index errors of the tasks that are added next.
    pub fn set_op_name(&mut self, op_name: &'static str) {
        self.op_name = op_name;
    }

    /// The length of the segments into which an elementwise task should split the rows of `view`, if it has too few
    /// rows for the threads. It is a multiple of every block length, and at most that of a Hadamard rotation, so that
    /// the tasks around one can still be fused with it.
    pub fn find_segment_length(&self, view: &View) -> Option<usize> {
        let has_idle_threads = self.threads >= 4 && self.threads >= 2 * view.row_count() && view.ne[3] == 1;
        let divides_row = |&length: &usize| length < view.ne[0] && view.ne[0].is_multiple_of(length);
        [1024, 512, 256].into_iter().find(divides_row).filter(|_| has_idle_threads)
    }

    /// Returns the function that a task calls with an index outside `0..limit`, in place of writing its results. The
    /// message reads "OP: `name` 3 is out of range (`limit_name` = 3)".
    pub fn index_error_reporter(
        &self,
        name: &'static str,
        limit_name: &'static str,
        limit: usize,
    ) -> impl Fn(i64) + Sync + use<> {
        let (slot, op_name) = (self.pool.index_error.clone(), self.op_name);
        move |value| slot.report(IndexError { op_name, name, value, limit_name, limit })
    }

    /// Adds the task that fills the buffer of `kind`, unless the buffer already holds the contents that `key` identifies.
    pub fn derive<T: Any + PartialEq>(&mut self, kind: BufferKind, key: T, create_task: impl FnOnce() -> RowTask) {
        if self.derived_buffers.iter().any(|buffer| buffer.kind == kind && buffer.key.downcast_ref() == Some(&key)) {
            return;
        }
        let task = create_task();
        let sources = task.accesses.iter().filter(|access| !access.is_write).map(|read| read.bytes.clone()).collect();
        self.add_row_task(task);
        if self.allocations.check().is_none() {
            return;
        }
        self.derived_buffers.retain(|buffer| buffer.kind != kind);
        self.derived_buffers.push(DerivedBuffer { kind, key: Box::new(key), sources });
    }

    /// The index of the first phase after every task that conflicts with `accesses`.
    pub fn find_earliest_phase(&self, accesses: &[Access]) -> usize {
        let start = self.first_open_phase.max(self.phases.len().saturating_sub(MAX_LOOKBACK));
        let is_blocking = |phase: &PhaseBuilder| {
            phase.task_count >= MAX_TASKS_PER_PHASE
                || phase.has_conflicting_parallel_task(accesses)
                || phase.fused_groups.iter().any(|group| group.conflicts_with(accesses))
        };
        self.phases[start..].iter().rposition(is_blocking).map_or(start, |offset| start + offset + 1)
    }

    /// Invalidates the derived buffers whose sources `accesses` overwrite, and returns the task's earliest phase.
    /// Returns `None` once memory is exhausted, so that the plan stops growing.
    fn admit_task(&mut self, accesses: &[Access]) -> Option<usize> {
        self.allocations.reserve(&mut self.phases, 1)?;
        for write in accesses.iter().filter(|access| access.is_write) {
            self.derived_buffers.retain(|buffer| !buffer.sources.iter().any(|source| overlap(source, &write.bytes)));
        }
        Some(self.find_earliest_phase(accesses))
    }

    fn claim_slot(&mut self, phase_index: usize) -> &mut PhaseBuilder {
        self.phases.resize_with(self.phases.len().max(phase_index + 1), PhaseBuilder::default);
        self.phases[phase_index].task_count += 1;
        #[cfg(feature = "simulation")]
        self.phases[phase_index].op_names.push(self.op_name);
        &mut self.phases[phase_index]
    }

    pub fn add_parallel_task(&mut self, task: ParallelTask) {
        if let Some(phase_index) = self.admit_task(&task.accesses) {
            self.claim_slot(phase_index).parallel_tasks.push(task);
        }
    }

    pub fn add_row_task(&mut self, task: RowTask) {
        if task.rows == 0 {
            return;
        }
        let Some(phase_index) = self.admit_task(&task.accesses) else { return };
        let Some(partition_count) = self.count_partitions_if_fused(phase_index, &task) else {
            return self.claim_slot(phase_index).fused_groups.push(FusedTasks::new(task));
        };
        let groups = &mut self.claim_slot(phase_index - 1).fused_groups;
        let dependencies = groups.extract_if(.., |group| group.conflicts_with(&task.accesses)).collect();
        groups.push(FusedTasks::fuse(dependencies, task, partition_count));
    }

    /// The partition count if `task` can be fused into the phase before `phase_index`. That requires all of its
    /// dependencies there to be row tasks.
    fn count_partitions_if_fused(&self, phase_index: usize, task: &RowTask) -> Option<usize> {
        let phase = self.phases[self.first_open_phase..phase_index].last()?;
        let groups: Vec<_> = phase.fused_groups.iter().filter(|group| group.conflicts_with(&task.accesses)).collect();
        let is_full = phase.task_count >= MAX_TASKS_PER_PHASE;
        if is_full || groups.is_empty() || phase.has_conflicting_parallel_task(&task.accesses) {
            return None;
        }
        FusedTasks::count_fused_partitions(&groups, task, self.threads)
    }

    /// Closes all phases so far, before external work that may access any memory. Returns their count.
    pub fn fence(&mut self) -> usize {
        self.derived_buffers.clear();
        self.first_open_phase = self.phases.len();
        self.first_open_phase
    }

    fn build_phases(self) -> Option<Vec<Phase>> {
        let mut phases = try_with_capacity(self.phases.len())?;
        for builder in self.phases {
            self.allocations.check()?;
            phases.push(builder.build(&self.target));
        }
        let scratch_bytes = phases.iter().map(Phase::total_scratch_bytes).max().unwrap_or(0);
        let scratch = SharedPtr::new(self.pool.request(BufferKind::Scratch, scratch_bytes));
        phases.iter_mut().for_each(|phase| phase.scratch = scratch);
        self.allocations.check().map(|()| phases)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_index_error_is_reported_with_its_op_and_value() {
        let mut pool = BufferPool::default();
        let add_tasks = |planner: &mut Planner| {
            planner.set_op_name("MUL_MAT_ID");
            [3, 4].into_iter().for_each(planner.index_error_reporter("expert index", "n_expert", 3));
        };
        Planner::plan(Engine::default(), 1, &mut pool, add_tasks, || {}).unwrap();
        let message = pool.take_index_error().unwrap().to_string();
        assert_eq!(message, "MUL_MAT_ID: expert index 3 is out of range (n_expert = 3)");
        assert!(pool.take_index_error().is_none());
    }
}
