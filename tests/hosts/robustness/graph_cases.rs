//! Validation, fallbacks and the plan cache, on the graphs of c_tests/graph_cases.c.

use crate::common::{Run, assert_contains};
use crate::setup::{Preload, compile_program, get_total};
use std::process::Command;

pub fn create_case_command(arguments: &[&str]) -> Command {
    let mut command =
        Command::new(compile_program("graph_cases", "current", &["-DREPLACE_YARN_RAMP", "-rdynamic", "-lggml-cpu"]));
    command.args(arguments);
    command
}

#[test]
fn an_output_that_partly_overlaps_a_source_or_itself_falls_back() {
    let output = create_case_command(&["overlap"]).with_ternel().assert_success();
    assert_eq!(output.stdout, create_case_command(&["overlap"]).assert_success().stdout);
    // The last of the four ops is exactly in place.
    assert_eq!([get_total(&output, "declined"), get_total(&output, "layer ops")], [3, 1]);
    assert_contains(&output.stderr, "the output overlaps a source or itself");
}

#[test]
fn degenerate_data_in_the_first_graph_disables_no_op() {
    // This host loses all precision in the F16 matmul and the softplus of that data.
    let output = Command::new(compile_program("graph_cases", "scalar", &["-lggml-cpu"]))
        .arg("first-data")
        .with_ternel()
        .assert_success();
    let totals = ["attention", "Q2_0 matmuls", "layer ops", "declined"].map(|name| get_total(&output, name));
    assert_eq!(totals, [2, 2, 4, 0], "{}", output.stderr);
}

#[test]
fn a_changed_yarn_ramp_is_detected_although_the_first_position_is_zero() {
    let modified = create_case_command(&["yarn", "1"]).with_ternel().assert_success();
    assert_eq!(modified.stdout, create_case_command(&["yarn", "1"]).assert_success().stdout);
    assert_contains(&modified.stderr, "leaving ROPE of F32 to ggml: the host's result differs");
    assert_eq!(get_total(&create_case_command(&["yarn", "0"]).with_ternel().assert_success(), "layer ops"), 2);
}

#[test]
fn plans_are_reused_when_a_token_has_many_graph_splits() {
    let output = create_case_command(&["splits", "200"]).with_ternel().assert_success();
    assert_eq!(get_total(&output, "Q2_0 matmuls"), 600);
    assert_eq!(output.stdout, create_case_command(&["splits", "200"]).assert_success().stdout, "allocation counts");
}

#[test]
fn blas_receives_no_matmul_that_ternel_computes() {
    // Ternary weights, an F32 router, a BF16 gate, a large F32 matrix and Q4_0 weights.
    for (uses, expected) in [("none", "11111"), ("matmul", "01111"), ("all", "00011")] {
        assert_eq!(
            create_case_command(&["blas"]).with_ternel().env("TERNEL_USE", uses).assert_success().stdout,
            expected
        );
    }
}

#[test]
fn every_form_of_every_op_passes_validation_in_an_unmodified_host() {
    let output = create_case_command(&["forms"]).with_ternel().assert_success();
    let computed_count = get_total(&output, "attention") + get_total(&output, "layer ops");
    assert_eq!(computed_count.to_string(), output.stdout.trim(), "{}", output.stderr);
}
