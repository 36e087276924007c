//! `ternel check` and `ternel convert` on models, alone and against a host.

use super::{get_check_report, ternel};
use crate::common::{Run, assert_contains, create_temp_directory};
use crate::setup::{Preload, build_host, build_host_tool, generate_model, run_logits_program};
use std::path::{Path, PathBuf};
use std::process::Command;

/// The `scalar` host, with its libllama built.
fn get_scalar_host() -> PathBuf {
    build_host_tool("scalar", "llama-bench").with_file_name("")
}

/// Copies `source` into `directory`, with every `old` replaced by `new`, which has the same length.
fn copy_with_replacement(source: &Path, directory: &Path, old: &[u8], new: &[u8]) -> PathBuf {
    let (mut contents, copy) = (std::fs::read(source).unwrap(), directory.join(source.file_name().unwrap()));
    let offsets: Vec<_> = memchr::memmem::find_iter(&contents, old).collect();
    assert!(!offsets.is_empty());
    offsets.into_iter().for_each(|offset| contents[offset..][..old.len()].copy_from_slice(new));
    std::fs::write(&copy, contents).unwrap();
    copy
}

#[test]
fn check_estimates_the_gain_from_the_tensor_types() {
    assert_contains(
        &get_check_report(&[&generate_model("smollm2", "f16")])["verdict"].to_string(),
        "no ternary weights",
    );
    // Most of this model's row lengths are not multiples of 256, so the quantizer chose another type for them.
    let report = get_check_report(&[&generate_model("smollm2", "tq2_0")]);
    let types = report["model"]["types"].as_array().unwrap();
    assert!(types.iter().any(|summary| summary["name"] == "TQ2_0" && summary["tensors"] == 30), "{report}");
    assert_contains(&report["verdict"].to_string(), "little gain");
    let (small, scalar) = (generate_model("small", "q2_0"), get_scalar_host());
    for report in [get_check_report(&[&small, &scalar]), get_check_report(&[&scalar, &small])] {
        assert!(report["ok"] == true && report["model"]["architecture"] == "qwen3", "{report}");
        assert_eq!(report["ggml_version"], "0.25.3");
        assert_contains(&report["verdict"].to_string(), "100% of");
        assert_contains(&report["notes"].to_string(), "has the model's architecture and tensor types");
    }
}

#[test]
fn check_and_convert_read_the_files_of_llama_gguf_split() {
    let (directory, small) = (create_temp_directory(), generate_model("small", "tq1_0"));
    let get_path = |name: &str| directory.path().join(name);
    let mut split = Command::new(build_host_tool("scalar", "llama-gguf-split"));
    split.args(["--split-max-tensors", "15"]).arg(&small).arg(get_path("part")).assert_success();
    let report = get_check_report(&[&get_path("part-00002-of-00003.gguf")]);
    assert_eq!(report["model"]["files"], 3);
    assert_eq!(report["model"]["types"], get_check_report(&[&small])["model"]["types"]);
    for (input, output) in [(get_path("part-00003-of-00003.gguf"), "split.gguf"), (small, "single.gguf")] {
        ternel("convert").arg(input).arg(get_path(output)).arg("--to=q2_0").assert_success();
    }
    let compute_logits = |name| run_logits_program("scalar", &get_path(name), &[], Command::with_ternel).0;
    assert!(compute_logits("split-00001-of-00003.gguf") == compute_logits("single.gguf"));
}

#[test]
fn check_and_convert_distinguish_the_two_block_lengths_of_type_42() {
    let (small, old_fork) = (generate_model("small", "q2_0"), build_host("fork-old"));
    assert_eq!(get_check_report(&[&generate_model("small", "q2_0-128"), &old_fork])["ok"], true);
    assert_contains(&get_check_report(&[&small, &old_fork])["problem"].to_string(), "it lacks Q2_0");
    let directory = create_temp_directory();
    let mut convert = ternel("convert");
    convert.arg(small).arg(directory.path().join("output.gguf")).arg("--for").arg(old_fork);
    assert_contains(&convert.run_unchecked().stderr, "to Q2_0 in blocks of 128");
}

#[test]
fn check_prints_a_convert_command_that_makes_the_model_load() {
    let (directory, scalar) = (create_temp_directory(), get_scalar_host());
    let input = directory.path().join("it's old.gguf");
    std::fs::copy(generate_model("small", "q2_0-128"), &input).unwrap();
    let report = get_check_report(&[&input, &scalar]);
    assert_contains(&report["problem"].to_string(), "lacks Q2_0 in blocks of 128");
    let script = format!(r#"ternel() {{ "$0" "$@"; }}; {}"#, report["next_step"].as_str().unwrap());
    Command::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_ternel")]).assert_success();
    let output = directory.path().join("it's old-converted.gguf");
    assert_eq!(get_check_report(&[&output, &scalar])["ok"], true);
    run_logits_program("scalar", &output, &[], Command::with_ternel);
}

#[test]
fn gguf_py_and_the_host_read_the_same_weights_after_a_conversion() {
    const COMPARE: &str = "import sys, gguf, numpy
before, after = (gguf.GGUFReader(path) for path in sys.argv[1:])
assert after.fields['general.architecture'].contents() == 'qwen3' and len(before.tensors) == len(after.tensors)
for old, new in zip(before.tensors, after.tensors):
    assert old.name == new.name
    assert numpy.array_equal(*(gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in (old, new)))
print(*sorted({tensor.tensor_type.name for tensor in after.tensors}))";
    let (directory, input) = (create_temp_directory(), generate_model("small", "tq1_0"));
    let output = directory.path().join("output.gguf");
    ternel("convert").arg(&input).arg(&output).arg("--to=tq2_0").assert_success();
    assert_eq!(
        Command::new("python3").args(["-c", COMPARE]).args([&input, &output]).assert_success().stdout,
        "F32 TQ2_0\n"
    );
    let [expected, actual] =
        [input, output].map(|path| run_logits_program("scalar", &path, &[], Command::with_ternel).0);
    assert!(actual == expected);
}

#[test]
fn check_rejects_a_model_whose_architecture_or_tensor_type_the_host_lacks() {
    let (directory, small, scalar) = (create_temp_directory(), generate_model("small", "q2_0"), get_scalar_host());
    // The second name occurs among libllama's strings, but it is not an architecture.
    for architecture in ["qwen9", "token"] {
        let renamed = copy_with_replacement(&small, directory.path(), b"qwen3", architecture.as_bytes());
        let report = get_check_report(&[&renamed, &scalar]);
        assert_contains(&report["problem"].to_string(), &format!("lacks the architecture {architecture}"));
        assert!(report["next_step"].is_null(), "{report}");
        for subcommand in [["convert", "output.gguf", "--for"].as_slice(), &["bench"]] {
            let mut command = ternel(subcommand[0]);
            command.arg(&renamed).args(&subcommand[1..]).arg(&scalar).current_dir(&directory);
            assert_contains(&command.run_unchecked().stderr, "lacks the architecture");
        }
    }
    // Type 4 was removed from ggml, and type 200 is beyond its table.
    for type_id in [4u32, 200] {
        let encode_info = |type_id: u32| {
            [&b"output_norm.weight\x01\0\0\0"[..], &512u64.to_le_bytes(), &type_id.to_le_bytes()].concat()
        };
        let retyped = copy_with_replacement(&small, directory.path(), &encode_info(0), &encode_info(type_id));
        assert_contains(
            &get_check_report(&[&retyped, &scalar])["problem"].to_string(),
            &format!("lacks type {type_id}"),
        );
    }
}

#[test]
fn check_rejects_a_rotated_model_in_a_host_that_ignores_the_rotation() {
    let rotated = generate_model("bonsai2-small", "q2_0");
    assert_contains(&get_check_report(&[&rotated, &get_scalar_host()])["problem"].to_string(), "Hadamard rotation");
    let report = get_check_report(&[&rotated, &build_host_tool("current", "llama").with_file_name("")]);
    assert_eq!(report["ok"], true, "{report}");
}
