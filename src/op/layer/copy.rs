//! Copies of f32 data: strided copies, and gathers and scatters of rows by index.

use super::add_row_task;
use crate::op::View;
use crate::op::schedule::{Access, Planner, RowTask};
use std::ops::Range;

/// ggml's `from_float`: converts `count` floats to a row of another type. The arguments are `(source, out, count)`.
pub(crate) type FromFloat = unsafe extern "C" fn(*const f32, *mut u8, i64);

/// An i32 or i64 index for each row of another view.
#[derive(Clone, Copy)]
pub(crate) struct Indices(View);

impl Indices {
    /// Maps dimensions 0 to 2 of `view`, whose integers have `index_bytes` bytes, to dimensions 1 to 3 of the shape
    /// `ne`. Returns `None` if they do not broadcast to it.
    pub fn new(view: View, index_bytes: usize, ne: [usize; 4]) -> Option<Self> {
        let ([n0, n1, n2, n3], [b0, b1, b2, _]) = (view.ne, view.nb);
        let by_row =
            View { data: view.data, ne: [1, n0, n1, n2], nb: [index_bytes, b0, b1, b2], row_bytes: index_bytes };
        by_row.broadcast(ne).filter(|_| n3 == 1).map(Self)
    }

    /// The index for `row_index`, which is returned as the error if it is not in `0..limit`.
    ///
    /// # Safety
    /// The view that was passed to [`Self::new`] must be valid for reads, and `row_index` within `ne`.
    pub unsafe fn get(&self, row_index: [usize; 3], limit: usize) -> Result<usize, i64> {
        debug_assert!((0..3).all(|dim| row_index[dim] < self.0.ne[dim + 1]));
        let address = self.0.row_ptr(row_index);
        // SAFETY: `address` points to an integer of `row_bytes` bytes, which is 4 or 8.
        let index = unsafe {
            if self.0.row_bytes == 4 {
                address.cast::<i32>().read_unaligned().into()
            } else {
                address.cast::<i64>().read_unaligned()
            }
        };
        usize::try_from(index).ok().filter(|&index| index < limit).ok_or(index)
    }

    pub fn access(&self) -> Access {
        Access::by_row(&self.0)
    }
}

/// # Safety
/// `source` must be valid for reads of `count` floats, `source_stride` bytes apart, and `destination` for writes of
/// `count` floats, `destination_stride` bytes apart.
#[inline(always)]
unsafe fn copy_strided(
    (destination, destination_stride): (*mut u8, usize),
    (source, source_stride): (*mut u8, usize),
    count: usize,
) {
    for index in 0..count {
        // SAFETY: `index < count`, the length of `source` and `destination`.
        unsafe {
            destination
                .add(index * destination_stride)
                .cast::<[u8; 4]>()
                .write(source.add(index * source_stride).cast::<[u8; 4]>().read())
        };
    }
}

/// Adds the task that copies `input` to `out`.
///
/// # Safety
/// `out` and `input` must be f32 views of the same shape, with any strides, that are valid whenever the plan runs.
pub(crate) unsafe fn copy(planner: &mut Planner, mut out: View, mut input: View) {
    debug_assert_eq!(out.ne, input.ne);
    let is_contiguous_along = |dim: usize| out.ne[dim] > 1 && out.nb[dim] == 4 && input.nb[dim] == 4;
    if !is_contiguous_along(0) && is_contiguous_along(1) {
        (out, input) = (out.transposed(), input.transposed());
    }
    let (has_short_rows, has_contiguous_rows) = (out.ne[0] < 8.min(out.ne[1]), out.nb[0] == 4 && input.nb[0] == 4);
    let uses_memcpy = has_contiguous_rows && !has_short_rows;
    if let Some(length) = planner.find_segment_length(&out).filter(|_| uses_memcpy) {
        [out, input] = [out, input].map(|view| view.split_rows(view.ne[0] / length));
    }
    let run = move |rows: Range<usize>| {
        let mut row = rows.start;
        while let Some(row_index) = out.iter_row_indices(row..rows.end).next() {
            // Short rows are copied column by column. Transposing the task instead would cause false sharing.
            let count = if has_short_rows { (out.ne[1] - row_index[0]).min(rows.end - row).min(256) } else { 1 };
            let (destination, source) = (out.row_ptr(row_index), input.row_ptr(row_index));
            // SAFETY: `out` and `input` both have `count` rows of `out.ne[0]` floats from `row_index`.
            unsafe {
                if uses_memcpy {
                    destination.copy_from(source, out.row_bytes);
                } else if has_short_rows {
                    for index in 0..out.ne[0] {
                        copy_strided(
                            (destination.add(index * out.nb[0]), out.nb[1]),
                            (source.add(index * input.nb[0]), input.nb[1]),
                            count,
                        );
                    }
                } else {
                    copy_strided((destination, out.nb[0]), (source, input.nb[0]), out.ne[0]);
                }
            }
            row += count;
        }
    };
    add_row_task(planner, &out, &[&input], if uses_memcpy { 0.06 } else { 0.3 }, run);
}

/// Adds a task that calls `copy_row(row, table_row)` for each row of `rows` and the row of `table` at its index.
///
/// # Safety
/// `indices` must have been created for `rows.ne`, and be valid whenever the plan runs.
pub(crate) unsafe fn add_indexed_task(
    planner: &mut Planner,
    (rows, table, indices): (View, View, Indices),
    writes_table: bool,
    element_cost: f32,
    copy_row: impl Fn(*mut u8, [usize; 3]) + Sync + 'static,
) {
    debug_assert_eq!(indices.0.ne[1..], rows.ne[1..]);
    let report_index_error = planner.index_error_reporter("row index", "row count", table.ne[1]);
    let run = move |range: Range<usize>| {
        for row_index @ [_, i2, i3] in rows.iter_row_indices(range) {
            // SAFETY: `indices` has an entry for each row of `rows`.
            match unsafe { indices.get(row_index, table.ne[1]) } {
                Ok(index) => copy_row(rows.row_ptr(row_index), [index, i2, i3]),
                Err(index) => report_index_error(index),
            }
        }
    };
    let mut accesses = vec![Access::by_row(&rows), Access::anywhere(table.bytes()), indices.access()];
    accesses[usize::from(writes_table)].is_write = true;
    let cost = (element_cost * rows.ne[0] as f32 + 5.0) * rows.row_count() as f32;
    planner.add_row_task(RowTask { rows: rows.row_count(), cost, accesses, run: Box::new(run) });
}

/// Adds the task that copies the rows of `table` at `indices` to `out` (GET_ROWS).
///
/// # Safety
/// `out` and `table` must have the same type and differ in shape only in dimension 1, and `indices` must have been
/// created for `out.ne`. All must be valid whenever the plan runs.
pub(crate) unsafe fn gather(planner: &mut Planner, out: View, table: View, indices: Indices) {
    // SAFETY: `indices` covers `out`, and a row of either view has `out.row_bytes` bytes.
    unsafe {
        add_indexed_task(planner, (out, table, indices), false, 0.1, move |row, table_index| {
            row.copy_from(table.row_ptr(table_index), out.row_bytes)
        })
    };
}

/// Adds the task that converts the rows of `input` into the rows of `table` at `indices` (SET_ROWS).
///
/// # Safety
/// `input` must be f32 and differ in shape from `table` only in dimension 1, and `indices` must have been created for
/// `input.ne`. All must be valid whenever the plan runs. `convert` must write rows of the type of `table`.
pub(crate) unsafe fn scatter(planner: &mut Planner, table: View, input: View, indices: Indices, convert: FromFloat) {
    // SAFETY: `indices` covers `input`, and a row of either view has `input.ne[0]` elements.
    unsafe {
        add_indexed_task(planner, (input, table, indices), true, 0.1, move |row, table_index| {
            convert(row.cast(), table.row_ptr(table_index), input.ne[0] as i64)
        })
    };
}
