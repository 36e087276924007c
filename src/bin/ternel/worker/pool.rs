//! The operand buffers that a worker reuses from case to case.

use super::case::{Case, STREAM_BYTES, Work};
use anyhow::{Context, Result, bail};
use fastrand::Rng;
use ternel::Format;
use ternel::testing::data::{self, Distribution};
use ternel::testing::internals::{DataType, generate_cache_data};
use ternel::testing::workload::Matrix;

/// A cache line, which also satisfies ggml's tensor alignment.
pub const ALIGNMENT: usize = 64;
/// The multiply-adds that make a batch of passes long enough to time.
const MIN_BATCH_MULTIPLY_ADDS: f64 = 1e8;
/// More short passes than this form a single batch. As several graphs they would overflow Ternel's plan cache, and be
/// planned again in every round, which a model's graph is not.
const MAX_CACHED_PASSES: usize = 2048;
/// Below this, planning a pass takes a noticeable share of its time.
const SHORT_PASS_MULTIPLY_ADDS: f64 = 2e6;
/// This bounds the graph of a tiny matrix, which then stays in the cache.
const MAX_PASSES: usize = 1 << 14;

/// An aligned buffer whose pages are all resident.
#[derive(Default)]
pub struct Buffer(Vec<u8>);

impl Buffer {
    /// Returns whether it reallocated, which discards the contents.
    pub fn reserve(&mut self, byte_count: usize) -> Result<bool> {
        let capacity = byte_count + ALIGNMENT;
        let must_grow = self.0.len() < capacity;
        if must_grow {
            self.0 = Vec::new();
            self.0.try_reserve_exact(capacity).with_context(|| format!("cannot allocate {byte_count} bytes"))?;
            self.0.resize(capacity, 1);
        }
        Ok(must_grow)
    }

    pub fn as_bytes(&mut self) -> &mut [u8] {
        let (offset, byte_count) = (self.0.as_ptr().align_offset(ALIGNMENT), self.0.len() - ALIGNMENT);
        &mut self.0[offset..][..byte_count]
    }

    pub fn as_floats(&mut self) -> &mut [f32] {
        bytemuck::pod_align_to_mut(self.as_bytes()).1
    }

    fn fill_repeating(&mut self, pattern: &[u8]) {
        self.as_bytes().chunks_mut(pattern.len()).for_each(|chunk| chunk.copy_from_slice(&pattern[..chunk.len()]));
    }
}

#[derive(Default)]
pub struct Pool {
    /// Weights, or a KV cache.
    pub weights: Buffer,
    /// Has [`ALIGNMENT`] spare bytes, so that an input can start at either of two addresses.
    pub input: Buffer,
    pub output: Buffer,
    fill_pattern: Option<FillPattern>,
}

#[derive(Clone, Copy, PartialEq)]
enum FillPattern {
    Weights(Format, Distribution),
    /// Valid bytes for a fork's own block layout.
    ForeignWeights,
    Cache(DataType),
}

/// The matmuls of several passes: each matrix, with the byte offset of its weights in the pool.
pub type Batch = Vec<(Matrix, usize)>;

impl Pool {
    /// Sizes and fills the buffers for passes that each read `pass_bytes` of `self.weights`.
    /// Returns the byte offset of each pass of each batch. The batches are run round-robin.
    fn fill_buffers(
        &mut self,
        case: &Case,
        fill_pattern: FillPattern,
        pass_bytes: usize,
        [input_count, output_count]: [usize; 2],
    ) -> Result<Vec<Vec<usize>>> {
        let pass_count = if case.is_streaming { STREAM_BYTES.div_ceil(pass_bytes) } else { 1 };
        let passes_per_batch =
            if pass_count > MAX_CACHED_PASSES && case.count_multiply_adds() < SHORT_PASS_MULTIPLY_ADDS {
                pass_count.min(MAX_PASSES)
            } else {
                ((MIN_BATCH_MULTIPLY_ADDS / case.count_multiply_adds()).ceil() as usize).clamp(1, 512)
            };
        let batch_count = pass_count.min(MAX_PASSES).div_ceil(passes_per_batch);
        let pass_stride = if case.is_streaming { pass_bytes } else { 0 };
        let stream_bytes = (batch_count * passes_per_batch * pass_stride).next_multiple_of(128 << 20);
        let mut rng = Rng::with_seed(1);
        let was_reallocated = self.weights.reserve(stream_bytes.max(pass_bytes))?;
        if self.fill_pattern.replace(fill_pattern) != Some(fill_pattern) || was_reallocated {
            self.weights.fill_repeating(&match fill_pattern {
                FillPattern::Weights(format, distribution) => data::weights(&mut rng, format, 8191 * 256, distribution),
                // A row's f32 scale can be at any 4-byte offset, so every word is a normal float.
                FillPattern::ForeignWeights => {
                    (0..1 << 16).flat_map(|_| (rng.u32(..) & 0x0055_5555 | 0x4100_0000).to_le_bytes()).collect()
                }
                FillPattern::Cache(data_type) => generate_cache_data(&mut rng, data_type, 8191 * 32),
            });
        }
        if self.input.reserve(size_of::<f32>() * input_count + ALIGNMENT)? {
            self.input.fill_repeating(bytemuck::cast_slice(&data::floats(&mut rng, 65521)));
        }
        self.output.reserve(size_of::<f32>() * output_count)?;
        let list_pass_offsets =
            |batch: usize| (0..passes_per_batch).map(|pass| (batch * passes_per_batch + pass) * pass_stride).collect();
        Ok((0..batch_count).map(list_pass_offsets).collect())
    }

    /// Prepares a matmul case. `get_row_bytes` maps a row length to the size of a row of weights.
    pub fn prepare_matmuls(
        &mut self,
        case: &Case,
        has_foreign_layout: bool,
        get_row_bytes: impl Fn(usize) -> usize,
    ) -> Result<Vec<Batch>> {
        let &Work::Matmuls { format, distribution, ref matrices } = &case.work else { bail!("expected a matmul case") };
        // Any sequence of whole blocks is a valid matrix, so one fill serves every shape.
        let get_padded_bytes = |matrix: &Matrix| {
            (matrix.expert_count() * matrix.rows * get_row_bytes(matrix.length))
                .next_multiple_of(ALIGNMENT * format.block_bytes())
        };
        let get_max_element_count = |get_width: fn(&Matrix) -> usize| {
            let widths = matrices.iter().map(|matrix| matrix.used_expert_count() * get_width(matrix));
            case.token_count * widths.max().unwrap_or(0)
        };
        let batches = self.fill_buffers(
            case,
            if has_foreign_layout { FillPattern::ForeignWeights } else { FillPattern::Weights(format, distribution) },
            matrices.iter().map(get_padded_bytes).sum(),
            [get_max_element_count(|matrix| matrix.length), get_max_element_count(|matrix| matrix.rows)],
        )?;
        let iter_matrices = |pass_offset: usize| {
            matrices.iter().scan(pass_offset, |offset, matrix| {
                Some((*matrix, std::mem::replace(offset, *offset + get_padded_bytes(matrix))))
            })
        };
        Ok(batches.into_iter().map(|offsets| offsets.into_iter().flat_map(iter_matrices).collect()).collect())
    }

    /// Prepares an attention case. Returns the key offsets of each batch, and the distance from keys to values.
    pub fn prepare_attention(&mut self, case: &Case) -> Result<(Vec<Vec<usize>>, usize)> {
        let Work::Attention { cache_type, heads, cell_count } = case.work else { bail!("expected an attention case") };
        let key_bytes = (cell_count * heads.kv * cache_type.bytes(heads.size))
            .next_multiple_of(ALIGNMENT * cache_type.geometry().1);
        let element_counts = [case.token_count * heads.query * heads.size; 2];
        Ok((self.fill_buffers(case, FillPattern::Cache(cache_type), 2 * key_bytes, element_counts)?, key_bytes))
    }
}
