//! Ternary matmuls with the scale sources of ggml 1.2, which no pinned host has.

use crate::common::{Run, assert_contains};
use crate::setup::{Preload, compile_program, get_total};
use std::process::Command;

const CASE_COUNT: usize = 10;

#[test]
fn scales_are_applied_in_a_host_that_applies_them() {
    let program = compile_program("scaled_matmul", "current", &["-DEMULATE_SCALES", "-rdynamic"]);
    let output = Command::new(program).with_ternel().assert_success();
    assert_eq!(output.stdout.matches(": scaled\n").count(), CASE_COUNT, "{}{}", output.stdout, output.stderr);
    assert_eq!(get_total(&output, "Q2_0 matmuls"), 2 * CASE_COUNT as u64, "{}", output.stderr);
}

#[test]
fn scaled_matmuls_fall_back_in_a_host_that_ignores_the_scales() {
    let output = Command::new(compile_program("scaled_matmul", "current", &[])).with_ternel().assert_success();
    assert_eq!(output.stdout.matches(": unscaled\n").count(), CASE_COUNT, "{}{}", output.stdout, output.stderr);
    assert_eq!(get_total(&output, "Q2_0 matmuls"), CASE_COUNT as u64, "{}", output.stderr);
    assert_contains(&output.stderr, "the host's result differs");
}
