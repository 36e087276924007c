//! Code that is specific to an operating system: the dynamic loader, memory and stderr.

#[cfg(all(loader, unix))]
mod elf;
pub(crate) mod memory;
pub(crate) mod pages;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(all(loader, unix))]
pub(crate) use elf::{LoaderGeneration, Module};
#[cfg(unix)]
pub(crate) use unix::{get_free_address_space, get_thread_stack_bytes, write_to_stderr};
#[cfg(windows)]
pub(crate) use windows::*;

#[cfg(loader)]
impl Module {
    /// Whether this module itself defines `name`, as opposed to one of its dependencies.
    pub fn defines(&self, name: &std::ffi::CStr) -> bool {
        self.addresses.contains(&self.find(name).addr())
    }
}
