//! Ops that depend on a whole row: norms, softmax, sums, the Hadamard transform and argsort.

use super::add_row_task;
use super::elementwise::map_row;
use crate::op::View;
use crate::op::math::{exp_below_89, reduce_max};
use crate::op::schedule::Planner;
use crate::simd::multiversion;
use crate::simd::{MAX_LANES, Simd};
use std::ops::Range;

/// The maximum row length for [`RowOp::Sort`].
pub(crate) const MAX_SORT_LENGTH: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RowOp {
    RmsNorm {
        epsilon: f32,
    },
    L2Norm {
        epsilon: f32,
    },
    SoftMax {
        scale: f32,
    },
    /// The output has one float per row.
    Sum,
    /// The normalized Walsh-Hadamard transform. The row length must be a power of two, at least 16.
    Hadamard,
    /// A stable argsort. The output is i32 indices.
    Sort {
        is_descending: bool,
    },
}

/// The sum of `term(x)` over `row`, in 16 f64 accumulators that are reduced in the order of `math::reduce_sum`.
///
/// # Safety
/// `row` must be valid for reads of `row_length` floats.
#[inline(always)]
unsafe fn sum_terms(row: *const f32, row_length: usize, term: impl Fn(f32) -> f32) -> f64 {
    let (mut accumulators, vector_end) = ([0f64; MAX_LANES], row_length / MAX_LANES * MAX_LANES);
    for first in (0..vector_end).step_by(MAX_LANES) {
        // SAFETY: `first + MAX_LANES <= row_length`.
        let values = unsafe { row.add(first).cast::<[f32; MAX_LANES]>().read_unaligned() };
        for lane in 0..MAX_LANES {
            accumulators[lane] += f64::from(term(values[lane]));
        }
    }
    // Without this barrier, the reduction below makes LLVM vectorize the loop above with narrow vectors.
    let mut accumulators = std::hint::black_box(accumulators);
    for lane in 0..row_length - vector_end {
        // SAFETY: `vector_end + lane < row_length`.
        accumulators[lane] += f64::from(term(unsafe { row.add(vector_end + lane).read_unaligned() }));
    }
    for distance in [8, 4, 2, 1] {
        for lane in 0..distance {
            accumulators[lane] += accumulators[lane + distance];
        }
    }
    accumulators[0]
}

/// Scales `row`, and then applies the butterfly `(u + v, u - v)` at the distances 1, 2, 4 and so on.
///
/// # Safety
/// `row` must be valid for reads and `out` for writes of `row_length` floats, a power of two that is at least 16.
#[cfg_attr(optimized, inline(always))]
unsafe fn apply_hadamard<S: Simd>(simd: S, out: *mut f32, row: *const f32, row_length: usize) {
    const LANE_INDICES: [u32; MAX_LANES] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
    debug_assert!(row_length.is_power_of_two() && row_length >= MAX_LANES);
    let scale = simd.splat_float(1.0 / (row_length as f32).sqrt());
    // SAFETY: `row_length` is a multiple of `S::LANES` and of each `span`, so every vector lies in the row.
    unsafe {
        let lane_indices = simd.load(LANE_INDICES.as_ptr());
        for index in (0..row_length).step_by(S::LANES) {
            let mut x = simd.fmul(simd.load(row.add(index)), scale);
            for bit in 0..S::LANES.ilog2() {
                let sign_mask = simd.shl32(simd.shr32(lane_indices, bit), 31);
                x = simd.fadd(simd.shuffle_xor(x, 1 << bit), simd.xor(x, sign_mask));
            }
            simd.store(out.add(index), x);
        }
        // Radix-4 passes, and a radix-2 pass if one distance remains.
        let mut distance = S::LANES;
        while distance < row_length {
            let span = (4 * distance).min(row_length);
            for pair in 0..row_length / span * distance / S::LANES {
                let offset = pair * S::LANES;
                let address = out.add((offset & !(distance - 1)) * (span / distance) + (offset & (distance - 1)));
                let (a, b) = (simd.load(address), simd.load(address.add(distance)));
                let (mut a, mut b) = (simd.fadd(a, b), simd.fsub(a, b));
                if span == 4 * distance {
                    let (c, d) = (simd.load(address.add(2 * distance)), simd.load(address.add(3 * distance)));
                    let (c, d) = (simd.fadd(c, d), simd.fsub(c, d));
                    simd.store(address.add(2 * distance), simd.fsub(a, c));
                    simd.store(address.add(3 * distance), simd.fsub(b, d));
                    (a, b) = (simd.fadd(a, c), simd.fadd(b, d));
                }
                simd.store(address, a);
                simd.store(address.add(distance), b);
            }
            distance = span;
        }
    }
}

/// Computes `out = exp(row * scale - max(row * scale))`.
///
/// # Safety
/// `row` must be valid for reads of `row_length` floats, and `out` for reads and writes of as many.
#[cfg_attr(optimized, inline(always))]
unsafe fn compute_softmax_weights<S: Simd>(simd: S, out: *mut f32, row: *const f32, row_length: usize, scale: f32) {
    let mut max_value = simd.splat_float(f32::NEG_INFINITY);
    // SAFETY: every access is below `row_length`, and each broadcast operand is a local float.
    unsafe {
        map_row(
            simd,
            (out, row, row_length),
            (&raw const scale, 1),
            #[inline(always)]
            |x, scale| simd.fmul(x, scale),
        );
        for index in (0..row_length / S::LANES).map(|vector| vector * S::LANES) {
            max_value = simd.fmax(simd.load(out.add(index)), max_value);
        }
        for index in row_length / S::LANES * S::LANES..row_length {
            max_value = simd.fmax(simd.load_splat(out.add(index)), max_value);
        }
        let max_value = simd.first(reduce_max(simd, max_value));
        map_row(
            simd,
            (out, out, row_length),
            (&raw const max_value, 1),
            #[inline(always)]
            |x, max_value| exp_below_89(simd, simd.fsub(x, max_value)),
        );
    }
}

/// # Safety
/// `out` and `input` must meet the preconditions of [`RowOp::plan`] for `function`, and `rows` must be rows of `out`.
#[inline(always)]
unsafe fn apply_row_op<S: Simd>(simd: S, function: RowOp, out: &View, input: &View, rows: Range<usize>) {
    debug_assert!(rows.end <= out.row_count());
    let row_length = input.ne[0];
    for row_index in out.iter_row_indices(rows) {
        let (out, row) = (out.row_ptr(row_index).cast::<f32>(), input.row_ptr(row_index).cast::<f32>().cast_const());
        // SAFETY: `row` has `row_length` floats. So does `out`, except for `Sum`, which writes one.
        unsafe {
            let (source, factor) = match function {
                RowOp::RmsNorm { epsilon } => {
                    (row, 1.0 / ((sum_terms(row, row_length, |x| x * x) / row_length as f64) as f32 + epsilon).sqrt())
                }
                RowOp::L2Norm { epsilon } => {
                    (row, 1.0 / (sum_terms(row, row_length, |x| x * x) as f32).sqrt().max(epsilon))
                }
                RowOp::SoftMax { scale } => {
                    compute_softmax_weights(simd, out, row, row_length, scale);
                    (out.cast_const(), (1.0 / sum_terms(out, row_length, |x| x)) as f32)
                }
                RowOp::Sum => {
                    out.write_unaligned(sum_terms(row, row_length, |x| x) as f32);
                    continue;
                }
                RowOp::Hadamard => {
                    apply_hadamard(simd, out, row, row_length);
                    continue;
                }
                RowOp::Sort { .. } => unreachable!("Sort is computed by `argsort_rows`"),
            };
            map_row(
                simd,
                (out, source, row_length),
                (&raw const factor, 1),
                #[inline(always)]
                |x, factor| simd.fmul(x, factor),
            );
        }
    }
}

multiversion!(Float: row_op_entry = apply_row_op(function: RowOp, out: &View, input: &View, rows: Range<usize>));

/// # Safety
/// `input` (f32) and `out` (i32) must be valid views of the same shape, and `rows` rows of `out`.
unsafe fn argsort_rows(function: RowOp, out: &View, input: &View, rows: Range<usize>) {
    let order_mask = if function == (RowOp::Sort { is_descending: true }) { u32::MAX } else { 0 };
    let keys = &mut [0u64; MAX_SORT_LENGTH][..input.ne[0]];
    for row_index in out.iter_row_indices(rows) {
        for (index, key) in keys.iter_mut().enumerate() {
            // SAFETY: `index < keys.len()`, which is `input.ne[0]`.
            let value = unsafe { input.row_ptr(row_index).cast::<f32>().add(index).read_unaligned() };
            // An integer key in the order of the floats, in which -0 equals +0 and NaN is the maximum.
            let bits = if value.is_nan() { u32::MAX >> 1 } else { (value + 0.0).to_bits() };
            *key = u64::from(if bits >> 31 == 0 { bits | 1 << 31 } else { !bits } ^ order_mask) << 32 | index as u64;
        }
        keys.sort_unstable();
        for (index, &key) in keys.iter().enumerate() {
            // SAFETY: `index < keys.len()`, which is `out.ne[0]`.
            unsafe { out.row_ptr(row_index).cast::<u32>().add(index).write_unaligned(key as u32) };
        }
    }
}

impl RowOp {
    /// Adds the task that computes `out` from `input`.
    ///
    /// # Safety
    /// The views must have contiguous rows of 4-byte elements and the same shape, except that `out.ne[0]` is 1 for
    /// `Sum`. The row length must suit the variant, and the views must be valid whenever the plan runs.
    pub unsafe fn plan(self, planner: &mut Planner, out: View, input: View) {
        debug_assert!(out.ne[1..] == input.ne[1..] && out.ne[0] == if self == Self::Sum { 1 } else { input.ne[0] });
        let (kernel, cost): (unsafe fn(_, &_, &_, _), _) = match self {
            Self::Sort { .. } => (argsort_rows, 8.0),
            _ => (row_op_entry(planner.isa), 0.15),
        };
        // SAFETY: `planner.isa` is supported, `out` and `input` are valid, and `rows` are rows of `out`.
        add_row_task(planner, &out, &[&input], cost, move |rows| unsafe { kernel(self, &out, &input, rows) });
    }
}
