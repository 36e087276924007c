//! The header, the exported symbols, and C programs linked with the library.

mod common;

use common::{
    Run, assert_contains, compile_with_library, create_compiler_command, create_temp_directory, get_library_path,
    get_project_path,
};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

#[test]
fn header_is_current() {
    let config = cbindgen::Config::from_file(get_project_path("cbindgen.toml")).unwrap();
    let mut generated = Vec::new();
    let sources = ["src/capi/mod.rs", "src/format/blocks.rs"].map(get_project_path);
    sources
        .iter()
        .fold(cbindgen::Builder::new(), |builder, source| builder.with_src(source))
        .with_config(config)
        .generate()
        .unwrap()
        .write(&mut generated);
    if std::env::var_os("TERNEL_WRITE_HEADER").is_some() {
        std::fs::write(get_project_path("include/ternel.h"), &generated).unwrap();
    }
    assert!(
        std::fs::read(get_project_path("include/ternel.h")).unwrap() == generated,
        "include/ternel.h is stale: run `make header`"
    );
}

#[test]
fn header_compiles_alone_as_c_and_cpp() {
    for (cpp, language) in [(false, "-xc"), (true, "-xc++")] {
        create_compiler_command(cpp)
            .args(["-pedantic", "-fsyntax-only", language])
            .arg(get_project_path("include/ternel.h"))
            .assert_success();
    }
}

#[test]
fn exported_symbols_are_the_listed_ones() {
    let symbols = |filter| {
        Command::new("nm")
            .args(["-D", "--format=just-symbols", filter])
            .arg(get_library_path("so"))
            .env("LC_ALL", "C")
            .assert_success()
            .stdout
    };
    assert_eq!(symbols("--defined-only"), include_str!("symbols.txt"));
    assert!(!symbols("--undefined-only").contains("ggml"));
}

#[test]
fn example_runs_with_shared_and_static_linking() {
    let directory = create_temp_directory();
    for extension in ["so", "a"] {
        let output =
            Command::new(compile_with_library("docs/examples/matmul.c", extension, directory.path())).assert_success();
        assert_eq!((output.stdout.as_str(), output.stderr.as_str()), ("-130048 0 130048 ... -130048\n", ""));
    }
}

#[test]
fn invalid_input_returns_an_error_or_aborts_with_its_cause() {
    let directory = create_temp_directory();
    let program = compile_with_library("c_tests/errors.c", "so", directory.path());
    assert_contains(&Command::new(&program).assert_success().stdout, ": 0 failures");
    let causes = [
        ("negative", "-64, is negative"),
        ("partial", "96, is no multiple of 64"),
        ("null", "null"),
        ("nrc", "nrc is 2"),
    ];
    for (fault, cause) in causes {
        for name in ["GGML_NAME", "TERNEL_NAME"] {
            let output = Command::new(&program).arg(fault).env(name, "1").current_dir(&directory).run_unchecked();
            assert_eq!(
                (output.status.signal(), output.stderr.lines().count()),
                (Some(libc::SIGABRT), 1),
                "{}",
                output.stderr
            );
            assert_contains(&output.stderr, cause);
        }
    }
}

#[test]
fn isa_variable_limits_the_isa_and_an_invalid_value_logs_one_line() {
    let directory = create_temp_directory();
    let program = compile_with_library("c_tests/errors.c", "so", directory.path());
    let run_with_isa = |value: &str| Command::new(&program).env("TERNEL_ISA", value).assert_success();
    let best_isa = ternel::Isa::supported().last().unwrap();
    for isa in ternel::Isa::ALL {
        let output = run_with_isa(&format!(" {} ", isa.name().to_uppercase()));
        assert_contains(&output.stdout, &format!(" {}:", if isa.is_supported() { isa } else { best_isa }));
        assert_eq!(output.stderr.lines().count(), usize::from(!isa.is_supported()), "{}", output.stderr);
    }
    let output = run_with_isa("sse9");
    assert_contains(&output.stdout, &format!(" {best_isa}:"));
    assert_eq!(output.stderr.lines().count(), 1);
    assert_contains(&output.stderr, "TERNEL_ISA=\"sse9\": unknown ISA");
}

#[test]
fn dot_product_does_not_prevent_dlclose_of_other_libraries() {
    let directory = create_temp_directory();
    let (program, plug_in) =
        (compile_with_library("c_tests/reload.c", "so", directory.path()), directory.path().join("plug-in.so"));
    create_compiler_command(false).args(["-shared", "-xc", "/dev/null", "-o"]).arg(&plug_in).assert_success();
    Command::new(program).arg(plug_in).assert_success();
}

#[test]
fn a_program_without_ggml_is_unaffected() {
    let mut shell = Command::new("sh");
    shell.args(["-c", "echo one; ls /proc/self/task | wc -l; grep -c libternel /proc/self/maps >/dev/null"]);
    shell.env("LD_LIBRARY_PATH", get_library_path("so").parent().unwrap()).env("LD_PRELOAD", "libternel.so");
    let output = shell.env("TERNEL_LOG", "2").env("TERNEL_ISA", "nonsense").assert_success();
    assert_eq!((output.stdout.as_str(), output.stderr.as_str()), ("one\n1\n", ""));
}
