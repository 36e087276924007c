//! Rewrites ternary blocks in another format, or reports why that would change a weight.
//!
//! Blocks are unpacked into integer weights and f16 scales, the scales are duplicated or merged to match the
//! target's block length, and the result is packed. No weight passes through floating point.

use crate::tensor_type::TensorType;
use half::f16;
use ternel::{Engine, Format};

/// The weights per chunk: a multiple of every block length, and small enough for the L2 cache when unpacked.
pub const CHUNK_LENGTH: u64 = 1 << 17;

/// Why a conversion is not lossless. Indices count weights from the start of the tensor.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Loss {
    #[error("its row length ({row_length}) is not a multiple of the block length ({block_length})")]
    RowLength { row_length: u64, block_length: usize },
    #[error("the blocks that would merge at weight {index} have unequal scales ({first} and {second})")]
    UnequalScales { index: u64, first: f16, second: f16 },
    #[error("weight {index} has code 3 (+2), which a base-3 format cannot store")]
    Code3 { index: u64 },
    #[error("weight {index} has code 3, whose value I2_S does not define")]
    UndefinedCode { index: u64 },
    #[error("f16 cannot hold its scale ({0}) exactly; --round-scales allows rounding it")]
    InexactScale(f32),
    #[error("its scale ({0}) is outside the range of f16")]
    ScaleOutOfRange(f32),
}

#[derive(Clone, Copy)]
pub enum Source {
    Blocks(Format),
    /// I2_S, with the tensor's one scale.
    I2s(f16),
}

impl Source {
    /// Returns the source for an I2_S tensor, and the relative error of rounding `scale` to f16.
    pub fn from_i2_s_scale(scale: f32, allows_rounding: bool) -> Result<(Self, f32), Loss> {
        match f16::from_f32(scale) {
            rounded if rounded.to_f32() == scale => Ok((Self::I2s(rounded), 0.0)),
            rounded if !rounded.is_finite() || rounded == f16::ZERO => Err(Loss::ScaleOutOfRange(scale)),
            rounded if allows_rounding => Ok((Self::I2s(rounded), ((rounded.to_f32() - scale) / scale).abs())),
            _ => Err(Loss::InexactScale(scale)),
        }
    }

    pub fn block_type(self) -> TensorType {
        match self {
            Self::Blocks(format) => TensorType::from_format(format),
            Self::I2s(_) => TensorType::I2_S,
        }
    }
}

/// In each 32-byte block, bits `7 - 2n` and `6 - 2n` of byte `m` are element `32n + m`, plus one.
fn unpack_i2_s(blocks: &[u8], weights: &mut [i8]) {
    for (block, weights) in blocks.as_chunks::<32>().0.iter().zip(weights.as_chunks_mut::<128>().0) {
        for (plane, weights) in weights.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            for (weight, byte) in weights.iter_mut().zip(block) {
                *weight = (byte >> (6 - 2 * plane) & 3) as i8 - 1;
            }
        }
    }
}

fn find_code_3(weights: &[i8]) -> Option<usize> {
    memchr::memchr(2, bytemuck::cast_slice(weights))
}

/// Returns one scale for consecutive blocks, and adjusts their `weights` to it. On failure, returns two unequal scales.
///
/// A block whose values are all zero accepts any finite scale, and negating a block's weights negates its scale.
fn merge_scales(scales: &[f16], weights: &mut [i8]) -> Result<f16, (f16, f16)> {
    let Some(&unequal) = scales.iter().find(|scale| scale.to_bits() != scales[0].to_bits()) else {
        return Ok(scales[0]);
    };
    if !scales.iter().all(|scale| scale.is_finite()) {
        return Err((scales[0], unequal));
    }
    let block_length = weights.len() / scales.len();
    // Code 3 has no negation, so a block that has it determines the sign.
    let nonzero_blocks = scales.iter().zip(weights.chunks(block_length));
    let nonzero_blocks =
        nonzero_blocks.filter(|(scale, block)| **scale != f16::ZERO && block.iter().any(|&weight| weight != 0));
    let merged =
        nonzero_blocks.min_by_key(|(_, block)| find_code_3(block).is_none()).map_or(f16::ZERO, |(&scale, _)| scale);
    for (&scale, block) in scales.iter().zip(weights.chunks_mut(block_length)) {
        if scale == f16::ZERO {
            block.fill(0);
        } else if scale == -merged && find_code_3(block).is_none() {
            block.iter_mut().for_each(|weight| *weight = -*weight);
        } else if scale != merged && block.iter().any(|&weight| weight != 0) {
            return Err((merged, scale));
        }
    }
    Ok(merged)
}

/// Reusable buffers for converting one chunk.
#[derive(Default)]
pub struct Transcoder {
    engine: Engine,
    weights: Vec<i8>,
    source_scales: Vec<f16>,
    target_scales: Vec<f16>,
    output: Vec<u8>,
}

impl Transcoder {
    /// Converts `input`, which holds a whole number of blocks of both formats, starting at weight `first_index`.
    pub fn transcode(&mut self, source: Source, input: &[u8], target: Format, first_index: u64) -> Result<&[u8], Loss> {
        let Self { engine, weights, source_scales, target_scales, output } = self;
        let source_length = source.block_type().block_length as usize;
        let block_count = input.len() / source.block_type().block_bytes as usize;
        weights.resize(block_count * source_length, 0);
        source_scales.clear();
        match source {
            Source::Blocks(format) => {
                engine
                    .unpack(format, input, weights)
                    .expect("`input` is whole blocks, and `weights` is sized for them");
                source_scales.extend(format.iter_scales(input));
            }
            Source::I2s(scale) => {
                unpack_i2_s(input, weights);
                source_scales.resize(block_count, scale);
                // BitNet's kernels read code 3 as +2, and its dequantizer reads it as 0.
                if let Some(offset) = find_code_3(weights) {
                    return Err(Loss::UndefinedCode { index: first_index + offset as u64 });
                }
            }
        }

        if matches!(target, Format::TQ1_0 | Format::PTQ1_0) && find_code_3(weights).is_some() {
            for (block_index, block) in weights.chunks_mut(source_length).enumerate() {
                match find_code_3(block) {
                    Some(_) if source_scales[block_index] == f16::ZERO => block.fill(0),
                    Some(offset) => {
                        return Err(Loss::Code3 { index: first_index + (block_index * source_length + offset) as u64 });
                    }
                    None => {}
                }
            }
        }

        let target_length = target.block_length();
        target_scales.clear();
        if target_length <= source_length {
            let split_count = source_length / target_length;
            source_scales.iter().for_each(|&scale| target_scales.extend(std::iter::repeat_n(scale, split_count)));
        } else {
            let groups = source_scales.chunks(target_length / source_length).zip(weights.chunks_mut(target_length));
            for (group_index, (scales, weights)) in groups.enumerate() {
                let index = first_index + (group_index * target_length) as u64;
                let scale = merge_scales(scales, weights);
                target_scales.push(scale.map_err(|(first, second)| Loss::UnequalScales { index, first, second })?);
            }
        }
        output.resize(target_scales.len() * target.block_bytes(), 0);
        target.pack_blocks(weights, target_scales, output);
        Ok(output)
    }
}
