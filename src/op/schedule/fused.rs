//! Row tasks that each thread runs back to back on its own rows, with no barrier between them.

use super::access::{Access, has_conflict, iter_conflicts};
use super::task::{ParallelTask, RowTask, chunk_range};
use num_integer::gcd;

/// The cost of one more phase.
const BARRIER_NANOSECONDS: f32 = 1500.0;
/// The least work that justifies one more thread in a phase, which must first fetch its operands from other cores.
const MIN_THREAD_NANOSECONDS: f32 = 400.0;
/// A fused group never regains parallelism, so the tasks that follow one share its loss. In a layer they are about
/// this many times its own cost.
const FOLLOWING_COST_FACTOR: f32 = 8.0;
/// A chunk of about this duration keeps its rows in the cache from one task to the next.
const CHUNK_NANOSECONDS: f32 = 20_000.0;

pub(super) struct FusedTasks {
    tasks: Vec<RowTask>,
    /// The number of equal, independent partitions (tokens, for example) of every task's rows.
    partition_count: usize,
    cost: f32,
}

fn count_useful_threads(cost: f32, partition_count: usize, thread_count: usize) -> usize {
    ((cost / MIN_THREAD_NANOSECONDS) as usize).clamp(1, partition_count.min(thread_count))
}

fn estimate_duration(cost: f32, partition_count: usize, thread_count: usize) -> f32 {
    let partitions_per_thread = partition_count.div_ceil(count_useful_threads(cost, partition_count, thread_count));
    cost * partitions_per_thread as f32 / partition_count as f32
}

impl FusedTasks {
    pub fn new(task: RowTask) -> Self {
        Self { partition_count: task.rows, cost: task.cost, tasks: vec![task] }
    }

    pub fn conflicts_with(&self, accesses: &[Access]) -> bool {
        self.tasks.iter().any(|task| has_conflict(&task.accesses, accesses))
    }

    /// The partition count of `groups` fused with `task`, or `None` if a separate phase for `task` is faster.
    pub fn count_fused_partitions(groups: &[&Self], task: &RowTask, thread_count: usize) -> Option<usize> {
        let duration = |cost, partition_count| estimate_duration(cost, partition_count, thread_count);
        let partition_count = (groups.iter().flat_map(|group| &group.tasks))
            .flat_map(|earlier| iter_conflicts(&earlier.accesses, &task.accesses))
            .map(|(a, b)| a.count_common_partitions(b))
            .chain(groups.iter().map(|group| group.partition_count))
            .fold(task.rows, gcd);
        let earlier_cost = groups.iter().map(|group| group.cost).sum::<f32>();
        // One thread has no barrier to save, and long work that cannot be partitioned would evict its own rows.
        let stays_in_cache = partition_count > 1 || earlier_cost + task.cost < 2.0 * CHUNK_NANOSECONDS;
        let leaves_threads_idle = 4 * partition_count <= thread_count;
        let cost = task.cost * if leaves_threads_idle { FOLLOWING_COST_FACTOR } else { 1.0 };
        let earlier = groups.iter().map(|group| duration(group.cost, group.partition_count)).sum::<f32>();
        let separate = earlier + BARRIER_NANOSECONDS + duration(cost, task.rows);
        let is_faster = duration(earlier_cost + cost, partition_count) <= separate;
        (stays_in_cache && is_faster).then_some(partition_count)
    }

    pub fn fuse(groups: Vec<Self>, task: RowTask, partition_count: usize) -> Self {
        let cost = groups.iter().map(|group| group.cost).sum::<f32>() + task.cost;
        let mut task_lists = groups.into_iter().map(|group| group.tasks);
        let mut tasks = task_lists.next().unwrap_or_default();
        tasks.extend(task_lists.flatten().chain([task]));
        Self { tasks, partition_count, cost }
    }

    pub fn into_parallel_task(self, thread_count: usize) -> ParallelTask {
        let Self { tasks, partition_count, cost } = self;
        let chunk_count = ((cost / CHUNK_NANOSECONDS) as usize)
            .max(1)
            .next_multiple_of(count_useful_threads(cost, partition_count, thread_count))
            .min(partition_count);
        let kernels: Vec<_> = tasks.into_iter().map(|task| (task.rows / partition_count, task.run)).collect();
        let run = move |chunk_index, _| {
            let partitions = chunk_range(partition_count, 1, chunk_count, chunk_index);
            for (rows_per_partition, kernel) in &kernels {
                kernel(partitions.start * rows_per_partition..partitions.end * rows_per_partition);
            }
        };
        ParallelTask {
            chunk_count,
            dynamic_chunk_count: None,
            scratch_bytes: 0,
            accesses: Vec::new(),
            run: Box::new(run),
        }
    }
}
