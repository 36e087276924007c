//! Builds and verifies the graphs of an attention case, with the KV cache in llama.cpp's layout.

use super::case::{Case, Work};
use super::ffi::TYPE_F32;
use super::ggml::Ggml;
use super::graphs::BuiltGraphs;
use super::pool::Pool;
use super::protocol::Agreement;
use anyhow::{Result, bail};
use half::f16;
use ternel::testing::internals::{AttentionOperands, DataType};

/// ik_llama.cpp requires the mask's row count to be padded to a multiple of this.
const MASK_ROW_PADDING: usize = 64;
/// Some hosts accumulate in f16.
const TOLERANCE: f32 = 3e-3;

/// Every ggml has these ids.
fn get_type_id(data_type: DataType) -> u32 {
    match data_type {
        DataType::F32 => TYPE_F32,
        DataType::F16 => 1,
        DataType::Q4_0 => 2,
        DataType::Q8_0 => 8,
        DataType::BF16 => 30,
    }
}

/// Returns `None` if the head dimension is not a multiple of the cache type's block length.
///
/// The graphs point into `pool`, so they must not run after it has been prepared for another case.
pub fn build_graphs(ggml: &'static Ggml, case: &Case, pool: &mut Pool) -> Result<Option<BuiltGraphs>> {
    let Work::Attention { cache_type, heads, cell_count } = case.work else { bail!("expected an attention case") };
    if !heads.size.is_multiple_of(cache_type.geometry().0) {
        return Ok(None);
    }
    let ((batches, value_offset), token_count) = (pool.prepare_attention(case)?, case.token_count);
    let mut built = BuiltGraphs::new(ggml, &batches.iter().map(Vec::len).collect::<Vec<_>>());
    let mask_row_count = token_count.next_multiple_of(MASK_ROW_PADDING);
    built.side_input.reserve(size_of::<f16>() * cell_count * mask_row_count)?;
    for (token, row) in bytemuck::cast_slice_mut(built.side_input.as_bytes()).chunks_mut(cell_count).enumerate() {
        row.fill(f16::NEG_INFINITY.to_bits());
        row[..if token < token_count { cell_count - token_count + token + 1 } else { 0 }].fill(0);
    }
    let (functions, context, scale) = (&ggml.functions, built.context, (heads.size as f32).sqrt().recip());
    // SAFETY: `heads.size` fits `cache_type`, `built` has capacity for each of `batches`, and `pool` and
    // `built.side_input` are aligned and are not reallocated in this function.
    unsafe {
        let memory: [*mut [u8]; 4] =
            [pool.weights.as_bytes(), pool.input.as_bytes(), pool.output.as_bytes(), built.side_input.as_bytes()];
        let [cache_buffer, query_buffer, output_buffer, mask_buffer] = memory.map(|memory| built.borrow_buffer(memory));
        let swap_heads_and_rows = |tensor| (functions.ggml_permute)(context, tensor, 0, 2, 1, 3);
        for key_offsets in batches {
            let create_node = |&key_offset: &usize| {
                let queries = built.create_tensor(TYPE_F32, [heads.size, heads.query, token_count]);
                let queries = swap_heads_and_rows(query_buffer.place_tensor(queries, 0));
                let [keys, values] = [key_offset, key_offset + value_offset].map(|offset| {
                    let cache = built.create_tensor(get_type_id(cache_type), [heads.size, heads.kv, cell_count]);
                    swap_heads_and_rows(cache_buffer.place_tensor(cache, offset))
                });
                let mask = built.create_tensor(get_type_id(DataType::F16), [cell_count, mask_row_count, 1]);
                let mask = mask_buffer.place_tensor(mask, 0);
                let node = (functions.ggml_flash_attn_ext)(context, queries, keys, values, mask, scale, 0.0, 0.0);
                output_buffer.place_tensor(node, 0)
            };
            let nodes: Vec<_> = key_offsets.iter().map(create_node).collect();
            built.graphs.push((built.create_graph(&nodes), nodes.len()));
        }
    }
    Ok(Some(built))
}

/// Compares the first and the last output row with the reference. `case` must not be streaming.
pub fn verify_output(built: &mut BuiltGraphs, case: &Case, pool: &mut Pool) -> Result<Agreement> {
    let Work::Attention { cache_type, heads, cell_count } = case.work else { bail!("expected an attention case") };
    let (value_offset, token_count) = (pool.prepare_attention(case)?.1, case.token_count);
    let (keys, values) = pool.weights.as_bytes()[..2 * value_offset].split_at(value_offset);
    let (queries, mask) = (pool.input.as_bytes(), built.side_input.as_bytes());
    let operands = AttentionOperands { heads, cell_count, token_count, cache_type, queries, keys, values, mask };
    let mut worst = Agreement::Exact;
    for (head, token) in [(0, 0), (heads.query - 1, token_count - 1)] {
        let row = &pool.output.as_floats()[(token * heads.query + head) * heads.size..];
        for (&actual, expected) in row.iter().zip(operands.compute_reference(head, token)) {
            worst = worst.max(Agreement::compare(actual, expected, TOLERANCE));
        }
    }
    Ok(worst)
}
