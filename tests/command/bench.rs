//! `ternel bench` on the Rust API.

use crate::common::{Run, assert_contains, create_temp_directory};
use crate::support::{EXECUTABLE, ternel, wait_until};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[test]
fn bench_prints_a_row_for_each_format_and_batch_size() {
    let arguments = ["bench", "--shapes=64x512", "--tokens=1,3", "--threads=1", "--in-cache", "--rounds=1"];
    let stdout = ternel(&arguments).assert_success().stdout;
    assert_eq!(stdout.matches("64x512").count(), 2 * ternel::Format::ALL.len());
    assert_contains(&stdout, "GB/s");
}

#[test]
fn bench_finishes_after_its_parent_shell_exits() {
    let directory = create_temp_directory();
    let script = r#"set -m; "$0" bench --shapes=64x512 --formats=q2_0 --tokens=1 --threads=1 --in-cache --rounds=120 --beside=rust >out 2>&1 & sleep 1.5"#;
    Command::new("bash").args(["-c", script, EXECUTABLE]).current_dir(&directory).assert_success();
    wait_until(|| std::fs::read_to_string(directory.path().join("out")).unwrap().contains("GB/s"));
}

#[test]
fn bench_warns_once_when_the_cpus_are_busy() {
    let (cpu_count, is_finished) = (std::thread::available_parallelism().unwrap().get(), AtomicBool::new(false));
    let output = std::thread::scope(|scope| {
        for _ in 0..cpu_count {
            scope.spawn(|| {
                while !is_finished.load(Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let mut command =
            ternel(&["bench", "--shapes=8x64", "--formats=q2_0", "--tokens=1", "--in-cache", "--rounds=1"]);
        let output = command.arg(format!("--threads={cpu_count}")).run_unchecked();
        is_finished.store(true, Relaxed);
        output
    });
    assert_eq!(output.stdout.matches("CPUs busy").count(), 1, "{}", output.stdout);
}
