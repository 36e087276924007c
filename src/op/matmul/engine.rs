//! `Engine`: the safe API for operations on a single row.

use super::activations::quantize::quantize_activations_entry;
use super::activations::scheme::{with_pairing, with_scheme};
use super::row::convert::{dequantize_entry, dot_f32_entry, unpack_entry};
use super::row::dot::{Dot, dot_entry};
use super::row::quantize::quantize_entry;
use crate::codec::with_codec;
use crate::error::{Result, check_capacity, checked_size, count_blocks};
use crate::op::matmul::row::dot_avx512::dot_avx512_entry;
use crate::settings::settings;
use crate::{Activation, Error, Format, Isa};

/// The kernels for one ISA that this CPU supports.
///
/// Rows are bytes in ggml's layout, at any alignment. An output may be longer than required; the remaining elements are
/// not modified.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Engine(Isa);

impl Default for Engine {
    /// Uses the best ISA that this CPU supports, or the one that `TERNEL_ISA` names.
    fn default() -> Self {
        Self(settings().isa)
    }
}

impl Engine {
    /// Uses `isa`, or returns [`Error::Unsupported`] if this CPU or operating system does not support it.
    pub fn new(isa: Isa) -> Result<Self> {
        if isa.is_supported() { Ok(Self(isa)) } else { Err(Error::Unsupported(isa)) }
    }

    /// Uses `isa` without feature detection, for tests that emulate the missing instructions.
    ///
    /// # Safety
    /// Every instruction of `isa` must execute correctly in this process.
    #[doc(hidden)]
    pub unsafe fn emulated(isa: Isa) -> Self {
        Self(isa)
    }

    /// The ISA that this engine uses.
    pub fn isa(self) -> Isa {
        self.0
    }

    /// Writes the weights of `row` as -1, 0, +1 or +2, without their scales.
    pub fn unpack(self, format: Format, row: &[u8], out: &mut [i8]) -> Result<()> {
        let (block_count, length) = get_row_size(format, row)?;
        check_capacity("out", out.len(), length)?;
        // SAFETY: the CPU supports `self.0`. `row` has `block_count` blocks, and `out` at least `length` elements.
        unsafe { with_codec!(format, |C| unpack_entry::<C>(self.0))(row.as_ptr(), out.as_mut_ptr(), block_count) };
        Ok(())
    }

    /// Writes the weights of `row` times their scales.
    pub fn dequantize(self, format: Format, row: &[u8], out: &mut [f32]) -> Result<()> {
        let (block_count, length) = get_row_size(format, row)?;
        check_capacity("out", out.len(), length)?;
        // SAFETY: the CPU supports `self.0`. `row` has `block_count` blocks, and `out` at least `length` elements.
        unsafe { with_codec!(format, |C| dequantize_entry::<C>(self.0))(row.as_ptr(), out.as_mut_ptr(), block_count) };
        Ok(())
    }

    /// Quantizes weights as ggml's reference quantizers do. A NaN or an infinity is an error.
    pub fn quantize(self, format: Format, values: &[f32], out: &mut [u8]) -> Result<()> {
        let block_count = count_blocks("values", values.len(), format.block_length())?;
        check_capacity("out", out.len(), format.row_bytes(values.len())?)?;
        // A fold without an early exit vectorizes. The search for the index runs only on failure.
        if values.iter().fold(false, |found, value| found | !value.is_finite()) {
            return Err(Error::NotFinite { index: values.iter().take_while(|value| value.is_finite()).count() });
        }
        // SAFETY: the CPU supports `self.0`. `values` fills `block_count` blocks, and `out` has capacity for them.
        unsafe { with_codec!(format, |C| quantize_entry::<C>(self.0))(values.as_ptr(), out.as_mut_ptr(), block_count) };
        Ok(())
    }

    /// Quantizes activations as ggml does on x86, NaN and infinities included.
    pub fn quantize_activations(self, activation: Activation, values: &[f32], out: &mut [u8]) -> Result<()> {
        let block_count = count_blocks("values", values.len(), activation.block_length())?;
        check_capacity("out", out.len(), activation.row_bytes(values.len())?)?;
        // SAFETY: the CPU supports `self.0`. `values` fills `block_count` blocks, and `out` has capacity for them.
        unsafe {
            with_scheme!(activation, |A| quantize_activations_entry::<A>(self.0))(
                values.as_ptr(),
                out.as_mut_ptr(),
                block_count,
            )
        };
        Ok(())
    }

    /// The dot product of `row` with quantized activations of the same length.
    pub fn dot(self, format: Format, row: &[u8], activation: Activation, activations: &[u8]) -> Result<f32> {
        let dot = self.dot_kernel(format, activation)?;
        let (block_count, length) = get_row_size(format, row)?;
        check_length("activations", activations.len(), activation.row_bytes(length)?)?;
        // SAFETY: the CPU supports `self.0`. `row` has `block_count` blocks, and `activations` `length` values.
        Ok(unsafe { dot(row.as_ptr(), activations.as_ptr(), block_count) })
    }

    /// The dot product of `row` with f32 activations of the same length.
    ///
    /// The summation order is the same on every ISA. Element e belongs to lane e mod 32. In each block, a lane starts
    /// from 0 and computes `sum = fma(weight, value, sum)` for its elements in order, then `total = fma(scale, sum,
    /// total)`. At the end lane l + 16 is added to lane l, then l + 8, l + 4, l + 2 and l + 1.
    pub fn dot_f32(self, format: Format, row: &[u8], values: &[f32]) -> Result<f32> {
        let (block_count, length) = get_row_size(format, row)?;
        check_length("values", values.len(), length)?;
        // SAFETY: the CPU supports `self.0`. `row` has `block_count` blocks, and `values` has `length` elements.
        Ok(unsafe { with_codec!(format, |C| dot_f32_entry::<C>(self.0))(row.as_ptr(), values.as_ptr(), block_count) })
    }

    pub(crate) fn dot_kernel(self, format: Format, activation: Activation) -> Result<Dot> {
        if !format.layout().supports(activation) {
            return Err(Error::Pairing { format, activation });
        }
        if format == Format::Q2_0 && self.0 == Isa::Avx512 {
            return Ok(dot_avx512_entry(self.0));
        }
        Ok(with_pairing!(format, activation, |C, A| dot_entry::<C, A>(self.0)))
    }
}

/// Returns `(block_count, length)` of `row`.
fn get_row_size(format: Format, row: &[u8]) -> Result<(usize, usize)> {
    let block_count = count_blocks("row_bytes", row.len(), format.block_bytes())?;
    Ok((block_count, checked_size("row", block_count, format.block_length())?))
}

fn check_length(what: &'static str, size: usize, expected: usize) -> Result<()> {
    if size == expected { Ok(()) } else { Err(Error::LengthMismatch { what, size, expected }) }
}
