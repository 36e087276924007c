//! Replaces mapped ternary weights with repacked copies, which are smaller and faster to multiply.
//!
//! The host's tensors stay valid: only their pages are released, and those come back from the file if anything reads
//! them. Both layouts give the same bits, so any tensor can stay in place.

mod convert;
mod log;
mod store;

use super::abi::{Buffers, Opaque, Status, USAGE_WEIGHTS};
use super::host::Host;
use super::node::Node;
use crate::Engine;
use crate::op::View;
use crate::op::matmul::{Repacking, WeightLayout};
use crate::system::get_free_address_space;
use crate::system::memory::{check_headroom, try_with_capacity};
use crate::system::pages::{ReadOnlyMappings, get_available_bytes, is_locked};
use log::{InPlaceReason, log_in_place};
use std::cell::Cell;
pub(super) use store::get_generation;
use store::{BufferRecord, TensorRecord, get_replaced_bytes};

/// A mapped file can be evicted and a copy cannot, so available memory must exceed the weights by half, plus this.
const MEMORY_MARGIN_BYTES: usize = 256 << 20;
/// Copies add to the address space, which the host may need for further contexts. Under a limit, this multiple of
/// the required memory must be free.
const ADDRESS_SPACE_FACTOR: usize = 4;

thread_local! {
    /// Whether this thread has computed in place while another one repacked, which made released pages resident again.
    /// Only this thread knows when it has stopped reading them: at its next plan.
    static HAS_READ_RELEASED_PAGES: Cell<bool> = const { Cell::new(false) };
}

/// The layout and the view with which to read `weights`: its copy if there is one, and otherwise `view` itself.
pub(super) fn get_fastest_view(weights: Node<'_>, view: View) -> (WeightLayout, View) {
    let copy = find_record(weights)
        .filter(|record| (record.type_id, record.repacking.source) == (weights.tensor().type_id, view));
    copy.and_then(|record| Some(record.repacking.describe_copy(record.copy?))).unwrap_or((WeightLayout::RowMajor, view))
}

fn find_record(weights: Node<'_>) -> Option<&TensorRecord> {
    // SAFETY: a node's buffer lives as long as the node.
    unsafe { BufferRecord::find(weights.tensor().buffer)?.find_tensor(weights.tensor().data) }
}

/// Repacks those of `weights` that qualify and have not been tried yet. Returns whether it tried any.
///
/// # Safety
/// `compute_with_host` must make `host` compute its argument on `thread_count` threads.
pub(super) unsafe fn repack_weights<'a>(
    host: &'static Host,
    weights: impl Iterator<Item = Node<'a>> + Clone,
    thread_count: usize,
    compute_with_host: &mut impl FnMut(Opaque) -> Status,
) -> bool {
    let Some(mut candidates) = try_with_capacity(weights.clone().count()) else { return false };
    candidates.extend(weights.filter_map(|tensor| Some((tensor, plan_repacking(tensor)?))));
    candidates.sort_unstable_by_key(|(tensor, _)| (tensor.tensor().buffer, tensor.tensor().data));
    candidates.dedup_by_key(|(tensor, _)| tensor.tensor().data);
    let (mut has_tried, has_read_released_pages) = (false, HAS_READ_RELEASED_PAGES.take());
    for in_buffer in candidates.chunk_by(|(a, _), (b, _)| a.tensor().buffer == b.tensor().buffer) {
        if let Some(record) = BufferRecord::find(in_buffer[0].0.tensor().buffer).filter(|_| has_read_released_pages) {
            // SAFETY: the buffer of a live node is live.
            unsafe { record.release_source_pages() };
        }
        // SAFETY: the buffer of a live node is live, and `compute_with_host` is as required.
        let result = unsafe { repack_buffer(host, in_buffer, thread_count, compute_with_host) };
        has_tried |= result.inspect_err(|&reason| log_in_place(reason)).unwrap_or(false);
    }
    has_tried
}

/// Returns `None` for a tensor that is not a model's weights, or that has no repacked layout.
fn plan_repacking(weights: Node<'_>) -> Option<Repacking> {
    let (format, _) = weights.ternary_type()?.pairing.ok()?;
    let is_weights_buffer = |functions: &Buffers| {
        // SAFETY: the buffer of a live node is live.
        unsafe { (functions.ggml_backend_buffer_get_usage)(weights.tensor().buffer) == USAGE_WEIGHTS }
    };
    let is_leaf = weights.op() == "NONE" && !weights.tensor().buffer.is_null();
    if !is_leaf || !weights.host().buffers.as_ref().is_none_or(is_weights_buffer) {
        return None;
    }
    let repacking = Repacking::new(Engine::default(), format, weights.view()?);
    if repacking.is_none() && Repacking::is_supported(Engine::default()) {
        log_in_place(InPlaceReason::Shape);
    }
    repacking
}

/// Repacks `candidates`, which lie in one buffer and are sorted by address. Returns whether any was new.
///
/// # Safety
/// As for [`repack_weights`]. `candidates` must not be empty.
unsafe fn repack_buffer(
    host: &'static Host,
    candidates: &[(Node<'_>, Repacking)],
    thread_count: usize,
    compute_with_host: &mut impl FnMut(Opaque) -> Status,
) -> Result<bool, InPlaceReason> {
    let buffer = candidates[0].0.tensor().buffer;
    host.buffers.as_ref().ok_or(InPlaceReason::UnknownBuffers)?;
    let iter_new = || candidates.iter().filter(|(tensor, _)| find_record(*tensor).is_none());
    if iter_new().next().is_none() {
        return Ok(false);
    }
    check_headroom().ok_or(InPlaceReason::OutOfMemory)?;
    let mappings = ReadOnlyMappings::list().ok_or(InPlaceReason::UnknownMappings)?;
    if !iter_new().all(|(tensor, _)| mappings.contains(&tensor.bytes())) {
        return Err(InPlaceReason::NotMapped);
    }
    // SAFETY: each tensor lies in a read-only file mapping.
    if iter_new().any(|(tensor, _)| unsafe { is_locked(&tensor.bytes()) }) {
        return Err(InPlaceReason::Locked);
    }
    check_memory(&mappings)?;
    // SAFETY: `buffer` is live, and `host.buffers` is set only if the slot is known.
    let lock = match unsafe { BufferRecord::find_or_attach(buffer) } {
        Ok(record) => record.try_lock(),
        Err(true) => None,
        Err(false) => return Err(InPlaceReason::UnknownBuffers),
    };
    let Some(lock) = lock else {
        HAS_READ_RELEASED_PAGES.set(true);
        return Ok(false);
    };
    let mut tensors = try_with_capacity(candidates.len()).ok_or(InPlaceReason::OutOfMemory)?;
    tensors.extend(iter_new().map(|&(tensor, repacking)| TensorRecord {
        type_id: tensor.tensor().type_id,
        repacking,
        copy: None,
    }));
    while !tensors.is_empty() {
        // SAFETY: each tensor lies in a read-only file mapping of the locked buffer.
        tensors = unsafe { convert::convert_tensors(host, &lock, tensors, thread_count, &mut *compute_with_host) }?;
    }
    Ok(true)
}

/// Checks that every mapped file could be copied, not only the tensors at hand. A graph may use one part of a model
/// that as a whole relies on paging.
fn check_memory(mappings: &ReadOnlyMappings) -> Result<(), InPlaceReason> {
    let remaining_bytes = mappings.total_bytes().saturating_sub(get_replaced_bytes());
    let required_bytes = remaining_bytes + remaining_bytes / 2 + MEMORY_MARGIN_BYTES;
    let has_address_space =
        get_free_address_space().is_none_or(|free_bytes| free_bytes / ADDRESS_SPACE_FACTOR >= required_bytes);
    let has_memory = get_available_bytes().is_some_and(|available_bytes| available_bytes >= required_bytes);
    if has_address_space && has_memory { Ok(()) } else { Err(InPlaceReason::LowMemory) }
}
