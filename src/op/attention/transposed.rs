//! Reads and writes a transposed value cache, in which each element (column) of the values is contiguous across the
//! cells. Packing it gives the same panel as packing an untransposed cache, so the results have the same bits.
//!
//! ```text
//! cache: [column][cell]      panel: [cell][panel_width] f32
//!
//! for each LANES columns, for each LANES cells: panel = transpose(cache), in registers
//! for each masked cell between visible ones: panel[cell] = 0
//! ```

use super::operand::{GroupOperands, get_cell_range, to_cell_set};
use super::prefetch::Prefetcher;
use super::scores::pack_float_keys;
use super::scratch::Scratch;
use super::tile::{MAX_PANEL_WIDTH, get_panel_ptr, panel_width};
use crate::op::View;
use crate::op::data_type::with_data_type;
use crate::op::layer::{FromFloat, Indices};
use crate::op::schedule::{Access, Planner, RowTask};
use crate::simd::{MAX_LANES, Simd, multiversion};
use std::ops::Range;

/// Packs up to `MAX_PANEL_WIDTH` columns from `first_column` into `scratch.panel`, and prefetches about
/// `prefetch_bytes`.
///
/// # Safety
/// `operands` must describe a whole KV block of transposed float values with a visible cell, and `scratch.values` must
/// hold that block's addresses. `first_column` must be below `operands.head_dim`.
#[inline(always)]
unsafe fn pack_transposed_values<S: Simd>(
    simd: S,
    operands: &GroupOperands,
    scratch: &Scratch,
    first_column: usize,
    prefetcher: &mut Prefetcher,
    prefetch_bytes: usize,
) {
    /// One cache line of f16. Columns at a power-of-two stride evict each other from L1, so a line is consumed at once.
    const CELLS_PER_STEP: usize = 32;
    let GroupOperands { data_type, head_offset, head_dim, visible, .. } = *operands;
    debug_assert!(visible != 0 && first_column < head_dim && operands.value_column_stride.is_some());
    let (cells, column_stride) = (get_cell_range(visible), operands.value_column_stride.unwrap_or(0));
    let padded_cells = cells.start / CELLS_PER_STEP * CELLS_PER_STEP..cells.end;
    let column_count = MAX_PANEL_WIDTH.min(head_dim - first_column).next_multiple_of(panel_width::<S>());
    let bytes_per_step = prefetch_bytes.div_ceil(column_count / S::LANES * padded_cells.len().div_ceil(CELLS_PER_STEP));
    let mut local_prefetcher = *prefetcher;
    // SAFETY: `cells.start` is visible, so its address is not null. Reads stop at `cells.end` and at `head_dim`. Each
    // step starts at a multiple of `S::LANES`, so it writes no cell of `scratch.panel` beyond the KV block.
    unsafe {
        let block = (*scratch.values)[cells.start].sub(data_type.bytes(cells.start)).add(head_offset);
        for column in (0..column_count).step_by(S::LANES) {
            // The lanes beyond `head_dim` repeat the last column, and their results are discarded.
            let mut columns = [block; MAX_LANES];
            for lane in 0..S::LANES {
                columns[lane] = block.add((first_column + column + lane).min(head_dim - 1) * column_stride);
            }
            with_data_type!(data_type, [F32, F16, BF16], |DATA_TYPE| for cell in
                padded_cells.clone().step_by(CELLS_PER_STEP)
            {
                local_prefetcher.prefetch(simd, bytes_per_step);
                let (cell_count, panel) =
                    (CELLS_PER_STEP.min(cells.end - cell), get_panel_ptr::<S>(scratch.panel, cell, column));
                pack_float_keys(simd, DATA_TYPE, &columns, DATA_TYPE.bytes(cell), cell_count, panel.cast());
            });
        }
        let mut masked = to_cell_set(&cells) & !visible;
        while masked != 0 {
            for column in (0..column_count).step_by(S::LANES) {
                simd.store(get_panel_ptr::<S>(scratch.panel, masked.trailing_zeros() as usize, column), simd.zero());
            }
            masked &= masked - 1;
        }
    }
    *prefetcher = local_prefetcher;
}

multiversion!(Float: pub(super) pack_transposed_values_entry = pack_transposed_values(
    operands: &GroupOperands, scratch: &Scratch, first_column: usize, prefetcher: &mut Prefetcher, prefetch_bytes: usize
));

/// Adds the task that converts each float of `input` into the element of `table` at its index. This is `SET_ROWS` with
/// rows of one element, which is how llama.cpp writes a transposed cache.
///
/// # Safety
/// `input` must be contiguous f32, and both views must have the shape `[1, n, 1, 1]` for some `n`. `indices` must have
/// been created for `input.ne`. All must be valid whenever the plan runs. `convert` must write elements of the type of
/// `table`, which have 2 or 4 bytes.
pub(crate) unsafe fn scatter_elements(
    planner: &mut Planner,
    table: View,
    input: View,
    indices: Indices,
    convert: FromFloat,
) {
    /// The elements that one call of `convert` handles.
    const BATCH_LENGTH: usize = 256;
    /// The nanoseconds for one element, which usually misses the cache.
    const ELEMENT_COST: f32 = 5.0;
    debug_assert!(input.is_dense(4) && input.element_count() == input.ne[1] && matches!(table.row_bytes, 2 | 4));
    let report_index_error = planner.index_error_reporter("row index", "row count", table.ne[1]);
    let run = move |rows: Range<usize>| {
        let mut converted = [0u32; BATCH_LENGTH];
        for first in rows.clone().step_by(BATCH_LENGTH) {
            let (count, converted) = (BATCH_LENGTH.min(rows.end - first), converted.as_mut_ptr());
            // SAFETY: `input` and `indices` have `count` entries from `first`, `converted` has 4 bytes for each, and
            // `Indices::get` checks each index against the length of `table`.
            unsafe {
                convert(input.row_ptr([first, 0, 0]).cast(), converted.cast(), count as i64);
                for offset in 0..count {
                    match indices.get([first + offset, 0, 0], table.ne[1]).map(|index| table.row_ptr([index, 0, 0])) {
                        Ok(out) if table.row_bytes == 2 => {
                            out.cast::<u16>().write_unaligned(*converted.cast::<u16>().add(offset))
                        }
                        Ok(out) => out.cast::<u32>().write_unaligned(*converted.add(offset)),
                        Err(index) => report_index_error(index),
                    }
                }
            }
        }
    };
    planner.add_row_task(RowTask {
        rows: input.ne[1],
        cost: ELEMENT_COST * input.ne[1] as f32,
        accesses: vec![Access::by_row(&input), indices.access(), Access::anywhere(table.bytes()).writing()],
        run: Box::new(run),
    });
}
