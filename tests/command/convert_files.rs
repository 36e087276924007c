//! `ternel convert`: split models, existing files, a full disk, signals and memory use.

use crate::common::{Run, assert_contains, create_temp_directory};
use crate::gguf::*;
use crate::support::{create_shell, get_error, run_in_namespaces, ternel, wait_until};
use std::path::Path;
use std::process::{Command, Stdio};

const PQ2_0: u32 = 142;

fn list_file_names(directory: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        directory.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// Creates a directory whose sparse `input.gguf` has one Q2_0 tensor of `row_count` rows of 4096 zeros.
fn create_input(row_count: u64) -> tempfile::TempDir {
    let directory = create_temp_directory();
    let header = encode_file(&[], &[Tensor::new("w", &[4096, row_count], Q2_0, vec![])]);
    write_sparse_file(&directory.path().join("input.gguf"), &header, header.len() as u64 + 1152 * row_count);
    directory
}

fn create_command(directory: &Path, input: &str, output: &str) -> Command {
    let mut command = ternel(&["convert", input, output, "--to=pq2_0"]);
    command.current_dir(directory);
    command
}

#[test]
fn a_split_model_is_written_as_the_same_number_of_files_or_not_at_all() {
    let directory = create_temp_directory();
    let encode_shard = |index: u16, type_id, data| {
        encode_file(&encode_split_entries(index, 2), &[Tensor::new(&format!("w{index}"), &[128, 1], type_id, data)])
    };
    let get_path = |name: &str, index: u16| directory.path().join(format!("{name}-0000{}-of-00002.gguf", index + 1));
    let mut command = create_command(directory.path(), "in-00002-of-00002.gguf", "out.v2.gguf");
    std::fs::write(get_path("in", 0), encode_shard(0, Q2_0, vec![2; 36])).unwrap();
    std::fs::write(get_path("in", 1), encode_shard(1, Q2_0, [[2; 18], [4; 18]].concat())).unwrap();
    assert_contains(&get_error(&mut command), "tensor w1");
    assert_eq!(list_file_names(directory.path()).len(), 2);

    std::fs::write(get_path("in", 1), encode_shard(1, Q2_0, vec![2; 36])).unwrap();
    command.assert_success();
    for index in 0..2 {
        assert_eq!(std::fs::read(get_path("out.v2", index)).unwrap(), encode_shard(index, PQ2_0, vec![2; 34]));
    }
    let mut command = create_command(directory.path(), "in-00001-of-00002.gguf", "in.gguf");
    assert_contains(&get_error(command.arg("--overwrite")), "is the input");
}

#[test]
fn an_existing_output_is_replaced_only_on_request_and_the_input_never() {
    let directory = create_input(4);
    let (input, existing) = (directory.path().join("input.gguf"), directory.path().join("existing.gguf"));
    let original = std::fs::read(&input).unwrap();
    create_shell("ln -s input.gguf link.gguf; ln input.gguf hard.gguf; mkfifo pipe; echo old > existing.gguf", &input)
        .current_dir(&directory)
        .assert_success();
    let convert_to = |output| create_command(directory.path(), "input.gguf", output);
    assert_contains(&get_error(&mut convert_to("existing.gguf")), "--overwrite");
    assert_eq!(std::fs::read(&existing).unwrap(), b"old\n");
    for (output, expected_error) in [
        ("./input.gguf", "is the input"),
        ("link.gguf", "is the input"),
        ("pipe", "not a regular file"),
        (".", "is a directory"),
        ("missing/output.gguf", "cannot write missing/output.gguf"),
    ] {
        assert_contains(&get_error(convert_to(output).arg("--overwrite")), expected_error);
    }
    for output in ["existing.gguf", "hard.gguf"] {
        convert_to(output).arg("--overwrite").assert_success();
    }
    assert!(std::fs::read(&existing).unwrap().starts_with(b"GGUF"));
    assert_eq!(std::fs::read(&input).unwrap(), original);
    assert_eq!(existing.metadata().unwrap().permissions(), input.metadata().unwrap().permissions());
}

#[test]
fn a_full_disk_or_a_file_size_limit_leaves_no_output() {
    let directory = create_input(2000);
    for limit in ["mount -t tmpfs -o size=256k none out", "ulimit -f 100"] {
        let script = format!(
            r#"cd "$1"; mkdir -p out; {limit}; ! "$0" convert input.gguf out/model.gguf --to pq2_0; ls -A out"#
        );
        let output = run_in_namespaces(&script, directory.path());
        assert_eq!(output.stdout, "");
        assert_contains(&output.stderr, "cannot write out/model.gguf");
    }
}

#[test]
fn a_termination_signal_leaves_no_output() {
    let directory = create_input(4_000_000);
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // The test runner may have been started with these signals ignored, which the command would respect.
        let mut command = Command::new("env");
        let convert = create_command(directory.path(), "input.gguf", "output.gguf");
        command.arg("--default-signal").arg(convert.get_program()).args(convert.get_args()).current_dir(&directory);
        let child = command.stderr(Stdio::piped()).spawn().unwrap();
        wait_until(|| list_file_names(directory.path()).len() == 2);
        // SAFETY: `kill` takes no pointers, and `child` has not been reaped.
        assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
        let output = child.wait_with_output().unwrap();
        assert_contains(&String::from_utf8_lossy(&output.stderr), &format!("interrupted by signal {signal}"));
        assert_eq!((output.status.code(), list_file_names(directory.path())), (Some(1), vec!["input.gguf".into()]));
    }
}

#[test]
fn a_tensor_that_is_larger_than_the_memory_limit_converts() {
    let directory = create_input(30_000);
    let script = r#"cd "$1"; ulimit -d 16384; exec "$0" convert input.gguf output.gguf --to pq2_0"#;
    create_shell(script, directory.path()).assert_success();
    assert!(directory.path().join("output.gguf").metadata().unwrap().len() > 30_000 * 1088);
}
