//! A lookup kernel for a few tokens, with one row in each byte lane. It does not support code 3, which repacked
//! weights and Q1_0 cannot contain.
//!
//! A nibble of [repacked](crate::op::matmul::weights::repacked) weights indexes a table of 16 sums of three or four
//! activations, so one byte shuffle multiplies them with a whole tile of rows.
//!
//! ```text
//! for k_tile in as many columns as keep the tables in L2:
//!     tables = build(tokens[k_tile])
//!     for group in 4 tiles of rows, tokens in 4, superblock in k_tile, tile in group, sub_block in superblock:
//!         for (indices, signs) in sub_block, token, digit in 2:
//!             digits[token][digit] += negate(shuffle(tables[token][digit], indices), signs)
//!         accumulate(digits[token][0] + 32 * digits[token][1])
//! ```
//!
//! For Q1_0 in the file's layout, each tile is first transposed into scratch.

mod multiply;
mod tables;

use super::entry::{Kernel, KernelEntry, UnsupportedCode};
use super::tiling::split_tokens;
use crate::format::SUB_BLOCK_LENGTH;
use crate::op::BumpAllocator;
use crate::op::matmul::activations::scheme::{Q8_0, Q8_K, Scheme};
use crate::op::matmul::config::MatmulConfig;
use crate::op::matmul::operands::{Chunk, ChunkSize};
use crate::op::matmul::weights::repacked::{
    Binary, Encoding, GROUP_TILES, RepackedLayout, Triples, encode_binary_entry,
};
use crate::op::matmul::weights::{WeightLayout, WeightTile};
use crate::{Activation, Format, Isa};
use multiply::{GroupOperands, TOKEN_TILE, multiply_group_entry};
use tables::{TableLayout, build_tables_entry};

pub(super) const REPACKED_ENTRY: KernelEntry = KernelEntry {
    name: "shuffle",
    family: Kernel::Table,
    supports: |config| config.layout.is_repacked(),
    supports_code_3: false,
    max_row_count: usize::MAX,
    min_token_count: 1,
    token_tile: 1,
    estimate_cost: |config, size| estimate_cost(config, size, 0.0),
    scratch_bytes: |config, size| BumpAllocator::measure(|allocator| Scratch::allocate(allocator, config, size)),
    run,
};

/// The VNNI ISAs keep their GEMV for Q1_0 in place, because this kernel has not been timed beside it.
pub(super) const ROW_MAJOR_ENTRY: KernelEntry = KernelEntry {
    name: "shuffle_row_major",
    supports: |config| {
        (config.isa(), config.format, config.layout) == (Isa::Avx2, Format::Q1_0, WeightLayout::RowMajor)
    },
    estimate_cost: |config, size| estimate_cost(config, size, 0.55),
    ..REPACKED_ENTRY
};

/// The tables of a batch of tokens should stay in L2 while the rows stream past.
const MAX_TABLE_BYTES: usize = 192 << 10;
/// The most tokens in a batch. With more, a k-tile would be too short to repay loading and storing its results.
const MAX_BATCH_TOKENS: usize = 16;
/// About how many of a chunk's bytes lie between a load and its prefetch.
const PREFETCH_DISTANCE: usize = 3072;

/// Measured on a Zen 3. With 512-bit vectors, a tile takes as many instructions and has twice the rows.
fn estimate_cost(config: &MatmulConfig, ChunkSize { row_count, token_count }: ChunkSize, transpose_cost: f32) -> f32 {
    const BUILD_COST: f32 = 30.0;
    let (pass_cost, token_cost) = match (config.format, config.activation) {
        (Format::Q1_0, _) => (0.13, 0.6),
        (_, Activation::Q8_0) => (0.25, 1.03),
        (_, Activation::Q8_K) => (0.3, 0.88),
    };
    let row_cost = token_count.div_ceil(TOKEN_TILE) as f32 * pass_cost
        + token_count as f32 * token_cost
        + token_count.div_ceil(MAX_BATCH_TOKENS) as f32 * transpose_cost;
    // Intel's cores shuffle 512-bit vectors on one pipe, and multiply them on two.
    let width_factor = if config.isa() == Isa::Avx512 && crate::isa::is_amd() { 0.5 } else { 1.0 };
    token_count as f32 * BUILD_COST + row_count as f32 * row_cost * width_factor
}

fn get_layout(config: &MatmulConfig) -> RepackedLayout {
    match config.layout {
        WeightLayout::Repacked(layout) => layout,
        WeightLayout::RowMajor => {
            RepackedLayout::new(config.isa(), config.format, config.row_length.max(config.format.block_length()))
                .expect("`supports` admits only Q1_0 on AVX2")
        }
    }
}

struct Scratch {
    /// `[token tile][sub-block][token of the tile]`
    tables: *mut u8,
    row_accumulators: *mut f32,
    /// One transposed tile of row-major weights.
    tile: *mut u8,
}

impl Scratch {
    fn allocate(allocator: &mut BumpAllocator, config: &MatmulConfig, size: ChunkSize) -> Self {
        let layout = get_layout(config);
        let token_bytes = config.sub_block_count().saturating_mul(Triples::TABLE_BYTES);
        let max_superblocks = layout.superblock_count.min(MAX_TABLE_BYTES / (4 * Binary::TABLE_BYTES));
        let is_row_major = config.layout == WeightLayout::RowMajor;
        Self {
            tables: allocator.allocate(token_bytes.saturating_mul(size.token_count).min(MAX_TABLE_BYTES)),
            row_accumulators: allocator.allocate(TOKEN_TILE * layout.group_rows()),
            tile: allocator.allocate(if is_row_major { max_superblocks * layout.superblock_bytes() } else { 0 }),
        }
    }
}

/// # Safety
/// See [`KernelEntry::run`].
unsafe fn run(chunk: &Chunk<'_>, scratch: *mut u8) -> Result<(), UnsupportedCode> {
    let (config, layout) = (chunk.config, get_layout(chunk.config));
    let scratch = Scratch::allocate(&mut BumpAllocator::new(scratch), config, chunk.size());
    let multiply_batch = match (layout.is_binary(), config.activation) {
        (true, _) => multiply_batch::<Binary, Q8_0>,
        (false, Activation::Q8_0) => multiply_batch::<Triples, Q8_0>,
        (false, Activation::Q8_K) => multiply_batch::<Triples, Q8_K>,
    };
    for tokens in split_tokens(chunk.tokens.len(), MAX_BATCH_TOKENS) {
        // SAFETY: part of a valid chunk is valid, and the encoding and the scheme are those of `config`.
        unsafe { multiply_batch(&Chunk { tokens: &chunk.tokens[tokens], ..chunk.clone() }, &layout, &scratch) };
    }
    Ok(())
}

/// # Safety
/// `chunk` must be valid, with at most `MAX_BATCH_TOKENS` tokens in scheme `A`. `layout` must be its layout, or for
/// row-major Q1_0 the one to transpose it to, with encoding `E`. `scratch` must be allocated for it.
unsafe fn multiply_batch<E: Encoding, A: Scheme>(chunk: &Chunk<'_>, layout: &RepackedLayout, scratch: &Scratch) {
    debug_assert!(chunk.tokens.len() <= MAX_BATCH_TOKENS && chunk.config.activation == A::ACTIVATION);
    let (isa, tokens) = (chunk.config.isa(), chunk.tokens);
    let sub_blocks_per_superblock = layout.superblock_length() / SUB_BLOCK_LENGTH;
    let max_superblocks = MAX_TABLE_BYTES / (tokens.len() * sub_blocks_per_superblock * E::TABLE_BYTES);
    let k_tile_superblocks = layout.superblock_count.div_ceil(layout.superblock_count.div_ceil(max_superblocks));
    let builds = [
        multiply_group_entry::<E, A, 1>(isa),
        multiply_group_entry::<E, A, 2>(isa),
        multiply_group_entry::<E, A, 3>(isa),
        multiply_group_entry::<E, A, 4>(isa),
    ];
    for first_superblock in (0..layout.superblock_count).step_by(k_tile_superblocks) {
        let superblock_count = k_tile_superblocks.min(layout.superblock_count - first_superblock);
        let sub_block_count = superblock_count * sub_blocks_per_superblock;
        let get_tables =
            |first_token: usize| scratch.tables.wrapping_add(first_token * sub_block_count * E::TABLE_BYTES);
        for tile in split_tokens(tokens.len(), TOKEN_TILE) {
            for (index, token) in tokens[tile.clone()].iter().enumerate() {
                // SAFETY: the token has this k-tile's sub-blocks, and all its tables fit in `MAX_TABLE_BYTES`.
                unsafe {
                    build_tables_entry::<E, A>(isa)(
                        token.blocks.add(first_superblock * sub_blocks_per_superblock),
                        sub_block_count,
                        get_tables(tile.start).add(index * E::TABLE_BYTES),
                        tile.len() * E::TABLE_BYTES,
                    );
                }
            }
        }
        // Multiplies the `row_count` rows of `group`, which start at `first_row` of the chunk.
        let multiply_rows = |group: GroupOperands<'_>, first_row: usize, row_count: usize| {
            for tile in split_tokens(tokens.len(), TOKEN_TILE) {
                let accumulators_ptr =
                    |index: usize| scratch.row_accumulators.wrapping_add(index * layout.group_rows());
                // SAFETY: there are accumulators for `TOKEN_TILE` tokens, and each output has the chunk's rows. The
                // results of earlier k-tiles wait in the outputs.
                unsafe {
                    for (index, token) in tokens[tile.clone()].iter().enumerate() {
                        accumulators_ptr(index).write_bytes(0, group.tile_count * layout.tile_rows);
                        if first_superblock > 0 {
                            accumulators_ptr(index).copy_from_nonoverlapping(token.output.add(first_row), row_count);
                        }
                    }
                    builds[tile.len() - 1](&GroupOperands { tables: get_tables(tile.start), ..group });
                    for (index, token) in tokens[tile].iter().enumerate() {
                        token.output.add(first_row).copy_from_nonoverlapping(accumulators_ptr(index), row_count);
                    }
                }
            }
        };
        let transposed_tile = GroupOperands {
            layout,
            weights: scratch.tile,
            tile_count: 1,
            superblock_stride: layout.superblock_bytes(),
            superblock_count,
            prefetch_offset: 0,
            tables: scratch.tables,
            row_accumulators: scratch.row_accumulators,
        };
        if chunk.config.layout == WeightLayout::RowMajor {
            let weights = chunk.row_major_tile();
            let columns = weights.slice_blocks(Format::Q1_0, &(first_superblock..first_superblock + superblock_count));
            for first_row in (0..weights.row_count).step_by(layout.tile_rows) {
                let tile: WeightTile = columns.slice_rows(first_row, layout.tile_rows);
                // SAFETY: `tile` lies in the chunk, and `scratch.tile` has capacity for a k-tile.
                unsafe { encode_binary_entry(isa)(&tile, scratch.tile, layout.superblock_bytes()) };
                // A transposed tile is as large as its source, so reading it prefetches the next tile's rows.
                let next = weights.row_ptr(first_row + layout.tile_rows);
                let prefetch_offset = next.addr().wrapping_sub(scratch.tile.addr());
                multiply_rows(GroupOperands { prefetch_offset, ..transposed_tile }, first_row, tile.row_count);
            }
        } else {
            for range in layout.split_rows(chunk.weights.row_count, chunk.rows.clone(), GROUP_TILES) {
                let tile_count = range.rows.len().div_ceil(layout.tile_rows);
                let prefetch_superblocks = PREFETCH_DISTANCE.div_ceil(tile_count * layout.superblock_bytes());
                let group = GroupOperands {
                    weights: chunk
                        .weights
                        .start
                        .wrapping_add(range.offset + first_superblock * range.superblock_stride),
                    tile_count,
                    superblock_stride: range.superblock_stride,
                    prefetch_offset: prefetch_superblocks * range.superblock_stride,
                    ..transposed_tile
                };
                multiply_rows(group, range.rows.start - chunk.rows.start, range.rows.len());
            }
        }
    }
}
