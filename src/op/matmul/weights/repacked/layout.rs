//! The sizes and addresses of the repacked layout.

use crate::format::Packing;
use crate::{Format, Isa};
use std::ops::Range;

/// Vectors of 32-bit lanes that hold a tile's rows. One vector of bytes holds them all.
pub(crate) const TILE_VECTORS: usize = 4;
/// Tiles whose superblocks are adjacent in memory, so that a kernel reuses each activation table from L1.
pub(crate) const GROUP_TILES: usize = 4;
/// The weights of a row that the encodings pack without padding.
pub(crate) const SEGMENT_LENGTH: usize = 128;

/// How a tile's weights are packed into bytes.
pub(crate) trait Encoding {
    const IS_BINARY: bool;
    /// Vectors for one segment of a tile.
    const SEGMENT_VECTORS: usize;
    /// Vectors from one sub-block of a pair to the other.
    const SUB_BLOCK_VECTORS: usize;
    /// Vectors from one pair of sub-blocks of a segment to the other.
    const PAIR_VECTORS: usize;
}

/// One bit for each weight.
pub(crate) struct Binary;
/// Five bits for three weights.
pub(crate) struct Triples;

impl Encoding for Binary {
    const IS_BINARY: bool = true;
    const SEGMENT_VECTORS: usize = 16;
    const SUB_BLOCK_VECTORS: usize = 4;
    const PAIR_VECTORS: usize = 8;
}

impl Encoding for Triples {
    const IS_BINARY: bool = false;
    const SEGMENT_VECTORS: usize = 27;
    const SUB_BLOCK_VECTORS: usize = 6;
    const PAIR_VECTORS: usize = 13;
}

impl Triples {
    /// In a sub-block: the vector with the signs of triples 0 to 7.
    pub const SIGNS: usize = 5;
    /// In a pair of sub-blocks: the vector with the indices of their last two weights.
    pub const REMAINDERS: usize = 12;
    /// In a segment: the vector with the signs of each sub-block's triples 8 and 9.
    pub const EXTRA_SIGNS: usize = 26;
}

/// The repacked layout of one format's matrices, for one row length and vector width.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RepackedLayout {
    pub format: Format,
    /// Rows in a tile, which is also the bytes in a vector.
    pub tile_rows: usize,
    /// Superblocks in a row.
    pub superblock_count: usize,
    /// Whether the two blocks of each superblock have equal scales, which are then stored once.
    pub shares_scales: bool,
}

/// Consecutive tiles of one row group.
#[derive(Clone)]
pub(crate) struct TileRange {
    /// The byte offset of the first tile's first superblock in the matrix.
    pub offset: usize,
    /// Bytes from one superblock of a tile to the next.
    pub superblock_stride: usize,
    pub rows: Range<usize>,
}

impl RepackedLayout {
    /// `None` if `isa` has no kernels for this layout, or if a row is not a whole number of superblocks.
    pub fn new(isa: Isa, format: Format, row_length: usize) -> Option<Self> {
        let tile_rows = match isa {
            Isa::Avx2 | Isa::AvxVnni | Isa::Avx512 => TILE_VECTORS * isa.params().lanes,
            // With 128-bit registers, a lookup takes more instructions than Arm's `sdot` does in place.
            Isa::Portable | Isa::DotProd | Isa::I8mm => return None,
        };
        let layout = Self { format, tile_rows, superblock_count: 0, shares_scales: false };
        let superblock_count = row_length / layout.superblock_length();
        (superblock_count > 0 && row_length.is_multiple_of(layout.superblock_length()))
            .then_some(Self { superblock_count, ..layout })
    }

    pub fn is_binary(&self) -> bool {
        matches!(self.format.layout().packing, Packing::Bits)
    }

    /// The shortest run of weights that is a whole number of both segments and blocks.
    pub fn superblock_length(&self) -> usize {
        self.format.block_length().max(SEGMENT_LENGTH)
    }

    pub fn blocks_per_superblock(&self) -> usize {
        self.superblock_length() / self.format.block_length()
    }

    pub fn scales_per_superblock(&self) -> usize {
        if self.shares_scales { 1 } else { self.blocks_per_superblock() }
    }

    /// The offset of the scales in a tile's superblock.
    pub fn scales_offset(&self) -> usize {
        let segment_vectors = if self.is_binary() { Binary::SEGMENT_VECTORS } else { Triples::SEGMENT_VECTORS };
        self.superblock_length() / SEGMENT_LENGTH * segment_vectors * self.tile_rows
    }

    /// Bytes from the scales of a superblock's first block to those of its second.
    pub fn scales_stride(&self) -> usize {
        if self.shares_scales { 0 } else { size_of::<u16>() * self.tile_rows }
    }

    /// Bytes of one superblock of one tile.
    pub fn superblock_bytes(&self) -> usize {
        self.scales_offset() + self.scales_per_superblock() * size_of::<u16>() * self.tile_rows
    }

    pub fn group_rows(&self) -> usize {
        GROUP_TILES * self.tile_rows
    }

    /// Bytes of a matrix with `row_count` rows. Its last tile is padded.
    pub fn get_matrix_bytes(&self, row_count: usize) -> usize {
        row_count.div_ceil(self.tile_rows) * self.superblock_count * self.superblock_bytes()
    }

    /// Splits `rows` of a matrix with `row_count` rows at the row groups, and into at most `max_tile_count` tiles.
    /// `rows.start` must be a multiple of `tile_rows`.
    pub fn split_rows(
        self,
        row_count: usize,
        mut rows: Range<usize>,
        max_tile_count: usize,
    ) -> impl Iterator<Item = TileRange> {
        debug_assert!(rows.start.is_multiple_of(self.tile_rows) && rows.end <= row_count);
        std::iter::from_fn(move || {
            if rows.is_empty() {
                return None;
            }
            let group_start = rows.start - rows.start % self.group_rows();
            let group_end = row_count.min(group_start + self.group_rows());
            let end = rows.end.min(group_end).min(rows.start + max_tile_count * self.tile_rows);
            let start = std::mem::replace(&mut rows.start, end);
            Some(TileRange {
                offset: self.get_matrix_bytes(group_start)
                    + (start - group_start) / self.tile_rows * self.superblock_bytes(),
                superblock_stride: (group_end - group_start).div_ceil(self.tile_rows) * self.superblock_bytes(),
                rows: start..end,
            })
        })
    }
}
