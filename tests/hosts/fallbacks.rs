//! The counts, messages and timing of the nodes that stay with the host.

use crate::common::{CommandOutput, assert_contains};
use crate::setup::{Preload, generate_model, get_total, run_logits_program};

fn run_model(name: &str, format: &str, variables: &[(&str, &str)]) -> (Vec<f32>, CommandOutput) {
    run_logits_program("current", &generate_model(name, format), &[], |command| {
        command.with_ternel().envs(variables.iter().copied())
    })
}

fn get_host_percentage(output: &CommandOutput) -> f64 {
    let (_, rest) = output.stderr.split_once("total share of time in host ops: ").expect(&output.stderr);
    rest.split_once('%').unwrap().0.parse().unwrap()
}

#[test]
fn every_computed_node_is_counted_for_ternel_or_for_the_host() {
    let count_nodes = |uses| {
        let (_, output) = run_model("small", "q2_0", &[("TERNEL_USE", uses)]);
        assert!(get_total(&output, "declined") == 0 && !output.stderr.contains("leaving"), "{}", output.stderr);
        let counts = ["Q2_0 matmuls", "attention", "layer ops", "host ops"].map(|name| get_total(&output, name));
        (counts.iter().sum::<u64>(), counts[3], get_host_percentage(&output))
    };
    let (node_count, host_count, percentage) = count_nodes("all");
    assert_eq!((host_count, percentage), (0, 0.0));
    let (other_node_count, host_count, percentage) = count_nodes("attention,layers");
    assert_eq!(other_node_count, node_count);
    assert!(host_count > 100 && percentage > 20.0 && percentage < 100.0, "{host_count} ops in {percentage}%");
}

#[test]
fn other_weights_are_logged_once_in_a_ternary_model_and_timing_changes_no_logit() {
    let (expected, output) = run_model("bitnet-small", "tq2_0", &[("TERNEL_LOG", "1")]);
    let message = "leaving MUL_MAT of F16 to ggml: the weights are not ternary";
    assert_eq!(output.stderr.matches(message).count(), 1, "{}", output.stderr);
    let (actual, output) = run_model("bitnet-small", "tq2_0", &[]);
    assert!(actual == expected && get_total(&output, "host ops") > 0 && get_host_percentage(&output) > 0.0);
    let (_, output) = run_model("smollm2", "f16", &[]);
    assert!(!output.stderr.contains(message) && get_total(&output, "host ops") > 100, "{}", output.stderr);
}

#[test]
fn an_unsupported_form_is_declined_and_logged_under_its_op() {
    // Without the attention pattern, no kernel multiplies the key cache by the queries.
    let (_, output) =
        run_logits_program("current", &generate_model("small", "q2_0"), &["flash=0", "slice=1"], |command| {
            command.with_ternel()
        });
    assert!(get_total(&output, "declined") > 0, "{}", output.stderr);
    assert_contains(&output.stderr, "leaving MUL_MAT of F16 to ggml: Ternel does not implement this op for these");
}
