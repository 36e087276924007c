//! The `ternel` command.
// Rust's runtime would ignore SIGPIPE and reopen closed streams, and `run` must pass both on unchanged.
#![cfg_attr(unix, no_main)]

mod bench;
mod check;
mod compatibility;
mod convert;
mod enable;
mod gguf;
mod host;
mod library;
mod measure;
mod model;
mod output;
mod process;
mod run;
mod status;
mod system;
mod tensor_type;
mod worker;

use anyhow::Result;
use clap::{Parser, Subcommand};
use std::ffi::OsString;
use std::path::PathBuf;

const HELP: &str = "\
Examples:
  ternel status                                       list the llama.cpp builds on this machine
  ternel check llama.cpp model.gguf                   test whether this model loads and gains there
  ternel convert model.gguf new.gguf --for llama.cpp  rewrite it in a format that this build loads
  ternel enable llama.cpp                             speed up a downloaded release permanently
  ternel run llama-server -m model.gguf               speed up one run of any shared build (Linux)
  ternel bench llama.cpp model.gguf                   measure tokens per second without and with Ternel

Environment variables, read wherever Ternel is loaded:
  TERNEL_USE  the ops to replace: all (default), none, or any of matmul,attention,layers,dot,repack
  TERNEL_LOG  0: silent; 1 (default): replaced ops and fallback reasons; 2: also totals at exit
  TERNEL_ISA  the instruction set: portable, avx2, avxvnni, avx512, dotprod or i8mm; by default the CPU's best";

/// Makes ternary models fast on the CPU, in the llama.cpp that you already have.
#[derive(Parser)]
#[command(version, after_help = HELP)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the llama.cpp builds on this machine, and whether each uses Ternel
    Status(status::Options),
    /// Test whether a model loads and gains, and whether Ternel works in a llama.cpp
    Check(check::Options),
    /// Rewrite a model's ternary tensors in another format, losslessly
    Convert(convert::Options),
    /// Install the plug-in into llama.cpp releases, so that all their programs use Ternel
    Enable {
        /// A release's directory or program, a directory above releases, or a name from `ternel status`
        path: PathBuf,
    },
    /// Remove the plug-in
    Disable {
        /// A release's directory or program, a directory above releases, or a name from `ternel status`
        path: PathBuf,
    },
    /// Run a program with Ternel preloaded (Linux)
    Run {
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
        command: Vec<OsString>,
    },
    /// Time a model, or single ops, without and with Ternel
    Bench(Box<bench::Options>),
    /// Print the path of the shared library, for LD_PRELOAD or for loading from a script
    Library,
    #[command(hide = true)]
    Worker,
}

/// Returns the exit status.
fn execute_command(command: Command) -> Result<i32> {
    let to_exit_status = |is_success: bool| i32::from(!is_success);
    match command {
        Command::Run { command } => return run::run_program(&command[0], &command[1..]),
        Command::Check(options) => return check::run_check(&options).map(to_exit_status),
        Command::Enable { path } => return enable::enable_hosts(&path).map(to_exit_status),
        Command::Disable { path } => return enable::disable_hosts(&path).map(to_exit_status),
        Command::Status(options) => status::print_status(&options),
        Command::Convert(options) => convert::convert_model(&options),
        Command::Bench(options) => bench::run_benchmark(&options),
        Command::Library => output::print_bytes(&[library::get_path()?.as_os_str().as_encoded_bytes(), b"\n"].concat()),
        Command::Worker => worker::serve_requests(None),
    }?;
    Ok(0)
}

fn run_main() -> i32 {
    execute_command(Arguments::parse().command).unwrap_or_else(|error| {
        output::log_line(format_args!("{error:#}"));
        1
    })
}

#[cfg(unix)]
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    run_main()
}

#[cfg(not(unix))]
fn main() {
    std::process::exit(run_main())
}
