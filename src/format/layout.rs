//! The block layout of each weight format, and the element order that follows from it.

use super::blocks::{BlockPq2_0, BlockPtq1_0, BlockQ1_0, BlockQ2_0, BlockTq1_0, BlockTq2_0};
use super::descriptor::{self, TypeDescriptor};
use super::{Activation, Format, SUB_BLOCK_LENGTH};
use std::mem::offset_of;

/// How codes are packed into bytes. A code is the weight plus one.
#[derive(Clone, Copy)]
pub(crate) enum Packing {
    /// Eight consecutive elements per byte.
    Bits,
    /// Four consecutive elements per byte.
    Pairs,
    /// Four elements per byte, with a stride of 32 elements.
    PairPlanes,
    /// `five` bytes of five base-3 digits, then `four` bytes of four.
    Trits { five: usize, four: usize },
}

#[derive(Clone, Copy)]
pub(crate) struct BlockLayout {
    pub descriptor: TypeDescriptor,
    /// Short for `descriptor.block_length`.
    pub length: usize,
    /// Short for `descriptor.block_bytes`.
    pub bytes: usize,
    pub scale_offset: usize,
    pub codes_offset: usize,
    pub packing: Packing,
    pub activations: &'static [Activation],
}

impl Format {
    pub(crate) const fn layout(self) -> BlockLayout {
        macro_rules! describe {
            ($name:ident, $block:ty, $packing:expr, $($activation:ident),+) => {
                BlockLayout {
                    descriptor: descriptor::$name,
                    length: descriptor::$name.block_length,
                    bytes: descriptor::$name.block_bytes,
                    scale_offset: offset_of!($block, d),
                    codes_offset: offset_of!($block, qs),
                    packing: $packing,
                    activations: &[$(Activation::$activation),+],
                }
            };
        }
        match self {
            Self::Q2_0 => describe!(Q2_0, BlockQ2_0, Packing::Pairs, Q8_0),
            Self::Q1_0 => describe!(Q1_0, BlockQ1_0, Packing::Bits, Q8_0),
            Self::TQ1_0 => describe!(TQ1_0, BlockTq1_0, Packing::Trits { five: 48, four: 4 }, Q8_K, Q8_0),
            Self::TQ2_0 => describe!(TQ2_0, BlockTq2_0, Packing::PairPlanes, Q8_K),
            Self::PQ2_0 => describe!(PQ2_0, BlockPq2_0, Packing::Pairs, Q8_K, Q8_0),
            Self::PTQ1_0 => describe!(PTQ1_0, BlockPtq1_0, Packing::Trits { five: 24, four: 2 }, Q8_0),
        }
    }
}

impl BlockLayout {
    pub const fn sub_block_count(&self) -> usize {
        self.length / SUB_BLOCK_LENGTH
    }

    pub const fn supports(&self, activation: Activation) -> bool {
        let activations = self.activations;
        activations[0] as u8 == activation as u8 || activations[activations.len() - 1] as u8 == activation as u8
    }

    /// Returns the index of the code byte that holds `element`, and the index of its digit in that byte.
    pub const fn locate(&self, element: usize) -> (usize, usize) {
        match self.packing {
            Packing::Bits => (element / 8, element % 8),
            Packing::Pairs => (element / 4, element % 4),
            Packing::PairPlanes => (element / 128 * 32 + element % 32, element % 128 / 32),
            Packing::Trits { five, four } => {
                let mut start = 0;
                let mut group_bytes = 32;
                while start < five {
                    if start + group_bytes > five {
                        group_bytes /= 2;
                    } else if element >= 5 * (start + group_bytes) {
                        start += group_bytes;
                    } else {
                        return (start + (element - 5 * start) % group_bytes, (element - 5 * start) / group_bytes);
                    }
                }
                (five + (element - 5 * five) % four, (element - 5 * five) / four)
            }
        }
    }

    /// The order in which the matmul kernels process the elements of a sub-block. A k-group is the same digit of four
    /// consecutive bytes, so the weights need no shuffle.
    pub const fn packed_element_order(&self) -> [u8; SUB_BLOCK_LENGTH] {
        let mut order = [0; SUB_BLOCK_LENGTH];
        let mut position = 0;
        while position < SUB_BLOCK_LENGTH {
            let (k_group, byte) = (position / 4, position % 4);
            order[position] = match self.packing {
                Packing::Bits => 8 * byte + k_group,
                Packing::Pairs => k_group / 4 * 16 + 4 * byte + k_group % 4,
                Packing::PairPlanes | Packing::Trits { .. } => position,
            } as u8;
            position += 1;
        }
        order
    }
}
