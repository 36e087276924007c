//! One thread's memory for one chunk. Queries are indexed by GQA group, then token, then head within the group.

use super::tile::MAX_PANEL_WIDTH;
use super::tuning::MAX_UNPACKED_QUERIES;
use super::{Attention, KV_BLOCK_LENGTH};
use crate::op::BumpAllocator;
use crate::simd::MAX_LANES;

/// The state of the online softmax. Each array has one float per query, and `MAX_LANES` floats of padding.
#[derive(Clone, Copy)]
pub(super) struct SoftmaxState {
    /// The maximum score and the sum of the weights over the KV blocks that are merged.
    pub max_score: *mut f32,
    pub sum: *mut f32,
    /// The same for the current KV block alone.
    pub block_max_score: *mut f32,
    pub block_sum: *mut f32,
    /// The factors of the earlier accumulators and of the current block's when they are merged.
    pub rescale_factor: *mut f32,
    pub block_factor: *mut f32,
}

#[derive(Clone, Copy)]
pub(super) struct Scratch {
    /// The scaled or quantized queries, `query_stride` bytes apart.
    pub queries: *mut u8,
    pub query_stride: usize,
    /// Each query's weighted sum of values over the merged KV blocks, `accumulator_stride` floats apart.
    pub accumulators: *mut f32,
    pub accumulator_stride: usize,
    /// With unpacked values, the current block's accumulators between KV tiles, with the same stride.
    pub block_accumulators: *mut f32,
    /// Each query's scores in the current block. The softmax replaces them with weights.
    pub scores: *mut [f32; KV_BLOCK_LENGTH],
    pub alibi_slopes: *mut f32,
    pub softmax: SoftmaxState,
    /// Per token: whether the block's mask is all zeros; the mask as f32 if it is not; the set of visible cells.
    pub is_mask_zero: *mut bool,
    pub masks: *mut [f32; KV_BLOCK_LENGTH],
    pub visible: *mut u128,
    /// Per cell: its key and its value in KV head 0. A cell that is masked for all tokens has a visible cell's key
    /// and a null value.
    pub keys: *mut [*const u8; KV_BLOCK_LENGTH],
    pub values: *mut [*const u8; KV_BLOCK_LENGTH],
    /// Packed keys or values: `MAX_PANEL_WIDTH` floats for each key element or each cell.
    pub panel: *mut u8,
}

/// The bytes for a scaled or a quantized query. The count of cache lines is odd, so that consecutive queries map to
/// different L1 sets.
pub(super) fn get_query_stride(head_dim: usize) -> usize {
    (head_dim.div_ceil(MAX_LANES) | 1) * MAX_LANES * size_of::<f32>()
}

impl Scratch {
    /// Lays out the scratch for up to `token_count` tokens of `group_count` GQA groups.
    #[inline(always)]
    pub fn allocate(allocator: &mut BumpAllocator, op: &Attention, token_count: usize, group_count: usize) -> Self {
        let (query_count, key_dim) = (token_count * group_count * op.gqa_group_size(), op.keys.view.ne[0]);
        let (query_stride, accumulator_stride) =
            (get_query_stride(key_dim), op.out.ne[0].next_multiple_of(MAX_PANEL_WIDTH));
        let [max_score, sum, block_max_score, block_sum, rescale_factor, block_factor] =
            [(); 6].map(|()| allocator.allocate(query_count + MAX_LANES));
        Self {
            queries: allocator.allocate(query_count * query_stride),
            query_stride,
            accumulators: allocator.allocate(query_count * accumulator_stride),
            accumulator_stride,
            block_accumulators: allocator
                .allocate(query_count.min(group_count * MAX_UNPACKED_QUERIES) * accumulator_stride),
            scores: allocator.allocate(query_count),
            alibi_slopes: allocator.allocate(query_count),
            softmax: SoftmaxState { max_score, sum, block_max_score, block_sum, rescale_factor, block_factor },
            is_mask_zero: allocator.allocate(token_count),
            masks: allocator.allocate(token_count),
            visible: allocator.allocate(token_count),
            keys: allocator.allocate(1),
            values: allocator.allocate(1),
            panel: allocator
                .allocate::<f32>(MAX_PANEL_WIDTH * key_dim.next_multiple_of(MAX_LANES).max(KV_BLOCK_LENGTH))
                .cast(),
        }
    }
}
