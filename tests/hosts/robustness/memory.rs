//! Ternel's memory use neither aborts nor starves the host.

use super::graph_cases::create_case_command;
use crate::common::{CommandOutput, Run, assert_contains};
use crate::setup::{Preload, compile_program, generate_model, get_total};
use std::os::unix::process::CommandExt;
use std::process::Command;

#[test]
fn validating_a_large_op_needs_little_memory() {
    assert_eq!(get_total(&create_case_command(&["large-copy"]).with_ternel().assert_success(), "layer ops"), 1);
}

#[test]
fn a_failed_allocation_at_any_stage_of_planning_falls_back() {
    let output = create_case_command(&["budget"]).with_ternel().env("TERNEL_USE", "matmul,layers").assert_success();
    let limit_count: usize = output.stdout.trim().parse().unwrap();
    let fallback_count = output.stderr.matches("too little free memory").count();
    let success_count = output.stderr.matches("total Q2_0 matmuls: 400").count();
    assert!(fallback_count > 40 && success_count > 10, "{fallback_count} fallbacks, {success_count} successes");
    assert_eq!(fallback_count + success_count, limit_count);
}

#[test]
fn a_model_runs_under_every_address_space_limit_that_holds_the_host_and_the_library() {
    let (program, model) = (compile_program("logits", "current", &[]), generate_model("small", "q2_0"));
    let run_with_limit = |mebibytes: u64, uses: &str| -> CommandOutput {
        let mut command = Command::new(&program);
        command.arg(&model).args(["prompt=40", "decode=2", "all=1"]).with_ternel().env("TERNEL_USE", uses);
        let limit = libc::rlimit { rlim_cur: mebibytes << 20, rlim_max: mebibytes << 20 };
        // SAFETY: `setrlimit` is async-signal-safe, and only reads `limit`.
        unsafe { command.pre_exec(move || Ok(_ = libc::setrlimit(libc::RLIMIT_AS, &limit))) };
        // With a second arena, glibc would reserve 64 MiB under some limits and not under others.
        command.env("MALLOC_ARENA_MAX", "1").env("OMP_WAIT_POLICY", "passive").run_unchecked()
    };
    let limits = Vec::from_iter(16..528);
    let min_limit = limits[limits.partition_point(|&limit| !run_with_limit(limit, "none").status.success())];
    for limit in [1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 18, 20, 24, 28, 32, 48, 256].map(|extra| min_limit + extra) {
        let output = run_with_limit(limit, "all");
        assert!(output.status.success(), "{limit} MiB, where the host needs {min_limit}: {}", output.stderr);
        match limit - min_limit {
            1 => assert_contains(&output.stderr, "too little free memory"),
            48.. => {
                assert!(
                    get_total(&output, "Q2_0 matmuls") > 0 && !output.stderr.contains("leaving"),
                    "{}",
                    output.stderr
                )
            }
            _ => {}
        }
    }
}
