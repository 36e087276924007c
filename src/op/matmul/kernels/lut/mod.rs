//! A lookup-table GEMM for many tokens on 256-bit vectors. It does not support code 3.
//!
//! A table holds all signed sums of a few activations, for 16 tokens in the 16-bit lanes. Four ternary weights, or five
//! or six binary ones, select one entry, so one addition does at least 64 multiply-adds. The tables of a pass stay in
//! L1 while the rows stream past. This is the method of Vec-LUT (arXiv 2512.06443), with block scales.
//!
//! ```text
//! for k_tile in 512 columns:
//!     panel = table offsets of weights[all rows][k_tile]
//!     for tokens in 16:
//!         for pass in k_tile, which is one ternary sub-block or four binary ones:
//!             tables = build(tokens[pass])
//!             for row, sub_block in pass: accumulate(row, sum of tables[sub_block][t][panel[sub_block][row][t]] over t)
//! ```
//!
//! On a Zen 5 this is a third faster than 256-bit `vpdpbusd` on long prompts, so `avxvnni` uses it too. A 512-bit
//! form does not beat `vpdpbusd`, because its offset loads compete with the table's for two loads a cycle.

mod lookup;
mod panel;
mod pass;
mod prefetch;
mod results;
mod tables;

use super::entry::{Kernel, KernelEntry, UnsupportedCode};
use crate::codec::{Codec, with_codec};
use crate::op::BumpAllocator;
use crate::op::matmul::activations::scheme::{Q8_0, with_scheme};
use crate::op::matmul::config::MatmulConfig;
use crate::op::matmul::operands::{Chunk, ChunkSize};
use crate::op::matmul::weights::WeightLayout;
use crate::{Format, Isa};
use lookup::look_up_entry;
use panel::{K_TILE, LutPanel, fill_from_repacked_entry, fill_from_row_major_entry};
use pass::{LookupBuffers, LookupOperands};
use prefetch::PrefetchPattern;
use results::store_results_entry;
use std::ops::Range;
use tables::{BinaryTables, TOKEN_TILE, TernaryTables};

pub(super) const ENTRY: KernelEntry = KernelEntry {
    name: "lut",
    family: Kernel::Table,
    supports: |config| {
        config.layout == WeightLayout::RowMajor && matches!(config.isa(), Isa::Portable | Isa::Avx2 | Isa::AvxVnni)
    },
    supports_code_3: false,
    // This bounds the scratch.
    max_row_count: 2048,
    min_token_count: 11,
    token_tile: TOKEN_TILE,
    estimate_cost: |config, size| estimate_cost(config, size, 3.9),
    scratch_bytes: |config, size| BumpAllocator::measure(|allocator| Scratch::allocate(allocator, config, size)),
    run: run_row_major,
};

pub(super) const REPACKED_ENTRY: KernelEntry = KernelEntry {
    name: "lut_repacked",
    supports: |config| config.layout.is_repacked() && matches!(config.isa(), Isa::Avx2 | Isa::AvxVnni),
    // The offsets take 1 cycle in cache. The rest is for reading the weights, which each chunk of tokens repeats.
    estimate_cost: |config, size| estimate_cost(config, size, 2.0),
    min_token_count: 10,
    run: run_repacked,
    ..ENTRY
};

/// Measured on a Zen 3. `offset_cost` is the cycles to compute the offsets of one sub-block of one row.
fn estimate_cost(config: &MatmulConfig, ChunkSize { row_count, token_count }: ChunkSize, offset_cost: f32) -> f32 {
    let (build_cost, lookup_cost) = match config.format {
        Format::Q1_0 => (330.0, 6.2),
        _ => (850.0, [8.6, 8.0][config.activation as usize]),
    };
    let token_tile_cost = build_cost + row_count as f32 * lookup_cost;
    row_count as f32 * offset_cost + token_count.div_ceil(TOKEN_TILE) as f32 * token_tile_cost
}

struct Scratch {
    buffers: LookupBuffers,
    panel: LutPanel,
    /// `[token tile][row][token of 16]`
    row_accumulators: *mut f32,
}

impl Scratch {
    fn allocate(allocator: &mut BumpAllocator, config: &MatmulConfig, size: ChunkSize) -> Self {
        let panel = LutPanel::allocate(allocator, config, size.row_count);
        let buffers = LookupBuffers::allocate(allocator, panel.row_count);
        let row_accumulators = allocator.allocate(panel.row_count * size.token_count.next_multiple_of(TOKEN_TILE));
        Self { buffers, panel, row_accumulators }
    }
}

/// # Safety
/// See [`KernelEntry::run`].
unsafe fn run_row_major(chunk: &Chunk<'_>, scratch: *mut u8) -> Result<(), UnsupportedCode> {
    let (config, weights) = (chunk.config, chunk.row_major_tile());
    let fill = with_codec!(config.format, |C| if const { C::HAS_CODE_1 } {
        fill_from_row_major_entry::<C, TernaryTables>(config.isa())
    } else {
        fill_from_row_major_entry::<C, BinaryTables>(config.isa())
    });
    let scratch = Scratch::allocate(&mut BumpAllocator::new(scratch), config, chunk.size());
    let fill_panel = |blocks: Range<usize>| {
        // SAFETY: `blocks` lies in the chunk's rows, for which the panel was allocated.
        let is_filled = unsafe { fill(&weights.slice_blocks(config.format, &blocks), &scratch.panel) };
        is_filled.then_some(()).ok_or(UnsupportedCode)
    };
    // SAFETY: `chunk` is valid, `scratch` was laid out for it, and `fill_panel` fills its panel.
    unsafe { multiply(chunk, &scratch, fill_panel) }
}

/// # Safety
/// See [`KernelEntry::run`].
unsafe fn run_repacked(chunk: &Chunk<'_>, scratch: *mut u8) -> Result<(), UnsupportedCode> {
    let config = chunk.config;
    let fill = match config.format {
        Format::Q1_0 => fill_from_repacked_entry::<BinaryTables>(config.isa()),
        _ => fill_from_repacked_entry::<TernaryTables>(config.isa()),
    };
    let scratch = Scratch::allocate(&mut BumpAllocator::new(scratch), config, chunk.size());
    let fill_panel = |blocks: Range<usize>| {
        // SAFETY: `blocks` is whole superblocks of the chunk's rows, and the panel was allocated for their tiles.
        chunk.for_each_tile(&blocks, |columns, rows| unsafe { fill(columns, &scratch.panel, rows.start) });
        Ok(())
    };
    // SAFETY: `chunk` is valid, `scratch` was laid out for it, and `fill_panel` fills its panel.
    unsafe { multiply(chunk, &scratch, fill_panel) }
}

/// The loops that every weight layout shares.
///
/// # Safety
/// `chunk` must be valid, and `scratch` allocated for it. `fill_panel` must fill `scratch.panel` with the given
/// blocks of the chunk's rows.
unsafe fn multiply(
    chunk: &Chunk<'_>,
    scratch: &Scratch,
    mut fill_panel: impl FnMut(Range<usize>) -> Result<(), UnsupportedCode>,
) -> Result<(), UnsupportedCode> {
    let (config, &Scratch { buffers, panel, row_accumulators, .. }) = (chunk.config, scratch);
    let look_up = match config.format {
        Format::Q1_0 => look_up_entry::<BinaryTables, Q8_0>(config.isa()),
        _ => with_scheme!(config.activation, |A| look_up_entry::<TernaryTables, A>(config.isa())),
    };
    let sub_blocks_per_block = config.format.layout().sub_block_count();
    for blocks in config.split_along_k(K_TILE) {
        fill_panel(blocks.clone())?;
        let pattern = (blocks.end < config.block_count()).then(|| PrefetchPattern::new(chunk, blocks.end));
        let mut operands = LookupOperands {
            panel,
            buffers,
            prefetch: None,
            first_sub_block: blocks.start * sub_blocks_per_block,
            block_count: blocks.len(),
            sub_blocks_per_block,
        };
        for (index, tokens) in chunk.tokens.chunks(TOKEN_TILE).enumerate() {
            if (index + 1) * TOKEN_TILE >= chunk.tokens.len() {
                operands.prefetch = pattern.as_ref();
            }
            // SAFETY: the panel is filled, and there are `panel.row_count * 16` accumulators for each token tile.
            unsafe {
                let row_accumulators = row_accumulators.add(index * panel.row_count * TOKEN_TILE);
                if blocks.start == 0 {
                    row_accumulators.write_bytes(0, panel.row_count * TOKEN_TILE);
                }
                look_up(&operands, tokens, row_accumulators);
                if blocks.end == config.block_count() {
                    store_results_entry(config.isa())(row_accumulators, chunk.rows.len(), tokens);
                }
            }
        }
    }
    Ok(())
}
