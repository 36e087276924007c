//! Seeded random operands, for the self-test, the benchmarks and the project's tests.

use crate::{Activation, Format};
use fastrand::Rng;
use half::f16;

/// The distribution that operands are drawn from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(serde::Serialize, serde::Deserialize))]
pub enum Distribution {
    /// Weights of -1, 0 and +1, with scales like a trained model's.
    Ternary,
    /// As `Ternary`, with every byte value, so with code 3 where the format has it.
    Code3,
    /// As `Code3`, with any finite scale: negative, zero, subnormal or huge.
    Extreme,
}

fn generate_scale(rng: &mut Rng, distribution: Distribution) -> f16 {
    match distribution {
        Distribution::Extreme if rng.u8(..8) == 0 => {
            f16::from_bits([0, 0x8000, 1, 0x83ff, 0x7bff, 0xfbff][rng.usize(..6)])
        }
        Distribution::Extreme => f16::from_bits(rng.u16(..0x7c00) | u16::from(rng.bool()) << 15),
        _ => f16::from_f32_const(0.01 + 0.02 * rng.f32()),
    }
}

pub fn has_code_3(format: Format) -> bool {
    matches!(format, Format::Q2_0 | Format::TQ2_0 | Format::PQ2_0)
}

/// Assembles a block from its code bytes and its scale.
pub fn block(format: Format, mut codes: Vec<u8>, scale: f16) -> Vec<u8> {
    let scale_is_last = matches!(format, Format::TQ1_0 | Format::TQ2_0 | Format::PTQ1_0);
    let scale_offset = if scale_is_last { codes.len() } else { 0 };
    codes.splice(scale_offset..scale_offset, scale.to_le_bytes());
    codes
}

/// Generates `count` weights, rounded down to whole blocks.
pub fn weights(rng: &mut Rng, format: Format, count: usize, distribution: Distribution) -> Vec<u8> {
    let random_block = |_| {
        let mut codes = vec![0; format.block_bytes() - 2];
        rng.fill(&mut codes);
        if distribution == Distribution::Ternary && has_code_3(format) {
            codes.fill_with(|| (0..4).map(|digit| rng.u8(..3) << (2 * digit)).sum());
        }
        block(format, codes, generate_scale(rng, distribution))
    };
    (0..count / format.block_length()).flat_map(random_block).collect()
}

/// Generates `count` quantized activations with any byte value. Q8_K's `bsums` are random, as no kernel may read them.
pub fn activations(rng: &mut Rng, activation: Activation, count: usize, distribution: Distribution) -> Vec<u8> {
    let mut bytes = vec![0; count / activation.block_length() * activation.block_bytes()];
    rng.fill(&mut bytes);
    for block in bytes.chunks_mut(activation.block_bytes()) {
        let scale = generate_scale(rng, distribution);
        match activation {
            Activation::Q8_K => block[..4].copy_from_slice(&(scale.to_f32_const() * (rng.f32() - 0.7)).to_le_bytes()),
            _ => block[..2].copy_from_slice(&scale.to_le_bytes()),
        }
    }
    bytes
}

pub fn floats(rng: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| 2.0 * rng.f32() - 1.0).collect()
}
