//! The layouts that a matrix of weights can have in memory, and their decoders.

pub(crate) mod panel;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(crate) mod q2_0_avx512;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(crate) mod repacked;
mod tile;

use repacked::RepackedLayout;
pub(crate) use tile::{RowMajor, TileLayout, WeightMatrix, WeightTile, prefetch_bytes};

/// Kernels declare which of these they read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum WeightLayout {
    /// The file's layout: each row is a sequence of ggml's blocks.
    RowMajor,
    /// Ternel's own copy, with one row in each byte lane.
    Repacked(RepackedLayout),
}

impl WeightLayout {
    pub fn is_repacked(&self) -> bool {
        matches!(self, Self::Repacked(_))
    }

    /// # Panics
    /// If the layout is row-major.
    pub fn expect_repacked(&self) -> RepackedLayout {
        let Self::Repacked(layout) = *self else { panic!("the weights are not repacked") };
        layout
    }

    /// A chunk's first row must be a multiple of this.
    pub fn row_alignment(&self) -> usize {
        match self {
            Self::RowMajor => 1,
            Self::Repacked(layout) => layout.tile_rows,
        }
    }
}
