//! The matmul of a mixture of experts. A row task sorts the results by expert, and a parallel task multiplies each
//! expert's matrix with its tokens. The expert ids are known only when the plan runs.

use super::activations::ActivationRow;
use super::operands::{ChunkSize, MatmulOperands};
use super::partition::Partition;
use super::select::KernelSet;
use crate::op::schedule::{Access, ParallelTask, Planner, RowTask};
use crate::op::{BumpAllocator, View};

/// The results that one expert computes.
struct ExpertGroup {
    /// `None` for the results whose id is -1, which are zero.
    expert: Option<usize>,
    tokens: *const ActivationRow,
    partition: Partition,
    /// The index of its first chunk among those of all groups.
    first_chunk: usize,
}

#[repr(C)]
#[derive(Default)]
struct RouteCounts {
    /// It comes first, because the parallel task reads its chunk count from this address.
    chunk_count: usize,
    group_count: usize,
}

/// The results sorted by expert.
#[derive(Clone, Copy)]
struct Routes {
    counts: *mut RouteCounts,
    groups: *mut ExpertGroup,
    /// For each expert, an index into `tokens`.
    cursors: *mut usize,
    tokens: *mut ActivationRow,
}

// SAFETY: one row task writes the routes, and only later phases read them.
unsafe impl Sync for Routes {}

impl Routes {
    fn allocate(allocator: &mut BumpAllocator, operands: &MatmulOperands) -> Self {
        let (expert_count, result_count) = (operands.weights.ne[2], operands.output.row_count());
        Self {
            counts: allocator.allocate(1),
            groups: allocator.allocate((expert_count + 1).min(result_count)),
            cursors: allocator.allocate(expert_count + 1),
            tokens: allocator.allocate(result_count),
        }
    }

    /// Sorts the results by expert, and partitions each group. An id that is out of range is returned as the error,
    /// and leaves no chunks.
    ///
    /// # Safety
    /// `ids` must be valid for reads of an i32 for each row of the output, and `self` allocated for `operands`.
    unsafe fn sort(
        &self,
        operands: &MatmulOperands,
        ids: &View,
        kernels: KernelSet,
        thread_count: usize,
        is_numa: bool,
    ) -> Result<(), i32> {
        let MatmulOperands { config, weights, packed, output } = operands;
        let (expert_count, result_count) = (weights.ne[2], output.row_count());
        // SAFETY: `allocate` gave capacity for each expert and a last group without one, and for each result.
        unsafe {
            self.counts.write(RouteCounts::default());
            let get_group_index = |[slot, token, _]: [usize; 3]| match ids
                .row_ptr([token, 0, 0])
                .add(slot * ids.nb[0])
                .cast::<i32>()
                .read_unaligned()
            {
                -1 => Ok(expert_count),
                id => Some(id as usize).filter(|&expert| expert < expert_count).ok_or(id),
            };
            self.cursors.write_bytes(0, expert_count + 1);
            let cursors = std::slice::from_raw_parts_mut(self.cursors, expert_count + 1);
            for row_index in output.iter_row_indices(0..result_count) {
                cursors[get_group_index(row_index)?] += 1;
            }
            let (mut counts, mut first_token) = (RouteCounts::default(), 0);
            for (index, cursor) in cursors.iter_mut().enumerate().filter(|(_, count)| **count > 0) {
                let token_count = std::mem::replace(cursor, first_token);
                // A small group is one chunk, except for the last few, which are divided to balance the threads.
                let is_among_last = result_count - first_token <= thread_count * token_count;
                let group_threads =
                    (2 * thread_count * token_count).div_ceil(result_count).max(1 + usize::from(is_among_last));
                let size = ChunkSize { row_count: output.ne[0], token_count };
                // Under NUMA, every thread computes its own rows of every expert.
                let group_threads = if is_numa { thread_count } else { group_threads.min(thread_count) };
                let partition = Partition::new(config, kernels, size, group_threads);
                self.groups.add(counts.group_count).write(ExpertGroup {
                    expert: (index < expert_count).then_some(index),
                    tokens: self.tokens.add(first_token),
                    partition,
                    first_chunk: counts.chunk_count,
                });
                counts.group_count += 1;
                counts.chunk_count += partition.chunk_count();
                first_token += token_count;
            }
            for row_index @ [slot, token, _] in output.iter_row_indices(0..result_count) {
                let cursor = &mut cursors[get_group_index(row_index)?];
                self.tokens.add(*cursor).write(ActivationRow {
                    blocks: packed.row_ptr([slot % packed.ne[1], token, 0]).cast(),
                    output: output.row_ptr(row_index).cast(),
                });
                *cursor += 1;
            }
            self.counts.write(counts);
        }
        Ok(())
    }

    /// # Safety
    /// [`Self::sort`] must have run for `operands`, whose views must be valid. `chunk_index` must be below the chunk
    /// count and used by this thread only, and `scratch` must have the task's `scratch_bytes`.
    unsafe fn compute_chunk(&self, operands: &MatmulOperands, chunk_index: usize, scratch: *mut u8) {
        // SAFETY: `sort` wrote `group_count` groups, each with the tokens of its partition.
        unsafe {
            debug_assert!(chunk_index < (*self.counts).chunk_count);
            let groups = std::slice::from_raw_parts(self.groups, (*self.counts).group_count);
            let group = &groups[groups.partition_point(|group| group.first_chunk <= chunk_index) - 1];
            let (rows, tokens) = group.partition.get_chunk(chunk_index - group.first_chunk);
            let get_token = |index: usize| group.tokens.add(index).read();
            if let Some(expert) = group.expert {
                let weights = operands.get_matrix(expert, 0);
                group.partition.kernels.compute_chunk(&operands.config, weights, (rows, tokens), get_token, scratch);
            } else {
                tokens.for_each(|index| get_token(index).output.add(rows.start).write_bytes(0, rows.len()));
            }
        }
    }
}

/// # Safety
/// The views of `operands` and `ids` must fit together as in ggml's `MUL_MAT_ID`, and be valid whenever the plan runs.
pub(super) unsafe fn plan_experts(planner: &mut Planner, operands: MatmulOperands, ids: View) {
    let (config, thread_count, is_numa) = (operands.config, planner.threads, planner.is_numa);
    let size = ChunkSize { row_count: operands.output.ne[0], token_count: operands.output.row_count() };
    let kernels = KernelSet::find_supported(&config, None);
    let byte_count = BumpAllocator::measure(|allocator| Routes::allocate(allocator, &operands));
    let buffer = planner.routes(byte_count);
    let routes = Routes::allocate(&mut BumpAllocator::new(buffer), &operands);
    let routes_access = Access::anywhere(buffer.addr()..buffer.addr() + byte_count);

    let report_index_error = planner.index_error_reporter("expert index", "n_expert", operands.weights.ne[2]);
    planner.add_row_task(RowTask {
        rows: 1,
        cost: 20.0 * size.token_count as f32,
        accesses: vec![Access::anywhere(ids.bytes()), routes_access.clone().writing()],
        run: Box::new(move |_| {
            // SAFETY: `ids` is valid while the plan runs, and `routes` was allocated for `operands`.
            if let Err(id) = unsafe { routes.sort(&operands, &ids, kernels, thread_count, is_numa) } {
                report_index_error(id.into());
            }
        }),
    });
    planner.add_parallel_task(ParallelTask {
        chunk_count: size.token_count.saturating_mul(size.row_count).min(thread_count),
        dynamic_chunk_count: Some(routes.counts.cast()),
        scratch_bytes: Partition::get_max_scratch_bytes(&config, kernels, size),
        accesses: operands.get_accesses().into_iter().chain([routes_access]).collect(),
        // SAFETY: the row task has sorted the routes in an earlier phase, and each chunk runs once.
        run: Box::new(move |chunk_index, scratch| unsafe { routes.compute_chunk(&operands, chunk_index, scratch) }),
    });
}
