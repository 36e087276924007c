//! Writes the finished results of 16 tokens.

use super::panel::ROW_TILE;
use super::tables::TOKEN_TILE;
use crate::op::math::store_partial;
use crate::op::matmul::activations::ActivationRow;
use crate::op::matmul::weights::WeightTile;
use crate::simd::{Simd256, multiversion};

/// Transposes `[row][token]` accumulators into the tokens' outputs.
///
/// # Safety
/// `row_accumulators` must be valid for reads of 16 floats for each of `row_count` rows, rounded up to `ROW_TILE`.
/// Each of the at most 16 `tokens` must have an output of `row_count` floats.
#[inline(always)]
unsafe fn store_results<S: Simd256>(s: S, row_accumulators: *const f32, row_count: usize, tokens: &[ActivationRow]) {
    debug_assert!(tokens.len() <= TOKEN_TILE);
    let rows =
        WeightTile { start: row_accumulators.cast(), stride: 4 * TOKEN_TILE, row_count: usize::MAX, block_count: 1 };
    // Four outputs at a time, because they are often 4096 bytes apart and then share one cache set.
    for (index, four_tokens) in tokens.chunks(4).enumerate() {
        let next_tokens = tokens.chunks(4).nth(index + 1).unwrap_or_default();
        for first_row in (0..row_count).step_by(ROW_TILE) {
            // The outputs are rarely in the cache.
            for token in next_tokens {
                s.prefetch(token.output.wrapping_add(first_row).cast());
            }
            // SAFETY: the loads stay in the padded rows, and the stores stop at `row_count`.
            unsafe {
                let columns = s.load_u32x4(&rows.lane_pointers::<S>(first_row), 16 * index);
                for (token, column) in four_tokens.iter().zip(columns) {
                    store_partial(s, token.output.add(first_row), column, row_count - first_row);
                }
            }
        }
    }
}

multiversion!(Lut256: pub(super) store_results_entry = store_results(
    row_accumulators: *const f32, row_count: usize, tokens: &[ActivationRow]
));
