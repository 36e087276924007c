//! `ternel status`, and the search for hosts, on libraries that have only the symbols that identify a host.

use crate::common::{Run, assert_contains, create_compiler_command, create_temp_directory};
use crate::gguf::{Q2_0, Tensor, encode_file};
use crate::support::{get_error, get_json_report, ternel};
use serde_json::{Value, json};
use std::path::Path;
use std::process::Command;

const PLUG_IN: &str = "libggml-cpu-ternel.so";
const OLD_CPU_SOURCE: &str = "void ggml_backend_init(void) {}";
const CPU_SOURCE: &str = "void ggml_backend_init(void) {} void ggml_backend_cpu_set_use_ref(void) {}";
const LOADER_SOURCE: &str = "void ggml_backend_load_all_from_path(void) {}";

/// Compiles a library that aborts any process that loads it.
fn compile_library(path: &Path, source: &str) {
    let source_file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    let constructor = "__attribute__((constructor)) static void trap(void) { __builtin_trap(); }";
    std::fs::write(&source_file, format!("{source}\n{constructor}\n")).unwrap();
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    create_compiler_command(false)
        .args(["-shared", "-fPIC"])
        .arg(source_file.path())
        .arg("-o")
        .arg(path)
        .assert_success();
}

fn create_release(directory: &Path, cpu_source: &str) {
    compile_library(&directory.join("libggml-cpu-haswell.so"), cpu_source);
    compile_library(&directory.join("libggml-base.so"), r#"const char *ggml_version(void) { return "1.2.3"; }"#);
    compile_library(&directory.join("libggml.so"), LOADER_SOURCE);
}

fn list_files(directory: &Path) -> String {
    Command::new("find").arg(directory).args(["-printf", "%p %s %T@\n"]).assert_success().stdout
}

#[test]
fn status_lists_each_location_with_a_name_that_disable_accepts() {
    let root = create_temp_directory();
    let get_path = |path: &str| root.path().join(path);
    let (lm_studio, python) = ("home/.lmstudio/extensions/backends/cpu-2.1", "venv/lib/python3.13/site-packages");
    for directory in [lm_studio, "prefix/lib/ollama", "work/my release/bin", "on_path"] {
        create_release(&get_path(directory), CPU_SOURCE);
    }
    create_release(&get_path("work/old"), OLD_CPU_SOURCE);
    compile_library(&get_path(python).join("llama_cpp/lib/libggml-cpu.so"), CPU_SOURCE);
    compile_library(&get_path("prefix/bin/ollama"), "");
    compile_library(&get_path("work/static/llama-cli"), r#"const char *file_name = "ggml-cpu/ggml-cpu.c";"#);
    std::fs::write(get_path("main.c"), "int main(void) { return 0; }\n").unwrap();
    let mut link = create_compiler_command(false);
    link.args(["main.c", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-Lon_path", "-lggml", "-oon_path/llama-server"]);
    link.current_dir(&root).assert_success();
    std::fs::write(get_path(lm_studio).join(PLUG_IN), "").unwrap();
    let search_path = std::env::join_paths([get_path("prefix/bin"), get_path("on_path"), "/usr/bin".into()]).unwrap();
    let create_command = |arguments: &[&str]| {
        let mut command = ternel(arguments);
        command.env("HOME", get_path("home")).env("VIRTUAL_ENV", get_path("venv")).env("PATH", &search_path);
        command.current_dir(get_path("work"));
        command
    };

    let files_before = list_files(root.path());
    let report = get_json_report(&mut create_command(&["status"]));
    assert_eq!((list_files(root.path()), &report["complete"]), (files_before, &json!(true)));
    let is_in_root = |host: &&Value| Path::new(host["path"].as_str().unwrap()).starts_with(&root);
    let hosts: Vec<_> = report["hosts"].as_array().unwrap().iter().filter(is_in_root).collect();
    let actual = hosts.iter().map(|host| json!([host["name"], host["ggml_version"], host["enabled"], host["command"]]));
    let expected = json!([
        ["lmstudio:cpu-2.1", "1.2.3", true, null],
        ["llama-server", "1.2.3", false, "ternel enable llama-server"],
        ["ollama", "1.2.3", false, "ternel enable ollama"],
        ["python:llama_cpp/lib", null, false, "ternel run python"],
        ["./my release/bin", "1.2.3", false, "ternel enable './my release/bin'"],
        ["./old", "1.2.3", false, null],
        ["./static/llama-cli", null, false, null],
    ]);
    assert_eq!(Value::from_iter(actual), expected);
    assert_contains(&hosts[5]["problem"].to_string(), "b9222");
    assert_contains(&hosts[6]["problem"].to_string(), "statically");
    assert_contains(&create_command(&["status"]).assert_success().stdout, "ternel enable ollama");
    for host in &hosts[..6] {
        let plug_in = Path::new(host["path"].as_str().unwrap()).join(PLUG_IN);
        std::fs::write(&plug_in, "").unwrap();
        create_command(&["disable", host["name"].as_str().unwrap()]).assert_success();
        assert!(!plug_in.exists(), "{host}");
    }
}

#[test]
fn disable_removes_every_plug_in_under_a_directory() {
    let root = create_temp_directory();
    let directories = ["a", "a/nested", "b/bin", "variants removed"].map(|name| root.path().join(name));
    directories[..3].iter().for_each(|directory| create_release(directory, CPU_SOURCE));
    std::fs::create_dir(&directories[3]).unwrap();
    std::os::unix::fs::symlink("..", root.path().join("b/cycle")).unwrap();
    directories.iter().for_each(|directory| std::fs::write(directory.join(PLUG_IN), "").unwrap());
    let stdout = ternel(&["disable"]).arg(root.path()).assert_success().stdout;
    assert_eq!((stdout.matches("Disabled: removed").count(), stdout.lines().count()), (4, 4), "{stdout}");
    assert!(!list_files(root.path()).contains(PLUG_IN));
    assert_contains(&get_error(ternel(&["bench"]).arg(root.path())), "contains 3 builds");
}

#[test]
fn check_and_enable_name_the_minimum_version_for_an_old_host() {
    let directory = create_temp_directory();
    compile_library(&directory.path().join("libggml-cpu.so"), "void ggml_graph_compute(void) {}");
    let error = get_error(ternel(&["enable"]).arg(directory.path()));
    let output = ternel(&["check", "--json"]).arg(directory.path()).run_unchecked();
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!(report["ok"], false);
    for advice in [error, report["next_step"].to_string(), report["problem"].to_string()] {
        assert!(advice.contains("b9222") && !advice.contains("ternel run"), "{advice}");
    }
}

#[test]
fn check_accepts_a_python_extension_that_exports_ggml() {
    let directory = create_temp_directory();
    let source = r#"extern int _Py_NoneStruct; int *none = &_Py_NoneStruct; const char *file_name = "ggml-cpu/ggml-cpu.c";
        const char *type_name = "q2_0"; void ggml_graph_compute(void) {} void ggml_backend_cpu_set_use_ref(void) {}"#;
    compile_library(&directory.path().join("xllamacpp/xllamacpp.abi3.so"), source);
    let report = get_json_report(ternel(&["check"]).arg(directory.path()));
    assert_contains(&report["next_step"].to_string(), "ternel run");
    assert_contains(&report["notes"].to_string(), "no ops were run");

    let model = directory.path().join("model.gguf");
    for (type_id, expected) in [(Q2_0, "OK: "), (142, "it lacks PQ2_0")] {
        std::fs::write(&model, encode_file(&[], &[Tensor::new("w", &[128, 1], type_id, vec![0; 36])])).unwrap();
        assert_contains(&ternel(&["check"]).args([directory.path(), &model]).run_unchecked().stdout, expected);
    }
}
