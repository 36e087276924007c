//! The mask and the online softmax of one KV block.
//!
//! ```text
//! scores: [KV_BLOCK_LENGTH] f32 per query, with a cell in each lane
//!
//! scores    = visible ? fma(alibi_slope, mask, softcap(scores)) : -inf
//! block_max = max(scores)
//! scores    = fast_exp(scores - block_max);  block_sum = sum(scores)
//! (max_score, sum) = merge((max_score, sum), (block_max, block_sum))
//! ```

use super::KV_BLOCK_LENGTH;
use super::scratch::SoftmaxState;
use crate::op::DataType;
use crate::op::math::{exp_below_89, fast_exp, reduce_max, reduce_sum, tanh};
use crate::simd::{MAX_LANES, Simd};

/// The maximum score of no cells. It is finite, so that `-inf - INITIAL_MAX_SCORE` is not NaN.
pub(super) const INITIAL_MAX_SCORE: f32 = -f32::MAX;

/// Whether `mask` is null or all +0, as it is for most blocks.
///
/// # Safety
/// `mask` must be null, or valid for reads of `KV_BLOCK_LENGTH` values of `mask_type`, which is F16 or F32.
#[inline(always)]
pub(super) unsafe fn is_mask_zero(mask: *const u8, mask_type: DataType) -> bool {
    let is_part_zero = |index: usize| {
        // SAFETY: a non-null `mask` has the bytes of one such array in F16, and of two in F32.
        let words = unsafe { mask.cast::<[u64; KV_BLOCK_LENGTH / 4]>().add(index).read_unaligned() };
        words.into_iter().fold(0, |bits, word| bits | word) == 0
    };
    mask.is_null() || (is_part_zero(0) && (mask_type == DataType::F16 || is_part_zero(1)))
}

/// Converts `cell_count` mask values to f32, padded with -inf. A null `mask` is all zeros. Returns the visible cells.
///
/// # Safety
/// `mask` must be null, or valid for reads of `cell_count` values of `mask_type`, which is F16 or F32.
/// `cell_count` must be in `1..=KV_BLOCK_LENGTH`.
#[cfg_attr(optimized, inline(always))]
pub(super) unsafe fn load_mask<S: Simd>(
    simd: S,
    mask: *const u8,
    mask_type: DataType,
    cell_count: usize,
    out: &mut [f32; KV_BLOCK_LENGTH],
) -> u128 {
    debug_assert!((1..=KV_BLOCK_LENGTH).contains(&cell_count));
    let mut visible = [0u64; 2];
    for vector in 0..KV_BLOCK_LENGTH / S::LANES {
        let cell = vector * S::LANES;
        // SAFETY: the load stops at `cell_count` values of `mask`, and `cell + S::LANES <= out.len()`.
        unsafe {
            let floats = match mask_type {
                _ if mask.is_null() => simd.zero(),
                DataType::F16 => DataType::F16.load(simd, mask, cell, cell_count),
                _ => DataType::F32.load(simd, mask, cell, cell_count),
            };
            visible[cell / 64] |=
                u64::from(simd.movemask_lt(simd.splat_float(f32::NEG_INFINITY), floats)) << (cell % 64);
            simd.store(out.as_mut_ptr().add(cell), floats);
        }
    }
    if cell_count < KV_BLOCK_LENGTH {
        out[cell_count..].fill(f32::NEG_INFINITY);
    }
    (u128::from(visible[1]) << 64 | u128::from(visible[0])) & u128::MAX >> (KV_BLOCK_LENGTH - cell_count)
}

/// Applies `softcap` and `mask` to one query's `scores`. Returns their maximum, which ignores NaN.
#[cfg_attr(optimized, inline(always))]
pub(super) fn apply_mask_and_find_max<S: Simd>(
    simd: S,
    scores: &mut [f32; KV_BLOCK_LENGTH],
    mask: Option<&[f32; KV_BLOCK_LENGTH]>,
    alibi_slope: f32,
    softcap: f32,
) -> f32 {
    let (scores, masked) = (scores.as_mut_ptr().cast::<S::V>(), simd.splat_float(f32::NEG_INFINITY));
    let mut max_score = simd.splat_float(INITIAL_MAX_SCORE);
    // SAFETY: `scores` and `mask` each have `KV_BLOCK_LENGTH / S::LANES` vectors.
    unsafe {
        if softcap != 0.0 {
            for vector in 0..KV_BLOCK_LENGTH / S::LANES {
                simd.store(
                    scores.add(vector),
                    simd.fmul(simd.splat_float(softcap), tanh(simd, simd.load(scores.add(vector)))),
                );
            }
        }
        let Some(mask) = mask else {
            for vector in 0..KV_BLOCK_LENGTH / S::LANES {
                max_score = simd.fmax(simd.load(scores.add(vector)), max_score);
            }
            return simd.first(reduce_max(simd, max_score));
        };
        for vector in 0..KV_BLOCK_LENGTH / S::LANES {
            let mask = simd.load(mask.as_ptr().add(vector * S::LANES));
            let score = simd.select_lt(
                masked,
                mask,
                simd.fma(simd.splat_float(alibi_slope), mask, simd.load(scores.add(vector))),
                masked,
            );
            max_score = simd.fmax(score, max_score);
            simd.store(scores.add(vector), score);
        }
    }
    simd.first(reduce_max(simd, max_score))
}

/// Replaces +inf with `f32::MAX` in `scores` and `max_score`, so that their difference is 0 and not NaN. It is inlined
/// because a call would spill the caller's vector registers.
#[inline(always)]
pub(super) fn saturate_scores<S: Simd>(simd: S, scores: &mut [f32; KV_BLOCK_LENGTH], max_score: &mut f32) {
    for vector in scores.chunks_exact_mut(S::LANES) {
        // SAFETY: `vector` has `S::LANES` floats.
        unsafe { simd.store(vector.as_mut_ptr(), simd.fmin(simd.splat_float(f32::MAX), simd.load(vector.as_ptr()))) };
    }
    *max_score = f32::MAX;
}

/// Replaces each score with the weight `fast_exp(score - max_score)`. Returns the sum of the weights.
#[cfg_attr(optimized, inline(always))]
pub(super) fn exp_and_sum<S: Simd>(simd: S, scores: &mut [f32; KV_BLOCK_LENGTH], max_score: f32) -> f32 {
    let mut accumulators = [simd.zero(); 2];
    for lanes in scores.as_chunks_mut::<MAX_LANES>().0 {
        for vector in 0..MAX_LANES / S::LANES {
            // SAFETY: `lanes` has `MAX_LANES / S::LANES` vectors.
            unsafe {
                let address = lanes.as_mut_ptr().add(vector * S::LANES);
                let weights = fast_exp(simd, simd.fsub(simd.load(address), simd.splat_float(max_score)));
                accumulators[vector] = simd.fadd(accumulators[vector], weights);
                simd.store(address, weights);
            }
        }
    }
    reduce_sum(simd, accumulators)
}

/// Merges a block's softmax into `max_score` and `sum`. Returns `[rescale_factor, block_factor]`, the factors of the
/// earlier accumulators and of the block's.
#[inline(always)]
pub(super) fn merge_softmax<S: Simd>(
    simd: S,
    (max_score, sum): (&mut S::V, &mut S::V),
    block_max_score: S::V,
    block_sum: S::V,
) -> [S::V; 2] {
    let merged = simd.fmax(block_max_score, *max_score);
    let (rescale_factor, block_factor) =
        (exp_below_89(simd, simd.fsub(*max_score, merged)), exp_below_89(simd, simd.fsub(block_max_score, merged)));
    (*max_score, *sum) = (merged, simd.fma(block_sum, block_factor, simd.fmul(*sum, rescale_factor)));
    [rescale_factor, block_factor]
}

impl SoftmaxState {
    /// Applies [`merge_softmax`] to `query_count` queries, with a query in each lane.
    ///
    /// # Safety
    /// Each array must have `query_count + MAX_LANES` floats, initialized except for the two factors.
    #[inline(always)]
    pub unsafe fn merge_block<S: Simd>(&self, simd: S, query_count: usize) {
        for query in (0..query_count).step_by(S::LANES) {
            // SAFETY: `query + S::LANES <= query_count + MAX_LANES`, the length of each array.
            unsafe {
                let (mut max_score, mut sum) = (simd.load(self.max_score.add(query)), simd.load(self.sum.add(query)));
                let (block_max_score, block_sum) =
                    (simd.load(self.block_max_score.add(query)), simd.load(self.block_sum.add(query)));
                let [rescale_factor, block_factor] =
                    merge_softmax(simd, (&mut max_score, &mut sum), block_max_score, block_sum);
                for (array, value) in [
                    (self.max_score, max_score),
                    (self.sum, sum),
                    (self.rescale_factor, rescale_factor),
                    (self.block_factor, block_factor),
                ] {
                    simd.store(array.add(query), value);
                }
            }
        }
    }
}
