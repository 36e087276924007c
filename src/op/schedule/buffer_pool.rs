//! The buffers that plans share, one of each kind.

use super::index_error::{IndexError, IndexErrorSlot};
use crate::op::CACHE_LINE;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BufferKind {
    /// Per-thread scratch.
    Scratch,
    PackedActivations,
    /// Attention's partial results.
    Partials,
    /// The address of each sequence's delta-net state.
    States,
    /// RoPE's sines and cosines.
    Angles,
    /// An expert matmul's outputs, sorted by expert. Buffers are used round-robin, so adjacent ops can share a phase.
    Routes(usize),
    /// A small result that is computed while its destination is still in use. These are used round-robin too.
    Temporary(usize),
}

const ROUND_ROBIN_COUNT: usize = 4;
const BUFFER_COUNT: usize = 5 + 2 * ROUND_ROBIN_COUNT;

impl BufferKind {
    fn index(self) -> usize {
        match self {
            Self::Scratch => 0,
            Self::PackedActivations => 1,
            Self::Partials => 2,
            Self::States => 3,
            Self::Angles => 4,
            Self::Routes(serial) => 5 + serial % ROUND_ROBIN_COUNT,
            Self::Temporary(serial) => 5 + ROUND_ROBIN_COUNT + serial % ROUND_ROBIN_COUNT,
        }
    }
}

#[derive(Default)]
pub(crate) struct BufferPool {
    /// Only their spare capacity is used, so untouched pages are never committed.
    buffers: [Vec<u8>; BUFFER_COUNT],
    required_bytes: [usize; BUFFER_COUNT],
    pub(super) index_error: Arc<IndexErrorSlot>,
}

impl BufferPool {
    /// Returns a buffer aligned to a cache line. It holds `bytes` bytes only if [`Self::needs_growth`] is then false.
    pub(super) fn request(&mut self, kind: BufferKind, bytes: usize) -> *mut u8 {
        let required_bytes = &mut self.required_bytes[kind.index()];
        *required_bytes = bytes.saturating_add(CACHE_LINE).max(*required_bytes);
        let start = self.buffers[kind.index()].as_mut_ptr();
        start.wrapping_add(start.addr().wrapping_neg() % CACHE_LINE)
    }

    pub(super) fn needs_growth(&self) -> bool {
        self.buffers.iter().zip(self.required_bytes).any(|(buffer, required_bytes)| buffer.capacity() < required_bytes)
    }

    /// Reallocates the buffers that are too small, which invalidates every plan. Returns false if that fails.
    pub(super) fn grow(&mut self) -> bool {
        let requests = self.buffers.iter_mut().zip(std::mem::take(&mut self.required_bytes));
        requests.filter(|(buffer, bytes)| buffer.capacity() < *bytes).all(|(buffer, bytes)| {
            *buffer = Vec::new();
            // The extra quarter amortizes a context that grows gradually.
            buffer.try_reserve_exact(bytes.saturating_add(bytes / 4)).is_ok()
        })
    }

    pub fn allocated_bytes(&self) -> usize {
        self.buffers.iter().map(Vec::capacity).sum()
    }

    /// Removes and returns the first out-of-range index that a task has reported.
    pub fn take_index_error(&mut self) -> Option<IndexError> {
        self.index_error.take()
    }
}
