//! The ops that copy floats, and the convolution that follows a `CONCAT`.

use crate::Engine;
use crate::ggml::case::Fill;
use crate::ggml::lowered_op::LoweredOp;
use crate::ggml::node::Node;
use crate::ggml::repack::get_fastest_view;
use crate::op::View;
use crate::op::layer::{Indices, TAP_COUNT, convolve, copy, gather, scatter};
use crate::op::matmul::WeightGather;
use crate::op::schedule::Planner;

/// Maps the host's view of an F32 tensor to the view in which Ternel stores it.
pub(in crate::ggml) type Layout<'a> = &'a dyn Fn(View) -> Option<View>;

const VALUES: Fill = Fill::Uniform(-1.0, 1.0);
/// Three distinct rows of each of two tables of five rows.
const ROW_INDICES: ([usize; 4], Fill) = ([3, 2, 1, 1], Fill::Indices(5));

/// `layout` applies to the output of a `CONCAT`, and to the input of a copy or of the convolution.
pub(in crate::ggml) fn lower(node: Node<'_>, layout: Layout<'_>) -> Option<LoweredOp> {
    match node.op() {
        "CPY" | "CONT" => lower_copy(node, &Some, layout),
        "CONCAT" => lower_concat(node, layout),
        "SSM_CONV" => lower_convolution(node, layout),
        "GET_ROWS" if node.source(0)?.ternary_type().is_some() => lower_weight_gather(node),
        "GET_ROWS" => {
            let (out, table, indices) = get_gather_operands(node)?;
            let case = node.create_case([40, 3, 2, 1], &[([40, 5, 2, 1], VALUES), ROW_INDICES]);
            // SAFETY: the views describe the node's tensors, and `get_gather_operands` has checked their shapes.
            Some(LoweredOp::new(case, move |planner| unsafe { gather(planner, out, table, indices) }))
        }
        "SET_ROWS" => lower_set_rows(node),
        _ => None,
    }
}

/// A `CPY` or a `CONT`.
pub(in crate::ggml) fn lower_copy(
    node: Node<'_>,
    out_layout: Layout<'_>,
    input_layout: Layout<'_>,
) -> Option<LoweredOp> {
    // A `CPY` also has its destination as a source.
    let is_known = node.has_only(1 + usize::from(node.op() == "CPY"), &[]);
    let out = out_layout(node.strided_f32_view().filter(|_| is_known)?)?;
    let (out, input) = reshape_to_match(out, input_layout(node.source(0)?.strided_f32_view()?)?)?;
    let case = node.create_case([20, 6, 2, 1], &[([40, 3, 2, 1], VALUES), ([20, 6, 2, 1], VALUES)]);
    // SAFETY: the views describe the node's tensors, and have the same shape.
    Some(LoweredOp::new(case, move |planner| unsafe { copy(planner, out, input) }).with_in_place_sources(0..2))
}

/// Gives both views the same shape, by reshaping one that is dense.
fn reshape_to_match(out: View, input: View) -> Option<(View, View)> {
    let reshape = |view: View, ne| {
        (view.is_dense(4) && out.element_count() == input.element_count()).then(|| View::dense(view.data, 4, ne))
    };
    if out.ne == input.ne {
        return Some((out, input));
    }
    reshape(out, input.ne).map(|out| (out, input)).or_else(|| Some((out, reshape(input, out.ne)?)))
}

fn lower_concat(node: Node<'_>, layout: Layout<'_>) -> Option<LoweredOp> {
    let concat_dim = usize::try_from(node.integer_parameter(0))
        .ok()
        .filter(|&concat_dim| concat_dim < 4 && node.has_only(2, &[0]))?;
    let (out, first, second) =
        (layout(node.f32_view()?)?, node.source(0)?.strided_f32_view()?, node.source(1)?.strided_f32_view()?);
    let is_supported = (0..4).all(|dim| match dim == concat_dim {
        true => first.ne[dim] + second.ne[dim] == out.ne[dim],
        false => first.ne[dim] == out.ne[dim] && second.ne[dim] == out.ne[dim],
    });
    let second_out = View {
        data: out.data.wrapping_add(first.ne[concat_dim] * out.nb[concat_dim]),
        ..out.with_floats(second.ne, out.nb)
    };
    // SAFETY: the views describe the node's tensors, and both destinations lie inside `out`.
    let add_tasks = move |planner: &mut Planner| unsafe {
        copy(planner, out.with_floats(first.ne, out.nb), first);
        copy(planner, second_out, second);
    };
    let get_shape = |size: usize| std::array::from_fn(|dim| if dim == concat_dim { size } else { 5 - dim });
    let case = node.create_case(get_shape(7), &[(get_shape(3), VALUES), (get_shape(4), VALUES)]);
    is_supported.then(|| LoweredOp::new(case, add_tasks))
}

fn lower_convolution(node: Node<'_>, layout: Layout<'_>) -> Option<LoweredOp> {
    let (out, input, weights) = (node.f32_view()?, layout(node.source(0)?.f32_view()?)?, node.source(1)?.f32_view()?);
    let [channel_count, token_count, sequence_count, ne3] = out.ne;
    let is_supported = node.has_only(2, &[])
        && (ne3 == 1 && channel_count.is_multiple_of(16))
        && input.ne == [token_count + TAP_COUNT - 1, channel_count, sequence_count, 1]
        && (weights.ne == [TAP_COUNT, channel_count, 1, 1] && weights.is_dense(4));
    let inputs = [([TAP_COUNT + 2, 32, 2, 1], VALUES), ([TAP_COUNT, 32, 1, 1], VALUES)];
    // SAFETY: the views describe the node's tensors, and their shapes are checked here.
    let add_tasks = move |planner: &mut Planner| unsafe { convolve(planner, out, input, weights) };
    is_supported.then(|| LoweredOp::new(node.create_case([32, 3, 2, 1], &inputs), add_tasks))
}

/// The index of each row of `rows` in `table`. The two may differ only in dimension 1.
fn get_indices(node: Node<'_>, rows: &View, table: &View) -> Option<Indices> {
    let source = node.source(1).filter(|source| matches!(source.type_name(), "i32" | "i64"))?;
    let view = source.view().filter(|_| (rows.ne[0], &rows.ne[2..]) == (table.ne[0], &table.ne[2..]))?;
    Indices::new(view, view.nb[0], rows.ne)
}

/// The output, the table and the indices.
pub(in crate::ggml) fn get_gather_operands(node: Node<'_>) -> Option<(View, View, Indices)> {
    let (out, table) = (node.f32_view().filter(|_| node.has_only(2, &[]))?, node.source(0)?.f32_view()?);
    Some((out, table, get_indices(node, &out, &table)?))
}

/// `GET_ROWS` of ternary weights.
fn lower_weight_gather(node: Node<'_>) -> Option<LoweredOp> {
    let (out, weights) = (node.f32_view().filter(|_| node.has_only(2, &[]))?, node.source(0)?);
    let (format, _) = weights.ternary_type()?.pairing.ok()?;
    let (layout, table) = get_fastest_view(weights, weights.view()?);
    let op = WeightGather {
        engine: Engine::default(),
        format,
        layout,
        table,
        indices: get_indices(node, &out, &table)?,
        out,
    };
    let is_aligned = (out.data.addr() | out.nb[1] | out.nb[2] | out.nb[3]).is_multiple_of(align_of::<f32>());
    let case = node.create_case([256, 3, 2, 1], &[([256, 5, 2, 1], VALUES), ROW_INDICES]);
    // SAFETY: the views describe the node's tensors or the table's copy, and `get_indices` has checked their shapes.
    is_aligned.then(|| LoweredOp::new(case, move |planner| unsafe { op.plan(planner) }))
}

fn lower_set_rows(node: Node<'_>) -> Option<LoweredOp> {
    // The third source is the table itself.
    let (table, input) = (node.view().filter(|_| node.has_only(3, &[]))?, node.source(0)?.f32_view()?);
    // SAFETY: the host has the type of a live tensor.
    let convert = unsafe { (*(node.host().types.ggml_get_type_traits_cpu)(node.tensor().type_id)).from_float }?;
    let indices = get_indices(node, &input, &table)?;
    // Every type's block length divides 256.
    let table_shape = [256, 5, 2, 1];
    let case = node.create_case(table_shape, &[([256, 3, 2, 1], VALUES), ROW_INDICES, (table_shape, VALUES)]);
    // SAFETY: the views describe the node's tensors, `get_indices` has checked their shapes, and `convert` is the host's
    // conversion to the table's type.
    let add_tasks = move |planner: &mut Planner| unsafe { scatter(planner, table, input, indices, convert) };
    Some(LoweredOp::new(case, add_tasks).with_in_place_sources(2..3))
}
