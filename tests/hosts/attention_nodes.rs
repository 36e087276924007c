//! Attention that a graph builds from separate nodes, as llama.cpp does when flash attention is off.

use crate::common::Run;
use crate::setup::{
    Preload, compile_program, compute_relative_distance, generate_model, get_total, run_logits_program,
};
use std::process::Command;

#[test]
fn scores_are_skipped_only_if_nothing_else_can_read_them() {
    let output = Command::new(compile_program("attention_nodes", "current", &[])).with_ternel().assert_success();
    let expected = [
        "live scores without ternary weights: close stored",
        "dead scores: same skipped",
        "ALiBi and sinks: same skipped",
        "result over queries: same skipped",
        "live scores: same stored",
        "live scores and result over queries: same stored",
        "scores as output: same stored",
        "second reader: same stored",
        "live scores over queries: close stored",
    ];
    assert_eq!(Vec::from_iter(output.stdout.lines()), expected, "{}", output.stderr);
}

#[test]
fn logits_without_flash_attention_have_the_bits_of_those_with_it() {
    for shape in ["small", "bonsai2-small"] {
        let model = generate_model(shape, "q2_0");
        let compute_logits = |options: &[&str]| {
            run_logits_program("current", &model, &[&["prompt=270"], options].concat(), Command::with_ternel)
        };
        let expected = compute_logits(&[]).0;
        for options in [&["threads=2"][..], &["threads=5", "batch=37"], &["step=3"], &["sequences=2"]] {
            let (actual, output) = compute_logits(&[&["flash=0"], options].concat());
            assert!(
                actual == expected && get_total(&output, "attention") > 0,
                "{shape} {options:?}: {}",
                output.stderr
            );
        }
    }
}

#[test]
fn attention_falls_back_if_it_is_disabled_or_a_callback_reads_every_node() {
    let model = generate_model("small", "q2_0");
    let expected = run_logits_program("current", &model, &[], Command::with_ternel).0;
    let [disabled, split] = [("matmul,layers", "slice=0"), ("all", "slice=1")].map(|(enabled_ops, slice)| {
        let (logits, output) = run_logits_program("current", &model, &["flash=0", slice], |command| {
            command.with_ternel().env("TERNEL_USE", enabled_ops)
        });
        assert_eq!(get_total(&output, "attention"), 0, "{enabled_ops} {slice}");
        logits
    });
    assert!(disabled == split && compute_relative_distance(&split, &expected) < 0.06);
}
