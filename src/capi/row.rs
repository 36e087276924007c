//! The C functions on single rows.

use super::{borrow_input, borrow_output, parse_activation, parse_format, run_with_status, ternel_status, ternel_type};
use crate::Engine;
use crate::ggml::dot::{Call, Q2_0_Q8_0};
use std::ffi::{c_int, c_void};

/// Writes the number of elements in one block of a weight or activation type to `length`, and its size to `bytes`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ternel_block_geometry(
    type_id: ternel_type,
    length: *mut usize,
    bytes: *mut usize,
) -> ternel_status {
    run_with_status(|| {
        let geometry = match parse_activation(type_id) {
            Ok(activation) => (activation.block_length(), activation.block_bytes()),
            Err(_) => parse_format(type_id).map(|format| (format.block_length(), format.block_bytes()))?,
        };
        // SAFETY: `length` and `bytes` are each null or valid for one write.
        let (length, bytes) = unsafe { (borrow_output("length", length, 1)?, borrow_output("bytes", bytes, 1)?) };
        (length[0], bytes[0]) = geometry;
        Ok(())
    })
}

/// Writes the scale of block `index` of a row of weights to `scale`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ternel_block_scale(
    type_id: ternel_type,
    row: *const c_void,
    row_bytes: usize,
    index: usize,
    scale: *mut f32,
) -> ternel_status {
    // SAFETY: `row` is null or has `row_bytes` bytes, and `scale` is null or valid for one write.
    run_with_status(|| unsafe {
        borrow_output("scale", scale, 1)?[0] =
            parse_format(type_id)?.block_scale(borrow_input("row", row.cast(), row_bytes)?, index)?;
        Ok(())
    })
}

/// Writes a row's weights as -1, 0, +1 or +2, without their scales.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ternel_unpack(
    type_id: ternel_type,
    row: *const c_void,
    row_bytes: usize,
    out: *mut i8,
    out_count: usize,
) -> ternel_status {
    // SAFETY: unless null, `row` has `row_bytes` bytes and `out` has `out_count` elements, without overlap.
    run_with_status(|| unsafe {
        Engine::default().unpack(
            parse_format(type_id)?,
            borrow_input("row", row.cast(), row_bytes)?,
            borrow_output("out", out, out_count)?,
        )
    })
}

/// Writes a row's weights times their scales.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ternel_dequantize(
    type_id: ternel_type,
    row: *const c_void,
    row_bytes: usize,
    out: *mut f32,
    out_count: usize,
) -> ternel_status {
    // SAFETY: unless null, `row` has `row_bytes` bytes and `out` has `out_count` elements, without overlap.
    run_with_status(|| unsafe {
        Engine::default().dequantize(
            parse_format(type_id)?,
            borrow_input("row", row.cast(), row_bytes)?,
            borrow_output("out", out, out_count)?,
        )
    })
}

/// Quantizes whole blocks of floats. Weight types follow ggml's reference quantizers, and reject NaN
/// and infinities. Activation types follow ggml on x86, for any value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ternel_quantize(
    type_id: ternel_type,
    values: *const f32,
    count: usize,
    out: *mut c_void,
    out_bytes: usize,
) -> ternel_status {
    run_with_status(|| {
        // SAFETY: unless null, `values` has `count` floats and `out` has `out_bytes` bytes, without overlap.
        let (values, out) =
            unsafe { (borrow_input("values", values, count)?, borrow_output("out", out.cast(), out_bytes)?) };
        match parse_activation(type_id) {
            Ok(activation) => Engine::default().quantize_activations(activation, values, out),
            Err(_) => Engine::default().quantize(parse_format(type_id)?, values, out),
        }
    })
}

/// Computes the dot product of a row of weights with quantized activations of the same length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ternel_dot(
    weight_type: ternel_type,
    row: *const c_void,
    row_bytes: usize,
    activation_type: ternel_type,
    activations: *const c_void,
    activation_bytes: usize,
    result: *mut f32,
) -> ternel_status {
    // SAFETY: unless null, `row` has `row_bytes` bytes, `activations` has `activation_bytes`, and `result` is valid for
    // one write.
    run_with_status(|| unsafe {
        let (row, activations) = (
            borrow_input("row", row.cast(), row_bytes)?,
            borrow_input("activations", activations.cast(), activation_bytes)?,
        );
        borrow_output("result", result, 1)?[0] =
            Engine::default().dot(parse_format(weight_type)?, row, parse_activation(activation_type)?, activations)?;
        Ok(())
    })
}

/// Computes the dot product of a row of weights with `count` floats. The summation order is the same on every CPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ternel_dot_f32(
    type_id: ternel_type,
    row: *const c_void,
    row_bytes: usize,
    values: *const f32,
    count: usize,
    result: *mut f32,
) -> ternel_status {
    // SAFETY: unless null, `row` has `row_bytes` bytes, `values` has `count` floats, and `result` is valid for one
    // write.
    run_with_status(|| unsafe {
        let (row, values) = (borrow_input("row", row.cast(), row_bytes)?, borrow_input("values", values, count)?);
        borrow_output("result", result, 1)?[0] = Engine::default().dot_f32(parse_format(type_id)?, row, values)?;
        Ok(())
    })
}

/// The Q2_0 dot product with ggml's signature: `*s` becomes the dot product of the `n` weights at `vx`
/// and the `n` Q8_0 activations at `vy`. `bs`, `bx` and `by` are ignored. It always runs Ternel's
/// kernel. It prints one line and aborts unless `nrc` is 1, `n` is a non-negative multiple of 64, and no
/// pointer is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ternel_vec_dot_q2_0_q8_0(
    n: c_int,
    s: *mut f32,
    bs: usize,
    vx: *const c_void,
    bx: usize,
    vy: *const c_void,
    by: usize,
    nrc: c_int,
) {
    // SAFETY: unless null, `vx` holds `n` Q2_0 weights, `vy` holds `n` Q8_0 values, and `s` is valid for one write.
    unsafe { Q2_0_Q8_0.compute(Q2_0_Q8_0.kernel(), Call { n, s, bs, vx, bx, vy, by, nrc }) }
}
