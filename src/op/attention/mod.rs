//! Flash attention on a KV cache that is read in place. docs/attention.md has the design, and docs/results.md the
//! formula.
//!
//! The cells are divided into KV blocks of [`KV_BLOCK_LENGTH`]. Each block has its own softmax, and the blocks are
//! merged in index order, whether one thread computes them all or several do. One kernel serves every batch size.

mod kernel;
mod merge;
mod operand;
mod plan;
mod prefetch;
mod quantized;
#[cfg(feature = "trial")]
pub(crate) mod reference;
mod scores;
mod scratch;
mod softmax;
#[cfg(feature = "trial")]
pub(crate) mod testing;
#[cfg(all(test, feature = "trial"))]
mod tests;
mod tile;
mod transposed;
mod tuning;
mod values;

use super::{DataType, View};
pub(crate) use transposed::scatter_elements;

/// The cells that share one partial softmax. A `u128` is a bit set of them.
const KV_BLOCK_LENGTH: usize = 128;
/// With few queries, this many cells are processed for all heads before the next ones, which reads the cache
/// sequentially. 32 keys give enough independent FMA chains to hide their latency.
const KV_TILE_LENGTH: usize = 32;
/// The maximum head dimension, which bounds the scratch.
pub(crate) const MAX_HEAD_DIM: usize = 1024;

/// The keys or the values, with the shape `[head_dim, cells, kv_heads, kv_streams]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cache {
    pub view: View,
    pub data_type: DataType,
}

impl Cache {
    /// The values for [`Attention::has_transposed_values`], from a `view` of the shape
    /// `[cells, head_dim, kv_heads, kv_streams]` with contiguous rows of a float type.
    pub fn from_transposed(view: View, data_type: DataType) -> Self {
        let ([cell_count, head_dim, ne2, ne3], [_, column_stride, nb2, nb3]) = (view.ne, view.nb);
        let view = View {
            data: view.data,
            ne: [head_dim, cell_count, ne2, ne3],
            nb: [column_stride, data_type.bytes(1), nb2, nb3],
            row_bytes: (head_dim - 1) * column_stride + data_type.bytes(1),
        };
        Self { view, data_type }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Attention {
    /// f32, `[key_dim, tokens, heads, streams]`. `heads / kv_heads` consecutive heads share a KV head, and likewise
    /// for streams.
    pub queries: View,
    pub keys: Cache,
    pub values: Cache,
    /// Whether each element of the values is stored contiguously across the cells. Their view then has the same shape,
    /// with any `nb[0]`, and one element as `nb[1]`. This requires a float type, and no `cache_rows`.
    pub has_transposed_values: bool,
    /// `[cells, tokens, mask_heads, mask_streams]`, indexed modulo its last two dimensions. A cell is visible if
    /// its mask is greater than -inf.
    pub mask: Option<View>,
    /// F16 or F32.
    pub mask_type: DataType,
    /// f32, `[heads]`: the score of an extra cell that has no value.
    pub sinks: Option<View>,
    /// i32, `[cells, streams]`: each cell's row index in the cache. A cell with a negative index is masked.
    pub cache_rows: Option<View>,
    /// f32, `[value_dim, heads, tokens, streams]`.
    pub out: View,
    pub scale: f32,
    /// Scores become `softcap * tanh(score / softcap)`. Zero disables it.
    pub softcap: f32,
    /// ALiBi's maximum bias. Zero disables it.
    pub max_bias: f32,
}

impl Attention {
    /// Attention without optional operands, scaled by `1 / sqrt(key_dim)`.
    pub fn new(queries: View, [keys, values]: [Cache; 2], out: View) -> Self {
        let scale = (queries.ne[0] as f32).sqrt().recip();
        Self {
            queries,
            keys,
            values,
            has_transposed_values: false,
            mask: None,
            mask_type: DataType::F16,
            sinks: None,
            cache_rows: None,
            out,
            scale,
            softcap: 0.0,
            max_bias: 0.0,
        }
    }

    pub fn cell_count(&self) -> usize {
        self.cache_rows.map_or(self.keys.view.ne[1], |rows| rows.ne[0])
    }

    pub fn iter_inputs(&self) -> impl Iterator<Item = View> {
        [Some(self.queries), Some(self.keys.view), Some(self.values.view), self.mask, self.sinks, self.cache_rows]
            .into_iter()
            .flatten()
    }

    fn kv_block_count(&self) -> usize {
        self.cell_count().div_ceil(KV_BLOCK_LENGTH)
    }

    /// The number of heads in a GQA group: consecutive query heads with the same keys, values and mask.
    fn gqa_group_size(&self) -> usize {
        if self.mask.is_some_and(|mask| mask.ne[2] > 1) { 1 } else { self.queries.ne[2] / self.keys.view.ne[2] }
    }

    fn gqa_group_count(&self) -> usize {
        self.queries.ne[2] / self.gqa_group_size()
    }

    /// The factor that is applied to the queries before the dot product.
    fn query_scale(&self) -> f32 {
        if self.softcap == 0.0 { self.scale } else { self.scale / self.softcap }
    }

    /// The factor that is applied to the mask of `head`.
    fn alibi_slope(&self, head: usize) -> f32 {
        if self.max_bias <= 0.0 {
            return 1.0;
        }
        let power_of_two = 1 << self.queries.ne[2].ilog2();
        let exponent = if head < power_of_two { head as f32 + 1.0 } else { (head - power_of_two) as f32 + 0.5 };
        libm::exp2f(-self.max_bias * exponent / power_of_two as f32)
    }
}
