//! The two kinds of task, and the partitioning of a range into chunks.

use super::access::Access;
use std::ops::Range;

/// Computes a range of rows.
pub(crate) type RowKernel = Box<dyn Fn(Range<usize>) + Sync>;
/// Computes the chunk with the given index, using the calling thread's scratch.
pub(crate) type ChunkKernel = Box<dyn Fn(usize, *mut u8) + Sync>;

/// Work on rows that are independent of one another.
pub(crate) struct RowTask {
    pub rows: usize,
    /// The estimated nanoseconds for all rows on one thread.
    pub cost: f32,
    pub accesses: Vec<Access>,
    /// Called only by `Phase::work`, with disjoint ranges that cover `0..rows`.
    pub run: RowKernel,
}

/// Chunks that any threads may compute in any order.
pub(crate) struct ParallelTask {
    pub chunk_count: usize,
    /// The address at which an earlier phase stores the actual chunk count, if `chunk_count` is only an estimate.
    pub dynamic_chunk_count: Option<*const usize>,
    pub scratch_bytes: usize,
    pub accesses: Vec<Access>,
    /// Called only by `Phase::work`, once for each chunk, with `scratch_bytes` bytes aligned to a cache line.
    pub run: ChunkKernel,
}

impl ParallelTask {
    /// # Safety
    /// The buffer pool must be live, and the phase that stores `dynamic_chunk_count` complete.
    pub(super) unsafe fn get_chunk_count(&self) -> usize {
        // SAFETY: `count` points into the buffer pool, where an earlier phase has stored it.
        self.dynamic_chunk_count.map_or(self.chunk_count, |count| unsafe { count.read() })
    }
}

/// A raw pointer that a task may share with the threads that run it.
pub(crate) struct SharedPtr<T>(*mut T);

impl<T> Clone for SharedPtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for SharedPtr<T> {}

// SAFETY: the wrapper only exposes the address. Dereferencing it is unsafe, and the planner orders the accesses that
// tasks declare.
unsafe impl<T> Sync for SharedPtr<T> {}

impl<T> SharedPtr<T> {
    pub fn new(pointer: *mut T) -> Self {
        Self(pointer)
    }

    pub fn as_ptr(&self) -> *mut T {
        self.0
    }
}

/// Returns chunk `index` of `0..total`, split as evenly as possible into `chunk_count` chunks whose boundaries are
/// multiples of `granularity`.
pub(crate) fn chunk_range(total: usize, granularity: usize, chunk_count: usize, index: usize) -> Range<usize> {
    let unit_count = total.div_ceil(granularity);
    let boundary = |index: usize| {
        ((unit_count / chunk_count * index + (unit_count % chunk_count).min(index)) * granularity).min(total)
    };
    boundary(index)..boundary(index + 1)
}
