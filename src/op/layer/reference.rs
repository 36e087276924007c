//! Scalar reference implementations of the layer ops.

use super::{Elementwise, Rope, RopeMode, RowOp};
use crate::op::math::reference::{exp, reduce_sum};
use crate::simd::Fused;

pub(crate) fn compute_elementwise(function: Elementwise, a: f32, b: f32) -> f32 {
    let silu = |x: f32| x / (1.0 + exp(-x));
    match function {
        Elementwise::Add => a + b,
        Elementwise::Multiply => a * b,
        Elementwise::Divide => a / b,
        Elementwise::Scale { factor, bias: 0.0 } => a * factor,
        Elementwise::Scale { factor, bias } => a.fused(factor, bias),
        Elementwise::Clamp { low, high } => a.min(high).max(low),
        Elementwise::Fill { value } => value,
        Elementwise::Sigmoid => 1.0 / (1.0 + exp(-a)),
        Elementwise::Silu => silu(a),
        Elementwise::Softplus if a > 20.0 => a,
        Elementwise::Softplus => libm::log1pf(libm::expf(a)),
        Elementwise::SwiGlu { limit } => silu(a.clamp(f32::NEG_INFINITY, limit)) * b.clamp(-limit, limit),
    }
}

fn sum_terms(terms: impl Iterator<Item = f32>) -> f64 {
    let mut accumulators = [0.0; 16];
    terms.enumerate().for_each(|(index, term)| accumulators[index % 16] += f64::from(term));
    reduce_sum(accumulators)
}

/// `Sort` returns its i32 indices as the floats with the same bits.
pub(super) fn compute_row_op(function: RowOp, row: &[f32]) -> Vec<f32> {
    let scale_row = |row: &[f32], factor: f32| row.iter().map(|x| x * factor).collect::<Vec<_>>();
    let squares = sum_terms(row.iter().map(|x| x * x));
    match function {
        RowOp::RmsNorm { epsilon } => scale_row(row, 1.0 / ((squares / row.len() as f64) as f32 + epsilon).sqrt()),
        RowOp::L2Norm { epsilon } => scale_row(row, 1.0 / (squares as f32).sqrt().max(epsilon)),
        RowOp::SoftMax { scale } => {
            let max_value = row.iter().fold(f32::NEG_INFINITY, |max_value, x| max_value.max(x * scale));
            let weights: Vec<f32> = row.iter().map(|x| exp(x * scale - max_value)).collect();
            scale_row(&weights, (1.0 / sum_terms(weights.iter().copied())) as f32)
        }
        RowOp::Sum => vec![sum_terms(row.iter().copied()) as f32],
        RowOp::Hadamard => (0..row.len().ilog2()).fold(scale_row(row, 1.0 / (row.len() as f32).sqrt()), |x, bit| {
            let partner = |index: usize| x[index ^ 1 << bit];
            (0..x.len())
                .map(|index| if index >> bit & 1 == 0 { x[index] + partner(index) } else { partner(index) - x[index] })
                .collect()
        }),
        RowOp::Sort { is_descending } => {
            let (mut indices, sign): (Vec<_>, _) = ((0..row.len()).collect(), if is_descending { -1.0 } else { 1.0 });
            indices.sort_by(|&a, &b| (sign * row[a] + 0.0).total_cmp(&(sign * row[b] + 0.0)));
            indices.into_iter().map(|index| f32::from_bits(index as u32)).collect()
        }
    }
}

/// The angles come from the scalar code that also fills the kernel's table.
///
/// # Safety
/// The views of `rope` must be valid for reads, and include `token`.
pub(super) unsafe fn compute_rope(rope: &Rope, token: usize, row: &[f32]) -> Vec<f32> {
    let mut out = row.to_vec();
    let rotate_pair = |pair: usize, cosine: f32, sine: f32| {
        let (a, b) =
            if rope.mode == RopeMode::Normal { (2 * pair, 2 * pair + 1) } else { (pair, pair + rope.n_dims / 2) };
        (out[a], out[b]) = (row[b].fused(-sine, row[a] * cosine), row[a].fused(sine, row[b] * cosine));
    };
    // SAFETY: the views of `rope` are valid and include `token`.
    unsafe { rope.compute_rotations(token, rotate_pair) };
    out
}

pub(super) fn compute_convolution(window: &[f32], weights: &[f32]) -> f32 {
    window.iter().zip(weights).fold(0.0, |sum, (value, weight)| value.fused(*weight, sum))
}
