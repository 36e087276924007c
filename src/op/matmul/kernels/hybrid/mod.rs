//! A GEMM for many tokens on AVX-512 that multiplies most k-groups of a sub-block and looks the others up meanwhile.
//! It does not support code 3 in the k-groups that it looks up.
//!
//! `vpdpbusd` keeps two of a Zen core's four vector pipes busy. One vector also holds a table of 32 sums of a token's
//! activations, from which `vpermw` selects for 32 rows on the other two. Ternary formats look up 12 of each 32
//! weights, three at a time, and Q1_0 looks up 20, five at a time.
//!
//! ```text
//! for k_tile in 256 columns:
//!     panel = indices and codes of weights[all rows][k_tile]
//!     for tokens in 5:
//!         tables = build(tokens[k_tile])
//!         for rows in 32, sub_block in k_tile:
//!             ints[token] = sum of permute(tables[token][j], indices[j]) + sum of dot(codes[k_group], token[k_group])
//!             accumulate(ints)
//! ```

mod multiply;
mod panel;

use super::entry::{Kernel, KernelEntry, UnsupportedCode};
use crate::Isa;
use crate::codec::with_codec;
use crate::format::SUB_BLOCK_LENGTH;
use crate::isa::is_amd;
use crate::op::BumpAllocator;
use crate::op::matmul::activations::scheme::with_pairing;
use crate::op::matmul::config::MatmulConfig;
use crate::op::matmul::operands::{Chunk, ChunkSize};
use crate::op::matmul::weights::panel::{Decoded, Panel};
use crate::op::matmul::weights::{RowMajor, WeightLayout, WeightTile};
use multiply::{HybridOperands, SubBlockInputs, multiply_hybrid_entry};
use panel::{HybridPanel, K_TILE, ROW_TILE, fill_panel_entry};
use std::ops::Range;

pub(super) const ENTRY: KernelEntry = KernelEntry {
    name: "hybrid",
    family: Kernel::Table,
    supports: |config| config.layout == WeightLayout::RowMajor && config.isa() == Isa::Avx512,
    supports_code_3: false,
    // This bounds the scratch.
    max_row_count: 2048,
    min_token_count: 14,
    token_tile: 1,
    estimate_cost: |config, size| {
        let bytes_per_sub_block = config.format.block_bytes() / config.format.layout().sub_block_count();
        estimate_cost(config, size, 0.5 * bytes_per_sub_block as f32)
    },
    scratch_bytes: |config, size| BumpAllocator::measure(|allocator| Scratch::allocate(allocator, config, size)),
    run: run_row_major,
};

pub(super) const REPACKED_ENTRY: KernelEntry = KernelEntry {
    name: "hybrid_repacked",
    supports: |config| config.layout.is_repacked() && config.isa() == Isa::Avx512,
    estimate_cost: |config, size| estimate_cost(config, size, 1.2),
    run: run_repacked,
    ..ENTRY
};

/// Measured on a Zen 5. `fill_cost` is the cycles to put one sub-block of one row into the panel.
fn estimate_cost(config: &MatmulConfig, ChunkSize { row_count, token_count }: ChunkSize, fill_cost: f32) -> f32 {
    const BUILD_COST: f32 = 9.0;
    // Intel's cores have two pipes for 512-bit vectors, so by instruction count the lookups only add work there.
    let multiply_cost = if is_amd() { [0.26, 0.225][config.activation as usize] } else { 0.4 };
    row_count as f32 * fill_cost + token_count as f32 * (BUILD_COST + row_count as f32 * multiply_cost)
}

struct Scratch {
    inputs: *mut SubBlockInputs,
    panel: HybridPanel,
    row_accumulators: *mut f32,
    /// One decoded tile of repacked weights.
    decoded: *mut Panel,
}

impl Scratch {
    fn allocate(allocator: &mut BumpAllocator, config: &MatmulConfig, size: ChunkSize) -> Self {
        Self {
            inputs: allocator.allocate(config.row_length.min(K_TILE) / SUB_BLOCK_LENGTH),
            panel: HybridPanel::allocate(allocator, config, size.row_count),
            row_accumulators: allocator.allocate(size.row_count.next_multiple_of(ROW_TILE) * size.token_count),
            decoded: Panel::allocate(allocator, if config.layout.is_repacked() { 2 } else { 0 }),
        }
    }
}

/// # Safety
/// See [`KernelEntry::run`].
unsafe fn run_row_major(chunk: &Chunk<'_>, scratch: *mut u8) -> Result<(), UnsupportedCode> {
    let (config, weights) = (chunk.config, chunk.row_major_tile());
    let fill = with_codec!(config.format, |C| fill_panel_entry::<C, RowMajor>(config.isa()));
    let scratch = Scratch::allocate(&mut BumpAllocator::new(scratch), config, chunk.size());
    let fill_panel = |blocks: Range<usize>| {
        let tile = weights.slice_blocks(config.format, &blocks);
        // SAFETY: `tile` lies in the chunk's rows, for which the panel was allocated.
        if unsafe { fill(&tile, &scratch.panel, 0) } { Ok(Some(tile)) } else { Err(UnsupportedCode) }
    };
    // SAFETY: `chunk` is valid, `scratch` was laid out for it, and `fill_panel` fills its panel.
    unsafe { multiply(chunk, &scratch, fill_panel) }
}

/// # Safety
/// See [`KernelEntry::run`].
unsafe fn run_repacked(chunk: &Chunk<'_>, scratch: *mut u8) -> Result<(), UnsupportedCode> {
    let config = chunk.config;
    let fill = with_codec!(config.format, |C| fill_panel_entry::<C, Decoded>(config.isa()));
    let scratch = Scratch::allocate(&mut BumpAllocator::new(scratch), config, chunk.size());
    let fill_panel = |blocks: Range<usize>| {
        // SAFETY: `blocks` is whole superblocks of the chunk's rows, for which the panels were allocated.
        unsafe {
            chunk.for_each_tile(&blocks, |columns, rows| {
                columns.decode(config.isa(), scratch.decoded);
                let tile = WeightTile {
                    start: scratch.decoded.cast(),
                    stride: 0,
                    row_count: rows.len(),
                    block_count: blocks.len(),
                };
                assert!(fill(&tile, &scratch.panel, rows.start), "repacked weights have no code 3");
            });
        }
        Ok(None)
    };
    // SAFETY: `chunk` is valid, `scratch` was laid out for it, and `fill_panel` fills its panel.
    unsafe { multiply(chunk, &scratch, fill_panel) }
}

/// The loops that every weight layout shares.
///
/// # Safety
/// `chunk` must be valid, and `scratch` allocated for it. `fill_panel` must fill `scratch.panel` with the given
/// blocks of the chunk's rows. It returns their tile if they are row-major, so that the next can be prefetched.
unsafe fn multiply(
    chunk: &Chunk<'_>,
    scratch: &Scratch,
    mut fill_panel: impl FnMut(Range<usize>) -> Result<Option<WeightTile>, UnsupportedCode>,
) -> Result<(), UnsupportedCode> {
    let (config, &Scratch { inputs, panel, row_accumulators, .. }) = (chunk.config, scratch);
    let multiply = with_pairing!(config.format, config.activation, |C, A| multiply_hybrid_entry::<C, A>(config.isa()));
    for blocks in config.split_along_k(K_TILE) {
        let (tile, is_last) = (fill_panel(blocks.clone())?, blocks.end == config.block_count());
        let size = WeightTile { row_count: chunk.rows.len(), block_count: blocks.len(), ..WeightTile::EMPTY };
        let operands = HybridOperands {
            panel,
            weights: tile.unwrap_or(size),
            should_prefetch: tile.is_some() && !is_last,
            inputs,
            row_accumulators,
            first_sub_block: blocks.start * config.format.layout().sub_block_count(),
            is_last,
        };
        // SAFETY: the panel is filled with `blocks`, and the scratch has capacity for the chunk's rows and tokens.
        unsafe { multiply(&operands, chunk.tokens) };
    }
    Ok(())
}
