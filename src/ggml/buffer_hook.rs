//! The slot through which Ternel learns that the host frees a buffer.

use super::abi::{Buffers, Opaque};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// The `free_buffer` slot, which is the first word of ggml's private buffer struct. It is null for a buffer that wraps
/// memory that ggml does not own.
///
/// # Safety
/// `buffer` must be a ggml buffer that lives for `'a`.
pub(super) unsafe fn get_free_slot<'a>(buffer: Opaque) -> &'a AtomicPtr<std::ffi::c_void> {
    debug_assert!(!buffer.is_null());
    // SAFETY: every ggml's buffer struct starts with a table of function pointers.
    unsafe { AtomicPtr::from_ptr(buffer.cast()) }
}

/// Whether the host calls the function in [`get_free_slot`] with the buffer when it frees one.
///
/// # Safety
/// `functions` must belong to one ggml.
pub(super) unsafe fn has_known_free_slot(functions: &Buffers) -> bool {
    thread_local!(static FREED_BUFFER: std::cell::Cell<Opaque> = const { std::cell::Cell::new(null_mut()) });
    extern "C" fn record_buffer(buffer: Opaque) {
        FREED_BUFFER.set(buffer);
    }
    #[repr(align(64))]
    struct Aligned([u8; 64]);
    let mut memory = Aligned([0; 64]);
    // SAFETY: the buffer wraps `memory`, and is freed before it. Only a null slot is replaced.
    unsafe {
        let buffer = (functions.ggml_backend_cpu_buffer_from_ptr)(memory.0.as_mut_ptr(), memory.0.len());
        let _ = get_free_slot(buffer).compare_exchange(null_mut(), record_buffer as *mut _, AcqRel, Acquire);
        (functions.ggml_backend_buffer_free)(buffer);
        FREED_BUFFER.replace(null_mut()) == buffer
    }
}
