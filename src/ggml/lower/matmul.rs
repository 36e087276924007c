//! `MUL_MAT` and `MUL_MAT_ID`: ternary weights with optional scales, float weights with few rows, and the Hadamard
//! rotation.

use crate::ggml::abi::TYPE_F32;
use crate::ggml::case::{Fill, ValidationCase};
use crate::ggml::lowered_op::{LoweredOp, Lowering, require};
use crate::ggml::node::{Node, divides};
use crate::ggml::repack::get_fastest_view;
use crate::ggml::report::{FallbackReason, OpCategory};
use crate::ggml::types::TernaryType;
use crate::op::DataType;
use crate::op::float_matmul::{self, FloatMatmul};
use crate::op::layer::RowOp;
use crate::op::matmul::{BatchedMatmul, MatmulConfig};
use crate::op::output_scale::OutputScale;
use crate::op::schedule::Planner;
use crate::{Activation, Engine, Format};

const VALUES: Fill = Fill::Uniform(-1.0, 1.0);

/// The indices of the parameters.
const ACCUMULATOR_PRECISION: usize = 0;
const HINT: usize = 1;
const INPUT_PRECISION: usize = 3;

const HADAMARD: i32 = 1;
/// `ggml_prec`. Ternel's F32 accumulators satisfy any of the first four.
const PRECISIONS: [i32; 6] = [DEFAULT, F32, BF16, F16, Q8, Q4];
const DEFAULT: i32 = 0;
const F32: i32 = 10;
const BF16: i32 = 15;
const F16: i32 = 20;
const Q8: i32 = 30;
const Q4: i32 = 40;

impl Node<'_> {
    fn is_routed(self) -> bool {
        self.op() == "MUL_MAT_ID"
    }

    /// The index of the source that scales the result. The next source is the input's scale, which only hosts that
    /// quantize the input to a fixed range use, and which cancels out. ggml's CPU backend ignores it.
    fn scale_index(self) -> usize {
        2 + usize::from(self.is_routed())
    }

    fn has_known_parameters(self, scale_count: usize, hint: i32, input_precisions: &[i32]) -> bool {
        self.has_only(self.scale_index() + scale_count, &[ACCUMULATOR_PRECISION, HINT, INPUT_PRECISION])
            && [DEFAULT, F32, BF16, F16].contains(&self.integer_parameter(ACCUMULATOR_PRECISION))
            && self.integer_parameter(HINT) == hint
            && input_precisions.contains(&self.integer_parameter(INPUT_PRECISION))
    }
}

pub(super) fn lower(node: Node<'_>) -> Lowering {
    match node.ternary_weight_type() {
        Some(ternary) => {
            Some(lower_ternary(node, ternary).map_err(|reason| (OpCategory::Matmul(ternary.named), reason)))
        }
        None => lower_hadamard(node).or_else(|| lower_float(node)).map(Ok),
    }
}

/// Whether `node` is a `MUL_MAT` without scales, a hint or a requested input precision.
pub(in crate::ggml) fn is_plain_matmul(node: Node<'_>) -> bool {
    node.op() == "MUL_MAT" && node.has_known_parameters(0, 0, &[DEFAULT])
}

/// The checks of a ternary matmul that do not need its tensors to be allocated.
pub(in crate::ggml) fn get_config(node: Node<'_>, ternary: TernaryType) -> Result<MatmulConfig, FallbackReason> {
    let (format, mut activation) = ternary.pairing?;
    require(node.has_known_parameters(2, 0, &[DEFAULT, Q8, Q4]), FallbackReason::UnknownOperand)?;
    let mut scales = (node.scale_index()..node.scale_index() + 2).filter_map(|index| node.source(index));
    require(scales.all(|scale| scale.tensor().type_id == TYPE_F32), FallbackReason::UnknownOperand)?;
    let input = node.source(1).ok_or(FallbackReason::Shape)?.tensor();
    let row_length = input.ne[0] as usize;
    // PrismML's fork does the same, whatever its traits say.
    if format == Format::PQ2_0 && !row_length.is_multiple_of(activation.block_length()) {
        activation = Activation::Q8_0;
    }
    require([TYPE_F32, activation.ggml_type()].contains(&input.type_id), FallbackReason::Activations)?;
    MatmulConfig::new(Engine::default(), format, activation, row_length).map_err(|_| FallbackReason::Activations)
}

fn lower_ternary(node: Node<'_>, ternary: TernaryType) -> Result<LoweredOp, FallbackReason> {
    let config = get_config(node, ternary)?;
    require(node.source(0).is_some_and(Node::has_standard_layout), FallbackReason::Repacked)?;
    let mut op = get_operands(node, config).ok_or(FallbackReason::Shape)?;
    (op.config.layout, op.weights) = get_fastest_view(node.source(0).ok_or(FallbackReason::Shape)?, op.weights);
    let get_scale = |source: Node<'_>| {
        let experts = op.ids.map(|ids| (ids, op.weights.ne[2]));
        source.f32_view().and_then(|scales| OutputScale::new(op.out, scales, experts)).ok_or(FallbackReason::Shape)
    };
    let scale = node.source(node.scale_index()).map(get_scale).transpose()?;
    // SAFETY: the views describe the node's tensors, and `get_operands` has checked their shapes.
    let add_tasks = move |planner: &mut Planner| unsafe {
        op.plan(planner);
        if let Some(scale) = scale {
            scale.plan(planner);
        }
    };
    let case = create_ternary_case(node, config, scale);
    Ok(LoweredOp { category: OpCategory::Matmul(config.format), ..LoweredOp::new(case, add_tasks) })
}

fn get_operands(node: Node<'_>, config: MatmulConfig) -> Option<BatchedMatmul> {
    let (weights, input, out) = (node.source(0)?.view()?, node.source(1)?.view()?, node.f32_view()?);
    let ids = if node.is_routed() { Some(node.source(2)?.typed_view("i32")?) } else { None };
    let batches_match = match ids {
        None => {
            out.ne[1..] == input.ne[1..] && divides(weights.ne[2], input.ne[2]) && divides(weights.ne[3], input.ne[3])
        }
        Some(ids) => {
            ids.ne == [out.ne[1], out.ne[2], 1, 1]
                && (input.ne[2], input.ne[3], weights.ne[3], out.ne[3]) == (out.ne[2], 1, 1, 1)
                && divides(input.ne[1], out.ne[1])
        }
    };
    let (input_is_float, quantizer) =
        (node.source(1)?.f32_view().is_some(), node.host().quantizers[config.activation as usize]);
    (batches_match && (input.ne[0], out.ne[0]) == (weights.ne[0], weights.ne[1])).then_some(BatchedMatmul {
        config,
        weights,
        input,
        input_is_float,
        quantizer,
        ids,
        out,
    })
}

fn create_ternary_case(node: Node<'_>, config: MatmulConfig, scale: Option<OutputScale>) -> ValidationCase {
    // An odd block count makes PQ2_0 select the same activation format as `config`.
    let row_length = 3 * config.format.block_length().max(config.activation.block_length());
    let scale_shape = match scale.map(|scale| (scale.is_per_channel(), scale.is_per_expert())) {
        Some((true, true)) => [16, 3, 1, 1],
        Some((true, false)) => [16, 1, 1, 1],
        Some((false, true)) => [3, 1, 1, 1],
        _ => [1; 4],
    };
    let (scale, input_scale) = ((scale_shape, Fill::Uniform(2.0, 5.0)), ([1; 4], Fill::Uniform(2.0, 5.0)));
    if node.is_routed() {
        let inputs = [
            ([row_length, 16, 3, 1], VALUES),
            ([row_length, 2, 3, 1], VALUES),
            ([2, 3, 1, 1], Fill::Indices(3)),
            scale,
            input_scale,
        ];
        node.create_case([16, 2, 3, 1], &inputs)
    } else {
        node.create_case(
            [16, 3, 4, 1],
            &[([row_length, 16, 2, 1], VALUES), ([row_length, 3, 4, 1], VALUES), scale, input_scale],
        )
    }
}

/// The checks of a Hadamard rotation that do not need its tensors to be allocated.
pub(in crate::ggml) fn is_supported_hadamard(node: Node<'_>) -> bool {
    let ne = node.tensor().ne;
    node.op() == "MUL_MAT"
        && node.has_known_parameters(0, HADAMARD, &PRECISIONS)
        && node.source(1).is_some_and(|input| (input.tensor().type_id, input.tensor().ne) == (TYPE_F32, ne))
        && (ne[0] >= 16 && (ne[0] as usize).is_power_of_two())
}

fn lower_hadamard(node: Node<'_>) -> Option<LoweredOp> {
    let (out, input) = (node.f32_view().filter(|_| is_supported_hadamard(node))?, node.source(1)?.f32_view()?);
    let case = node.create_case([64, 3, 1, 1], &[([64, 64, 1, 1], Fill::Hadamard), ([64, 3, 1, 1], VALUES)]);
    // SAFETY: the views describe the node's tensors, and have the same shape, with a power of two from 16 as row length.
    let add_tasks = move |planner: &mut Planner| unsafe { RowOp::Hadamard.plan(planner, out, input) };
    Some(LoweredOp::new(case, add_tasks).with_in_place_sources(1..2))
}

/// The type of the weights, if `node` passes the checks of a float matmul that do not need its tensors to be allocated.
pub(in crate::ggml) fn get_float_weight_type(node: Node<'_>) -> Option<DataType> {
    // Only a leaf is a weight matrix. This excludes products of two activations, such as attention's.
    let weights = node.source(0).filter(|weights| node.op() == "MUL_MAT" && weights.op() == "NONE")?;
    let (input, out) = (node.source(1)?.tensor(), node.tensor());
    let (row_length, row_count) = (input.ne[0] as usize, out.ne[0] as usize);
    let is_supported = node.has_known_parameters(0, 0, &PRECISIONS)
        && (input.type_id, weights.tensor().ne) == (TYPE_F32, [input.ne[0], out.ne[0], 1, 1])
        && out.ne[1..] == input.ne[1..]
        && float_matmul::supports_shape(row_count, row_length);
    weights.data_type().filter(|data_type| is_supported && !data_type.is_quantized())
}

fn lower_float(node: Node<'_>) -> Option<LoweredOp> {
    let data_type = get_float_weight_type(node)?;
    let (weights, input, out) = (node.source(0)?.view()?, node.source(1)?.f32_view()?, node.f32_view()?);
    let op = FloatMatmul { weights, data_type, input, out };
    // Hosts round the activations to the weights' type.
    let case =
        node.create_case([16, 3, 1, 1], &[([256, 16, 1, 1], VALUES), ([256, 3, 1, 1], VALUES)]).with_tolerance(0.02);
    // SAFETY: the views describe the node's tensors, and `get_float_weight_type` has checked their shapes.
    Some(LoweredOp::new(case, move |planner| unsafe { op.plan(planner) }))
}
