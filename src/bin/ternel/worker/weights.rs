//! Gives weights to a backend as llama.cpp's default load does, so that each candidate runs its real kernels.
//!
//! A tensor goes into the first extra buffer type of the CPU device that supports its op, where the host repacks it.
//! Otherwise it stays in a read-only file mapping. Either buffer is marked as holding weights.

use super::ffi::{BUFFER_USAGE_WEIGHTS, Opaque, TYPE_F32, TYPE_I32, Tensor};
use super::ggml::Ggml;
use super::graphs::BuiltGraphs;
use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;
use std::io::Write;
use ternel::testing::workload::Matrix;

/// The batch size with which llama.cpp asks a device whether it supports a weight's op.
const PROBE_TOKEN_COUNT: usize = 512;

/// Returns the extra buffer type that llama.cpp would select for `matrix`.
///
/// # Safety
/// The host must have `type_id`, and `matrix.length` must be a multiple of its block length.
unsafe fn select_extra_buffer_type(ggml: &'static Ggml, type_id: u32, matrix: &Matrix) -> Option<Opaque> {
    let (functions, mainline, probe) = (&ggml.functions, ggml.mainline.as_ref()?, BuiltGraphs::new(ggml, &[1]));
    // SAFETY: `type_id` fits `matrix`, and `probe` has capacity for these four tensors. The list of buffer types is
    // null-terminated.
    unsafe {
        let device = (mainline.ggml_backend_get_device)(ggml.backend);
        let registration = (mainline.ggml_backend_dev_backend_reg)(device);
        let buffer_types = (mainline.ggml_backend_reg_get_proc_address)(
            registration,
            c"ggml_backend_dev_get_extra_bufts".as_ptr(),
        )?(device);
        (!buffer_types.is_null()).then_some(())?;
        let weights = probe.create_tensor(type_id, [matrix.length, matrix.rows, matrix.expert_count()]);
        let op = if let Some((_, used_count)) = matrix.experts {
            let input = probe.create_tensor(TYPE_F32, [matrix.length, used_count, PROBE_TOKEN_COUNT]);
            let expert_indices = probe.create_tensor(TYPE_I32, [used_count, PROBE_TOKEN_COUNT, 1]);
            (functions.ggml_mul_mat_id)(probe.context, weights, input, expert_indices)
        } else {
            let input = probe.create_tensor(TYPE_F32, [matrix.length, PROBE_TOKEN_COUNT, 1]);
            (functions.ggml_mul_mat)(probe.context, weights, input)
        };
        (0..).map(|index| *buffer_types.add(index)).take_while(|pointer| !pointer.is_null()).find(|&buffer_type| {
            (*weights).buffer = (functions.ggml_backend_buft_alloc_buffer)(buffer_type, 0);
            let is_supported = (mainline.ggml_backend_dev_supports_op)(device, op);
            (functions.ggml_backend_buffer_free)((*weights).buffer);
            is_supported
        })
    }
}

fn map_temporary_copy(contents: &[u8]) -> std::io::Result<memmap2::Mmap> {
    let mut file = tempfile::tempfile()?;
    file.write_all(contents)?;
    // Writeback would otherwise compete with the timed runs.
    file.sync_data()?;
    // SAFETY: the file has no name, so no other process can modify it.
    unsafe { memmap2::MmapOptions::new().populate().map(&file) }
}

/// Creates a weight tensor for each of `matrices`, whose keys are byte offsets in `contents`.
///
/// # Safety
/// The host must have `type_id`, each row length must be a multiple of its block length, and `built` must have
/// capacity for `matrices.len()` tensors.
pub unsafe fn load_weights(
    built: &mut BuiltGraphs,
    type_id: u32,
    matrices: &BTreeMap<usize, Matrix>,
    contents: &[u8],
) -> Result<BTreeMap<usize, *mut Tensor>> {
    let functions = &built.ggml.functions;
    let (mut tensors, mut mapped_tensors, mut mapped_bytes) = (BTreeMap::new(), Vec::new(), 0);
    // SAFETY: `type_id` fits each matrix, and `built` has capacity. Each copy is of a checked range of `contents`.
    // `built` keeps the page-aligned mapping alive, and no op writes to its weights.
    unsafe {
        for (&offset, matrix) in matrices {
            let tensor = built.create_tensor(type_id, [matrix.length, matrix.rows, matrix.expert_count()]);
            let data = &contents[offset..][..(functions.ggml_nbytes)(tensor)];
            tensors.insert(offset, tensor);
            let Some(buffer_type) = select_extra_buffer_type(built.ggml, type_id, matrix) else {
                mapped_tensors.push((tensor, offset));
                mapped_bytes = offset + data.len();
                continue;
            };
            let byte_count = (functions.ggml_backend_buft_get_alloc_size)(buffer_type, tensor);
            let buffer = (functions.ggml_backend_buft_alloc_buffer)(buffer_type, byte_count);
            ensure!(!buffer.is_null(), "the host cannot allocate {byte_count} bytes for repacked weights");
            built.buffers.push(buffer);
            built.has_repacked_weights = true;
            (functions.ggml_backend_buffer_set_usage)(buffer, BUFFER_USAGE_WEIGHTS);
            (functions.ggml_backend_tensor_alloc)(buffer, tensor, (functions.ggml_backend_buffer_get_base)(buffer));
            (functions.ggml_backend_tensor_set)(tensor, data.as_ptr(), 0, data.len());
        }
        if !mapped_tensors.is_empty() {
            let mapping = map_temporary_copy(&contents[..mapped_bytes]).with_context(|| {
                format!("cannot write {mapped_bytes} bytes of weights to {}", std::env::temp_dir().display())
            })?;
            let memory = std::ptr::from_ref::<[u8]>(built.mapping.insert(mapping)).cast_mut();
            let buffer = built.borrow_buffer(memory);
            (functions.ggml_backend_buffer_set_usage)(buffer.handle, BUFFER_USAGE_WEIGHTS);
            for (tensor, offset) in mapped_tensors {
                buffer.place_tensor(tensor, offset);
            }
        }
    }
    Ok(tensors)
}
