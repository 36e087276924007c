//! The delta net forms of newer hosts, which c_tests/delta_net_host.h adds to a pinned one.

use crate::common::{CommandOutput, Run, assert_contains};
use crate::setup::{Preload, compile_program, get_total};
use std::process::Command;

fn run_forms(mode: &str) -> CommandOutput {
    let mut command = Command::new(compile_program("delta_net_forms", "current", &["-rdynamic"]));
    command.arg(mode).with_ternel().env("OMP_WAIT_POLICY", "passive").assert_success()
}

/// Returns the lines that `output` printed, without consecutive duplicates.
fn get_distinct_lines(output: &CommandOutput) -> Vec<&str> {
    let mut lines = Vec::from_iter(output.stdout.lines());
    lines.dedup();
    lines
}

#[test]
fn every_form_has_the_bits_of_plain_decoding_and_stores_its_states_directly_where_safe() {
    let output = run_forms("compare");
    let expected = [
        "plain: Ternel, direct",
        "plain, read later: Ternel, copied",
        "snapshots: Ternel, direct",
        "replay: Ternel, direct",
        "committed replay: Ternel, direct",
        "gathered raw gates: Ternel, direct",
        "rows: Ternel, direct",
        "rows with raw gates: Ternel, direct",
        "rows of two sequences: Ternel, copied",
        "tree: Ternel, direct",
    ];
    assert_eq!(get_distinct_lines(&output), expected);
    assert_eq!(get_total(&output, "declined"), 0, "{}", output.stderr);
}

#[test]
fn a_form_that_has_another_meaning_in_the_host_falls_back() {
    let output = run_forms("altered");
    let (plain_forms, extended_forms): (Vec<_>, Vec<_>) = get_distinct_lines(&output)
        .into_iter()
        .partition(|line| line.starts_with("plain") || line.starts_with("snapshots"));
    assert!(plain_forms.len() == 3 && plain_forms.iter().all(|line| line.contains(": Ternel")), "{plain_forms:?}");
    assert!(
        extended_forms.len() == 7 && extended_forms.iter().all(|line| line.contains(": host")),
        "{extended_forms:?}"
    );
}

#[test]
fn an_index_out_of_range_fails_the_graph_and_is_named() {
    let output = run_forms("invalid");
    for message in [
        "GATED_DELTA_NET: state row index 8 is out of range (row count = 8)",
        "GATED_DELTA_NET: snapshot row index -1 is out of range (row count = 8)",
        "GATED_DELTA_NET: replay count 4 is out of range (maximum = 3)",
        "GATED_DELTA_NET_TREE: token index 5 is out of range (token count = 5)",
        "GATED_DELTA_NET_TREE: level 99 is out of range (level count = 16)",
        "GATED_DELTA_NET_TREE: unsaved level 2 is out of range",
    ] {
        assert_contains(&output.stderr, message);
    }
}
