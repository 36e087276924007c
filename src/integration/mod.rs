//! The integration methods: preload, plug-in and patch. They differ only in how they find the host's functions.

mod patch;
#[cfg(loader)]
mod plug_in;
#[cfg(all(loader, unix, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod preload;
