//! Access to the function tables of ggml's devices and backends, which are private structs. Each slot is confirmed by
//! its behaviour before it is replaced.

use super::abi::Opaque;
use super::host::{CheckedHost, Host};
use crate::registry::Registry;
use crate::system::Module;
use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::AtomicPtr;

/// A CPU library, which stays loaded.
pub(crate) struct CpuLibrary {
    pub(super) module: Module,
    pub host: CheckedHost,
}

impl CpuLibrary {
    /// # Safety
    /// Any function of `module` that has a ggml name must be ggml's.
    pub unsafe fn get_or_create(module: Module) -> &'static Self {
        static LIBRARIES: Registry<CpuLibrary> = Registry::new();
        LIBRARIES.find(|known| known.module.addresses == module.addresses).unwrap_or_else(|| {
            // SAFETY: the functions of `module` are ggml's, and the record keeps it loaded.
            LIBRARIES.add(Self { host: unsafe { Host::new(&|name| module.find(name)) }, module })
        })
    }
}

thread_local! {
    /// The second argument of the latest call that reached a probe.
    static PROBED_ARGUMENT: Cell<*const c_void> = const { Cell::new(std::ptr::null()) };
}

/// Records that a call with `argument` has reached Ternel.
pub(crate) fn record_probe(argument: *const c_void) {
    PROBED_ARGUMENT.set(argument);
}

/// A stand-in for the function in a slot.
pub(super) extern "C" fn probe_callback(_: Opaque, argument: *const c_void) -> usize {
    record_probe(argument);
    0
}

/// Whether `call` passes `argument` on to [`record_probe`].
pub(super) fn reaches_probe(argument: *const c_void, call: impl FnOnce()) -> bool {
    record_probe(std::ptr::null());
    call();
    PROBED_ARGUMENT.get() == argument
}

/// # Safety
/// `table` must point to at least `index + 1` pointer-sized words that stay writable for `'a`.
pub(super) unsafe fn get_slot<'a>(table: Opaque, index: usize) -> &'a AtomicPtr<c_void> {
    debug_assert!(!table.is_null() && table.cast::<usize>().is_aligned());
    // SAFETY: word `index` of `table` is aligned, and writable for `'a`.
    unsafe { AtomicPtr::from_ptr(table.cast::<*mut c_void>().add(index)) }
}
