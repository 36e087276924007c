//! Hosts, models and programs, which the scripts in `tools` build once and cache.

use crate::common::{
    CommandOutput, Run, create_compiler_command, create_temp_directory, get_library_path, get_project_path,
};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};

pub const MAINLINE_FORMATS: [&str; 4] = ["q2_0", "q1_0", "tq1_0", "tq2_0"];

pub fn create_python_command(script: &str) -> Command {
    let mut command = Command::new("python3");
    command.arg(get_project_path("tools").join(script));
    command
}

/// Returns the path that a script prints. One script runs at a time, since a build uses every core.
pub fn run_build_script(script: &str, arguments: &[&str]) -> PathBuf {
    static PRINTED_PATHS: LazyLock<Mutex<HashMap<String, PathBuf>>> = LazyLock::new(Mutex::default);
    let mut printed_paths = PRINTED_PATHS.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    // A build can take minutes, so its progress goes to the terminal.
    let run_script = || {
        create_python_command(script)
            .args(arguments)
            .stderr(std::process::Stdio::inherit())
            .assert_success()
            .stdout
            .trim_end()
            .into()
    };
    printed_paths.entry(format!("{script} {arguments:?}")).or_insert_with(run_script).clone()
}

pub fn build_host(name: &str) -> PathBuf {
    run_build_script("hosts.py", &[name])
}

/// Returns the name of the `current` host that is built for the instructions of `isa`.
pub fn get_host_name(isa: ternel::Isa) -> String {
    run_build_script("hosts.py", &["--isa", isa.name()]).display().to_string()
}

pub fn build_host_tool(host: &str, name: &str) -> PathBuf {
    run_build_script("hosts.py", &[host, name]).join(name)
}

pub fn get_source_tree(package: &str) -> PathBuf {
    run_build_script("hosts.py", &["--tree", package])
}

pub fn generate_model(name: &str, format: &str) -> PathBuf {
    run_build_script("models.py", &[name, &format.to_uppercase()])
}

pub fn compile_program(name: &str, host: &str, flags: &[&str]) -> PathBuf {
    run_build_script("programs.py", &[&[name, host], flags].concat())
}

pub trait Preload {
    /// Preloads by name and search path, because `LD_PRELOAD` cannot contain a space.
    fn preload(&mut self, library: &Path) -> &mut Self;

    /// Preloads Ternel, with its totals logged at exit.
    fn with_ternel(&mut self) -> &mut Self;

    /// Redirects the host's dot products to its generic C.
    fn with_generic_dots(&mut self) -> &mut Self {
        static SHIM: LazyLock<PathBuf> = LazyLock::new(|| {
            let shim = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libgeneric_dots.so");
            create_compiler_command(false)
                .args(["-shared", "-fPIC"])
                .arg(get_project_path("c_tests/generic_dots.c"))
                .arg("-o")
                .arg(&shim)
                .assert_success();
            shim
        });
        self.preload(&SHIM)
    }
}

impl Preload for Command {
    fn preload(&mut self, library: &Path) -> &mut Self {
        self.env("LD_LIBRARY_PATH", library.parent().unwrap()).env("LD_PRELOAD", library.file_name().unwrap())
    }

    fn with_ternel(&mut self) -> &mut Self {
        self.preload(&get_library_path("so")).env("TERNEL_LOG", "2")
    }
}

/// Returns the total that `TERNEL_LOG=2` logged under `name`. Panics if Ternel printed no totals.
#[track_caller]
pub fn get_total(output: &CommandOutput, name: &str) -> u64 {
    assert!(output.stderr.contains("ternel: total declined: "), "Ternel logged no totals:\n{}", output.stderr);
    let prefix = format!("ternel: total {name}: ");
    output
        .stderr
        .lines()
        .filter_map(|line| line.split_once(&prefix))
        .map(|(_, count)| count.parse::<u64>().unwrap())
        .sum()
}

/// Returns the numbers of matmuls and of dot products that Ternel computed in `format`.
#[track_caller]
pub fn get_op_counts(output: &CommandOutput, format: &str) -> (u64, u64) {
    ["matmuls", "dot products"].map(|counter| get_total(output, &format!("{} {counter}", format.to_uppercase()))).into()
}

/// Returns all logits of a prompt and of some decode steps. The input is real text if the model has a tokenizer.
pub fn run_logits_program(
    host: &str,
    model: &Path,
    options: &[&str],
    configure: impl FnOnce(&mut Command) -> &mut Command,
) -> (Vec<f32>, CommandOutput) {
    run_logits_command(Command::new(compile_program("logits", host, &[])), model, options, configure)
}

/// As [`run_logits_program`], with the command that starts the program.
pub fn run_logits_command(
    mut command: Command,
    model: &Path,
    options: &[&str],
    configure: impl FnOnce(&mut Command) -> &mut Command,
) -> (Vec<f32>, CommandOutput) {
    let directory = create_temp_directory();
    let output_path = directory.path().join("logits");
    command
        .arg(model)
        .args([format!("out={}", output_path.display()), format!("text={}", get_project_path("LICENSE").display())]);
    let output =
        configure(command.args(["prompt=70", "decode=6", "all=1"]).args(options).env("OMP_WAIT_POLICY", "passive"))
            .assert_success();
    (read_logits(&output_path), output)
}

pub fn read_logits(file: &Path) -> Vec<f32> {
    let values: Vec<f32> = std::fs::read(file).unwrap().chunks(4).map(bytemuck::pod_read_unaligned).collect();
    assert!(values.len() > 4000 && values.iter().all(|value| value.is_finite()) && values[0] != values[1]);
    values
}

/// Returns the L2 distance between two vectors, relative to the norm of `expected`.
pub fn compute_relative_distance(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let sum_squares =
        |value: &dyn Fn(usize) -> f32| (0..actual.len()).map(|index| f64::from(value(index)).powi(2)).sum::<f64>();
    (sum_squares(&|index| actual[index] - expected[index]) / sum_squares(&|index| expected[index])).sqrt()
}

/// Copies a host's directory into `directory`, so that a test can modify it.
pub fn copy_host(name: &str, directory: &Path) -> PathBuf {
    let copy = directory.join("llama.cpp ü");
    Command::new("cp").arg("-r").arg(build_host(name)).arg(&copy).assert_success();
    copy
}
