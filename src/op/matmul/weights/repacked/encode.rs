//! Converts weights from the file's layout to the repacked one.
//!
//! Binary weights are only transposed. Ternary weights are first decoded into [`Panel`]s, so that one encoder serves
//! all five formats.

use super::layout::{Binary, Encoding, RepackedLayout, SEGMENT_LENGTH, TILE_VECTORS, Triples};
use crate::codec::with_codec;
use crate::op::matmul::weights::panel::{PANEL_K_TILE, PANEL_VECTORS, Panel, decode_panel_entry};
use crate::op::matmul::weights::tile::{WeightMatrix, WeightTile};
use crate::simd::{SimdBytes, multiversion, unroll};
use crate::{Format, Isa};
use std::mem::MaybeUninit;
use std::ops::Range;

/// Why weights do not fit a layout.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RepackError {
    /// A weight is +2, which a triple cannot hold.
    Code3,
    /// The layout shares scales, but the two blocks of a superblock have different ones.
    UnequalScales,
}

/// Transposes one tile of Q1_0 weights, scales included. Rows past the tile's last repeat it.
///
/// # Safety
/// `tile` must be valid for reads of 1 to `TILE_VECTORS * S::LANES` rows of `block_count` blocks. For each block,
/// `output + block * superblock_stride` must be aligned to 8, and valid for writes of 18 vectors.
#[inline(always)]
unsafe fn encode_binary<S: SimdBytes>(s: S, tile: &WeightTile, output: *mut u8, superblock_stride: usize) {
    debug_assert!((1..=TILE_VECTORS * S::LANES).contains(&tile.row_count));
    let block_layout = const { Format::Q1_0.layout() };
    let mut rows = [tile.lane_pointers::<S>(0); TILE_VECTORS];
    for vector in 1..TILE_VECTORS {
        rows[vector] = tile.lane_pointers::<S>(vector * S::LANES);
    }
    for block in 0..tile.block_count {
        // SAFETY: `block` lies in each row, and its 16 vectors of indices and 2 of scales in the output.
        unsafe {
            let (offset, output) = (block * block_layout.bytes, output.add(block * superblock_stride).cast::<S::V>());
            let scales = output.add(Binary::SEGMENT_VECTORS).cast::<u16>();
            let mut lanes = [[s.zero(); 4]; TILE_VECTORS];
            unroll!(vector < 4 => {
                lanes[vector] = s.load_u32x4(&rows[vector], offset + block_layout.codes_offset);
                // Loads and stores bound this loop, so four scales share a store. It is volatile, so that they are
                // combined on the scalar pipes.
                for first_lane in (0..S::LANES).step_by(4) {
                    let mut four_scales = 0;
                    unroll!(index < 4 => {
                        let scale = rows[vector][first_lane + index].add(offset + block_layout.scale_offset);
                        four_scales |= u64::from(scale.cast::<u16>().read_unaligned()) << (16 * index);
                    });
                    scales.add(vector * S::LANES + first_lane).cast::<u64>().write_volatile(four_scales);
                }
            });
            unroll!(sub_block < 4 => {
                let [a, b, c, d] = lanes;
                let bytes = s.transpose_to_byte_lanes([a[sub_block], b[sub_block], c[sub_block], d[sub_block]]);
                output.add(sub_block * Binary::SUB_BLOCK_VECTORS).cast::<[S::V; 4]>().write_unaligned(bytes);
            });
        }
    }
}

/// `low + 3 * middle + 9 * high` in each byte. No byte may overflow.
#[inline(always)]
fn combine_base_3<S: SimdBytes>(s: S, low: S::V, middle: S::V, high: S::V) -> S::V {
    let upper = s.add32(middle, s.add32(high, s.add32(high, high)));
    s.add32(low, s.add32(upper, s.add32(upper, upper)))
}

/// Encodes one segment of a tile from its two panels. Returns false if it contains code 3.
///
/// # Safety
/// `panels` must be valid for reads of two panels, with more than `segment` segments decoded. `output` must be valid
/// for writes of `Triples::SEGMENT_VECTORS` vectors.
#[inline(always)]
unsafe fn encode_triples<S: SimdBytes>(s: S, panels: *mut Panel, segment: usize, output: *mut u8) -> bool {
    debug_assert!(segment < PANEL_K_TILE / SEGMENT_LENGTH);
    let output = output.cast::<S::V>();
    let (mut incremented_codes, mut extra_signs, mut remainders) = (s.zero(), s.zero(), s.zero());
    // SAFETY: each k-group lies in the segment, and each output index is below `SEGMENT_VECTORS`.
    unsafe {
        for sub_block in 0..4 {
            // `[half][vector of the sub-block]`: three codes as a number in base 3.
            let (mut triples, mut last_codes) = ([[s.zero(); 5]; 2], [s.zero(); 2]);
            for half in 0..2 {
                let (mut numbers, mut fourth_codes) = ([s.zero(); TILE_VECTORS], [s.zero(); TILE_VECTORS]);
                for vector in 0..TILE_VECTORS {
                    let codes =
                        Panel::as_vectors::<S>(panels.add(vector / PANEL_VECTORS)).0.add(vector % PANEL_VECTORS);
                    let mut k_groups = [s.zero(); 4];
                    for digit in 0..4 {
                        k_groups[digit] =
                            s.load(codes.add((32 * segment + 8 * sub_block + 4 * half + digit) * PANEL_VECTORS));
                        incremented_codes = s.or(incremented_codes, s.add32(k_groups[digit], s.splat(0x0101_0101)));
                    }
                    numbers[vector] = combine_base_3(s, k_groups[0], k_groups[1], k_groups[2]);
                    fourth_codes[vector] = k_groups[3];
                }
                let ([a, b, c, d], fourth) =
                    (s.transpose_to_byte_lanes(numbers), s.transpose_to_byte_lanes(fourth_codes));
                triples[half] = [a, b, c, d, combine_base_3(s, fourth[0], fourth[1], fourth[2])];
                last_codes[half] = fourth[3];
            }
            let pair = output.add(sub_block / 2 * Triples::PAIR_VECTORS);
            let (vectors, mut signs) = (pair.add(sub_block % 2 * Triples::SUB_BLOCK_VECTORS), s.zero());
            for vector in 0..5 {
                let mut magnitudes = s.zero();
                for half in 0..2 {
                    let value = s.add_i8(triples[half][vector], s.splat(u32::from_le_bytes([-13i8 as u8; 4])));
                    magnitudes = s.or(magnitudes, s.shl32(s.abs_i8(value), 4 * half as u32));
                    let bits = if vector < 4 { &mut signs } else { &mut extra_signs };
                    *bits = s.or(s.add_i8(*bits, *bits), s.and(s.shr16(value, 7), s.splat(0x0101_0101)));
                }
                s.store(vectors.add(vector), magnitudes);
            }
            s.store(vectors.add(Triples::SIGNS), signs);
            let remainder = combine_base_3(s, last_codes[0], last_codes[1], s.zero());
            remainders = if sub_block % 2 == 0 { remainder } else { s.or(remainders, s.shl32(remainder, 4)) };
            s.store(pair.add(Triples::REMAINDERS), remainders);
        }
        s.store(output.add(Triples::EXTRA_SIGNS), extra_signs);
    }
    // Bit 2 of a byte is set if that byte has held code 3, which makes the lane a positive float.
    s.movemask_lt(s.zero(), s.to_float(s.and(incremented_codes, s.splat(0x0404_0404)))) == 0
}

multiversion!(ByteShuffle: pub(crate) encode_binary_entry = encode_binary(
    tile: &WeightTile, output: *mut u8, superblock_stride: usize
));
multiversion!(ByteShuffle: encode_triples_entry = encode_triples(panels: *mut Panel, segment: usize, output: *mut u8) -> bool);

/// Copies the scales of one superblock of `tile`. The padding rows get zero.
///
/// # Safety
/// `tile` must be valid for reads and have the superblock `superblock`. `output` must be aligned to 2, and valid for
/// writes of that superblock in `layout`.
unsafe fn copy_scales(
    layout: &RepackedLayout,
    tile: &WeightTile,
    superblock: usize,
    output: *mut u8,
) -> Result<(), RepackError> {
    let (block_bytes, block_count) = (layout.format.block_bytes(), layout.blocks_per_superblock());
    for block in 0..block_count {
        let offset = (superblock * block_count + block) * block_bytes + layout.format.layout().scale_offset;
        // SAFETY: each block has `tile_rows` scales in the output, and `offset` lies in each row.
        unsafe {
            let scales = output.add(layout.scales_offset() + block * layout.scales_stride()).cast::<u16>();
            let iter_scales =
                (0..tile.row_count).map(|row| tile.row_ptr(row).add(offset).cast::<u16>().read_unaligned());
            if block < layout.scales_per_superblock() {
                iter_scales.enumerate().for_each(|(row, scale)| scales.add(row).write(scale));
                scales.add(tile.row_count).write_bytes(0, layout.tile_rows - tile.row_count);
            } else if !iter_scales.eq(std::slice::from_raw_parts(scales, tile.row_count).iter().copied()) {
                return Err(RepackError::UnequalScales);
            }
        }
    }
    Ok(())
}

/// Writes `rows` of a row-major matrix to their addresses in the repacked matrix at `output`.
///
/// # Safety
/// The CPU must support `isa`, for which `layout` was made. `matrix` must be valid for reads of its rows in that
/// layout's format and length. `output` must be aligned to 8, and valid for writes of
/// `layout.get_matrix_bytes(matrix.row_count)`. `rows` must start at a tile, and end at one or with the matrix. No
/// other thread may write the same rows.
pub(crate) unsafe fn repack_rows(
    isa: Isa,
    layout: &RepackedLayout,
    matrix: WeightMatrix,
    rows: Range<usize>,
    output: *mut u8,
) -> Result<(), RepackError> {
    debug_assert!(output.cast::<u64>().is_aligned());
    let (format, blocks_per_superblock) = (layout.format, layout.blocks_per_superblock());
    let block_count = layout.superblock_count * blocks_per_superblock;
    let weights =
        WeightTile { start: matrix.start, stride: matrix.row_stride, row_count: matrix.row_count, block_count };
    let decode_panel = with_codec!(format, |C| decode_panel_entry::<C>(isa));
    let mut panels = MaybeUninit::<[Panel; 2]>::uninit();
    let (panels, panel_rows) = (panels.as_mut_ptr().cast::<Panel>(), layout.tile_rows / 2);
    let superblocks_per_panel = PANEL_K_TILE / layout.superblock_length();
    for range in layout.split_rows(matrix.row_count, rows, 1) {
        let tile = weights.slice_rows(range.rows.start, layout.tile_rows);
        let mut prefetch = tile.row_ptr(layout.tile_rows);
        // SAFETY: `tile` lies in the matrix, and `range` gives the address of each of its superblocks in the output.
        unsafe {
            if layout.is_binary() {
                encode_binary_entry(isa)(&tile, output.add(range.offset), range.superblock_stride);
                continue;
            }
            for superblock in 0..layout.superblock_count {
                let index_in_panel = superblock % superblocks_per_panel;
                if index_in_panel == 0 {
                    let end = layout.superblock_count.min(superblock + superblocks_per_panel);
                    let columns =
                        tile.slice_blocks(format, &(superblock * blocks_per_superblock..end * blocks_per_superblock));
                    for panel in 0..2 {
                        let first_row = (panel * panel_rows).min(tile.row_count - 1);
                        decode_panel(&columns.slice_rows(first_row, panel_rows), panels.add(panel), prefetch);
                        prefetch = prefetch.wrapping_add(panel_rows * columns.block_count * format.block_bytes());
                    }
                }
                let output = output.add(range.offset + superblock * range.superblock_stride);
                let segment_count = layout.superblock_length() / SEGMENT_LENGTH;
                for segment in 0..segment_count {
                    let output = output.add(segment * Triples::SEGMENT_VECTORS * layout.tile_rows);
                    if !encode_triples_entry(isa)(panels, index_in_panel * segment_count + segment, output) {
                        return Err(RepackError::Code3);
                    }
                }
                copy_scales(layout, &tile, superblock, output)?;
            }
        }
    }
    Ok(())
}
