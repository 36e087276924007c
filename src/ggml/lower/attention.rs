//! `FLASH_ATTN_EXT`, and the checks that it shares with attention that a graph builds from separate nodes.

use crate::ggml::FallbackReason;
use crate::ggml::case::{Fill, ValidationCase};
use crate::ggml::lowered_op::{LoweredOp, require};
use crate::ggml::node::{Node, divides};
use crate::ggml::report::OpCategory;
use crate::op::DataType;
use crate::op::attention::{Attention, Cache, MAX_HEAD_DIM};
use crate::op::schedule::Planner;

/// The indices of the sources after the queries, keys and values.
const MASK: usize = 3;
const SINKS: usize = 4;
const CACHE_ROWS: usize = 5;
/// The indices of the parameters.
const SCALE: usize = 0;
const MAX_BIAS: usize = 1;
const SOFTCAP: usize = 2;
const PRECISION: usize = 3;
/// Only a hint.
const MAX_VISIBLE_CELLS: usize = 4;

/// With fewer cells, padding to whole KV blocks costs more than the host's loop. llama.cpp pads its caches to this.
pub(in crate::ggml) const MIN_CELL_COUNT: usize = 256;

pub(super) fn lower(node: Node<'_>) -> Result<LoweredOp, FallbackReason> {
    require(
        node.has_only(CACHE_ROWS + 1, &[SCALE, MAX_BIAS, SOFTCAP, PRECISION, MAX_VISIBLE_CELLS]),
        FallbackReason::UnknownOperand,
    )?;
    let cache = |index: usize| {
        let source = node.source(index).ok_or(FallbackReason::Shape)?;
        let data_type = source.data_type().filter(|_| source.tensor().ne[0] as usize <= MAX_HEAD_DIM);
        let data_type = data_type.ok_or(FallbackReason::CacheType)?;
        Ok(Cache { view: source.view().ok_or(FallbackReason::Shape)?, data_type })
    };
    let op = get_operands(node, cache(1)?, cache(2)?).filter(has_consistent_shapes).ok_or(FallbackReason::Shape)?;
    require(op.cell_count() >= MIN_CELL_COUNT, FallbackReason::ShortCache)?;
    // SAFETY: the views describe the node's tensors, and their shapes are checked here.
    let add_tasks = move |planner: &mut Planner| unsafe { op.plan(planner) };
    Ok(LoweredOp { category: OpCategory::Attention, ..LoweredOp::new(create_case(node), add_tasks) })
}

fn get_operands(node: Node<'_>, keys: Cache, values: Cache) -> Option<Attention> {
    Some(Attention {
        queries: node.source(0)?.f32_view()?,
        keys,
        values,
        has_transposed_values: false,
        mask_type: DataType::F16,
        mask: node.optional_view(MASK, |mask| mask.typed_view("f16"))?,
        sinks: node.optional_view(SINKS, Node::f32_view)?,
        cache_rows: node.optional_view(CACHE_ROWS, |rows| rows.typed_view("i32"))?,
        out: node.f32_view()?,
        scale: node.float_parameter(SCALE),
        softcap: node.float_parameter(SOFTCAP),
        max_bias: node.float_parameter(MAX_BIAS),
    })
}

pub(in crate::ggml) fn has_consistent_shapes(op: &Attention) -> bool {
    let ([head_dim, token_count, head_count, stream_count], keys, values) =
        (op.queries.ne, op.keys.view.ne, op.values.view.ne);
    (keys[0], &keys[1..], op.out.ne) == (head_dim, &values[1..], [values[0], head_count, token_count, stream_count])
        && divides(keys[2], head_count)
        && divides(keys[3], stream_count)
        && op.mask.is_none_or(|mask| mask.ne[0] >= op.cell_count() && mask.ne[1] >= token_count)
        && op.sinks.is_none_or(|sinks| sinks.ne == [head_count, 1, 1, 1])
        && op.cache_rows.is_none_or(|rows| rows.ne[1..] == [stream_count, 1, 1])
}

/// The scores have a standard deviation near 1, so that the softcap, the ALiBi slopes and the sinks all matter.
fn create_case(node: Node<'_>) -> ValidationCase {
    let (head_dim, token_count, head_count) = (64, 3, 4);
    let cache_row_count = if node.source(CACHE_ROWS).is_some() { MIN_CELL_COUNT + 5 } else { MIN_CELL_COUNT };
    let cache = ([head_dim, cache_row_count, head_count / 2, 1], Fill::Uniform(-1.0, 1.0));
    let inputs = [
        ([head_dim, token_count, head_count, 1], Fill::Uniform(-1.0, 1.0)),
        cache,
        cache,
        ([MIN_CELL_COUNT, token_count, 1, 1], Fill::Mask),
        ([head_count, 1, 1, 1], Fill::Uniform(3.0, 6.0)),
        ([MIN_CELL_COUNT, 1, 1, 1], Fill::Indices(cache_row_count)),
    ];
    node.create_case([head_dim, head_count, token_count, 1], &inputs)
        .with_floats(&[(SCALE, 0.5), (MAX_BIAS, 4.0), (SOFTCAP, 2.0)])
        .with_integers([(MAX_VISIBLE_CELLS, MIN_CELL_COUNT as i32)])
        // Hosts round the queries to the keys' type, and some accumulate in F16.
        .with_tolerance(0.03)
}
