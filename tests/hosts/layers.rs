//! Attention and the layer ops in real hosts.

use crate::common::{Run, assert_contains, create_temp_directory, get_library_path, get_project_path};
use crate::setup::{
    Preload, build_host, build_host_tool, compile_program, compute_relative_distance, generate_model, get_source_tree,
    get_total, run_logits_program,
};
use std::process::Command;
use ternel::Isa;

/// The generated models, as `(shape, format)`.
const MODELS: [(&str, &str); 3] = [("small", "q2_0"), ("bonsai2-small", "q2_0"), ("maple-small", "tq2_0")];
/// The bound on the relative distance between Ternel's logits and the host's, as docs/results.md states it. Activations
/// are quantized to 8 bits before each matmul, which amplifies a difference in the last bit to a few percent.
const MAX_HOST_DISTANCE: f64 = 0.06;
/// The reason that is logged when an op fails validation. One test requires it, so its absence elsewhere is meaningful.
const VALIDATION_FAILURE: &str = "the host's result differs";

fn get_fastest_isa() -> Isa {
    Isa::supported().last().unwrap()
}

#[test]
fn random_graphs_are_invariant_to_fusion_graph_splits_and_host() {
    let run_graphs = |host_name: &str, mode: &str, isa: Isa| {
        let mut command = Command::new(compile_program("layer_ops", host_name, &[]));
        command.arg(mode).with_ternel().env("TERNEL_ISA", isa.name()).env("OMP_WAIT_POLICY", "passive");
        let output = command.assert_success();
        assert_contains(&output.stderr, "total declined: 0");
        (get_total(&output, "barriers"), get_total(&output, "layer ops"), output.stdout)
    };
    let (unfused_barriers, op_count, expected) = run_graphs("current", "single", get_fastest_isa());
    let (fused_barriers, _, actual) = run_graphs("current", "whole", get_fastest_isa());
    assert_eq!(actual, expected);
    assert!(expected.lines().count() == 60 && op_count > 10_000, "{op_count} layer ops");
    assert!(2 * fused_barriers < unfused_barriers, "{fused_barriers} barriers with fusion, {unfused_barriers} without");
    assert_eq!(run_graphs("current", "sliced", Isa::Avx2).2, expected);
    for host_name in ["scalar", "hidden-symbols"] {
        assert_eq!(run_graphs(host_name, "whole", get_fastest_isa()).2, expected, "{host_name}");
    }
}

#[test]
fn results_are_finite_wherever_the_hosts_are() {
    // ggml's quantizer turns a NaN in the query into an arbitrary integer. Ternel propagates it.
    const NAN_DROPPED_BY_HOST: &str = "attention_q8_0 source=0 value=nan";
    let mut command = Command::new(compile_program("non_finite", "current", &[]));
    let host_output = command.env("OMP_WAIT_POLICY", "passive").assert_success();
    let ternel_output = command.with_ternel().assert_success();
    let case_count = host_output.stdout.lines().count();
    assert!(case_count > 500 && ternel_output.stdout.lines().count() == case_count);
    // Ternel must have computed every case.
    assert_eq!(get_total(&ternel_output, "attention") + get_total(&ternel_output, "layer ops"), case_count as u64);

    let find_failure = |(host_line, ternel_line): (&str, &str)| {
        let (case, host_flags) = host_line.split_once(": ").unwrap();
        let ternel_flags = ternel_line.strip_prefix(&format!("{case}: ")).unwrap();
        let has_failure = host_flags.chars().zip(ternel_flags.chars()).any(|flags| flags == ('1', '0'));
        (has_failure && case != NAN_DROPPED_BY_HOST).then(|| case.to_owned())
    };
    let failures: Vec<_> =
        host_output.stdout.lines().zip(ternel_output.stdout.lines()).filter_map(find_failure).collect();
    assert_eq!(failures, [""; 0], "these cases are finite only without Ternel");
}

#[test]
fn logits_are_invariant_to_threads_batch_size_isa_graph_splits_and_sequence_count() {
    for (shape, format) in MODELS {
        let model = generate_model(shape, format);
        for cache in ["cache=f16", "cache=q8_0"] {
            let base_options = ["prompt=150", "decode=8", cache];
            let compute_logits = |isa: Isa, options: &[&str]| {
                let options = [&base_options, options].concat();
                let (values, output) = run_logits_program("current", &model, &options, |command| {
                    command.with_ternel().env("TERNEL_ISA", isa.name())
                });
                // For snapshots, this host computes the order of their slots with an ARANGE and a cast to I32.
                let has_slot_order = shape == "bonsai2-small" && options.contains(&"snapshots=2");
                let expected_count = if has_slot_order { get_total(&output, "host ops") / 2 } else { 0 };
                assert!(get_total(&output, "attention") > 0, "{}", output.stderr);
                assert_eq!(get_total(&output, "declined"), expected_count, "{}", output.stderr);
                values
            };
            let expected = compute_logits(get_fastest_isa(), &[]);
            // Maple's output head is Q4_K, and the host's rounding of it depends on the batch size.
            let tolerance = if shape == "maple-small" { 1e-6 } else { 0.0 };
            for options in [
                &["threads=1"][..],
                &["threads=5", "batch=37"],
                &["batch=1"],
                &["step=4"],
                &["sequences=3"],
                &["slice=7"],
                &["snapshots=2", "step=2"],
                &["abort=9"],
            ] {
                let actual = compute_logits(get_fastest_isa(), options);
                assert!(compute_relative_distance(&actual, &expected) <= tolerance, "{shape} {cache} {options:?}");
            }
            for isa in Isa::supported().filter(|&isa| isa > Isa::Portable || shape == "small") {
                assert!(compute_logits(isa, &[]) == expected, "{shape} {cache} {isa}");
            }
            let host_distance = compute_relative_distance(
                &run_logits_program("current", &model, &base_options, |command| command).0,
                &expected,
            );
            println!("{shape} {cache}: distance from the host's logits {host_distance:.4}");
            assert!(host_distance < MAX_HOST_DISTANCE, "{shape} {cache}: {host_distance}");
        }
    }
}

#[test]
fn lora_is_applied_and_is_invariant_to_fusion() {
    let (model, lora) = (
        generate_model("bonsai2-small", "q2_0"),
        format!("lora={}", generate_model("bonsai2-small", "lora").display()),
    );
    let compute_logits = |options: &[&str]| run_logits_program("current", &model, options, Command::with_ternel).0;
    let (ternel_logits, host_logits) =
        (compute_logits(&[&lora]), run_logits_program("current", &model, &[&lora], |command| command).0);
    assert!(ternel_logits == compute_logits(&[&lora, "slice=1"]));
    assert!(compute_relative_distance(&ternel_logits, &host_logits) < MAX_HOST_DISTANCE);
    assert!(compute_relative_distance(&ternel_logits, &compute_logits(&[])) > 0.1, "the LoRA has no effect");
}

#[test]
fn decode_step_has_at_most_two_fifths_of_the_hosts_barriers() {
    for (shape, format) in MODELS {
        let count_barriers = |decode_option: &str| {
            let output = run_logits_program(
                "current",
                &generate_model(shape, format),
                &["prompt=1", decode_option],
                Command::with_ternel,
            )
            .1;
            let matmul_count = get_total(&output, &format!("{} matmuls", format.to_uppercase()));
            // ggml has a barrier after each node, and another inside each matmul.
            [
                get_total(&output, "barriers"),
                2 * matmul_count + get_total(&output, "attention") + get_total(&output, "layer ops"),
            ]
        };
        let (one_step, two_steps) = (count_barriers("decode=1"), count_barriers("decode=2"));
        let [ternel_barriers, host_barriers] = [0, 1].map(|index| two_steps[index] - one_step[index]);
        assert!(
            5 * ternel_barriers <= 2 * host_barriers,
            "{shape}: {ternel_barriers} barriers, {host_barriers} in the host"
        );
    }
}

/// Runs SmolLM2 in F16 on real text. The reference is the host with an F32 cache and without flash attention.
#[test]
fn logit_error_on_trained_weights_is_comparable_to_the_hosts() {
    let model = generate_model("smollm2", "f16");
    let text = format!("text={}", get_source_tree("current").join("README.md").display());
    // Both errors include the rounding of the F16 cache, so which one is smaller varies with the text.
    let max_error_ratio = 1.5;
    for host_name in ["scalar", "current"] {
        for prompt in ["prompt=100", "prompt=300", "prompt=700"] {
            let compute_logits = |options: &[&str], enabled_ops: &str| {
                let options = [&[&text, prompt, "decode=40", "all=0"], options].concat();
                run_logits_program(host_name, &model, &options, |command| {
                    command.with_ternel().env("TERNEL_USE", enabled_ops)
                })
                .0
            };
            let reference = compute_logits(&["cache=f32", "flash=0"], "none");
            let [host_error, ternel_error] = ["none", "all"]
                .map(|enabled_ops| compute_relative_distance(&compute_logits(&[], enabled_ops), &reference));
            let summary = format!("{host_name} {prompt}: {host_error:.2e} without Ternel, {ternel_error:.2e} with it");
            println!("{summary}");
            assert!(ternel_error > 0.0 && ternel_error != host_error, "Ternel had no effect; {summary}");
            assert!(ternel_error <= max_error_ratio * host_error, "{summary}");
        }
    }
}

#[test]
fn op_with_altered_semantics_falls_back_and_is_logged_once() {
    let run_altered_host = |format: &str, enabled_ops: &str| {
        let backends = format!("backends={}", build_host("altered-ops").display());
        run_logits_program("scalar", &generate_model("small", format), &[&backends], |command| {
            command.with_ternel().env("TERNEL_USE", enabled_ops)
        })
    };
    let (actual, output) = run_altered_host("tq2_0", "matmul");
    assert!(actual == run_altered_host("tq2_0", "none").0 && get_total(&output, "TQ2_0 matmuls") == 0);
    let message = format!("leaving MUL_MAT of TQ2_0 to ggml: {VALIDATION_FAILURE}");
    assert_eq!(output.stderr.matches(&message).count(), 1, "{}", output.stderr);

    // Unless Ternel blocks it, this host repacks Q2_0, and the matmuls fall back.
    let (actual, output) = run_altered_host("q2_0", "all");
    assert!(compute_relative_distance(&actual, &run_altered_host("q2_0", "none").0) < MAX_HOST_DISTANCE);
    assert!(get_total(&output, "Q2_0 matmuls") > 100 && get_total(&output, "layer ops") > 100, "{}", output.stderr);
    let counts = ["ternel: leaving", "leaving RMS_NORM of F32"].map(|text| output.stderr.matches(text).count());
    assert_eq!(counts, [1, 1], "{}", output.stderr);
}

#[test]
fn repacking_is_blocked_only_for_ternary_weights() {
    let query_repacking = |enabled_ops: &str| {
        let mut command = Command::new(compile_program("graph_ops", "altered-ops", &[]));
        command.args(["ask", "q2_0", "q4_0"]).preload(&get_library_path("so")).env("TERNEL_USE", enabled_ops);
        command.assert_success().stdout
    };
    assert_eq!([query_repacking("none"), query_repacking("all")], ["q2_0 1\nq4_0 1\n", "q2_0 0\nq4_0 1\n"]);
}

#[test]
fn llama_imatrix_collects_the_same_activations() {
    let directory = create_temp_directory();
    let collect_imatrix = |enabled_ops: &str| {
        let mut command = Command::new(build_host_tool("scalar", "llama-imatrix"));
        command.arg("-m").arg(generate_model("smollm2", "q2_0")).arg("-f").arg(get_project_path("LICENSE"));
        command.args(["-c", "32", "--chunks", "1", "-t", "2", "-o", "out.gguf"]).current_dir(&directory);
        let output = command.with_ternel().env("TERNEL_USE", enabled_ops).assert_success();
        (std::fs::read(directory.path().join("out.gguf")).unwrap(), output)
    };
    let (actual, output) = collect_imatrix("matmul");
    assert!(actual == collect_imatrix("none").0 && get_total(&output, "Q2_0 matmuls") >= 200);
    assert!(get_total(&collect_imatrix("all").1, "attention") >= 30);
}

/// Runs the cases of `ops` that match the regex `parameters`. Ternel must count more than 10 under `category`.
fn run_backend_op_tests(host_name: &str, ops: &str, parameters: &str, category: &str) {
    let mut command = Command::new(build_host_tool(host_name, "test-backend-ops"));
    let output = command.args(["-b", "CPU", "-o", ops, "-p", parameters]).with_ternel().assert_success();
    assert!(
        get_total(&output, category) > 10 && !output.stderr.contains(VALIDATION_FAILURE),
        "{ops}: {}",
        output.stderr
    );
}

const LAYER_OPS: &str = "ADD,MUL,DIV,SCALE,CLAMP,SIGMOID,SILU,SOFTPLUS,SWIGLU,SWIGLU_CLAMP,RMS_NORM,L2_NORM,SOFT_MAX,SUM_ROWS,\
    ARGSORT,ROPE,CPY,CONT,CONCAT,GET_ROWS,SET_ROWS,SSM_CONV";

#[test]
fn test_backend_ops_passes_for_attention_and_layer_ops() {
    run_backend_op_tests("scalar", "FLASH_ATTN_EXT", "hsk=(64|72),.*kv=(113|512),nb=(1|3|35),", "attention");
    run_backend_op_tests("scalar", "GATED_DELTA_NET,MUL_MAT_HADAMARD", "", "layer ops");
    run_backend_op_tests("scalar", "MUL_MAT", "type_a=(f32|f16|bf16),type_b=f32,m=16,", "layer ops");
    run_backend_op_tests("scalar", LAYER_OPS, r"^type(_src)?=f32,(?!.*\[[^\]]*\d{4})", "layer ops");
}

#[test]
#[ignore = "takes ten minutes; `make test-full` runs it"]
fn test_backend_ops_passes_all_cases_in_the_current_host() {
    let host_name = crate::setup::get_host_name(ternel::Engine::default().isa());
    run_backend_op_tests(&host_name, "FLASH_ATTN_EXT", "", "attention");
    run_backend_op_tests(&host_name, &format!("{LAYER_OPS},GATED_DELTA_NET,MUL_MAT_HADAMARD"), "f32", "layer ops");
}
