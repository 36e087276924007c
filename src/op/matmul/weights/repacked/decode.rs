//! Decodes repacked weights into one row for each 32-bit lane, so that the kernels for many tokens can read them.
//!
//! ```text
//! for sub_block:
//!     bytes[h][i] = the codes of p[16h + 4d + i] as digits d of one number, by shuffles of the indices
//!     for h, vector: words[vector][h] = transpose_to_u32_lanes(bytes[h])[vector]
//! ```
//!
//! In radix 4, k-group `4h + d` of a [`Panel`] is `words[h] >> 2d & 3`.

use super::layout::{Binary, Encoding, RepackedLayout, TILE_VECTORS, TileRange, Triples};
use super::reader::PairReader;
use crate::Isa;
use crate::op::matmul::weights::panel::{PANEL_K_TILE, PANEL_VECTORS, Panel};
use crate::op::matmul::weights::tile::prefetch_bytes;
use crate::simd::{SimdBytes, multiversion, unroll};
use std::ops::Range;

/// For each index `n`: the sum of the base-3 digits of `n + offset`, each less one and times its factor, modulo 256.
const fn tabulate_weights(offset: usize, factors: [i32; 3]) -> [u8; 16] {
    let mut table = [0; 16];
    let mut index = 0;
    while index < 16 {
        let number = (index + offset) as i32;
        let weights = [number % 3 - 1, number / 3 % 3 - 1, number / 9 % 3 - 1];
        table[index] = (weights[0] * factors[0] + weights[1] * factors[1] + weights[2] * factors[2]) as u8;
        index += 1;
    }
    table
}

/// The shuffle tables that turn indices into numbers of four digits, each digit a code.
pub(crate) struct DigitTables {
    /// Four binary weights, whose codes are 0 and 2.
    binary: [u8; 16],
    /// The number for four ternary weights of zero, to which the other tables are added.
    zero: u8,
    /// A triple as digits 0 to 2.
    triple: [u8; 16],
    /// Each weight of a triple, and then of a remainder, as digit 3.
    triple_top: [[u8; 16]; 3],
    remainder_top: [[u8; 16]; 2],
}

impl DigitTables {
    /// `radix` must be from 2 to 4.
    pub const fn new(radix: i32) -> Self {
        let (top, mut binary, mut index) = (radix.pow(3), [0; 16], 1usize);
        while index < 16 {
            binary[index] = binary[index & (index - 1)] + 2 * radix.pow(index.trailing_zeros()) as u8;
            index += 1;
        }
        Self {
            binary,
            zero: (1 + radix + radix * radix + top) as u8,
            triple: tabulate_weights(13, [1, radix, radix * radix]),
            triple_top: [
                tabulate_weights(13, [top, 0, 0]),
                tabulate_weights(13, [0, top, 0]),
                tabulate_weights(13, [0, 0, top]),
            ],
            remainder_top: [tabulate_weights(0, [top, 0, 0]), tabulate_weights(0, [0, top, 0])],
        }
    }

    /// Adds the weights of one lookup to the numbers that they belong to.
    #[inline(always)]
    fn add_lookup<S: SimdBytes, E: Encoding>(
        &self,
        s: S,
        bytes: &mut [[S::V; 4]; 2],
        lookup: usize,
        indices: S::V,
        signs: Option<S::V>,
    ) {
        macro_rules! add {
            ($half:expr, $byte:expr, $table:expr) => {{
                let mut digits = s.shuffle(s.repeat($table), indices);
                if let Some(signs) = signs {
                    digits = s.negate_i8(digits, signs);
                }
                bytes[$half][$byte] = s.add_i8(bytes[$half][$byte], digits);
            }};
        }
        match lookup {
            ..8 => add!(lookup % 2, lookup / 2, if E::IS_BINARY { self.binary } else { self.triple }),
            8..10 => {
                unroll!(byte < 3 => { add!(lookup % 2, byte, self.triple_top[byte]) });
            }
            _ => {
                unroll!(half < 2 => { add!(half, 3, self.remainder_top[half]) });
            }
        }
    }
}

/// Some superblocks of one tile.
pub(crate) struct TileColumns<'a> {
    layout: &'a RepackedLayout,
    start: *const u8,
    superblock_stride: usize,
    superblock_count: usize,
    /// Bytes from each superblock to one that is needed later.
    prefetch_offset: usize,
}

impl<'a> TileColumns<'a> {
    /// `tile` must be one tile of the matrix at `matrix`, and `blocks` whole superblocks.
    pub fn new(
        layout: &'a RepackedLayout,
        (matrix, tile): (*const u8, &TileRange),
        blocks: &Range<usize>,
        prefetch_offset: usize,
    ) -> Self {
        let blocks_per_superblock = layout.blocks_per_superblock();
        debug_assert!([blocks.start, blocks.end].iter().all(|block| block.is_multiple_of(blocks_per_superblock)));
        Self {
            layout,
            start: matrix.wrapping_add(tile.offset + blocks.start / blocks_per_superblock * tile.superblock_stride),
            superblock_stride: tile.superblock_stride,
            superblock_count: blocks.len() / blocks_per_superblock,
            prefetch_offset,
        }
    }

    /// Calls `emit_words(sub_block, vector, words)` and `emit_scales(block, vector, scales)` for each vector of rows.
    /// Byte `i` of `words[h]` has the code of element `16h + 4d + i` as digit `d`, in the radix of `tables`.
    ///
    /// # Safety
    /// The columns must be valid for reads. Their layout must have the encoding `E`, and the tile size of `S`.
    #[cfg_attr(optimized, inline(always))]
    pub unsafe fn read<S: SimdBytes, E: Encoding>(
        &self,
        s: S,
        tables: &DigitTables,
        mut emit_words: impl FnMut(usize, usize, [S::V; 2]),
        mut emit_scales: impl FnMut(usize, usize, S::V),
    ) {
        let Self { layout, start, superblock_stride, superblock_count, prefetch_offset } = *self;
        debug_assert!(layout.tile_rows == TILE_VECTORS * S::LANES && layout.is_binary() == E::IS_BINARY);
        let (pair_count, block_count) = (layout.superblock_length() / 64, layout.blocks_per_superblock());
        let (scales_offset, scales_stride) = (layout.scales_offset(), layout.scales_stride());
        let prefetch_step = layout.superblock_bytes() / pair_count;
        // SAFETY: the loops read each pair and each scale of each superblock once.
        unsafe {
            for index in 0..superblock_count {
                let superblock = start.add(index * superblock_stride);
                for pair in 0..pair_count {
                    let prefetch = superblock.wrapping_add(prefetch_offset + pair * prefetch_step);
                    prefetch_bytes(s, prefetch, (E::PAIR_VECTORS + 3) * size_of::<S::V>());
                    let mut reader = PairReader::new::<E>(s, superblock, pair);
                    unroll!(sub_block < 2 => {
                        let mut bytes = [[s.repeat([if E::IS_BINARY { 0 } else { tables.zero }; 16]); 4]; 2];
                        reader.read_sub_block::<E>(s, sub_block, #[inline(always)] |lookup, indices, signs| {
                            tables.add_lookup::<S, E>(s, &mut bytes, lookup, indices, signs);
                        });
                        let (low, high) = (s.transpose_to_u32_lanes(bytes[0]), s.transpose_to_u32_lanes(bytes[1]));
                        unroll!(vector < 4 => {
                            emit_words(2 * (index * pair_count + pair) + sub_block, vector, [low[vector], high[vector]]);
                        });
                    });
                }
                for block in 0..block_count {
                    let scales = superblock.add(scales_offset + block * scales_stride).cast::<u16>();
                    unroll!(vector < 4 => {
                        emit_scales(index * block_count + block, vector, s.load_f16(scales.add(vector * S::LANES).cast()));
                    });
                }
            }
        }
    }

    /// Decodes the columns into two panels.
    ///
    /// # Safety
    /// The columns must be valid for reads, number at most `PANEL_K_TILE`, and have a layout that was made for `isa`.
    /// `panels` must be valid for writes of two panels.
    pub unsafe fn decode(&self, isa: Isa, panels: *mut Panel) {
        debug_assert!(self.superblock_count * self.layout.superblock_length() <= PANEL_K_TILE);
        let decode = if self.layout.is_binary() {
            decode_panels_entry::<Binary>(isa)
        } else {
            decode_panels_entry::<Triples>(isa)
        };
        // SAFETY: the encoding is the layout's.
        unsafe { decode(self, panels) }
    }
}

/// # Safety
/// As for [`TileColumns::decode`], where the layout has the encoding `E`.
#[inline(always)]
unsafe fn decode_panels<S: SimdBytes, E: Encoding>(s: S, columns: &TileColumns<'_>, panels: *mut Panel) {
    let (codes, scales) = Panel::as_vectors::<S>(panels);
    // The offset in vectors of the rows of each of a tile's four vectors.
    let get_offset =
        |vector: usize| vector / PANEL_VECTORS * (size_of::<Panel>() / size_of::<S::V>()) + vector % PANEL_VECTORS;
    // SAFETY: each panel has capacity for the sub-blocks and the blocks of `PANEL_K_TILE` columns.
    unsafe {
        columns.read::<S, E>(
            s,
            const { &DigitTables::new(4) },
            #[inline(always)]
            |sub_block, vector, words| {
                unroll!(k_group < 8 => {
                    let value = s.and(s.shr32(words[k_group / 4], k_group as u32 % 4 * 2), s.splat(0x0303_0303));
                    s.store(codes.add((8 * sub_block + k_group) * PANEL_VECTORS + get_offset(vector)), value);
                });
            },
            #[inline(always)]
            |block, vector, value| s.store(scales.add(block * PANEL_VECTORS + get_offset(vector)), value),
        );
    }
}

multiversion!(ByteShuffle: decode_panels_entry = decode_panels<E: Encoding>(columns: &TileColumns<'_>, panels: *mut Panel));
