//! The weight and activation formats: their sizes and their element order.

pub mod blocks;
#[cfg(feature = "cli")]
mod codes;
pub(crate) mod descriptor;
mod layout;

use crate::error::{Error, Result, checked_size, count_blocks};
use descriptor::TypeDescriptor;
pub(crate) use layout::{BlockLayout, Packing};

/// The length of a sub-block: the weights that are multiplied by one Q8_0 block. It divides every block length.
pub(crate) const SUB_BLOCK_LENGTH: usize = descriptor::Q8_0.block_length;
/// The maximum block length of any format.
pub(crate) const MAX_BLOCK_LENGTH: usize = 256;

/// A weight format, with ggml's block layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString)]
#[strum(ascii_case_insensitive, parse_err_ty = Error, parse_err_fn = unknown_format)]
#[cfg_attr(feature = "cli", derive(serde::Serialize, serde::Deserialize))]
#[allow(non_camel_case_types, reason = "ggml's names")]
#[non_exhaustive]
pub enum Format {
    /// 64 two-bit weights in 18 bytes.
    Q2_0,
    /// 128 one-bit weights in 18 bytes.
    Q1_0,
    /// 256 base-3 weights in 54 bytes.
    TQ1_0,
    /// 256 two-bit weights in 66 bytes.
    TQ2_0,
    /// 128 two-bit weights in 34 bytes, from PrismML's fork.
    PQ2_0,
    /// 128 base-3 weights in 28 bytes, from PrismML's fork.
    PTQ1_0,
}

impl Format {
    /// Every format.
    pub const ALL: [Self; 6] = [Self::Q2_0, Self::Q1_0, Self::TQ1_0, Self::TQ2_0, Self::PQ2_0, Self::PTQ1_0];

    /// The name in upper case, such as `Q2_0`.
    pub const fn name(self) -> &'static str {
        self.layout().descriptor.name
    }

    /// The type id in ggml and in GGUF files.
    pub const fn ggml_type(self) -> u32 {
        self.layout().descriptor.type_id
    }

    /// Weights in one block.
    pub const fn block_length(self) -> usize {
        self.layout().length
    }

    /// Bytes in one block.
    pub const fn block_bytes(self) -> usize {
        self.layout().bytes
    }

    /// The activation formats that this format supports. The first is ggml's `vec_dot_type`.
    pub const fn activations(self) -> &'static [Activation] {
        self.layout().activations
    }

    /// Bytes in a row of `length` weights.
    pub fn row_bytes(self, length: usize) -> Result<usize> {
        Ok(count_blocks("length", length, self.block_length())? * self.block_bytes())
    }

    /// The scale of block `index` of `row`.
    pub fn block_scale(self, row: &[u8], index: usize) -> Result<f32> {
        let BlockLayout { bytes, scale_offset, .. } = self.layout();
        count_blocks("row_bytes", row.len(), bytes)?;
        let end = checked_size("index", index.saturating_add(1), bytes)?;
        crate::error::check_capacity("row", row.len(), end)?;
        let offset = end - bytes + scale_offset;
        Ok(half::f16::from_le_bytes([row[offset], row[offset + 1]]).to_f32_const())
    }
}

/// A format of quantized activations, with ggml's block layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString)]
#[strum(ascii_case_insensitive, parse_err_ty = Error, parse_err_fn = unknown_activation)]
#[allow(non_camel_case_types, reason = "ggml's names")]
#[non_exhaustive]
pub enum Activation {
    /// 32 values with an f16 scale.
    Q8_0,
    /// 256 values with an f32 scale.
    Q8_K,
}

impl Activation {
    /// Every activation format.
    pub const ALL: [Self; 2] = [Self::Q8_0, Self::Q8_K];

    const fn descriptor(self) -> TypeDescriptor {
        match self {
            Self::Q8_0 => descriptor::Q8_0,
            Self::Q8_K => descriptor::Q8_K,
        }
    }

    /// The name in upper case, such as `Q8_0`.
    pub const fn name(self) -> &'static str {
        self.descriptor().name
    }

    /// The type id in ggml.
    pub const fn ggml_type(self) -> u32 {
        self.descriptor().type_id
    }

    /// Values in one block.
    pub const fn block_length(self) -> usize {
        self.descriptor().block_length
    }

    /// Bytes in one block.
    pub const fn block_bytes(self) -> usize {
        self.descriptor().block_bytes
    }

    /// Bytes in a row of `length` values.
    pub fn row_bytes(self, length: usize) -> Result<usize> {
        checked_size("length", count_blocks("length", length, self.block_length())?, self.block_bytes())
    }
}

fn unknown_format(_: &str) -> Error {
    Error::Unknown { what: "format; expected Q2_0, Q1_0, TQ1_0, TQ2_0, PQ2_0 or PTQ1_0" }
}

fn unknown_activation(_: &str) -> Error {
    Error::Unknown { what: "activation format; expected Q8_0 or Q8_K" }
}
