//! A host with a NUMA strategy, on the two nodes that c_tests/two_numa_nodes.c mocks.

use crate::common::{Run, create_compiler_command, create_temp_directory, get_library_path, get_project_path};
use crate::setup::{Preload, generate_model, get_total, run_logits_program};
use std::process::Command;

#[test]
fn logits_are_invariant_to_numa() {
    let directory = create_temp_directory();
    let (library, mock) = (get_library_path("so"), directory.path().join("libtwo_numa_nodes.so"));
    let source = get_project_path("c_tests/two_numa_nodes.c");
    create_compiler_command(false).args(["-shared", "-fPIC"]).arg(source).arg("-o").arg(&mock).assert_success();
    let search_path = std::env::join_paths([library.parent().unwrap(), directory.path()]).unwrap();
    for name in ["bonsai2-small", "moe"] {
        let model = generate_model(name, "q2_0");
        let (expected, plain_output) = run_logits_program("current", &model, &[], Command::with_ternel);
        for threads in ["threads=3", "threads=16"] {
            let (actual, output) = run_logits_program("current", &model, &[threads], |command| {
                command
                    .with_ternel()
                    .env("LD_LIBRARY_PATH", &search_path)
                    .env("LD_PRELOAD", "libternel.so libtwo_numa_nodes.so")
            });
            assert!(actual == expected, "{name} {threads}");
            assert!(get_total(&output, "graphs with NUMA affinity") > 0, "{}", output.stderr);
            assert_eq!(get_total(&output, "repacked bytes"), get_total(&plain_output, "repacked bytes"));
        }
    }
}
