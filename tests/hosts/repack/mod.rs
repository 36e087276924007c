//! In-memory repacking: it gives the logits of the in-place kernels, in every format and by every integration method.

mod in_place;
mod lifetimes;
mod memory;

use crate::common::{CommandOutput, Run, create_temp_directory, get_library_path};
use crate::setup::{
    Preload, build_host, build_host_tool, compile_program, copy_host, generate_model, get_total, run_logits_command,
    run_logits_program,
};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// The value of `TERNEL_USE` that leaves out only `repack`.
pub const WITHOUT_REPACK: &str = "matmul,attention,layers,dot";
/// The ternary tensors of `small` and of `moe`: seven in each of three layers, and the tied embedding.
pub const TENSOR_COUNT: u64 = 22;
/// A Q2_0 block is a scale of two bytes and then its codes.
const Q2_0_BLOCK_BYTES: usize = 18;

#[track_caller]
pub fn get_repacked_count(output: &CommandOutput) -> u64 {
    get_total(output, "repacked tensors")
}

/// Calls `run` with `repack` and without it, and asserts equal logits. Returns the output of the first call.
#[track_caller]
pub fn compare_with_in_place(run: impl Fn(&str) -> (Vec<f32>, CommandOutput)) -> CommandOutput {
    let ((actual, output), (expected, in_place)) = (run("all"), run(WITHOUT_REPACK));
    assert_eq!(get_repacked_count(&in_place), 0);
    assert!(actual == expected, "the logits differ with `repack`:\n{}", output.stderr);
    output
}

#[track_caller]
fn compare_by_preload(host: &str, model: &Path, options: &[&str]) -> CommandOutput {
    compare_with_in_place(|uses| {
        run_logits_program(host, model, options, |command| command.with_ternel().env("TERNEL_USE", uses))
    })
}

/// Returns a command for `logits` that loads the ggml of the `fork` host, which has all six formats, under the libllama
/// of `scalar`. Both are built from one source, and this saves a build of libllama.
fn create_fork_command(uses: &str) -> Command {
    let mut command = Command::new(compile_program("logits", "scalar", &[]));
    let search_path = std::env::join_paths([get_library_path("so").with_file_name(""), build_host("fork")]).unwrap();
    command.with_ternel().env("LD_LIBRARY_PATH", search_path).env("TERNEL_USE", uses);
    command
}

/// Writes a copy of `small-g128` in Q2_0, after `edit` has changed the last block of its last tensor.
fn write_edited_model(directory: &Path, edit: impl FnOnce(&mut [u8; Q2_0_BLOCK_BYTES])) -> PathBuf {
    let (mut bytes, path) =
        (std::fs::read(generate_model("small-g128", "q2_0")).unwrap(), directory.join("edited.gguf"));
    edit(bytes.last_chunk_mut().unwrap());
    std::fs::write(&path, bytes).unwrap();
    path
}

#[test]
fn every_format_has_the_same_logits_when_repacked_in_dense_and_expert_models() {
    // Each format with a dense and an expert model. `moe` has code 3 in Q2_0 and TQ2_0.
    let cases = [
        ("q2_0", ["small", "moe-g128"]),
        ("q1_0", ["small", "moe"]),
        ("tq1_0", ["small", "moe"]),
        ("tq2_0", ["small", "maple-small"]),
        ("pq2_0", ["small-mixed", "moe-mixed"]),
        ("ptq1_0", ["small-mixed", "moe-mixed"]),
    ];
    for (format, name) in cases.into_iter().flat_map(|(format, names)| names.map(|name| (format, name))) {
        // Maple has four layers and no ternary head.
        let expected_count = if name == "maple-small" { 28 } else { TENSOR_COUNT };
        let model = generate_model(name, format);
        // A prompt, then a batch of four tokens and a single token.
        let options = ["prompt=40", "decode=5", "draft=3"];
        let output = compare_with_in_place(|uses| {
            run_logits_command(create_fork_command(uses), &model, &options, |command| command)
        });
        assert_eq!(get_repacked_count(&output), expected_count, "{name} {format}: {}", output.stderr);
    }
}

#[test]
fn q2_0_stores_one_scale_for_two_blocks_only_in_tensors_where_all_pairs_are_equal() {
    let directory = create_temp_directory();
    let models = [
        generate_model("small-g128", "q2_0"),
        write_edited_model(directory.path(), |block| block[0] ^= 1),
        generate_model("small", "q2_0"),
    ];
    let [shared_bytes, edited_bytes, separate_bytes] = models.map(|model| {
        let output = compare_by_preload("current", &model, &[]);
        assert_eq!(get_repacked_count(&output), TENSOR_COUNT, "{}", output.stderr);
        get_total(&output, "repacked bytes")
    });
    // 128 weights take 27 bytes and one or two scales. The edited tensor has 512 x 1280 weights.
    assert_eq!(shared_bytes * 31, separate_bytes * 29);
    assert_eq!(edited_bytes - shared_bytes, 512 * 1280 / 128 * 2);
}

#[test]
fn adapters_split_files_and_split_graphs_have_the_same_logits_when_repacked() {
    let (directory, model) = (create_temp_directory(), generate_model("small", "q2_0"));
    let mut split = Command::new(build_host_tool("scalar", "llama-gguf-split"));
    split.args(["--split-max-tensors", "15"]).arg(&model).arg(directory.path().join("part")).assert_success();
    let first_part = directory.path().join("part-00001-of-00003.gguf");
    let lora = format!("lora={}", generate_model("small", "lora").display());
    for (model, options) in [(&model, &[&*lora][..]), (&first_part, &[]), (&model, &["slice=5"])] {
        assert_eq!(get_repacked_count(&compare_by_preload("current", model, options)), TENSOR_COUNT, "{options:?}");
    }
}

#[test]
fn the_preload_repacks_in_published_builds() {
    for host in ["v0.5.0-linux", "v0.9.0-linux"] {
        let output = compare_by_preload(host, &generate_model("small", "q1_0"), &[]);
        assert_eq!(get_repacked_count(&output), TENSOR_COUNT, "{host}: {}", output.stderr);
    }
}

/// Asserts that the `scalar` host repacks with the backends in `directory`, and with nothing preloaded.
fn assert_repacks_with_backends(directory: &Path) {
    let (model, backends) = (generate_model("small", "q2_0"), format!("backends={}", directory.display()));
    let output = compare_with_in_place(|uses| {
        run_logits_program("scalar", &model, &[&backends], |command| {
            command.env("TERNEL_LOG", "2").env("TERNEL_USE", uses)
        })
    });
    assert_eq!(get_repacked_count(&output), TENSOR_COUNT, "{}", output.stderr);
}

#[test]
fn the_plug_in_repacks() {
    let directory = create_temp_directory();
    let release = copy_host("scalar", directory.path());
    std::fs::copy(get_library_path("so"), release.join("libggml-cpu-ternel.so")).unwrap();
    assert_repacks_with_backends(&release);
}

#[test]
fn the_patch_repacks() {
    assert_repacks_with_backends(&build_host("patched"));
}

#[test]
fn a_client_repacks_its_own_layers_while_an_rpc_server_computes_in_place() {
    let (program, model) = (build_host_tool("scalar", "ggml-rpc-server"), generate_model("small", "q2_0"));
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut command = Command::new(program);
    command.args(["--host", "127.0.0.1", "--port", &address.port().to_string(), "-t", "1"]).with_ternel();
    let mut server = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    while TcpStream::connect(address).is_err() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(20));
    }
    let rpc = format!("rpc={address}");
    let result = std::panic::catch_unwind(|| {
        run_logits_program("scalar", &model, &[&rpc, "gpu_layers=2"], Command::with_ternel)
    });
    server.kill().unwrap();
    let server_log = String::from_utf8(server.wait_with_output().unwrap().stderr).unwrap();
    let (actual, output) = result.unwrap();
    // The server has the last layer and the head.
    assert_eq!(get_repacked_count(&output), 14, "{}", output.stderr);
    assert!(actual == run_logits_program("scalar", &model, &[], Command::with_ternel).0, "{server_log}");
}
