//! The C harness, and the header and the patch against ggml's source.

use crate::common::{
    Run, assert_contains, compile_with_library, create_compiler_command, create_temp_directory, get_project_path,
};
use crate::setup::{Preload, build_host, get_source_tree};
use std::path::Path;
use std::process::Command;

#[test]
fn every_isa_matches_the_generic_c_bit_for_bit() {
    let directory = create_temp_directory();
    let [shared_harness, static_harness] =
        ["so", "a"].map(|extension| compile_with_library("c_tests/harness.c", extension, directory.path()));
    let mut runs = vec![(Command::new(&static_harness), "current")];
    for isa in ternel::Isa::supported().filter(|&isa| isa <= ternel::Isa::Avx2) {
        let mut command = Command::new(&shared_harness);
        // Preloaded too, which must not turn the oracle into Ternel.
        command.with_ternel().env("TERNEL_ISA", isa.name());
        runs.push((command, "scalar"));
    }
    for (mut command, name) in runs {
        let output = command.arg(build_host(name)).arg("20270102").assert_success();
        println!("{}", output.stdout);
        assert_eq!(output.stdout.matches("200000 cases, 0 differ").count(), 4);
        assert!(!output.stdout.contains("differently"));
        assert_contains(&output.stdout, "pq2_0  is not in this host\nptq1_0 is not in this host");
    }
}

#[test]
fn a_host_without_fused_multiply_add_is_reported_and_passes() {
    let directory = create_temp_directory();
    let harness = compile_with_library("c_tests/harness.c", "so", directory.path());
    assert_contains(
        &Command::new(&harness).arg(build_host("hidden-symbols")).arg("1").assert_success().stdout,
        "does not fuse multiply-adds",
    );
    let output = Command::new(&harness).arg(directory.path()).run_unchecked();
    assert!(!output.status.success());
    assert_contains(&output.stderr, "found no libggml-cpu");
}

#[test]
fn pq2_0_and_ptq1_0_are_compared_in_a_host_that_has_them() {
    let directory = create_temp_directory();
    let harness = compile_with_library("c_tests/harness.c", "so", directory.path());
    let report = Command::new(harness).arg(build_host("fork")).arg("1").assert_success().stdout;
    for pairing in ["pq2_0  x q8_K", "pq2_0  x q8_0", "ptq1_0 x q8_0"] {
        assert_contains(&report, &format!("{pairing} dot: 200000 cases, 0 differ"));
    }
    assert!(!report.contains("differently"), "{report}");
}

/// Returns a CMake project that holds a patched copy of a package's ggml.
fn create_patched_project(package: &str) -> tempfile::TempDir {
    let project = create_temp_directory();
    Command::new("cp").arg("-r").arg(get_source_tree(package).join("ggml")).arg(project.path()).assert_success();
    let cmake_lists = "cmake_minimum_required(VERSION 3.14)\nproject(t C CXX)\nadd_subdirectory(ggml)";
    std::fs::write(project.path().join("CMakeLists.txt"), cmake_lists).unwrap();
    Command::new("git").args(["init", "-q"]).current_dir(&project).assert_success();
    let patch = get_project_path("patches/llama.cpp-ternel.patch");
    Command::new("git").arg("apply").arg(patch).current_dir(&project).assert_success();
    project
}

/// Configures `project` with `options`, and returns its build.ninja.
fn generate_build_rules(project: &Path, options: &[&str]) -> String {
    Command::new("cmake").args(["-G", "Ninja", "-B", "build"]).args(options).current_dir(project).assert_success();
    std::fs::read_to_string(project.join("build/build.ninja")).unwrap()
}

#[test]
fn a_patched_cross_build_passes_its_target_to_cargo() {
    let ternel_directory = format!("-DGGML_TERNEL_DIR={}", get_project_path("").display());
    let options =
        ["-DGGML_TERNEL=ON", &ternel_directory, "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=AMD64"];
    let rules = generate_build_rules(create_patched_project("scalar").path(), &options);
    assert_contains(&rules, "--target x86_64-unknown-linux-gnu");
}

#[test]
fn header_matches_ggml_and_patch_applies_in_every_tree() {
    for package in ["earlier", "v0.5.0", "scalar", "v0.9.0", "current"] {
        let ggml = get_source_tree(package).join("ggml");
        for (is_cpp, language) in [(false, ["-xc", "-std=c11"]), (true, ["-xc++", "-std=c++17"])] {
            let mut command = create_compiler_command(is_cpp);
            command.arg("-isystem").arg(ggml.join("include")).arg("-isystem").arg(ggml.join("src"));
            command.arg("-fsyntax-only").args(language).arg(get_project_path("c_tests/layout.c")).assert_success();
        }
        let rules = generate_build_rules(create_patched_project(package).path(), &[]);
        assert!(
            rules.contains("ggml-cpu.c") && !rules.contains("GGML_USE_TERNEL") && !rules.contains("libternel"),
            "GGML_TERNEL must be off by default"
        );
    }
}
