//! The weighted sum of the values for one GQA group in one KV tile. Each lane holds one element (column) of a value, so
//! each output element is a single FMA chain over the block's cells.
//!
//! ```text
//! panel: [cell][panel_width] f32      weights: [query][KV_BLOCK_LENGTH] f32
//!
//! many queries: for each MAX_PANEL_WIDTH columns:
//!                   panels = the values as f32, with zeros for masked cells
//!                   for panel, for each QUERY_TILE queries: sums = multiply_tile(panel, weights)
//! few queries:  for each few vectors of columns, for each visible cell:
//!                   sums[query] = fma(the value as f32, broadcast(weights[query][cell]), sums[query])
//! after the block's last tile: accumulators = fma(sums, block_factor, accumulators * rescale_factor)
//! ```

use super::KV_BLOCK_LENGTH;
use super::operand::{GroupOperands, get_cell_range};
use super::prefetch::Prefetcher;
use super::scratch::Scratch;
use super::tile::{
    Accumulators, MAX_PANEL_WIDTH, QUERY_TILE, get_panel_ptr, multiply_tile, panel_vectors, panel_width, with_count,
};
use super::transposed::pack_transposed_values_entry;
use super::tuning::get_tuning;
use crate::format::SUB_BLOCK_LENGTH;
use crate::op::DataType;
use crate::op::data_type::with_data_type;
use crate::simd::Simd;

/// Converts `vector_count` vectors of `value` from `first_column` to f32, and calls `emit(index, vector)` for each.
/// If `column_limit` is given, the columns from there on are not read, and their lanes are unspecified.
///
/// # Safety
/// `value` must be valid for reads of `column_limit` elements if that is given, and otherwise of
/// `first_column + vector_count * S::LANES`, in whole blocks. `first_column` must be a multiple of that span or of 32.
#[inline(always)]
unsafe fn convert_columns<S: Simd>(
    simd: S,
    data_type: DataType,
    value: *const u8,
    (first_column, vector_count): (usize, usize),
    column_limit: Option<usize>,
    mut emit: impl FnMut(usize, S::V),
) {
    debug_assert!(first_column.is_multiple_of(SUB_BLOCK_LENGTH.min(vector_count * S::LANES)));
    for vector in 0..vector_count {
        let column = first_column + vector * S::LANES;
        // SAFETY: each load is below `column_limit` if that is given, and otherwise within `vector_count` vectors.
        let columns = unsafe {
            if data_type.is_quantized() {
                let block_column = column_limit
                    .map_or(usize::MAX, |limit| limit - SUB_BLOCK_LENGTH)
                    .min(first_column + vector * S::LANES / SUB_BLOCK_LENGTH * SUB_BLOCK_LENGTH);
                let block = value.add(data_type.bytes(block_column));
                let scale = simd.load_f16([block.cast::<u16>().read_unaligned(); 16].as_ptr().cast());
                // The index is a constant if the vectors span whole blocks.
                let index = if vector_count * S::LANES < SUB_BLOCK_LENGTH { column } else { vector * S::LANES };
                simd.fmul(data_type.load_unscaled(simd, block, index % SUB_BLOCK_LENGTH), scale)
            } else if let Some(limit) = column_limit {
                data_type.load(simd, value, column, limit)
            } else {
                data_type.load_full_vector(simd, value.add(data_type.bytes(column)))
            }
        };
        emit(vector, columns);
    }
}

/// Merges a KV block's `sums` into the accumulators of the queries `first_query..first_query + N`.
///
/// # Safety
/// `scratch` must hold those queries' accumulators and softmax factors, and
/// `first_column + vector_count * S::LANES <= scratch.accumulator_stride`.
#[inline(always)]
unsafe fn merge_sums<S: Simd, const N: usize>(
    simd: S,
    sums: [Accumulators<S>; N],
    scratch: &Scratch,
    first_query: usize,
    (first_column, vector_count): (usize, usize),
) {
    debug_assert!(first_column + vector_count * S::LANES <= scratch.accumulator_stride);
    for row in 0..N {
        // SAFETY: `first_query + row` is a query of `scratch`, with `vector_count` vectors from `first_column`.
        unsafe {
            let rescale_factor = simd.load_splat(scratch.softmax.rescale_factor.add(first_query + row));
            let block_factor = simd.load_splat(scratch.softmax.block_factor.add(first_query + row));
            let out = scratch
                .accumulators
                .add((first_query + row) * scratch.accumulator_stride + first_column)
                .cast::<S::V>();
            for vector in 0..vector_count {
                simd.store(
                    out.add(vector),
                    simd.fma(sums[row][vector], block_factor, simd.fmul(simd.load(out.add(vector)), rescale_factor)),
                );
            }
        }
    }
}

/// [`accumulate_values`] without a panel, for the queries `first_query..first_query + N`.
///
/// # Safety
/// `operands` and `scratch` must meet the preconditions of [`accumulate_values`] and include those queries. `data_type`
/// must be the values' type, and `operands.has_unpacked_values()` true.
#[cfg_attr(optimized, inline(always))]
unsafe fn accumulate_unpacked<S: Simd, const N: usize>(
    simd: S,
    data_type: DataType,
    (operands, first_query): (&GroupOperands, usize),
    scratch: &Scratch,
    (prefetcher, prefetch_bytes): (&mut Prefetcher, usize),
) {
    const CELLS_PER_PREFETCH: usize = 4;
    debug_assert!(data_type == operands.data_type && operands.has_unpacked_values::<S>());
    let (GroupOperands { head_offset, head_dim, .. }, cells, mut local_prefetcher) =
        (*operands, get_cell_range(operands.visible), *prefetcher);
    // Up to two queries on a float cache leave enough registers for four vectors of columns.
    let vector_count = if N <= 2 && !data_type.is_quantized() { 4 } else { panel_vectors::<S>() };
    let column_tile_count = head_dim / (vector_count * S::LANES);
    let bytes_per_prefetch = prefetch_bytes.div_ceil(cells.len().div_ceil(CELLS_PER_PREFETCH) * column_tile_count);
    // SAFETY: `cells` lies in the KV block, each column tile ends at or before `head_dim`, and
    // `scratch.block_accumulators` has a row for each query when the values are unpacked.
    unsafe {
        let (values, weights) = (scratch.values.cast::<*const u8>(), scratch.scores.add(first_query).cast::<f32>());
        for first_column in (0..column_tile_count).map(|tile| tile * vector_count * S::LANES) {
            let get_saved_sums = |row: usize| {
                scratch
                    .block_accumulators
                    .add((first_query + row) * scratch.accumulator_stride + first_column)
                    .cast::<S::V>()
            };
            let mut sums = [[simd.zero(); 4]; N];
            for row in 0..if operands.is_first_tile { 0 } else { N } {
                for vector in 0..vector_count {
                    sums[row][vector] = simd.load(get_saved_sums(row).add(vector));
                }
            }
            for cell in cells.clone() {
                if cell % CELLS_PER_PREFETCH == 0 {
                    local_prefetcher.prefetch(simd, bytes_per_prefetch);
                }
                let value = *values.add(cell);
                if value.is_null() {
                    continue;
                }
                let mut factors = [simd.zero(); N];
                for row in 0..N {
                    factors[row] = simd.load_splat(weights.add(row * KV_BLOCK_LENGTH + cell));
                }
                convert_columns(
                    simd,
                    data_type,
                    value.add(head_offset),
                    (first_column, vector_count),
                    None,
                    #[inline(always)]
                    |vector, columns| {
                        for row in 0..N {
                            // Without the barrier, LLVM converts all vectors first and spills registers.
                            sums[row][vector] =
                                simd.optimization_barrier(simd.fma(columns, factors[row], sums[row][vector]));
                        }
                    },
                );
            }
            if operands.is_last_tile {
                merge_sums(simd, sums, scratch, first_query, (first_column, vector_count));
                continue;
            }
            for row in 0..N {
                for vector in 0..vector_count {
                    simd.store(get_saved_sums(row).add(vector), sums[row][vector]);
                }
            }
        }
    }
    *prefetcher = local_prefetcher;
}

/// Accumulates the tile's weighted values for each query of `operands`, and prefetches about `prefetch_bytes`.
///
/// # Safety
/// `scratch` must hold the weights, softmax factors and accumulators of the queries
/// `first_query..first_query + query_count`, and the KV block's `values` and `visible`. Each non-null value must have
/// `head_dim` elements at `head_offset`. `operands.visible` must not be 0, and a block's tiles must come in order.
#[cfg_attr(optimized, inline(always))]
pub(super) unsafe fn accumulate_values<S: Simd>(
    simd: S,
    operands: &GroupOperands,
    scratch: &Scratch,
    prefetcher: &mut Prefetcher,
    prefetch_bytes: usize,
) {
    const CELLS_PER_PREFETCH: usize = 16;
    let GroupOperands { data_type, head_offset, head_dim, visible, .. } = *operands;
    debug_assert!(visible != 0 && head_dim.next_multiple_of(MAX_PANEL_WIDTH) <= scratch.accumulator_stride);
    if operands.has_unpacked_values::<S>() {
        let tile_count = operands.query_count.div_ceil(const { get_tuning(S::ISA).unpacked_query_tile });
        for rows in (0..tile_count)
            .map(|tile| operands.query_count * tile / tile_count..operands.query_count * (tile + 1) / tile_count)
        {
            with_data_type!(data_type, [F32, F16, BF16, Q8_0, Q4_0], |DATA_TYPE| {
                with_count!(rows.len(), [1 2 3 4 5 6], |N| {
                    assert!(const { N <= get_tuning(S::ISA).unpacked_query_tile });
                    let queries = (operands, operands.first_query + rows.start);
                    let prefetch = (&mut *prefetcher, prefetch_bytes / tile_count);
                    // SAFETY: `rows` are `N` queries of `operands`, whose values are unpacked.
                    unsafe { accumulate_unpacked::<S, N>(simd, DATA_TYPE, queries, scratch, prefetch) }
                })
            });
        }
        return;
    }
    debug_assert!(operands.is_first_tile && operands.is_last_tile);
    let tile_count = head_dim.div_ceil(panel_width::<S>()) * operands.query_count.div_ceil(QUERY_TILE);
    let packs_per_panel = KV_BLOCK_LENGTH / CELLS_PER_PREFETCH;
    let (bytes_per_pack, bytes_per_tile) =
        operands.split_prefetch(prefetch_bytes, head_dim.div_ceil(MAX_PANEL_WIDTH) * packs_per_panel, tile_count);
    for first_column in (0..head_dim).step_by(MAX_PANEL_WIDTH) {
        // SAFETY: `scratch.panel` has `MAX_PANEL_WIDTH` floats for each cell, the accumulators are padded to a multiple
        // of `MAX_PANEL_WIDTH`, and reads of a value stop at `head_dim`.
        unsafe {
            let cells_to_convert = if operands.value_column_stride.is_some() {
                // This is not inlined, so that the kernel for untransposed values does not grow.
                pack_transposed_values_entry(S::ISA)(
                    operands,
                    scratch,
                    first_column,
                    prefetcher,
                    bytes_per_pack * packs_per_panel,
                );
                0..0
            } else {
                get_cell_range(visible)
            };
            with_data_type!(data_type, [F32, F16, BF16, Q8_0, Q4_0], |DATA_TYPE| for cell in cells_to_convert {
                if cell % CELLS_PER_PREFETCH == 0 {
                    prefetcher.prefetch(simd, bytes_per_pack);
                }
                let value = (*scratch.values)[cell];
                for column in (0..MAX_PANEL_WIDTH.min(head_dim - first_column)).step_by(panel_width::<S>()) {
                    let (start, out) =
                        (first_column + column, get_panel_ptr::<S>(scratch.panel, cell, column).cast::<S::V>());
                    let (span, store) =
                        ((start, panel_vectors::<S>()), |vector, columns| out.add(vector).write(columns));
                    if value.is_null() {
                        out.write_bytes(0, panel_vectors::<S>());
                    } else if start + panel_width::<S>() <= head_dim {
                        convert_columns(simd, DATA_TYPE, value.add(head_offset), span, None, store);
                    } else {
                        convert_columns(simd, DATA_TYPE, value.add(head_offset), span, Some(head_dim), store);
                    }
                }
            });
            for column in (0..MAX_PANEL_WIDTH.min(head_dim - first_column)).step_by(panel_width::<S>()) {
                for row in (0..operands.query_count).step_by(QUERY_TILE) {
                    let (row_count, query) = (QUERY_TILE.min(operands.query_count - row), operands.first_query + row);
                    let cells = get_cell_range(operands.find_visible_cells(scratch, row, row_count));
                    if cells.is_empty() {
                        continue;
                    }
                    let panel = get_panel_ptr::<S>(scratch.panel, cells.start, column).cast();
                    let weights =
                        (scratch.scores.add(query).cast::<f32>().add(cells.start).cast_const(), KV_BLOCK_LENGTH);
                    let prefetch = prefetcher.delegate(simd, bytes_per_tile, cells.len());
                    with_count!(row_count, [1 2 3 4 5 6], |N| {
                        let sums = multiply_tile::<S, N>(simd, panel, weights, cells.len(), prefetch);
                        merge_sums(simd, sums, scratch, query, (first_column + column, panel_vectors::<S>()))
                    });
                }
            }
        }
    }
}
