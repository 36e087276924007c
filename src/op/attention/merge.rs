//! Normalizes a query's result, and merges the KV blocks that different threads computed.
//!
//! ```text
//! for slot in carried result, then the pass's blocks in index order:
//!     rescale_factor, block_factor = merge_softmax(slot.max_score, slot.sum)
//!     accumulators = fma(slot.accumulators, block_factor, accumulators * rescale_factor)
//! last pass: out = accumulators / sum, with the sink      other passes: carry the result in slot 0
//! ```

use super::softmax::{INITIAL_MAX_SCORE, merge_softmax};
use super::{Attention, MAX_HEAD_DIM};
use crate::op::View;
use crate::op::math::store_partial;
use crate::simd::{MAX_LANES, Simd, multiversion};
use std::ops::Range;

/// The `sum` of a slot whose KV block has no visible cell. The rest of that slot is uninitialized.
pub(super) const EMPTY_SLOT: f32 = -1.0;

/// The partial results of one pass. Each row of the output has a row of slots here: slot 0 carries the merged result
/// of the earlier passes, and each further slot holds one KV block's result.
///
/// ```text
/// slot: [ accumulators: padded_dim floats | max_score, sum, padding: MAX_LANES floats ]
/// ```
#[derive(Clone, Copy)]
pub(super) struct Partials {
    pub view: View,
    /// The values' head dimension, rounded up to `MAX_LANES`.
    pub padded_dim: usize,
    first_block: usize,
    block_count: usize,
}

impl Partials {
    /// The bytes of one slot for every row of `out`.
    pub fn slot_bytes(out: &View) -> usize {
        size_of::<f32>() * (out.ne[0].next_multiple_of(MAX_LANES) + MAX_LANES) * out.row_count()
    }

    /// Describes `slot_count * slot_bytes(out)` bytes at `buffer` as the results of `kv_blocks`.
    pub fn new(buffer: *mut u8, out: &View, slot_count: usize, kv_blocks: &Range<usize>) -> Self {
        assert!(kv_blocks.len() < slot_count);
        let padded_dim = out.ne[0].next_multiple_of(MAX_LANES);
        let view = View::dense(buffer, 4, [slot_count * (padded_dim + MAX_LANES), out.ne[1], out.ne[2], out.ne[3]]);
        Self { view, padded_dim, first_block: kv_blocks.start, block_count: kv_blocks.len() }
    }

    #[inline(always)]
    fn slot_ptr(&self, row_index: [usize; 3], slot: usize) -> *mut f32 {
        debug_assert!(slot <= self.block_count);
        self.view.row_ptr(row_index).cast::<f32>().wrapping_add(slot * (self.padded_dim + MAX_LANES))
    }

    #[inline(always)]
    pub fn block_ptr(&self, row_index: [usize; 3], kv_block: usize) -> *mut f32 {
        self.slot_ptr(row_index, 1 + kv_block - self.first_block)
    }
}

/// Merges the sink, divides `accumulators` by `sum`, and writes row `row_index` of `op.out`. Returns whether that row
/// contains a NaN.
///
/// # Safety
/// `accumulators` must be valid for reads of `op.out.ne[0]` floats, rounded up to `S::LANES`. `op.out` must be valid
/// for writes of row `row_index`, and `op.sinks` for reads of `op.out.ne[1]` floats.
#[cfg_attr(optimized, inline(always))]
pub(super) unsafe fn write_output_row<S: Simd>(
    simd: S,
    op: &Attention,
    row_index: [usize; 3],
    accumulators: *const f32,
    max_score: f32,
    sum: f32,
) -> bool {
    debug_assert!((0..3).all(|dim| row_index[dim] < op.out.ne[dim + 1]));
    let (mut max_score, mut sum, mut rescale_factor) =
        (simd.splat_float(max_score), simd.splat_float(sum), simd.splat_float(1.0));
    let (out, head_dim, mut has_nan) = (op.out.row_ptr(row_index).cast::<f32>(), op.out.ne[0], false);
    // SAFETY: `row_index[0]` is a head of `op.sinks`. `out` has `head_dim` floats, and `accumulators` whole vectors.
    unsafe {
        if let Some(sinks) = op.sinks {
            let sink =
                simd.fmin(simd.splat_float(f32::MAX), simd.load_splat(sinks.data.cast::<f32>().add(row_index[0])));
            [rescale_factor, _] = merge_softmax(simd, (&mut max_score, &mut sum), sink, simd.splat_float(1.0));
        }
        let factor = if simd.first(sum) == 0.0 { simd.zero() } else { simd.fdiv(rescale_factor, sum) };
        for index in (0..head_dim).step_by(S::LANES) {
            // Adding +0 turns -0 into +0, so that masked cells cannot affect the sign of a zero.
            store_partial(
                simd,
                out.add(index),
                simd.fadd(simd.fmul(simd.load(accumulators.add(index)), factor), simd.zero()),
                head_dim - index,
            );
        }
        for index in 0..head_dim {
            has_nan |= out.add(index).read_unaligned().is_nan();
        }
    }
    has_nan
}

/// Merges the slots of `rows`, into `op.out` if `is_last_pass` and otherwise into slot 0.
///
/// # Safety
/// `rows` must be rows of `op.out`, and the views of `op` valid. In those rows of `partials`, each block's slot must be
/// initialized, and slot 0 too unless this is the first pass.
#[inline(always)]
unsafe fn merge_partials<S: Simd>(
    simd: S,
    op: &Attention,
    partials: &Partials,
    is_last_pass: bool,
    rows: Range<usize>,
) {
    debug_assert!(rows.end <= op.out.row_count());
    let (padded_dim, mut accumulators) = (partials.padded_dim, [0f32; MAX_HEAD_DIM]);
    for row_index in op.out.iter_row_indices(rows) {
        let (mut max_score, mut sum) = (simd.splat_float(INITIAL_MAX_SCORE), simd.zero());
        accumulators[..padded_dim].fill(0.0);
        // SAFETY: each slot has `padded_dim + MAX_LANES` floats, and `accumulators` at least `padded_dim`.
        unsafe {
            // Merging into the initial state multiplies by exactly 1, so the carried result keeps its bits.
            for slot_index in usize::from(partials.first_block == 0)..partials.block_count + 1 {
                let slot = partials.slot_ptr(row_index, slot_index);
                if *slot.add(padded_dim + 1) == EMPTY_SLOT {
                    continue;
                }
                let (block_max_score, block_sum) =
                    (simd.load_splat(slot.add(padded_dim)), simd.load_splat(slot.add(padded_dim + 1)));
                let [rescale_factor, block_factor] =
                    merge_softmax(simd, (&mut max_score, &mut sum), block_max_score, block_sum);
                for index in (0..padded_dim).step_by(S::LANES) {
                    let address = accumulators.as_mut_ptr().add(index);
                    simd.store(
                        address,
                        simd.fma(
                            simd.load(slot.add(index)),
                            block_factor,
                            simd.fmul(simd.load(address), rescale_factor),
                        ),
                    );
                }
            }
            if is_last_pass {
                write_output_row(simd, op, row_index, accumulators.as_ptr(), simd.first(max_score), simd.first(sum));
            } else {
                let carry = partials.slot_ptr(row_index, 0);
                carry.copy_from_nonoverlapping(accumulators.as_ptr(), padded_dim);
                carry.add(padded_dim).cast::<[f32; 2]>().write([simd.first(max_score), simd.first(sum)]);
            }
        }
    }
}

multiversion!(Float: pub(super) merge_entry = merge_partials(
    op: &Attention, partials: &Partials, is_last_pass: bool, rows: Range<usize>
));
