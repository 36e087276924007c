//! Hooks `graph_compute` of a host's CPU backends, where its calls of `ggml_graph_compute` cannot be interposed.

use super::abi::{Backends, Context, CpuOptions, Devices, Opaque, Status, function};
use super::device::{DeviceHook, INIT_BACKEND_SLOT, InitBackend, get_or_install_hook, install_device_hook};
use super::graph::{ComputeOptions, compute};
use super::report::{self, FallbackReason};
use super::rewritten::create_marked_graph;
use super::vtable::{get_slot, probe_callback, reaches_probe};
use crate::registry::Registry;
use crate::settings::settings;
use crate::system::Module;
use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::Ordering;

pub(crate) use super::vtable::CpuLibrary;
#[cfg(unix)]
pub(crate) use super::vtable::record_probe;

/// Word indices in `ggml_backend`: the GUID, the function table, the device and the context.
const GUID_SLOT: usize = 0;
const GRAPH_COMPUTE_SLOT: usize = 13;
const DEVICE_SLOT: usize = 17;
const CONTEXT_SLOT: usize = 18;

/// `ggml_backend_cpu_context`.
#[repr(C)]
struct CpuContext {
    n_threads: c_int,
    _threadpool_work_buffer_and_abort_callback: [usize; 5],
    use_ref: u8,
}

type GraphCompute = unsafe extern "C" fn(Opaque, Opaque) -> Status;

/// The state that all CPU backends of one library share.
struct ComputeHook {
    guid: usize,
    library: &'static CpuLibrary,
    /// `None` if the backends need no hook, or cannot have one.
    original_fn: Option<GraphCompute>,
}

static COMPUTE_HOOKS: Registry<ComputeHook> = Registry::new();

unsafe extern "C" fn init_backend(device: Opaque, parameters: *const c_char) -> Opaque {
    let DeviceHook { original_init_backend, functions, .. } = DeviceHook::get(device);
    // SAFETY: `device` and `parameters` are the arguments of the original function, and the registry's functions are
    // those of the same ggml.
    unsafe {
        let backend = original_init_backend.expect("the slot is hooked only after it is confirmed")(device, parameters);
        install_backend_hook(backend, functions.ggml_backend_get_device);
        // By now the host has registered any BLAS device.
        let is_registry = |module: &Module| {
            module.defines(c"ggml_backend_dev_count")
                && module.find(c"ggml_backend_dev_name").addr() == functions.ggml_backend_dev_name as usize
        };
        if let Some(Ok(devices)) =
            Module::all().find(is_registry).map(|module| Devices::find(&|name| module.find(name)))
        {
            for index in 0..(devices.ggml_backend_dev_count)() {
                install_device_hook((devices.ggml_backend_dev_get)(index));
            }
        }
        backend
    }
}

/// Hooks every backend that the device of a CPU variant creates from now on. On failure, logs the reason and returns false.
///
/// # Safety
/// `registration` must be null, or the `ggml_backend_reg_t` of `variant`.
pub(crate) unsafe fn install_registration_hook(registration: Opaque, variant: &Module) -> bool {
    // SAFETY: a CPU registration has one device, and `original_init_backend` is set only if its slot is confirmed.
    unsafe {
        let functions = Backends::find(&|name| variant.find(name)).ok().filter(|_| !registration.is_null());
        let device = functions.map(|functions| (functions.ggml_backend_reg_dev_get)(registration, 0));
        let can_hook =
            |&device: &Opaque| get_or_install_hook(device).is_some_and(|hook| hook.original_init_backend.is_some());
        if let Some(device) = device.filter(can_hook) {
            get_slot(device, INIT_BACKEND_SLOT).store(init_backend as InitBackend as *mut c_void, Ordering::Release);
            return true;
        }
        let host = Module::containing(variant.addresses.start).map(|module| &CpuLibrary::get_or_create(module).host);
        let reason = host.and_then(|host| host.as_ref().err().copied()).unwrap_or(FallbackReason::UnknownLayout);
        report::log_fallback("everything", reason);
        false
    }
}

/// Hooks the device of each loaded CPU library, and returns their count.
pub(crate) fn hook_loaded_libraries() -> usize {
    // SAFETY: this is the signature of `ggml_backend_cpu_reg`, which returns the registration of `module`.
    let install_hook = |module: &Module| unsafe {
        let get_registration: Option<unsafe extern "C" fn() -> Opaque> =
            function(&|name| module.find(name), c"ggml_backend_cpu_reg");
        get_registration.is_some_and(|get_registration| install_registration_hook(get_registration(), module))
    };
    Module::all()
        .filter(|module| settings().handles_graphs() && module.defines(c"ggml_backend_cpu_reg"))
        .filter(install_hook)
        .count()
}

unsafe extern "C" fn graph_compute(backend: Opaque, graph: Opaque) -> Status {
    // SAFETY: `backend` was hooked, so its layout is confirmed, and the host passes a `graph` that is ready to compute.
    unsafe {
        let guid = get_slot(backend, GUID_SLOT).load(Ordering::Relaxed).addr();
        let hook = COMPUTE_HOOKS.find(|known| known.guid == guid && known.original_fn.is_some());
        let (library, original_fn) = hook
            .and_then(|hook| Some((hook.library, hook.original_fn?)))
            .expect("a backend is recorded before it is hooked");
        let context = &*get_slot(backend, CONTEXT_SLOT).load(Ordering::Relaxed).cast::<CpuContext>();
        // Without a count, ggml uses its pool's or a default. Ternel's phases run on any number of threads.
        let thread_count = if context.n_threads > 0 { context.n_threads as usize } else { 4 };
        let get_options = || ComputeOptions { thread_count, use_ref: context.use_ref != 0 };
        compute(&library.host, graph, get_options, |graph| original_fn(backend, graph))
            .unwrap_or_else(|| original_fn(backend, graph))
    }
}

/// Confirms the layout of a CPU backend, and returns its `graph_compute`, or `None` if its graphs already reach Ternel.
///
/// # Safety
/// `backend` must be a backend of `library` that no other thread uses yet.
unsafe fn confirm_backend_layout(
    backend: Opaque,
    library: &CpuLibrary,
    functions: &Backends,
) -> Result<Option<GraphCompute>, FallbackReason> {
    let host = library.host.as_ref().map_err(|&reason| reason)?;
    let context = Context::try_new(&host.graphs, 1, &[1]).ok_or(FallbackReason::OutOfMemory)?;
    // SAFETY: `context` has capacity for the graph. Each word of `backend` is dereferenced or replaced only after the
    // checks before it have passed.
    unsafe {
        let graph = create_marked_graph(host, &context, 1);
        let is_intercepted = || reaches_probe(graph, || _ = (functions.ggml_backend_graph_compute)(backend, graph));
        let compute_slot = get_slot(backend, GRAPH_COMPUTE_SLOT);
        let original_fn = compute_slot.load(Ordering::Relaxed);
        if is_intercepted() {
            return Ok(None);
        }
        let has_device_slot =
            get_slot(backend, DEVICE_SLOT).load(Ordering::Relaxed) == (functions.ggml_backend_get_device)(backend);
        let options = CpuOptions::find(&|name| library.module.find(name)).ok();
        let options = options.filter(|_| has_device_slot).ok_or(FallbackReason::UnknownLayout)?;
        if !library.module.addresses.contains(&original_fn.addr()) {
            return Ok(None);
        }
        compute_slot.store(probe_callback as *mut c_void, Ordering::Relaxed);
        let has_compute_slot = is_intercepted();
        compute_slot.store(original_fn, Ordering::Relaxed);
        let cpu_context = get_slot(backend, CONTEXT_SLOT).load(Ordering::Relaxed).cast::<CpuContext>();
        let thread_count = (*cpu_context).n_threads;
        let reflects_options = |thread_count, use_ref| {
            (options.ggml_backend_cpu_set_n_threads)(backend, thread_count);
            (options.ggml_backend_cpu_set_use_ref)(backend, use_ref);
            ((*cpu_context).n_threads, (*cpu_context).use_ref) == (thread_count, use_ref.into())
        };
        // The second call restores the options, so it must run even if the first fails.
        let is_confirmed = has_compute_slot
            && (1..=512).contains(&thread_count)
            && (reflects_options(thread_count + 1, true) & reflects_options(thread_count, false));
        is_confirmed
            .then(|| Some(std::mem::transmute::<*mut c_void, GraphCompute>(original_fn)))
            .ok_or(FallbackReason::UnknownLayout)
    }
}

/// # Safety
/// `backend` must be null, or a backend that no other thread uses yet. `get_device` must be `ggml_backend_get_device`
/// of the same ggml.
pub(crate) unsafe fn install_backend_hook(backend: Opaque, get_device: unsafe extern "C" fn(Opaque) -> Opaque) {
    // SAFETY: `backend` and `device` are used only if they are not null, and the slot is replaced only if it holds the
    // function that `confirm_backend_layout` has confirmed.
    unsafe {
        let device = if backend.is_null() || !settings().handles_graphs() { return } else { get_device(backend) };
        let device_hook = if device.is_null() { None } else { get_or_install_hook(device) };
        let Some(DeviceHook { cpu_library: Some(library), functions, .. }) = device_hook else { return };
        let guid = get_slot(backend, GUID_SLOT).load(Ordering::Relaxed).addr();
        let hook = COMPUTE_HOOKS.find(|known| known.guid == guid).unwrap_or_else(|| {
            let original_fn = confirm_backend_layout(backend, library, functions)
                .inspect_err(|&reason| report::log_fallback("everything", reason));
            COMPUTE_HOOKS.add(ComputeHook { guid, library, original_fn: original_fn.unwrap_or(None) })
        });
        if let Some(original_fn) = hook.original_fn {
            let (current, new) = (original_fn as *mut c_void, graph_compute as GraphCompute as *mut c_void);
            let _ = get_slot(backend, GRAPH_COMPUTE_SLOT).compare_exchange(
                current,
                new,
                Ordering::AcqRel,
                Ordering::Relaxed,
            );
        }
    }
}
