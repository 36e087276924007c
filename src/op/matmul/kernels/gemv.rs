//! GEMV for a few tokens, directly from the file's layout. It supports code 3.
//!
//! Each 32-bit lane holds one row. The activations were packed in the order in which the codec emits the codes, so
//! decoding a k-group is a shift and a mask.
//!
//! ```text
//! for rows in vectors of S::LANES:
//!     for block in row:
//!         for k_group in decode(transpose(weights[rows][block])):
//!             ints[token][group] += dot(k_group, broadcast(token[k_group]))
//!         block_accumulator[token] = add_group(.., ints[token][group] + zero_point_correction) for each group
//!         row_accumulator[token] = add_block(row_accumulator[token], block_accumulator[token], scales)
//! ```

use super::entry::{Kernel, KernelEntry, UnsupportedCode};
use super::tiling::{MultiplyCosts, split_tokens};
use crate::Isa;
use crate::codec::{CodeMultiplier, Codec};
use crate::format::Packing;
use crate::op::math::store_partial;
use crate::op::matmul::activations::scheme::{Scheme, count_groups, with_pairing};
use crate::op::matmul::activations::{ActivationRow, PackedActivationBlock};
use crate::op::matmul::config::MatmulConfig;
use crate::op::matmul::operands::{Chunk, ChunkSize};
use crate::op::matmul::weights::{RowMajor, TileLayout, WeightLayout, WeightTile, prefetch_bytes};
use crate::simd::{RowReader, Simd, multiversion, unroll};

pub(super) const ENTRY: KernelEntry = KernelEntry {
    name: "gemv",
    family: Kernel::Gemv,
    supports: |config| config.layout == WeightLayout::RowMajor,
    supports_code_3: true,
    max_row_count: usize::MAX,
    min_token_count: 1,
    token_tile: 1,
    estimate_cost,
    scratch_bytes: |_, _| 0,
    run,
};

/// How far past the current rows the prefetch stream runs, in bytes for each lane. It must be well ahead, because
/// the last of the next rows is needed as early as the first.
const PREFETCH_DISTANCE: usize = 384;

/// Token counts at which the kernel changes form, which follow from an ISA's registers.
struct TokenLimits {
    /// The most tokens whose accumulators fit in the registers.
    tile: usize,
    /// The most that are software-pipelined. More have enough independent work, and no spare registers.
    pipelined: usize,
    /// The most that keep two integer accumulators for a Q8_K group, which shortens the dependency chains.
    split_group: usize,
}

const fn get_token_limits(isa: Isa) -> TokenLimits {
    match isa {
        Isa::Portable => TokenLimits { tile: 1, pipelined: 1, split_group: 3 },
        Isa::Avx2 | Isa::AvxVnni => TokenLimits { tile: 3, pipelined: 1, split_group: 3 },
        Isa::Avx512 => TokenLimits { tile: 8, pipelined: 2, split_group: 3 },
        Isa::DotProd | Isa::I8mm => TokenLimits { tile: 2, pipelined: 0, split_group: 0 },
    }
}

/// Each tile of tokens decodes the weights again, but stores no panel. On a Zen 5 with AVX-512, two such passes
/// are still cheaper than one panel, except in base 3.
fn estimate_cost(config: &MatmulConfig, ChunkSize { row_count, token_count }: ChunkSize) -> f32 {
    let MultiplyCosts { decode, multiply } = MultiplyCosts::get(config);
    let is_base_3 = matches!(config.format.layout().packing, Packing::Trits { .. });
    let pass_cost = decode * if config.isa() == Isa::Avx512 && !is_base_3 { 0.45 } else { 0.6 };
    let pass_count = token_count.div_ceil(get_token_limits(config.isa()).tile);
    row_count as f32 * (pass_count as f32 * pass_cost + token_count as f32 * multiply)
}

/// # Safety
/// See [`KernelEntry::run`].
unsafe fn run(chunk: &Chunk<'_>, _scratch: *mut u8) -> Result<(), UnsupportedCode> {
    let (config, weights) = (chunk.config, chunk.row_major_tile());
    for tile in split_tokens(chunk.tokens.len(), get_token_limits(config.isa()).tile) {
        // Compile time grows faster than a function's size, so each token count is a function of its own.
        macro_rules! select_build {
            ($($count:literal)*) => {
                with_pairing!(config.format, config.activation, |C, A| {
                    let builds = [$(gemv_entry::<C, A, $count> as fn(_) -> unsafe fn(&WeightTile, &[ActivationRow])),*];
                    builds[tile.len() - 1](config.isa())
                })
            };
        }
        // SAFETY: `chunk` is valid, `config` guarantees the ISA, and the build is the one for `tile.len()` tokens.
        unsafe { select_build!(1 2 3 4 5 6 7 8)(&weights, &chunk.tokens[tile]) };
    }
    Ok(())
}

/// A block's dot products of codes and activations, one vector for each accumulation group.
type GroupSums<S> = [<S as Simd>::V; 8];

/// # Safety
/// `weights` must be valid for reads of `row_count` rows of `block_count >= 1` blocks. `tokens` must have `N`
/// elements, each with `block_count * C::SUB_BLOCKS` packed blocks and an output of `row_count` floats.
#[inline(always)]
unsafe fn gemv<S: Simd, C: Codec, A: Scheme, const N: usize>(s: S, weights: &WeightTile, tokens: &[ActivationRow]) {
    if const { N > get_token_limits(S::ISA).tile } {
        unreachable!("this ISA has no GEMV for this many tokens");
    }
    debug_assert!(weights.block_count > 0 && tokens.len() == N);
    let tokens: [ActivationRow; N] = std::array::from_fn(|token| tokens[token]);
    // No earlier iteration has prefetched the first rows.
    let first_bytes = S::LANES.min(weights.row_count) * (weights.block_count * C::BYTES + PREFETCH_DISTANCE);
    prefetch_bytes(s, weights.start, first_bytes);
    for first_row in (0..weights.row_count).step_by(S::LANES) {
        // The rows after the chunk's belong to another thread, and fetching them would slow a small matrix down.
        let prefetch = match first_row + S::LANES < weights.row_count {
            true => weights.row_ptr(first_row + S::LANES).wrapping_add(S::LANES * PREFETCH_DISTANCE),
            false => weights.row_ptr(first_row),
        };
        // SAFETY: the reader covers rows of `weights`, and the stores stop at `row_count`.
        unsafe {
            let mut reader = RowMajor::create_reader::<S, C>(weights, first_row);
            let results = if const { N > get_token_limits(S::ISA).pipelined } {
                multiply_rows::<S, C, A, N>(s, &mut reader, weights.block_count, &tokens, prefetch)
            } else {
                multiply_rows_pipelined::<S, C, A, N>(s, &mut reader, weights.block_count, &tokens, prefetch)
            };
            for token in 0..N {
                store_partial(s, tokens[token].output.add(first_row), results[token], weights.row_count - first_row);
            }
        }
    }
}

/// Returns each token's results for one vector of rows, and prefetches as many bytes from `prefetch` on.
///
/// # Safety
/// `reader` must be new. Its rows and each of `tokens` must span `block_count` weight blocks.
#[cfg_attr(optimized, inline(always))]
unsafe fn multiply_rows<S: Simd, C: Codec, A: Scheme, const N: usize>(
    s: S,
    reader: &mut S::RowReader,
    block_count: usize,
    tokens: &[ActivationRow; N],
    mut prefetch: *const u8,
) -> [S::V; N] {
    let mut row_accumulators = [s.zero(); N];
    for block in 0..block_count {
        prefetch = prefetch_bytes(s, prefetch, S::LANES * C::BYTES);
        reader.advance_to(s, (block + 1) * C::BYTES);
        // SAFETY: `block` is below `block_count`, and the reader has advanced to it.
        unsafe {
            let sums = multiply_block::<S, C, A, N>(
                s,
                tokens,
                block,
                #[inline(always)]
                |load_group| reader.load_u32x4(s, block * C::BYTES + C::load_group_offset(load_group)),
            );
            accumulate_block::<S, C, A, N>(s, reader, tokens, block, &sums, &mut row_accumulators);
        }
    }
    row_accumulators
}

/// [`multiply_rows`] with software pipelining: a block's codes are loaded one iteration before they are multiplied,
/// and its float steps run one iteration after. Otherwise dependent operations fill the CPU's scheduler.
///
/// # Safety
/// As for [`multiply_rows`], with `block_count >= 1`.
#[cfg_attr(optimized, inline(always))]
unsafe fn multiply_rows_pipelined<S: Simd, C: Codec, A: Scheme, const N: usize>(
    s: S,
    reader: &mut S::RowReader,
    block_count: usize,
    tokens: &[ActivationRow; N],
    mut prefetch: *const u8,
) -> [S::V; N] {
    let (last_block, mut row_accumulators) = (block_count - 1, [s.zero(); N]);
    // SAFETY: no block index exceeds `last_block`, and the reader keeps the three blocks before its position.
    unsafe {
        reader.advance_to(s, C::BYTES);
        let mut loaded = reader.load_u32x4(s, C::load_group_offset(0));
        macro_rules! multiply_and_load {
            ($block:expr, $next_block:expr) => {{
                prefetch_bytes(s, prefetch, S::LANES * C::BYTES);
                reader.advance_to(s, ($next_block + 1) * C::BYTES);
                multiply_block::<S, C, A, N>(
                    s,
                    tokens,
                    $block,
                    #[inline(always)]
                    |load_group| {
                        let (block, load_group) =
                            if load_group + 1 < C::LOAD_GROUPS { ($block, load_group + 1) } else { ($next_block, 0) };
                        let next = reader.load_u32x4(s, block * C::BYTES + C::load_group_offset(load_group));
                        std::mem::replace(&mut loaded, next)
                    },
                )
            }};
        }
        // The first and the last block are peeled off: testing for them costs the loop a sixth of its speed.
        let mut pending = multiply_and_load!(0, last_block.min(1));
        prefetch = prefetch.wrapping_add(S::LANES * C::BYTES);
        for block in 1..last_block {
            let sums = multiply_and_load!(block, block + 1);
            accumulate_block::<S, C, A, N>(s, reader, tokens, block - 1, &pending, &mut row_accumulators);
            (pending, prefetch) = (sums, prefetch.wrapping_add(S::LANES * C::BYTES));
        }
        if last_block > 0 {
            let sums = multiply_and_load!(last_block, last_block);
            accumulate_block::<S, C, A, N>(s, reader, tokens, last_block - 1, &pending, &mut row_accumulators);
            pending = sums;
        }
        accumulate_block::<S, C, A, N>(s, reader, tokens, last_block, &pending, &mut row_accumulators);
    }
    row_accumulators
}

/// The integer dot products of one block, whose code bytes `load` returns for each load group.
///
/// # Safety
/// Each of `tokens` must have at least `(block + 1) * C::SUB_BLOCKS` packed blocks.
#[cfg_attr(optimized, inline(always))]
unsafe fn multiply_block<S: Simd, C: Codec, A: Scheme, const N: usize>(
    s: S,
    tokens: &[ActivationRow; N],
    block: usize,
    mut load: impl FnMut(usize) -> [S::V; 4],
) -> [GroupSums<S>; N] {
    // A 16-bit accumulator holds eight k-groups of codes times four, so a Q8_K group needs two.
    let needs_one_accumulator = A::IS_Q8_K && S::HAS_I32_ACCUMULATOR && N > get_token_limits(S::ISA).split_group;
    let sub_blocks_per_accumulator = if needs_one_accumulator { 4 } else { A::GROUP_SUB_BLOCKS.div_ceil(2) };
    let max_multiplier = if N > 1 { CodeMultiplier::One } else { CodeMultiplier::Four };
    // `[token][accumulator][multiplier]`
    let mut int_accumulators = [[[s.zero(); 2]; 8]; N];
    // SAFETY: `k_group / 8` is below `C::SUB_BLOCKS`, and each 16-byte read stays inside a 40-byte packed block.
    unsafe {
        unroll!(load_group < C::LOAD_GROUPS => {
            C::decode_k_groups(s, load(load_group), load_group, max_multiplier, #[inline(always)] |k_group, codes, multiplier| {
                // Four k-groups share one load of activations only if they are emitted in order.
                let first = if C::K_GROUPS_ARE_IN_ORDER { k_group % 8 / 4 * 4 } else { (k_group % 8).min(6) };
                for token in 0..N {
                    let values = tokens[token].blocks.add(block * C::SUB_BLOCKS + k_group / 8).cast::<u32>().add(first).cast();
                    let accumulator = &mut int_accumulators[token][k_group / (8 * sub_blocks_per_accumulator)][multiplier as usize];
                    *accumulator = s.dot_lane(*accumulator, codes, values, k_group % 8 - first);
                }
            });
        });
    }
    let mut sums = [[s.zero(); 8]; N];
    unroll!(token < N => {
        sums[token] = merge_accumulators(s, &int_accumulators[token], A::GROUP_SUB_BLOCKS / sub_blocks_per_accumulator);
    });
    sums
}

/// One token's sum for each group, from pairs of accumulators for codes and for codes times four.
#[cfg_attr(optimized, inline(always))]
fn merge_accumulators<S: Simd>(s: S, accumulators: &[[S::V; 2]; 8], accumulators_per_group: usize) -> GroupSums<S> {
    let mut sums = [s.zero(); 8];
    unroll!(index < 8 => {
        let ([times_one, times_four], sum) = (accumulators[index], &mut sums[index / accumulators_per_group]);
        *sum = s.add_accumulators(*sum, s.add_accumulators(times_one, s.divide_accumulator_by_4(times_four)));
    });
    sums
}

/// Runs a block's float steps on `row_accumulators`.
///
/// # Safety
/// `block` must be readable through `reader`, and each of `tokens` must have its packed blocks.
#[cfg_attr(optimized, inline(always))]
unsafe fn accumulate_block<S: Simd, C: Codec, A: Scheme, const N: usize>(
    s: S,
    reader: &S::RowReader,
    tokens: &[ActivationRow; N],
    block: usize,
    sums: &[GroupSums<S>; N],
    row_accumulators: &mut [S::V; N],
) {
    // SAFETY: the scale lies inside `block`, and each token has the block's `C::SUB_BLOCKS` packed blocks.
    unsafe {
        let weight_scales = reader.load_f16_scales(s, block * C::BYTES + C::LAYOUT.scale_offset);
        unroll!(token < N => {
            let activations = tokens[token].blocks.add(block * C::SUB_BLOCKS);
            let block_sum = sum_groups::<S, C, A>(s, activations, &sums[token]);
            let activation_scale = s.splat_float((*activations).scale);
            row_accumulators[token] = A::add_block(s, row_accumulators[token], block_sum, weight_scales, activation_scale);
        });
    }
}

/// # Safety
/// `activations` must be valid for reads of `C::SUB_BLOCKS` elements.
#[cfg_attr(optimized, inline(always))]
unsafe fn sum_groups<S: Simd, C: Codec, A: Scheme>(
    s: S,
    activations: *const PackedActivationBlock,
    sums: &GroupSums<S>,
) -> S::V {
    let mut block_accumulator = s.zero();
    unroll!(group < count_groups::<A>(C::SUB_BLOCKS) => {
        // SAFETY: the group's first sub-block is below `C::SUB_BLOCKS`.
        let PackedActivationBlock { zero_point_correction, scale, .. } = unsafe { *activations.add(group * A::GROUP_SUB_BLOCKS) };
        let dot_products = s.add32(s.widen_accumulator(sums[group]), s.offset_splat(zero_point_correction));
        block_accumulator = A::add_int_group(s, block_accumulator, dot_products, s.splat_float(scale));
    });
    block_accumulator
}

multiversion!(Integer: gemv_entry = gemv<C: Codec, A: Scheme; N: usize>(weights: &WeightTile, tokens: &[ActivationRow]));
