//! Weights split into table indices and codes, once for all tokens.
//!
//! ```text
//! vectors: [row tile][sub-block][4 vectors of 32 u16 indices, then [multiplied k-group][2 vectors of codes]]
//! scales:  [row tile][block][2 vectors of f32]
//! ```
//!
//! Byte j of each of the first `LOOKUP_K_GROUPS` k-groups is one digit of the index into table j.

use crate::codec::Codec;
use crate::format::SUB_BLOCK_LENGTH;
use crate::op::BumpAllocator;
use crate::op::matmul::activations::scheme::{Q8_K, Scheme};
use crate::op::matmul::config::MatmulConfig;
use crate::op::matmul::kernels::tiling::interleave_u16;
use crate::op::matmul::weights::panel::PANEL_VECTORS;
use crate::op::matmul::weights::{TileLayout, WeightTile, prefetch_bytes};
use crate::simd::{Simd512, multiversion, unroll};

/// Rows that are multiplied together.
pub(super) const ROW_TILE: usize = 32;
/// The most weights of a row in a panel: the tables of a token tile stay in L1, and the panel in L2.
pub(super) const K_TILE: usize = 256;
/// Tables for one sub-block of a token, and so index vectors for one sub-block of a row tile.
pub(super) const TABLE_COUNT: usize = 4;
/// The most bytes for one sub-block of a row tile, when five k-groups are multiplied.
const MAX_SUB_BLOCK_BYTES: usize = 64 * (TABLE_COUNT + PANEL_VECTORS * 5);
/// The lookups run one accumulation group ahead, so they read this many sub-blocks past the panel's end.
const PADDING_SUB_BLOCKS: usize = Q8_K::GROUP_SUB_BLOCKS;

/// Up to `K_TILE` columns of a chunk's rows. Both pointers are aligned to 64 bytes.
#[derive(Clone, Copy)]
pub(super) struct HybridPanel {
    pub vectors: *mut u8,
    pub scales: *mut f32,
}

impl HybridPanel {
    pub fn allocate(allocator: &mut BumpAllocator, config: &MatmulConfig, row_count: usize) -> Self {
        let (tile_count, length) = (row_count.div_ceil(ROW_TILE), config.row_length.min(K_TILE));
        let sub_block_count = tile_count * length / SUB_BLOCK_LENGTH + PADDING_SUB_BLOCKS;
        Self {
            vectors: allocator.allocate(sub_block_count * MAX_SUB_BLOCK_BYTES),
            scales: allocator.allocate(tile_count * ROW_TILE * length / config.format.block_length()),
        }
    }
}

/// How a codec's k-groups are divided between lookups and multiplications.
pub(super) trait HybridSplit: Codec {
    /// The number of codes that a weight can have, leaving out code 3.
    const RADIX: usize = if Self::HAS_CODE_1 { 3 } else { 2 };
    /// The difference between two neighbouring codes.
    const CODE_STEP: usize = 2 / (Self::RADIX - 1);
    /// The k-groups that are looked up: as many digits as a table of 32 entries can distinguish.
    const LOOKUP_K_GROUPS: usize = 32usize.ilog(Self::RADIX) as usize;
    /// Bytes of `K_TILE` weights in the file's layout.
    const K_TILE_BYTES: usize = K_TILE / Self::LENGTH * Self::BYTES;
    const SUB_BLOCK_VECTORS: usize = TABLE_COUNT + PANEL_VECTORS * (8 - Self::LOOKUP_K_GROUPS);

    /// `[pair of digits][table entry][digit of the pair]`: the code that the entry stands for.
    const ENTRY_CODES: [[u8; 64]; 3] = {
        let mut codes = [[0; 64]; 3];
        let mut index = 0;
        while index < 32 * Self::LOOKUP_K_GROUPS {
            let (digit, entry) = (index / 32, index % 32);
            let code = entry / Self::RADIX.pow(digit as u32) % Self::RADIX * Self::CODE_STEP;
            codes[digit / 2][2 * entry + digit % 2] = code as u8;
            index += 1;
        }
        codes
    };
}

impl<C: Codec> HybridSplit for C {}

/// Fills the panel's rows from `first_panel_row` on with `tile`, and pads them. Returns false at the first code 3
/// that would have to be looked up.
///
/// # Safety
/// `tile` must be valid for reads in layout `L`, with at most `K_TILE` weights in a row. `first_panel_row` must be a
/// multiple of `ROW_TILE`, and `panel` must be allocated for `first_panel_row + tile.row_count` rows.
#[inline(always)]
unsafe fn fill_panel<S: Simd512, C: Codec, L: TileLayout>(
    s: S,
    tile: &WeightTile,
    panel: &HybridPanel,
    first_panel_row: usize,
) -> bool {
    debug_assert!(first_panel_row.is_multiple_of(ROW_TILE) && tile.block_count * C::LENGTH <= K_TILE);
    let skipped_blocks = first_panel_row / ROW_TILE * tile.block_count;
    let mut output = panel.vectors.cast::<S::V>().wrapping_add(skipped_blocks * C::SUB_BLOCKS * C::SUB_BLOCK_VECTORS);
    let mut scales = panel.scales.cast::<S::V>().wrapping_add(skipped_blocks * PANEL_VECTORS);
    for first_row in (0..tile.row_count).step_by(ROW_TILE) {
        // SAFETY: `tile` is valid for reads, and has a row.
        let (mut first_reader, mut second_reader) = unsafe {
            (L::create_reader::<S, C>(tile, first_row), L::create_reader::<S, C>(tile, first_row + S::LANES))
        };
        if L::NEEDS_PREFETCH {
            for row in first_row + ROW_TILE..first_row + 2 * ROW_TILE {
                prefetch_bytes(s, tile.row_ptr(row), C::K_TILE_BYTES + 63);
            }
        }
        // Bit 2 of a byte is set once that byte has held code 3.
        let mut incremented_codes = s.zero();
        for block in 0..tile.block_count {
            let mut indices = [[s.zero(); PANEL_VECTORS]; 8];
            // SAFETY: `block` is below `tile.block_count`, and the panel has capacity for it in this row tile.
            unsafe {
                unroll!(vector < 2 => {
                    let reader = if vector == 0 { &mut first_reader } else { &mut second_reader };
                    let block_scales = L::read_block::<S, C>(s, reader, block, #[inline(always)] |k_group, codes| {
                        let (sub_block, k_group) = (k_group / 8, k_group % 8);
                        if let Some(multiplied) = k_group.checked_sub(C::LOOKUP_K_GROUPS) {
                            let index = sub_block * C::SUB_BLOCK_VECTORS + TABLE_COUNT + multiplied * PANEL_VECTORS + vector;
                            s.store(output.add(index), codes);
                        } else {
                            if C::HAS_CODE_3 {
                                incremented_codes = s.or(incremented_codes, s.add32(codes, s.splat(0x0101_0101)));
                            }
                            let digit_weight = s.splat(C::RADIX.pow(k_group as u32) as u32 * 0x0001_0001);
                            indices[sub_block][vector] = s.add16(indices[sub_block][vector], s.mul_low16(codes, digit_weight));
                        }
                    });
                    s.store(scales.add(vector), block_scales);
                });
                unroll!(sub_block < C::SUB_BLOCKS => {
                    let pairs = interleave_u16(s, indices[sub_block][0], indices[sub_block][1]);
                    // A permute reads five bits of an index, so the byte above them need not be cleared.
                    unroll!(table < 4 => {
                        s.store(output.add(table), s.shr16(pairs[table / 2], 8 * (table as u32 % 2) + C::CODE_STEP.ilog2()));
                    });
                    output = output.add(C::SUB_BLOCK_VECTORS);
                });
                scales = scales.add(PANEL_VECTORS);
            }
        }
        if s.any(s.and(incremented_codes, s.splat(0x0404_0404))) {
            return false;
        }
    }
    for index in 0..PADDING_SUB_BLOCKS * C::SUB_BLOCK_VECTORS {
        // SAFETY: `PADDING_SUB_BLOCKS` more sub-blocks are allocated after the last row tile.
        unsafe { s.store(output.add(index), s.zero()) };
    }
    true
}

multiversion!(Avx512: pub(super) fill_panel_entry = fill_panel<C: Codec, L: TileLayout>(
    tile: &WeightTile, panel: &HybridPanel, first_panel_row: usize
) -> bool);
