//! Computes one chunk: some tokens of some GQA groups, over some KV blocks. [`Scratch`] has the data layout.
//!
//! ```text
//! scale or quantize the queries
//! for kv_block in chunk.kv_blocks:
//!     load the mask and the cells' addresses; skip the block if no cell is visible
//!     for kv_tile, for gqa_group: scores = queries . keys                           (scores.rs)
//!     for query: mask the scores, turn them into weights, update max_score and sum  (softmax.rs)
//!     for kv_tile, for gqa_group: merge weights . values into the accumulators      (values.rs)
//!     with partials: store the block's result, and reset the state
//! without partials: out = accumulators / sum                                        (merge.rs)
//! ```

use super::merge::{EMPTY_SLOT, Partials, write_output_row};
use super::operand::{GroupOperands, get_cell_range, to_cell_set};
use super::prefetch::Prefetcher;
use super::scores::{compute_scores, pack_query};
use super::scratch::Scratch;
use super::softmax::{
    INITIAL_MAX_SCORE, apply_mask_and_find_max, exp_and_sum, is_mask_zero, load_mask, saturate_scores,
};
use super::tile::panel_width;
use super::tuning::prefers_unpacked;
use super::values::accumulate_values;
use super::{Attention, Cache, KV_BLOCK_LENGTH, KV_TILE_LENGTH};
use crate::op::{BumpAllocator, CACHE_LINE};
use crate::simd::{MAX_LANES, Simd, multiversion};
use std::ops::Range;

#[derive(Clone, Debug)]
pub(super) struct Chunk {
    pub stream: usize,
    /// It has more than one group only if all heads have the same mask.
    pub gqa_groups: Range<usize>,
    pub tokens: Range<usize>,
    pub kv_blocks: Range<usize>,
}

/// A chunk with its operands and its scratch. Its invariant is that the views of `op` are valid, `chunk` lies within
/// them, and `scratch` is allocated for at least `chunk.tokens.len()` tokens of `chunk.gqa_groups.len()` groups.
struct ChunkKernel<'a> {
    op: &'a Attention,
    chunk: Chunk,
    scratch: Scratch,
    gqa_group_size: usize,
    queries_per_group: usize,
    query_count: usize,
}

impl<'a> ChunkKernel<'a> {
    #[inline(always)]
    fn new(op: &'a Attention, chunk: Chunk, scratch: Scratch) -> Self {
        let (gqa_group_size, queries_per_group) = (op.gqa_group_size(), chunk.tokens.len() * op.gqa_group_size());
        Self {
            op,
            scratch,
            gqa_group_size,
            queries_per_group,
            query_count: queries_per_group * chunk.gqa_groups.len(),
            chunk,
        }
    }

    /// The `[head, token, stream]` of `query`.
    #[inline(always)]
    fn get_row_index(&self, query: usize) -> [usize; 3] {
        let (group, row) =
            (self.chunk.gqa_groups.start + query / self.queries_per_group, query % self.queries_per_group);
        [
            group * self.gqa_group_size + row % self.gqa_group_size,
            self.chunk.tokens.start + row / self.gqa_group_size,
            self.chunk.stream,
        ]
    }

    /// The byte offset of the KV head that `gqa_group` reads.
    #[inline(always)]
    fn get_head_offset(&self, cache: &Cache, gqa_group: usize) -> usize {
        gqa_group * self.gqa_group_size / (self.op.queries.ne[2] / cache.view.ne[2]) * cache.view.nb[2]
    }

    /// The address of `row` in KV head 0 of the chunk's stream.
    #[inline(always)]
    fn get_cell_ptr(&self, cache: &Cache, row: usize) -> *const u8 {
        cache.view.row_ptr([row, 0, self.chunk.stream / (self.op.queries.ne[3] / cache.view.ne[3])])
    }

    /// The operands of the chunk's group `group_index` in the KV tile `tile_cells`.
    #[inline(always)]
    fn get_operands(&self, cache: &Cache, group_index: usize, visible: u128, tile_cells: u128) -> GroupOperands {
        let Self { gqa_group_size, queries_per_group, .. } = *self;
        let head_offset = self.get_head_offset(cache, self.chunk.gqa_groups.start + group_index);
        GroupOperands {
            data_type: cache.data_type,
            head_offset,
            head_dim: cache.view.ne[0],
            value_column_stride: self.op.has_transposed_values.then_some(self.op.values.view.nb[0]),
            first_query: group_index * queries_per_group,
            query_count: queries_per_group,
            gqa_group_size,
            visible: visible & tile_cells,
            is_first_tile: get_cell_range(visible).start >= get_cell_range(tile_cells).start,
            is_last_tile: get_cell_range(visible).end <= get_cell_range(tile_cells).end,
        }
    }

    /// A prefetcher for the chunk's KV heads in `cells` of `kv_block`. It is empty past the chunk's end, for indexed
    /// cells, and for a cache that does not store a cell's heads together.
    #[inline(always)]
    fn create_prefetcher<S: Simd>(&self, cache: &Cache, kv_block: usize, cells: Range<usize>) -> Prefetcher {
        let (first_offset, last_offset) = (
            self.get_head_offset(cache, self.chunk.gqa_groups.start),
            self.get_head_offset(cache, self.chunk.gqa_groups.end - 1),
        );
        let row_bytes = last_offset - first_offset + cache.view.row_bytes;
        if kv_block >= self.chunk.kv_blocks.end || self.op.cache_rows.is_some() || row_bytes > cache.view.nb[1] {
            return Prefetcher::EMPTY;
        }
        let start = self.get_cell_ptr(cache, kv_block * KV_BLOCK_LENGTH + cells.start).wrapping_add(first_offset);
        Prefetcher::new(
            start,
            row_bytes,
            cache.view.nb[1],
            cells.len(),
            prefers_unpacked::<S>(self.queries_per_group, cache.data_type),
        )
    }

    /// A prefetcher for the transposed values of the chunk's group `group_index` in `cells` of `kv_block`.
    #[inline(always)]
    fn create_transposed_prefetcher<S: Simd>(
        &self,
        group_index: usize,
        kv_block: usize,
        cells: &Range<usize>,
    ) -> Prefetcher {
        let cache @ Cache { view, data_type } = &self.op.values;
        let head_offset = self.get_head_offset(cache, self.chunk.gqa_groups.start + group_index);
        let start = self.get_cell_ptr(cache, kv_block * KV_BLOCK_LENGTH + cells.start).wrapping_add(head_offset);
        let repeats = prefers_unpacked::<S>(self.queries_per_group, *data_type);
        Prefetcher::new(start, cells.len() * view.nb[1], view.nb[0], view.ne[0], repeats)
    }

    /// The mask of `token` in `kv_block`, or null if the op has no mask.
    #[inline(always)]
    fn get_mask_ptr(&self, token: usize, kv_block: usize) -> *const u8 {
        let Some(mask) = self.op.mask else { return std::ptr::null() };
        let row_index = [token, self.chunk.gqa_groups.start % mask.ne[2], self.chunk.stream % mask.ne[3]];
        mask.row_ptr(row_index).wrapping_add(kv_block * self.op.mask_type.bytes(KV_BLOCK_LENGTH))
    }

    /// Fills the scratch's masks and cell addresses for `kv_block`. Returns the cells that are visible to at least one
    /// token, or the index in `cache_rows` that is out of range for one of them.
    ///
    /// # Safety
    /// The type's invariant must hold, and `kv_block` must be in `chunk.kv_blocks`.
    #[cfg_attr(optimized, inline(always))]
    unsafe fn load_block<S: Simd>(&self, simd: S, kv_block: usize) -> Result<u128, usize> {
        let Self { op, chunk, scratch, .. } = self;
        debug_assert!(chunk.kv_blocks.contains(&kv_block));
        let (cell_count, mut visible, mut indexed) =
            (KV_BLOCK_LENGTH.min(op.cell_count() - kv_block * KV_BLOCK_LENGTH), 0, u128::MAX);
        // SAFETY: `op.mask` and `op.cache_rows` have `cell_count` cells in this block, `scratch` has
        // `chunk.tokens.len()` masks, and each `row` is checked against the cache's row count.
        unsafe {
            let indices = op
                .cache_rows
                .map(|rows| rows.row_ptr([chunk.stream, 0, 0]).cast::<i32>().add(kv_block * KV_BLOCK_LENGTH));
            if let Some(indices) = indices {
                for cell in 0..cell_count {
                    indexed ^= u128::from(indices.add(cell).read_unaligned() < 0) << cell;
                }
            }
            let (masks, mask_bytes) =
                (self.get_mask_ptr(chunk.tokens.start, kv_block), op.mask_type.bytes(KV_BLOCK_LENGTH));
            for token in 0..chunk.tokens.len() {
                let mask = masks.wrapping_add(op.mask.map_or(0, |mask| token * mask.nb[1]));
                for line in 0..if masks.is_null() { 0 } else { mask_bytes / CACHE_LINE } {
                    simd.prefetch(mask.wrapping_add(mask_bytes + CACHE_LINE * line));
                }
                let is_zero = cell_count == KV_BLOCK_LENGTH && indexed == u128::MAX && is_mask_zero(mask, op.mask_type);
                scratch.is_mask_zero.add(token).write(is_zero);
                let floats = &mut *scratch.masks.add(token);
                let unmasked =
                    if is_zero { u128::MAX } else { load_mask(simd, mask, op.mask_type, cell_count, floats) };
                for cell in 0..if unmasked & !indexed != 0 { cell_count } else { 0 } {
                    floats[cell] = if indexed >> cell & 1 == 0 { f32::NEG_INFINITY } else { floats[cell] };
                }
                scratch.visible.add(token).write(unmasked & indexed);
                visible |= unmasked & indexed;
            }
            let (keys, values) = (self.get_cell_ptr(&op.keys, 0), self.get_cell_ptr(&op.values, 0));
            for cell in 0..if visible == 0 { 0 } else { KV_BLOCK_LENGTH } {
                // A masked cell is never read. Its score is discarded, so any visible key can substitute for its own.
                let is_visible = visible >> cell & 1 == 1;
                let source_cell = if is_visible { cell } else { visible.trailing_zeros() as usize };
                let row = match indices {
                    Some(indices) => indices.add(source_cell).read_unaligned() as usize,
                    None => kv_block * KV_BLOCK_LENGTH + source_cell,
                };
                if row >= op.keys.view.ne[1] {
                    return Err(row);
                }
                (*scratch.keys)[cell] = keys.add(row * op.keys.view.nb[1]);
                (*scratch.values)[cell] =
                    if is_visible { values.add(row * op.values.view.nb[1]) } else { std::ptr::null() };
            }
        }
        Ok(visible)
    }

    /// Resets the accumulators and the softmax state to those of no cells.
    ///
    /// # Safety
    /// `scratch` must be allocated for `query_count` queries.
    #[inline(always)]
    unsafe fn reset_state(&self) {
        let Scratch { accumulators, accumulator_stride, softmax, .. } = self.scratch;
        // SAFETY: `accumulators` has `query_count` rows, and each softmax array `query_count + MAX_LANES` floats.
        unsafe {
            accumulators.write_bytes(0, self.query_count * accumulator_stride);
            for query in 0..self.query_count + MAX_LANES {
                (*softmax.max_score.add(query), *softmax.sum.add(query)) = (INITIAL_MAX_SCORE, 0.0);
                (*softmax.block_max_score.add(query), *softmax.block_sum.add(query)) = (INITIAL_MAX_SCORE, 0.0);
            }
        }
    }

    /// Computes `kv_block`, and merges it into the accumulators and the softmax state.
    ///
    /// # Safety
    /// The type's invariant must hold, with the queries packed and the state initialized. `visible` must be the nonzero
    /// result of the latest call of [`Self::load_block`], for `kv_block`.
    #[cfg_attr(optimized, inline(always))]
    unsafe fn accumulate_block<S: Simd>(&self, simd: S, kv_block: usize, visible: u128) {
        debug_assert!(visible != 0);
        let (Self { op, scratch, .. }, group_count, range) =
            (self, self.chunk.gqa_groups.len(), get_cell_range(visible));
        // SAFETY: `load_block` initialized the masks and cell addresses in `scratch`, each tile has a visible cell, and
        // each `query < query_count`.
        unsafe {
            let tile_length = self.select_tile_length::<S>();
            let iter_tiles = |length: usize| {
                (range.start / length * length..range.end)
                    .step_by(length)
                    .map(move |first| first..first + length)
                    .filter(|cells| visible & to_cell_set(cells) != 0)
            };
            let first_tile = range.start..range.end.min(range.start / tile_length * tile_length + tile_length);
            // No earlier block has prefetched the chunk's first keys.
            if kv_block == self.chunk.kv_blocks.start {
                let mut prefetcher = self.create_prefetcher::<S>(&op.keys, kv_block, first_tile.clone());
                prefetcher.prefetch(simd, prefetcher.total_bytes());
            }
            for cells in iter_tiles(tile_length) {
                let mut prefetcher = if cells.end < range.end {
                    self.create_prefetcher::<S>(&op.keys, kv_block, cells.end..range.end.min(cells.end + tile_length))
                } else if op.has_transposed_values {
                    self.create_transposed_prefetcher::<S>(0, kv_block, &range)
                } else {
                    self.create_prefetcher::<S>(&op.values, kv_block, first_tile.clone())
                };
                let prefetch_bytes = prefetcher.total_bytes() / group_count;
                for index in 0..group_count {
                    let operands = self.get_operands(&op.keys, index, visible, to_cell_set(&cells));
                    compute_scores(simd, &operands, scratch, &mut prefetcher, prefetch_bytes);
                }
            }
            // Two loops, so that the next query's work overlaps the latency of each horizontal reduction.
            for (query, token) in
                (0..self.query_count).step_by(self.gqa_group_size).zip((0..self.chunk.tokens.len()).cycle())
            {
                let mask = (!*scratch.is_mask_zero.add(token)).then(|| &*scratch.masks.add(token));
                for query in query..query + self.gqa_group_size {
                    let (scores, alibi_slope) = (&mut *scratch.scores.add(query), *scratch.alibi_slopes.add(query));
                    *scratch.softmax.block_max_score.add(query) =
                        apply_mask_and_find_max(simd, scores, mask, alibi_slope, op.softcap);
                }
            }
            for query in 0..self.query_count {
                let (scores, max_score) =
                    (&mut *scratch.scores.add(query), &mut *scratch.softmax.block_max_score.add(query));
                if *max_score == f32::INFINITY {
                    saturate_scores(simd, scores, max_score);
                }
                *scratch.softmax.block_sum.add(query) = exp_and_sum(simd, scores, *max_score);
            }
            scratch.softmax.merge_block(simd, self.query_count);
            // Transposed values are always packed, so their tile is the whole block.
            let value_tile_length = if op.has_transposed_values { KV_BLOCK_LENGTH } else { tile_length };
            for cells in iter_tiles(value_tile_length) {
                let mut prefetcher = if cells.end < range.end {
                    self.create_prefetcher::<S>(&op.values, kv_block, cells.end..range.end.min(cells.end + tile_length))
                } else {
                    // If this block's last cell is masked, the next block usually is too.
                    self.create_prefetcher::<S>(
                        &op.keys,
                        kv_block + 1,
                        0..if range.end == KV_BLOCK_LENGTH { tile_length } else { 0 },
                    )
                };
                let prefetch_bytes = prefetcher.total_bytes() / group_count;
                for index in 0..group_count {
                    let operands = self.get_operands(&op.values, index, visible, to_cell_set(&cells));
                    let mut next_group;
                    let (prefetcher, prefetch_bytes) = if op.has_transposed_values {
                        // Each group prefetches the next one's values, and the last group the next keys.
                        next_group = if index + 1 < group_count {
                            self.create_transposed_prefetcher::<S>(index + 1, kv_block, &range)
                        } else {
                            prefetcher
                        };
                        let bytes = next_group.total_bytes();
                        (&mut next_group, bytes)
                    } else {
                        (&mut prefetcher, prefetch_bytes)
                    };
                    accumulate_values(simd, &operands, scratch, prefetcher, prefetch_bytes);
                }
            }
        }
    }

    /// The number of cells that are processed for all groups before the next ones. Packed values need a whole block.
    #[inline(always)]
    fn select_tile_length<S: Simd>(&self) -> usize {
        // Keys that go with transposed values have the same tiles as with untransposed ones.
        let values = GroupOperands { value_column_stride: None, ..self.get_operands(&self.op.values, 0, 1, 1) };
        if !values.has_unpacked_values::<S>() {
            KV_BLOCK_LENGTH
        } else if self.get_operands(&self.op.keys, 0, 1, 1).has_unpacked_keys::<S>() {
            KV_TILE_LENGTH
        } else {
            KV_TILE_LENGTH.max(panel_width::<S>())
        }
    }

    /// Returns whether a result contains a NaN, or an index in `cache_rows` that is out of range.
    ///
    /// # Safety
    /// The type's invariant must hold, and `partials` must be valid for writes of the slots of `chunk.kv_blocks`.
    #[cfg_attr(optimized, inline(always))]
    unsafe fn compute<S: Simd>(&self, simd: S, partials: Option<Partials>) -> Result<bool, usize> {
        let Self { op, scratch, .. } = self;
        let (softmax, mut has_nan) = (scratch.softmax, false);
        // SAFETY: each `query < query_count` has a row in `scratch`, `op.queries`, `op.out` and `partials`. A row of
        // `scratch.accumulators` has at least `partials.padded_dim` floats.
        unsafe {
            for query in 0..self.query_count {
                let [head, token, stream] = self.get_row_index(query);
                let (source, packed) =
                    (op.queries.row_ptr([token, head, stream]), scratch.queries.add(query * scratch.query_stride));
                pack_query(simd, op.keys.data_type, source, op.queries.ne[0], op.query_scale(), packed);
                scratch.alibi_slopes.add(query).write(op.alibi_slope(head));
            }
            self.reset_state();
            for kv_block in self.chunk.kv_blocks.clone() {
                let visible = self.load_block(simd, kv_block)?;
                if visible != 0 {
                    self.accumulate_block(simd, kv_block, visible);
                }
                let Some(partials) = partials else { continue };
                for query in 0..self.query_count {
                    let slot = partials.block_ptr(self.get_row_index(query), kv_block);
                    let accumulators = scratch.accumulators.add(query * scratch.accumulator_stride);
                    for index in 0..if visible != 0 { op.out.ne[0] } else { 0 } {
                        has_nan |= accumulators.add(index).read().is_nan();
                    }
                    slot.copy_from_nonoverlapping(accumulators, if visible != 0 { partials.padded_dim } else { 0 });
                    let sum = if visible != 0 { *softmax.sum.add(query) } else { EMPTY_SLOT };
                    slot.add(partials.padded_dim).cast::<[f32; 2]>().write([*softmax.max_score.add(query), sum]);
                }
                if visible != 0 {
                    self.reset_state();
                }
            }
            for query in 0..if partials.is_none() { self.query_count } else { 0 } {
                let accumulators = scratch.accumulators.add(query * scratch.accumulator_stride);
                has_nan |= write_output_row(
                    simd,
                    op,
                    self.get_row_index(query),
                    accumulators,
                    *softmax.max_score.add(query),
                    *softmax.sum.add(query),
                );
            }
        }
        Ok(has_nan)
    }
}

/// Computes `chunk` into `partials` if given, and otherwise into `op.out`. The error is an index in `op.cache_rows`
/// that is out of range.
///
/// # Safety
/// The views of `op` must be valid and contain `chunk`, and `partials` must cover `chunk.kv_blocks`. `scratch` must
/// have the bytes of [`Scratch::allocate`] for `chunk.tokens.len()` tokens of `chunk.gqa_groups.len()` groups.
#[inline(always)]
unsafe fn compute_chunk<S: Simd>(
    simd: S,
    op: &Attention,
    chunk: &Chunk,
    partials: Option<Partials>,
    scratch: *mut u8,
) -> Result<(), usize> {
    debug_assert!(chunk.stream < op.queries.ne[3] && chunk.tokens.end <= op.queries.ne[1]);
    debug_assert!(chunk.gqa_groups.end <= op.gqa_group_count() && chunk.kv_blocks.end <= op.kv_block_count());
    let scratch = Scratch::allocate(&mut BumpAllocator::new(scratch), op, chunk.tokens.len(), chunk.gqa_groups.len());
    let mut tokens = chunk.tokens.clone();
    loop {
        // SAFETY: `tokens` is a subrange of `chunk.tokens`, so `op`, `partials` and `scratch` cover it.
        let has_nan = unsafe {
            ChunkKernel::new(op, Chunk { tokens: tokens.clone(), ..chunk.clone() }, scratch).compute(simd, partials)?
        };
        // A non-finite value times a weight of 0 is NaN, even for a token that masks its cell. A token that is computed
        // alone never reads such a cell, so after a NaN the chunk is recomputed token by token.
        let next_token = if has_nan && tokens.len() > 1 { tokens.start } else { tokens.end };
        if next_token == chunk.tokens.end {
            return Ok(());
        }
        tokens = next_token..next_token + 1;
    }
}

multiversion!(Integer: pub(super) attend_entry = compute_chunk(
    op: &Attention, chunk: &Chunk, partials: Option<Partials>, scratch: *mut u8
) -> Result<(), usize>);
