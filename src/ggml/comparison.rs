//! Computes a [`ValidationCase`] with the host and with Ternel, and compares the results.

use super::abi::{Context, SUCCESS, TYPE_F32, Tensor};
use super::case::{CaseTensor, Contents, Fill, ValidationCase};
use super::dot::with_host_dot_products;
use super::host::Host;
use super::lowered_op::LoweredOp;
use super::node::Node;
use super::report::{self, FallbackReason};
use super::rewritten::create_marked_graph;
use crate::Engine;
use crate::op::schedule::{BufferPool, Planner};
use crate::simd::FloatExceptionMask;
use crate::system::memory::{check_headroom, try_with_capacity};
use std::ptr::null_mut;

/// Returns the ops that compute the nodes of a case.
pub(super) type CaseLowering = fn(&[Node<'_>]) -> Result<Vec<LoweredOp>, Failure>;

/// Whether the host matches Ternel on `case`, which was derived from `node`. The first mismatch is logged. Returns
/// `None`, and caches nothing, if memory is exhausted.
pub(super) fn matches_host(
    host: &'static Host,
    node: Node<'_>,
    case: ValidationCase,
    lower: CaseLowering,
) -> Option<bool> {
    if let Some(&(_, is_match)) = host.validations.find(|(known, _)| *known == case) {
        return Some(is_match);
    }
    let is_match = match run_case(host, &case, lower) {
        Ok(()) => true,
        Err(Failure::Mismatch) => false,
        Err(Failure::OutOfMemory) => return None,
    };
    check_headroom()?;
    if !is_match {
        let source_type = node.source(0).map_or("", Node::type_name).to_uppercase();
        report::log_fallback(format_args!("{} of {source_type}", node.op()), FallbackReason::ValidationFailed);
    }
    host.validations.add((case, is_match));
    Some(is_match)
}

pub(super) enum Failure {
    Mismatch,
    OutOfMemory,
}

fn require_match(condition: bool) -> Result<(), Failure> {
    if condition { Ok(()) } else { Err(Failure::Mismatch) }
}

/// Zeroed memory with 16-byte alignment.
fn allocate_zeroed(bytes: usize) -> Result<Vec<u128>, Failure> {
    let length = bytes.div_ceil(size_of::<u128>());
    let mut buffer = try_with_capacity(length).ok_or(Failure::OutOfMemory)?;
    buffer.resize(length, 0);
    Ok(buffer)
}

fn run_case(host: &'static Host, case: &ValidationCase, lower: CaseLowering) -> Result<(), Failure> {
    let _guard = FloatExceptionMask::new();
    let count = case.tensors.len();
    let context = Context::try_new(&host.graphs, count + 1, &[count + 1]).ok_or(Failure::OutOfMemory)?;
    let (mut tensors, mut buffers) = (Vec::<*mut Tensor>::new(), Vec::new());
    let mut node_indices = Vec::new();
    // SAFETY: the context has capacity for each tensor, the marker and the graph. Each `type_id` comes from a live
    // tensor, and each row is checked to be whole blocks. Each tensor's data is a buffer of `ggml_nbytes` bytes that
    // outlives both computations.
    unsafe {
        for (index, &CaseTensor { type_id, ne, contents }) in case.tensors.iter().enumerate() {
            require_match(ne[0].is_multiple_of(host.types.geometry(type_id).0))?;
            let tensor = context.tensor(type_id, ne);
            let bytes = (host.nodes.ggml_nbytes)(tensor);
            let mut buffer = allocate_zeroed(bytes)?;
            match contents {
                Contents::Input(fill) => {
                    fill_tensor(host, &*tensor, fill, index, &mut bytemuck::cast_slice_mut(&mut buffer)[..bytes])?
                }
                Contents::Node { op, op_params, flags, sources } => {
                    let src = sources.map(|source| source.map_or(null_mut(), |index| tensors[usize::from(index)]));
                    *tensor = Tensor { op, op_params, flags, src, ..*tensor };
                    node_indices.push(index);
                }
            }
            (*tensor).data = buffer.as_mut_ptr().cast();
            tensors.push(tensor);
            buffers.push(buffer);
        }
        let output_index = *node_indices.last().ok_or(Failure::Mismatch)?;
        compute_with_host(host, &context, node_indices.iter().map(|&index| tensors[index]))?;
        let mut host_results = Vec::new();
        for &index in &node_indices {
            let buffer = allocate_zeroed(size_of_val(&buffers[index][..]))?;
            host_results.push(std::mem::replace(&mut buffers[index], buffer));
            (*tensors[index]).data = buffers[index].as_mut_ptr().cast();
        }
        compute_with_ternel(&lower(&Vec::from_iter(
            node_indices.iter().filter_map(|&index| Node::new(host, tensors[index])),
        ))?)?;
        let (actual, expected) = (&buffers[output_index], &host_results[node_indices.len() - 1]);
        require_match(match case.tensors[output_index].type_id {
            TYPE_F32 => {
                is_within_tolerance(bytemuck::cast_slice(actual), bytemuck::cast_slice(expected), case.tolerance)
            }
            _ => actual == expected,
        })
    }
}

/// Writes the values of `fill` to `data` in the type of `tensor`.
///
/// # Safety
/// `tensor` must be a contiguous tensor of `host`, and `data` its `ggml_nbytes` bytes, aligned to 16.
unsafe fn fill_tensor(host: &Host, tensor: &Tensor, fill: Fill, seed: usize, data: &mut [u8]) -> Result<(), Failure> {
    let element_count = tensor.ne.iter().product::<i64>();
    let mut values = try_with_capacity(element_count as usize).ok_or(Failure::OutOfMemory)?;
    values.extend((0..element_count as usize).map(|index| fill.get_value(seed, index, tensor.ne[0] as usize)));
    // SAFETY: the host has `type_id`, and `data` holds `element_count` elements of that type.
    unsafe {
        if let Some(ternary) = host.types.get_ternary_type(tensor.type_id) {
            let (format, _) = ternary.pairing.map_err(|_| Failure::Mismatch)?;
            return require_match(Engine::default().quantize(format, &values, data).is_ok());
        }
        match host.types.name(tensor.type_id) {
            "f32" => data.copy_from_slice(bytemuck::cast_slice(&values)),
            "i32" => bytemuck::cast_slice_mut(data).iter_mut().zip(values).for_each(|(out, x)| *out = x as i32),
            "i64" => bytemuck::cast_slice_mut(data).iter_mut().zip(values).for_each(|(out, x)| *out = x as i64),
            _ => {
                let from_float = (*(host.types.ggml_get_type_traits_cpu)(tensor.type_id)).from_float;
                from_float.ok_or(Failure::Mismatch)?(values.as_ptr(), data.as_mut_ptr(), element_count);
            }
        }
    }
    Ok(())
}

/// # Safety
/// `nodes` and their sources must be tensors of `host` with valid data. `context` must have capacity for one tensor,
/// and for a graph of `nodes.len() + 1` nodes.
unsafe fn compute_with_host(
    host: &Host,
    context: &Context<'_>,
    nodes: impl ExactSizeIterator<Item = *mut Tensor>,
) -> Result<(), Failure> {
    // SAFETY: the graph has capacity for `nodes`, and `work_buffer` holds `work_size` bytes.
    unsafe {
        let graph = create_marked_graph(host, context, nodes.len() + 1);
        nodes.for_each(|node| (host.nodes.ggml_graph_add_node)(graph, node));
        let mut cplan = (host.graphs.ggml_graph_plan)(graph, 1, null_mut());
        let mut work_buffer = allocate_zeroed(cplan.0.work_size)?;
        cplan.0.work_data = work_buffer.as_mut_ptr().cast();
        let status = with_host_dot_products(|| (host.graphs.ggml_graph_compute)(graph, (&raw mut cplan).cast()));
        require_match(status == SUCCESS)
    }
}

/// # Safety
/// The nodes from which `ops` were lowered, and their sources, must have valid data.
unsafe fn compute_with_ternel(ops: &[LoweredOp]) -> Result<(), Failure> {
    let mut pool = BufferPool::default();
    let add_tasks = |planner: &mut Planner| ops.iter().for_each(|op| (op.add_tasks)(planner));
    for phase in Planner::plan(Engine::default(), 1, &mut pool, add_tasks, || {}).ok_or(Failure::OutOfMemory)? {
        // SAFETY: the nodes' data and `pool` are live, and one thread runs the new phases in order.
        unsafe { phase.work(0, 1) };
    }
    Ok(())
}

/// False if either side has a NaN or an infinity, since every case has a finite result.
fn is_within_tolerance(actual: &[f32], expected: &[f32], tolerance: f64) -> bool {
    let squared_error: f64 = actual.iter().zip(expected).map(|(&a, &e)| f64::from(a - e).powi(2)).sum();
    let squared_norm: f64 = expected.iter().map(|&value| f64::from(value).powi(2)).sum();
    squared_norm.is_finite() && squared_error <= tolerance * tolerance * squared_norm
}
