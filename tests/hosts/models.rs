//! Whole models in llama.cpp and its Python binding.

use crate::common::{Run, assert_contains, get_library_path, get_project_path};
use crate::setup::{
    MAINLINE_FORMATS, Preload, build_host_tool, create_python_command, generate_model, get_op_counts, get_total,
    run_logits_program,
};
use std::process::Command;

fn preload_matmuls_only(command: &mut Command) -> &mut Command {
    command.with_ternel().env("TERNEL_USE", "dot,matmul")
}

#[test]
fn smollm2_has_the_scalar_hosts_logits_by_matmul_and_by_dot() {
    let model = generate_model("smollm2", "q2_0");
    let (expected, _) = run_logits_program("scalar", &model, &[], |command| command);
    let (actual, output) = run_logits_program("scalar", &model, &[], preload_matmuls_only);
    assert!(actual == expected && matches!(get_op_counts(&output, "q2_0"), (1000.., 0)), "{}", output.stderr);
    let (actual, output) =
        run_logits_program("scalar", &model, &[], |command| command.with_ternel().env("TERNEL_USE", "dot"));
    assert!(actual == expected && matches!(get_op_counts(&output, "q2_0"), (0, 1_000_000..)), "{}", output.stderr);
}

#[test]
fn a_mixture_of_experts_matches_the_generic_dots_in_built_and_published_hosts() {
    for host in ["scalar", "v0.5.0-linux", "v0.9.0-linux"] {
        let (actual, output) = run_logits_program(host, &generate_model("moe", "q2_0"), &[], preload_matmuls_only);
        assert!(
            actual == run_logits_program(host, &generate_model("moe", "q2_0"), &[], Command::with_generic_dots).0,
            "{host}"
        );
        assert!(matches!(get_op_counts(&output, "q2_0"), (100.., 0)), "{}", output.stderr);
    }
}

#[test]
fn each_format_has_the_logits_of_the_generic_dots() {
    for format in MAINLINE_FORMATS {
        let model = generate_model("small", format);
        let (actual, output) = run_logits_program("scalar", &model, &[], preload_matmuls_only);
        assert!(actual == run_logits_program("scalar", &model, &[], Command::with_generic_dots).0, "{format}");
        assert!(matches!(get_op_counts(&output, format), (100.., 0)), "{}", output.stderr);
    }
}

#[test]
fn logits_are_invariant_to_the_host_when_ternel_computes_every_op() {
    let compute_logits =
        |host: &str| run_logits_program(host, &generate_model("small", "q2_0"), &[], Command::with_ternel).0;
    let expected = compute_logits("scalar");
    for host in ["current", "v0.5.0-linux", "v0.9.0-linux"] {
        assert!(compute_logits(host) == expected, "{host}");
    }
}

#[test]
fn llama_cpp_python_uses_ternel_by_preload_and_by_ctypes() {
    let model = generate_model("smollm2", "q2_0");
    let script = || {
        let mut command = create_python_command("from_python.py");
        command.arg("llama").arg(&model).env("TERNEL_LOG", "2").env("TERNEL_USE", "matmul");
        command
    };
    let expected = script().assert_success().stdout;
    for output in [script().with_ternel().assert_success(), script().arg(get_library_path("so")).assert_success()] {
        assert_eq!(output.stdout, expected);
        assert!(matches!(get_op_counts(&output, "q2_0"), (100.., 0)), "{}", output.stderr);
    }
}

#[test]
fn accepted_and_rejected_drafts_give_the_logits_of_plain_decoding() {
    for name in ["small", "bonsai2-small"] {
        let compute_logits = |options: &[&str]| {
            run_logits_program(
                "current",
                &generate_model(name, "q2_0"),
                &[&["decode=13"], options].concat(),
                Command::with_ternel,
            )
            .0
        };
        let expected = compute_logits(&[]);
        for acceptance in ["accept=3", "accept=0", "accept=cycle"] {
            assert!(compute_logits(&["draft=3", acceptance]) == expected, "{name} {acceptance}");
        }
    }
}

#[test]
#[ignore = "repeats the model tests through a script; `make test-full` runs it"]
fn the_script_for_new_releases_passes_on_the_directory_of_a_finished_build() {
    let directory = build_host_tool("current", "llama").with_file_name("");
    let report = create_python_command("check_host.py")
        .arg(directory)
        .env("TERNEL_LIBRARY", get_library_path("so"))
        .assert_success()
        .stdout;
    for line in
        ["ok     bonsai2.5-small Q2_0: same logits", "ok     bitnet-small TQ2_0", "absent bonsai2-small-g128 PQ2_0"]
    {
        assert_contains(&report, line);
    }
}

#[test]
#[ignore = "runs over a hundred models; `make test-full` runs it"]
fn every_llama_cpp_architecture_matches_the_bare_host() {
    println!(
        "{}",
        create_python_command("check_architectures.py")
            .env("TERNEL_LIBRARY", get_library_path("so"))
            .assert_success()
            .stdout
    );
}

#[test]
#[ignore = "installs conda-forge's llama.cpp; `make test-full` runs it"]
fn conda_forges_build_keeps_ternary_prompts_from_blas_and_passes_check() {
    let prefix = crate::setup::build_host("conda-9222");
    let count_matmuls = |tokens: &str| {
        let mut command = Command::new(prefix.join("llama-bench"));
        command.arg("-m").arg(generate_model("small", "q1_0")).args(["-p", tokens, "-n", "0", "-r", "1", "-t", "2"]);
        get_total(&command.with_ternel().assert_success(), "Q1_0 matmuls")
    };
    assert!(count_matmuls("128") == count_matmuls("16") && count_matmuls("16") > 20);
    assert_contains(
        &Command::new(env!("CARGO_BIN_EXE_ternel"))
            .arg("check")
            .arg(prefix.join("llama-bench"))
            .assert_success()
            .stdout,
        "OK",
    );
}

#[test]
#[ignore = "runs a 1.7B model on scalar C; `make test-full` runs it"]
fn the_demo_ends_with_identical_logits() {
    // The `build` target is skipped, since it would replace the library that other tests are using.
    let output =
        Command::new("make").args(["--old-file=build", "demo"]).current_dir(get_project_path("")).assert_success();
    assert_contains(&output.stdout, "dot,matmul: identical");
}
