//! The `ternel_*` functions for C. Their doc comments become `include/ternel.h`.
#![allow(non_camel_case_types, reason = "these are the names that C sees")]
#![allow(clippy::missing_safety_doc, reason = "the header opens with the contract that all functions share")]

pub mod matmul;
mod row;

use crate::error::{Result, checked_size};
use crate::{Activation, Engine, Error, Format};
use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::io::Write;

/// A format of weights or of activations. The values are ggml's type ids.
pub type ternel_type = u32;
/// Weights: 64 in 18 bytes. Supports Q8_0.
pub const TERNEL_Q2_0: ternel_type = 42;
/// Weights: 128 in 18 bytes. Supports Q8_0.
pub const TERNEL_Q1_0: ternel_type = 41;
/// Weights: 256 in 54 bytes. Supports Q8_K or Q8_0.
pub const TERNEL_TQ1_0: ternel_type = 34;
/// Weights: 256 in 66 bytes. Supports Q8_K.
pub const TERNEL_TQ2_0: ternel_type = 35;
/// Weights: 128 in 34 bytes. Supports Q8_K or Q8_0.
pub const TERNEL_PQ2_0: ternel_type = 142;
/// Weights: 128 in 28 bytes. Supports Q8_0.
pub const TERNEL_PTQ1_0: ternel_type = 143;
/// Activations: 32 in 34 bytes.
pub const TERNEL_Q8_0: ternel_type = 8;
/// Activations: 256 in 292 bytes.
pub const TERNEL_Q8_K: ternel_type = 15;

// cbindgen needs literals, so the constants repeat the descriptors' type ids.
const _: () = {
    assert!(TERNEL_Q2_0 == Format::Q2_0.ggml_type() && TERNEL_Q1_0 == Format::Q1_0.ggml_type());
    assert!(TERNEL_TQ1_0 == Format::TQ1_0.ggml_type() && TERNEL_TQ2_0 == Format::TQ2_0.ggml_type());
    assert!(TERNEL_PQ2_0 == Format::PQ2_0.ggml_type() && TERNEL_PTQ1_0 == Format::PTQ1_0.ggml_type());
    assert!(TERNEL_Q8_0 == Activation::Q8_0.ggml_type() && TERNEL_Q8_K == Activation::Q8_K.ggml_type());
};

/// The result of a call. Unless it is `TERNEL_OK`, the call has written nothing.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum ternel_status {
    TERNEL_OK = 0,
    TERNEL_BAD_POINTER = 1,
    TERNEL_BAD_TYPE = 2,
    TERNEL_BAD_SHAPE = 3,
    TERNEL_SHORT_BUFFER = 4,
    TERNEL_OVERFLOW = 5,
    TERNEL_NOT_FINITE = 6,
}

const MESSAGE_BYTES: usize = 160;

thread_local! {
    static LAST_ERROR: Cell<[u8; MESSAGE_BYTES]> = const { Cell::new([0; MESSAGE_BYTES]) };
}

/// Runs the body of a C function, converts its result to a status, and stores any error for `ternel_last_error`.
fn run_with_status(body: impl FnOnce() -> Result<()>) -> ternel_status {
    let Err(error) = body() else { return ternel_status::TERNEL_OK };
    let mut message = [0; MESSAGE_BYTES];
    let _ = write!(&mut message[..MESSAGE_BYTES - 1], "{error}");
    LAST_ERROR.set(message);
    match error {
        Error::BadPointer { .. } => ternel_status::TERNEL_BAD_POINTER,
        Error::Pairing { .. } | Error::Unknown { .. } | Error::Unsupported(_) => ternel_status::TERNEL_BAD_TYPE,
        Error::PartialBlock { .. }
        | Error::LengthMismatch { .. }
        | Error::ShortStride { .. }
        | Error::OutOfRange { .. }
        | Error::NoSuchShare { .. } => ternel_status::TERNEL_BAD_SHAPE,
        Error::ShortBuffer { .. } => ternel_status::TERNEL_SHORT_BUFFER,
        Error::Overflow { .. } => ternel_status::TERNEL_OVERFLOW,
        Error::NotFinite { .. } => ternel_status::TERNEL_NOT_FINITE,
    }
}

fn parse_format(id: ternel_type) -> Result<Format> {
    Format::ALL
        .into_iter()
        .find(|format| format.ggml_type() == id)
        .ok_or(Error::Unknown { what: "weight type id; expected a TERNEL_* constant such as TERNEL_Q2_0" })
}

fn parse_activation(id: ternel_type) -> Result<Activation> {
    let found = Activation::ALL.into_iter().find(|activation| activation.ggml_type() == id);
    found.ok_or(Error::Unknown { what: "`activation_type`; expected TERNEL_Q8_0 or TERNEL_Q8_K" })
}

/// Checks that `start` is non-null and aligned, and that the size of `count` elements does not overflow.
fn check_buffer<T>(what: &'static str, start: *const T, count: usize) -> Result<*mut [T]> {
    checked_size(what, count, size_of::<T>())?;
    if start.is_null() || !start.is_aligned() {
        return Err(Error::BadPointer { what });
    }
    Ok(std::ptr::slice_from_raw_parts_mut(start.cast_mut(), count))
}

/// # Safety
/// `start` must be null, or valid for reads of `count` elements that are not written during `'a`.
unsafe fn borrow_input<'a, T>(what: &'static str, start: *const T, count: usize) -> Result<&'a [T]> {
    // SAFETY: `start` is non-null and aligned after the check, so it is valid for reads of `count` elements.
    Ok(unsafe { &*check_buffer(what, start, count)? })
}

/// # Safety
/// `start` must be null, or valid for writes of `count` elements that nothing else accesses during `'a`.
unsafe fn borrow_output<'a, T>(what: &'static str, start: *mut T, count: usize) -> Result<&'a mut [T]> {
    // SAFETY: `start` is non-null and aligned after the check, so it is valid for writes of `count` elements.
    Ok(unsafe { &mut *check_buffer(what, start, count)? })
}

/// Returns the library's version as "major.minor.patch".
#[unsafe(no_mangle)]
pub extern "C" fn ternel_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Returns the ISA in use: "portable", "avx2", "avxvnni", "avx512", "dotprod" or "i8mm".
#[unsafe(no_mangle)]
pub extern "C" fn ternel_isa() -> *const c_char {
    Engine::default().isa().params().name.as_ptr()
}

/// Counters of Ternel's work inside ggml, since the process started.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ternel_totals {
    /// The graphs that Ternel has seen, whether or not it computed any of their ops.
    pub graphs: u64,
    /// Ternary matmuls.
    pub matmuls: u64,
    pub attention_ops: u64,
    /// Norms, gates and the other ops of a layer.
    pub layer_ops: u64,
    /// The ops of a supported kind that fell back to ggml.
    pub declined: u64,
    /// The reason for the latest fallback, or null. The string is static.
    pub reason: *const c_char,
}

/// Returns the counters, which show whether Ternel is active in the program's ggml.
#[unsafe(no_mangle)]
pub extern "C" fn ternel_activity() -> ternel_totals {
    let ([graphs, matmuls, attention_ops, layer_ops, declined], reason) = crate::ggml::report::totals();
    ternel_totals { graphs, matmuls, attention_ops, layer_ops, declined, reason }
}

/// Installs Ternel in every shared ggml that is already loaded, without preloading or a plug-in. It affects the models
/// and contexts that are created afterwards. Returns the number of CPU backend libraries hooked.
#[unsafe(no_mangle)]
pub extern "C" fn ternel_attach() -> usize {
    #[cfg(loader)]
    return crate::ggml::backend::hook_loaded_libraries();
    #[cfg(not(loader))]
    0
}

/// Returns a description of a `ternel_status`. The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn ternel_status_message(status: u32) -> *const c_char {
    const MESSAGES: [&CStr; 7] = [
        c"success",
        c"a pointer is null or misaligned",
        c"a type is unknown, or the weight type does not support the activation type",
        c"a length, stride, count or index is invalid for the shape",
        c"a buffer is too short",
        c"a size overflows",
        c"a value is NaN or infinite",
    ];
    MESSAGES.get(status as usize).unwrap_or(&c"unknown status").as_ptr()
}

/// Returns the message of this thread's latest error, with the invalid argument and its values. The next error
/// overwrites it.
#[unsafe(no_mangle)]
pub extern "C" fn ternel_last_error() -> *const c_char {
    LAST_ERROR.with(|message| message.as_ptr().cast_const().cast())
}
