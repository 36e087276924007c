//! Matmuls with float weights of few rows, such as MoE routers. ggml's rounding of these depends on the batch size.
//!
//! ```text
//! weights: [row][row_length] F32, F16 or BF16      input: [token][row_length] f32
//!
//! for each ROW_TILE rows, for each tile of tokens:
//!     for k in 0..row_length:
//!         accumulators[token][row][k % 16] = fma(weights[row][k], input[token][k], accumulators[token][row][k % 16])
//!     out[token][row] = reduce_sum(accumulators[token][row])
//! ```

#[cfg(feature = "trial")]
pub(crate) mod testing;

use super::data_type::with_data_type;
use super::math::reduce_sum;
use super::schedule::{Access, ParallelTask, Planner, chunk_range};
use super::{DataType, View};
use crate::simd::multiversion;
use crate::simd::{MAX_LANES, Simd};
use std::ops::Range;

/// The maximum number of weight rows. With more, the host's cache-blocked kernel may be faster.
pub(crate) const MAX_ROWS: usize = 512;

/// Whether Ternel computes matmuls with an F32, F16 or BF16 weight matrix of this shape.
pub(crate) fn supports_shape(row_count: usize, row_length: usize) -> bool {
    row_count <= MAX_ROWS && row_length >= 256 && row_length.is_multiple_of(16)
}
/// The weight rows in a register tile.
const ROW_TILE: usize = 4;
/// The tokens in a chunk, a multiple of every token tile.
const CHUNK_TOKENS: usize = 12;

#[derive(Clone, Copy)]
pub(crate) struct FloatMatmul {
    /// `[row_length, rows]`, of `data_type`.
    pub weights: View,
    pub data_type: DataType,
    /// f32, `[row_length, ..]`: one row for each token.
    pub input: View,
    /// f32, `[rows, ..]`, with the outer dimensions of `input`.
    pub out: View,
}

/// Multiplies up to `ROW_TILE` rows from `first_row` by `N` tokens.
///
/// # Safety
/// `weights` must be valid for reads, with `first_row < weights.ne[1]` and `weights.ne[0]` a multiple of 16. `tokens`
/// must be `N` pairs of an input of `weights.ne[0]` floats and a writable output of `weights.ne[1]` floats.
#[cfg_attr(optimized, inline(always))]
unsafe fn multiply_tile<S: Simd, const N: usize>(
    simd: S,
    data_type: DataType,
    weights: &View,
    first_row: usize,
    tokens: &[(*mut u8, *mut u8)],
) {
    debug_assert!(first_row < weights.ne[1] && weights.ne[0].is_multiple_of(MAX_LANES) && tokens.len() == N);
    let (count, mut rows) = (ROW_TILE.min(weights.ne[1] - first_row), [weights.data; ROW_TILE]);
    for row in 0..ROW_TILE {
        rows[row] = weights.row_ptr([first_row + row.min(count - 1), 0, 0]);
    }
    let mut inputs = [tokens[0].0; N];
    for token in 0..N {
        inputs[token] = tokens[token].0;
    }
    let mut accumulators = [[[simd.zero(); 2]; ROW_TILE]; N];
    // SAFETY: `index + S::LANES <= weights.ne[0]`, and `first_row + row < weights.ne[1]` in the stores.
    unsafe {
        // With one token, all 16 accumulators of each row fit in the registers, so one pass suffices.
        let (vector_count, vectors_per_pass) = (MAX_LANES / S::LANES, if N == 1 { MAX_LANES / S::LANES } else { 1 });
        for pass in 0..vector_count / vectors_per_pass {
            for step in 0..weights.ne[0] / MAX_LANES {
                for row in 0..ROW_TILE {
                    // With one token, the kernel is bound by loading the weights.
                    if N == 1 {
                        simd.prefetch(
                            rows[row].wrapping_add(data_type.bytes(step * MAX_LANES) + ROW_TILE * weights.nb[1]),
                        );
                    }
                    for vector in 0..vectors_per_pass {
                        let index = step * MAX_LANES + (pass + vector) * S::LANES;
                        let factors = data_type.load_full_vector(simd, rows[row].add(data_type.bytes(index)));
                        for token in 0..N {
                            let sum = &mut accumulators[token][row][vector];
                            *sum = simd.fma(factors, simd.load(inputs[token].add(4 * index)), *sum);
                        }
                    }
                }
            }
            // The first pass's accumulators move to the second vector. `reduce_sum` adds the two, which commutes.
            for sums in accumulators.as_flattened_mut().iter_mut().filter(|_| pass + vectors_per_pass < vector_count) {
                *sums = [simd.zero(), sums[0]];
            }
        }
        for token in 0..N {
            for row in 0..count {
                tokens[token]
                    .1
                    .cast::<f32>()
                    .add(first_row + row)
                    .write_unaligned(reduce_sum(simd, accumulators[token][row]));
            }
        }
    }
}

/// # Safety
/// `op` must meet the preconditions of [`FloatMatmul::plan`]. `rows` must be rows of `op.weights`, and `tokens` at most
/// `CHUNK_TOKENS` rows of `op.input`.
#[inline(always)]
unsafe fn multiply_chunk<S: Simd>(simd: S, op: &FloatMatmul, rows: Range<usize>, tokens: Range<usize>) {
    debug_assert!(rows.end <= op.weights.ne[1] && tokens.end <= op.input.row_count());
    let (mut row_pointers, count) = ([(op.input.data, op.out.data); CHUNK_TOKENS], tokens.len());
    for (index, row_index) in op.out.iter_row_indices(tokens).enumerate() {
        row_pointers[index] = (op.input.row_ptr(row_index), op.out.row_ptr(row_index));
    }
    for first_row in rows.step_by(ROW_TILE) {
        let mut remaining = &row_pointers[..count];
        while !remaining.is_empty() {
            macro_rules! multiply_largest_tile {
                ($($count:literal if $fits:expr),+) => {
                    $(if const { $fits } && remaining.len() >= $count {
                        // SAFETY: `first_row` is a row of `op.weights`, and `remaining` has rows of the input and
                        // output.
                        with_data_type!(op.data_type, [F32, F16, BF16], |DATA_TYPE| unsafe {
                            multiply_tile::<S, $count>(simd, DATA_TYPE, &op.weights, first_row, &remaining[..$count])
                        });
                        $count
                    } else)+ { unreachable!() }
                };
            }
            let tile_length = multiply_largest_tile!(
                6 if S::LANES == MAX_LANES, 3 if S::TOKEN_TILE > 3, 2 if S::TOKEN_TILE == 3, 1 if true
            );
            remaining = &remaining[tile_length..];
        }
    }
}

multiversion!(Float: float_matmul_entry = multiply_chunk(op: &FloatMatmul, rows: Range<usize>, tokens: Range<usize>));

impl FloatMatmul {
    /// Adds the task that computes `self.out`.
    ///
    /// # Safety
    /// The views must have the shapes that their fields document, and be valid whenever the plan runs. `data_type` must
    /// be F32, F16 or BF16, and `row_length` a multiple of 16.
    pub unsafe fn plan(self, planner: &mut Planner) {
        debug_assert!(
            self.weights.ne[..2] == [self.input.ne[0], self.out.ne[0]] && self.input.ne[1..] == self.out.ne[1..]
        );
        let (row_count, token_count, kernel) = (self.out.ne[0], self.out.row_count(), float_matmul_entry(planner.isa));
        let token_chunks = token_count.div_ceil(CHUNK_TOKENS);
        let row_chunks = planner.threads.div_ceil(token_chunks).min(row_count.div_ceil(ROW_TILE));
        // SAFETY: `planner.isa` is supported, the views of `self` are valid, and each chunk has at most `CHUNK_TOKENS`.
        let run = move |chunk: usize, _| unsafe {
            let rows = chunk_range(row_count, ROW_TILE, row_chunks, chunk % row_chunks);
            kernel(&self, rows, chunk_range(token_count, CHUNK_TOKENS, token_chunks, chunk / row_chunks))
        };
        let [weights, input, out] = [self.weights, self.input, self.out].map(|view| Access::anywhere(view.bytes()));
        let accesses = vec![weights, input, out.writing()];
        planner.add_parallel_task(ParallelTask {
            chunk_count: row_chunks * token_chunks,
            dynamic_chunk_count: None,
            scratch_bytes: 0,
            accesses,
            run: Box::new(run),
        });
    }
}
