//! `ternel run` and `ternel library`.

use crate::common::{self, Run, assert_contains, create_temp_directory};
use crate::support::{EXECUTABLE, create_shell, run_in_namespaces, ternel};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

#[test]
fn run_passes_arguments_streams_and_exit_status_through() {
    let script = r#"printf '[%s]' "$@"; cat; echo "$LD_PRELOAD" >&2; exit 7"#;
    let mut command = ternel(&["run", "sh", "-c", script, "sh", "a b", "--help", "", "--", "$(x)"]);
    command.env("LD_PRELOAD", "libm.so.6").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"\xff in").unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(7), &b"[a b][--help][][--][$(x)]\xff in"[..]));
    let library_path = ternel(&["library"]).assert_success().stdout;
    assert_eq!(String::from_utf8(output.stderr).unwrap(), format!("{}:libm.so.6\n", library_path.trim_end()));
    assert_eq!(ternel(&["run", "echo", "--help", "x"]).assert_success().stdout, "--help x\n");
}

#[test]
fn run_exits_with_127_for_a_missing_program() {
    let output = ternel(&["run", "no-such-program"]).run_unchecked();
    assert_eq!((output.status.code(), output.stderr.lines().count()), (Some(127), 1));
    assert_contains(&output.stderr, "cannot run no-such-program");
}

#[test]
fn run_as_process_1_starts_no_other_process() {
    let output = run_in_namespaces(r#"exec "$0" run sh -c 'echo $$ /proc/[0-9]*'"#, "".as_ref());
    assert_eq!((output.stdout.as_str(), output.stderr.as_str()), ("1 /proc/1\n", ""));
}

#[test]
#[cfg(feature = "bundle")]
fn library_extraction_skips_a_noexec_full_or_read_only_cache_and_leaves_no_file() {
    for (mount_options, expected_error) in [("noexec", "noexec"), ("size=64k", "cannot write"), ("ro", "cannot write")]
    {
        let run_script = |script: &str| {
            let mount =
                format!(r#"mkdir "$1/cache" "$1/tmp"; mount -t tmpfs -o mode=700,{mount_options} none "$1/cache""#);
            let script = format!(r#"{mount}; export XDG_CACHE_HOME="$1/cache"; {script}"#);
            run_in_namespaces(&script, create_temp_directory().path())
        };
        let stdout =
            run_script(r#"TMPDIR="$1/tmp" "$0" run grep -m1 libternel /proc/self/maps; find "$1/cache" -type f"#)
                .stdout;
        assert!(stdout.contains("/tmp/ternel-0/") && stdout.lines().count() == 1, "{mount_options}: {stdout}");
        let output = run_script(r#"! TMPDIR="$1/cache" "$0" run echo started"#);
        assert_eq!(output.stdout, "");
        assert_contains(&output.stderr, expected_error);
    }
}

#[test]
fn run_preserves_the_process_id_and_signal_dispositions() {
    let mut command = ternel(&["run", "sh", "-c", "echo $$; exec sleep 60"]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let process_id = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    assert_eq!(process_id, child.id().to_string());
    Command::new("sh").args(["-c", "kill -USR1 $0", &process_id]).assert_success();
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGUSR1));

    let print_masks = "grep -E '^Sig(Ign|Blk)' /proc/self/status";
    for traps in ["", "trap '' PIPE HUP;"] {
        let script = format!(r#"{traps} {print_masks}; "$0" run {print_masks}"#);
        let stdout = create_shell(&script, "".as_ref()).assert_success().stdout;
        let (expected, actual) = stdout.split_at(stdout.len() / 2);
        assert_eq!(actual, expected);
    }
}

#[test]
fn run_accepts_a_library_path_with_spaces_and_rejects_a_world_writable_one() {
    let directory = create_temp_directory();
    std::fs::copy(common::get_library_path("so"), directory.path().join("libternel.so")).unwrap();
    // Another process makes the copy: a file that this process had open for writing could fail with ETXTBSY.
    Command::new("cp").arg(EXECUTABLE).arg(directory.path()).assert_success();
    let mut command = Command::new(directory.path().join("ternel"));
    command.args(["run", "grep", "libternel", "/proc/self/maps"]);
    command.env("XDG_CACHE_HOME", directory.path().join("cache")).env("TMPDIR", directory.path());
    assert_contains(&command.run_unchecked().stdout, directory.path().to_str().unwrap());
    std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o777)).unwrap();
    let output = command.run_unchecked();
    assert!(!output.status.success() && output.stdout.is_empty());
    assert_contains(&output.stderr, "another user can write");
}
