//! The resident set with repacked weights, on a model whose weights dominate it.

use super::{create_fork_command, get_repacked_count};
use crate::common::Run;
use crate::setup::{Preload, compile_program, generate_model};
use std::process::Command;

/// The weights in the largest tensor of `1.7b`, its embedding, and in all of its ternary tensors.
const LARGEST_TENSOR_WEIGHT_COUNT: f64 = 151_669.0 * 2048.0;
const MODEL_WEIGHT_COUNT: f64 = LARGEST_TENSOR_WEIGHT_COUNT + 28.0 * 24_576.0 * 2048.0;

/// Asserts that the resident set is at most `max_ratio` of the bare host's, and the peak at most one tensor above its peak.
fn assert_memory_bounds(
    create_command: impl Fn(&str) -> Command,
    [name, format]: [&str; 2],
    prompt: &str,
    max_ratio: f64,
) {
    let model = generate_model(name, format);
    let [[resident_mib, peak_mib], [bare_resident_mib, bare_peak_mib]] = ["all", "none"].map(|uses| {
        let mut command = create_command(uses);
        if uses == "none" {
            command.env_remove("LD_PRELOAD");
        }
        let output = command
            .arg(&model)
            .args([prompt, "decode=2", "warmup=0"])
            .env("OMP_WAIT_POLICY", "passive")
            .assert_success();
        assert!(uses == "none" || get_repacked_count(&output) == 28 * 7 + 1, "{}", output.stderr);
        [2, 3].map(|index| output.stdout.split_whitespace().nth(index).unwrap().parse::<f64>().unwrap())
    });
    let model_mib = model.metadata().unwrap().len() as f64 / f64::from(1 << 20);
    let tensor_mib = model_mib * LARGEST_TENSOR_WEIGHT_COUNT / MODEL_WEIGHT_COUNT;
    let summary = format!(
        "{name} {format}: {resident_mib} of {bare_resident_mib} MiB resident, peak {peak_mib} of {bare_peak_mib} MiB"
    );
    println!("{summary}");
    assert!(resident_mib <= max_ratio * bare_resident_mib && peak_mib <= bare_peak_mib + tensor_mib, "{summary}");
}

#[test]
fn the_resident_set_shrinks_for_q2_0_and_barely_grows_for_q1_0() {
    let create_command = |uses: &str| {
        let mut command = Command::new(compile_program("logits", "current", &[]));
        command.with_ternel().env("TERNEL_USE", uses);
        command
    };
    assert_memory_bounds(create_command, ["1.7b-g128", "q2_0"], "prompt=8", 0.9);
    assert_memory_bounds(create_command, ["1.7b", "q1_0"], "prompt=32", 1.05);
}

#[test]
#[ignore = "runs 1.7B models on scalar C; `make test-full` runs it"]
fn the_resident_set_is_within_its_bound_for_the_other_formats() {
    for (model, max_ratio) in [
        (["1.7b-mixed", "pq2_0"], 0.9),
        (["1.7b-mixed", "ptq1_0"], 1.05),
        (["1.7b", "tq1_0"], 1.05),
        (["1.7b", "tq2_0"], 1.05),
    ] {
        assert_memory_bounds(create_fork_command, model, "prompt=2", max_ratio);
    }
}
