//! The build for aarch64, under QEMU. The scripts install the cross compiler and the emulator.

use crate::artifacts::{assert_needs_glibc_2_28_at_most, build_artifact};
use crate::common::{CommandOutput, Run, assert_contains, create_temp_directory, get_project_path};
use crate::graphs::CASES;
use crate::setup::{
    MAINLINE_FORMATS, build_host, compile_program, copy_host, create_python_command, generate_model, get_op_counts,
    get_total, run_build_script, run_logits_command,
};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

const HOST: &str = "v0.9.0-arm";
/// QEMU's CPUs and their best ISAs. Its SVE is slow, and only the host would use it.
const BASELINE: (&str, &str) = ("cortex-a72", "portable");
const DOTPROD: (&str, &str) = ("neoverse-n1", "dotprod");
const I8MM: (&str, &str) = ("max,sve=off,sme=off", "i8mm");
/// The kernels that the checks of the disassembly must find, so that a rename cannot exempt one.
const KERNEL_NAMES: [&str; 15] = [
    "kernels::gemv::gemv_entry",
    "kernels::gemm_panel::multiply_panel_entry",
    "kernels::gemm_i8mm::multiply_panel_entry",
    "kernels::gemm_i8mm::decode_panel_entry",
    "weights::panel::decode_panel_entry",
    "row::dot::dot_entry",
    "row::convert::dequantize_entry",
    "row::quantize::quantize_entry",
    "::attend_entry",
    "::delta_net_entry",
    "::float_matmul_entry",
    "::convolve_entry",
    "::elementwise_entry",
    "::rope_entry",
    "::row_op_entry",
];

fn get_arm_build_path(name: &str) -> PathBuf {
    run_build_script("cross.py", &[]).join(name)
}

fn create_qemu_command(cpu: &str, preload: Option<&Path>, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("qemu-aarch64");
    command.args(["-L", "/usr/aarch64-linux-gnu", "-cpu", cpu]).env("TERNEL_LOG", "2");
    if let Some(library) = preload {
        // By name and search path, because `LD_PRELOAD` cannot contain a space.
        command.arg("-E").arg(format!("LD_LIBRARY_PATH={}", library.parent().unwrap().display()));
        command.arg("-E").arg(format!("LD_PRELOAD={}", library.file_name().unwrap().display()));
    }
    command.arg(program);
    command
}

fn compile_for_arm(source: &str, out: PathBuf, flags: &[&OsStr]) -> PathBuf {
    let mut compiler = Command::new("aarch64-linux-gnu-gcc");
    compiler
        .args(["-std=c11", "-O2", "-ffp-contract=off", "-I"])
        .args([get_project_path("include"), get_project_path(source)]);
    compiler.args(flags).args(["-lm", "-o"]).arg(&out).assert_success();
    out
}

fn compute_arm_logits(cpu: &str, preload: Option<&Path>, model: &Path, options: &[&str]) -> (Vec<f32>, CommandOutput) {
    let command = create_qemu_command(cpu, preload, compile_program("logits", HOST, &[]));
    run_logits_command(command, model, &[&["prompt=9", "decode=2"], options].concat(), |command| command)
}

/// Returns each of Ternel's functions, with its instructions and their addresses.
fn disassemble() -> Vec<(String, Vec<(u64, String)>)> {
    let mut objdump = Command::new("aarch64-linux-gnu-objdump");
    let listing = objdump
        .args(["-dCw", "--no-show-raw-insn", "-j.text"])
        .arg(get_arm_build_path("libternel.so"))
        .assert_success()
        .stdout;
    let instruction = |line: &str| {
        let (address, text) = line.trim().split_once(":\t")?;
        Some((u64::from_str_radix(address, 16).ok()?, text.replace('\t', " ")))
    };
    let function = |text: &str| {
        let name = text.lines().next()?.split_once(" <").filter(|(_, name)| name.contains("ternel"))?.1;
        Some((name.into(), text.lines().filter_map(instruction).collect()))
    };
    listing.split("\n\n").filter_map(function).collect()
}

/// Returns 0 for a `dotprod` kernel, 1 for an `i8mm` kernel, and `None` for any other function.
fn find_function_isa(name: &str) -> Option<usize> {
    ["dotprod", "i8mm"].into_iter().position(|isa| name.contains(&format!("_entry::{isa}>")))
}

/// Returns the innermost loops that have at least 8 multiply instructions.
fn find_inner_loops(code: &[(u64, String)]) -> impl Iterator<Item = &[(u64, String)]> {
    let find_loop_start = |end: usize| {
        let (address, text) = &code[end];
        let is_branch = ["b ", "b.", "cbz", "cbnz", "tbz", "tbnz"].iter().any(|start| text.starts_with(start));
        let target = text.split_once(" <").filter(|_| is_branch)?.0.rsplit(' ').next()?;
        let target = u64::from_str_radix(target, 16).ok().filter(|target| (code[0].0..=*address).contains(target))?;
        Some((target - code[0].0) as usize / 4)
    };
    let is_multiply = |(_, text): &&(u64, String)| ["sdot", "smmla", "fmla"].iter().any(|name| text.starts_with(name));
    (0..code.len())
        .filter_map(move |end| Some((find_loop_start(end)?, end)))
        .filter(move |&(start, end)| {
            !(start..end).any(|index| find_loop_start(index).is_some_and(|inner| inner >= start))
        })
        .map(|(start, end)| &code[start..end])
        .filter(move |body| body.iter().filter(is_multiply).count() >= 8)
}

/// The tests that `.ci/run` selects.
mod quick {
    use super::*;

    #[test]
    #[ignore = "needs the tools for Arm; `.ci/run` and `make test-full` run it"]
    fn each_cpu_selects_its_isa_and_passes_the_self_test() {
        let directory = create_temp_directory();
        let errors = compile_for_arm(
            "c_tests/errors.c",
            directory.path().join("errors"),
            &[get_arm_build_path("libternel.a").as_ref()],
        );
        for (count, (cpu, isa)) in (1..).zip([BASELINE, DOTPROD, I8MM]) {
            let report =
                create_qemu_command(cpu, None, get_arm_build_path("ternel")).arg("check").assert_success().stdout;
            assert_eq!(report.matches("every kernel matches").count(), count, "{report}");
            assert_contains(
                &create_qemu_command(cpu, None, &errors).assert_success().stdout,
                &format!("{isa}: 0 failures"),
            );
        }
    }

    #[test]
    #[ignore = "needs the tools for Arm; `.ci/run` and `make test-full` run it"]
    fn logits_are_invariant_to_isa_threads_batch_size_and_integration_method() {
        let (library, directory) = (get_arm_build_path("libternel.so"), create_temp_directory());
        let release = copy_host(HOST, directory.path());
        std::fs::copy(&library, release.join("libggml-cpu-ternel.so")).unwrap();
        for (name, format) in [("small", "q2_0"), ("small", "q1_0"), ("bonsai2-small", "q2_0")] {
            let (model, backends_option) = (generate_model(name, format), format!("backends={}", release.display()));
            let runs = [
                (DOTPROD, Some(&*library), &["threads=1"][..]),
                (I8MM, Some(&library), &["threads=3", "batch=4"]),
                (I8MM, None, &[&backends_option, "batch=1"]),
            ];
            let all = runs.map(|((cpu, isa), preload, options)| {
                let (actual, output) = compute_arm_logits(cpu, preload, &model, options);
                assert_contains(
                    &output.stderr,
                    &format!("tier {isa}, computing {} matmuls, attention, layer ops", format.to_uppercase()),
                );
                assert_eq!(get_total(&output, "declined"), 0, "{}", output.stderr);
                actual
            });
            assert!(all.iter().all(|actual| *actual == all[0]), "{name} {format}");
        }
        let model = generate_model("small", "q2_0");
        let (actual, output) = compute_arm_logits(BASELINE.0, Some(&library), &model, &[]);
        assert!(actual == compute_arm_logits(BASELINE.0, None, &model, &[]).0);
        assert_contains(&output.stderr, "there is no tuned ISA for this CPU");
    }

    #[test]
    #[ignore = "needs the tools for Arm; `.ci/run` and `make test-full` run it"]
    fn kernels_use_only_their_isa_and_make_no_out_of_line_calls() {
        let functions = disassemble();
        for kernel in KERNEL_NAMES {
            let is_kernel = |name: &str| name.contains(kernel) && find_function_isa(name).is_some();
            assert!(functions.iter().any(|(name, _)| is_kernel(name)), "the library has no build of {kernel}");
        }
        for (name, code) in functions {
            let isa = find_function_isa(&name);
            assert!(!name.contains("simd::neon") && !name.contains("core_arch"), "{name} is out of line");
            for (_, text) in &code {
                let required_isa = ["sdot", "smmla"].into_iter().position(|start| text.starts_with(start));
                let is_undetected =
                    ["udot", "usdot", "sudot", "ummla", "usmmla", "bf", "fmlal", "eor3", "bcax", ".inst"].iter().any(
                        |start| {
                            text.starts_with(start) && !["bfi", "bfxil", "bfc "].iter().any(|old| text.starts_with(old))
                        },
                    );
                assert!(required_isa <= isa && !is_undetected && !text.contains(" z0."), "{name} has {text}");
                let is_valid_callee = ["<mem", "libm::", "panic", "slice_index", "_fail", "_entry::"]
                    .iter()
                    .any(|part| text.contains(part));
                assert!(isa.is_none() || !text.starts_with("bl ") || is_valid_callee, "{name} has {text}");
            }
        }
    }

    #[test]
    #[ignore = "needs the tools for Arm; `.ci/run` and `make test-full` run it"]
    fn panel_loops_never_spill_and_at_most_two_loops_spill_heavily() {
        let mut loops = Vec::new();
        for (name, code) in disassemble().into_iter().filter(|(name, _)| find_function_isa(name).is_some()) {
            for body in find_inner_loops(&code) {
                let is_spill = |text: &str| text.contains(" q") && (text.contains("[sp") || text.contains("[x29"));
                let spills = body.iter().filter(|(_, text)| is_spill(text)).count();
                loops.push((name.clone(), spills, body.len()));
            }
        }
        let list_spill_counts =
            |part: &str| loops.iter().filter(|(name, ..)| name.contains(part)).map(|found| found.1).collect::<Vec<_>>();
        for panel in ["gemm_panel::multiply_panel_entry::dotprod", "gemm_i8mm::multiply_panel_entry::i8mm"] {
            assert_eq!(list_spill_counts(panel).into_iter().max(), Some(0), "{panel}");
        }
        // Five of its loops are for one token and not for base 3. The others may be short of a few registers.
        assert!(list_spill_counts("kernels::gemv::gemv_entry").iter().filter(|&&spills| spills == 0).count() >= 5);
        // Two loops spill heavily, which costs less than decoding twice: TQ1_0 with two tokens in Q8_0, and values in
        // Q4_0 with four queries.
        let heavy_spillers: Vec<_> =
            loops.iter().filter(|(_, spills, length)| *spills > 8 && 10 * spills > *length).collect();
        assert!(loops.len() > 50 && heavy_spillers.len() <= 2, "{heavy_spillers:?}");
    }
}

#[test]
#[ignore = "needs the tools for Arm; `make test-full` runs it"]
fn the_kernel_and_property_tests_pass_on_each_cpu() {
    for (cpu, isa) in [BASELINE, DOTPROD, I8MM] {
        let mut cargo = create_python_command("cross.py");
        cargo.args("test --release --no-default-features --features=cli --lib --test=kernels".split(' '));
        assert_contains(&cargo.env("QEMU_CPU", cpu).assert_success().stderr, &format!("ISA {isa} runs natively"));
    }
}

#[test]
#[ignore = "needs the tools for Arm; `make test-full` runs it"]
fn the_harness_finds_the_bits_of_the_published_generic_c() {
    let (directory, library) = (create_temp_directory(), get_arm_build_path("libternel.a"));
    let harness = compile_for_arm(
        "c_tests/harness.c",
        directory.path().join("harness"),
        &["-DCASE_COUNT=3000".as_ref(), library.as_ref()],
    );
    for (cpu, isa) in [BASELINE, DOTPROD, I8MM] {
        let out = create_qemu_command(cpu, None, &harness).arg(build_host(HOST)).arg("1").assert_success().stdout;
        assert_contains(&out, &format!("ISA {isa}"));
        assert!(out.matches("3000 cases, 0 differ").count() == 4 && !out.contains("this host rounds"), "{out}");
    }
}

#[test]
#[ignore = "needs the tools for Arm; `make test-full` runs it"]
fn whole_ops_match_the_generic_c_by_preload_and_by_patch() {
    let (directory, library) = (create_temp_directory(), get_arm_build_path("libternel.so"));
    let shim = compile_for_arm(
        "c_tests/generic_dots.c",
        directory.path().join("libshim.so"),
        &["-shared", "-fPIC"].map(OsStr::new),
    );
    let run = |cpu: &str, preload: Option<&Path>, name: &str, ternel_use: &str| {
        create_qemu_command(cpu, preload, compile_program("graph_ops", name, &[]))
            .arg("light")
            .args(MAINLINE_FORMATS)
            .env("TERNEL_USE", ternel_use)
            .assert_success()
    };
    for (cpu, preload, name) in
        [(DOTPROD.0, Some(&*library), HOST), (I8MM.0, Some(&library), HOST), (I8MM.0, None, "patched-arm")]
    {
        let output = run(cpu, preload, name, "all");
        assert_eq!(output.stdout, run(cpu, Some(&shim), name, "none").stdout, "{cpu} {name}");
        assert_eq!([get_op_counts(&output, "q2_0"), get_op_counts(&output, "q1_0")], [(CASES, 0); 2]);
        // The host computes single tokens of the other two formats with its own dot products.
        let (handled, fallback_count) = (get_op_counts(&output, "tq2_0"), get_total(&output, "declined"));
        assert!(fallback_count > 0 && handled == (CASES - fallback_count / 2, 0), "{}", output.stderr);
        assert_contains(&output.stderr, "for one token the host's own kernel is about as fast");
    }
    let mut ask = create_qemu_command(I8MM.0, Some(&library), compile_program("graph_ops", HOST, &[]));
    assert_eq!(ask.args(["ask", "q1_0", "q4_0"]).assert_success().stdout, "q1_0 0\nq4_0 1\n");
    let mut dots = create_qemu_command(DOTPROD.0, Some(&library), compile_program("graph_ops", HOST, &[]));
    let output = dots.args(["light", "q2_0"]).env("TERNEL_USE", "dot").assert_success();
    assert_contains(&output.stderr, "the host's own dot product is as fast");
}

#[test]
#[ignore = "needs the tools for Arm; `make test-full` runs it"]
fn the_archive_needs_glibc_2_28_at_most_and_plugs_into_the_published_build() {
    let directory = create_temp_directory();
    Command::new("tar")
        .arg("xf")
        .arg(build_artifact("arm", "aarch64-linux.tar.gz"))
        .current_dir(&directory)
        .assert_success();
    build_artifact("arm", "py3-none-manylinux_2_28_aarch64.whl");
    let (prefix, release) =
        (directory.path().join(format!("ternel-{}-aarch64-linux", ternel::VERSION)), copy_host(HOST, directory.path()));
    assert_needs_glibc_2_28_at_most(&prefix);
    std::fs::copy(prefix.join("lib/libggml-cpu-ternel.so"), release.join("libggml-cpu-ternel.so")).unwrap();
    let model = generate_model("small", "q2_0");
    let (actual, output) = compute_arm_logits(I8MM.0, None, &model, &[&format!("backends={}", release.display())]);
    assert!(
        get_total(&output, "Q2_0 matmuls") > 0
            && actual == compute_arm_logits(DOTPROD.0, Some(&get_arm_build_path("libternel.so")), &model, &[]).0
    );
    assert_contains(
        &create_qemu_command(I8MM.0, None, prefix.join("bin/ternel")).arg("check").assert_success().stdout,
        "OK",
    );
}

#[test]
#[ignore = "builds ggml with Zig; `make test-full` runs it"]
fn the_patched_build_links_for_macos() {
    let library = std::fs::read(build_host("patched-macos").join("libggml-cpu.dylib")).unwrap();
    let contains_text = |text: &str| library.windows(text.len()).any(|bytes| bytes == text.as_bytes());
    // Mach-O for arm64.
    assert!(
        library.starts_with(&[0xcf, 0xfa, 0xed, 0xfe, 0x0c, 0, 0, 1])
            && contains_text("TERNEL_USE")
            && contains_text("_entry4i8mm")
    );
}
