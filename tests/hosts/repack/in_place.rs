//! The cases in which Ternel or the host reads the file's own bytes.

use super::{TENSOR_COUNT, compare_by_preload, compare_with_in_place, get_repacked_count, write_edited_model};
use crate::common::{CommandOutput, assert_contains, create_temp_directory};
use crate::setup::{Preload, compile_program, generate_model, get_total, run_logits_command, run_logits_program};
use std::process::Command;

#[track_caller]
fn assert_logs_reason_once(output: &CommandOutput, reason: &str) {
    assert_contains(&output.stderr, &format!("computing weights in place: {reason}"));
    assert_eq!(output.stderr.matches("computing weights in place").count(), 1, "{}", output.stderr);
}

/// Asserts that the shell script `template` leaves weights in place when its `LIMIT` is `low`, and not when it is `high`.
/// `launcher` is the command line that takes the script.
fn assert_limit_prevents_repacking(launcher: &[&str], template: &str, [low, high]: [&str; 2]) {
    let run_with_limit = |limit: &str| {
        compare_with_in_place(|uses| {
            let mut command = Command::new(launcher[0]);
            let script = format!(r#"{} && LD_PRELOAD=libternel.so exec "$0" "$@""#, template.replace("LIMIT", limit));
            command.args(&launcher[1..]).arg(script).arg(compile_program("logits", "current", &[]));
            run_logits_command(command, &generate_model("small", "q2_0"), &[], |command| {
                command.with_ternel().env_remove("LD_PRELOAD").env("TERNEL_USE", uses)
            })
        })
    };
    let output = run_with_limit(low);
    assert_logs_reason_once(&output, "too little memory");
    assert!(get_repacked_count(&output) == 0 && get_total(&output, "Q2_0 matmuls") > 100, "{}", output.stderr);
    assert_eq!(get_repacked_count(&run_with_limit(high)), TENSOR_COUNT, "{template}");
}

#[test]
fn weights_stay_in_place_without_mmap_and_with_mlock() {
    let model = generate_model("small", "q1_0");
    for (mode, reason) in [("load=none", "they are not in a read-only"), ("load=mmap+mlock", "their pages are locked")]
    {
        let output = compare_by_preload("current", &model, &[mode]);
        assert_logs_reason_once(&output, reason);
        assert_eq!(get_repacked_count(&output), 0);
    }
    assert_eq!(get_repacked_count(&compare_by_preload("current", &model, &["load=mmap"])), TENSOR_COUNT);
}

#[test]
fn weights_stay_in_place_under_a_tight_address_space_or_data_limit() {
    for template in ["ulimit -v LIMIT", "ulimit -d LIMIT"] {
        assert_limit_prevents_repacking(&["sh", "-c"], template, ["800000", "4000000"]);
    }
}

/// The limit is a file in a private mount namespace, so the test needs no right to create a cgroup.
#[test]
fn weights_stay_in_place_under_a_tight_cgroup_limit() {
    let template = "mount -t tmpfs none /sys/fs/cgroup && mkdir /sys/fs/cgroup/memory \
        && echo LIMIT | tee /sys/fs/cgroup/memory.max > /sys/fs/cgroup/memory/memory.limit_in_bytes";
    let launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c"];
    assert_limit_prevents_repacking(&launcher, template, ["200000000", "400000000"]);
}

#[test]
fn only_a_tensor_with_code_3_stays_in_place() {
    let directory = create_temp_directory();
    let model = write_edited_model(directory.path(), |block| block[17] |= 0b1100_0000);
    let output = compare_by_preload("current", &model, &[]);
    assert_logs_reason_once(&output, "a tensor contains code 3");
    assert_eq!(get_repacked_count(&output), TENSOR_COUNT - 1);
}

/// Without `layers`, the host's `GET_ROWS` reads the tied embedding, whose pages Ternel has released.
#[test]
fn a_node_that_stays_with_the_host_reads_a_repacked_tensor() {
    let model = generate_model("small", "q2_0");
    let output = compare_with_in_place(|uses| {
        let uses = if uses == "all" { "matmul,repack" } else { "matmul" };
        run_logits_program("current", &model, &[], |command| command.with_ternel().env("TERNEL_USE", uses))
    });
    assert_eq!((get_repacked_count(&output), get_total(&output, "layer ops")), (TENSOR_COUNT, 0));
}
