//! Unary and binary elementwise ops.

use super::add_row_task;
use crate::op::math::{sigmoid_denominator, store_partial};
use crate::op::schedule::Planner;
use crate::op::{DataType, View};
use crate::simd::Simd;
use crate::simd::multiversion;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Elementwise {
    Add,
    Multiply,
    Divide,
    Scale {
        factor: f32,
        bias: f32,
    },
    Clamp {
        low: f32,
        high: f32,
    },
    /// `value`, whatever the input is.
    Fill {
        value: f32,
    },
    Sigmoid,
    Silu,
    Softplus,
    /// `silu(min(a, limit)) * clamp(b, -limit, limit)`.
    SwiGlu {
        limit: f32,
    },
}

/// Computes `out[i] = function(a[i], b[i])`. If `b_length` is 1, `b[0]` is broadcast.
///
/// # Safety
/// `out` must be valid for writes of `row_length` floats, `a` for reads of `row_length`, and `b` for reads of
/// `b_length`, which is 1 or `row_length`.
#[cfg_attr(optimized, inline(always))]
pub(super) unsafe fn map_row<S: Simd>(
    simd: S,
    (out, a, row_length): (*mut f32, *const f32, usize),
    (b, b_length): (*const f32, usize),
    function: impl Fn(S::V, S::V) -> S::V,
) {
    debug_assert!(b_length == 1 || b_length == row_length);
    let vector_end = row_length / S::LANES * S::LANES;
    // SAFETY: whole vectors end at `vector_end <= row_length`, and the partial load and store stop at `row_length`.
    unsafe {
        let broadcast_b = simd.load_splat(b);
        for index in (0..vector_end).step_by(S::LANES) {
            simd.store(
                out.add(index),
                function(simd.load(a.add(index)), if b_length == 1 { broadcast_b } else { simd.load(b.add(index)) }),
            );
        }
        if vector_end < row_length {
            let b =
                if b_length == 1 { broadcast_b } else { DataType::F32.load(simd, b.cast(), vector_end, row_length) };
            store_partial(
                simd,
                out.add(vector_end),
                function(DataType::F32.load(simd, a.cast(), vector_end, row_length), b),
                row_length - vector_end,
            );
        }
    }
}

/// # Safety
/// `views` must be the valid `[out, a, b]` of [`Elementwise::plan`], and `rows` rows of `out`.
#[inline(always)]
unsafe fn apply_elementwise<S: Simd>(simd: S, function: Elementwise, views: &[View; 3], rows: Range<usize>) {
    let [out, a, b] = views;
    debug_assert!(rows.end <= out.row_count());
    for row_index in out.iter_row_indices(rows) {
        let (row, b) = (
            (out.row_ptr(row_index).cast(), a.row_ptr(row_index).cast_const().cast(), out.ne[0]),
            (b.row_ptr(row_index).cast_const().cast(), b.ne[0]),
        );
        macro_rules! map_with {
            (|$a:ident, $b:pat_param| $result:expr) => {
                // SAFETY: the rows of `out` and `a` have `out.ne[0]` floats, and that of `b` has `b.ne[0]`.
                unsafe {
                    map_row(
                        simd,
                        row,
                        b,
                        #[inline(always)]
                        |$a, $b| $result,
                    )
                }
            };
        }
        match function {
            Elementwise::Add => map_with!(|a, b| simd.fadd(a, b)),
            Elementwise::Multiply => map_with!(|a, b| simd.fmul(a, b)),
            Elementwise::Divide => map_with!(|a, b| simd.fdiv(a, b)),
            Elementwise::Scale { factor, bias: 0.0 } => map_with!(|a, _| simd.fmul(a, simd.splat_float(factor))),
            Elementwise::Scale { factor, bias } => {
                map_with!(|a, _| simd.fma(a, simd.splat_float(factor), simd.splat_float(bias)))
            }
            Elementwise::Clamp { low, high } => {
                map_with!(|a, _| simd.fmax(simd.fmin(a, simd.splat_float(high)), simd.splat_float(low)))
            }
            Elementwise::Fill { value } => map_with!(|_a, _| simd.splat_float(value)),
            Elementwise::Sigmoid => map_with!(|a, _| simd.fdiv(simd.splat_float(1.0), sigmoid_denominator(simd, a))),
            Elementwise::Silu => map_with!(|a, _| simd.fdiv(a, sigmoid_denominator(simd, a))),
            Elementwise::SwiGlu { limit: f32::INFINITY } => {
                map_with!(|a, b| simd.fmul(simd.fdiv(a, sigmoid_denominator(simd, a)), b))
            }
            Elementwise::SwiGlu { limit } => map_with!(|a, b| {
                let (gate, up) = (
                    simd.fmin(simd.splat_float(limit), a),
                    simd.fmax(simd.splat_float(-limit), simd.fmin(simd.splat_float(limit), b)),
                );
                simd.fmul(simd.fdiv(gate, sigmoid_denominator(simd, gate)), up)
            }),
            Elementwise::Softplus => unreachable!("Softplus is computed by `apply_softplus`"),
        }
    }
}

multiversion!(Float: elementwise_entry = apply_elementwise(
    function: Elementwise, views: &[View; 3], rows: Range<usize>
));

/// This kernel is scalar, because models apply it to only one value per head and token.
///
/// # Safety
/// `out` and `a` must be valid f32 views of the same shape, and `rows` rows of `out`.
unsafe fn apply_softplus(_: Elementwise, [out, a, _]: &[View; 3], rows: Range<usize>) {
    for (row_index, index) in
        out.iter_row_indices(rows).flat_map(|row_index| (0..out.ne[0]).map(move |index| (row_index, index)))
    {
        // SAFETY: `row_index` is a row of both views, and `index < out.ne[0]`.
        unsafe {
            let x = a.row_ptr(row_index).cast::<f32>().add(index).read_unaligned();
            out.row_ptr(row_index).cast::<f32>().add(index).write_unaligned(if x > 20.0 {
                x
            } else {
                libm::log1pf(libm::expf(x))
            });
        }
    }
}

impl Elementwise {
    /// Adds the task that computes `out` from `a` and `b`. For a unary op, pass `a` as `b` too.
    ///
    /// # Safety
    /// The views must have contiguous f32 rows and the shape of `out`, except that `b.ne[0]` may be 1. They must be
    /// valid whenever the plan runs.
    pub unsafe fn plan(self, planner: &mut Planner, out: View, a: View, b: View) {
        debug_assert!(a.ne == out.ne && b.ne[1..] == out.ne[1..] && [1, out.ne[0]].contains(&b.ne[0]));
        let mut views = [out, a, b];
        if out.ne[0] == 1 && views.iter().all(|view| view.nb[1] == 4) {
            views = views.map(View::transposed);
        } else if let Some(length) = planner.find_segment_length(&out) {
            views = views.map(|view| view.split_rows(out.ne[0] / length));
        }
        let (kernel, cost): (unsafe fn(_, &_, _), _) = match self {
            Self::Softplus => (apply_softplus, 15.0),
            Self::Sigmoid | Self::Silu | Self::SwiGlu { .. } => (elementwise_entry(planner.isa), 0.2),
            _ => (elementwise_entry(planner.isa), 0.08),
        };
        // SAFETY: `planner.isa` is supported, `views` are valid, and `rows` are rows of `views[0]`.
        add_row_task(planner, &views[0], &[&views[1], &views[2]], cost, move |rows| unsafe {
            kernel(self, &views, rows)
        });
    }
}
