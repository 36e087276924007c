//! The public functions of ggml through which graphs, backends and devices pass.

use super::CallSiteCache;
use crate::ggml::abi::{Cplan, FAILED, Opaque, Status, Tensor, function};
use crate::ggml::backend::{CpuLibrary, install_backend_hook, record_probe};
use crate::ggml::compute_with_cplan;
use crate::ggml::device::{get_code_address, install_device_hook};
use crate::registry::Registry;
use crate::settings::{log_line, settings};
use crate::system::Module;
use std::cell::Cell;
use std::ffi::CStr;

/// The module whose `name` the caller would have been bound to without Ternel.
fn find_defining_module(name: &CStr, caller: Option<&Module>) -> Option<Module> {
    let find_module =
        |address: *mut std::ffi::c_void| Module::containing(address.addr()).filter(|module| module.is_ggml_with(name));
    // After a tail call, the caller may be a library that knows nothing of the one that made it.
    let find_any = || Module::all().rfind(|module| module.is_ggml_with(name));
    let found = find_module(Module::find_next(name)).or_else(|| find_module(caller?.find(name))).or_else(find_any);
    if found.is_none() {
        log_line(format_args!("{} was called, but no ggml that has it is loaded", name.to_string_lossy()));
    }
    found
}

/// An interposed function of the host, with data that is resolved once for it.
struct OriginalFn<F, T> {
    function: F,
    extra: T,
    _pinned_module: Module,
}

type Sites<F, T> = Registry<CallSiteCache<Option<OriginalFn<F, T>>>>;

/// # Safety
/// `F` must be the signature of the function `name`.
unsafe fn resolve_original<F: Sync, T: Sync>(
    sites: &'static Sites<F, T>,
    (name, caller): (&CStr, f64),
    extra: impl FnOnce(&Module, Option<&Module>) -> T,
) -> Option<&'static OriginalFn<F, T>> {
    let resolve = |caller: Option<Module>| {
        let Some(module) = find_defining_module(name, caller.as_ref()) else { return (None, false) };
        let is_pinned = caller.as_ref().is_some_and(|caller| caller.addresses == module.addresses);
        // SAFETY: `F` is the signature of `name`.
        let function = unsafe { function(&|name| module.find(name), name) };
        (
            function.map(|function| OriginalFn {
                function,
                extra: extra(&module, caller.as_ref()),
                _pinned_module: module,
            }),
            is_pinned,
        )
    };
    sites.get_or_resolve(caller, resolve).as_ref()
}

unsafe extern "C" fn graph_compute(graph: Opaque, plan: *mut Cplan, caller: f64) -> Status {
    static SITES: Sites<unsafe extern "C" fn(Opaque, *mut Cplan) -> Status, Option<&CpuLibrary>> = Registry::new();
    record_probe(graph);
    // SAFETY: this is the function's signature, and the caller passes a graph and its plan.
    unsafe {
        // Find the library by another function, because a later preload may also interpose this one.
        let library = |_: &Module, caller: Option<&Module>| {
            settings()
                .handles_graphs()
                .then(|| find_defining_module(c"ggml_graph_plan", caller))
                .flatten()
                .map(|module| CpuLibrary::get_or_create(module))
        };
        let Some(OriginalFn { function, extra, .. }) =
            resolve_original(&SITES, (c"ggml_graph_compute", caller), library)
        else {
            return FAILED;
        };
        let status =
            extra.and_then(|library| compute_with_cplan(&library.host, graph, plan, |graph| function(graph, plan)));
        status.unwrap_or_else(|| function(graph, plan))
    }
}
trampoline!(ggml_graph_compute => graph_compute);

/// The loader asks this before it repacks a weight, and before any backend exists.
unsafe extern "C" fn supports_op(device: Opaque, op: *const Tensor, caller: f64) -> bool {
    static SITES: Sites<unsafe extern "C" fn(Opaque, *const Tensor) -> bool, ()> = Registry::new();
    // SAFETY: this is the function's signature, and the caller passes a device and a tensor.
    unsafe {
        install_device_hook(device);
        resolve_original(&SITES, (c"ggml_backend_dev_supports_op", caller), |_, _| ())
            .is_some_and(|original| (original.function)(device, op))
    }
}
trampoline!(ggml_backend_dev_supports_op => supports_op);

/// Each takes at most two words, so one signature passes any of them on.
macro_rules! backend_constructors {
    ($($name:ident = $text:literal;)*) => {$(
        const _: () = {
            unsafe extern "C" fn create(first: usize, second: usize, caller: f64) -> Opaque {
                static SITES: Sites<CreateBackend, Option<GetDevice>> = Registry::new();
                // SAFETY: the caller passes the function's arguments.
                unsafe { create_backend(&SITES, ($text, caller), first, second) }
            }
            trampoline!($name => create);
        };
    )*};
}

type CreateBackend = unsafe extern "C" fn(usize, usize) -> Opaque;
type GetDevice = unsafe extern "C" fn(Opaque) -> Opaque;

thread_local! {
    /// A code address of the device that is creating a backend. It reaches Ternel through tail calls, which lose the return address.
    static CURRENT_DEVICE: Cell<Option<f64>> = const { Cell::new(None) };
}

/// # Safety
/// `name` must be a function that creates a backend, and `first` and `second` its arguments.
unsafe fn create_backend(
    sites: &'static Sites<CreateBackend, Option<GetDevice>>,
    (name, caller): (&CStr, f64),
    first: usize,
    second: usize,
) -> Opaque {
    // SAFETY: `first` and `second` are the arguments of `name`, and `GetDevice` is ggml's signature.
    unsafe {
        let get_device =
            |module: &Module, _: Option<&Module>| function(&|name| module.find(name), c"ggml_backend_get_device");
        let outer = CURRENT_DEVICE.get();
        let is_by_device = name == c"ggml_backend_dev_init" && first != 0;
        let device = is_by_device.then(|| f64::from_bits(get_code_address(first as Opaque) as u64)).or(outer);
        let Some(OriginalFn { function, extra, .. }) =
            resolve_original(sites, (name, device.unwrap_or(caller)), get_device)
        else {
            return std::ptr::null_mut();
        };
        CURRENT_DEVICE.set(device);
        let backend = function(first, second);
        CURRENT_DEVICE.set(outer);
        extra.inspect(|&get_device| install_backend_hook(backend, get_device));
        backend
    }
}

backend_constructors! {
    ggml_backend_cpu_init = c"ggml_backend_cpu_init";
    ggml_backend_dev_init = c"ggml_backend_dev_init";
    ggml_backend_init_best = c"ggml_backend_init_best";
    ggml_backend_init_by_name = c"ggml_backend_init_by_name";
    ggml_backend_init_by_type = c"ggml_backend_init_by_type";
}
