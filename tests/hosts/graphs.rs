//! Whole ops through ggml's graph API, by every integration method.

use crate::common::{CommandOutput, Run, assert_contains, get_library_path};
use crate::setup::{
    MAINLINE_FORMATS, Preload, build_host, build_host_tool, compile_program, create_python_command, get_op_counts,
};
use std::process::Command;

pub const CASES: u64 = 48;

pub fn graph_ops(host: &str, mode: &str, types: &[&str]) -> Command {
    let mut command = Command::new(compile_program("graph_ops", host, &[]));
    // Up to 64 threads on few cores must not spin.
    command.arg(mode).args(types).env("OMP_WAIT_POLICY", "passive").env("OMP_STACKSIZE", "128K");
    command
}

/// The results of the host's generic C.
pub fn oracle(host: &str, mode: &str, types: &[&str]) -> String {
    let out = graph_ops(host, mode, types).with_generic_dots().assert_success().stdout;
    assert_eq!(out.lines().count(), CASES as usize * types.len());
    out
}

#[track_caller]
pub fn assert_took_all(output: &CommandOutput, formats: &[&str], ops: u64) {
    formats
        .iter()
        .for_each(|format| assert_eq!(get_op_counts(output, format), (ops, 0), "{format}: {}", output.stderr));
    assert_contains(&output.stderr, "total declined: 0");
}

#[test]
fn the_preload_computes_every_shape_in_both_hosts_on_every_isa() {
    for (name, mode) in [("scalar", "plain"), ("current", "skips")] {
        let expected = oracle(name, mode, &MAINLINE_FORMATS);
        for isa in ternel::Isa::supported() {
            let output =
                graph_ops(name, mode, &MAINLINE_FORMATS).with_ternel().env("TERNEL_ISA", isa.name()).assert_success();
            assert_eq!(output.stdout, expected);
            assert_took_all(&output, &MAINLINE_FORMATS, CASES);
            assert_eq!(
                output
                    .stderr
                    .matches(&format!("version {}, tier {isa}, computing Q2_0 matmuls", ternel::VERSION))
                    .count(),
                1
            );
        }
    }
}

#[test]
fn the_preload_works_in_hidden_symbol_debug_and_published_hosts() {
    let expected = oracle("scalar", "plain", &MAINLINE_FORMATS);
    for name in ["hidden-symbols", "debug", "v0.5.0-linux", "v0.9.0-linux"] {
        let output = graph_ops(name, "plain", &["q2_0", "q1_0"]).with_ternel().assert_success();
        assert!(expected.starts_with(&output.stdout), "{name}");
        assert_took_all(&output, &["q2_0", "q1_0"], CASES);
        // How a host rounds to Q8_K depends on its compiler.
        assert_took_all(&graph_ops(name, "plain", &["tq2_0"]).with_ternel().assert_success(), &["tq2_0"], CASES);
    }
}

#[test]
#[ignore = "builds a host for each VNNI ISA of this CPU; `make test-full` runs it"]
fn each_isa_gives_the_same_bits_in_a_host_built_for_it() {
    let expected = oracle("current", "skips", &MAINLINE_FORMATS);
    for isa in ternel::Isa::supported() {
        let output = graph_ops(&crate::setup::get_host_name(isa), "skips", &MAINLINE_FORMATS)
            .with_ternel()
            .env("TERNEL_ISA", isa.name())
            .assert_success();
        assert_eq!(output.stdout, expected, "{isa}");
        assert_took_all(&output, &MAINLINE_FORMATS, CASES);
    }
}

#[test]
fn linking_ahead_of_ggml_works_shared_and_static() {
    let expected = oracle("current", "plain", &["q2_0"]);
    let [shared, archive] = ["so", "a"].map(|extension| get_library_path(extension).to_str().unwrap().to_owned());
    for flags in [
        ["-Wl,--no-as-needed", &shared],
        ["-Wl,--no-as-needed,-u,ggml_graph_compute,--export-dynamic-symbol=ggml_*", &archive],
    ] {
        let mut command = Command::new(compile_program("graph_ops", "current", &flags));
        let output =
            command.args(["plain", "q2_0"]).env("OMP_WAIT_POLICY", "passive").env("TERNEL_LOG", "2").assert_success();
        assert_eq!(output.stdout, expected);
        assert_took_all(&output, &["q2_0"], CASES);
    }
}

#[test]
fn patched_builds_equal_the_unpatched_generic_path() {
    for (patched, unpatched, mode) in [("patched", "scalar", "plain"), ("patched-static", "current", "skips")] {
        let output = graph_ops(patched, mode, &MAINLINE_FORMATS).env("TERNEL_LOG", "2").assert_success();
        assert_eq!(output.stdout, oracle(unpatched, mode, &MAINLINE_FORMATS));
        assert_took_all(&output, &MAINLINE_FORMATS, CASES);
    }
    let output =
        graph_ops("patched", "plain", &["q2_0"]).env("TERNEL_LOG", "2").env("TERNEL_USE", "dot").assert_success();
    assert_eq!(output.stdout, oracle("scalar", "plain", &["q2_0"]));
    assert!(matches!(get_op_counts(&output, "q2_0"), (0, 1..)));
    let exports = Command::new("nm")
        .args(["-D", "--defined-only"])
        .arg(build_host("patched").join("libggml-cpu.so"))
        .assert_success()
        .stdout;
    assert!(!exports.contains(" ternel_") && !exports.contains("rust_"));
}

#[test]
fn the_forks_types_are_recognised_by_name_and_geometry() {
    for name in ["fork", "fork-old"] {
        let output = graph_ops(name, "plain", &["pq2_0", "ptq1_0"]).with_ternel().assert_success();
        assert_eq!(output.stdout, oracle(name, "plain", &["pq2_0", "ptq1_0"]));
        assert_took_all(&output, &["pq2_0", "ptq1_0"], CASES);
        let dots =
            graph_ops(name, "plain", &["pq2_0", "ptq1_0"]).with_ternel().env("TERNEL_USE", "dot").assert_success();
        assert_eq!(dots.stdout, output.stdout);
        assert!(matches!([get_op_counts(&dots, "pq2_0"), get_op_counts(&dots, "ptq1_0")], [(0, 1..), (0, 1..)]));
    }
    // Rows that are no whole Q8_K blocks take Q8_0, as in the older build.
    assert_eq!(
        graph_ops("fork", "ragged", &["pq2_0"]).with_ternel().assert_success().stdout,
        oracle("fork-old", "ragged", &["pq2_0"])
    );
}

#[test]
fn type_42_with_128_weights_is_never_misread() {
    let expected = graph_ops("fork-old", "plain", &["q2_0"]).assert_success().stdout;
    let output = graph_ops("fork-old", "plain", &["q2_0"]).with_ternel().assert_success();
    assert_eq!(output.stdout, expected);
    assert_took_all(&output, &["pq2_0"], CASES);
    let output = graph_ops("fork-old", "plain", &["q2_0"]).with_ternel().env("TERNEL_USE", "dot").assert_success();
    assert_eq!((&output.stdout, get_op_counts(&output, "q2_0")), (&expected, (0, 0)));
    assert_contains(&output.stderr, "blocks have another size");

    // Called from outside the host, with one row and with two, which only the host supports.
    let through_traits = |hosts: &[&str]| {
        create_python_command("from_python.py")
            .arg("traits")
            .args(hosts.iter().map(|name| build_host(name).join("libggml-cpu.so")))
            .with_ternel()
            .run_unchecked()
    };
    assert_eq!(through_traits(&["fork-old"]).stdout, "128.0\n128.0\n");
    assert_eq!(through_traits(&["scalar"]).stdout, "128.0\n128.0\n");
    let mixed = through_traits(&["current", "fork-old"]);
    assert_eq!(mixed.stdout, "128.0\n128.0\n");
    assert_contains(&mixed.stderr, "disagree on this type's blocks");
}

#[test]
fn other_types_are_unchanged_to_the_bit() {
    for (name, mode) in [("scalar", "repack"), ("current", "repack"), ("current", "plain"), ("patched", "repack")] {
        let output = graph_ops(name, mode, &["q4_0"]).with_ternel().assert_success();
        assert_eq!(output.stdout, graph_ops(name, mode, &["q4_0"]).env("TERNEL_USE", "none").assert_success().stdout);
        assert_contains(&output.stderr, "computing nothing; no ternary weights");
    }
}

#[test]
fn a_fallback_is_computed_by_the_host_and_logged_once() {
    let output = graph_ops("scalar", "precise", &["q2_0"]).with_ternel().env("TERNEL_USE", "matmul").assert_success();
    assert_eq!((&output.stdout, get_op_counts(&output, "q2_0")), (&oracle("scalar", "plain", &["q2_0"]), (0, 0)));
    assert_eq!(
        output.stderr.matches("leaving Q2_0 matmuls to ggml: the op has a source, a hint or a precision").count(),
        1
    );
    assert_contains(&output.stderr, "total declined: 48");
}

#[test]
fn a_hosts_simd_dot_product_is_not_replaced() {
    let types = ["q1_0", "tq1_0", "tq2_0"];
    let output = graph_ops("current", "ragged", &["q1_0"]).with_ternel().env("TERNEL_USE", "dot").assert_success();
    assert_eq!(output.stdout, graph_ops("current", "ragged", &["q1_0"]).assert_success().stdout);
    assert_contains(&output.stderr, "the host's own dot product is as fast");
    let output = graph_ops("scalar", "plain", &types).with_ternel().env("TERNEL_USE", "dot").assert_success();
    assert!(types.iter().all(|name| get_op_counts(&output, name) == (0, 0)));
}

#[test]
fn environment_variables_disable_logging_and_ops() {
    let quiet = graph_ops("scalar", "plain", &["q2_0"]).with_ternel().env("TERNEL_LOG", "0").assert_success();
    assert!(!quiet.stderr.contains("ternel:"));
    for word in ["None", "off", "0", "no", " FALSE"] {
        assert_eq!(
            graph_ops("current", "ragged", &["q1_0"]).with_ternel().env("TERNEL_USE", word).assert_success().stderr,
            "",
            "{word}"
        );
    }
    let listed =
        graph_ops("scalar", "plain", &["q2_0"]).with_ternel().env("TERNEL_USE", "Dot, matmul").assert_success();
    assert_took_all(&listed, &["q2_0"], CASES);
    let normal = graph_ops("scalar", "plain", &["q2_0"]).with_ternel().env_remove("TERNEL_LOG").assert_success();
    assert_eq!(normal.stderr.matches("ternel:").count(), 1);
}

#[test]
fn two_contexts_compute_at_once() {
    let output = graph_ops("scalar", "twice", &MAINLINE_FORMATS).with_ternel().assert_success();
    assert_eq!(output.stdout, oracle("scalar", "plain", &MAINLINE_FORMATS));
    assert_took_all(&output, &MAINLINE_FORMATS, 2 * CASES);
}

#[test]
fn two_hosts_share_a_process() {
    // They differ in their op numbers and in what type 42 means.
    let names = ["fork-old", "current"];
    let mut command = create_python_command("from_python.py");
    command.arg("hosts").args(names.map(|name| compile_program("graph_ops", name, &["-shared", "-fPIC"])));
    let output = command.with_ternel().env("OMP_WAIT_POLICY", "passive").assert_success();
    assert_eq!(output.stdout, names.map(|name| oracle(name, "plain", &["q2_0"])).concat().repeat(2));
    assert_took_all(&output, &["q2_0", "pq2_0"], 2 * CASES);
}

fn test_backend_ops(name: &str) {
    for op in ["MUL_MAT", "MUL_MAT_ID"] {
        let mut command = Command::new(build_host_tool(name, "test-backend-ops"));
        command.args(["-b", "CPU", "-o", op, "-p", "type_a=(q1_0|q2_0|tq1_0|tq2_0),"]);
        // With `matmul`, the reference runs on ggml's own dot products, which the counts confirm.
        let output = command.with_ternel().env("TERNEL_USE", "matmul").assert_success();
        assert!(
            MAINLINE_FORMATS.iter().all(|format| matches!(get_op_counts(&output, format), (1.., 0))),
            "{}",
            output.stderr
        );
        assert_contains(&output.stderr, "the host asked for its reference");
        assert_eq!(output.stderr.matches("ternel: leaving").count(), 1, "{}", output.stderr);
    }
}

#[test]
fn ggmls_own_tests_pass_in_the_scalar_host() {
    test_backend_ops("scalar");
}

#[test]
#[ignore = "builds a second host's tools; `make test-full` runs it"]
fn ggmls_own_tests_pass_in_the_current_host() {
    test_backend_ops(&crate::setup::get_host_name(ternel::Engine::default().isa()));
}

#[test]
fn float_weights_that_ternel_multiplies_are_not_repacked() {
    let query =
        |uses| graph_ops("altered-ops", "ask", &["f32"]).with_ternel().env("TERNEL_USE", uses).assert_success().stdout;
    assert_eq!([query("matmul"), query("all")], ["f32 1\n", "f32 0\n"]);
}
