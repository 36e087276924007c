//! The work between two barriers.

use super::task::{ParallelTask, SharedPtr};
use crate::op::CACHE_LINE;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Padding between two threads' scratch. A core's hardware prefetcher runs past the end of its own scratch, and would
/// otherwise steal the next thread's cache lines.
const SCRATCH_PADDING_BYTES: usize = 8192;

/// Distributes chunk indices from 0 upwards, so that faster cores compute more chunks. It fills one cache line.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct ChunkCounter(AtomicUsize);

impl ChunkCounter {
    pub fn claim(&self) -> usize {
        self.0.fetch_add(1, Relaxed)
    }
}

pub(crate) struct Phase {
    tasks: Vec<ParallelTask>,
    /// The number of threads that can receive a chunk, and therefore need scratch.
    worker_count: usize,
    scratch_stride: usize,
    pub(super) scratch: SharedPtr<u8>,
    counter: ChunkCounter,
    /// Whether chunks are assigned round-robin, as opposed to claimed from `counter`.
    is_static: bool,
    #[cfg(feature = "simulation")]
    pub op_names: Vec<&'static str>,
}

impl Phase {
    pub(super) fn new(tasks: Vec<ParallelTask>, thread_count: usize, is_static: bool) -> Self {
        let worker_count = tasks.iter().map(|task| task.chunk_count).sum::<usize>().min(thread_count);
        let scratch_stride = match tasks.iter().map(|task| task.scratch_bytes).max().unwrap_or(0) {
            0 => 0,
            bytes => bytes.next_multiple_of(CACHE_LINE).saturating_add(SCRATCH_PADDING_BYTES),
        };
        let scratch = SharedPtr::new(std::ptr::null_mut());
        Self {
            tasks,
            worker_count,
            scratch_stride,
            scratch,
            counter: ChunkCounter::default(),
            is_static,
            #[cfg(feature = "simulation")]
            op_names: Vec::new(),
        }
    }

    #[cfg(feature = "simulation")]
    pub(super) fn with_op_names(self, op_names: Vec<&'static str>) -> Self {
        Self { op_names, ..self }
    }

    pub(super) fn total_scratch_bytes(&self) -> usize {
        self.worker_count.saturating_mul(self.scratch_stride)
    }

    /// Resets the chunk counter for another run.
    pub fn reset(&self) {
        self.counter.0.store(0, Relaxed);
    }

    /// Computes every chunk on the calling thread, and returns their durations.
    ///
    /// # Safety
    /// As for [`Self::work`] with one thread.
    #[cfg(any(feature = "cli", feature = "simulation"))]
    pub unsafe fn time_chunks(&self) -> Vec<std::time::Duration> {
        let mut durations = Vec::new();
        for task in &self.tasks {
            // SAFETY: all earlier phases are complete.
            for chunk_index in 0..unsafe { task.get_chunk_count() } {
                let start = std::time::Instant::now();
                (task.run)(chunk_index, self.scratch.as_ptr());
                durations.push(start.elapsed());
            }
        }
        durations
    }

    /// Computes the chunks that thread `thread_index` claims.
    ///
    /// # Safety
    /// Every task's views must be valid, and the buffer pool must not have grown or been dropped since planning. The
    /// phase must be new or reset, and all earlier phases complete. It must be called exactly once for each
    /// `thread_index` in `0..thread_count`.
    pub unsafe fn work(&self, thread_index: usize, thread_count: usize) {
        debug_assert!(thread_index < thread_count);
        let worker_count = self.worker_count.min(thread_count);
        if thread_index >= worker_count {
            return;
        }
        let scratch = self.scratch.as_ptr().wrapping_add(thread_index * self.scratch_stride);
        let (mut chunk_index, mut first_chunk) = (thread_index, 0);
        for (task_index, task) in self.tasks.iter().enumerate() {
            // SAFETY: all earlier phases are complete.
            let chunk_count = unsafe { task.get_chunk_count() };
            let end = first_chunk + chunk_count;
            if self.is_static {
                // Chunk `i` goes to thread `i % worker_count`, except that small tasks start on successive threads.
                let first_thread = if chunk_count < worker_count { first_chunk % worker_count } else { 0 };
                let first_index = (thread_index + worker_count - first_thread) % worker_count;
                (first_index..chunk_count).step_by(worker_count).for_each(|index| (task.run)(index, scratch));
                first_chunk = end;
                continue;
            }
            while chunk_index < end {
                (task.run)(chunk_index - first_chunk, scratch);
                // With at most one chunk per thread, skip the contended counter.
                if task_index + 1 == self.tasks.len() && end <= worker_count {
                    return;
                }
                chunk_index = worker_count + self.counter.claim();
            }
            first_chunk = end;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::{Arc, Mutex};

    #[test]
    fn a_static_phase_gives_each_chunk_to_a_fixed_thread() {
        let calls = Arc::new(Mutex::new(Vec::new()));
        let create_task = |(task_index, chunk_count)| {
            let calls = calls.clone();
            let run = Box::new(move |chunk_index, _| calls.lock().unwrap().push((task_index, chunk_index)));
            ParallelTask { chunk_count, dynamic_chunk_count: None, scratch_bytes: 0, accesses: Vec::new(), run }
        };
        let phase = Phase::new([1, 1, 6].into_iter().enumerate().map(create_task).collect(), 3, true);
        let run_thread = |thread_index| {
            // SAFETY: the tasks have no views, and each of the three threads runs once.
            unsafe { phase.work(thread_index, 3) };
            std::mem::take(&mut *calls.lock().unwrap())
        };
        let expected = [vec![(2, 2), (2, 5)], vec![(0, 0), (2, 0), (2, 3)], vec![(1, 0), (2, 1), (2, 4)]];
        assert_eq!([2, 0, 1].map(run_thread), expected);
    }
}
