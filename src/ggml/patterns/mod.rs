//! The multi-node patterns in which Ternel does not store a tensor as the host describes it, because that costs
//! more than the arithmetic. Each requires proof that no other node reads the tensor.

mod attention;
mod convolution;
mod search;
mod state_update;

use super::lower::LoweredOp;
use super::node::Node;
use super::policy::Policy;
use crate::system::memory::{AllocationMonitor, try_with_capacity};
use attention::match_attention;
use convolution::match_channels_last_convolution;
use search::Replacements;
use state_update::{match_direct_state_store, match_in_place_state_update};

/// Replaces the ops of each pattern. Attention is validated here as a whole, and the other patterns require that all
/// their nodes are lowered and validated. Returns `None` if memory is exhausted.
pub(super) fn apply_patterns(nodes: &[Node<'_>], ops: &mut [Option<LoweredOp>]) -> Option<()> {
    let (policy, allocations) = (Policy::for_nodes(nodes), AllocationMonitor::start());
    let mut is_replaced = try_with_capacity(nodes.len())?;
    is_replaced.resize(nodes.len(), false);
    for first_index in 0..nodes.len() {
        allocations.check()?;
        for (index, op) in match_attention(nodes, first_index, policy)?.into_iter().flatten() {
            (ops[index], is_replaced[index]) = (Some(op), true);
        }
        let replacements = match ops[first_index].as_ref().map(|_| nodes[first_index].op()) {
            Some("CONCAT" | "CONT") => match_channels_last_convolution(nodes, first_index),
            Some("GATED_DELTA_NET" | "GATED_DELTA_NET_TREE") => match_direct_state_store(nodes, first_index),
            Some("GET_ROWS") => match_in_place_state_update(nodes, first_index),
            _ => None,
        };
        let is_applicable =
            |found: &Replacements| found.iter().all(|&(index, _)| ops[index].is_some() && !is_replaced[index]);
        for (index, op) in replacements.filter(is_applicable).into_iter().flatten() {
            (ops[index], is_replaced[index]) = (Some(op), true);
        }
    }
    Some(())
}
