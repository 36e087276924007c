//! Classifies, counts and logs the computed nodes that stay with the host.

use super::lower::is_implemented;
use super::node::Node;
use super::policy::has_seen_ternary_weights;
use super::report::{FallbackReason, GraphStats, OpCategory, log_fallback};

/// Counts `node`, which stays with the host, and logs the reason. `rejection` is `None` if it has no lowering.
pub(super) fn record_fallback(node: Node<'_>, rejection: Option<(OpCategory, FallbackReason)>, stats: &mut GraphStats) {
    stats.host_op_count += 1;
    let (category, reason) = rejection.unwrap_or_else(|| (OpCategory::Layers, explain_missing_lowering(node)));
    let is_supported_kind = !matches!(reason, FallbackReason::UnimplementedOp | FallbackReason::OtherWeights);
    if !category.is_enabled() || !(is_supported_kind || has_seen_ternary_weights()) {
        return;
    }
    stats.fallback_count += u64::from(is_supported_kind);
    match (category, reason) {
        // `is_validated` has logged it.
        (_, FallbackReason::ValidationFailed) => {}
        // These categories name a single op, and `HostIsFaster` applies to every layer op at once.
        (OpCategory::Matmul(_) | OpCategory::Attention, _) | (_, FallbackReason::HostIsFaster) => {
            log_fallback(category, reason)
        }
        (OpCategory::Layers, _) => {
            let type_name = node.source(0).unwrap_or(node).type_name().to_uppercase();
            log_fallback(format_args!("{} of {type_name}", node.op()), reason);
        }
    }
}

fn explain_missing_lowering(node: Node<'_>) -> FallbackReason {
    let is_other_weights = |source: Node<'_>| source.op() == "NONE" && source.ternary_type().is_none();
    if !is_implemented(node.op()) {
        FallbackReason::UnimplementedOp
    } else if (node.is_matmul() || node.op() == "GET_ROWS") && node.source(0).is_some_and(is_other_weights) {
        FallbackReason::OtherWeights
    } else {
        FallbackReason::UnsupportedForm
    }
}
