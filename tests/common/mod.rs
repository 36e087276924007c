//! Running programs, and compiling C against the library that cargo built for these tests.
#![allow(dead_code, reason = "each test crate uses a subset")]

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

/// The system libraries that a static link of Ternel needs.
pub const SYSTEM_LIBRARIES: [&str; 3] = ["-lpthread", "-ldl", "-lm"];

pub fn get_project_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Returns the path of `libternel.so` or `libternel.a`, which cargo leaves beside the test program.
pub fn get_library_path(extension: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(format!("libternel.{extension}"))
}

pub fn create_temp_directory() -> tempfile::TempDir {
    tempfile::Builder::new().prefix("ternel test ").tempdir().unwrap()
}

pub struct CommandOutput {
    pub status: std::process::ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

pub trait Run {
    fn run_unchecked(&mut self) -> CommandOutput;
    /// Fails the test unless the program succeeds.
    fn assert_success(&mut self) -> CommandOutput;
}

impl Run for Command {
    fn run_unchecked(&mut self) -> CommandOutput {
        let Output { status, stdout, stderr } = self.output().unwrap_or_else(|error| panic!("{self:?}: {error}"));
        CommandOutput {
            status,
            stdout: String::from_utf8_lossy(&stdout).into(),
            stderr: String::from_utf8_lossy(&stderr).into(),
        }
    }

    #[track_caller]
    fn assert_success(&mut self) -> CommandOutput {
        let output = self.run_unchecked();
        assert!(output.status.success(), "{self:?}: {}\n{}\n{}", output.status, output.stdout, output.stderr);
        output
    }
}

#[track_caller]
pub fn assert_contains(text: &str, expected_part: &str) {
    assert!(text.contains(expected_part), "{expected_part:?} is missing from:\n{text}");
}

/// Returns a C or C++ compiler command that treats warnings as errors and can include Ternel's header.
pub fn create_compiler_command(is_cpp: bool) -> Command {
    let target = env!("TERNEL_TARGET");
    let mut build = cc::Build::new();
    build.target(target).host(target).opt_level(2).debug(false).cargo_metadata(false).cpp(is_cpp);
    build
        .std(if is_cpp { "c++11" } else { "c11" })
        .warnings_into_errors(true)
        .flag("-ffp-contract=off")
        .include(get_project_path("include"));
    build.get_compiler().to_command()
}

/// Compiles a C program of the project into `directory`, linked with `libternel.so` or `libternel.a`.
pub fn compile_with_library(source: &str, extension: &str, directory: &Path) -> PathBuf {
    let program = directory.join(format!("program-{extension}"));
    create_compiler_command(false)
        .arg(get_project_path(source))
        .arg(get_library_path(extension))
        .args(SYSTEM_LIBRARIES)
        .arg("-o")
        .arg(&program)
        .assert_success();
    program
}
