//! Stores the convolution's input channels-last.

use super::search::{Replacements, find_all_readers};
use crate::ggml::lower::copy;
use crate::ggml::node::Node;
use crate::op::{View, overlap};

/// A `CONCAT` or a `CONT` that only the convolution and copies of some time steps read. Storing it channels-last, like its
/// source and the convolution's output, avoids two transposes.
pub(super) fn match_channels_last_convolution(nodes: &[Node<'_>], index: usize) -> Option<Replacements> {
    let input = nodes[index].f32_view().filter(|input| input.is_dense(4))?;
    // A `CONT` can run in place only if it keeps the layout.
    nodes[index].sources().all(|source| !overlap(&source.bytes(), &input.bytes())).then_some(())?;
    let readers = find_all_readers(nodes, index)
        .filter(|readers| readers.iter().any(|&index| nodes[index].op() == "SSM_CONV"))?;
    // This limit bounds the memory that one match allocates.
    (readers.len() <= 16).then_some(())?;
    let [time_count, channel_count, ..] = input.ne;
    // Maps a view of any range of time steps, over all channels and sequences.
    let layout = |view: View| {
        let time = view.data.addr().checked_sub(input.data.addr()).filter(|offset| offset % 4 == 0)? / 4;
        let has_same_strides = (0..4).all(|dim| view.ne[dim] == 1 || view.nb[dim] == input.nb[dim]);
        let moved = View { data: input.data.wrapping_add(4 * time * channel_count), ..view };
        (has_same_strides && view.ne[1..] == input.ne[1..] && time + view.ne[0] <= time_count)
            .then(|| moved.with_floats(view.ne, [4 * channel_count, 4, input.nb[2], input.nb[3]]))
    };
    let reads_only_as_first = |node: Node<'_>| {
        node.op() != "CONCAT" && node.sources().skip(1).all(|source| !overlap(&source.bytes(), &input.bytes()))
    };
    readers
        .iter()
        .all(|&index| {
            reads_only_as_first(nodes[index]) && nodes[index].op() != "GET_ROWS" && nodes[index].op() != "SET_ROWS"
        })
        .then_some(())?;
    let writer = match nodes[index].op() {
        "CONT" => copy::lower_copy(nodes[index], &layout, &Some),
        _ => copy::lower(nodes[index], &layout),
    }?;
    let readers = readers.into_iter().map(|index| Some((index, copy::lower(nodes[index], &layout)?)));
    readers.chain([Some((index, writer))]).collect()
}
