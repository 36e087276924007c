//! What all patterns share: their result, and the proof that a tensor has no other reader.

use crate::ggml::abi::FLAG_OUTPUT;
use crate::ggml::lower::LoweredOp;
use crate::ggml::node::Node;
use crate::op::overlap;

/// The number of later nodes that a search inspects, which keeps planning time linear.
const MAX_LOOKAHEAD: usize = 256;

/// Node indices, each with the op that replaces the node's own.
pub(super) type Replacements = Vec<(usize, LoweredOp)>;

/// The indices of the nodes that read node `index`, or `None` unless it is certain that there are no others.
///
/// The graph may be a split of a larger one, so reaching its end proves nothing. But if a later node that is not a view
/// of the tensor overwrites any of its bytes, ggml's allocator considered it dead.
pub(super) fn find_all_readers(nodes: &[Node<'_>], index: usize) -> Option<Vec<usize>> {
    let (tensor, bytes, mut readers) = (nodes[index].tensor(), nodes[index].bytes(), Vec::new());
    if tensor.flags & FLAG_OUTPUT != 0 || !tensor.view_src.is_null() {
        return None;
    }
    for (later_index, node) in nodes.iter().enumerate().skip(index + 1).take(MAX_LOOKAHEAD) {
        if node.sources().any(|source| overlap(&source.bytes(), &bytes)) {
            readers.push(later_index);
        }
        if overlap(&node.bytes(), &bytes) {
            return (!std::ptr::eq(node.tensor().view_src, tensor)).then_some(readers);
        }
    }
    None
}
