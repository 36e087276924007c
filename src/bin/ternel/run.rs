//! `ternel run`: executes a program with Ternel preloaded.

use crate::host::{self, Host};
use crate::{library, output, system};
use anyhow::Result;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Command;

/// Replaces this process with `program`, so its streams, signals, process id and exit status are the program's own.
/// If that fails, returns the exit status that a shell would.
pub fn run_program(program: &OsStr, arguments: &[OsString]) -> Result<i32> {
    let (mut command, name) = (Command::new(program), Path::new(program).display());
    system::add_preload(command.args(arguments), &library::get_path()?)?;
    let is_silent = std::env::var("TERNEL_LOG").is_ok_and(|level| level.trim() == "0");
    let file = host::find_on_path(program.as_ref()).filter(|_| !is_silent);
    if let Some(reason) = file.and_then(|file| explain_ineffective_preload(&file)) {
        output::log_line(format_args!("{name} will run without Ternel: {reason}"));
    }
    let error = system::replace_process(&mut command);
    output::log_line(format_args!("cannot run {name}: {error}"));
    Ok(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 })
}

/// Returns why the preload cannot affect `program`, if that is quick to determine.
fn explain_ineffective_preload(program: &Path) -> Option<&'static str> {
    const MAX_SCANNED_BYTES: u64 = 100 << 20;
    if system::is_privileged(program) {
        return Some("the loader ignores LD_PRELOAD for a program with setuid or file capabilities");
    }
    let host = (program.metadata().ok()?.len() < MAX_SCANNED_BYTES).then(|| Host::from_embedded_ggml(program))??;
    matches!(host, Host::Static { is_patched: false, .. }).then_some(host::STATIC_LINK_ADVICE)
}
