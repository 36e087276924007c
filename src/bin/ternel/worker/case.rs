//! A benchmark case: the ops to run, and their cost in arithmetic and memory.

use serde::{Deserialize, Serialize};
use ternel::Format;
use ternel::testing::data::Distribution;
use ternel::testing::internals::DataType;
use ternel::testing::workload::{Heads, Matrix};

/// The distinct weight bytes that a streaming case reads: far more than any CPU cache that Ternel was timed on.
pub const STREAM_BYTES: usize = 320 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Work {
    /// One matmul for each matrix, in sequence.
    Matmuls { format: Format, distribution: Distribution, matrices: Vec<Matrix> },
    /// Causal attention, with the batch's tokens in the last cells.
    Attention {
        #[serde(rename = "cache")]
        cache_type: DataType,
        heads: Heads,
        #[serde(rename = "cells")]
        cell_count: usize,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Case {
    pub work: Work,
    #[serde(rename = "tokens")]
    pub token_count: usize,
    #[serde(rename = "threads")]
    pub thread_count: usize,
    /// Whether each pass has its own weights or KV cache, so that they come from memory and not from a CPU cache.
    #[serde(rename = "streams")]
    pub is_streaming: bool,
}

fn get_tensor_bytes(format: Format, matrix: &Matrix) -> f64 {
    (matrix.expert_count() * matrix.rows) as f64 * format.row_bytes(matrix.length).unwrap_or(0) as f64
}

impl Case {
    /// A case whose operands stay in the CPU cache, which verification requires.
    pub fn single_threaded(work: Work, token_count: usize) -> Self {
        Self { work, token_count, thread_count: 1, is_streaming: false }
    }

    /// The type of the weights or of the KV cache.
    pub fn type_name(&self) -> String {
        match self.work {
            Work::Matmuls { format, .. } => format.to_string(),
            Work::Attention { cache_type, .. } => cache_type.to_string(),
        }
    }

    /// The multiply-adds of one pass, without masked cells.
    pub fn count_multiply_adds(&self) -> f64 {
        let per_token = match &self.work {
            Work::Matmuls { matrices, .. } => {
                matrices.iter().map(|matrix| (matrix.rows * matrix.length * matrix.used_expert_count()) as f64).sum()
            }
            Work::Attention { heads, cell_count, .. } => {
                (heads.query * heads.size) as f64 * (2 * cell_count + 1 - self.token_count) as f64
            }
        };
        per_token * self.token_count as f64
    }

    /// The expected bytes of weights or KV cache that one pass reads, with uniformly chosen experts.
    pub fn estimate_bytes_read(&self) -> f64 {
        match &self.work {
            Work::Matmuls { format, matrices, .. } => {
                let estimate_matrix_bytes = |matrix: &Matrix| {
                    let skip_probability = 1.0 - matrix.used_expert_count() as f64 / matrix.expert_count() as f64;
                    (1.0 - skip_probability.powi(self.token_count as i32)) * get_tensor_bytes(*format, matrix)
                };
                matrices.iter().map(estimate_matrix_bytes).sum()
            }
            Work::Attention { cache_type, heads, cell_count } => {
                (2 * cell_count * heads.kv * cache_type.bytes(heads.size)) as f64
            }
        }
    }

    /// An upper estimate of the memory that one worker needs.
    pub fn estimate_peak_bytes(&self) -> f64 {
        let (token_count, stream_bytes) =
            (self.token_count as f64, if self.is_streaming { STREAM_BYTES as f64 } else { 0.0 });
        match &self.work {
            Work::Matmuls { format, matrices, .. } => {
                // An output element is 4 bytes. An input element is 4, plus the host's and Ternel's quantized copies.
                let activation_bytes = matrices.iter().map(|matrix| {
                    matrix.used_expert_count() as f64 * token_count * (4 * matrix.rows + 7 * matrix.length) as f64
                });
                let weight_bytes: f64 = matrices.iter().map(|matrix| get_tensor_bytes(*format, matrix)).sum();
                // The weights exist in the pool, and again in a file mapping or repacked.
                2.5 * (stream_bytes + weight_bytes) + activation_bytes.fold(0.0, f64::max)
            }
            Work::Attention { heads, cell_count, .. } => {
                2.0 * (stream_bytes + self.estimate_bytes_read())
                    + (token_count + 64.0) * (2 * cell_count + 8 * heads.query * heads.size) as f64
            }
        }
    }
}
