//! Linux: `LD_PRELOAD`, file permissions and process control.

use anyhow::{Result, bail, ensure};
use rustix::process::{Pid, Signal, getegid, geteuid};
use std::ffi::{OsStr, OsString, c_int};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::{env, fs, io};

pub const HAS_PRELOAD: bool = true;
/// The catchable signals that would terminate the command while it writes a file.
pub const TERMINATION_SIGNALS: &[c_int] = &[libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT, libc::SIGXFSZ];

/// Replaces this process with `command`, which keeps the signal dispositions. Returns only on failure.
pub fn replace_process(command: &mut Command) -> io::Error {
    // SAFETY: both dispositions are valid for SIGPIPE, and `signal` is async-signal-safe. `exec` resets SIGPIPE
    // before it calls the closure, which restores the inherited disposition.
    unsafe {
        let inherited = libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        command.pre_exec(move || {
            libc::signal(libc::SIGPIPE, inherited);
            Ok(())
        });
    }
    command.exec()
}

/// Whether `program` runs in secure-execution mode, in which the dynamic loader ignores `LD_PRELOAD`.
pub fn is_privileged(program: &Path) -> bool {
    let changes_user = program
        .metadata()
        .is_ok_and(|metadata| metadata.mode() & libc::S_ISUID != 0 && metadata.uid() != geteuid().as_raw());
    changes_user || (!geteuid().is_root() && rustix::fs::getxattr(program, "security.capability", &mut [0; 64]).is_ok())
}

/// Prepends `item` to the colon-separated list in the environment variable `name` of `command`.
fn prepend_to_variable(command: &mut Command, name: &str, item: &OsStr) {
    let overridden = command.get_envs().find(|(key, _)| *key == name).map(|(_, value)| value.map(OsString::from));
    let mut list = item.to_owned();
    if let Some(previous) = overridden.unwrap_or_else(|| env::var_os(name)).filter(|previous| !previous.is_empty()) {
        list.push(":");
        list.push(previous);
    }
    command.env(name, list);
}

/// Lets `command` load libraries that have no run path of their own.
pub fn add_library_directory(command: &mut Command, directory: &Path) {
    prepend_to_variable(command, "LD_LIBRARY_PATH", directory.as_os_str());
}

pub fn add_preload(command: &mut Command, library: &Path) -> Result<()> {
    let contains_any = |bytes: &[u8]| library.as_os_str().as_encoded_bytes().iter().any(|byte| bytes.contains(byte));
    ensure!(!contains_any(b":;$"), "cannot preload {}: the path contains one of : ; $", library.display());
    match (library.parent(), library.file_name()) {
        // The loader splits LD_PRELOAD at spaces, but not LD_LIBRARY_PATH.
        (Some(directory), Some(file_name)) if contains_any(b" ") => {
            add_library_directory(command, directory);
            prepend_to_variable(command, "LD_PRELOAD", file_name);
        }
        _ => prepend_to_variable(command, "LD_PRELOAD", library.as_os_str()),
    }
    Ok(())
}

/// Fails if `path` is on a noexec mount, or if a user other than this one and root could replace it.
pub fn ensure_loadable(path: &Path) -> Result<()> {
    let is_noexec = rustix::fs::statvfs(path)?.f_flag.contains(rustix::fs::StatVfsMountFlags::NOEXEC);
    ensure!(!is_noexec, "cannot load the library from {}, which is mounted noexec", path.display());
    let (user_id, group_id) = (geteuid().as_raw(), getegid().as_raw());
    for ancestor in path.ancestors() {
        let metadata = fs::metadata(ancestor)?;
        // On most distributions, the group whose id equals the user's is private to that user.
        let foreign_write_bits = if metadata.gid() == group_id && group_id == user_id { 0o002 } else { 0o022 };
        let is_sticky_parent = ancestor != path && metadata.mode() & libc::S_ISVTX != 0;
        if ![0, user_id].contains(&metadata.uid()) || (metadata.mode() & foreign_write_bits != 0 && !is_sticky_parent) {
            bail!("will not preload from {}: another user can write to {}", path.display(), ancestor.display());
        }
    }
    Ok(())
}

/// The directories for the extracted library, in order of preference.
#[cfg(feature = "bundle")]
pub fn get_cache_directories() -> [Result<PathBuf>; 2] {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache"))).map(|cache| cache.join("ternel"));
    [
        anyhow::Context::context(cache, "set HOME or XDG_CACHE_HOME"),
        Ok(env::temp_dir().join(format!("ternel-{}", geteuid().as_raw()))),
    ]
}

#[cfg(feature = "bundle")]
pub fn create_private_directory(directory: &Path) -> io::Result<()> {
    std::os::unix::fs::DirBuilderExt::mode(fs::DirBuilder::new().recursive(true), 0o700).create(directory)
}

pub fn make_world_readable(file: &fs::File) -> io::Result<()> {
    file.set_permissions(PermissionsExt::from_mode(0o755))
}

/// Returns the shared libraries that the dynamic loader resolves for `program`.
pub fn list_dependencies(program: &Path) -> Vec<PathBuf> {
    let listing = Command::new("ldd").arg(program).output().map(|output| output.stdout).unwrap_or_default();
    let parse_path = |line: &str| Some(PathBuf::from(line.split_once(" => ")?.1.rsplit_once(" (")?.0));
    String::from_utf8_lossy(&listing).lines().filter_map(parse_path).collect()
}

/// Makes a worker exit with the command, and gives it a process group of its own: the kernel sends SIGHUP to an
/// orphaned group that has a stopped member.
pub fn configure_worker(command: &mut Command) {
    let set_death_signal = || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: the closure makes one system call, which is async-signal-safe.
    unsafe { command.process_group(0).pre_exec(set_death_signal) };
}

/// Stops or continues a worker, whose idle threads would spin and slow the others. `child` must not be reaped yet.
pub fn set_running(child: &Child, is_running: bool) {
    let _ = rustix::process::kill_process(Pid::from_child(child), if is_running { Signal::CONT } else { Signal::STOP });
}

/// Workers inherit the affinity, so all are timed on the same core.
pub fn pin_to_current_cpu() {
    let mut cpu_set = rustix::thread::CpuSet::new();
    cpu_set.set(rustix::thread::sched_getcpu());
    // On failure the workers are merely unpinned.
    let _ = rustix::thread::sched_setaffinity(None, &cpu_set);
}

/// Samples the load briefly. Returns `(busy_cpu_count, cpu_count)`.
pub fn measure_cpu_load() -> (f32, usize) {
    let mut system = sysinfo::System::new();
    system.refresh_cpu_usage();
    std::thread::sleep(sysinfo::MINIMUM_CPU_UPDATE_INTERVAL);
    system.refresh_cpu_usage();
    (system.cpus().iter().map(|cpu| cpu.cpu_usage() / 100.0).sum(), system.cpus().len())
}
