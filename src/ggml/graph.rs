//! The entry point for graphs, which every integration method calls.

use super::abi::{Cplan, FAILED, Opaque, SUCCESS, Status};
use super::fallback::record_fallback;
use super::host::{CheckedHost, Host};
use super::lower::{LoweredOp, lower_node};
use super::node::Node;
use super::patterns::apply_patterns;
use super::plan_cache::PlanKey;
use super::policy::Policy;
use super::repack::repack_weights;
use super::report::{self, FallbackReason, GraphStats, OpCategory};
use super::rewritten::{RewrittenGraph, is_marked};
use super::validation::is_validated;
use super::workspace::Workspace;
use crate::settings::{Use, log_line, settings};
use crate::simd::FloatExceptionMask;
use crate::system::memory::{AllocationMonitor, check_headroom, try_with_capacity};
use crate::system::{get_free_address_space, get_thread_stack_bytes};

/// The settings with which the host would compute a graph.
pub(crate) struct ComputeOptions {
    pub thread_count: usize,
    /// Whether the host asks for its reference implementation.
    pub use_ref: bool,
}

/// As [`compute`], for a call of `ggml_graph_compute`.
///
/// # Safety
/// As for [`compute`]. `cplan` must be the host's plan for `graph`.
pub(crate) unsafe fn compute_with_cplan(
    host: &'static CheckedHost,
    graph: Opaque,
    cplan: *const Cplan,
    compute_with_host: impl FnMut(Opaque) -> Status,
) -> Option<Status> {
    // SAFETY: `compute` reads the options only if `Host::new` has confirmed the layout of `cplan`.
    unsafe {
        let get_options =
            || ComputeOptions { thread_count: (*cplan).n_threads as usize, use_ref: (*cplan).use_ref != 0 };
        compute(host, graph, get_options, compute_with_host)
    }
}

/// Computes `graph`. Returns `None`, with nothing computed, if the host must compute it unchanged.
///
/// # Safety
/// `graph` must be a graph of `host` whose tensors all have their data. `compute_with_host` must make the host compute
/// its argument, with the options and the work buffer that it would use for `graph`.
pub(crate) unsafe fn compute(
    host: &'static CheckedHost,
    graph: Opaque,
    get_options: impl FnOnce() -> ComputeOptions,
    mut compute_with_host: impl FnMut(Opaque) -> Status,
) -> Option<Status> {
    // SAFETY: `graph` is a live graph of `host`.
    if !settings().handles_graphs() || host.as_ref().is_ok_and(|host| unsafe { is_marked(host, graph) }) {
        return None;
    }
    report::count_graph();
    let usable = host.as_ref().map_err(|&reason| reason).and_then(|host| match get_options() {
        _ if !settings().should_replace_host_kernels() => Err(FallbackReason::NoTunedIsa),
        ComputeOptions { use_ref: true, .. } => Err(FallbackReason::ReferenceRequested),
        ComputeOptions { thread_count, .. } => Ok((host, thread_count)),
    });
    let (host, thread_count) = usable.inspect_err(|&reason| report::log_fallback("everything", reason)).ok()?;
    #[cfg(feature = "simulation")]
    let thread_count = super::simulation::begin_graph(thread_count);
    let mut repack_status = SUCCESS;
    let mut run_repacking = |graph| {
        let status = compute_with_host(graph);
        repack_status = if status == SUCCESS { repack_status } else { status };
        status
    };
    // SAFETY: the arguments are this function's own, and `run_repacking` calls `compute_with_host`.
    let planned = unsafe { find_or_create_plan(host, graph, thread_count, &mut run_repacking) };
    if repack_status != SUCCESS {
        planned.into_iter().for_each(|(workspace, _)| workspace.release());
        return Some(repack_status);
    }
    let Some((mut workspace, is_new_plan)) = planned else {
        report::log_fallback("a graph", FallbackReason::OutOfMemory);
        return None;
    };
    let plan = workspace.plans.first()?;
    report::record_graph_stats(&plan.stats);
    // SAFETY: the plan's fingerprint matches `graph`, and plans are discarded whenever the workspace's pool grows.
    let mut status = plan.rewritten.as_ref().map(|rewritten| unsafe { rewritten.run(compute_with_host) });
    #[cfg(feature = "simulation")]
    super::simulation::end_graph();
    if let Some(error) = workspace.pool.take_index_error() {
        log_line(format_args!("{error}; returning GGML_STATUS_FAILED"));
        status = Some(FAILED);
    }
    if !(is_new_plan && workspace.could_starve_host()) {
        workspace.release();
    }
    status
}

/// Returns a workspace whose first plan is for `graph`, and whether that plan is new. Returns `None`, and frees the
/// workspace, if memory is exhausted.
///
/// # Safety
/// As for [`compute`].
unsafe fn find_or_create_plan(
    host: &'static Host,
    graph: Opaque,
    thread_count: usize,
    compute_with_host: &mut impl FnMut(Opaque) -> Status,
) -> Option<(Box<Workspace>, bool)> {
    // SAFETY: `graph` outlives this call.
    let (key, mut workspace) = (unsafe { PlanKey::new(host, graph, thread_count) }, Workspace::acquire()?);
    if workspace.plans.promote(key) {
        return Some((workspace, false));
    }
    // While it computes, the host may allocate thread stacks and a work buffer, and some of those failures are fatal.
    // It does not allocate one stack for the calling thread, and that much covers its small allocations.
    let check_host_memory = || {
        let is_sufficient = get_free_address_space().is_none_or(|free_bytes| {
            // SAFETY: `graph` is live, and planning only reads it.
            let cplan = unsafe { (host.graphs.ggml_graph_plan)(graph, thread_count as i32, std::ptr::null_mut()) };
            free_bytes >= thread_count.saturating_mul(get_thread_stack_bytes()).saturating_add(cplan.0.work_size)
        });
        check_headroom().filter(|()| is_sufficient)
    };
    check_host_memory()?;
    let _guard = FloatExceptionMask::new();
    // SAFETY: `graph` and its tensors outlive this call, and each index is below `node_count`.
    let nodes = unsafe {
        let node_count = (host.nodes.ggml_graph_n_nodes)(graph);
        let mut nodes = try_with_capacity(node_count as usize)?;
        let all_nodes = (0..node_count).filter_map(|index| Node::new(host, (host.nodes.ggml_graph_node)(graph, index)));
        nodes.extend(all_nodes.filter(|node| node.is_computed()));
        nodes
    };
    let (mut ops, mut stats) = lower_graph(host, &nodes)?;
    let is_ternary_matmul =
        |op: &Option<LoweredOp>| op.as_ref().is_some_and(|op| matches!(op.category, OpCategory::Matmul(_)));
    let weights = nodes.iter().zip(&ops).filter(|(_, op)| is_ternary_matmul(op)).filter_map(|(node, _)| node.source(0));
    // SAFETY: `compute_with_host` uses the options of `graph`, whose thread count this is.
    if settings().uses(Use::Repack) && unsafe { repack_weights(host, weights, thread_count, compute_with_host) } {
        (ops, stats) = lower_graph(host, &nodes)?;
    }
    let Workspace { pool, plans } = &mut *workspace;
    // Only a rewritten graph can be timed.
    let rewritten = match ops.iter().any(|op| op.is_some() || settings().logs_totals()) {
        true => Some(RewrittenGraph::new(host, &nodes, &ops, thread_count, pool, || plans.clear())?),
        false => None,
    };
    stats.barrier_count = rewritten.as_ref().map_or(0, RewrittenGraph::barrier_count);
    stats.is_numa = host.is_numa();
    plans.insert(key, rewritten, stats)?;
    drop(ops);
    check_host_memory().map(|()| (workspace, true))
}

/// Returns each node's op, with `None` for a node that stays with the host. Returns `None` if memory is exhausted.
fn lower_graph(host: &'static Host, nodes: &[Node<'_>]) -> Option<(Vec<Option<LoweredOp>>, GraphStats)> {
    let (mut ops, mut stats) = (try_with_capacity(nodes.len())?, GraphStats::default());
    let mut rejections = try_with_capacity(nodes.len())?;
    let (policy, allocations) = (Policy::for_nodes(nodes), AllocationMonitor::start());
    for &node in nodes {
        allocations.check()?;
        stats.has_matmuls |= node.is_matmul();
        stats.has_ternary_weights |= node.ternary_weight_type().is_some();
        let lowering = lower_node(node).map(|lowering| {
            let op = lowering?;
            policy.find_fallback_reason(node, op.category).map(|reason| (op.category, reason)).map_or(Ok(op), Err)
        });
        let (op, rejection) = match lowering {
            Some(Ok(mut op)) if op.category.is_enabled() => {
                match is_validated(host, node, std::mem::take(&mut op.case))? {
                    true => (Some(op), None),
                    false => (None, Some((op.category, FallbackReason::ValidationFailed))),
                }
            }
            Some(Ok(op)) => (None, Some((op.category, FallbackReason::Disabled))),
            Some(Err(rejection)) => (None, Some(rejection)),
            None => (None, None),
        };
        ops.push(op);
        rejections.push(rejection);
    }
    apply_patterns(nodes, &mut ops)?;
    for ((&node, op), rejection) in nodes.iter().zip(&ops).zip(rejections) {
        match op {
            Some(op) => stats.count_op(op.category),
            None => record_fallback(node, rejection, &mut stats),
        }
    }
    Some((ops, stats))
}
