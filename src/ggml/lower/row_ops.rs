//! The ops that compute each output row from the same row of their sources.

use crate::ggml::case::{Fill, Input, ValidationCase};
use crate::ggml::lowered_op::LoweredOp;
use crate::ggml::node::Node;
use crate::op::View;
use crate::op::layer::{Elementwise, MAX_SORT_LENGTH, RowOp};
use crate::op::schedule::Planner;

/// The indices of a GLU's parameters.
const IS_SWAPPED: usize = 1;
const LIMIT: usize = 3;

/// The first input of every validation case. Its rows end in a partial vector, and have an L2 norm near 14.5.
const CASE_SHAPE: [usize; 4] = [40, 3, 2, 1];
const CASE_INPUT: Input = (CASE_SHAPE, Fill::Uniform(-4.0, 4.0));

pub(super) fn lower(node: Node<'_>) -> Option<LoweredOp> {
    let (first, second) = (node.float_parameter(0), node.float_parameter(1));
    let accepts = |source_count, parameters: &[usize]| node.has_only(source_count, parameters).then_some(());
    match node.op() {
        "ADD" => accepts(2, &[]).and(lower_binary(node, Elementwise::Add)),
        "MUL" => accepts(2, &[]).and(lower_binary(node, Elementwise::Multiply)),
        "DIV" => accepts(2, &[]).and(lower_binary(node, Elementwise::Divide)),
        "SCALE" => accepts(1, &[0, 1]).and(lower_unary(node, Elementwise::Scale { factor: first, bias: second })),
        "CLAMP" => accepts(1, &[0, 1]).and(lower_unary(node, Elementwise::Clamp { low: first, high: second })),
        "FILL" => accepts(1, &[0]).and(lower_unary(node, Elementwise::Fill { value: first })),
        // The first parameter of these identifies the function.
        "SIGMOID" => accepts(1, &[0]).and(lower_unary(node, Elementwise::Sigmoid)),
        "SILU" => accepts(1, &[0]).and(lower_unary(node, Elementwise::Silu)),
        "SOFTPLUS" => accepts(1, &[0]).and(lower_unary(node, Elementwise::Softplus)),
        "SWIGLU" => accepts(2, &[0, IS_SWAPPED]).and(lower_glu(node, f32::INFINITY)),
        "SWIGLU_CLAMP" => accepts(2, &[0, IS_SWAPPED, LIMIT]).and(lower_glu(node, node.float_parameter(LIMIT))),
        "RMS_NORM" => accepts(1, &[0]).and(lower_row_op(node, RowOp::RmsNorm { epsilon: first })),
        "L2_NORM" => accepts(1, &[0]).and(lower_row_op(node, RowOp::L2Norm { epsilon: first })),
        "SOFT_MAX" => accepts(1, &[0]).and(lower_row_op(node, RowOp::SoftMax { scale: first })),
        "SUM_ROWS" => accepts(1, &[]).and(lower_row_op(node, RowOp::Sum)),
        "ARGSORT" if matches!(node.integer_parameter(0), 0 | 1) => {
            accepts(1, &[0]).and(lower_row_op(node, RowOp::Sort { is_descending: node.integer_parameter(0) == 1 }))
        }
        _ => None,
    }
}

fn lower_elementwise(node: Node<'_>, function: Elementwise, a: View, b: View) -> Option<LoweredOp> {
    let out = node.f32_view().filter(|out| out.ne == a.ne)?;
    let b = b.broadcast(out.ne).filter(|b| [1, out.ne[0]].contains(&b.ne[0]))?;
    // SAFETY: the views describe the node's tensors, and their shapes are checked here.
    let add_tasks = move |planner: &mut Planner| unsafe { function.plan(planner, out, a, b) };
    Some(LoweredOp::new(create_elementwise_case(node, function), add_tasks).with_in_place_sources(0..2))
}

fn lower_unary(node: Node<'_>, function: Elementwise) -> Option<LoweredOp> {
    let input = node.source(0)?.f32_view()?;
    lower_elementwise(node, function, input, input)
}

fn lower_binary(node: Node<'_>, function: Elementwise) -> Option<LoweredOp> {
    lower_elementwise(node, function, node.source(0)?.f32_view()?, node.source(1)?.f32_view()?)
}

/// With one source, each row has the gate in one half and the up projection in the other.
fn lower_glu(node: Node<'_>, limit: f32) -> Option<LoweredOp> {
    let function = Elementwise::SwiGlu { limit };
    if node.source(1).is_some() {
        return lower_binary(node, function);
    }
    let input = node.source(0)?.f32_view()?;
    let first_half = input.with_floats([input.ne[0] / 2, input.ne[1], input.ne[2], input.ne[3]], input.nb);
    let second_half = View { data: first_half.data.wrapping_add(first_half.row_bytes), ..first_half };
    let (gate, up) =
        if node.integer_parameter(IS_SWAPPED) == 0 { (first_half, second_half) } else { (second_half, first_half) };
    lower_elementwise(node, function, gate, up)
}

fn lower_row_op(node: Node<'_>, function: RowOp) -> Option<LoweredOp> {
    let input = node.source(0)?.f32_view()?;
    let out = match function {
        RowOp::Sort { .. } => node.typed_view("i32").filter(|_| input.ne[0] <= MAX_SORT_LENGTH)?,
        _ => node.f32_view()?,
    };
    let is_supported =
        out.ne[1..] == input.ne[1..] && out.ne[0] == if function == RowOp::Sum { 1 } else { input.ne[0] };
    // SAFETY: the views describe the node's tensors, and their shapes are checked here.
    let add_tasks = move |planner: &mut Planner| unsafe { function.plan(planner, out, input) };
    is_supported.then(|| LoweredOp::new(create_row_op_case(node, function), add_tasks).with_in_place_sources(0..1))
}

fn create_elementwise_case(node: Node<'_>, function: Elementwise) -> ValidationCase {
    let [row_length, row_count, matrix_count, _] = CASE_SHAPE;
    if let Elementwise::SwiGlu { .. } = function {
        let output_length = if node.source(1).is_some() { row_length } else { row_length / 2 };
        let case = node.create_case([output_length, row_count, matrix_count, 1], &[CASE_INPUT; 2]);
        return case.with_floats(&[(LIMIT, 2.0)]);
    }
    let case = node.create_case(CASE_SHAPE, &[CASE_INPUT, ([row_length, 1, matrix_count, 1], Fill::Uniform(0.5, 2.0))]);
    match function {
        Elementwise::Scale { .. } | Elementwise::Clamp { .. } => case.with_floats(&[(0, -1.5), (1, 2.5)]),
        Elementwise::Fill { .. } => case.with_floats(&[(0, -1.5)]),
        _ => case,
    }
}

fn create_row_op_case(node: Node<'_>, function: RowOp) -> ValidationCase {
    let [row_length, row_count, matrix_count, _] = CASE_SHAPE;
    let output_length = if function == RowOp::Sum { 1 } else { row_length };
    let case = node.create_case([output_length, row_count, matrix_count, 1], &[CASE_INPUT]);
    match function {
        RowOp::RmsNorm { .. } | RowOp::SoftMax { .. } => case.with_floats(&[(0, 0.75)]),
        // Epsilon is a lower bound on the norm, so it must exceed the norm of some rows.
        RowOp::L2Norm { .. } => case.with_floats(&[(0, 14.5)]),
        _ => case,
    }
}
