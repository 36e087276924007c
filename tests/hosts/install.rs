//! Each installation method, outside the checkout, up to an op that Ternel computes.

use crate::common::{Run, assert_contains, create_temp_directory, get_project_path};
use crate::setup::compile_program;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const EXAMPLE_OUTPUT: &str = "-130048 0 130048 ... -130048\n";

fn create_command_in(directory: &Path, program: &str) -> Command {
    let mut command = Command::new(program);
    command.current_dir(directory).env_remove("LD_LIBRARY_PATH");
    command
}

#[track_caller]
fn assert_accelerates(ternel: &Path, cache: &Path) {
    let mut command = Command::new(ternel);
    command
        .arg("run")
        .arg(compile_program("graph_ops", "current", &[]))
        .args(["plain", "tq2_0"])
        .env_remove("LD_LIBRARY_PATH");
    let log = command.env("OMP_WAIT_POLICY", "passive").env("XDG_CACHE_HOME", cache).assert_success().stderr;
    assert!(log.contains("computing TQ2_0 matmuls"), "{log}");
}

/// Builds the C example against an installation, with pkg-config and with CMake.
pub fn assert_links(prefix: &Path) {
    let directory = create_temp_directory();
    fs::copy(get_project_path("docs/examples/matmul.c"), directory.path().join("matmul.c")).unwrap();
    let script = r#"eval "cc matmul.c $(pkg-config --cflags --libs ternel) -lpthread" && readelf -d a.out && LD_LIBRARY_PATH="$1" ./a.out"#;
    let mut shell = create_command_in(directory.path(), "sh");
    let output = shell
        .args(["-c", script, "sh"])
        .arg(prefix.join("lib"))
        .env("PKG_CONFIG_PATH", prefix.join("lib/pkgconfig"))
        .assert_success();
    assert_contains(&output.stdout, "[libternel.so.0]");
    assert_contains(&output.stdout, EXAMPLE_OUTPUT);

    let cmake_lists = "cmake_minimum_required(VERSION 3.16)\nproject(t C)\nfind_package(ternel 0.2 REQUIRED)\n\
        foreach(kind ternel static)\nadd_executable(${kind} matmul.c)\ntarget_link_libraries(${kind} ternel::${kind} pthread)\nendforeach()";
    fs::write(directory.path().join("CMakeLists.txt"), cmake_lists).unwrap();
    create_command_in(directory.path(), "cmake")
        .args(["-G", "Ninja", "-B", "build"])
        .env("CMAKE_PREFIX_PATH", prefix)
        .assert_success();
    create_command_in(directory.path(), "cmake").args(["--build", "build"]).assert_success();
    for name in ["build/ternel", "build/static"] {
        assert_eq!(
            Command::new(directory.path().join(name)).env_remove("LD_LIBRARY_PATH").assert_success().stdout,
            EXAMPLE_OUTPUT
        );
    }
}

#[test]
#[ignore = "builds the library and the command again; `make test-full` runs it"]
fn make_install_gives_a_working_prefix_and_uninstall_removes_it() {
    let directory = create_temp_directory();
    let make = |target: &str| {
        let variables = [format!("DESTDIR={}", directory.path().display()), "PREFIX=/my tools".into()];
        create_command_in(&get_project_path(""), "make").arg(target).args(variables).assert_success()
    };
    let prefix = directory.path().join("my tools");
    make("install");
    assert_accelerates(&prefix.join("bin/ternel"), Path::new("/nonexistent"));
    assert_links(&prefix);
    make("uninstall");
    assert_eq!(create_command_in(directory.path(), "find").args([".", "!", "-type", "d"]).assert_success().stdout, "");
}

/// Creates a git repository with the files of this checkout.
fn copy_checkout(directory: &Path) -> PathBuf {
    let copy = directory.join("checkout");
    fs::create_dir(&copy).unwrap();
    let script = r#"git ls-files -z -co --exclude-standard | tar c --null --ignore-failed-read -T - | tar x -C "$1" && cd "$1" &&
        git init -q && git add -A && git -c user.name=test -c user.email=test@example.com commit -qm test"#;
    create_command_in(&get_project_path(""), "sh").args(["-c", script, "sh"]).arg(&copy).assert_success();
    copy
}

#[test]
#[ignore = "builds everything twice; `make test-full` runs it"]
fn cargo_install_from_git_or_the_crate_gives_a_self_contained_command() {
    let directory = create_temp_directory();
    let (root, checkout) = (directory.path(), copy_checkout(directory.path()));
    let url = format!("file://{}", checkout.display()).replace(' ', "%20");
    create_command_in(root, "cargo").args(["install", "--root=from git", "--git", &url, "ternel"]).assert_success();
    create_command_in(&checkout, "cargo").args(["package", "--no-verify"]).assert_success();
    let name = format!("ternel-{}", ternel::VERSION);
    create_command_in(root, "tar")
        .arg("xf")
        .arg(checkout.join(format!("target/package/{name}.crate")))
        .assert_success();
    create_command_in(root, "cargo").args(["install", "--root=from crate", "--path", &name]).assert_success();
    for source in [checkout, root.join(name)] {
        fs::remove_dir_all(source).unwrap();
    }
    for installed in ["from git", "from crate"] {
        assert_accelerates(&root.join(installed).join("bin/ternel"), &root.join(installed).join("cache"));
    }
}

#[test]
#[ignore = "builds the library twice more; `make test-full` runs it"]
fn a_dependent_crate_gets_neither_cli_dependencies_nor_ggml_symbols() {
    let directory = create_temp_directory();
    let manifest = format!(
        "[package]\nname = 'user'\nedition = '2024'\n[dependencies]\nternel = {{ path = {:?}, default-features = false }}",
        get_project_path("")
    );
    fs::write(directory.path().join("Cargo.toml"), manifest).unwrap();
    fs::create_dir(directory.path().join("src")).unwrap();
    fs::copy(get_project_path("docs/examples/matmul.rs"), directory.path().join("src/main.rs")).unwrap();
    // Unoptimised, as a user's first build is.
    assert_eq!(
        create_command_in(directory.path(), "cargo").arg("run").assert_success().stdout,
        "[-130048.0, 0.0, 130048.0]\n"
    );
    let small_stack_source = "fn main() {
        let find_failures = |isa| ternel::testing::selftest::all_failures(ternel::Engine::new(isa).unwrap()).unwrap();
        let test = move || ternel::Isa::supported().skip(1).flat_map(find_failures).count();
        print!(\"{}\", std::thread::Builder::new().stack_size(256 << 10).spawn(test).unwrap().join().unwrap());
    }";
    assert!(!fs::read_to_string(directory.path().join("Cargo.lock")).unwrap().contains("serde"));
    fs::write(directory.path().join("src/main.rs"), small_stack_source).unwrap();
    assert_eq!(
        create_command_in(directory.path(), "cargo").args(["run", "--features=ternel/trial"]).assert_success().stdout,
        "0"
    );
    let lock = fs::read_to_string(directory.path().join("Cargo.lock")).unwrap();
    assert!(!lock.contains("clap") && !lock.contains("libloading"));
    assert!(
        !create_command_in(directory.path(), "nm").arg("target/debug/user").assert_success().stdout.contains(" ggml_")
    );
}

/// Otherwise `cargo build` and `cargo test` each compile the kernels, and overwrite each other's library.
#[test]
fn dev_dependencies_enable_no_feature_of_the_librarys_dependencies() {
    let list_packages = |edges: &str| {
        let mut cargo = create_command_in(&get_project_path(""), "cargo");
        cargo.args(["tree", "--offline", "--prefix=none", "--no-dedupe", "--format={p} {f}", "--edges", edges]);
        cargo.assert_success().stdout
    };
    let with_dev_dependencies = list_packages("normal,dev,no-proc-macro");
    for package in list_packages("normal,no-proc-macro").lines() {
        assert!(with_dev_dependencies.lines().any(|line| line == package), "`cargo test` adds features to {package}");
    }
}
