//! Advances some columns of one sequence's state through consecutive segments of tokens.
//!
//! ```text
//! state: [head][column][head_dim] f32      tile: [head_dim][2 * LANES columns] f32, in scratch
//!
//! for each 2 * LANES columns:
//!     tile = transpose(state)
//!     for segment:
//!         predicted = dot(tile, decay * key of the segment's first token)
//!         for token:
//!             delta = (value - predicted) * beta
//!             in one pass over i:  tile[i]    = fma(key[i], delta, tile[i] * decay[i])
//!                                  out       += tile[i] * query[i]
//!                                  predicted += tile[i] * (decay * key)[i] of the next token
//!             if the token has a snapshot: snapshot = transpose(tile)
//! ```

use super::{COLUMN_TILE, DeltaNet, MAX_HEAD_DIM};
use crate::op::View;
use crate::op::math::exp;
use crate::simd::multiversion;
use crate::simd::{MAX_LANES, Simd, unroll};
use std::ops::Range;

/// The terms in one FMA chain. Summing short chains is more accurate than one long chain, and hides their latency.
pub(super) const CHAIN_LENGTH: usize = 16;

/// Consecutive tokens of an op. A segment's bits do not depend on how the tokens before it were divided.
pub(super) struct Segment<'a> {
    /// Its `states` and `snapshots` are not used.
    pub op: &'a DeltaNet,
    pub tokens: Range<usize>,
    /// `snapshots[i]` receives the state from `i` tokens before the segment's end. There are at most
    /// `tokens.len().max(1)`, so an empty segment can store the state that it starts with.
    pub snapshots: &'a [*mut f32],
}

/// Two vectors of columns.
type Pair<S> = [<S as Simd>::V; 2];

/// The rows that one head of one sequence has in a view, one for each token.
#[derive(Clone, Copy)]
struct TokenRows {
    first: *mut u8,
    stride: usize,
}

impl TokenRows {
    #[inline(always)]
    fn get_row(self, token: usize) -> *mut f32 {
        self.first.wrapping_add(token * self.stride).cast()
    }
}

/// The operands of one head of one sequence. Resolving them once keeps the divisions out of the token loop.
struct HeadOperands {
    queries: TokenRows,
    keys: TokenRows,
    values: TokenRows,
    gates: TokenRows,
    betas: TokenRows,
    out: TokenRows,
    has_scalar_gate: bool,
}

impl HeadOperands {
    #[inline(always)]
    fn new(op: &DeltaNet, head: usize, sequence: usize) -> Self {
        let get_rows =
            |view: &View, head, sequence| TokenRows { first: view.row_ptr([head, 0, sequence]), stride: view.nb[2] };
        let get_broadcast_rows =
            |view: &View| get_rows(view, head % view.ne[1], sequence / (op.values.ne[3] / view.ne[3]));
        Self {
            queries: get_broadcast_rows(&op.queries),
            keys: get_broadcast_rows(&op.keys),
            values: get_rows(&op.values, head, sequence),
            gates: get_rows(&op.gates, head, sequence),
            betas: get_rows(&op.betas, head, sequence),
            out: get_rows(&op.out, head, sequence),
            has_scalar_gate: op.gates.ne[0] == 1,
        }
    }
}

/// One token's decay factor for each key element, and its key multiplied by those factors.
struct Decay {
    factors: [f32; MAX_HEAD_DIM],
    keys: [f32; MAX_HEAD_DIM],
}

impl Decay {
    /// # Safety
    /// The gates and keys of `operands` must be valid for reads at `token`, and have the head dimension `head_dim`.
    #[inline(always)]
    unsafe fn load<S: Simd>(&mut self, simd: S, operands: &HeadOperands, head_dim: usize, token: usize) {
        let (gates, key) = (operands.gates.get_row(token), operands.keys.get_row(token));
        // SAFETY: `key` has `head_dim <= MAX_HEAD_DIM` floats, and `gates` has as many or one.
        unsafe {
            let head_factor = exp(simd, simd.load_splat(gates));
            for index in (0..head_dim).step_by(S::LANES) {
                let factors =
                    if operands.has_scalar_gate { head_factor } else { exp(simd, simd.load(gates.add(index))) };
                simd.store(self.factors.as_mut_ptr().add(index), factors);
                simd.store(self.keys.as_mut_ptr().add(index), simd.fmul(factors, simd.load(key.add(index))));
            }
        }
    }
}

/// Transposes `2 * S::LANES` state `rows` into `tile` if `TO_TILE`, and otherwise back. Prefetches as many bytes from
/// `prefetch_start`.
///
/// # Safety
/// `rows` must have `2 * S::LANES * head_dim` floats, and `tile` `head_dim` pairs. The destination must be writable,
/// and `head_dim` a multiple of `S::LANES`.
#[cfg_attr(optimized, inline(always))]
unsafe fn transpose_state<S: Simd, const TO_TILE: bool>(
    simd: S,
    rows: *mut f32,
    tile: *mut Pair<S>,
    head_dim: usize,
    prefetch_start: *const f32,
) {
    debug_assert!(head_dim.is_multiple_of(S::LANES));
    for vector in 0..2 {
        for first in (0..head_dim).step_by(S::LANES) {
            let row_address = |index: usize| rows.wrapping_add((vector * S::LANES + index) * head_dim + first);
            let tile_address =
                |index: usize| tile.wrapping_add(first + index).cast::<f32>().wrapping_add(vector * S::LANES);
            let mut square = [simd.zero(); MAX_LANES];
            // SAFETY: `first + S::LANES <= head_dim`, so the square lies in both `rows` and `tile`.
            unsafe {
                for index in 0..S::LANES {
                    simd.prefetch(prefetch_start.wrapping_add((vector * head_dim + first + index) * S::LANES).cast());
                    square[index] = simd.load(if TO_TILE { row_address(index) } else { tile_address(index) });
                }
                simd.transpose(&mut square);
                for index in 0..S::LANES {
                    simd.store(if TO_TILE { tile_address(index) } else { row_address(index) }, square[index]);
                }
            }
        }
    }
}

/// Computes `N` dot products over `head_dim` elements. `term(index, accumulators)` adds one element to each.
#[inline(always)]
fn accumulate_dots<S: Simd, const N: usize>(
    simd: S,
    head_dim: usize,
    mut term: impl FnMut(usize, &mut [Pair<S>; N]),
) -> [Pair<S>; N] {
    let mut totals = [[simd.zero(); 2]; N];
    for chain in 0..head_dim / CHAIN_LENGTH {
        let mut accumulators = [[simd.zero(); 2]; N];
        for unrolled_group in 0..CHAIN_LENGTH / 8 {
            unroll!(index < 8 => {
                term(chain * CHAIN_LENGTH + 8 * unrolled_group + index, &mut accumulators);
            });
        }
        for result in 0..N {
            totals[result] = [
                simd.fadd(totals[result][0], accumulators[result][0]),
                simd.fadd(totals[result][1], accumulators[result][1]),
            ];
        }
    }
    totals
}

/// The bytes of scratch that [`advance_columns`] needs.
pub(super) fn get_tile_bytes(head_dim: usize) -> usize {
    size_of::<f32>() * head_dim * COLUMN_TILE
}

/// # Safety
/// `segments` must not be empty. Their ops must have valid views with the same `head_dim`, which include `sequence` and
/// their `tokens`. `columns` must be multiples of `COLUMN_TILE` within `0..heads * head_dim`. The floats
/// `columns.start * head_dim..columns.end * head_dim` from `state` must be valid for reads, and those from each
/// snapshot for writes. `scratch` must be vector-aligned and have [`get_tile_bytes`].
#[inline(always)]
unsafe fn advance_columns<S: Simd>(
    simd: S,
    segments: &[Segment<'_>],
    sequence: usize,
    columns: Range<usize>,
    state: *mut f32,
    scratch: *mut u8,
) {
    const { assert!(COLUMN_TILE.is_multiple_of(2 * S::LANES)) };
    let (head_dim, tile) = (segments[0].op.values.ne[0], scratch.cast::<Pair<S>>());
    debug_assert!(
        columns.start.is_multiple_of(COLUMN_TILE) && columns.end.is_multiple_of(COLUMN_TILE) && tile.is_aligned()
    );
    debug_assert!(segments.iter().all(|Segment { op, tokens, snapshots }| {
        let [segment_dim, head_count, token_count, sequence_count] = op.values.ne;
        segment_dim == head_dim
            && columns.end <= head_dim * head_count
            && tokens.end <= token_count
            && sequence < sequence_count
            && snapshots.len() <= tokens.len().max(1)
    }));
    let scale = simd.splat_float(1.0 / (head_dim as f32).sqrt());
    let [mut first_decay, mut second_decay] =
        [(); 2].map(|()| Decay { factors: [0.0; MAX_HEAD_DIM], keys: [0.0; MAX_HEAD_DIM] });
    let (mut decay, mut next) = (&mut first_decay, &mut second_decay);
    for first in columns.clone().step_by(2 * S::LANES) {
        let (head, column, offset) = (first / head_dim, first % head_dim, first * head_dim);
        // Each pass prefetches the next rows of the state or of its snapshot, unless they belong to another chunk.
        let next_offset = (first + 2 * S::LANES).min(columns.end - 2 * S::LANES) * head_dim;
        let prefetch_start = state.wrapping_add(next_offset);
        // SAFETY: `column + 2 * S::LANES <= head_dim`, every token index is in its segment's `tokens`, and `tile` has
        // `head_dim` pairs. `state` and each snapshot have `2 * S::LANES * head_dim` floats at `offset`.
        unsafe {
            transpose_state::<S, true>(simd, state.wrapping_add(offset), tile, head_dim, prefetch_start);
            for &Segment { op, ref tokens, snapshots } in segments {
                if tokens.is_empty() {
                    if let Some(snapshot) = snapshots.first() {
                        transpose_state::<S, false>(
                            simd,
                            snapshot.wrapping_add(offset),
                            tile,
                            head_dim,
                            prefetch_start,
                        );
                    }
                    continue;
                }
                let (operands, last_token) = (HeadOperands::new(op, head, sequence), tokens.end - 1);
                next.load(simd, &operands, head_dim, tokens.start);
                let [mut predicted] = accumulate_dots(
                    simd,
                    head_dim,
                    #[inline(always)]
                    |index, [accumulators]| {
                        let key = simd.load_splat(next.keys.as_ptr().add(index));
                        for vector in 0..2 {
                            simd.prefetch(prefetch_start.wrapping_add((2 * index + vector) * S::LANES).cast());
                            accumulators[vector] = simd.fma((*tile.add(index))[vector], key, accumulators[vector]);
                        }
                    },
                );
                for token in tokens.clone() {
                    let prefetch_token = (token + 4).min(last_token);
                    std::mem::swap(&mut decay, &mut next);
                    next.load(simd, &operands, head_dim, (token + 1).min(last_token));
                    for index in (0..head_dim).step_by(MAX_LANES) {
                        simd.prefetch(operands.keys.get_row(prefetch_token).add(index).cast());
                        simd.prefetch(operands.queries.get_row(prefetch_token).add(index).cast());
                    }
                    let (query, key, beta) = (
                        operands.queries.get_row(token),
                        operands.keys.get_row(token),
                        simd.load_splat(operands.betas.get_row(token)),
                    );
                    let mut deltas = [simd.zero(); 2];
                    for vector in 0..2 {
                        let first_column = column + vector * S::LANES;
                        simd.prefetch(operands.values.get_row(prefetch_token).add(first_column).cast());
                        deltas[vector] = simd.fmul(
                            simd.fsub(simd.load(operands.values.get_row(token).add(first_column)), predicted[vector]),
                            beta,
                        );
                    }
                    // One pass updates the state, multiplies it by the query, and predicts the next token's value.
                    let out;
                    [out, predicted] = accumulate_dots(
                        simd,
                        head_dim,
                        #[inline(always)]
                        |index, [out, predicted]| {
                            let (factor, key) =
                                (simd.load_splat(decay.factors.as_ptr().add(index)), simd.load_splat(key.add(index)));
                            let (query, next_key) =
                                (simd.load_splat(query.add(index)), simd.load_splat(next.keys.as_ptr().add(index)));
                            for vector in 0..2 {
                                let element = &mut (*tile.add(index))[vector];
                                *element = simd.fma(key, deltas[vector], simd.fmul(*element, factor));
                                // Without the barriers, LLVM hoists all state updates and spills registers.
                                out[vector] = simd.optimization_barrier(simd.fma(*element, query, out[vector]));
                                predicted[vector] =
                                    simd.optimization_barrier(simd.fma(*element, next_key, predicted[vector]));
                            }
                        },
                    );
                    for vector in 0..2 {
                        simd.store(
                            operands.out.get_row(token).add(column + vector * S::LANES),
                            simd.fmul(out[vector], scale),
                        );
                    }
                    if let Some(snapshot) = snapshots.get(last_token - token) {
                        transpose_state::<S, false>(
                            simd,
                            snapshot.wrapping_add(offset),
                            tile,
                            head_dim,
                            snapshot.wrapping_add(next_offset),
                        );
                    }
                }
            }
        }
    }
}

multiversion!(Float: pub(super) delta_net_entry = advance_columns(
    segments: &[Segment<'_>], sequence: usize, columns: Range<usize>, state: *mut f32, scratch: *mut u8
));
