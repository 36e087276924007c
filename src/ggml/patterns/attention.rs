//! Fuses the three nodes that compute attention when flash attention is off: the key matmul, the masked softmax, and
//! the matmul with the transposed values. They then give the bits of `FLASH_ATTN_EXT`.

use super::search::{Replacements, find_all_readers};
use crate::ggml::case::{Fill, ValidationCase};
use crate::ggml::comparison::{Failure, matches_host};
use crate::ggml::lower::LoweredOp;
use crate::ggml::lower::attention::{MIN_CELL_COUNT, has_consistent_shapes};
use crate::ggml::lower::matmul::is_plain_matmul;
use crate::ggml::node::Node;
use crate::ggml::policy::Policy;
use crate::ggml::report::OpCategory;
use crate::op::attention::{Attention, Cache, MAX_HEAD_DIM};
use crate::op::schedule::Planner;
use crate::op::{DataType, View, layer, overlap};

/// The indices of the softmax's sources after the scores.
const MASK: usize = 1;
const SINKS: usize = 2;
/// The indices of its parameters.
const SCALE: usize = 0;
const MAX_BIAS: usize = 1;

/// Matches the attention whose key matmul is node `index`. The outer `None` means that memory is exhausted.
///
/// Without proof that nothing else reads the scores and their softmax, those two nodes are still computed as usual.
pub(super) fn match_attention(nodes: &[Node<'_>], index: usize, policy: Policy) -> Option<Option<Replacements>> {
    let Some(op) = get_operands(&nodes[index..]).filter(|_| OpCategory::Attention.is_enabled()) else {
        return Some(None);
    };
    let [scores, softmax, result] = [0, 1, 2].map(|offset| nodes[index + offset]);
    let intermediates = [index, index + 1];
    let stores_scores =
        intermediates.iter().any(|&index| find_all_readers(nodes, index).is_none_or(|readers| readers != [index + 1]));
    // The fused op runs after those two nodes, so they must leave its inputs intact.
    let overwrites_input = stores_scores && [scores, softmax].iter().any(|node| reads_bytes(&op, &node.bytes()));
    if overwrites_input
        || !policy.allows_attention_fusion(scores, stores_scores)
        || !matches_host(softmax.host(), softmax, create_case([scores, softmax, result]), lower_case)?
    {
        return Some(None);
    }
    let skipped = intermediates.into_iter().filter(|_| !stores_scores).map(|index| (index, create_op(|_| {})));
    Some(Some(skipped.chain([(index + 2, lower(op))]).collect()))
}

/// The attention that the first three of `nodes` compute, if Ternel understands every source, parameter and stride.
fn get_operands(nodes: &[Node<'_>]) -> Option<Attention> {
    let &[scores, softmax, result] = nodes.first_chunk()?;
    let is_source = |node: Node<'_>, index, source: Node<'_>| {
        node.source(index).is_some_and(|actual| std::ptr::eq(actual.tensor(), source.tensor()))
    };
    let is_match = (softmax.op() == "SOFT_MAX" && softmax.has_only(SINKS + 1, &[SCALE, MAX_BIAS]))
        && (is_plain_matmul(scores) && is_plain_matmul(result))
        && (is_source(softmax, 0, scores) && is_source(result, 1, softmax));
    let (keys, values) = (scores.source(0).filter(|_| is_match)?, result.source(0)?);
    let is_float = |data_type: &DataType| !data_type.is_quantized();
    let caches = [
        Cache { view: keys.view()?, data_type: keys.data_type()? },
        Cache::from_transposed(values.view()?, values.data_type().filter(is_float)?),
    ];
    // The matmul's result has its tokens in dimension 1, and its heads in dimension 2.
    let (out, swap) = (result.f32_view()?, |[a, b, c, d]: [usize; 4]| [a, c, b, d]);
    let op = Attention {
        has_transposed_values: true,
        mask: softmax.optional_view(MASK, Node::view)?,
        mask_type: softmax.source(MASK).map_or(Some(DataType::F16), Node::data_type)?,
        sinks: softmax.optional_view(SINKS, Node::f32_view)?,
        scale: softmax.float_parameter(SCALE),
        max_bias: softmax.float_parameter(MAX_BIAS),
        ..Attention::new(scores.source(1)?.f32_view()?, caches, View { ne: swap(out.ne), nb: swap(out.nb), ..out })
    };
    let ([key_dim, token_count, head_count, stream_count], cell_count) = (op.queries.ne, op.cell_count());
    let is_supported = has_consistent_shapes(&op)
        && (matches!(op.mask_type, DataType::F16 | DataType::F32) && !result.overlaps_itself())
        && (key_dim.max(out.ne[0]) <= MAX_HEAD_DIM && cell_count >= MIN_CELL_COUNT)
        && [scores.f32_view()?, softmax.f32_view()?]
            .iter()
            .all(|view| view.ne == [cell_count, token_count, head_count, stream_count]);
    // A source that is a view of an intermediate tensor would be a second reader of it.
    let reads_intermediate =
        [values].into_iter().chain(softmax.sources().skip(1)).any(|source| overlap(&source.bytes(), &scores.bytes()))
            || overlap(&values.bytes(), &softmax.bytes());
    (is_supported && !reads_intermediate).then_some(op)
}

fn reads_bytes(op: &Attention, bytes: &std::ops::Range<usize>) -> bool {
    op.iter_inputs().any(|input| overlap(&input.bytes(), bytes))
}

fn create_op(add_tasks: impl Fn(&mut Planner) + 'static) -> LoweredOp {
    LoweredOp { category: OpCategory::Attention, ..LoweredOp::new(ValidationCase::default(), add_tasks) }
}

/// `op` must come from [`get_operands`].
fn lower(op: Attention) -> LoweredOp {
    // ggml's allocator considers the queries dead after the key matmul, and often gives their memory to the result.
    let needs_temporary = reads_bytes(&op, &op.out.bytes());
    // SAFETY: the views describe the nodes' tensors, `get_operands` has checked their shapes, and the temporary has the
    // shape of `op.out`.
    create_op(move |planner| unsafe {
        if !needs_temporary {
            return op.plan(planner);
        }
        let out = View::dense(planner.allocate_temporary(4 * op.out.element_count()), 4, op.out.ne);
        Attention { out, ..op }.plan(planner);
        layer::copy(planner, op.out, out);
    })
}

fn lower_case(nodes: &[Node<'_>]) -> Result<Vec<LoweredOp>, Failure> {
    Ok(vec![lower(get_operands(nodes).ok_or(Failure::Mismatch)?)])
}

/// The scores have a standard deviation near 1, so that the scale, the ALiBi slopes and the sinks all matter.
fn create_case([scores, softmax, result]: [Node<'_>; 3]) -> ValidationCase {
    const VALUES: Fill = Fill::Uniform(-1.0, 1.0);
    let (head_dim, token_count, head_count) = (64, 3, 4);
    let (query_shape, score_shape) =
        ([head_dim, token_count, head_count, 1], [MIN_CELL_COUNT, token_count, head_count, 1]);
    let (keys, values) = ([head_dim, MIN_CELL_COUNT, head_count / 2, 1], [MIN_CELL_COUNT, head_dim, head_count / 2, 1]);
    let softmax_inputs = [
        (score_shape, VALUES),
        ([MIN_CELL_COUNT, token_count, 1, 1], Fill::Mask),
        ([head_count, 1, 1, 1], Fill::Uniform(3.0, 6.0)),
    ];
    scores
        .create_case(score_shape, &[(keys, VALUES), (query_shape, VALUES)])
        .chain(softmax.create_case(score_shape, &softmax_inputs).with_floats(&[(SCALE, 0.5), (MAX_BIAS, 4.0)]), 0)
        .chain(result.create_case(query_shape, &[(values, VALUES), (score_shape, VALUES)]), 1)
        // Hosts round the queries to the keys' type, and the softmax to the values' type.
        .with_tolerance(0.03)
}
