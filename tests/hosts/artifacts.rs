//! The release artifacts of `make dist`, installed outside the checkout and run with no cargo on `PATH`.

use crate::common::{Run, assert_contains, create_temp_directory, get_project_path};
use crate::install::assert_links;
use crate::repack::{TENSOR_COUNT, get_repacked_count};
use crate::setup::{
    Preload, build_host, compile_program, copy_host, create_python_command, generate_model, get_total, read_logits,
    run_build_script, run_logits_program,
};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

/// Builds the release artifact whose name ends in `suffix`, verifies its checksum, and returns its path.
pub fn build_artifact(system: &str, suffix: &str) -> PathBuf {
    static DIST_LOCK: Mutex<()> = Mutex::new(());
    let _guard = DIST_LOCK.lock();
    create_python_command("../packaging/dist.py")
        .arg(system)
        .env("PYTHONPATH", get_project_path("tools"))
        .assert_success();
    let name = format!("ternel-{}-{suffix}", ternel::VERSION);
    assert_contains(
        &Command::new("sha256sum")
            .args(["-c", "SHA256SUMS"])
            .current_dir(get_project_path("target"))
            .assert_success()
            .stdout,
        &name,
    );
    // A copy, since another test may rebuild the artifacts concurrently.
    let copy = Path::new(env!("CARGO_TARGET_TMPDIR"))
        .join(std::thread::current().name().unwrap().replace(':', ""))
        .join(&name);
    std::fs::create_dir_all(copy.parent().unwrap())
        .and_then(|()| std::fs::copy(get_project_path("target").join(name), &copy))
        .unwrap();
    copy
}

fn create_command_without_cargo(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", "/usr/bin:/bin").env_remove("LD_LIBRARY_PATH");
    command
}

pub fn assert_needs_glibc_2_28_at_most(prefix: &Path) {
    let versions = Command::new("readelf")
        .args(["-V", "bin/ternel", "lib/libternel.so"])
        .current_dir(prefix)
        .assert_success()
        .stdout;
    let minor_versions = versions
        .split("GLIBC_2.")
        .skip(1)
        .map(|rest| rest.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse::<u32>().unwrap());
    assert!(matches!(minor_versions.max(), Some(17..=28)), "{versions}");
}

fn compute_expected_logits() -> Vec<f32> {
    run_logits_program("scalar", &generate_model("small", "q2_0"), &[], Command::with_ternel).0
}

/// Asserts that an unpacked archive contains each file that its docs link to or name.
pub fn assert_contains_referenced_paths(root: &Path) {
    let is_path_character = |character: char| character.is_ascii_alphanumeric() || "/._-".contains(character);
    let mut referenced_paths = Vec::new();
    for directory in [root.to_owned(), root.join("docs")] {
        let files = directory.read_dir().unwrap().map(|entry| entry.unwrap().path());
        for page in files.filter(|file| file.extension().is_some_and(|extension| extension == "md")) {
            let text = std::fs::read_to_string(page).unwrap();
            let links = text.split("](").skip(1).map(|rest| rest.split([')', '#']).next().unwrap());
            referenced_paths.extend(links.filter(|link| !link.contains("://")).map(|link| directory.join(link)));
            // Any other word is a reference if it names a path of the checkout.
            let words = text.split(|character| !is_path_character(character));
            let paths = words.map(|word| word.trim_start_matches("/path/to/ternel/").trim_end_matches('.'));
            let is_source_path = |path: &&str| {
                path.contains('/')
                    && !path.starts_with(['/', '.'])
                    && !path.starts_with("target")
                    && get_project_path(path).exists()
            };
            referenced_paths.extend(paths.filter(is_source_path).map(|path| root.join(path)));
        }
    }
    assert!(referenced_paths.contains(&root.join("patches/llama.cpp-ternel.patch")), "no page names the patch");
    referenced_paths.retain(|path| !path.exists());
    assert!(referenced_paths.is_empty(), "the archive lacks {referenced_paths:#?}");
    // The patch compiles the crate that surrounds it, and cargo resolves every target's path first.
    Command::new("cargo")
        .args(["metadata", "--no-deps", "--offline", "--format-version=1"])
        .current_dir(root)
        .assert_success();
    assert!(["Cargo.lock", "build.rs", "patches/ternel.cmake"].iter().all(|path| root.join(path).exists()));
}

#[test]
fn the_linux_archive_is_complete_needs_glibc_2_28_at_most_and_runs_a_model() {
    let directory = create_temp_directory();
    Command::new("tar")
        .arg("xf")
        .arg(build_artifact("linux", "x86_64-linux.tar.gz"))
        .current_dir(&directory)
        .assert_success();
    let prefix = directory.path().join(format!("ternel-{}-x86_64-linux", ternel::VERSION));
    assert_needs_glibc_2_28_at_most(&prefix);
    assert_contains_referenced_paths(&prefix);
    assert_links(&prefix);

    let release = copy_host("v0.9.0-linux", directory.path());
    let run = || {
        run_logits_program(
            "v0.9.0-linux",
            &generate_model("small", "q2_0"),
            &[&format!("backends={}", release.display())],
            |command| command.env("TERNEL_LOG", "2"),
        )
    };
    std::fs::copy(prefix.join("lib/libggml-cpu-ternel.so"), release.join("libggml-cpu-ternel.so")).unwrap();
    assert!(run().0 == compute_expected_logits());
    for step in ["disable", "enable"] {
        create_command_without_cargo(prefix.join("bin/ternel")).arg(step).arg(&release).assert_success();
    }
    assert!(get_total(&run().1, "Q2_0 matmuls") > 100);
}

#[test]
fn the_linux_wheel_provides_the_command_and_accelerates_llama_cpp_python() {
    let (directory, model) = (create_temp_directory(), generate_model("smollm2", "q2_0"));
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "install", "--no-index", "--target"])
        .arg(directory.path())
        .arg(build_artifact("linux", "py3-none-manylinux_2_28_x86_64.whl"))
        .assert_success();
    let output = create_command_without_cargo(directory.path().join("bin/ternel"))
        .arg("check")
        .arg(build_host("scalar"))
        .env("PYTHONPATH", directory.path())
        .assert_success();
    assert_contains(&output.stdout, "OK");
    for load_order in ["before", "after"] {
        let output = create_python_command("from_python.py")
            .arg("llama")
            .arg(&model)
            .arg(load_order)
            .env("PYTHONPATH", directory.path())
            .env("TERNEL_LOG", "2")
            .assert_success();
        assert!(get_total(&output, "Q2_0 matmuls") > 100, "{load_order}: {}", output.stderr);
    }
}

fn create_wine_command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = create_command_without_cargo("wine");
    command
        .arg(program)
        .env("WINEPREFIX", run_build_script("wine.py", &[]))
        .env("WINEDEBUG", "-all")
        .env("LC_ALL", "C.UTF-8")
        .env("TERNEL_LOG", "2");
    command
}

/// Returns the archive's directory, and a published build with the test's program and a model in it.
fn unpack_for_windows(directory: &Path, flags: &[&str]) -> (PathBuf, PathBuf) {
    Command::new("python3")
        .args(["-m", "zipfile", "-e"])
        .arg(build_artifact("windows", "x86_64-windows.zip"))
        .arg(directory)
        .assert_success();
    let release = copy_host("v0.9.0-windows", directory);
    std::fs::copy(compile_program("logits", "v0.9.0-windows", flags), release.join("logits.exe")).unwrap();
    std::fs::copy(generate_model("small", "q2_0"), release.join("model.gguf")).unwrap();
    (directory.join(format!("ternel-{}-x86_64-windows", ternel::VERSION)), release)
}

fn compute_logits_in_wine(release: &Path) -> (Vec<f32>, crate::common::CommandOutput) {
    let output = create_wine_command("logits.exe")
        .args(["model.gguf", "out=out", "prompt=70", "decode=6", "all=1", "backends="])
        .current_dir(release)
        .assert_success();
    (read_logits(&release.join("out")), output)
}

#[test]
#[ignore = "needs Wine and MinGW; `make test-full` runs it"]
fn the_windows_archive_matches_linux_logits_in_the_published_build_under_wine() {
    let directory = create_temp_directory();
    let (unpacked, release) = unpack_for_windows(directory.path(), &[]);
    assert_contains_referenced_paths(&unpacked);
    let ternel = || create_wine_command(unpacked.join("ternel.exe"));
    let imports = Command::new("x86_64-w64-mingw32-objdump")
        .args(["-p", "ternel.exe", "ternel.dll"])
        .current_dir(&unpacked)
        .assert_success()
        .stdout;
    assert!(
        imports.contains("DLL Name: ")
            && !imports.contains("DLL Name: lib")
            && !imports.to_lowercase().contains("vcruntime")
    );
    assert_contains(&ternel().arg("check").assert_success().stdout, "every kernel matches");
    assert_contains(
        &ternel().arg("check").arg(&release).arg(release.join("model.gguf")).assert_success().stdout,
        "OK: Ternel works",
    );
    assert_contains(&ternel().args(["run", "logits.exe"]).run_unchecked().stderr, "ternel enable");
    assert_contains(
        &ternel()
            .arg("bench")
            .arg(&release)
            .args(["--shapes=64x512", "--tokens=2", "--rounds=1", "--in-cache"])
            .assert_success()
            .stdout,
        "64x512",
    );

    ternel().arg("enable").arg(release.join("logits.exe")).assert_success();
    let (actual, output) = compute_logits_in_wine(&release);
    assert!(
        actual == compute_expected_logits() && output.stderr.contains("computing Q2_0 matmuls, attention, layer ops"),
        "{}",
        output.stderr
    );
    assert_eq!(get_repacked_count(&output), TENSOR_COUNT, "{}", output.stderr);

    let mut child = create_wine_command("logits.exe");
    child
        .args(["model.gguf", "rounds=0", "backends="])
        .current_dir(&release)
        .stdin(std::process::Stdio::piped())
        .stderr(std::process::Stdio::piped());
    let mut child = child.spawn().unwrap();
    std::io::Read::read_exact(child.stderr.as_mut().unwrap(), &mut [0]).unwrap();
    assert_contains(&ternel().arg("disable").arg(&release).run_unchecked().stderr, "a running program");
    child.wait().unwrap();
    ternel().arg("disable").arg(&release).assert_success();
    assert!(!compute_logits_in_wine(&release).1.stderr.contains("ternel"));
}

#[test]
#[ignore = "needs Wine and MinGW; `make test-full` runs it"]
fn a_windows_program_attaches_through_the_c_api() {
    let directory = create_temp_directory();
    build_artifact("windows", "py3-none-win_amd64.whl");
    let (include, import) = (
        format!("-I{}", get_project_path("include").display()),
        get_project_path("target/dist/x86_64-pc-windows-gnu/release/libternel.dll.a"),
    );
    let (unpacked, release) = unpack_for_windows(directory.path(), &["-DATTACH", &include, import.to_str().unwrap()]);
    std::fs::copy(unpacked.join("ternel.dll"), release.join("ternel.dll")).unwrap();
    assert!(compute_logits_in_wine(&release).0 == compute_expected_logits());
}

#[test]
#[ignore = "installs node-llama-cpp; `make test-full` runs it"]
fn node_llama_cpp_uses_ternel_after_enable() {
    let directory = create_temp_directory();
    let mut npm = Command::new("npm");
    npm.args(["install", "--prefix=.", "--ignore-scripts", "--omit=optional", "node-llama-cpp@3.22.3"])
        .current_dir(&directory)
        .assert_success();
    let mut npm = Command::new("npm");
    npm.args([
        "install",
        "--prefix=.",
        "--ignore-scripts",
        "--omit=optional",
        "--force",
        "--save-prod",
        "@node-llama-cpp/linux-x64@3.22.3",
    ])
    .current_dir(&directory)
    .assert_success();
    std::fs::copy(get_project_path("tools/from_node.mjs"), directory.path().join("app.mjs")).unwrap();
    let run = || {
        Command::new("node")
            .arg("app.mjs")
            .arg(generate_model("smollm2", "q2_0"))
            .current_dir(&directory)
            .assert_success()
    };
    assert!(!run().stderr.contains("ternel"));
    crate::command::ternel("enable").arg(directory.path().join("node_modules")).assert_success();
    assert_contains(&run().stderr, "computing Q2_0 matmuls");
}
