//! GEMM for several tokens: decodes a [`Panel`] once, and multiplies it with every token. It supports code 3.
//!
//! ```text
//! for rows in panels of 2 vectors:
//!     for k_tile in 512 columns:
//!         panel = decode(weights[rows][k_tile])
//!         for tokens in tiles of S::TOKEN_TILE:
//!             for block in k_tile:
//!                 for group in block:
//!                     ints[token][vector] = sum of dot(panel[k_group][vector], broadcast(token[k_group]))
//!                     block_accumulators = add_group(block_accumulators, ints + zero_point_correction)
//!                 row_accumulators = add_block(row_accumulators, block_accumulators, scales)
//! ```

use super::entry::{Kernel, KernelEntry, UnsupportedCode};
use super::tiling::{MultiplyCosts, split_tokens};
use crate::Isa;
use crate::codec::with_codec;
use crate::op::BumpAllocator;
use crate::op::matmul::activations::ActivationRow;
use crate::op::matmul::activations::scheme::{Scheme, with_scheme};
use crate::op::matmul::config::MatmulConfig;
use crate::op::matmul::operands::{Chunk, ChunkSize};
use crate::op::matmul::weights::panel::{PANEL_K_TILE, PANEL_VECTORS, Panel, decode_panel_entry};
use crate::op::matmul::weights::repacked::TileColumns;
use crate::op::matmul::weights::{WeightLayout, WeightTile};
use crate::simd::{MAX_LANES, Simd, multiversion, unroll};
use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

pub(super) const ENTRY: KernelEntry = KernelEntry {
    name: "gemm_panel",
    family: Kernel::Panel,
    supports: |config| config.layout == WeightLayout::RowMajor && config.isa() != Isa::I8mm,
    supports_code_3: true,
    max_row_count: usize::MAX,
    min_token_count: 1,
    token_tile: 1,
    estimate_cost: |config, ChunkSize { row_count, token_count }| {
        let MultiplyCosts { decode, multiply } = MultiplyCosts::get(config);
        row_count as f32 * (decode + token_count as f32 * multiply)
    },
    scratch_bytes: |_, size| BumpAllocator::measure(|allocator| allocate_scratch(allocator, 1, size.token_count)),
    run: |chunk, scratch| {
        let (config, isa) = (chunk.config, chunk.config.isa());
        let decode = with_codec!(config.format, |C| decode_panel_entry::<C>(isa));
        let multiply = with_scheme!(config.activation, |A| multiply_panel_entry::<A>(isa));
        // SAFETY: the contract of `KernelEntry::run`; both functions are built for `config`.
        unsafe { multiply_row_major(chunk, scratch, decode, multiply) };
        Ok(())
    },
};

pub(super) const REPACKED_ENTRY: KernelEntry = KernelEntry {
    name: "gemm_panel_repacked",
    supports: |config| config.layout.is_repacked(),
    estimate_cost: |config, ChunkSize { row_count, token_count }| {
        // Measured with AVX2 on a Zen 3: 15 cycles for each vector of rows.
        let decode = 15.0 / config.isa().params().lanes as f32;
        row_count as f32 * (decode + token_count as f32 * MultiplyCosts::get(config).multiply)
    },
    scratch_bytes: |_, size| BumpAllocator::measure(|allocator| allocate_scratch(allocator, 2, size.token_count)),
    run: run_repacked,
    ..ENTRY
};

/// The packed activations that are read again for each panel of rows should fit in L2.
const MAX_ACTIVATION_BYTES: usize = 256 << 10;

/// A decoded panel, its position along K, and the accumulators of its rows.
#[derive(Clone, Copy)]
pub(super) struct PanelOperands {
    pub panel: *mut Panel,
    /// `[token][row of the panel]`, aligned to a vector.
    pub row_accumulators: *mut f32,
    pub first_sub_block: usize,
    pub block_count: usize,
    pub sub_blocks_per_block: usize,
}

/// Adds the panel's dot products with each token to that token's row accumulators.
///
/// # Safety
/// `operands.panel` must hold `block_count` decoded blocks. `operands.row_accumulators` must be valid for
/// `tokens.len() * PANEL_VECTORS` vectors. Each token must have the panel's sub-blocks, from `first_sub_block` on.
#[inline(always)]
unsafe fn multiply_panel<S: Simd, A: Scheme>(s: S, operands: &PanelOperands, tokens: &[ActivationRow]) {
    const { assert!(S::TOKEN_TILE <= 6, "`dispatch!` lists the tile sizes") };
    debug_assert!(operands.sub_blocks_per_block.is_multiple_of(A::GROUP_SUB_BLOCKS));
    debug_assert!(operands.row_accumulators.cast::<S::V>().is_aligned());
    for range in split_tokens(tokens.len(), S::TOKEN_TILE) {
        // SAFETY: `range` lies within `tokens`, and so within the row accumulators.
        unsafe {
            let row_accumulators = operands.row_accumulators.cast::<S::V>().add(range.start * PANEL_VECTORS);
            let tokens = &tokens[range];
            macro_rules! dispatch {
                ($($count:literal)*) => {$(
                    if const { $count <= S::TOKEN_TILE } && tokens.len() == $count {
                        multiply_token_tile::<S, A, $count>(s, operands, tokens, row_accumulators);
                    }
                )*};
            }
            dispatch!(1 2 3 4 5 6);
        }
    }
}

/// # Safety
/// As for [`multiply_panel`], with `N` tokens and their `N * PANEL_VECTORS` vectors of `row_accumulators`.
#[cfg_attr(optimized, inline(always))]
unsafe fn multiply_token_tile<S: Simd, A: Scheme, const N: usize>(
    s: S,
    operands: &PanelOperands,
    tokens: &[ActivationRow],
    row_accumulators: *mut S::V,
) {
    let PanelOperands { panel, first_sub_block, block_count, sub_blocks_per_block, .. } = *operands;
    let mut activations = [tokens[0].blocks; N];
    for token in 0..N {
        activations[token] = tokens[token].blocks;
    }
    let (mut codes, mut scales) = Panel::as_vectors::<S>(panel);
    let mut sub_block = first_sub_block;
    // SAFETY: the loops visit each sub-block of the panel once, and the same sub-block of each token.
    unsafe {
        for _ in 0..block_count {
            let mut block_accumulators = [[s.zero(); PANEL_VECTORS]; N];
            for _ in 0..sub_blocks_per_block / A::GROUP_SUB_BLOCKS {
                let group_start = sub_block;
                let mut int_accumulators = [[s.zero(); PANEL_VECTORS]; N];
                if S::HAS_I32_ACCUMULATOR {
                    for token in 0..N {
                        let correction = (*activations[token].add(group_start)).zero_point_correction;
                        int_accumulators[token] = [s.offset_splat(correction); PANEL_VECTORS];
                    }
                }
                for _ in 0..A::GROUP_SUB_BLOCKS {
                    unroll!(k_group < 8 => {
                        let weights = [s.load(codes.add(k_group * PANEL_VECTORS)), s.load(codes.add(k_group * PANEL_VECTORS + 1))];
                        for token in 0..N {
                            let values = activations[token].add(sub_block).cast::<[u32; 4]>().add(k_group / 4);
                            for vector in 0..PANEL_VECTORS {
                                let accumulator = &mut int_accumulators[token][vector];
                                *accumulator = s.dot_lane(*accumulator, weights[vector], values, k_group % 4);
                            }
                        }
                    });
                    codes = codes.add(8 * PANEL_VECTORS);
                    sub_block += 1;
                }
                for token in 0..N {
                    let group = activations[token].add(group_start);
                    let correction =
                        if S::HAS_I32_ACCUMULATOR { s.zero() } else { s.offset_splat((*group).zero_point_correction) };
                    for vector in 0..PANEL_VECTORS {
                        let dot_products = s.add32(s.widen_accumulator(int_accumulators[token][vector]), correction);
                        let accumulator = &mut block_accumulators[token][vector];
                        *accumulator = A::add_int_group(s, *accumulator, dot_products, s.splat_float((*group).scale));
                    }
                }
            }
            for token in 0..N {
                let activation_scale = s.splat_float((*activations[token].add(sub_block - 1)).scale);
                for vector in 0..PANEL_VECTORS {
                    let accumulator = row_accumulators.add(token * PANEL_VECTORS + vector);
                    let (block, weight_scales) = (block_accumulators[token][vector], s.load(scales.add(vector)));
                    *accumulator = A::add_block(s, *accumulator, block, weight_scales, activation_scale);
                }
            }
            // Without this, LLVM keeps the row accumulators in registers and then spills them.
            compiler_fence(Ordering::SeqCst);
            scales = scales.add(PANEL_VECTORS);
        }
    }
}

multiversion!(Integer: multiply_panel_entry = multiply_panel<A: Scheme>(operands: &PanelOperands, tokens: &[ActivationRow]));

/// `panel_count` panels, and the row accumulators of each.
fn allocate_scratch(allocator: &mut BumpAllocator, panel_count: usize, token_count: usize) -> (*mut Panel, *mut f32) {
    (Panel::allocate(allocator, panel_count), allocator.allocate(panel_count * PANEL_VECTORS * MAX_LANES * token_count))
}

/// Splits a chunk's tokens into even batches of at most about `MAX_ACTIVATION_BYTES`.
fn split_into_batches<'a>(config: &MatmulConfig, tokens: &'a [ActivationRow]) -> std::slice::Chunks<'a, ActivationRow> {
    let batch_count = tokens.len().div_ceil((MAX_ACTIVATION_BYTES / config.token_bytes()).max(32));
    tokens.chunks(tokens.len().div_ceil(batch_count).next_multiple_of(4))
}

/// The loops around `decode` and `multiply`, which the `i8mm` kernel shares.
///
/// # Safety
/// As for [`KernelEntry::run`] of [`ENTRY`]. `decode` and `multiply` must have the contracts of `decode_panel` and
/// [`multiply_panel`] for `chunk.config`, and agree on the order of the panel's bytes.
pub(super) unsafe fn multiply_row_major(
    chunk: &Chunk<'_>,
    scratch: *mut u8,
    decode: unsafe fn(&WeightTile, *mut Panel, *const u8),
    multiply: unsafe fn(&PanelOperands, &[ActivationRow]),
) {
    let (format, weights) = (chunk.config.format, chunk.row_major_tile());
    let panel_rows = PANEL_VECTORS * chunk.config.isa().params().lanes;
    let sub_blocks_per_block = format.layout().sub_block_count();
    for tokens in split_into_batches(chunk.config, chunk.tokens) {
        let (panel, row_accumulators) = allocate_scratch(&mut BumpAllocator::new(scratch), 1, tokens.len());
        for first_row in (0..weights.row_count).step_by(panel_rows) {
            let rows = weights.slice_rows(first_row, panel_rows);
            let mut prefetch = weights.row_ptr(first_row + panel_rows);
            // SAFETY: each tile lies within the chunk's weights, and the scratch was laid out for `tokens`.
            unsafe {
                row_accumulators.write_bytes(0, tokens.len() * panel_rows);
                for blocks in chunk.config.split_along_k(PANEL_K_TILE) {
                    let (first_sub_block, block_count) = (blocks.start * sub_blocks_per_block, blocks.len());
                    decode(&rows.slice_blocks(format, &blocks), panel, prefetch);
                    multiply(
                        &PanelOperands { panel, row_accumulators, first_sub_block, block_count, sub_blocks_per_block },
                        tokens,
                    );
                    prefetch = prefetch.wrapping_add(panel_rows * block_count * format.block_bytes());
                }
                store_results(row_accumulators, panel_rows, tokens, first_row..first_row + rows.row_count);
            }
        }
    }
}

/// # Safety
/// See [`KernelEntry::run`].
unsafe fn run_repacked(chunk: &Chunk<'_>, scratch: *mut u8) -> Result<(), UnsupportedCode> {
    // A tile is two panels, so each is half as long.
    const K_TILE: usize = PANEL_K_TILE / 2;
    let (config, layout) = (chunk.config, chunk.config.layout.expect_repacked());
    let multiply = with_scheme!(config.activation, |A| multiply_panel_entry::<A>(config.isa()));
    let (panel_rows, sub_blocks_per_block) = (layout.tile_rows / 2, config.format.layout().sub_block_count());
    for tokens in split_into_batches(config, chunk.tokens) {
        let (panels, accumulators) = allocate_scratch(&mut BumpAllocator::new(scratch), 2, tokens.len());
        for tile in layout.split_rows(chunk.weights.row_count, chunk.rows.clone(), 1) {
            let (weights, prefetch_offset) = ((chunk.weights.start, &tile), 4 * tile.superblock_stride);
            // SAFETY: `tile` lies in the chunk, and the scratch has two panels, each with accumulators for `tokens`.
            unsafe {
                accumulators.write_bytes(0, tokens.len() * layout.tile_rows);
                for blocks in config.split_along_k(K_TILE) {
                    TileColumns::new(&layout, weights, &blocks, prefetch_offset).decode(config.isa(), panels);
                    for index in 0..tile.rows.len().div_ceil(panel_rows) {
                        let operands = PanelOperands {
                            panel: panels.add(index),
                            row_accumulators: accumulators.add(index * panel_rows * tokens.len()),
                            first_sub_block: blocks.start * sub_blocks_per_block,
                            block_count: blocks.len(),
                            sub_blocks_per_block,
                        };
                        multiply(&operands, tokens);
                    }
                }
                for (index, first_row) in tile.rows.clone().step_by(panel_rows).enumerate() {
                    let rows =
                        first_row - chunk.rows.start..tile.rows.end.min(first_row + panel_rows) - chunk.rows.start;
                    store_results(accumulators.add(index * panel_rows * tokens.len()), panel_rows, tokens, rows);
                }
            }
        }
    }
    Ok(())
}

/// Copies a panel's row accumulators to `rows` of each token's output.
///
/// # Safety
/// `row_accumulators` must be valid for reads of `panel_rows >= rows.len()` floats for each token, and each token's
/// output for writes of `rows.end` floats.
unsafe fn store_results(row_accumulators: *const f32, panel_rows: usize, tokens: &[ActivationRow], rows: Range<usize>) {
    debug_assert!(rows.len() <= panel_rows);
    for (index, token) in tokens.iter().enumerate() {
        // SAFETY: both ranges are within the sizes of this function's contract.
        unsafe {
            token.output.add(rows.start).copy_from_nonoverlapping(row_accumulators.add(index * panel_rows), rows.len())
        };
    }
}
