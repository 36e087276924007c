//! Divides attention into passes over the cache, and each pass into chunks for the threads.

use super::kernel::{Chunk, attend_entry};
use super::merge::{Partials, merge_entry};
use super::scratch::Scratch;
use super::{Attention, MAX_HEAD_DIM};
use crate::op::BumpAllocator;
use crate::op::schedule::{Access, BufferKind, ParallelTask, Planner, RowTask, chunk_range};
use std::ops::Range;

/// With up to this many queries per GQA group, reading the cache takes longer than the arithmetic.
const MAX_MEMORY_BOUND_QUERIES: usize = 24;
/// Load balancing alone does not create chunks with fewer queries than this.
const MIN_BALANCED_QUERIES: usize = 12;
/// The memory budget for partial results. One token of 24 heads of 256 elements fills it with about 5,000 cells per
/// thread, which take far longer to read than a pass's two barriers.
pub(super) const PARTIAL_BYTES_PER_THREAD: usize = 1 << 20;

/// The number of chunks along each axis of one stream.
#[derive(Clone, Copy, Debug)]
pub(super) struct Partition {
    pub token_chunks: usize,
    pub group_chunks: usize,
    /// If it is more than 1, each KV block's result is stored in [`Partials`], and a further task merges them.
    pub kv_chunks: usize,
}

impl Attention {
    /// Enough queries to amortize packing the cache, and few enough that they and their accumulators stay in L2.
    fn max_chunk_queries(&self) -> usize {
        ((128 << 10) / (self.queries.ne[0] + self.out.ne[0])).min(384)
    }

    /// Partitions a pass of `block_count` KV blocks.
    pub(super) fn partition(&self, thread_count: usize, block_count: usize) -> Partition {
        let [_, token_count, _, stream_count] = self.queries.ne;
        let (group_count, query_count) = (self.gqa_group_count(), token_count * self.gqa_group_size());
        let (thread_count, max_queries) = (thread_count.div_ceil(stream_count), self.max_chunk_queries());
        if query_count > MAX_MEMORY_BOUND_QUERIES || self.mask.is_some_and(|mask| mask.ne[2] > 1) {
            // Each token chunk packs the cache again, so there are as few as keep the threads busy.
            let is_balanced =
                thread_count == 1 || (group_count.is_multiple_of(thread_count) && query_count < max_queries);
            let balanced_chunks = if is_balanced {
                1
            } else {
                (2 * thread_count).div_ceil(group_count).min((query_count / MIN_BALANCED_QUERIES).max(1))
            };
            let token_chunks = query_count.div_ceil(max_queries).max(balanced_chunks).min(token_count);
            let threads_per_chunk = thread_count / (token_chunks * group_count);
            let kv_chunks = if threads_per_chunk > 1 { (2 * threads_per_chunk).min(block_count) } else { 1 };
            return Partition { token_chunks, group_chunks: group_count, kv_chunks };
        }
        // A cell's KV heads are adjacent, so a chunk with all groups reads sequentially. That matters: on a Zen 5,
        // software prefetches alone reach three quarters of the bandwidth, and the hardware prefetcher adds the rest.
        let min_group_chunks = group_count.div_ceil(max_queries / query_count);
        if thread_count == 1 || (block_count < 4 * thread_count && group_count >= thread_count) {
            return Partition { token_chunks: 1, group_chunks: min_group_chunks.max(thread_count), kv_chunks: 1 };
        }
        let kv_chunks = block_count.min(thread_count * (block_count / (8 * thread_count)).clamp(1, 4));
        let group_chunks = thread_count.div_ceil(kv_chunks).clamp(min_group_chunks, group_count);
        Partition { token_chunks: 1, group_chunks, kv_chunks }
    }

    pub(super) fn count_chunks(&self, partition: Partition) -> usize {
        self.queries.ne[3] * partition.token_chunks * partition.group_chunks * partition.kv_chunks
    }

    /// Chunk `index` of `pass`. Later tokens come first, because a causal mask gives them more work.
    pub(super) fn get_chunk(&self, partition: Partition, pass: &Range<usize>, index: usize) -> Chunk {
        let Partition { token_chunks, group_chunks, kv_chunks } = partition;
        let (gqa_groups, index) =
            (chunk_range(self.gqa_group_count(), 1, group_chunks, index % group_chunks), index / group_chunks);
        let (blocks, index) = (chunk_range(pass.len(), 1, kv_chunks, index % kv_chunks), index / kv_chunks);
        let (stream, index) = (index % self.queries.ne[3], index / self.queries.ne[3]);
        let tokens = chunk_range(self.queries.ne[1], 1, token_chunks, token_chunks - 1 - index);
        Chunk { stream, gqa_groups, tokens, kv_blocks: pass.start + blocks.start..pass.start + blocks.end }
    }

    /// Divides the KV blocks into passes whose partial results fit `budget_per_thread` bytes for each thread. A pass
    /// exceeds the budget only to give each thread a KV block. The first pass is the longest.
    pub(super) fn split_into_passes(&self, thread_count: usize, budget_per_thread: usize) -> Vec<Range<usize>> {
        let block_count = self.kv_block_count();
        let kv_chunk_count = self.partition(thread_count, block_count).kv_chunks;
        let budget_blocks = budget_per_thread.saturating_mul(thread_count) / Partials::slot_bytes(&self.out);
        // Passes are multiples of `granularity` blocks, so that their chunks have equal sizes.
        let granularity = kv_chunk_count.min(thread_count.div_ceil(self.queries.ne[3]));
        let pass_count = if kv_chunk_count == 1 || block_count <= budget_blocks {
            1
        } else {
            block_count.div_ceil((budget_blocks / granularity).max(1) * granularity)
        };
        (0..pass_count).map(|index| chunk_range(block_count, granularity, pass_count, index)).collect()
    }

    /// Adds the tasks that compute `self.out`.
    ///
    /// # Safety
    /// The views must have the shapes that their fields document, with no empty dimension and head dimensions of at
    /// most `MAX_HEAD_DIM`. Whenever the plan runs, `out` must be valid for writes and the others for reads.
    pub unsafe fn plan(self, planner: &mut Planner) {
        // SAFETY: `plan_with_budget` has this function's preconditions on the views of `self`.
        unsafe { self.plan_with_budget(planner, PARTIAL_BYTES_PER_THREAD) }
    }

    /// [`Self::plan`] with `budget_per_thread` bytes for partial results.
    ///
    /// # Safety
    /// The views of `self` must meet the preconditions of [`Self::plan`].
    pub(super) unsafe fn plan_with_budget(self, planner: &mut Planner, budget_per_thread: usize) {
        debug_assert!(self.out.element_count() > 0 && self.cell_count() > 0);
        debug_assert!(self.queries.ne[0] == self.keys.view.ne[0] && self.out.ne[0] == self.values.view.ne[0]);
        debug_assert!(self.queries.ne[0].max(self.out.ne[0]) <= MAX_HEAD_DIM);
        debug_assert!(
            !self.has_transposed_values || (self.cache_rows.is_none() && !self.values.data_type.is_quantized())
        );
        let passes = self.split_into_passes(planner.threads, budget_per_thread);
        let is_split = self.partition(planner.threads, self.kv_block_count()).kv_chunks > 1;
        let slot_count = 1 + passes[0].len();
        let buffer =
            is_split.then(|| planner.buffer(BufferKind::Partials, slot_count * Partials::slot_bytes(&self.out)));
        for pass in passes {
            let partials = buffer.map(|buffer| Partials::new(buffer, &self.out, slot_count, &pass));
            // SAFETY: the views of `self` are valid, and `buffer` has a slot for each block of `pass`.
            unsafe { self.plan_pass(planner, pass, partials) };
        }
    }

    /// Adds the task that computes the KV blocks of `pass`, and with `partials` the task that merges them.
    ///
    /// # Safety
    /// The views of `self` must meet the preconditions of [`Self::plan`]. `partials` must cover `pass`, and the earlier
    /// passes must be planned on the same buffer. Without `partials`, `pass` must be all blocks in one KV chunk.
    unsafe fn plan_pass(self, planner: &mut Planner, pass: Range<usize>, partials: Option<Partials>) {
        let (partition, block_count) = (self.partition(planner.threads, pass.len()), pass.len());
        let is_last_pass = pass.end == self.kv_block_count();
        debug_assert!(partials.is_some() || (block_count == self.kv_block_count() && partition.kv_chunks == 1));
        let token_count = self.queries.ne[1].div_ceil(partition.token_chunks);
        let group_count = self.gqa_group_count().div_ceil(partition.group_chunks);
        let output = Access::anywhere(partials.map_or(self.out, |partials| partials.view).bytes()).writing();

        let (attend, report_index_error) = (
            attend_entry(planner.isa),
            planner.index_error_reporter("cache row index", "row count", self.keys.view.ne[1]),
        );
        let run = move |index, scratch| {
            // SAFETY: `planner.isa` is supported, the views of `self` are valid, and `partials` covers `pass`.
            // `scratch` is sized for `token_count` tokens of `group_count` groups, which no chunk exceeds.
            if let Err(row) = unsafe { attend(&self, &self.get_chunk(partition, &pass, index), partials, scratch) } {
                report_index_error(row as i64);
            }
        };
        planner.add_parallel_task(ParallelTask {
            chunk_count: self.count_chunks(partition),
            dynamic_chunk_count: None,
            scratch_bytes: BumpAllocator::measure(|allocator| {
                Scratch::allocate(allocator, &self, token_count, group_count)
            }),
            accesses: self.iter_inputs().map(|view| Access::anywhere(view.bytes())).chain([output]).collect(),
            run: Box::new(run),
        });

        let Some(partials) = partials else { return };
        let merge = merge_entry(planner.isa);
        let sinks = self.sinks.map(|sinks| Access::anywhere(sinks.bytes()));
        let output = Access::by_row(if is_last_pass { &self.out } else { &partials.view }).writing();
        planner.add_row_task(RowTask {
            rows: self.out.row_count(),
            cost: 0.1 * (self.out.element_count() * block_count) as f32,
            accesses: [Access::by_row(&partials.view), output].into_iter().chain(sinks).collect(),
            // SAFETY: `planner.isa` is supported and `rows` are rows of `self.out`. The task above wrote the blocks'
            // slots of `partials`, and the previous pass wrote slot 0.
            run: Box::new(move |rows| unsafe { merge(&self, &partials, is_last_pass, rows) }),
        });
    }
}
