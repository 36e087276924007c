//! Divides a matmul into chunks for the threads.
//!
//! A chunk is some rows times some tokens over the whole row length, because the float accumulation along a row may
//! not be split. Dividing the rows repeats a kernel's lookup tables, and dividing the tokens repeats its decoding.
//! So several grids are priced with the kernels' own estimates, and the one that finishes first is used.

use super::config::MatmulConfig;
use super::operands::ChunkSize;
use super::select::KernelSet;
use super::weights::WeightLayout;
use super::weights::panel::PANEL_VECTORS;
use super::weights::repacked::RepackedLayout;
use crate::op::schedule::chunk_range;
use std::ops::Range;

/// The most tokens in a chunk, which bounds the scratch.
pub(super) const MAX_CHUNK_TOKENS: usize = 256;
/// Tokens are divided at multiples of this, which is a multiple of every kernel's token tile.
const TOKEN_STEP: usize = 16;
/// Chunks for each thread where dividing is cheap, so that fast cores can take over from slow ones.
const MAX_CHUNKS_PER_THREAD: usize = 4;
/// The multiply-adds below which a further chunk costs more than it can balance, because each starts with rows that
/// nothing has prefetched.
const MIN_CHUNK_MULTIPLY_ADDS: usize = 1 << 22;
/// Threads never run evenly, so on average the last one finishes this fraction of a chunk late.
const STRAGGLER_CHUNKS: f32 = 0.15;

/// The multiple at which repacked rows are divided into `chunk_count` chunks. Whole row groups are read in address
/// order, so they are preferred where they divide evenly enough.
pub(super) fn get_repacked_row_step(
    layout: &RepackedLayout,
    row_count: usize,
    thread_count: usize,
    chunk_count: usize,
) -> usize {
    let group_count = row_count.div_ceil(layout.group_rows());
    let is_even = group_count.is_multiple_of(thread_count) && group_count >= chunk_count;
    if is_even || group_count >= 16 * thread_count { layout.group_rows() } else { layout.tile_rows }
}

/// As [`chunk_range`], where `chunk_count` is a multiple of `thread_count`. The chunks of one `index % thread_count`,
/// which run on one thread under NUMA, form a contiguous range that does not depend on `chunk_count`.
pub(super) fn get_interleaved_rows(
    row_count: usize,
    row_step: usize,
    thread_count: usize,
    chunk_count: usize,
    index: usize,
) -> Range<usize> {
    let thread_rows = chunk_range(row_count, row_step, thread_count, index % thread_count);
    let rows = chunk_range(thread_rows.len(), row_step, chunk_count / thread_count, index / thread_count);
    thread_rows.start + rows.start..thread_rows.start + rows.end
}

/// A matmul as a grid of chunks, and the kernels that they select from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Partition {
    pub kernels: KernelSet,
    row_count: usize,
    token_count: usize,
    /// Rows are divided at multiples of this.
    row_step: usize,
    row_chunk_count: usize,
    token_chunk_count: usize,
    thread_count: usize,
}

impl Partition {
    /// Divides a matmul of `size`, which is not empty, for `thread_count` threads. `kernels` must support `config`.
    pub fn new(config: &MatmulConfig, kernels: KernelSet, size: ChunkSize, thread_count: usize) -> Self {
        let (ChunkSize { row_count, token_count }, kernels) = (size, kernels.limit_to_tokens(size.token_count));
        let min_token_chunks = token_count.div_ceil(MAX_CHUNK_TOKENS);
        let multiply_adds = size.count_multiply_adds(config.row_length);
        let max_chunks_per_thread = match thread_count {
            1 => 1,
            _ => (multiply_adds / MIN_CHUNK_MULTIPLY_ADDS / thread_count).clamp(1, MAX_CHUNKS_PER_THREAD),
        };
        let mut by_rows = Self::divide_rows(config, kernels, size, thread_count, max_chunks_per_thread);
        for chunks_per_thread in (1..max_chunks_per_thread).rev() {
            let coarser = Self::divide_rows(config, kernels, size, thread_count, chunks_per_thread);
            if coarser.estimate_time(config, thread_count) < by_rows.estimate_time(config, thread_count) {
                by_rows = coarser;
            }
        }
        let (max_row_chunks, max_token_chunks) =
            (row_count.div_ceil(by_rows.row_step), token_count.div_ceil(TOKEN_STEP));

        // Dividing the tokens can pay only with the kernels that limit a chunk's rows, whose tables are the largest.
        let row_limit = kernels.iter().map(|(_, entry)| entry.max_row_count).min().unwrap_or(usize::MAX);
        if row_limit == usize::MAX {
            return by_rows;
        }
        let min_row_chunks = row_count.div_ceil(row_limit);
        let mut best = (by_rows.estimate_time(config, thread_count), by_rows);
        for token_chunk_count in min_token_chunks..=max_token_chunks.min(min_token_chunks + 2 * thread_count) {
            let min_round_count = (min_row_chunks * token_chunk_count).div_ceil(thread_count);
            for round_count in [min_round_count, 2 * min_round_count] {
                let row_chunk_count = (round_count * thread_count / token_chunk_count).min(max_row_chunks);
                let grid = Self { row_chunk_count, token_chunk_count, ..by_rows };
                let time = grid.estimate_time(config, thread_count);
                if time < best.0 {
                    best = (time, grid);
                }
            }
        }
        best.1
    }

    /// A grid of about `chunks_per_thread * thread_count` chunks, which divides the tokens only where it has to.
    fn divide_rows(
        config: &MatmulConfig,
        kernels: KernelSet,
        ChunkSize { row_count, token_count }: ChunkSize,
        thread_count: usize,
        chunks_per_thread: usize,
    ) -> Self {
        let target_count = thread_count * chunks_per_thread;
        let row_step = match config.layout {
            // The GEMV takes one vector of rows at a time, which divides a small matrix more evenly.
            WeightLayout::RowMajor if token_count == 1 && row_count < 64 * thread_count => config.isa().params().lanes,
            // Whole panels, and whole cache lines of output.
            WeightLayout::RowMajor => PANEL_VECTORS * config.isa().params().lanes,
            WeightLayout::Repacked(layout) => get_repacked_row_step(&layout, row_count, thread_count, target_count),
        };
        let max_row_chunks = row_count.div_ceil(row_step);
        // A whole number of chunks for each thread, unless there are fewer chunks than threads.
        let row_chunk_count =
            target_count.min((max_row_chunks / thread_count).max(1) * thread_count).min(max_row_chunks);
        let token_chunk_count = (target_count / row_chunk_count)
            .clamp(token_count.div_ceil(MAX_CHUNK_TOKENS), token_count.div_ceil(TOKEN_STEP));
        Self { kernels, row_count, token_count, row_step, row_chunk_count, token_chunk_count, thread_count }
    }

    /// When the last thread finishes.
    fn estimate_time(&self, config: &MatmulConfig, thread_count: usize) -> f32 {
        let straggler_chunks = if thread_count == 1 { 0.0 } else { STRAGGLER_CHUNKS };
        let round_count = self.chunk_count().div_ceil(thread_count) as f32 + straggler_chunks;
        round_count * self.kernels.select(config, self.max_chunk_size()).cost
    }

    pub fn chunk_count(&self) -> usize {
        self.row_chunk_count * self.token_chunk_count
    }

    /// The size of the first chunk, which is the largest.
    pub fn max_chunk_size(&self) -> ChunkSize {
        let (rows, tokens) = self.get_chunk(0);
        ChunkSize { row_count: rows.len(), token_count: tokens.len() }
    }

    /// The rows and the tokens of a chunk. Where the tokens are divided, neighbouring chunks read the same weights.
    pub fn get_chunk(&self, index: usize) -> (Range<usize>, Range<usize>) {
        let Self { row_count, row_step, row_chunk_count, token_chunk_count, thread_count, .. } = *self;
        let tokens = chunk_range(self.token_count, TOKEN_STEP, token_chunk_count, index % token_chunk_count);
        if token_chunk_count > 1 || !row_chunk_count.is_multiple_of(thread_count) {
            return (chunk_range(row_count, row_step, row_chunk_count, index / token_chunk_count), tokens);
        }
        (get_interleaved_rows(row_count, row_step, thread_count, row_chunk_count, index), tokens)
    }

    /// The scratch for any chunk of any partition of a matmul of `size`.
    pub fn get_max_scratch_bytes(config: &MatmulConfig, kernels: KernelSet, size: ChunkSize) -> usize {
        let token_count = size.token_count.min(MAX_CHUNK_TOKENS);
        kernels.limit_to_tokens(size.token_count).get_scratch_bytes(config, ChunkSize { token_count, ..size })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_has_the_same_rows_for_every_chunk_count() {
        let (row_count, row_step, thread_count) = (1000, 16, 6);
        for (chunk_count, thread) in [6, 12, 24].into_iter().flat_map(|count| (0..6).map(move |thread| (count, thread)))
        {
            let get_rows = |index| get_interleaved_rows(row_count, row_step, thread_count, chunk_count, index);
            let rows = (thread..chunk_count).step_by(thread_count).flat_map(get_rows);
            assert!(rows.eq(chunk_range(row_count, row_step, thread_count, thread)), "{chunk_count} chunks");
        }
    }
}
