//! Starts the command.

use crate::common::{CommandOutput, Run};
use serde_json::Value;
use std::path::Path;
use std::process::Command;

pub const EXECUTABLE: &str = env!("CARGO_BIN_EXE_ternel");

pub fn ternel(arguments: &[&str]) -> Command {
    let mut command = Command::new(EXECUTABLE);
    command.args(arguments);
    command
}

#[track_caller]
pub fn get_json_report(command: &mut Command) -> Value {
    serde_json::from_str(&command.arg("--json").assert_success().stdout).unwrap()
}

/// Asserts that the command exits with status 1 and one line of stderr, and returns that line.
#[track_caller]
pub fn get_error(command: &mut Command) -> String {
    let CommandOutput { status, stderr, .. } = command.run_unchecked();
    assert!(status.code() == Some(1) && stderr.lines().count() == 1, "{command:?}: {status}: {stderr}");
    stderr
}

/// Returns a shell that runs `script`, in which `$0` is the command and `$1` is `path`.
pub fn create_shell(script: &str, path: &Path) -> Command {
    let mut command = Command::new("sh");
    command.args(["-ec", script, EXECUTABLE]).arg(path);
    command
}

/// Runs [`create_shell`]'s command as root in new user, mount and PID namespaces.
#[track_caller]
pub fn run_in_namespaces(script: &str, path: &Path) -> CommandOutput {
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "--pid", "--fork", "--mount-proc", "sh"]);
    command.args(create_shell(script, path).get_args()).assert_success()
}

/// Polls `condition` for up to a minute.
#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !condition() {
        assert!(start.elapsed().as_secs() < 60, "timed out");
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
}
