//! The graph that the host runs in place of the original: the nodes that stay with the host, and a custom op for each
//! of Ternel's phases. The host's barrier follows each node.

use super::abi::{Context, CustomOp, Opaque, Status, TYPE_F32, Tensor};
use super::host::Host;
use super::lowered_op::LoweredOp;
use super::node::Node;
use super::timer::HostTimer;
use crate::Engine;
use crate::op::schedule::{BufferPool, Phase, Planner};
use crate::settings::settings;
use crate::simd::FloatExceptionMask;
use crate::system::memory::try_with_capacity;
use std::ffi::{CStr, c_int, c_void};

/// The name of a no-op first node. Every copy of Ternel passes a graph with this marker on to the host.
const MARKER_NAME: &CStr = c"ternel.shadow";
/// `GGML_N_TASKS_MAX`.
const ALL_THREADS: c_int = -1;

/// Creates a graph with capacity for `size` nodes, the first of which is the marker.
///
/// # Safety
/// `context` must belong to `host`, and have capacity for one tensor and that graph. `size` must be at least 1.
pub(super) unsafe fn create_marked_graph(host: &Host, context: &Context<'_>, size: usize) -> Opaque {
    debug_assert!(size >= 1);
    // SAFETY: `context` has capacity for the graph and the marker.
    unsafe {
        let graph = context.graph(size);
        let marker = (host.nodes.ggml_set_name)(context.tensor(TYPE_F32, [1; 4]), MARKER_NAME.as_ptr());
        (host.nodes.ggml_graph_add_node)(graph, marker);
        graph
    }
}

/// # Safety
/// `graph` must be a live graph of `host`.
pub(super) unsafe fn is_marked(host: &Host, graph: Opaque) -> bool {
    let nodes = &host.nodes;
    // SAFETY: `graph` is live, and node 0 is read only if it exists.
    unsafe {
        (nodes.ggml_graph_n_nodes)(graph) > 0
            && CStr::from_ptr((nodes.ggml_get_name)((nodes.ggml_graph_node)(graph, 0))) == MARKER_NAME
    }
}

unsafe extern "C" fn run_phase(_: *mut Tensor, thread_index: c_int, thread_count: c_int, phase: *mut c_void) {
    let _guard = FloatExceptionMask::new();
    #[cfg(feature = "simulation")]
    // SAFETY: a simulation runs on one thread, so all phases before `phase` are complete.
    if unsafe { super::simulation::trace_phase(&*phase.cast()) } {
        return;
    }
    // SAFETY: during `RewrittenGraph::run`, the host calls this once on each thread, after the previous node's barrier.
    unsafe { (*phase.cast::<Phase>()).work(thread_index as usize, thread_count as usize) }
}

pub(super) struct RewrittenGraph {
    graph: Opaque,
    phases: Vec<Phase>,
    host_node_count: usize,
    /// `None` unless totals are logged.
    timer: Option<Box<HostTimer>>,
    _context: Context<'static>,
}

impl RewrittenGraph {
    /// `ops` has an entry for each of `nodes`. `on_growth` is called before `pool` grows, which invalidates the other
    /// graphs that use it. Returns `None` if memory is exhausted.
    pub fn new(
        host: &'static Host,
        nodes: &[Node<'_>],
        ops: &[Option<LoweredOp>],
        thread_count: usize,
        pool: &mut BufferPool,
        on_growth: impl FnMut(),
    ) -> Option<Self> {
        let mut host_nodes = try_with_capacity(ops.iter().filter(|op| op.is_none()).count())?;
        let add_tasks = |planner: &mut Planner| {
            host_nodes.clear();
            planner.set_numa(host.is_numa());
            for (node, op) in nodes.iter().zip(ops) {
                if !planner.has_memory() {
                    return;
                }
                planner.set_op_name(node.op());
                match op {
                    Some(op) => (op.add_tasks)(planner),
                    None => host_nodes.push((planner.fence(), node.tensor())),
                }
            }
        };
        let phases = Planner::plan(Engine::default(), thread_count, pool, add_tasks, on_growth)?;
        Self::assemble(host, phases, host_nodes, settings().logs_totals().then(Box::default))
    }

    /// A graph of only the tasks that `add_tasks` adds. Returns `None` if memory is exhausted.
    pub fn with_tasks(
        host: &'static Host,
        thread_count: usize,
        pool: &mut BufferPool,
        mut add_tasks: impl FnMut(&mut Planner),
    ) -> Option<Self> {
        let add_tasks = |planner: &mut Planner| {
            planner.set_numa(host.is_numa());
            add_tasks(planner);
        };
        Self::assemble(host, Planner::plan(Engine::default(), thread_count, pool, add_tasks, || {})?, Vec::new(), None)
    }

    /// `host_nodes` has each node that stays with the host, after the number of phases that precede it.
    fn assemble(
        host: &'static Host,
        phases: Vec<Phase>,
        host_nodes: Vec<(usize, &Tensor)>,
        timer: Option<Box<HostTimer>>,
    ) -> Option<Self> {
        let iter_host_sequences = || host_nodes.chunk_by(|a, b| a.0 == b.0);
        let timer_op_count = if timer.is_some() { 2 * iter_host_sequences().count() } else { 0 };
        let (tensor_count, host_node_count) = (1 + phases.len() + timer_op_count, host_nodes.len());
        let size = tensor_count + host_node_count;
        let context = Context::try_new(&host.graphs, tensor_count, &[size])?;
        // SAFETY: `context` has capacity for the marker, a tensor for each custom op, and `size` nodes. `timer` and the
        // elements of `phases` keep their addresses for as long as the graph lives.
        unsafe {
            let graph = create_marked_graph(host, &context, size);
            let add_custom_op = |function: CustomOp, argument: *const c_void| {
                let (create, no_sources, argument) =
                    (host.nodes.ggml_custom_4d, std::ptr::null_mut(), argument.cast_mut());
                let custom = create(context.raw, TYPE_F32, 1, 1, 1, 1, no_sources, 0, function, ALL_THREADS, argument);
                // This also sets `GGML_TENSOR_FLAG_COMPUTE`, without which the host skips a node.
                (host.graphs.ggml_build_forward_expand)(graph, (host.nodes.ggml_set_name)(custom, c"ternel".as_ptr()));
            };
            let add_timer_op = || {
                if let Some(timer) = timer.as_deref() {
                    add_custom_op(HostTimer::toggle, std::ptr::from_ref(timer).cast());
                }
            };
            let mut host_sequences = iter_host_sequences().peekable();
            for index in 0..=phases.len() {
                if let Some(sequence) = host_sequences.next_if(|sequence| sequence[0].0 == index) {
                    add_timer_op();
                    sequence.iter().for_each(|&(_, tensor)| (host.nodes.ggml_graph_add_node)(graph, tensor));
                    add_timer_op();
                }
                if let Some(phase) = phases.get(index) {
                    add_custom_op(run_phase, std::ptr::from_ref(phase).cast());
                }
            }
            Some(Self { graph, phases, host_node_count, timer, _context: context })
        }
    }

    pub fn barrier_count(&self) -> u64 {
        (self.phases.len() + self.host_node_count) as u64
    }

    /// # Safety
    /// The nodes that were passed to [`Self::new`] and their sources must be live, with the same addresses, shapes and
    /// parameters. The pool must not have grown or been dropped. `compute_with_host` must make the host compute its
    /// argument, and no other run that uses the pool may be in progress.
    pub unsafe fn run(&self, compute_with_host: impl FnOnce(Opaque) -> Status) -> Status {
        self.phases.iter().for_each(Phase::reset);
        match &self.timer {
            Some(timer) => timer.measure_run(|| compute_with_host(self.graph)),
            None => compute_with_host(self.graph),
        }
    }
}
