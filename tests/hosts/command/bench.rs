//! `ternel bench` on real hosts.

use super::{get_report, ternel};
use crate::common::{Run, assert_contains};
use crate::setup::{build_host, build_host_tool, generate_model};
use serde_json::{Value, json};
use std::path::Path;

fn benchmark_model(host_path: &Path, model_path: &Path) -> Value {
    let mut command = ternel("bench");
    command.args([model_path, host_path]).args(["--rounds=1", "--prompt=8", "--decode=2", "--depth=8", "--threads=1"]);
    get_report(command.args(["--draft=2", "--parallel=5", "--cache=q8_0", "--tokens=1", "--in-cache"]))
}

#[test]
fn bench_times_prompts_decoding_drafts_and_parallel_sequences() {
    let report = benchmark_model(&build_host_tool("scalar", "llama-bench"), &generate_model("small", "q2_0"));
    let rows = report["rows"].as_array().unwrap();
    let expected = json!([
        ["prompt", 8, 0],
        ["decode", 2, 0],
        ["prompt", 8, 8],
        ["decode", 2, 8],
        ["draft", 3, 0],
        ["parallel", 5, 0]
    ]);
    assert_eq!(Value::from_iter(rows.iter().map(|row| json!([row["test"], row["tokens"], row["depth"]]))), expected);
    assert!(rows.iter().all(|row| row["ratio"]["median"].as_f64().unwrap() > 0.0), "{report}");
    assert_eq!(report["taken"], json!(["Q2_0 matmuls", "attention", "layer ops"]));
    assert_eq!(report["host_time_share"], json!(0.0));
}

#[test]
fn bench_warns_when_a_model_has_no_ternary_matmul() {
    let report = benchmark_model(&build_host_tool("scalar", "llama-bench"), &generate_model("smollm2", "f16"));
    assert_contains(&report["warnings"].to_string(), "no ternary matmul");
    assert!(report["host_time_share"].as_f64().unwrap() > 0.0, "{report}");
}

#[test]
fn bench_times_the_matrix_shapes_of_a_model_without_llama_bench() {
    let report = benchmark_model(&build_host("v0.5.0-linux"), &generate_model("small", "q2_0"));
    assert_contains(&report["warnings"].to_string(), "no llama-bench");
}

#[test]
fn bench_times_matmuls_through_every_interface() {
    let mut command = ternel("bench");
    command.arg(build_host("scalar")).args(["--in-cache", "--rounds=1", "--tokens=1,20", "--formats=q2_0,TQ1_0"]);
    command.args(["--shapes=64x512,32x256x8x2", "--beside=rust", "--beside=c"]);
    let report = get_report(command.arg(format!("--beside=patched:{}", build_host("patched").display())));
    let rows = report["rows"].as_array().unwrap();
    assert_eq!(rows.len(), 8);
    let peers: Vec<_> = rows.iter().flat_map(|row| row["peers"].as_array().unwrap()).collect();
    assert!(peers.len() == 32 && peers.iter().all(|peer| peer["ratio"]["median"].as_f64().unwrap() > 0.0));
}

#[test]
fn bench_times_attention_through_the_preload_and_the_plug_in() {
    let mut command = ternel("bench");
    command.arg(build_host("scalar")).args([
        "--in-cache",
        "--rounds=1",
        "--tokens=1,9",
        "--attention=6x2x64",
        "--cells=299",
    ]);
    command.args(["--caches=F16,q4_0", &format!("--beside=plug-in:{}", build_host("scalar").display())]);
    let stdout = command.assert_success().stdout;
    assert_eq!((stdout.matches("attention 6x2x64 on 299").count(), stdout.matches("x (").count()), (4, 8));
}
