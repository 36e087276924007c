//! Hosts can change what an op means. So Ternel handles a form of an op only after it has matched the host on a
//! [`ValidationCase`]. The graph's own data and sizes play no part, so the result depends on the host alone.

use super::case::ValidationCase;
use super::comparison::{Failure, matches_host};
use super::host::Host;
use super::lower::{LoweredOp, lower_node};
use super::node::Node;
use super::patterns::apply_patterns;

/// [`matches_host`] for a case whose nodes are lowered as those of a real graph are.
pub(super) fn is_validated(host: &'static Host, node: Node<'_>, case: ValidationCase) -> Option<bool> {
    matches_host(host, node, case, lower_case)
}

fn lower_case(nodes: &[Node<'_>]) -> Result<Vec<LoweredOp>, Failure> {
    let mut ops: Vec<_> = nodes.iter().map(|&node| lower_node(node)?.ok()).collect();
    apply_patterns(nodes, &mut ops).ok_or(Failure::OutOfMemory)?;
    ops.into_iter().collect::<Option<_>>().ok_or(Failure::Mismatch)
}
