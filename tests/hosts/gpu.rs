//! The plug-in beside a GPU backend: the published Vulkan build, on Mesa's software device.

use crate::common::{CommandOutput, create_temp_directory, get_library_path};
use crate::repack::{compare_with_in_place, get_repacked_count};
use crate::setup::{
    compute_relative_distance, copy_host, generate_model, get_source_tree, get_total, run_build_script,
    run_logits_program,
};
use std::path::Path;

const HOST: &str = "v0.9.0-linux";

/// Runs a model with the plug-in and the Vulkan backend, and asserts that its logits do not depend on repacking and are
/// close to those of the CPU alone.
fn run_with_gpu(model: &Path, options: &[&str]) -> CommandOutput {
    let directory = create_temp_directory();
    let release = copy_host(HOST, directory.path());
    std::fs::copy(get_library_path("so"), release.join("libggml-cpu-ternel.so")).unwrap();
    let backends = format!("backends={}", release.display());
    // A GPU takes batches from 32 tokens. Most of the time goes to compiling shaders, and these options need few.
    let options = [options, &[&backends, "load=mmap", "prompt=32", "decode=2", "all=0", "flash=0"]].concat();
    let (expected, _) = run_logits_program(HOST, model, &options, |command| command);
    let backend = "libggml-vulkan.so";
    std::fs::copy(get_source_tree("v0.9.0-vulkan").join(backend), release.join(backend)).unwrap();
    compare_with_in_place(|uses| {
        let (actual, output) = run_logits_program(HOST, model, &options, |command| {
            // ggml ignores a software device unless it is selected.
            command.env("VK_ICD_FILENAMES", run_build_script("lavapipe.py", &[])).env("GGML_VK_VISIBLE_DEVICES", "0");
            command.env("GALLIVM_PERF", "nopt").env("TERNEL_LOG", "2").env("TERNEL_USE", uses)
        });
        let distance = compute_relative_distance(&actual, &expected);
        println!("{options:?}: relative distance {distance}");
        assert!(distance > 0.0 && distance < 0.1, "{options:?}: relative distance {distance}");
        (actual, output)
    })
}

#[test]
#[ignore = "installs a Vulkan build and Mesa; `make test-full` runs it"]
fn a_partial_offload_repacks_the_cpu_layers_and_the_gpu_can_still_take_their_prompts() {
    let model = generate_model("small", "q1_0");
    let [with_offload, without_offload] = ["offload=1", "offload=0"].map(|offload| {
        // The GPU has the last layer and the head. The warm-up repacks the other two layers before the prompt.
        let output = run_with_gpu(&model, &["gpu_layers=2", offload]);
        assert_eq!(get_repacked_count(&output), 14, "{}", output.stderr);
        get_total(&output, "Q1_0 matmuls")
    });
    assert_eq!((with_offload, without_offload), (3 * 14, 4 * 14));
}

#[test]
#[ignore = "installs a Vulkan build and Mesa; `make test-full` runs it"]
fn cpu_moe_repacks_only_the_experts() {
    let output = run_with_gpu(&generate_model("moe", "q1_0"), &["gpu_layers=99", "cpu_moe=1"]);
    // Three tensors in each of three layers. Ternel computes the warm-up and two tokens, and the GPU the prompt,
    // except in the last layer, where only its final token remains.
    assert_eq!((get_repacked_count(&output), get_total(&output, "Q1_0 matmuls")), (9, 3 * 9 + 3), "{}", output.stderr);
}
