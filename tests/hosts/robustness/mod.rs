//! A host that runs alone runs with Ternel.

mod graph_cases;
mod memory;

use crate::common::{CommandOutput, Run, assert_contains};
use crate::setup::{Preload, compile_program, get_op_counts};
use std::process::Command;

fn create_case_command(host: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(compile_program("robustness", host, &["-lggml-cpu"]));
    command.args(arguments).with_ternel().env("OMP_WAIT_POLICY", "passive");
    command
}

fn run_case(host: &str, arguments: &[&str]) -> CommandOutput {
    create_case_command(host, arguments).assert_success()
}

#[test]
fn float_traps_that_the_program_enables_never_fire() {
    for host in ["current", "debug"] {
        let output = run_case(host, &["traps"]);
        assert_eq!(get_op_counts(&output, "q2_0"), (1, 0));
        assert_contains(&output.stderr, "total attention: 2");
    }
}

#[test]
fn a_closed_or_full_stderr_neither_kills_nor_blocks_the_host() {
    for pipe in ["closed-pipe", "full-pipe"] {
        // The log is lost, so the program prints the count of matmuls that Ternel reports.
        assert_eq!(run_case("current", &[pipe]).stdout, "1\n", "{pipe}");
    }
}

#[test]
fn a_fork_during_the_first_graph_leaves_a_working_child() {
    for microseconds in (0..600).step_by(6) {
        assert_eq!(get_op_counts(&run_case("current", &["fork", &microseconds.to_string()]), "q2_0"), (1, 0));
    }
}

#[test]
fn a_matmul_with_an_unknown_source_falls_back() {
    let output = run_case("current", &["extra-source"]);
    assert_eq!(get_op_counts(&output, "q2_0"), (0, 0));
    assert_contains(&output.stderr, "the op has a source");
}

#[test]
fn an_invalid_expert_index_fails_the_graph_and_leaves_the_output_untouched() {
    let output = run_case("current", &["invalid-expert"]);
    assert_contains(&output.stderr, "ternel: MUL_MAT_ID: ");
    assert_eq!(output.stderr.matches("; returning GGML_STATUS_FAILED").count(), 2);
}

#[test]
fn scratch_for_256_threads_is_small_on_every_tuned_isa() {
    for isa in ternel::Isa::supported().skip(1) {
        let output = create_case_command("current", &["threads"]).env("TERNEL_ISA", isa.name()).assert_success();
        assert_eq!(get_op_counts(&output, "q2_0"), (1, 0), "{isa}");
    }
}

#[test]
fn a_plan_is_not_reused_for_a_graph_that_has_changed() {
    assert_contains(&run_case("current", &["changed-graph"]).stderr, "total layer ops: 3");
}
