//! Weights as byte offsets into the lookup tables, computed once for all tokens.
//!
//! ```text
//! offsets: [sub-block][row tile][offset word][row of 8]   u64
//! scales:  [block][row]                                    f32
//! ```

use super::tables::{MAX_OFFSET_WORDS, TableSet, combine_codes};
use crate::codec::Codec;
use crate::format::SUB_BLOCK_LENGTH;
use crate::op::matmul::config::MatmulConfig;
use crate::op::matmul::weights::repacked::{DigitTables, TileColumns};
use crate::op::matmul::weights::{RowMajor, TileLayout, WeightTile, prefetch_bytes};
use crate::op::{BumpAllocator, CACHE_LINE};
use crate::simd::{Simd, Simd256, SimdBytes, multiversion, unroll};

/// The most weights of a row in a panel.
pub(super) const K_TILE: usize = 512;
/// Rows that are indexed together.
pub(super) const ROW_TILE: usize = 8;

/// Up to `K_TILE` columns of a chunk's rows. Every pointer is aligned to 32 bytes.
#[derive(Clone, Copy)]
pub(super) struct LutPanel {
    pub offsets: [*mut u8; K_TILE / SUB_BLOCK_LENGTH],
    pub scales: *mut f32,
    /// A multiple of `ROW_TILE`, and of the rows in a repacked tile.
    pub row_count: usize,
}

impl LutPanel {
    pub fn allocate(allocator: &mut BumpAllocator, config: &MatmulConfig, row_count: usize) -> Self {
        let row_count = row_count.next_multiple_of(ROW_TILE.max(config.layout.row_alignment()));
        let length = config.row_length.min(K_TILE);
        // The padding keeps a row's sub-blocks out of one cache set. It grows with the index, because a Zen 3
        // prefetches along an even stride for half a megabyte, into another thread's scratch. Between cores on two
        // dies that costs a third of the speed.
        let get_byte_count = |sub_block: usize| {
            let is_used = sub_block < length / SUB_BLOCK_LENGTH;
            if is_used {
                row_count * size_of::<[u64; MAX_OFFSET_WORDS]>() + 2 * CACHE_LINE * (sub_block + 1)
            } else {
                0
            }
        };
        Self {
            offsets: std::array::from_fn(|sub_block| allocator.allocate(get_byte_count(sub_block))),
            scales: allocator.allocate(length / config.format.block_length() * row_count),
            row_count,
        }
    }

    /// Stores the offsets of one sub-block of the eight rows from `first_row` on.
    ///
    /// # Safety
    /// The panel must have that sub-block and those rows, and `first_row` must be a multiple of `ROW_TILE`.
    #[cfg_attr(optimized, inline(always))]
    unsafe fn store_offsets<S: Simd, T: TableSet>(&self, s: S, sub_block: usize, first_row: usize, words: [S::V; 2]) {
        debug_assert!(S::LANES == ROW_TILE && first_row.is_multiple_of(ROW_TILE) && first_row < self.row_count);
        let output =
            self.offsets[sub_block].cast::<[[u32; 2]; ROW_TILE]>().wrapping_add(first_row / ROW_TILE * T::OFFSET_WORDS);
        for index in 0..T::OFFSET_WORDS {
            // SAFETY: a vector has `ROW_TILE` lanes, and each tile of rows has `T::OFFSET_WORDS` u64 for each.
            unsafe {
                let [low, high]: [[u32; ROW_TILE]; 2] = std::mem::transmute_copy(&T::pack_offsets(s, words, index));
                let mut interleaved = [[0; 2]; ROW_TILE];
                unroll!(row < ROW_TILE => { interleaved[row] = [low[row], high[row]]; });
                output.add(index).write(interleaved);
            }
        }
    }
}

/// Fills the panel with `tile`. Returns false at the first code 3, which the tables do not contain.
///
/// # Safety
/// `tile` must be valid for reads of row-major blocks of `C`, with at most `K_TILE` weights in a row. `panel` must have
/// `tile.row_count` rows of that length.
#[inline(always)]
unsafe fn fill_from_row_major<S: Simd256, C: Codec, T: TableSet>(s: S, tile: &WeightTile, panel: &LutPanel) -> bool {
    debug_assert!(tile.row_count <= panel.row_count);
    for first_row in (0..tile.row_count).step_by(ROW_TILE) {
        // SAFETY: `tile` is valid for reads, and has the row `first_row`.
        let mut reader = unsafe { RowMajor::create_reader::<S, C>(tile, first_row) };
        for row in first_row + 4 * ROW_TILE..first_row + 5 * ROW_TILE {
            prefetch_bytes(s, tile.row_ptr(row), tile.block_count * C::BYTES + 63);
        }
        // Bit 2 of a byte is set once that byte has held code 3.
        let mut incremented_codes = s.zero();
        for block in 0..tile.block_count {
            // `[sub-block][k-group]`, and how many of each sub-block have been emitted.
            let (mut k_groups, mut emitted_counts) = ([[s.zero(); 8]; 8], [0; 8]);
            // SAFETY: `block` is below `tile.block_count`, and the panel has the eight rows from `first_row` on.
            unsafe {
                let block_scales = RowMajor::read_block::<S, C>(
                    s,
                    &mut reader,
                    block,
                    #[inline(always)]
                    |k_group, codes| {
                        if C::HAS_CODE_3 {
                            incremented_codes = s.or(incremented_codes, s.add32(codes, s.splat(0x0101_0101)));
                        }
                        let sub_block = k_group / 8;
                        k_groups[sub_block][k_group % 8] = codes;
                        emitted_counts[sub_block] += 1;
                        if emitted_counts[sub_block] == 8 {
                            let words = combine_codes::<S, T>(s, &k_groups[sub_block]);
                            panel.store_offsets::<S, T>(s, block * C::SUB_BLOCKS + sub_block, first_row, words);
                        }
                    },
                );
                s.store(panel.scales.add(block * panel.row_count + first_row), block_scales);
            }
        }
        if s.reduce_i16(s.and(incremented_codes, s.splat(0x0404_0404))) != 0 {
            return false;
        }
    }
    true
}

/// Fills the panel's rows from `first_row` on with one tile of repacked weights.
///
/// # Safety
/// `columns` must be valid for reads, in the encoding of `T` for 256-bit vectors, and number at most `K_TILE`. `panel`
/// must have a whole tile of rows of that length from `first_row` on, which is a multiple of `ROW_TILE`.
#[inline(always)]
unsafe fn fill_from_repacked<S: SimdBytes, T: TableSet>(
    s: S,
    columns: &TileColumns<'_>,
    panel: &LutPanel,
    first_row: usize,
) {
    let (scales, row_count) = (panel.scales, panel.row_count);
    // SAFETY: each vector's rows, and each sub-block and block of `columns`, lie in the panel.
    unsafe {
        columns.read::<S, T::Encoding>(
            s,
            const { &DigitTables::new(T::RADIX) },
            #[inline(always)]
            |sub_block, vector, words| panel.store_offsets::<S, T>(s, sub_block, first_row + vector * ROW_TILE, words),
            #[inline(always)]
            |block, vector, value| s.store(scales.add(block * row_count + first_row + vector * ROW_TILE), value),
        );
    }
}

multiversion!(Lut256: pub(super) fill_from_row_major_entry = fill_from_row_major<C: Codec, T: TableSet>(
    tile: &WeightTile, panel: &LutPanel
) -> bool);
multiversion!(Avx2: pub(super) fill_from_repacked_entry = fill_from_repacked<T: TableSet>(
    columns: &TileColumns<'_>, panel: &LutPanel, first_row: usize
));
