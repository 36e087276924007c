//! The C functions for matmuls.

use super::{
    borrow_input, borrow_output, check_buffer, parse_activation, parse_format, run_with_status, ternel_status,
    ternel_type,
};
use crate::error::{Result, check_capacity, checked_size};
use crate::{Engine, Error, Matmul, Shape};
use std::ffi::c_void;

/// The matmul `out[token][row] = dot(weights[row], activations[token])`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ternel_matmul {
    pub weight_type: ternel_type,
    /// `TERNEL_Q8_0` or `TERNEL_Q8_K`, whichever `weight_type` supports.
    pub activation_type: ternel_type,
    pub rows: usize,
    /// Weights in a row, and values in a token. A multiple of both block lengths.
    pub length: usize,
    pub tokens: usize,
    /// From 1 to 4096. It determines how the work is partitioned; any number of threads may then compute it.
    pub threads: usize,
}

/// The buffer sizes and the chunk count of a matmul.
#[repr(C)]
pub struct ternel_sizes {
    /// Bytes of prepared (packed) activations for one token. Tokens are contiguous.
    pub token_bytes: usize,
    /// Bytes of prepared activations for all tokens.
    pub prepared_bytes: usize,
    /// Bytes of scratch for each thread, at most 4 MiB.
    pub scratch_bytes: usize,
    /// The number of chunks that the work is partitioned into.
    pub shares: usize,
}

/// The buffers of a matmul.
#[repr(C)]
pub struct ternel_operands {
    pub weights: *const c_void,
    pub weight_bytes: usize,
    /// Bytes from one row to the next.
    pub weight_stride: usize,
    pub prepared: *const c_void,
    pub prepared_bytes: usize,
    pub out: *mut f32,
    /// Floats in `out`.
    pub out_count: usize,
    /// Floats from one token's results to the next's.
    pub out_stride: usize,
}

/// # Safety
/// `matmul` must be null or valid for one read.
unsafe fn create_plan(matmul: *const ternel_matmul) -> Result<Matmul> {
    // SAFETY: `matmul` is null or valid for one read.
    let ternel_matmul { weight_type, activation_type, rows, length, tokens, threads } =
        unsafe { borrow_input("matmul", matmul, 1)? }[0];
    let shape = Shape {
        format: parse_format(weight_type)?,
        activation: parse_activation(activation_type)?,
        rows,
        length,
        tokens,
    };
    Matmul::new(Engine::default(), shape, threads)
}

/// Returns the first `tokens * plan.token_bytes()` bytes of `prepared`.
///
/// # Safety
/// `prepared` must be null or valid for writes of `bytes` bytes. Nothing else may access the returned bytes during
/// `'a`.
unsafe fn borrow_prepared<'a>(
    plan: &Matmul,
    tokens: usize,
    prepared: *mut c_void,
    bytes: usize,
) -> Result<&'a mut [u8]> {
    let required_bytes = checked_size("prepared", tokens, plan.token_bytes())?;
    check_capacity("prepared", bytes, required_bytes)?;
    // SAFETY: `required_bytes` is at most `bytes`, the size of `prepared`.
    unsafe { borrow_output("prepared", prepared.cast(), required_bytes) }
}

/// Validates `matmul`, and writes its buffer sizes and chunk count to `sizes`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ternel_matmul_sizes(matmul: *const ternel_matmul, sizes: *mut ternel_sizes) -> ternel_status {
    // SAFETY: unless null, `matmul` is valid for one read and `sizes` for one write.
    run_with_status(|| unsafe {
        let plan = create_plan(matmul)?;
        borrow_output("sizes", sizes, 1)?[0] = ternel_sizes {
            token_bytes: plan.token_bytes(),
            prepared_bytes: plan.prepared_bytes(),
            scratch_bytes: plan.scratch_bytes(),
            shares: plan.shares(),
        };
        Ok(())
    })
}

/// Quantizes `tokens` rows of activations as ggml does on x86, and packs them into `prepared`. The rows start `stride`
/// floats apart in `values`, which has `count` floats. Threads may prepare different tokens: token t belongs at offset
/// `t * token_bytes`. The result is valid for any matmul in this process with the same types and `length`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ternel_prepare_f32(
    matmul: *const ternel_matmul,
    tokens: usize,
    values: *const f32,
    count: usize,
    stride: usize,
    prepared: *mut c_void,
    prepared_bytes: usize,
) -> ternel_status {
    // SAFETY: unless null, `matmul` is valid, `values` has `count` floats, and `prepared` has `prepared_bytes` bytes
    // that do not overlap them.
    run_with_status(|| unsafe {
        let plan = create_plan(matmul)?;
        plan.prepare_f32(
            borrow_input("values", values, count)?,
            stride,
            borrow_prepared(&plan, tokens, prepared, prepared_bytes)?,
        )
    })
}

/// As `ternel_prepare_f32`, for tokens that are already quantized and start `stride` bytes apart.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ternel_prepare_quantized(
    matmul: *const ternel_matmul,
    tokens: usize,
    blocks: *const c_void,
    bytes: usize,
    stride: usize,
    prepared: *mut c_void,
    prepared_bytes: usize,
) -> ternel_status {
    // SAFETY: unless null, `matmul` is valid, `blocks` has `bytes` bytes, and `prepared` has `prepared_bytes` bytes
    // that do not overlap them.
    run_with_status(|| unsafe {
        let plan = create_plan(matmul)?;
        plan.prepare_quantized(
            borrow_input("blocks", blocks.cast(), bytes)?,
            stride,
            borrow_prepared(&plan, tokens, prepared, prepared_bytes)?,
        )
    })
}

/// Computes chunk `chunk_index`, from 0 to `shares - 1`, on the calling thread. The matmul is complete once every chunk
/// has been computed with the same `matmul`. Threads may compute different chunks concurrently, each with its own
/// `scratch`, which need not be initialized.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ternel_matmul_compute(
    matmul: *const ternel_matmul,
    operands: *const ternel_operands,
    chunk_index: usize,
    scratch: *mut c_void,
    scratch_bytes: usize,
) -> ternel_status {
    // SAFETY: unless null, `matmul` and `operands` are valid, each buffer in `operands` has the size beside it, and
    // `scratch` has `scratch_bytes` bytes. `out` stays a raw pointer, because other threads write their chunks of it
    // concurrently.
    run_with_status(|| unsafe {
        let (plan, operands) = (create_plan(matmul)?, &borrow_input("operands", operands, 1)?[0]);
        let job = plan.raw_job(
            borrow_input("weights", operands.weights.cast(), operands.weight_bytes)?,
            operands.weight_stride,
            borrow_input("prepared", operands.prepared.cast(), operands.prepared_bytes)?,
            check_buffer("out", operands.out, operands.out_count)?,
            operands.out_stride,
        )?;
        check_capacity("scratch", scratch_bytes, plan.scratch_bytes())?;
        if job.compute(chunk_index, check_buffer("scratch", scratch.cast::<u8>(), scratch_bytes)?.cast()) {
            Ok(())
        } else {
            Err(Error::NoSuchShare { share: chunk_index, shares: plan.shares() })
        }
    })
}
