//! The scores of one GQA group in one KV tile. Keys are transposed so that each lane holds one cell. A score is then a
//! single FMA chain over the key's elements, and the scores have the layout of the mask.
//!
//! ```text
//! panel: [head_dim][panel_width] f32      scores: [query][KV_BLOCK_LENGTH] f32
//!
//! many queries: for each panel_width cells:
//!                   panel = transpose(keys)
//!                   for each QUERY_TILE queries: scores = multiply_tile(panel, queries)
//! few queries:  for each LANES cells x LANES elements:
//!                   square = transpose(keys), in registers
//!                   for query, for element: scores = fma(square[element], broadcast(query[element]), scores)
//! ```

use super::operand::{GroupOperands, get_cell_range};
use super::prefetch::Prefetcher;
use super::quantized::{
    QUANTIZED_QUERY_TILE, multiply_quantized_tile, pack_quantized_keys, quantize_query, words_per_block,
};
use super::scratch::Scratch;
use super::tile::{Accumulators, QUERY_TILE, multiply_tile, panel_vectors, panel_width, with_count};
use super::{KV_BLOCK_LENGTH, KV_TILE_LENGTH};
use crate::format::SUB_BLOCK_LENGTH;
use crate::op::data_type::with_data_type;
use crate::op::{CACHE_LINE, DataType};
use crate::simd::{LanePointers, MAX_LANES, Simd};
use std::mem::MaybeUninit;

/// Multiplies `query` by `scale`, and quantizes it if `key_type` is quantized.
///
/// # Safety
/// `query` must be valid for reads of `head_dim` floats, which are whole blocks of `key_type`. `out` must be aligned to
/// 4 bytes and valid for writes of `get_query_stride(head_dim)` bytes.
#[cfg_attr(optimized, inline(always))]
pub(super) unsafe fn pack_query<S: Simd>(
    simd: S,
    key_type: DataType,
    query: *const u8,
    head_dim: usize,
    scale: f32,
    out: *mut u8,
) {
    // SAFETY: `query` has `head_dim` floats, and `out` has `head_dim` floats rounded up to whole vectors.
    unsafe {
        if !key_type.is_quantized() {
            for index in (0..head_dim).step_by(S::LANES) {
                simd.store(
                    out.cast::<f32>().add(index),
                    simd.fmul(DataType::F32.load(simd, query, index, head_dim), simd.splat_float(scale)),
                );
            }
            return;
        }
        quantize_query::<S>(query, head_dim, scale, out);
    }
}

/// Returns `S::LANES` vectors, of which vector `i` holds element `first + i` of every key.
///
/// # Safety
/// Each of the first `S::LANES` `keys` must be valid for reads of `first + S::LANES` elements at `head_offset`.
#[inline(always)]
unsafe fn load_transposed<S: Simd>(
    simd: S,
    data_type: DataType,
    keys: &[*const u8],
    head_offset: usize,
    first: usize,
) -> [S::V; MAX_LANES] {
    debug_assert!(keys.len() >= S::LANES && !data_type.is_quantized());
    if data_type == DataType::F16 {
        // SAFETY: each key has `S::LANES` elements from `first`.
        return unsafe { simd.load_f16_transposed(keys, head_offset + data_type.bytes(first)) };
    }
    let mut square = [simd.zero(); MAX_LANES];
    for lane in 0..S::LANES {
        // SAFETY: `keys[lane]` has `S::LANES` elements from `first`.
        square[lane] =
            unsafe { data_type.load_full_vector(simd, keys[lane].add(head_offset + data_type.bytes(first))) };
    }
    simd.transpose(&mut square);
    square
}

/// Transposes `S::LANES` keys into one vector of each step of a panel.
///
/// # Safety
/// Each of those `keys` must be valid for reads of `head_dim` elements at `head_offset`. `panel` must be valid for
/// writes of one vector in each of `head_dim.max(S::LANES)` steps, `panel_vectors` vectors apart.
#[inline(always)]
pub(super) unsafe fn pack_float_keys<S: Simd>(
    simd: S,
    data_type: DataType,
    keys: &LanePointers,
    head_offset: usize,
    head_dim: usize,
    panel: *mut S::V,
) {
    for first in (0..head_dim).step_by(S::LANES) {
        // The last square overlaps the previous one to stay in bounds. Keys shorter than a vector are zero-padded.
        let (first, mut copies, mut sources) =
            (first.min(head_dim.saturating_sub(S::LANES)), MaybeUninit::<[S::V; MAX_LANES]>::uninit(), keys);
        let mut padded_keys = [std::ptr::null(); MAX_LANES];
        // SAFETY: `first + S::LANES <= head_dim.max(S::LANES)`, and a copy has the bytes of `S::LANES` elements.
        unsafe {
            for lane in 0..if head_dim < S::LANES { S::LANES } else { 0 } {
                let copy = copies.as_mut_ptr().cast::<S::V>().add(lane);
                copy.write(simd.zero());
                copy.cast::<u8>().copy_from_nonoverlapping(keys[lane].add(head_offset), data_type.bytes(head_dim));
                padded_keys[lane] = copy.cast::<u8>().cast_const();
            }
            if head_dim < S::LANES {
                sources = &padded_keys;
            }
            let square =
                load_transposed(simd, data_type, sources, if head_dim < S::LANES { 0 } else { head_offset }, first);
            for step in 0..S::LANES {
                simd.store(panel.add((first + step) * panel_vectors::<S>()), square[step]);
            }
        }
    }
}

/// [`compute_scores`] without a panel. Between squares, the accumulators are kept in `scratch.scores`.
///
/// # Safety
/// `operands` and `scratch` must meet the preconditions of [`compute_scores`]. `data_type` must be the keys' float
/// type, and `operands.head_dim` a multiple of `S::LANES`.
#[inline(always)]
unsafe fn compute_scores_unpacked<S: Simd>(
    simd: S,
    data_type: DataType,
    operands: &GroupOperands,
    scratch: &Scratch,
    prefetcher: &mut Prefetcher,
    prefetch_bytes: usize,
) {
    let (GroupOperands { head_offset, head_dim, query_count, .. }, query_stride) =
        (*operands, scratch.query_stride / 4);
    debug_assert!(data_type == operands.data_type && head_dim.is_multiple_of(S::LANES));
    let cells = get_cell_range(operands.visible);
    let cells = cells.start / KV_TILE_LENGTH * KV_TILE_LENGTH..cells.end.next_multiple_of(KV_TILE_LENGTH);
    let (bytes_per_square, mut local_prefetcher) =
        (prefetch_bytes.div_ceil(cells.len() / S::LANES * (head_dim / S::LANES)), *prefetcher);
    // SAFETY: `cells` lies in the KV block, `first + S::LANES <= head_dim`, and each row is below `query_count`.
    unsafe {
        let (queries, scores) = (
            scratch.queries.cast::<f32>().add(operands.first_query * query_stride),
            scratch.scores.add(operands.first_query),
        );
        for tile_start in cells.step_by(KV_TILE_LENGTH) {
            // Each cache line of f16 is consumed at once, because keys at a power-of-two stride evict each other from
            // L1.
            for line in (0..head_dim).step_by(CACHE_LINE / 2) {
                for cell in (tile_start..tile_start + KV_TILE_LENGTH).step_by(S::LANES) {
                    let keys = std::slice::from_raw_parts(scratch.keys.cast::<*const u8>().add(cell), S::LANES);
                    for first in (line..head_dim.min(line + CACHE_LINE / 2)).step_by(S::LANES) {
                        local_prefetcher.prefetch(simd, bytes_per_square);
                        let square = load_transposed(simd, data_type, keys, head_offset, first);
                        // Two FMA chains are interleaved. An odd last query is computed in both.
                        for row in (0..query_count).step_by(2) {
                            let (rows, mut accumulators) = ([row, (row + 1).min(query_count - 1)], [simd.zero(); 2]);
                            for chain in 0..if first > 0 { 2 } else { 0 } {
                                accumulators[chain] = simd.load(scores.add(rows[chain]).cast::<f32>().add(cell));
                            }
                            let elements = [
                                queries.add(rows[0] * query_stride + first),
                                queries.add(rows[1] * query_stride + first),
                            ];
                            for step in 0..S::LANES {
                                for chain in 0..2 {
                                    let query = simd.load_splat(elements[chain].add(step));
                                    accumulators[chain] = simd.fma(square[step], query, accumulators[chain]);
                                }
                            }
                            for chain in 0..2 {
                                simd.store(scores.add(rows[chain]).cast::<f32>().add(cell), accumulators[chain]);
                            }
                        }
                    }
                }
            }
        }
    }
    *prefetcher = local_prefetcher;
}

/// # Safety
/// `scores` must be valid for writes of `N` rows, and `first_cell + panel_width <= KV_BLOCK_LENGTH`.
#[inline(always)]
unsafe fn store_scores<S: Simd, const N: usize>(
    simd: S,
    accumulators: [Accumulators<S>; N],
    scores: *mut [f32; KV_BLOCK_LENGTH],
    first_cell: usize,
) {
    debug_assert!(first_cell + panel_width::<S>() <= KV_BLOCK_LENGTH);
    for row in 0..N {
        for vector in 0..panel_vectors::<S>() {
            // SAFETY: `row < N`, and the vector ends at or before `first_cell + panel_width`.
            unsafe {
                simd.store(scores.add(row).cast::<f32>().add(first_cell + vector * S::LANES), accumulators[row][vector])
            };
        }
    }
}

/// Computes each query's scores for its visible cells in the tile, and prefetches about `prefetch_bytes`. The scores of
/// masked cells are unspecified.
///
/// # Safety
/// `scratch` must hold the packed queries `first_query..first_query + query_count` of `operands`, and the KV block's
/// `keys` and `visible`. Each key must have `head_dim` elements at `head_offset`. `operands.visible` must not be 0.
#[cfg_attr(optimized, inline(always))]
pub(super) unsafe fn compute_scores<S: Simd>(
    simd: S,
    operands: &GroupOperands,
    scratch: &Scratch,
    prefetcher: &mut Prefetcher,
    prefetch_bytes: usize,
) {
    let GroupOperands { data_type, head_offset, head_dim, .. } = *operands;
    debug_assert!(operands.visible != 0 && 4 * head_dim <= scratch.query_stride);
    if operands.has_unpacked_keys::<S>() {
        // SAFETY: `has_unpacked_keys` checked the type and that `head_dim` is a multiple of `S::LANES`.
        return with_data_type!(data_type, [F32, F16, BF16], |DATA_TYPE| unsafe {
            compute_scores_unpacked(simd, DATA_TYPE, operands, scratch, prefetcher, prefetch_bytes)
        });
    }
    let (panel, query_stride) = (scratch.panel.cast::<S::V>(), scratch.query_stride);
    let (query_tile, step_count) = if data_type.is_quantized() {
        (QUANTIZED_QUERY_TILE, head_dim / SUB_BLOCK_LENGTH * words_per_block::<S>())
    } else {
        (QUERY_TILE, head_dim)
    };
    let panel_count = get_cell_range(operands.visible).len().div_ceil(panel_width::<S>());
    let (bytes_per_pack, bytes_per_tile) = operands.split_prefetch(
        prefetch_bytes,
        panel_count * panel_vectors::<S>(),
        panel_count * operands.query_count.div_ceil(query_tile),
    );
    for first_cell in (0..KV_BLOCK_LENGTH).step_by(panel_width::<S>()) {
        let cell_set = (u128::MAX >> (KV_BLOCK_LENGTH - panel_width::<S>())) << first_cell;
        if operands.visible & cell_set == 0 {
            continue;
        }
        // SAFETY: `scratch.panel` has at least `head_dim.max(S::LANES)` steps, and `row + row_count <= query_count`.
        unsafe {
            for vector in 0..panel_vectors::<S>() {
                let mut keys = [std::ptr::null(); MAX_LANES];
                keys[..S::LANES].copy_from_slice(&(&*scratch.keys)[first_cell + vector * S::LANES..][..S::LANES]);
                prefetcher.prefetch(simd, bytes_per_pack);
                with_data_type!(
                    data_type,
                    [F32, F16, BF16, Q8_0, Q4_0],
                    |DATA_TYPE| if const { DATA_TYPE.is_quantized() } {
                        pack_quantized_keys(simd, DATA_TYPE, &keys, head_offset, head_dim, panel.add(vector));
                    } else {
                        pack_float_keys(simd, DATA_TYPE, &keys, head_offset, head_dim, panel.add(vector));
                    }
                );
            }
            for row in (0..operands.query_count).step_by(query_tile) {
                let row_count = query_tile.min(operands.query_count - row);
                if operands.find_visible_cells(scratch, row, row_count) & cell_set == 0 {
                    continue;
                }
                let query = operands.first_query + row;
                let (queries, scores) = (scratch.queries.add(query * query_stride), scratch.scores.add(query));
                let prefetch = prefetcher.delegate(simd, bytes_per_tile, step_count);
                if data_type.is_quantized() {
                    with_count!(row_count, [1 2 3], |N| {
                        let (rows, block_count) = ((queries.cast_const(), query_stride), head_dim / SUB_BLOCK_LENGTH);
                        let tile = multiply_quantized_tile::<S, N>(simd, panel, rows, block_count, prefetch);
                        store_scores(simd, tile, scores, first_cell)
                    });
                } else {
                    with_count!(row_count, [1 2 3 4 5 6], |N| {
                        let rows = (queries.cast_const().cast(), query_stride / 4);
                        let tile = multiply_tile::<S, N>(simd, panel, rows, head_dim, prefetch);
                        store_scores(simd, tile, scores, first_cell)
                    });
                }
            }
        }
    }
}
