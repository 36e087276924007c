//! Builds and verifies the graphs of a matmul case.

use super::case::{Case, Work};
use super::ffi::{TYPE_F32, TYPE_I32};
use super::ggml::{Ggml, WeightType};
use super::graphs::BuiltGraphs;
use super::pool::{ALIGNMENT, Batch, Buffer, Pool};
use super::protocol::Agreement;
use super::weights::load_weights;
use anyhow::{Context, Result, bail};
use fastrand::Rng;
use std::collections::BTreeMap;
use ternel::testing::workload::Matrix;
use ternel::{Activation, reference};

/// Fills each token's row of `expert_indices` with distinct, uniformly chosen experts.
fn sample_experts(rng: &mut Rng, matrix: &Matrix, expert_indices: &mut [i32]) {
    let mut permutation: Vec<i32> = (0..matrix.expert_count() as i32).collect();
    for token_indices in expert_indices.chunks_mut(matrix.used_expert_count()) {
        for (slot, expert_index) in token_indices.iter_mut().enumerate() {
            permutation.swap(slot, rng.usize(slot..matrix.expert_count()));
            *expert_index = permutation[slot];
        }
    }
}

/// Returns `None` if the host lacks the format, or if a shape does not fit its blocks.
///
/// The graphs point into `pool`, so they must not run after it has been prepared for another case.
pub fn build_graphs(ggml: &'static Ggml, case: &Case, pool: &mut Pool) -> Result<Option<BuiltGraphs>> {
    let Work::Matmuls { format, matrices, .. } = &case.work else { bail!("expected a matmul case") };
    let Some(WeightType { id: type_id, has_foreign_layout }) = ggml.get_weight_type(*format) else { return Ok(None) };
    let is_supported = |matrix: &Matrix| {
        matrix.length.is_multiple_of(format.block_length()) && (!has_foreign_layout || matrix.rows.is_multiple_of(4))
    };
    if !matrices.iter().all(is_supported) {
        return Ok(None);
    }
    let functions = &ggml.functions;
    // SAFETY: the host has `type_id`, and each row length is a multiple of its block length.
    let get_row_bytes = |row_length| unsafe { (functions.ggml_row_size)(type_id, row_length) };
    let mut batches = pool.prepare_matmuls(case, has_foreign_layout, get_row_bytes)?;
    let matrices_by_offset: BTreeMap<_, _> =
        batches.iter().flatten().map(|&(matrix, offset)| (offset, matrix)).collect();
    if matrices.iter().any(|matrix| matrix.experts.is_some()) {
        // A small batch reads few experts, so many different selections are needed to exceed the CPU cache.
        batches = batches.iter().cycle().take(batches.len().max(256 / case.token_count)).cloned().collect();
    }
    // One token through every matrix keeps work that a candidate does on first use out of the timed runs.
    let warm_up: Batch = matrices_by_offset.iter().map(|(&offset, &matrix)| (matrix, offset)).collect();
    let runs: Vec<_> = batches.iter().map(|batch| (batch, case.token_count)).chain([(&warm_up, 1)]).collect();
    let get_index_bytes =
        |matrix: &Matrix| (4 * matrix.used_expert_count() * case.token_count).next_multiple_of(ALIGNMENT);
    let mut built = BuiltGraphs::new(ggml, &runs.iter().map(|(batch, _)| batch.len()).collect::<Vec<_>>());
    built.side_input.reserve(runs.iter().flat_map(|run| run.0).map(|(matrix, _)| get_index_bytes(matrix)).sum())?;
    // SAFETY: `type_id` fits every matrix, `built` has capacity for each of `runs`, and `pool` and `built.side_input`
    // are aligned and are not reallocated in this function.
    unsafe {
        let weights = load_weights(&mut built, type_id, &matrices_by_offset, pool.weights.as_bytes())?;
        let memory: [*mut [u8]; 3] = [pool.input.as_bytes(), pool.output.as_bytes(), built.side_input.as_bytes()];
        let [input_buffer, output_buffer, index_buffer] = memory.map(|memory| built.borrow_buffer(memory));
        let (mut rng, mut index_offset) = (Rng::with_seed(2), 0);
        for (batch, token_count) in runs {
            let mut nodes = Vec::new();
            for (matrix, offset) in batch {
                // Consecutive inputs differ, or Ternel would pack the activations once for all the matmuls.
                let create_input =
                    |ne| input_buffer.place_tensor(built.create_tensor(TYPE_F32, ne), nodes.len() % 2 * ALIGNMENT);
                let node = if let Some((_, used_count)) = matrix.experts {
                    // A down projection, which has more rows than columns, has one input for each used expert.
                    let input_count = if matrix.rows > matrix.length { used_count } else { 1 };
                    let input = create_input([matrix.length, input_count, token_count]);
                    let indices = built.create_tensor(TYPE_I32, [used_count, token_count, 1]);
                    let data = (*index_buffer.place_tensor(indices, index_offset)).data;
                    sample_experts(
                        &mut rng,
                        matrix,
                        std::slice::from_raw_parts_mut(data.cast(), used_count * token_count),
                    );
                    index_offset += get_index_bytes(matrix);
                    (functions.ggml_mul_mat_id)(built.context, weights[offset], input, indices)
                } else {
                    (functions.ggml_mul_mat)(
                        built.context,
                        weights[offset],
                        create_input([matrix.length, token_count, 1]),
                    )
                };
                nodes.push(output_buffer.place_tensor(node, 0));
            }
            // All nodes share one output, and verification expects the first one's result there.
            nodes.reverse();
            built.graphs.push((built.create_graph(&nodes), batch.len() / matrices.len()));
        }
        let (warm_up_graph, _) = built.graphs.pop().context("the warm-up graph is missing")?;
        built.compute_graph(warm_up_graph)?;
    }
    Ok(Some(built))
}

/// Compares a sample of the output with the reference. `case` must be one dense matrix, and not streaming.
pub fn verify_output(built: &BuiltGraphs, case: &Case, pool: &mut Pool) -> Result<Agreement> {
    let Work::Matmuls { format, matrices, .. } = &case.work else { bail!("expected a matmul case") };
    let (mainline, weight_type) = built
        .ggml
        .mainline
        .as_ref()
        .zip(built.ggml.get_weight_type(*format))
        .context("cannot verify a fork's own type")?;
    // SAFETY: the host has `weight_type.id`, and so also its `vec_dot_type`.
    let (activation_id, quantize) = unsafe {
        let activation_id = (*(mainline.ggml_get_type_traits_cpu)(weight_type.id)).vec_dot_type;
        (activation_id, (*(mainline.ggml_get_type_traits_cpu)(activation_id)).from_float)
    };
    let activation = Activation::ALL.into_iter().find(|activation| activation.ggml_type() == activation_id);
    let (activation, quantize) = activation
        .zip(quantize)
        .with_context(|| format!("the host pairs {format} with unknown type {activation_id}"))?;
    // The outputs are about 0.4, and one wrong weight changes them by about 0.01. A host's kernel for repacked weights
    // may quantize the activations differently, which changes them by about 0.002.
    let tolerance = if built.has_repacked_weights { 1e-2 } else { 1e-4 };
    let Matrix { rows: row_count, length: row_length, .. } = matrices[0];
    let (row_bytes, mut quantized, mut worst) = (format.row_bytes(row_length)?, Buffer::default(), Agreement::Exact);
    quantized.reserve(activation.row_bytes(row_length)?)?;
    for token in 0..case.token_count {
        let input = &pool.input.as_floats()[token * row_length..][..row_length];
        // SAFETY: `input` has `row_length` floats, and `quantized` has capacity for their blocks.
        unsafe { quantize(input.as_ptr(), quantized.as_bytes().as_mut_ptr(), row_length as i64) };
        for row in (token % row_count..row_count).step_by(case.token_count) {
            let weights = &pool.weights.as_bytes()[row * row_bytes..][..row_bytes];
            let expected = reference::dot(*format, weights, activation, quantized.as_bytes());
            worst =
                worst.max(Agreement::compare(pool.output.as_floats()[token * row_count + row], expected, tolerance));
        }
    }
    Ok(worst)
}
