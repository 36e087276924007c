//! A graph node's matmul as work for the planner: a row task that packs the activations, and a parallel task.

use super::activations::{ActivationRow, PackedActivationBlock};
use super::config::{FromFloat, MatmulConfig};
use super::experts::plan_experts;
use super::operands::{ChunkSize, MatmulOperands};
use super::partition::Partition;
use super::select::KernelSet;
use crate::op::schedule::{Access, BufferKind, ParallelTask, Planner, RowTask};
use crate::op::{View, layer};

/// A result up to this size goes to a temporary buffer, if that lets it be computed a phase earlier.
const MAX_TEMPORARY_BYTES: usize = 256 << 10;
/// The multiply-adds below which further threads cost more than they save, because they must fetch the activations from
/// another core.
const MIN_PARALLEL_MULTIPLY_ADDS: usize = 200_000;

/// The matmuls of a stack of matrices.
#[derive(Clone, Copy)]
pub(crate) struct BatchedMatmul {
    pub config: MatmulConfig,
    pub weights: View,
    pub input: View,
    /// If false, `input` is already quantized.
    pub input_is_float: bool,
    /// The host's quantizer, if it replaces Ternel's.
    pub quantizer: Option<FromFloat>,
    /// For each token the experts that it uses, where -1 is none. Without ids, each matrix is multiplied with an
    /// equal range of the input's dimensions 2 and 3.
    pub ids: Option<View>,
    pub out: View,
}

impl BatchedMatmul {
    /// # Safety
    /// `weights` and `input` must have rows of `config.row_length`, `out` a float for each weight row, and the
    /// outer dimensions must match as in ggml. All views must be valid whenever the plan runs.
    pub unsafe fn plan(self, planner: &mut Planner) {
        debug_assert!(self.input.ne[0] == self.config.row_length && self.out.ne[0] == self.weights.ne[1]);
        // SAFETY: this function's contract is that of each callee, and the temporary has the output's size.
        unsafe {
            let packed = self.plan_packing(planner);
            let operands = MatmulOperands { config: self.config, weights: self.weights, packed, output: self.out };
            if let Some(ids) = self.ids {
                return plan_experts(planner, operands, ids);
            }
            // ggml's allocator often gives a key or a value the memory of the query, which is still in use then.
            let [reads @ .., write] = &operands.get_accesses();
            let fits_temporary = self.out.is_dense(4) && write.bytes.len() <= MAX_TEMPORARY_BYTES;
            if fits_temporary
                && planner.find_earliest_phase(std::slice::from_ref(write)) > planner.find_earliest_phase(reads)
            {
                let temporary = View { data: planner.allocate_temporary(write.bytes.len()), ..self.out };
                plan_dense(planner, MatmulOperands { output: temporary, ..operands });
                layer::copy(planner, self.out, temporary);
            } else {
                plan_dense(planner, operands);
            }
        }
    }

    /// Returns the packed activations. Consecutive matmuls with the same input share them.
    ///
    /// # Safety
    /// As for [`Self::plan`].
    unsafe fn plan_packing(self, planner: &mut Planner) -> View {
        let Self { config, input, input_is_float, quantizer, .. } = self;
        let buffer =
            planner.buffer(BufferKind::PackedActivations, input.row_count().saturating_mul(config.token_bytes()));
        let ne = [config.sub_block_count(), input.ne[1], input.ne[2], input.ne[3]];
        let packed = View::dense(buffer, size_of::<PackedActivationBlock>(), ne);
        let key = (input, input_is_float, config.format.layout().packed_element_order(), config.activation);
        // Blocks are quantized independently, so a segment of a row is packed like a shorter row.
        let (config, input, segments) = match planner.find_segment_length(&input).filter(|_| input_is_float) {
            Some(row_length) => {
                let count = config.row_length / row_length;
                (MatmulConfig { row_length, ..config }, input.split_rows(count), packed.split_rows(count))
            }
            None => (config, input, packed),
        };
        let run = move |rows| {
            for row_index in input.iter_row_indices(rows) {
                let (values, output) = (input.row_ptr(row_index), segments.row_ptr(row_index).cast());
                // SAFETY: a row of `input` has `row_length` values, and one of `segments` has `token_bytes`.
                unsafe {
                    if input_is_float {
                        config.pack_f32(values.cast(), output, quantizer);
                    } else {
                        config.pack_quantized(values, config.row_length, output);
                    }
                }
            }
        };
        planner.derive(BufferKind::PackedActivations, key, || RowTask {
            rows: input.row_count(),
            cost: 0.25 * input.element_count() as f32,
            accesses: vec![Access::by_row(&input), Access::by_row(&segments).writing()],
            run: Box::new(run),
        });
        packed
    }
}

/// # Safety
/// As for [`BatchedMatmul::plan`], without ids.
unsafe fn plan_dense(planner: &mut Planner, operands: MatmulOperands) {
    let MatmulOperands { config, weights, packed, output } = operands;
    let matrix_count = weights.ne[2] * weights.ne[3];
    let broadcast = [2, 3].map(|dim| output.ne[dim] / weights.ne[dim]);
    let size = ChunkSize { row_count: output.ne[0], token_count: output.row_count() / matrix_count };
    let kernels = KernelSet::find_supported(&config, None);
    let is_tiny = size.count_multiply_adds(config.row_length) < MIN_PARALLEL_MULTIPLY_ADDS;
    let thread_count = if is_tiny { 1 } else { planner.threads.div_ceil(matrix_count) };
    let partition = Partition::new(&config, kernels, size, thread_count);
    let run = move |chunk_index: usize, scratch| {
        let matrix = chunk_index / partition.chunk_count();
        let (i2, i3) = (matrix % weights.ne[2], matrix / weights.ne[2]);
        let get_token = |index: usize| {
            let (i1, outer) = (index % output.ne[1], index / output.ne[1]);
            let row_index = [i1, i2 * broadcast[0] + outer % broadcast[0], i3 * broadcast[1] + outer / broadcast[0]];
            ActivationRow { blocks: packed.row_ptr(row_index).cast(), output: output.row_ptr(row_index).cast() }
        };
        let chunk = partition.get_chunk(chunk_index % partition.chunk_count());
        // SAFETY: the views are valid while the plan runs, and the planner gives each chunk to one thread with
        // `scratch_bytes` of its own.
        unsafe { partition.kernels.compute_chunk(&config, operands.get_matrix(i2, i3), chunk, get_token, scratch) };
    };
    planner.add_parallel_task(ParallelTask {
        chunk_count: matrix_count * partition.chunk_count(),
        dynamic_chunk_count: None,
        scratch_bytes: partition.kernels.get_scratch_bytes(&config, partition.max_chunk_size()),
        accesses: operands.get_accesses().into(),
        run: Box::new(run),
    });
}
