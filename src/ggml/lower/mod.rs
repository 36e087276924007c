//! Lowers nodes to tasks. A node is lowered only if every source, parameter, type and stride is understood.

pub(super) mod attention;
pub(super) mod copy;
pub(super) mod delta_net;
mod element_scatter;
pub(super) mod matmul;
mod rope;
mod row_ops;

use super::abi::SOURCES;
pub(super) use super::lowered_op::{LoweredOp, Lowering};
use super::node::Node;
use super::report::{FallbackReason, OpCategory};
use crate::op::overlap;

/// Whether [`lower_node`] accepts some form of the op named `op_name`.
pub(super) fn is_implemented(op_name: &str) -> bool {
    const OP_NAMES: &str = "ADD ARGSORT CLAMP CONCAT CONT CPY DIV FILL FLASH_ATTN_EXT GATED_DELTA_NET \
        GATED_DELTA_NET_TREE GET_ROWS L2_NORM MUL MUL_MAT MUL_MAT_ID RMS_NORM ROPE SCALE SET_ROWS SIGMOID SILU \
        SOFTPLUS SOFT_MAX SSM_CONV SUM_ROWS SWIGLU SWIGLU_CLAMP";
    OP_NAMES.split(' ').any(|name| name == op_name)
}

pub(super) fn lower_node(node: Node<'_>) -> Lowering {
    let lowering = match node.op() {
        "MUL_MAT" | "MUL_MAT_ID" => matmul::lower(node)?,
        "FLASH_ATTN_EXT" => attention::lower(node).map_err(|reason| (OpCategory::Attention, reason)),
        "GATED_DELTA_NET" | "GATED_DELTA_NET_TREE" => Ok(delta_net::lower(node)?),
        "ROPE" => Ok(rope::lower(node)?),
        "SET_ROWS" if element_scatter::is_supported(node) => Ok(element_scatter::lower(node)?),
        "CPY" | "CONT" | "CONCAT" | "GET_ROWS" | "SET_ROWS" | "SSM_CONV" => Ok(copy::lower(node, &Some)?),
        _ => Ok(row_ops::lower(node)?),
    };
    Some(lowering.and_then(|op| match has_unsupported_overlap(node, &op) {
        true => Err((op.category, FallbackReason::Overlap)),
        false => Ok(op),
    }))
}

/// Whether the result could depend on the order in which elements are computed, which differs from the host's.
fn has_unsupported_overlap(node: Node<'_>, op: &LoweredOp) -> bool {
    let output_bytes = node.bytes();
    let is_unsupported = |index: usize| {
        node.source(index).is_some_and(|source| {
            let is_in_place = op.in_place_sources.contains(&index) && node.has_same_elements(source);
            !is_in_place && overlap(&source.bytes(), &output_bytes)
        })
    };
    node.overlaps_itself() || (0..SOURCES).any(is_unsupported)
}
