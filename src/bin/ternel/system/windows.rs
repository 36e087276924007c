//! Windows, where the plug-in is the only integration method.

use anyhow::{Result, bail};
use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::{fs, io};
use windows_sys::Win32::System::Threading::GetSystemTimes;

pub const HAS_PRELOAD: bool = false;
/// The C runtime raises SIGINT for Ctrl+C, and signal 21 (SIGBREAK) for Ctrl+Break.
pub const TERMINATION_SIGNALS: &[c_int] = &[libc::SIGINT, libc::SIGTERM, 21];

pub fn replace_process(_: &mut Command) -> io::Error {
    io::ErrorKind::Unsupported.into()
}

pub fn is_privileged(_: &Path) -> bool {
    false
}

pub fn add_preload(_: &mut Command, _: &Path) -> Result<()> {
    bail!("Windows has no preload. Use `ternel enable DIRECTORY` once, and then start llama.cpp as usual")
}

/// A DLL's dependencies are loaded from its own directory.
pub fn add_library_directory(_: &mut Command, _: &Path) {}

/// A user's own directories are private by default.
pub fn ensure_loadable(_: &Path) -> Result<()> {
    Ok(())
}

/// The directories for the extracted library, in order of preference.
#[cfg(feature = "bundle")]
pub fn get_cache_directories() -> [Result<PathBuf>; 2] {
    let cache = std::env::var_os("LOCALAPPDATA").map(|cache| Path::new(&cache).join("ternel"));
    [anyhow::Context::context(cache, "LOCALAPPDATA is not set"), Ok(std::env::temp_dir().join("ternel"))]
}

#[cfg(feature = "bundle")]
pub fn create_private_directory(directory: &Path) -> io::Result<()> {
    fs::create_dir_all(directory)
}

/// A file inherits its directory's permissions.
pub fn make_world_readable(_: &fs::File) -> io::Result<()> {
    Ok(())
}

/// A program's DLLs are in its own directory.
pub fn list_dependencies(program: &Path) -> Vec<PathBuf> {
    fs::read_dir(program.with_file_name("")).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// A worker is never suspended here, so it exits when its stdin closes.
pub fn configure_worker(_: &mut Command) {}

/// Waits until a worker's idle threads have stopped spinning, instead of suspending it.
pub fn set_running(_: &Child, is_running: bool) {
    if !is_running {
        std::thread::sleep(std::time::Duration::from_millis(30));
    }
}

/// Workers are not pinned on Windows.
pub fn pin_to_current_cpu() {}

/// Samples the load briefly. Returns `(busy_cpu_count, cpu_count)`. Wine lacks the counters that `sysinfo` reads.
pub fn measure_cpu_load() -> (f32, usize) {
    let get_idle_and_total_time = || {
        let [mut idle, mut kernel, mut user] = [0u64; 3];
        // SAFETY: `idle`, `kernel` and `user` are each valid for a write of one 8-byte `FILETIME`.
        unsafe { GetSystemTimes((&raw mut idle).cast(), (&raw mut kernel).cast(), (&raw mut user).cast()) };
        // Kernel time includes idle time.
        [idle, kernel + user]
    };
    let before = get_idle_and_total_time();
    std::thread::sleep(std::time::Duration::from_millis(200));
    let (after, cpu_count) = (get_idle_and_total_time(), std::thread::available_parallelism().map_or(1, usize::from));
    let [idle, total] = [0, 1].map(|index| after[index].saturating_sub(before[index]) as f32);
    (cpu_count as f32 * (total - idle) / total.max(1.0), cpu_count)
}
