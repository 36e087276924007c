//! `ternel convert`: the values of the weights, and the refusals.

use crate::common::{Run, assert_contains, create_temp_directory};
use crate::gguf::*;
use crate::support::{get_error, ternel};
use fastrand::Rng;
use half::f16;
use std::process::Command;
use ternel::Format::{self, PQ2_0, PTQ1_0, TQ1_0, TQ2_0};
use ternel::testing::data;
use ternel::{Engine, reference};

const FORMATS: [Format; 5] = [Format::Q2_0, PQ2_0, PTQ1_0, TQ1_0, TQ2_0];
const I2_S: u32 = 36;

/// A temporary `input.gguf` and `output.gguf`.
struct Files(tempfile::TempDir);

impl Files {
    fn with_input(contents: &[u8]) -> Self {
        let directory = create_temp_directory();
        std::fs::write(directory.path().join("input.gguf"), contents).unwrap();
        Self(directory)
    }

    fn with_tensor(shape: &[u64], type_id: u32, data: Vec<u8>) -> Self {
        Self::with_input(&encode_file(&[], &[Tensor::new("blk.0.w", shape, type_id, data)]))
    }

    fn create_command(&self, target: Format) -> Command {
        let mut command = ternel(&["convert", "input.gguf", "output.gguf", "--overwrite", "--to", target.name()]);
        command.current_dir(&self.0);
        command
    }

    fn read_output(&self) -> Vec<u8> {
        std::fs::read(self.0.path().join("output.gguf")).unwrap()
    }

    /// Dequantizes the output of [`Self::with_tensor`]'s file.
    fn read_output_values(&self, format: Format, element_count: usize) -> Vec<f32> {
        let (output, byte_count) = (self.read_output(), format.row_bytes(element_count).unwrap());
        dequantize(format, &output[output.len() - byte_count.next_multiple_of(32)..][..byte_count])
    }

    #[track_caller]
    fn assert_refused(&self, target: Format, expected_parts: &[&str]) {
        let error = get_error(&mut self.create_command(target));
        expected_parts.iter().chain(&["tensor blk.0.w"]).for_each(|part| assert_contains(&error, part));
        assert_eq!(self.0.path().read_dir().unwrap().count(), 1, "only the input may exist");
    }
}

fn dequantize(format: Format, blocks: &[u8]) -> Vec<f32> {
    let blocks = blocks.chunks(format.block_bytes()).map(|block| reference::block(format, block));
    blocks.flat_map(|(scale, weights)| weights.into_iter().map(move |weight| scale * f32::from(weight))).collect()
}

/// Random ternary values with one positive f16 scale for each 256, which every format stores exactly.
fn generate_values(count: usize) -> Vec<f32> {
    let mut rng = Rng::with_seed(1);
    let mut generate_group = |_| {
        let scale = f16::from_bits(rng.u16(1..0x7c00)).to_f32();
        (0..256).map(|_| scale * f32::from(rng.i8(-1..=1))).collect::<Vec<_>>()
    };
    (0..count / 256).flat_map(&mut generate_group).collect()
}

fn quantize(format: Format, values: &[f32]) -> Vec<u8> {
    let mut blocks = vec![0; format.row_bytes(values.len()).unwrap()];
    Engine::default().quantize(format, values, &mut blocks).unwrap();
    blocks
}

/// Q2_0 blocks, each with a scale and one code byte repeated.
fn encode_q2_0(blocks: &[(f32, u8)]) -> Vec<u8> {
    blocks.iter().flat_map(|&(scale, code)| data::block(Format::Q2_0, vec![code; 16], f16::from_f32(scale))).collect()
}

/// Follows `quantize_i2_s` in microsoft/BitNet's src/ggml-bitnet-mad.cpp, for x86.
fn encode_i2_s(codes: &[u8], scale: f32) -> Vec<u8> {
    let mut bytes = vec![0; codes.len() / 4];
    for (index, code) in codes.iter().enumerate() {
        bytes[index / 128 * 32 + index % 32] |= code << (6 - 2 * (index % 128 / 32));
    }
    [&bytes[..], &scale.to_le_bytes(), &[0; 28]].concat()
}

#[test]
fn every_pair_of_formats_gives_the_file_that_quantizing_directly_gives() {
    // The first tensor spans more than one chunk of the conversion.
    let values = generate_values(768 * 173);
    let encode_model = |format: Format, type_id: u32, file_type: u32| {
        let entries = [
            encode_entry("general.alignment", 4, &64u32.to_le_bytes()),
            encode_entry("tokens", 9, &[encode_array_start(8, 2), encode_string("a"), encode_string("é")].concat()),
            encode_entry("general.file_type", 4, &file_type.to_le_bytes()),
            encode_entry("template", 8, &encode_string(&"x".repeat(1000))),
        ];
        let tensors = [
            Tensor::new("dense", &[768, 173], type_id, quantize(format, &values)),
            Tensor::new("norm", &[3], F32, vec![7; 12]),
            Tensor::new("one_bit", &[128, 2], 41, vec![5; 36]),
            Tensor::new("unknown", &[10], 999, vec![9; 64]),
            Tensor::new("experts", &[256, 3, 2], type_id, quantize(format, &values[..1536])),
        ];
        encode_aligned_file(&entries, &tensors, 64)
    };
    let legacy_q2_0 = (PQ2_0, Q2_0);
    for (source, type_id) in FORMATS.map(|format| (format, format.ggml_type())).into_iter().chain([legacy_q2_0]) {
        let files = Files::with_input(&encode_model(source, type_id, 0));
        for (target, file_type) in FORMATS.into_iter().zip([41, 141, 143, 36, 37]) {
            files.create_command(target).assert_success();
            assert!(files.read_output() == encode_model(target, target.ggml_type(), file_type), "{source} to {target}");
        }
    }
}

#[test]
fn splitting_blocks_preserves_every_code_byte_and_extreme_scales() {
    for (source, target) in [(TQ2_0, Format::Q2_0), (TQ2_0, PQ2_0), (TQ1_0, PTQ1_0), (PTQ1_0, Format::Q2_0)] {
        let blocks = data::weights(&mut Rng::with_seed(2), source, 1 << 16, data::Distribution::Extreme);
        let files = Files::with_tensor(&[256, 256], source.ggml_type(), blocks.clone());
        files.create_command(target).assert_success();
        assert!(files.read_output_values(target, 1 << 16) == dequantize(source, &blocks), "{source} to {target}");
    }
}

#[test]
fn blocks_merge_when_their_scales_differ_only_in_sign_or_multiply_zeros() {
    const ALL_ZERO: u8 = 0b01_01_01_01;
    let (ternary, with_code_3) = (0b10_01_00_10, 0b11_01_00_10);
    let cases = [
        ([(7.0, ALL_ZERO), (0.5, ternary), (-0.5, ternary), (0.0, with_code_3)], TQ1_0),
        ([(0.5, ternary), (-0.5, with_code_3), (0.0, ternary), (3.0, ALL_ZERO)], TQ2_0),
    ];
    for (blocks, target) in cases {
        let files = Files::with_tensor(&[256, 1], Q2_0, encode_q2_0(&blocks));
        files.create_command(target).assert_success();
        assert_eq!(files.read_output_values(target, 256), dequantize(Format::Q2_0, &encode_q2_0(&blocks)));
    }
}

#[test]
fn a_lossy_conversion_is_refused_with_the_cause_and_the_lossless_formats() {
    let create_files = |row_length, blocks: [(f32, u8); 4]| {
        Files::with_tensor(&[row_length, 256 / row_length], Q2_0, encode_q2_0(&blocks))
    };
    create_files(256, [(1.0, 0), (1.0, 0), (2.0, 0), (2.0, 0)])
        .assert_refused(TQ2_0, &["unequal scales (1 and 2)", "this model: PQ2_0, PTQ1_0\n"]);
    create_files(256, [(1.0, 0), (1.0, 0), (1.0, 0), (2.0, 0)])
        .assert_refused(PQ2_0, &["weight 128", "No other format"]);
    create_files(256, [(1.0, 3), (-1.0, 3), (1.0, 0), (1.0, 0)]).assert_refused(PQ2_0, &["unequal scales (1 and -1)"]);
    create_files(256, [(1.0, 0), (1.0, 0b1100), (1.0, 0), (1.0, 0)])
        .assert_refused(PTQ1_0, &["weight 65 has code 3", "this model: PQ2_0, TQ2_0\n"]);
    create_files(128, [(1.0, 0); 4]).assert_refused(TQ1_0, &["row length (128)", "this model: PQ2_0, PTQ1_0\n"]);
}

#[test]
fn i2_s_converts_exactly_unless_its_scale_needs_rounding() {
    let mut rng = Rng::with_seed(3);
    let codes: Vec<u8> = (0..512 * 300).map(|_| rng.u8(..3)).collect();
    let create_files = |codes: &[u8], scale| Files::with_tensor(&[512, 300], I2_S, encode_i2_s(codes, scale));
    let get_values = |scale: f32| codes.iter().map(|&code| scale * (f32::from(code) - 1.0)).collect::<Vec<_>>();
    let files = create_files(&codes, 1.21875);
    for target in FORMATS {
        assert_contains(&files.create_command(target).assert_success().stdout, "Every weight has the same value");
        assert!(files.read_output_values(target, codes.len()) == get_values(1.21875), "{target}");
    }

    let files = create_files(&codes, 0.1);
    files.assert_refused(TQ2_0, &["scale (0.1)", "--round-scales"]);
    assert_contains(&files.create_command(TQ2_0).arg("--round-scales").assert_success().stdout, "at most 2.4e-4");
    assert!(files.read_output_values(TQ2_0, codes.len()) == get_values(f16::from_f32(0.1).to_f32()));
    for scale in [1e6, 1e-10, f32::NAN] {
        assert_contains(
            &get_error(create_files(&codes, scale).create_command(TQ2_0).arg("--round-scales")),
            "range of f16",
        );
    }
    create_files(&[&codes[1..], &[3]].concat(), 1.0).assert_refused(TQ2_0, &["weight 153599 has code 3"]);
}
