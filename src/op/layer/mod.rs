//! The memory-bound ops of a layer: norms, activations, sums, rotations and copies. Each is a [`RowTask`] on f32 rows,
//! so the planner can fuse them. docs/results.md has the formulas.

mod convolution;
mod copy;
mod elementwise;
#[cfg(feature = "trial")]
pub(crate) mod reference;
mod rope;
mod row_op;
#[cfg(feature = "trial")]
pub(crate) mod testing;

use super::View;
use super::schedule::{Access, Planner, RowTask};
pub(crate) use convolution::{TAP_COUNT, convolve};
pub(crate) use copy::{FromFloat, Indices, add_indexed_task, copy, gather, scatter};
pub(crate) use elementwise::Elementwise;
pub(crate) use rope::{Rope, RopeMode, Yarn};
pub(crate) use row_op::{MAX_SORT_LENGTH, RowOp};
use std::ops::Range;

/// Adds a task that computes each row of `out` from the same row of each of `inputs`. `element_cost` is the estimated
/// time per input element, in nanoseconds.
fn add_row_task(
    planner: &mut Planner,
    out: &View,
    inputs: &[&View],
    element_cost: f32,
    run: impl Fn(Range<usize>) + Sync + 'static,
) {
    const ROW_COST: f32 = 5.0;
    let accesses = inputs.iter().map(|view| Access::by_row(view)).chain([Access::by_row(out).writing()]).collect();
    let cost = (element_cost * inputs[0].ne[0] as f32 + ROW_COST) * out.row_count() as f32;
    planner.add_row_task(RowTask { rows: out.row_count(), cost, accesses, run: Box::new(run) });
}
