//! A scalar reference implementation of attention, for one query.

use super::{Attention, Cache, KV_BLOCK_LENGTH};
use crate::op::math::reference::{exp, fast_exp, reduce_sum, tanh};
use crate::simd::Fused;

struct VisibleCell<'a> {
    mask: f32,
    key: &'a [u8],
    value: &'a [u8],
}

/// The inputs of one output row.
struct QueryInputs<'a> {
    query: Vec<f32>,
    /// `None` for a masked cell.
    cells: Vec<Option<VisibleCell<'a>>>,
    sink: Option<f32>,
    alibi_slope: f32,
}

/// Replaces +inf with `f32::MAX`, and keeps NaN.
fn saturate(score: f32) -> f32 {
    if score == f32::INFINITY { f32::MAX } else { score }
}

impl Attention {
    /// # Safety
    /// The input views of `self` must be valid for reads, and not be written while the result is alive.
    unsafe fn read_inputs(&self, [head, token, stream]: [usize; 3]) -> QueryInputs<'_> {
        let [_, _, head_count, stream_count] = self.queries.ne;
        let get_row_index = |cache: &Cache, row| {
            [row, head / (head_count / cache.view.ne[2]), stream / (stream_count / cache.view.ne[3])]
        };
        // SAFETY: the input views are valid and unchanged, and `row_slice` checks each row index.
        unsafe {
            let mask = self.mask.as_ref().map(|mask| mask.row_slice([token, head % mask.ne[2], stream % mask.ne[3]]));
            let indices = self.cache_rows.as_ref().map(|rows| rows.row_slice([stream, 0, 0]));
            let read_cell = |cell: usize| {
                let mask = mask.map_or(0.0, |mask| self.mask_type.element(mask, cell));
                let row =
                    indices.map_or(cell as i32, |indices| bytemuck::pod_read_unaligned(&indices[4 * cell..][..4]));
                let row = usize::try_from(row).ok().filter(|_| mask > f32::NEG_INFINITY)?;
                let [key, value] =
                    [&self.keys, &self.values].map(|cache| cache.view.row_slice(get_row_index(cache, row)));
                Some(VisibleCell { mask, key, value })
            };
            QueryInputs {
                query: self.queries.read_floats([token, head, stream]),
                cells: (0..self.cell_count()).map(read_cell).collect(),
                sink: self.sinks.map(|sinks| sinks.read_floats([0; 3])[head]),
                alibi_slope: self.alibi_slope(head),
            }
        }
    }

    fn read_value(&self, value: &[u8], column: usize) -> f32 {
        let Cache { view, data_type } = self.values;
        match self.has_transposed_values {
            true => data_type.element(&value[column * view.nb[0]..], 0),
            false => data_type.element(value, column),
        }
    }

    fn compute_score(&self, query: &[f32], key: &[u8]) -> f32 {
        let (data_type, scale) = (self.keys.data_type, self.query_scale());
        if !data_type.is_quantized() {
            return (0..query.len())
                .fold(0.0, |sum, index| data_type.element(key, index).fused(query[index] * scale, sum));
        }
        query.chunks(32).enumerate().fold(0.0, |sum, (block, query)| {
            let max_abs = query.iter().map(|value| value.abs()).max_by(f32::total_cmp).unwrap_or(0.0);
            let factor = 127.0 / max_abs;
            let quantize = |value: f32| if factor.is_infinite() { 0.0 } else { (value * factor).round_ties_even() };
            let integer_dot: f32 = (0..32)
                .map(|index| quantize(query[index]) * data_type.scale_and_value(key, 32 * block + index).1)
                .sum();
            (integer_dot * data_type.scale_and_value(key, 32 * block).0).fused(max_abs / 127.0 * scale, sum)
        })
    }

    /// The expected output row for `row_index`, which is `[head, token, stream]`.
    ///
    /// # Safety
    /// The input views of `self` must be valid for reads.
    pub(crate) unsafe fn compute_reference(&self, row_index: [usize; 3]) -> Vec<f32> {
        // SAFETY: the input views are valid, and this function writes none of them.
        let inputs = unsafe { self.read_inputs(row_index) };
        let (mut max_score, mut sum, mut out) = (-f32::MAX, 0.0, vec![0.0f32; self.out.ne[0]]);
        let mut merge_softmax = |block_max_score: f32, block_sum: f32| {
            let merged = max_score.max(block_max_score);
            let (rescale_factor, block_factor) = (exp(max_score - merged), exp(block_max_score - merged));
            (max_score, sum) = (merged, block_sum.fused(block_factor, sum * rescale_factor));
            (rescale_factor, block_factor)
        };
        for kv_block in inputs.cells.chunks(KV_BLOCK_LENGTH) {
            let mut scored_cells = Vec::new();
            for (index, cell) in kv_block.iter().enumerate() {
                let Some(cell) = cell else { continue };
                let score = self.compute_score(&inputs.query, cell.key);
                let capped = if self.softcap == 0.0 { score } else { self.softcap * tanh(score) };
                scored_cells.push((index, saturate(inputs.alibi_slope.fused(cell.mask, capped)), cell.value));
            }
            let block_max_score = scored_cells.iter().fold(-f32::MAX, |max_score, cell| cell.1.max(max_score));
            let (mut weight_sums, mut accumulators) = ([0.0; 16], vec![0.0; out.len()]);
            for (index, score, value) in scored_cells {
                let weight = fast_exp(score - block_max_score);
                weight_sums[index % 16] += weight;
                for (column, accumulator) in accumulators.iter_mut().enumerate() {
                    *accumulator = self.read_value(value, column).fused(weight, *accumulator);
                }
            }
            let (rescale_factor, block_factor) = merge_softmax(block_max_score, reduce_sum(weight_sums));
            out.iter_mut()
                .zip(accumulators)
                .for_each(|(out, value)| *out = value.fused(block_factor, *out * rescale_factor));
        }
        let rescale_factor = inputs.sink.map_or(1.0, |sink| merge_softmax(saturate(sink), 1.0).0);
        out.iter().map(|value| value * if sum == 0.0 { 0.0 } else { rescale_factor / sum } + 0.0).collect()
    }

    /// The output row for `row_index` by the definition of attention, in f64.
    ///
    /// # Safety
    /// The input views of `self` must be valid for reads.
    #[cfg(test)]
    pub(super) unsafe fn compute_reference_f64(&self, row_index: [usize; 3]) -> Vec<f64> {
        // SAFETY: the input views are valid, and this function writes none of them.
        let QueryInputs { query, cells, sink, alibi_slope } = unsafe { self.read_inputs(row_index) };
        let softcap = f64::from(self.softcap);
        let (mut sum, mut out) = (sink.map_or(0.0, |sink| f64::from(sink).exp()), vec![0.0; self.out.ne[0]]);
        for VisibleCell { mask, key, value } in cells.into_iter().flatten() {
            let products = (0..query.len())
                .map(|index| f64::from(query[index]) * f64::from(self.keys.data_type.element(key, index)));
            let score = products.sum::<f64>() * f64::from(self.scale);
            let capped = if softcap == 0.0 { score } else { softcap * (score / softcap).tanh() };
            let weight = (capped + f64::from(alibi_slope * mask)).exp();
            sum += weight;
            for (column, out) in out.iter_mut().enumerate() {
                *out += weight * f64::from(self.read_value(value, column));
            }
        }
        out.iter().map(|value| if sum == 0.0 { 0.0 } else { value / sum }).collect()
    }
}
