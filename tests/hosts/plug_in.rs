//! The plug-in, and the commands that install and remove it.

use crate::command::ternel;
use crate::common::{Run, assert_contains, create_temp_directory, get_library_path};
use crate::graphs::{CASES, assert_took_all, graph_ops, oracle};
use crate::setup::{Preload, build_host, compile_program, copy_host, generate_model, get_total, run_logits_program};
use std::path::Path;
use std::process::Command;

const PLUG_IN: &str = "libggml-cpu-ternel.so";

fn list_files(directory: &Path) -> String {
    Command::new("sh").args(["-c", "ls -A; cksum *.so"]).current_dir(directory).assert_success().stdout
}

#[test]
fn enable_and_disable_can_be_repeated_and_touch_one_file() {
    for name in ["v0.5.0-linux", "v0.9.0-linux", "scalar"] {
        let (directory, small) = (create_temp_directory(), generate_model("small", "q2_0"));
        let release = copy_host(name, directory.path());
        let (before, backends) = (list_files(&release), format!("backends={}", release.display()));
        for _ in 0..2 {
            assert_contains(&ternel("enable").arg(directory.path()).assert_success().stdout, "Enabled");
        }
        assert_eq!(
            list_files(&release).lines().filter(|line| !line.ends_with(PLUG_IN)).collect::<Vec<_>>(),
            before.lines().collect::<Vec<_>>()
        );
        let (actual, output) = run_logits_program(name, &small, &[&backends], |command| command.env("TERNEL_LOG", "2"));
        let (expected, preloaded) = run_logits_program(name, &small, &[], Command::with_ternel);
        assert!(actual == expected && get_total(&output, "barriers") == get_total(&preloaded, "barriers"), "{name}");
        // With both, each op is computed once.
        let (actual, both) = run_logits_program(name, &small, &[&backends], Command::with_ternel);
        assert!(
            actual == expected && get_total(&both, "Q2_0 matmuls") == get_total(&output, "Q2_0 matmuls"),
            "{name}: {}",
            both.stderr
        );
        let (off, output) = run_logits_program(name, &small, &[&backends], |command| command.env("TERNEL_USE", "none"));
        assert!(off == run_logits_program(name, &small, &[], |command| command).0 && output.stderr.is_empty());
        for outcome in ["removed", "already"] {
            assert_contains(&ternel("disable").arg(&release).assert_success().stdout, outcome);
        }
        assert_eq!(list_files(&release), before);
    }
}

#[test]
fn a_newer_release_unpacked_over_the_directory_keeps_working() {
    let directory = create_temp_directory();
    let release = copy_host("v0.5.0-linux", directory.path());
    std::fs::copy(get_library_path("so"), release.join(PLUG_IN)).unwrap();
    Command::new("cp").arg("-rT").arg(build_host("v0.9.0-linux")).arg(&release).assert_success();
    let output =
        graph_ops("v0.9.0-linux", "plain", &["q2_0"]).env("BACKENDS", &release).env("TERNEL_LOG", "2").assert_success();
    assert_eq!(output.stdout, oracle("scalar", "plain", &["q2_0"]));
    assert_took_all(&output, &["q2_0"], CASES);
}

#[test]
fn the_plug_in_falls_back_in_an_unsupported_host() {
    let directory = create_temp_directory();
    let release = copy_host("v0.5.0-linux", directory.path());
    // The libraries then lack a function that Ternel needs. The new name has the same length and GNU hash.
    Command::new("sh")
        .args(["-c", "sed -i s/ggml_backend_cpu_set_use_ref/ggml_backend_cpu_set_use_rfE/g libggml-cpu-*"])
        .current_dir(&release)
        .assert_success();
    let before = list_files(&release);
    assert_contains(&ternel("enable").arg(&release).run_unchecked().stderr, "too old");
    assert_eq!(list_files(&release), before);
    std::fs::copy(get_library_path("so"), release.join(PLUG_IN)).unwrap();
    let output = graph_ops("v0.5.0-linux", "ragged", &["q1_0"]).env("BACKENDS", &release).assert_success();
    assert_eq!(output.stdout, graph_ops("v0.5.0-linux", "ragged", &["q1_0"]).assert_success().stdout);
    assert_contains(&output.stderr, "leaving everything to ggml");
}

#[test]
fn enable_names_the_cause_when_it_refuses() {
    assert_contains(
        &ternel("enable").arg(build_host("current")).run_unchecked().stderr,
        "loads no plug-ins; start it with `ternel run`",
    );
    assert_contains(&ternel("enable").arg(build_host("static")).run_unchecked().stderr, "patch");
    let script = r#"mount --bind -o ro "$1" "$1" && "$0" enable "$1""#;
    let output = Command::new("unshare")
        .args(["--map-root-user", "--mount", "sh", "-c", script, env!("CARGO_BIN_EXE_ternel")])
        .arg(build_host("v0.5.0-linux"))
        .run_unchecked();
    assert_contains(&output.stderr, "read-only");
}

#[test]
fn a_plug_in_in_the_working_directory_serves_only_its_own_ggml() {
    let [own, other, programs] = [(); 3].map(|()| create_temp_directory());
    let [own, other] = [&own, &other].map(|directory| copy_host("scalar", directory.path()));
    std::fs::copy(get_library_path("so"), other.join(PLUG_IN)).unwrap();
    let run_from = |program_directory: &Path, library_directory: &Path| {
        let copy = program_directory.join("default_backends");
        Command::new("cp").arg(compile_program("default_backends", "scalar", &[])).arg(&copy).assert_success();
        Command::new(copy).current_dir(&other).env("LD_LIBRARY_PATH", library_directory).assert_success()
    };
    let foreign = run_from(&own, &own);
    assert!(Path::new(foreign.stdout.trim_end()).starts_with(&own), "{}", foreign.stdout);
    assert_contains(&foreign.stderr, "belongs to another ggml");
    // A program that is elsewhere, but links the plug-in's ggml.
    let native = run_from(programs.path(), &other);
    assert!(Path::new(native.stdout.trim_end()).starts_with(&other), "{}", native.stdout);
    assert!(!native.stderr.contains("ternel:"), "{}", native.stderr);
}

#[test]
fn the_plug_in_skips_a_variant_with_an_unresolved_symbol() {
    let directory = create_temp_directory();
    let release = copy_host("scalar", directory.path());
    let variant =
        compile_program("default_backends", "scalar", &["-DUNRESOLVED_VARIANT", "-shared", "-fPIC", "-Wl,-z,lazy"]);
    std::fs::copy(variant, release.join("libggml-cpu-stale.so")).unwrap();
    std::fs::copy(get_library_path("so"), release.join(PLUG_IN)).unwrap();
    let output =
        graph_ops("scalar", "light", &["q2_0"]).env("BACKENDS", &release).env("TERNEL_LOG", "2").assert_success();
    assert_took_all(&output, &["q2_0"], CASES);
}
