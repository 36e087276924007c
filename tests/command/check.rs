//! `ternel check` on model files and on this CPU, and the errors for bad arguments.

use crate::common::{Run, assert_contains, create_temp_directory, get_project_path};
use crate::gguf::*;
use crate::support::{create_shell, get_error, get_json_report, ternel};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

fn create_matrix(name: &str) -> Tensor {
    Tensor::new(name, &[256, 4], Q2_0, vec![0; 288])
}

/// `ternel check` with 512 MiB of address space.
fn check_with_memory_limit(path: &Path) -> Command {
    create_shell(r#"ulimit -v 524288; exec "$0" check "$1""#, path)
}

#[test]
fn check_self_tests_each_supported_isa() {
    let report = get_json_report(&mut ternel(&["check"]));
    for (index, isa) in ternel::Isa::ALL.into_iter().enumerate() {
        let expected = serde_json::json!({"tier": isa.name(), "failures": isa.is_supported().then_some([0; 0])});
        assert_eq!(report["self_test"][index], expected);
    }
}

#[test]
fn check_escapes_control_characters_in_text_but_not_in_json() {
    let (directory, architecture) = (create_temp_directory(), "a\x1b[2J\t\u{202e}é");
    let path = directory.path().join("model");
    let entry = encode_entry("general.architecture", 8, &encode_string(architecture));
    std::fs::write(&path, encode_file(&[entry], &[create_matrix("w")])).unwrap();
    assert_contains(&ternel(&["check"]).arg(&path).assert_success().stdout, r"(a\u{1b}[2J\t\u{202e}é,");
    assert_eq!(get_json_report(ternel(&["check"]).arg(&path))["model"]["architecture"], architecture);
}

#[test]
fn check_reads_single_and_split_models_with_any_file_name() {
    let directory = create_temp_directory();
    let names: [&[u8]; 6] = [
        "モデル三値".as_bytes(),
        "三元模型三元".as_bytes(),
        "модель-q2".as_bytes(),
        b"\xff\xfe",
        b"m-00001-of-00009",
        b"m",
    ];
    for name in names {
        let get_path = |suffix: &str| directory.path().join(OsStr::from_bytes(&[name, suffix.as_bytes()].concat()));
        std::fs::write(get_path(".gguf"), encode_file(&[], &[create_matrix("w")])).unwrap();
        assert_eq!(get_json_report(ternel(&["check"]).arg(get_path(".gguf")))["model"]["weights"], 1024);
        for (index, tensor_name) in [(0, "a"), (1, "b")] {
            let contents = encode_file(&encode_split_entries(index, 2), &[create_matrix(tensor_name)]);
            std::fs::write(get_path(&format!("-0000{}-of-00002.gguf", index + 1)), contents).unwrap();
        }
        let report = get_json_report(ternel(&["check"]).arg(get_path("-00002-of-00002.gguf")));
        assert!(report["model"]["files"] == 2 && report["model"]["weights"] == 2048, "{report}");
    }
}

#[test]
fn check_reads_a_model_that_is_larger_than_the_address_space_limit() {
    let directory = create_temp_directory();
    let path = directory.path().join("large.gguf");
    write_sparse_file(&path, &encode_file(&[], &[Tensor::new("w", &[4096, 6_000_000], Q2_0, vec![])]), 7 << 30);
    assert_contains(&check_with_memory_limit(&path).assert_success().stdout, "this model gains");
}

#[test]
fn check_names_the_defect_of_a_bad_header_in_bounded_memory() {
    let valid = encode_file(&[], &[create_matrix("w")]);
    let with_version = |version: [u8; 4]| [&valid[..4], &version, &valid[8..]].concat();
    let with_entry = |type_id, value: &[u8]| encode_file(&[encode_entry("key", type_id, value)], &[create_matrix("w")]);
    let with_shape = |shape: &[u64]| encode_file(&[], &[Tensor::new("w", shape, Q2_0, vec![0; 288])]);
    let zero_alignment = encode_entry("general.alignment", 4, &[0; 4]);
    let overlapping = [Tensor::new("a", &[64], F32, vec![0; 32]), create_matrix("b")];
    let cases = [
        (b"GGML1234".to_vec(), 0, "not a GGUF file"),
        (with_version([0, 0, 0, 3]), 0, "big-endian"),
        (with_version([4, 0, 0, 0]), 0, "version is 4"),
        (with_version([1, 0, 0, 0]), 0, "version is 1"),
        (valid[..30].to_vec(), 0, "truncated"),
        (valid[..valid.len() - 1].to_vec(), 0, "truncated"),
        (encode_preamble(10_000_000, 0), 300 << 20, "tensor count (10000000)"),
        (encode_preamble(0, 20_000_000), 300 << 20, "metadata count (20000000)"),
        (encode_preamble(0, 2), 4096, "occurs twice"),
        (with_entry(9, &encode_array_start(0, 290 << 20)), 300 << 20, "exceeds the limit"),
        (with_entry(9, &encode_array_start(0, 1 << 32)), 5 << 30, "exceeds the limit"),
        (with_entry(8, &(290u64 << 20).to_le_bytes()), 300 << 20, "exceeds the limit"),
        (with_entry(9, &encode_array_start(9, 1)), 0, "nested array"),
        (with_entry(13, &[]), 0, "value type (13)"),
        (encode_file(&[zero_alignment], &[create_matrix("w")]), 0, "general.alignment (0)"),
        (with_shape(&[63, 5]), 0, "row length of tensor w (63)"),
        (with_shape(&[64, (1 << 58) + 1]), 0, "overflows"),
        (with_shape(&[64; 5]), 0, "5 dimensions"),
        (encode_file(&[], &overlapping), 0, "tensor a (F32) overlaps"),
        (encode_file(&[], &[create_matrix("w"), create_matrix("w")]), 0, "occurs twice"),
        (encode_file(&encode_split_entries(0, 2), &[create_matrix("w")]), 0, "one of 2 files"),
        (encode_file(&[], &[]), 0, "no tensors"),
    ];
    let directory = create_temp_directory();
    let path = directory.path().join("model.gguf");
    for (contents, file_bytes, expected_error) in cases {
        write_sparse_file(&path, &contents, file_bytes);
        let error = get_error(&mut check_with_memory_limit(&path));
        assert_contains(&error, expected_error);
        assert_eq!(error.contains("truncated"), expected_error == "truncated", "{error}");
    }
}

#[test]
fn check_counts_the_float_matrices_that_ternel_multiplies() {
    const BF16: u32 = 30;
    const F16: u32 = 1;
    let tensors = [
        Tensor::new("ssm_alpha", &[256, 48], BF16, vec![0; 256 * 48 * 2]),
        Tensor::new("router", &[256, 8], F32, vec![0; 256 * 8 * 4]),
        Tensor::new("norm", &[256], F32, vec![0; 256 * 4]),
        Tensor::new("output.weight", &[256, 2000], F16, vec![0; 256 * 2000 * 2]),
    ];
    let directory = create_temp_directory();
    let path = directory.path().join("model.gguf");
    std::fs::write(&path, encode_file(&[], &tensors)).unwrap();
    let stdout = ternel(&["check"]).arg(&path).assert_success().stdout;
    for (type_name, expected) in [("BF16", " yes"), ("F32", " yes, 1 of the tensors"), ("F16", " no")] {
        assert!(stdout.lines().any(|line| line.starts_with(type_name) && line.ends_with(expected)), "{stdout}");
    }
}

#[test]
fn a_full_stdout_is_an_error_and_not_a_panic() {
    for subcommand in ["check", "library"] {
        let error = get_error(ternel(&[subcommand]).stdout(std::fs::File::create("/dev/full").unwrap()));
        assert_contains(&error, "cannot write the output");
    }
}

#[test]
fn bad_arguments_fail_with_one_line_that_names_the_cause() {
    let (directory, text_file) = (create_temp_directory(), get_project_path("LICENSE"));
    let fifos = ["libggml-cpu.so", "pipe.gguf"].map(|name| directory.path().join(name));
    Command::new("mkfifo").args(&fifos).assert_success();
    let [library_fifo, model_fifo, directory, text_file] =
        [&fifos[0], &fifos[1], directory.path(), &text_file].map(|path| path.to_str().unwrap());
    let cases: [(&[&str], &str); 13] = [
        (&["check", library_fifo], "neither a library nor a program"),
        (&["check", model_fifo], "not a regular file"),
        (&["check", "missing.gguf"], "cannot open missing.gguf"),
        (&["check", "/no/such/directory"], "cannot open /no/such/directory"),
        (&["check", directory], "found no ggml"),
        (&["check", "sh"], "found no ggml"),
        (&["check", text_file], "neither a library nor a program"),
        (&["enable", directory], "found no ggml"),
        (&["disable", directory], "found no ggml"),
        (&["bench", text_file], "neither a library nor a program"),
        (&["bench", "--shapes=8x100"], "not multiples of their block lengths"),
        (&["bench", "--shapes=64x1048576", "--tokens=65536"], "GiB of memory"),
        (&["bench", "--shapes=1048576x1048576"], "GiB of memory"),
    ];
    for (arguments, expected_error) in cases {
        assert_contains(&get_error(&mut ternel(arguments)), expected_error);
    }
}
