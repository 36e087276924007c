//! What a kernel declares about itself.

use crate::Error;
use crate::op::matmul::config::MatmulConfig;
use crate::op::matmul::operands::{Chunk, ChunkSize};

/// A family of matmul kernels. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive, parse_err_ty = Error, parse_err_fn = unknown_kernel)]
#[non_exhaustive]
pub enum Kernel {
    /// Multiplies a few tokens at a time, directly from the weights.
    Gemv,
    /// Decodes some rows once, and multiplies them with several tokens.
    Panel,
    /// Looks up precomputed sums of activations. It does not exist on Arm, and does not support code 3.
    Table,
}

impl Kernel {
    /// Every family.
    pub const ALL: [Self; 3] = [Self::Gemv, Self::Panel, Self::Table];

    /// The name in lower case.
    pub const fn name(self) -> &'static str {
        ["gemv", "panel", "table"][self as usize]
    }
}

fn unknown_kernel(_: &str) -> Error {
    Error::Unknown { what: "kernel; the kernels are gemv, panel and table" }
}

/// A kernel found code 3 in the weights, which it cannot compute. The chunk's results are unspecified.
#[derive(Debug)]
pub(crate) struct UnsupportedCode;

/// One entry of the kernel table.
#[derive(Debug)]
pub(crate) struct KernelEntry {
    #[cfg_attr(not(feature = "trial"), allow(dead_code, reason = "only the tests report it"))]
    pub name: &'static str,
    pub family: Kernel,
    /// Whether it can run on this ISA, pairing, row length and weight layout.
    pub supports: fn(&MatmulConfig) -> bool,
    /// If this is false, `run` may return [`UnsupportedCode`].
    pub supports_code_3: bool,
    /// The most rows in a chunk.
    pub max_row_count: usize,
    /// A matmul with fewer tokens does not consider this kernel, unless it is forced.
    pub min_token_count: usize,
    /// The number of tokens that cost as much as one. A remainder may be cheaper on another kernel.
    pub token_tile: usize,
    /// Cycles for each 32 columns of a chunk. Only the ratios between kernels matter.
    pub estimate_cost: fn(&MatmulConfig, ChunkSize) -> f32,
    /// The scratch, at any alignment, for any chunk up to this size.
    pub scratch_bytes: fn(&MatmulConfig, ChunkSize) -> usize,
    /// Computes a chunk.
    ///
    /// # Safety
    /// The chunk must be valid, meet `supports` and `max_row_count`, and the scratch must be valid for reads and
    /// writes of `scratch_bytes`.
    pub run: unsafe fn(&Chunk<'_>, *mut u8) -> Result<(), UnsupportedCode>,
}
