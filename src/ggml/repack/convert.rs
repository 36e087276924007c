//! Writes the copies of some tensors on the host's threads, and releases the source pages as it goes.

use super::log::{InPlaceReason, log_in_place};
use super::store::{BufferLock, TensorRecord};
use crate::ggml::abi::{Opaque, Status};
use crate::ggml::host::Host;
use crate::ggml::report;
use crate::ggml::rewritten::RewrittenGraph;
use crate::op::CACHE_LINE;
use crate::op::matmul::RepackError;
use crate::op::schedule::{BufferPool, ParallelTask, Planner, SharedPtr};
use crate::system::memory::try_with_capacity;
use crate::system::pages::{Pages, release_file_pages};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

/// The state of one tensor while it is converted.
struct Conversion {
    tensor: TensorRecord,
    /// The offset of its copy in the allocation.
    offset: usize,
    /// The index of its first chunk among those of all tensors.
    first_chunk: usize,
    /// The number of threads that own a fixed part of its rows. It is 1 without NUMA.
    owner_count: usize,
    has_code_3: AtomicBool,
    has_unequal_scales: AtomicBool,
}

impl Conversion {
    fn has_failed(&self) -> bool {
        self.has_code_3.load(Relaxed) || self.has_unequal_scales.load(Relaxed)
    }
}

/// Converts chunk `chunk_index` of all `conversions`.
///
/// # Safety
/// Each source must lie in a live, read-only file mapping. `copies` must be valid for writes of every conversion's
/// copy. `chunk_index` must be below the total chunk count, and used by this thread only.
unsafe fn convert_chunk(conversions: &[Conversion], copies: *mut u8, chunk_index: usize) {
    let conversion = &conversions[conversions.partition_point(|conversion| conversion.first_chunk <= chunk_index) - 1];
    if conversion.has_failed() {
        return;
    }
    // SAFETY: the chunk belongs to this conversion, whose copy starts at `offset`.
    unsafe {
        match conversion.tensor.repacking.convert_chunk(
            chunk_index - conversion.first_chunk,
            conversion.owner_count,
            copies.add(conversion.offset),
        ) {
            Ok(source_bytes) => release_file_pages(&source_bytes),
            Err(RepackError::Code3) => conversion.has_code_3.store(true, Relaxed),
            Err(RepackError::UnequalScales) => conversion.has_unequal_scales.store(true, Relaxed),
        }
    }
}

/// Repacks `tensors`, which are sorted by address, and publishes them. Returns those that need another attempt with
/// separate scales.
///
/// # Safety
/// Each tensor must lie in a read-only file mapping, within the live buffer of `lock`. `compute_with_host` must make
/// `host` compute its argument on `thread_count` threads.
pub(super) unsafe fn convert_tensors(
    host: &'static Host,
    lock: &BufferLock,
    tensors: Vec<TensorRecord>,
    thread_count: usize,
    compute_with_host: impl FnOnce(Opaque) -> Status,
) -> Result<Vec<TensorRecord>, InPlaceReason> {
    let start = Instant::now();
    let allocate = || try_with_capacity(tensors.len()).ok_or(InPlaceReason::OutOfMemory);
    let (mut finished, mut retries) = (allocate()?, allocate()?);
    let mut conversions = try_with_capacity(tensors.len()).ok_or(InPlaceReason::OutOfMemory)?;
    let (mut offset, mut chunk_count) = (0, 0);
    let owner_count = if host.is_numa() { thread_count.max(1) } else { 1 };
    for tensor in tensors {
        let (repacking, first_chunk) = (tensor.repacking, chunk_count);
        conversions.push(Conversion {
            tensor,
            offset,
            first_chunk,
            owner_count,
            has_code_3: false.into(),
            has_unequal_scales: false.into(),
        });
        offset += repacking.get_copy_bytes().next_multiple_of(CACHE_LINE);
        chunk_count += repacking.get_chunk_count(owner_count);
    }
    let pages = Pages::allocate(offset).ok_or(InPlaceReason::OutOfMemory)?;
    // A page is allocated on the node of the thread that first writes it, and a huge page would span several threads.
    #[cfg(target_os = "linux")]
    if owner_count > 1 {
        // SAFETY: `pages` is a mapping of `offset` bytes, and the advice only changes its page size.
        unsafe { libc::madvise(pages.as_ptr().cast(), offset, libc::MADV_NOHUGEPAGE) };
    }

    let (shared, conversion_count) = (SharedPtr::new(conversions.as_mut_ptr()), conversions.len());
    let copies = SharedPtr::new(pages.as_ptr());
    let mut finished_chunk_count = AtomicUsize::new(0);
    let counter = SharedPtr::new(&raw mut finished_chunk_count);
    let add_tasks = |planner: &mut Planner| {
        // SAFETY: `conversions`, `pages` and the counter outlive the graph's one run, in which each chunk goes to one
        // thread.
        let run = move |chunk_index, _| unsafe {
            convert_chunk(std::slice::from_raw_parts(shared.as_ptr(), conversion_count), copies.as_ptr(), chunk_index);
            (*counter.as_ptr()).fetch_add(1, Relaxed);
        };
        let (dynamic_chunk_count, accesses) = (None, Vec::new());
        planner.add_parallel_task(ParallelTask {
            chunk_count,
            dynamic_chunk_count,
            scratch_bytes: 0,
            accesses,
            run: Box::new(run),
        });
    };
    let mut pool = BufferPool::default();
    let graph =
        RewrittenGraph::with_tasks(host, thread_count, &mut pool, add_tasks).ok_or(InPlaceReason::OutOfMemory)?;
    // SAFETY: the graph has no node of the host's, and `pool` is its own.
    unsafe { graph.run(compute_with_host) };
    // The host polls its abort callback between nodes, so an aborted graph has usually finished the copies.
    if finished_chunk_count.into_inner() != chunk_count {
        return Err(InPlaceReason::Aborted);
    }

    for conversion in conversions {
        let (has_failed, Conversion { tensor, offset, has_code_3, .. }) = (conversion.has_failed(), conversion);
        if !has_failed {
            // SAFETY: the source is file-backed. This also covers the pages that two chunks share.
            unsafe { release_file_pages(&tensor.repacking.source.bytes()) };
            report::count_repacked_tensor(tensor.repacking.get_copy_bytes());
            finished.push(TensorRecord { copy: Some(pages.as_ptr().wrapping_add(offset)), ..tensor });
            continue;
        }
        // SAFETY: the unfinished copy is never published.
        unsafe { pages.discard(offset..offset + tensor.repacking.get_copy_bytes()) };
        if has_code_3.into_inner() {
            log_in_place(InPlaceReason::Code3);
            finished.push(tensor);
        } else {
            retries.push(TensorRecord { repacking: tensor.repacking.with_separate_scales(), ..tensor });
        }
    }
    if !finished.is_empty() {
        lock.publish(finished, pages);
    }
    report::add_repack_time(start.elapsed());
    Ok(retries)
}
