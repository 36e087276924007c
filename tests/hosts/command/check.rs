//! `ternel check`, `enable` and `run` on each kind of host.

use super::{get_check_report, ternel};
use crate::common::{Run, assert_contains, create_compiler_command, create_temp_directory};
use crate::setup::{build_host, build_host_tool, compile_program};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

/// Compiles a CPU variant that has nothing but a score function with this body.
fn compile_stub_variant(path: &Path, score_body: &str) {
    let source =
        format!("int ggml_backend_score(void) {{ {score_body} }} void ggml_backend_cpu_set_use_ref(void) {{}}");
    std::fs::write(path.with_extension("c"), source).unwrap();
    create_compiler_command(false)
        .args(["-shared", "-fPIC"])
        .arg(path.with_extension("c"))
        .arg("-o")
        .arg(path)
        .assert_success();
}

#[test]
fn check_passes_working_hosts_given_by_directory_program_or_library() {
    let cases = [
        (build_host("scalar"), 4),
        (build_host_tool("scalar", "llama-server"), 4),
        (build_host("current").join("libggml-cpu.so"), 4),
        (build_host("fork"), 6),
        (build_host("fork-old"), 5),
        (build_host("patched"), 4),
        (build_host("hidden-symbols"), 4),
        (build_host("debug"), 4),
        (build_host("v0.5.0-linux"), 4),
    ];
    for (path, format_count) in cases {
        let report = get_check_report(&[&path]);
        let results = report["formats"].as_array().unwrap();
        assert!(report["ok"] == true && results.len() == format_count, "{report}");
        assert!(results.iter().all(|result| result["bits"] == "exact" && result["tier"].is_string()), "{report}");
    }
}

#[test]
fn check_finds_the_loaded_library_in_every_directory_layout() {
    let root = create_temp_directory();
    let (debian, scoped) = ("usr/lib/x86_64-linux-gnu", "app/node_modules/@node-llama-cpp");
    let script = format!(
        r#"mkdir -p {debian}/ggml/backends0 {scoped}/linux-arm64 {scoped}/linux-x64/bins old embedded
        cp "$1"/libggml-base.so* {debian} && cp "$1"/libggml-cpu-*.so {debian}/ggml/backends0 && cp -r "$1" {scoped}/linux-x64/bins/linux-x64
        cp "$2"/libggml-cpu-armv8.0_1.so {scoped}/linux-arm64 && cp -a "$3"/libggml*.so* old && cp "$1"/libggml-cpu-x64.so old/libggml-cpu.so.0.20.0
        c++ -shared -fopenmp -o embedded/koboldcpp.so $(find "$3"/../ggml/src/CMakeFiles/ggml-cpu.dir "$3"/../ggml/src/CMakeFiles/ggml-base.dir -name '*.o')"#
    );
    let hosts = ["v0.5.0-linux", "v0.9.0-arm", "current"].map(build_host);
    Command::new("sh").args(["-ec", &script, "sh"]).args(hosts).current_dir(&root).assert_success();
    for (path, expected_library) in [
        ("usr", "backends0/libggml-cpu-"),
        ("app", "linux-x64/libggml-cpu-"),
        ("old", "old/libggml-cpu.so\""),
        ("embedded/koboldcpp.so", "koboldcpp.so"),
    ] {
        let report = get_check_report(&[&root.path().join(path)]);
        assert_eq!(report["ok"], true, "{report}");
        assert_contains(&report["host"].to_string(), expected_library);
    }
    for (name, platform) in [("v0.9.0-arm", "for Linux on Arm"), ("v0.9.0-windows", "for Windows on x86-64")] {
        assert_contains(&ternel("check").arg(build_host(name)).run_unchecked().stderr, platform);
    }
}

#[test]
fn enable_and_check_handle_every_host_under_a_directory() {
    let root = create_temp_directory();
    let script = r#"mkdir a b; cp -a "$0"/libggml*.so* a; cp -a "$0"/libggml*.so* b"#;
    Command::new("sh").args(["-ec", script]).arg(build_host("scalar")).current_dir(&root).assert_success();
    let count_plug_ins =
        || ["a", "b"].iter().filter(|name| root.path().join(name).join("libggml-cpu-ternel.so").exists()).count();
    assert_eq!(ternel("enable").arg(root.path()).assert_success().stdout.matches("Enabled").count(), 2);
    assert_eq!(count_plug_ins(), 2);
    ternel("disable").arg(root.path()).assert_success();
    assert_eq!(count_plug_ins(), 0);

    // A broken host fails the command, and the others are still handled.
    std::fs::create_dir(root.path().join("ab")).unwrap();
    compile_stub_variant(&root.path().join("ab/libggml-cpu.so"), "__builtin_trap();");
    let output = ternel("enable").arg(root.path()).run_unchecked();
    assert_eq!((output.status.code(), count_plug_ins()), (Some(1), 2));
    assert_contains(&output.stderr, "/ab/");
    let report = get_check_report(&[root.path()]);
    assert_contains(&report["problem"].to_string(), "the host crashed");
    let other_hosts = report["other_hosts"].as_array().unwrap();
    assert_eq!(other_hosts.len(), 2);
    assert!(other_hosts.iter().all(|host| host["next_step"] == "it has the plug-in already"), "{report}");
}

#[test]
fn check_gives_the_bare_host_its_weights_in_its_repacking_buffer() {
    // Of the ternary types, this host repacks only Q2_0. With Ternel it must not, or the matmul would fall back.
    let report = get_check_report(&[&build_host("altered-ops")]);
    let results = report["formats"].as_array().unwrap();
    let repacked: Vec<_> = results.iter().filter(|result| result["host_repacks"] == true).collect();
    assert!(repacked.len() == 1 && repacked[0]["format"] == "Q2_0", "{report}");
    assert!(
        repacked[0]["host_bits"] != "wrong" && repacked[0]["bits"] == "exact" && repacked[0]["tier"].is_string(),
        "{report}"
    );
}

#[test]
fn check_explains_static_hosts() {
    for path in [compile_program("graph_ops", "static", &[]), build_host("static")] {
        let problem = get_check_report(&[&path])["problem"].to_string();
        assert_contains(&problem, "statically");
        assert_contains(&problem, "patch");
    }
    let report = get_check_report(&[&compile_program("graph_ops", "patched-static", &[])]);
    assert_contains(&report["notes"].to_string(), "has Ternel patched in");
}

#[test]
fn check_selects_the_variant_that_ggml_would_and_notes_gpu_backends() {
    let release = create_temp_directory();
    let get_path = |name: &str| release.path().join(name);
    std::fs::copy(build_host("scalar").join("libggml-cpu.so"), get_path("libggml-cpu-haswell.so")).unwrap();
    symlink(build_host("scalar").join("libggml-base.so"), get_path("libggml-base.so.0")).unwrap();
    compile_stub_variant(&get_path("libggml-cpu-x64.so"), "return 1;");
    compile_stub_variant(&get_path("libggml-cpu-zen9.so"), "return 0;");
    std::fs::write(get_path("libggml-cuda.so"), "").unwrap();
    let stdout = ternel("check").arg(release.path()).assert_success().stdout;
    ["libggml-cpu-haswell.so", "--device none", "OK"].iter().for_each(|part| assert_contains(&stdout, part));
}

#[test]
fn check_and_bench_report_the_fallback_for_an_unknown_tensor_layout() {
    // This host's `ggml_get_data` disagrees with the field that Ternel would read.
    let (directory, current) = (create_temp_directory(), build_host("current"));
    let (source, library) = (directory.path().join("moved.c"), directory.path().join("libggml-cpu.so"));
    std::fs::write(&source, "void *ggml_get_data(void *tensor) { return tensor; }").unwrap();
    let object_directory = current.join("../ggml/src/CMakeFiles/ggml-cpu.dir");
    let objects = Command::new("find").arg(object_directory).args(["-name", "*.o"]).assert_success().stdout;
    let mut link = create_compiler_command(true);
    link.args(["-shared", "-fopenmp", "-fPIC", "-w", "-xc"]).arg(source).arg("-xnone").args(objects.lines());
    link.arg(current.join("libggml-base.so")).arg(format!("-Wl,-rpath,{}", current.display()));
    link.arg("-o").arg(&library).assert_success();
    let report = get_check_report(&[&library]);
    assert_contains(&report["problem"].to_string(), "layout");
    let results = report["formats"].as_array().unwrap();
    assert_eq!(results.len(), 4);
    for result in results {
        assert!(result["bits"] != "wrong" && result["tier"].is_null() && result["prompt_ratio"].is_null(), "{report}");
    }
    let arguments = ["--in-cache", "--rounds=1", "--tokens=1", "--shapes=8x256"];
    let output = ternel("bench").arg(&library).args(arguments).run_unchecked();
    assert!(!output.status.success());
    assert_contains(&output.stderr, "computed no op");
}

#[test]
fn run_warns_only_for_an_unpatched_static_build() {
    let get_stderr = |host_name: &str| {
        let mut command = ternel("run");
        command.arg(compile_program("graph_ops", host_name, &[])).args(["plain", "tq2_0"]);
        command.env("OMP_WAIT_POLICY", "passive").assert_success().stderr
    };
    assert_contains(&get_stderr("static"), "will run without Ternel: it has ggml linked statically");
    for stderr in ["current", "patched-static"].map(get_stderr) {
        assert!(stderr.contains("computing TQ2_0 matmuls") && stderr.lines().count() == 1, "{stderr}");
    }
}
