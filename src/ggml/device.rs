//! Hooks `supports_op` of the CPU and BLAS devices, so that Ternel's matmuls are neither repacked nor sent to BLAS.

use super::abi::{Backends, Opaque, Tensor, text};
use super::policy::{Competitor, must_reject_op};
use super::vtable::{CpuLibrary, get_slot, probe_callback, reaches_probe};
use crate::registry::Registry;
use crate::settings::settings;
use crate::system::Module;
use std::ffi::{c_char, c_void};
use std::sync::atomic::Ordering;

/// Word indices in `ggml_backend_device`: the function table, followed by the registration and the context.
pub(super) const INIT_BACKEND_SLOT: usize = 5;
const SUPPORTS_OP_SLOT: usize = 9;
const DEVICE_WORD_COUNT: usize = 17;

pub(super) type InitBackend = unsafe extern "C" fn(Opaque, *const c_char) -> Opaque;
type SupportsOp = unsafe extern "C" fn(Opaque, *const Tensor) -> bool;

/// A device that has been inspected.
struct DeviceRecord {
    address: usize,
    code_address: usize,
    hook: Option<DeviceHook>,
}

pub(super) struct DeviceHook {
    pub functions: Backends,
    original_supports_op: SupportsOp,
    /// `None` if that slot was not confirmed.
    pub original_init_backend: Option<InitBackend>,
    /// `None` for BLAS.
    pub cpu_library: Option<&'static CpuLibrary>,
    /// The device's module and Ternel's.
    _pinned_modules: [Option<Module>; 2],
}

static DEVICES: Registry<DeviceRecord> = Registry::new();

/// An address in the library that implements `device`: its first function.
///
/// # Safety
/// `device` must be a live device of any ggml.
pub(crate) unsafe fn get_code_address(device: Opaque) -> usize {
    // SAFETY: every device starts with its function table.
    unsafe { get_slot(device, 0) }.load(Ordering::Relaxed).addr()
}

/// Hooks `device` on first use. Returns `None` unless it is a CPU or BLAS device with a known layout.
///
/// # Safety
/// `device` must be a live device of any ggml.
pub(super) unsafe fn get_or_install_hook(device: Opaque) -> Option<&'static DeviceHook> {
    // SAFETY: `device` is live.
    let (address, code_address) = (device.addr(), unsafe { get_code_address(device) });
    let known = DEVICES.find(|known| (known.address, known.code_address) == (address, code_address));
    // SAFETY: `device` is live, and its slot is replaced only if `DeviceHook::new` has confirmed it.
    let record = known.unwrap_or_else(|| unsafe {
        let record = DEVICES.add(DeviceRecord { address, code_address, hook: DeviceHook::new(device, code_address) });
        if record.hook.is_some() {
            get_slot(device, SUPPORTS_OP_SLOT).store(supports_op as SupportsOp as *mut c_void, Ordering::Release);
        }
        record
    });
    record.hook.as_ref()
}

/// # Safety
/// `device` must be null, or a live device of any ggml.
pub(crate) unsafe fn install_device_hook(device: Opaque) {
    if !device.is_null() && settings().handles_graphs() {
        // SAFETY: `device` is not null, so it is live.
        unsafe { get_or_install_hook(device) };
    }
}

impl DeviceHook {
    /// # Safety
    /// `device` must be live, and `code_address` its first function.
    unsafe fn new(device: Opaque, code_address: usize) -> Option<Self> {
        let module = Module::containing(code_address)?;
        // SAFETY: in a ggml with `ggml_custom_4d`, a device has `DEVICE_WORD_COUNT` words. The probes run on a copy of
        // it, so a wrong slot index only makes the device's own function inspect a zeroed tensor.
        unsafe {
            let functions = Backends::find(&|name| module.find(name)).ok()?;
            let cpu_library = match text((functions.ggml_backend_dev_name)(device)) {
                "CPU" => Some(CpuLibrary::get_or_create(Module::containing(code_address)?)),
                "BLAS" => None,
                _ => return None,
            };
            let is_recent =
                !module.find(c"ggml_custom_4d").is_null() && cpu_library.is_none_or(|library| library.host.is_ok());
            let table = is_recent.then(|| device.cast::<[*mut c_void; DEVICE_WORD_COUNT]>().read())?;
            let dummy: Tensor = std::mem::zeroed();
            let confirm_slot = |index: usize, call: &dyn Fn(Opaque)| {
                let mut copy = table;
                copy[index] = probe_callback as *mut c_void;
                // A slot that points outside the module was hooked by another thread or another copy of Ternel.
                let is_original = module.addresses.contains(&table[index].addr());
                (is_original && reaches_probe((&raw const dummy).cast(), || call((&raw mut copy).cast())))
                    .then_some(table[index])
            };
            let supports_op =
                confirm_slot(SUPPORTS_OP_SLOT, &|copy| _ = (functions.ggml_backend_dev_supports_op)(copy, &dummy))?;
            let init_backend = confirm_slot(INIT_BACKEND_SLOT, &|copy| {
                _ = (functions.ggml_backend_dev_init)(copy, (&raw const dummy).cast())
            });
            Some(Self {
                functions,
                original_supports_op: std::mem::transmute::<*mut c_void, SupportsOp>(supports_op),
                original_init_backend: init_backend.map(|init| std::mem::transmute::<*mut c_void, InitBackend>(init)),
                cpu_library,
                _pinned_modules: [Some(module), Module::containing(probe_callback as *const () as usize)],
            })
        }
    }

    /// The hook of a device whose slots point to Ternel.
    pub fn get(device: Opaque) -> &'static Self {
        let record = DEVICES.find(|known| known.address == device.addr() && known.hook.is_some());
        record.and_then(|record| record.hook.as_ref()).expect("a device is recorded before it is hooked")
    }

    /// The CPU library of a hooked device that belongs to the same ggml.
    fn find_cpu_library(&self) -> Option<&'static CpuLibrary> {
        let identify_ggml = |hook: &Self| hook.functions.ggml_backend_dev_name as usize;
        let is_match = |hook: &Self| hook.cpu_library.is_some() && identify_ggml(hook) == identify_ggml(self);
        self.cpu_library
            .or_else(|| DEVICES.find(|known| known.hook.as_ref().is_some_and(is_match))?.hook.as_ref()?.cpu_library)
    }
}

unsafe extern "C" fn supports_op(device: Opaque, op: *const Tensor) -> bool {
    let hook = DeviceHook::get(device);
    let host = hook.find_cpu_library().and_then(|library| library.host.as_ref().ok());
    let competitor = if hook.cpu_library.is_some() { Competitor::RepackingBuffer } else { Competitor::BlasDevice };
    // SAFETY: the host passes its own `device` and a live tensor `op`.
    unsafe { !host.is_some_and(|host| must_reject_op(host, op, competitor)) && (hook.original_supports_op)(device, op) }
}
