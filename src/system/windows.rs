//! Windows' loader and stderr.

use std::io::Write;

/// Windows raises no signal for a broken pipe.
pub(crate) fn write_to_stderr(text: &[u8]) {
    let _ = std::io::stderr().write_all(text);
}

/// The linker's default stack reservation.
pub(crate) fn get_thread_stack_bytes() -> usize {
    1 << 20
}

/// Windows has no limit on a process's address space.
pub(crate) fn get_free_address_space() -> Option<usize> {
    None
}

#[cfg(feature = "preload")]
pub(crate) use modules::Module;

#[cfg(feature = "preload")]
mod modules {
    use std::ffi::{CStr, OsString, c_void};
    use std::ops::Range;
    use std::os::windows::ffi::{OsStrExt, OsStringExt};
    use std::path::{Path, PathBuf};
    use std::ptr::null_mut;
    use windows_sys::Win32::Foundation::{FreeLibrary, HMODULE};
    use windows_sys::Win32::System::Diagnostics::Debug::{SEM_FAILCRITICALERRORS, SetThreadErrorMode};
    use windows_sys::Win32::System::LibraryLoader::*;
    use windows_sys::Win32::System::ProcessStatus::{K32EnumProcessModules, K32GetModuleInformation, MODULEINFO};
    use windows_sys::Win32::System::Threading::GetCurrentProcess;

    /// A loaded library or the program, with a reference that keeps it loaded. Its handle is its base address.
    pub(crate) struct Module {
        pub addresses: Range<usize>,
    }

    impl Module {
        /// # Safety
        /// `handle` must be null, or a counted reference, which the result takes over.
        unsafe fn from_handle(handle: HMODULE) -> Option<Self> {
            let mut info = MODULEINFO { lpBaseOfDll: null_mut(), SizeOfImage: 0, EntryPoint: null_mut() };
            // SAFETY: `handle` is a loaded module, and `info` is valid for writes of `size_of::<MODULEINFO>()` bytes.
            (!handle.is_null()).then(|| unsafe {
                K32GetModuleInformation(GetCurrentProcess(), handle, &raw mut info, size_of::<MODULEINFO>() as u32);
                Self { addresses: handle as usize..handle as usize + info.SizeOfImage as usize }
            })
        }

        fn handle(&self) -> HMODULE {
            self.addresses.start as HMODULE
        }

        /// Loads a library, and searches its directory for its dependencies.
        pub fn load(path: &Path) -> Result<Self, String> {
            let path = std::path::absolute(path).map_err(|error| error.to_string())?;
            let (name, mut mode): (Vec<u16>, _) = (path.as_os_str().encode_wide().chain([0]).collect(), 0);
            // SAFETY: `name` is NUL-terminated. The error mode keeps a failure from opening a dialog.
            unsafe {
                SetThreadErrorMode(SEM_FAILCRITICALERRORS, &raw mut mode);
                let loaded =
                    Self::from_handle(LoadLibraryExW(name.as_ptr(), null_mut(), LOAD_WITH_ALTERED_SEARCH_PATH));
                let loaded = loaded.ok_or_else(|| std::io::Error::last_os_error().to_string());
                SetThreadErrorMode(mode, null_mut());
                loaded
            }
        }

        /// As [`Self::load`], since Windows always resolves imports at load time.
        pub fn load_eagerly(path: &Path) -> Result<Self, String> {
            Self::load(path)
        }

        pub fn containing(address: usize) -> Option<Self> {
            let mut handle = null_mut();
            // SAFETY: with this flag the name is any address, and the handle is a new reference.
            unsafe {
                GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, address as *const u16, &raw mut handle);
                Self::from_handle(handle)
            }
        }

        /// All loaded modules, in load order.
        pub fn all() -> impl DoubleEndedIterator<Item = Self> {
            let (mut handles, mut bytes) = (vec![null_mut(); 4096], 0);
            // SAFETY: `handles` is valid for writes of the size that is passed.
            unsafe {
                K32EnumProcessModules(
                    GetCurrentProcess(),
                    handles.as_mut_ptr(),
                    size_of_val(&handles[..]) as u32,
                    &raw mut bytes,
                )
            };
            handles.truncate(bytes as usize / size_of::<HMODULE>());
            handles.into_iter().filter_map(|handle| Self::containing(handle as usize))
        }

        pub fn path(&self) -> Option<PathBuf> {
            let mut name = vec![0; 1 << 15];
            // SAFETY: the handle is open, and `name` is valid for writes of `name.len()` elements.
            let length = unsafe { GetModuleFileNameW(self.handle(), name.as_mut_ptr(), name.len() as u32) };
            (length > 0).then(|| OsString::from_wide(&name[..length as usize]).into())
        }

        /// A symbol of this module, or of ggml's base library, on which every backend depends.
        pub fn find(&self, name: &CStr) -> *mut c_void {
            // SAFETY: a backend holds its base library open, and the names are C strings.
            unsafe {
                let bases = [c"ggml-base.dll", c"libggml-base.dll"].map(|base| GetModuleHandleA(base.as_ptr().cast()));
                let mut handles = [self.handle()].into_iter().chain(bases).filter(|handle| !handle.is_null());
                handles
                    .find_map(|handle| GetProcAddress(handle, name.as_ptr().cast()))
                    .map_or(null_mut(), |found| found as *mut c_void)
            }
        }
    }

    impl Drop for Module {
        fn drop(&mut self) {
            // SAFETY: this value owns one reference to the module.
            unsafe { FreeLibrary(self.handle()) };
        }
    }
}
