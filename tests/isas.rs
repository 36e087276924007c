//! The release build's machine code, and the library on other CPUs.

mod common;

use common::{Run, assert_contains, compile_with_library, create_temp_directory, get_library_path};
use std::collections::HashMap;
use std::process::Command;

struct Instruction {
    is_evex: bool,
    mnemonic: String,
    operands: String,
}

/// Each function's name and instructions.
fn disassemble_library() -> Vec<(String, Vec<Instruction>)> {
    let listing = Command::new("objdump").args(["-dCw", "-j.text"]).arg(get_library_path("so")).assert_success().stdout;
    let parse_instruction = |line: &str| {
        let [_, bytes, text] = line.split('\t').collect::<Vec<_>>()[..] else { return None };
        let (mnemonic, operands) = text.trim_start_matches("{vex} ").split_once(' ').unwrap_or((text, ""));
        Some(Instruction {
            is_evex: bytes.starts_with("62 "),
            mnemonic: mnemonic.into(),
            operands: operands.trim().into(),
        })
    };
    let parse_function = |text: &str| {
        Some((text.lines().next()?.split_once(" <")?.1.into(), text.lines().filter_map(parse_instruction).collect()))
    };
    listing.split("\n\n").filter_map(parse_function).collect()
}

#[test]
fn no_entry_goes_past_its_isa_or_calls_out_of_line() {
    const NOT_DETECTED: [&str; 13] =
        ["andn", "bextr", "blsi", "blsmsk", "blsr", "bzhi", "lzcnt", "movbe", "mulx", "rorx", "sarx", "shlx", "shrx"];
    let mut kernel_counts = HashMap::new();
    for (name, code) in disassemble_library().into_iter().filter(|(name, _)| name.contains("ternel")) {
        let isa = ["avx2", "avxvnni", "avx512"].into_iter().find(|isa| name.contains(&format!("_entry::{isa}>")));
        for Instruction { is_evex, mnemonic, operands } in &code {
            let is_allowed = match isa {
                None => !mnemonic.starts_with('v'),
                Some("avx2") => !is_evex && !mnemonic.starts_with("vpdp"),
                Some("avxvnni") => !is_evex,
                // VBMI and DQ, which the ISA does not detect.
                Some(_) => !["vpermb", "vpermi2b", "vpermt2b", "vpmullq", "vpshld", "vpshrd", "32x8", "64x2"]
                    .iter()
                    .any(|beyond| mnemonic.contains(beyond) && !mnemonic.starts_with("vshuf")),
            };
            assert!(is_allowed && !NOT_DETECTED.contains(&mnemonic.as_str()), "{name} has {mnemonic} {operands}");
            // Panics and memcpy are called through the GOT, and another entry has its own target features.
            let is_valid_callee = operands.starts_with('*') || operands.contains("_entry::");
            assert!(isa.is_none() || mnemonic != "call" || is_valid_callee, "{name} calls {operands}");
        }
        // An entry for more tokens than its ISA's tile is only a panic.
        let Some(isa) = isa.filter(|_| code.len() > 40) else { continue };
        let dot_product = if isa == "avx2" { "vpmaddubsw" } else { "vpdpbusd" };
        for (kernel, expected) in [
            ("gemv::gemv_entry", dot_product),
            ("gemm_panel::multiply_panel_entry", dot_product),
            ("multiply_hybrid_entry", dot_product),
            ("multiply_group_entry", "vpshufb"),
        ] {
            if name.contains(kernel) {
                let is_expected = |instruction: &Instruction| {
                    instruction.mnemonic == expected && instruction.is_evex == (isa == "avx512")
                };
                assert!(code.iter().any(is_expected), "{name} has no {expected}");
                *kernel_counts.entry(isa).or_insert(0) += 1;
            }
        }
    }
    // Each of eight pairings has a GEMV for each token count, and on AVX-512 a hybrid. The panel kernel has two
    // schemes, and the shuffle kernel three pairings of four token counts.
    let expected_counts = [("avx2", 8 * 3 + 2 + 12), ("avxvnni", 8 * 3 + 2), ("avx512", 8 * 9 + 2 + 12)];
    assert_eq!(kernel_counts, HashMap::from(expected_counts));
    let symbols = Command::new("nm").arg("-C").arg(get_library_path("so")).assert_success().stdout;
    // The portable backend is out of line by design, which shows that these names match the modules.
    assert_contains(&symbols, "simd::portable");
    let is_vector_code = |line: &&str| {
        let is_backend = line.contains("ternel::simd::") && !line.contains("portable") && !line.contains("traps");
        line.to_lowercase().contains(" t ") && (is_backend || line.contains("::_mm"))
    };
    assert_eq!(symbols.lines().find(is_vector_code), None, "an intrinsic or a backend's method is out of line");
}

#[test]
#[ignore = "needs qemu-user; `.ci/run` and `make test-full` run it"]
fn older_cpus_get_the_same_bits_under_qemu() {
    let directory = create_temp_directory();
    let program = compile_with_library("c_tests/errors.c", "so", directory.path());
    for (cpu, best, unsupported) in
        [("Nehalem", "portable", "avx2"), ("Haswell", "avx2", "avxvnni"), ("Haswell,-xsave", "portable", "avx2")]
    {
        let create_qemu = || {
            let mut command = Command::new("qemu-x86_64");
            command.args(["-cpu", cpu]);
            command
        };
        let report = create_qemu().args([env!("CARGO_BIN_EXE_ternel"), "check"]).assert_success().stdout;
        assert_contains(&report, &format!("{best:<13} every kernel matches"));
        assert_contains(&report, &format!("{unsupported:<13} not on this CPU"));
        assert_contains(&create_qemu().arg(&program).assert_success().stdout, &format!("{best}: 0 failures"));
    }
}
