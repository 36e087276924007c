//! Finds loaded libraries by address. ggml opens its CPU library `RTLD_LOCAL`, so `RTLD_NEXT` does not
//! see it, and it opens every CPU variant to score it, so a name proves nothing.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A loaded library or the program, with a reference that keeps it loaded at `addresses`.
pub(crate) struct Module {
    pub addresses: Range<usize>,
    handle: usize,
}

/// Held during `dl_iterate_phdr` and across `fork`. glibc holds a loader lock during the iteration that it does not
/// reset in a child process, so a fork must not happen meanwhile. This is the only lock that Ternel blocks on.
static mut ITERATION_MUTEX: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;

extern "C" fn lock_iteration() {
    // SAFETY: the mutex is statically initialized, and only the C library accesses it.
    unsafe { libc::pthread_mutex_lock(&raw mut ITERATION_MUTEX) };
}

/// # Safety
/// This thread, or the thread that it was forked from, must have called [`lock_iteration`].
unsafe extern "C" fn unlock_iteration() {
    // SAFETY: this thread holds the mutex.
    unsafe { libc::pthread_mutex_unlock(&raw mut ITERATION_MUTEX) };
}

/// Calls `visit` for each loaded object in load order, until it returns true.
fn visit_objects(mut visit: impl FnMut(&libc::dl_phdr_info) -> bool) {
    static mut REGISTRATION: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
    extern "C" fn register_fork_handlers() {
        // SAFETY: `fork` calls the first handler, and then one of the others in each process.
        unsafe { libc::pthread_atfork(Some(lock_iteration), Some(unlock_iteration), Some(unlock_iteration)) };
    }
    unsafe extern "C" fn call(info: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid `info`, and the `visit` pointer from below.
        unsafe { (*visit.cast::<&mut dyn FnMut(&libc::dl_phdr_info) -> bool>())(&*info).into() }
    }
    let mut visit: &mut dyn FnMut(&libc::dl_phdr_info) -> bool = &mut visit;
    // SAFETY: only `pthread_once` accesses `REGISTRATION`, `call` casts its last argument back to `visit`, and the
    // mutex is locked before it is unlocked.
    unsafe {
        libc::pthread_once(&raw mut REGISTRATION, register_fork_handlers);
        lock_iteration();
        libc::dl_iterate_phdr(Some(call), (&raw mut visit).cast());
        unlock_iteration();
    }
}

/// The name and address range of each loaded object, in load order.
fn list_objects() -> Vec<(CString, Range<usize>)> {
    filter_objects(|_| true)
}

/// As [`list_objects`], for the objects whose address range satisfies `predicate`.
fn filter_objects(predicate: impl Fn(&Range<usize>) -> bool) -> Vec<(CString, Range<usize>)> {
    let mut list = Vec::new();
    visit_objects(|info| {
        // SAFETY: `dlpi_name` is a C string, and `dlpi_phdr` points to `dlpi_phnum` headers.
        let (name, headers) = unsafe {
            (CStr::from_ptr(info.dlpi_name), std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()))
        };
        let segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
        let start = segments.clone().map(|segment| segment.p_vaddr).min().unwrap_or(0);
        let end = segments.map(|segment| segment.p_vaddr + segment.p_memsz).max().unwrap_or(0);
        let addresses = info.dlpi_addr.wrapping_add(start) as usize..info.dlpi_addr.wrapping_add(end) as usize;
        if predicate(&addresses) {
            list.push((name.into(), addresses));
        }
        false
    });
    list
}

/// # Safety
/// `handle` must be open, or one of the loader's pseudo-handles.
unsafe fn find_symbol(handle: *mut c_void, name: &CStr) -> *mut c_void {
    // SAFETY: `handle` is valid and `name` is a C string. `dlerror` clears the error, which the host might misattribute.
    unsafe {
        let address = libc::dlsym(handle, name.as_ptr());
        if address.is_null() {
            libc::dlerror();
        }
        address
    }
}

impl Module {
    fn pin((name, addresses): (CString, Range<usize>)) -> Option<Self> {
        let name = if name.is_empty() { std::ptr::null() } else { name.as_ptr() };
        // SAFETY: with `RTLD_NOLOAD` no code is loaded or run.
        let handle = unsafe { libc::dlopen(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        (!handle.is_null()).then_some(Self { addresses, handle: handle as usize })
    }

    /// Loads a library with `RTLD_LOCAL` and lazy binding, which tolerates undefined functions that are never called.
    #[cfg(feature = "trial")]
    pub fn load(path: &Path) -> Result<Self, String> {
        Self::load_with_binding(path, libc::RTLD_LAZY)
    }

    /// Loads a library as ggml loads a backend: any undefined symbol is an error.
    pub fn load_eagerly(path: &Path) -> Result<Self, String> {
        Self::load_with_binding(path, libc::RTLD_NOW)
    }

    fn load_with_binding(path: &Path, binding: c_int) -> Result<Self, String> {
        let name = CString::new(path.as_os_str().as_encoded_bytes()).map_err(|error| error.to_string())?;
        let mut map: *const [usize; 3] = std::ptr::null();
        // SAFETY: `name` is a C string. The third word of a `link_map` is `l_ld`, an address inside the library.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), binding | libc::RTLD_LOCAL);
            if handle.is_null() || libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) != 0 {
                return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into());
            }
            let object = list_objects().into_iter().find(|(_, addresses)| addresses.contains(&(*map)[2]));
            Ok(Self { addresses: object.map_or(0..0, |(_, addresses)| addresses), handle: handle as usize })
        }
    }

    pub fn containing(address: usize) -> Option<Self> {
        Self::pin(filter_objects(|addresses| addresses.contains(&address)).pop()?)
    }

    /// All loaded modules, in load order.
    pub fn all() -> impl DoubleEndedIterator<Item = Self> {
        list_objects().into_iter().filter_map(Self::pin)
    }

    pub fn path(&self) -> Option<PathBuf> {
        let (name, _) = list_objects().into_iter().find(|(_, addresses)| *addresses == self.addresses)?;
        std::path::absolute(OsStr::from_bytes(name.as_bytes())).ok()
    }

    /// A symbol of this module or of one of its dependencies.
    pub fn find(&self, name: &CStr) -> *mut c_void {
        // SAFETY: the handle is open.
        unsafe { find_symbol(self.handle as *mut c_void, name) }
    }

    /// The definition that comes after Ternel's in the loader's search.
    #[inline(never)]
    pub fn find_next(name: &CStr) -> *mut c_void {
        // SAFETY: this is a pseudo-handle.
        unsafe { find_symbol(libc::RTLD_NEXT, name) }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and nothing found through it outlives the module's record.
        unsafe { libc::dlclose(self.handle as *mut c_void) };
    }
}

/// The number of objects that were loaded when Ternel was. Pinning the last of them delays no `dlclose` that matters.
static LOADED_AT_START: AtomicUsize = AtomicUsize::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static COUNT_AT_START: extern "C" fn() = {
    extern "C" fn count() {
        visit_objects(|_| (LOADED_AT_START.fetch_add(1, Relaxed), false).1);
    }
    count
};

/// Detects whether any object has been loaded or unloaded since its creation.
pub(crate) enum LoaderGeneration {
    /// The address of the last object's `l_next`, which can be polled without a lock.
    Successor(usize),
    /// The loader's count of loads and unloads.
    Count(u64),
}

fn count_loader_events() -> u64 {
    let mut changes = 0;
    visit_objects(|info| (changes = info.dlpi_adds + info.dlpi_subs, true).1);
    changes
}

impl LoaderGeneration {
    pub fn now() -> Self {
        /// The offset of `l_next` in `link_map`.
        const NEXT_OFFSET: usize = 3 * size_of::<usize>();
        let (count, mut list, mut map) = (count_loader_events(), list_objects(), 0usize);
        let is_initial_set = list.len() == LOADED_AT_START.load(Relaxed);
        let Some(newest) = list.pop().filter(|_| is_initial_set).and_then(Module::pin) else {
            return Self::Count(count);
        };
        // SAFETY: the handle is open, and this request writes one pointer.
        let status =
            unsafe { libc::dlinfo(newest.handle as *mut c_void, libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) };
        std::mem::forget(newest);
        if status == 0 { Self::Successor(map + NEXT_OFFSET) } else { Self::Count(count) }
    }

    #[inline(always)]
    pub fn is_current(&self) -> bool {
        match *self {
            // SAFETY: the word belongs to a module that stays open.
            Self::Successor(word) => unsafe { AtomicUsize::from_ptr(word as *mut usize) }.load(Relaxed) == 0,
            Self::Count(count) => count_loader_events() == count,
        }
    }
}
