//! ggml's tensor types, as a GGUF file or a host defines them.

use serde::{Deserialize, Serialize};
use std::fmt;
use ternel::Format;

/// A type id with its block size. The id alone is ambiguous: see [`TensorType::LEGACY_Q2_0`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TensorType {
    pub id: u32,
    /// Elements in a block.
    pub block_length: u64,
    /// Bytes in a block, or 0 for a type that this command does not know.
    pub block_bytes: u64,
}

/// The id, name, block length and block bytes of each type that has no [`Format`].
#[rustfmt::skip]
const OTHER_TYPES: [(u32, &str, u64, u64); 32] = [
    (0, "F32", 1, 4), (1, "F16", 1, 2), (2, "Q4_0", 32, 18), (3, "Q4_1", 32, 20), (6, "Q5_0", 32, 22),
    (7, "Q5_1", 32, 24), (8, "Q8_0", 32, 34), (9, "Q8_1", 32, 36), (10, "Q2_K", 256, 84), (11, "Q3_K", 256, 110),
    (12, "Q4_K", 256, 144), (13, "Q5_K", 256, 176), (14, "Q6_K", 256, 210), (15, "Q8_K", 256, 292),
    (16, "IQ2_XXS", 256, 66), (17, "IQ2_XS", 256, 74), (18, "IQ3_XXS", 256, 98), (19, "IQ1_S", 256, 50),
    (20, "IQ4_NL", 32, 18), (21, "IQ3_S", 256, 110), (22, "IQ2_S", 256, 82), (23, "IQ4_XS", 256, 136),
    (24, "I8", 1, 1), (25, "I16", 1, 2), (26, "I32", 1, 4), (27, "I64", 1, 8), (28, "F64", 1, 8),
    (29, "IQ1_M", 256, 56), (30, "BF16", 1, 2), (36, "I2_S", 128, 32), (39, "MXFP4", 32, 17), (40, "NVFP4", 64, 36),
];

impl TensorType {
    /// PrismML's older builds and files store PQ2_0's 128-weight blocks under Q2_0's id.
    pub const LEGACY_Q2_0: Self = Self { id: Format::Q2_0.ggml_type(), ..Self::from_format(Format::PQ2_0) };
    /// BitNet's type. Its blocks have no scale; [`Self::I2_S_TRAILER_BYTES`] follow the last one.
    pub const I2_S: Self = Self { id: 36, block_length: 128, block_bytes: 32 };
    /// An I2_S tensor's f32 scale and its padding.
    pub const I2_S_TRAILER_BYTES: u64 = 32;

    pub const fn from_format(format: Format) -> Self {
        Self {
            id: format.ggml_type(),
            block_length: format.block_length() as u64,
            block_bytes: format.block_bytes() as u64,
        }
    }

    /// The usual meaning of `id`.
    pub fn from_id(id: u32) -> Self {
        let format = Format::ALL.into_iter().find(|format| format.ggml_type() == id);
        let other = OTHER_TYPES.iter().find(|entry| entry.0 == id);
        let (block_length, block_bytes) = other.map_or((1, 0), |entry| (entry.2, entry.3));
        format.map_or(Self { id, block_length, block_bytes }, Self::from_format)
    }

    /// The layout of the blocks, if Ternel has kernels for it.
    pub fn format(self) -> Option<Format> {
        let format = Format::ALL.into_iter().find(|&format| Self::from_format(format) == self);
        format.or((self == Self::LEGACY_Q2_0).then_some(Format::PQ2_0))
    }

    /// Whether this is F32, F16 or BF16.
    pub fn is_float(self) -> bool {
        matches!(self.id, 0 | 1 | 30)
    }

    pub fn is_known(self) -> bool {
        self.block_bytes > 0
    }

    /// The size of a tensor, which is 0 for an unknown type. It saturates at `u64::MAX`.
    pub fn tensor_bytes(self, element_count: u64) -> u64 {
        let trailer_bytes = if self == Self::I2_S { Self::I2_S_TRAILER_BYTES } else { 0 };
        (element_count / self.block_length).saturating_mul(self.block_bytes).saturating_add(trailer_bytes)
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.format(), OTHER_TYPES.iter().find(|entry| entry.0 == self.id)) {
            _ if *self == Self::LEGACY_Q2_0 => f.write_str("Q2_0 in blocks of 128 (PrismML's older fork)"),
            (Some(format), _) => f.write_str(format.name()),
            (None, Some(entry)) => f.write_str(entry.1),
            (None, None) => write!(f, "type {}", self.id),
        }
    }
}
