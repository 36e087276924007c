//! The `ternel` command on real hosts.

mod bench;
mod check;
mod json;
mod models;

use crate::common::Run;
use serde_json::Value;
use std::process::Command;

pub fn ternel(subcommand: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ternel"));
    command.arg(subcommand);
    command
}

/// Runs `ternel check --json`, and asserts that the exit status matches the report.
#[track_caller]
fn get_check_report(paths: &[&std::path::Path]) -> Value {
    let output = ternel("check").arg("--json").args(paths).run_unchecked();
    let report: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{}", output.stderr));
    assert_eq!(report["ok"], output.status.success());
    report
}

#[track_caller]
fn get_report(command: &mut Command) -> Value {
    serde_json::from_str(&command.arg("--json").assert_success().stdout).unwrap()
}
