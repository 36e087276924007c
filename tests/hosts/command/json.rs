//! The full key sets of the command's JSON output.

use super::{get_report, ternel};
use crate::setup::{build_host, build_host_tool, generate_model};
use serde_json::Value;
use std::collections::BTreeSet;

/// Collects the path of every key in `value`, such as `model.types.name`. Array indices are left out.
fn collect_key_paths(value: &Value, prefix: &str, paths: &mut BTreeSet<String>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| collect_key_paths(item, prefix, paths)),
        Value::Object(entries) => {
            for (key, item) in entries {
                paths.insert(format!("{prefix}{key}"));
                collect_key_paths(item, &format!("{prefix}{key}."), paths);
            }
        }
        _ => {}
    }
}

/// Asserts that `report` has exactly the `expected` keys: each entry is an object's path and its space-separated keys.
#[track_caller]
fn assert_keys(report: &Value, expected: &[(&str, &str)]) {
    let mut actual = BTreeSet::new();
    collect_key_paths(report, "", &mut actual);
    let expected = expected.iter().flat_map(|(prefix, keys)| keys.split(' ').map(move |key| format!("{prefix}{key}")));
    assert_eq!(actual, expected.collect());
}

const ESTIMATE_KEYS: &str = "median low high";
const CHECK_KEYS: &str =
    "ok host ggml_version next_step model verdict problem notes formats attention other_hosts self_test";
const OP_BENCH_KEYS: [(&str, &str); 6] = [
    ("", "version tier threads read_bytes_per_second rows warnings"),
    ("rows.", "format workload tokens multiply_adds_per_second memory_limit peers"),
    ("rows.multiply_adds_per_second.", ESTIMATE_KEYS),
    ("rows.peers.", "name multiply_adds_per_second ratio"),
    ("rows.peers.multiply_adds_per_second.", ESTIMATE_KEYS),
    ("rows.peers.ratio.", ESTIMATE_KEYS),
];

#[test]
fn check_json_has_the_documented_keys() {
    const OP_KEYS: &str = "format tier bits host_bits host_repacks decode_ratio prompt_ratio";
    assert_keys(
        &get_report(ternel("check").arg(build_host("scalar")).arg(generate_model("small", "q2_0"))),
        &[
            ("", CHECK_KEYS),
            ("model.", "path files architecture weights share_taken types"),
            ("model.types.", "name id format tensors tensors_multiplied share"),
            ("formats.", OP_KEYS),
            ("attention.", OP_KEYS),
        ],
    );
    assert_keys(&get_report(&mut ternel("check")), &[("", CHECK_KEYS), ("self_test.", "tier failures")]);
}

#[test]
fn bench_json_has_the_documented_keys() {
    let op_arguments = ["--in-cache", "--rounds=1", "--tokens=1", "--shapes=64x512", "--formats=q2_0"];
    assert_keys(&get_report(ternel("bench").arg(build_host("scalar")).args(op_arguments)), &OP_BENCH_KEYS);
    let paths = [build_host_tool("scalar", "llama-bench"), generate_model("small", "q2_0")];
    assert_keys(
        &get_report(ternel("bench").args(paths).args(["--rounds=1", "--prompt=2", "--decode=1", "--threads=1"])),
        &[
            ("", "version tier threads verdict taken host_time_share rows break_even_acceptance warnings"),
            ("break_even_acceptance.", "without with"),
            ("rows.", "test tokens depth without with ratio"),
            ("rows.without.", ESTIMATE_KEYS),
            ("rows.with.", ESTIMATE_KEYS),
            ("rows.ratio.", ESTIMATE_KEYS),
        ],
    );
}

#[test]
fn status_json_has_the_documented_keys() {
    assert_keys(
        &get_report(ternel("status").current_dir(build_host("scalar"))),
        &[("", "hosts complete"), ("hosts.", "name path ggml_version enabled command problem")],
    );
}
