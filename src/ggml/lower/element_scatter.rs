//! `SET_ROWS` with rows of one element, which writes a transposed value cache.

use crate::ggml::case::Fill;
use crate::ggml::lowered_op::LoweredOp;
use crate::ggml::node::Node;
use crate::op::attention::scatter_elements;
use crate::op::layer::Indices;
use crate::op::schedule::Planner;

/// Whether the table and the input of the `SET_ROWS` `node` are single columns of floats.
pub(super) fn is_supported(node: Node<'_>) -> bool {
    let is_column = |node: Node<'_>| matches!(node.tensor().ne, [1, _, 1, 1]);
    is_column(node)
        && node.data_type().is_some_and(|data_type| !data_type.is_quantized())
        && node.source(0).is_some_and(|input| is_column(input) && input.f32_view().is_some_and(|view| view.is_dense(4)))
}

pub(super) fn lower(node: Node<'_>) -> Option<LoweredOp> {
    // The third source is the table itself.
    let (table, input) =
        (node.view().filter(|_| is_supported(node) && node.has_only(3, &[]))?, node.source(0)?.f32_view()?);
    let indices = node.source(1).filter(|source| matches!(source.type_name(), "i32" | "i64"))?.view()?;
    let indices = Indices::new(indices, indices.nb[0], input.ne)?;
    // SAFETY: the host has the type of a live tensor.
    let convert = unsafe { (*(node.host().types.ggml_get_type_traits_cpu)(node.tensor().type_id)).from_float }?;
    let (table_shape, values) = ([1, 64, 1, 1], Fill::Uniform(-1.0, 1.0));
    let inputs = [([1, 40, 1, 1], values), ([40, 1, 1, 1], Fill::Indices(64)), (table_shape, values)];
    // SAFETY: the views describe the node's tensors, `is_supported` has checked their shapes and types, and `convert`
    // is the host's conversion to the table's type.
    let add_tasks = move |planner: &mut Planner| unsafe { scatter_elements(planner, table, input, indices, convert) };
    Some(LoweredOp::new(node.create_case(table_shape, &inputs), add_tasks).with_in_place_sources(2..3))
}
