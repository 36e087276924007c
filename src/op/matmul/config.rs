//! What all chunks of one matmul have in common, and the packing of its activations.

use super::activations::PackedActivationBlock;
use super::activations::pack::pack_activations_entry;
use super::activations::quantize::quantize_activations_entry;
use super::activations::scheme::with_scheme;
use super::weights::WeightLayout;
use crate::error::{Result, checked_size};
use crate::format::SUB_BLOCK_LENGTH;
use crate::{Activation, Engine, Format, Isa};
use std::ops::Range;

/// Values that are quantized at a time, on the stack. It is a multiple of every block length.
const QUANTIZE_BATCH_LENGTH: usize = 1024;

pub(crate) use crate::op::layer::FromFloat;

/// A supported ISA, a valid pairing of formats, a row length in whole blocks, and the weights' layout.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MatmulConfig {
    pub engine: Engine,
    pub format: Format,
    pub activation: Activation,
    /// K: the weights in a row, and the values in a token.
    pub row_length: usize,
    pub layout: WeightLayout,
}

impl MatmulConfig {
    /// A configuration for weights in the file's layout.
    pub fn new(engine: Engine, format: Format, activation: Activation, row_length: usize) -> Result<Self> {
        engine.dot_kernel(format, activation)?;
        format.row_bytes(row_length)?;
        activation.row_bytes(row_length)?;
        checked_size("length", row_length, size_of::<f32>())?;
        Ok(Self { engine, format, activation, row_length, layout: WeightLayout::RowMajor })
    }

    pub fn isa(&self) -> Isa {
        self.engine.isa()
    }

    /// Weight blocks in a row.
    pub fn block_count(&self) -> usize {
        self.row_length / self.format.block_length()
    }

    /// Splits a row's blocks into ranges of at most `k_tile` weights.
    pub fn split_along_k(&self, k_tile: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let (block_count, step) = (self.block_count(), k_tile / self.format.block_length());
        (0..block_count).step_by(step).map(move |start| start..block_count.min(start + step))
    }

    /// Sub-blocks in a row, and so [`PackedActivationBlock`]s in a token.
    pub fn sub_block_count(&self) -> usize {
        self.row_length / SUB_BLOCK_LENGTH
    }

    /// Bytes of one token's packed activations.
    pub fn token_bytes(&self) -> usize {
        self.sub_block_count() * size_of::<PackedActivationBlock>()
    }

    /// Packs `value_count` activations that are already quantized.
    ///
    /// # Safety
    /// `quantized` must be valid for reads of `value_count` values in whole blocks of `self.activation`, and
    /// `packed` for writes of `value_count / 32` elements.
    pub unsafe fn pack_quantized(&self, quantized: *const u8, value_count: usize, packed: *mut PackedActivationBlock) {
        const ORDERS: [[u8; SUB_BLOCK_LENGTH]; Format::ALL.len()] = {
            let mut orders = [[0; SUB_BLOCK_LENGTH]; Format::ALL.len()];
            let mut index = 0;
            while index < orders.len() {
                orders[index] = Format::ALL[index].layout().packed_element_order();
                index += 1;
            }
            orders
        };
        let pack = with_scheme!(self.activation, |A| pack_activations_entry::<A>(self.isa()));
        // SAFETY: `self.engine` guarantees the ISA, and both buffers hold `value_count` values.
        unsafe { pack(&ORDERS[self.format as usize], quantized, packed, value_count / SUB_BLOCK_LENGTH) }
    }

    /// Quantizes and packs one token, with `host_quantizer` if there is one and otherwise with Ternel's.
    ///
    /// # Safety
    /// `values` must be valid for reads of `self.row_length` floats, and `packed` for writes of
    /// `self.sub_block_count()` elements. `host_quantizer` must produce blocks of `self.activation`.
    pub unsafe fn pack_f32(
        &self,
        values: *const f32,
        packed: *mut PackedActivationBlock,
        host_quantizer: Option<FromFloat>,
    ) {
        let quantize = with_scheme!(self.activation, |A| quantize_activations_entry::<A>(self.isa()));
        // Two bytes for each value are enough for either format, and u32 gives Q8_K its alignment.
        let mut buffer = std::mem::MaybeUninit::<[u32; QUANTIZE_BATCH_LENGTH / 2]>::uninit();
        let quantized = buffer.as_mut_ptr().cast();
        for start in (0..self.row_length).step_by(QUANTIZE_BATCH_LENGTH) {
            let value_count = QUANTIZE_BATCH_LENGTH.min(self.row_length - start);
            // SAFETY: `start + value_count` is within the row, and both are whole blocks.
            unsafe {
                match host_quantizer {
                    Some(from_float) => from_float(values.add(start), quantized, value_count as i64),
                    None => quantize(values.add(start), quantized, value_count / self.activation.block_length()),
                }
                self.pack_quantized(quantized, value_count, packed.add(start / SUB_BLOCK_LENGTH));
            }
        }
    }
}
