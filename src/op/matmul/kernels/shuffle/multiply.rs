//! The inner loops: the tiles of one row group, times up to four tokens.

use super::tables::{TableLayout, WIDENING_FACTOR};
use crate::format::{MAX_BLOCK_LENGTH, SUB_BLOCK_LENGTH};
use crate::op::matmul::activations::scheme::{Q8_0, Scheme};
use crate::op::matmul::weights::prefetch_bytes;
use crate::op::matmul::weights::repacked::{Encoding, GROUP_TILES, PairReader, RepackedLayout, TILE_VECTORS};
use crate::simd::{Simd, SimdBytes, multiversion, unroll};

/// The most tokens whose digit accumulators fit in 16 registers.
pub(super) const TOKEN_TILE: usize = 4;

/// Some superblocks of up to `GROUP_TILES` adjacent tiles.
pub(super) struct GroupOperands<'a> {
    pub layout: &'a RepackedLayout,
    /// The first superblock of the first tile.
    pub weights: *const u8,
    pub tile_count: usize,
    pub superblock_stride: usize,
    pub superblock_count: usize,
    /// Added, with wrapping, to each address that is read, to give one to prefetch.
    pub prefetch_offset: usize,
    /// `[sub-block][token]`
    pub tables: *const u8,
    /// `[token][GROUP_TILES][row of the tile]`
    pub row_accumulators: *mut f32,
}

/// Adds the dot products of the group's rows with `N` tokens to the row accumulators.
///
/// # Safety
/// `operands.weights` must be valid for reads of `superblock_count` superblocks of `tile_count` tiles in encoding `E`.
/// `tables` must hold the tables of those columns for `N` tokens in scheme `A`, and `row_accumulators` must be valid
/// for `N * GROUP_TILES * layout.tile_rows` floats.
#[inline(always)]
unsafe fn multiply_group<S: SimdBytes, E: Encoding, A: Scheme, const N: usize>(s: S, operands: &GroupOperands<'_>) {
    let GroupOperands { layout, tile_count, superblock_stride, superblock_count, prefetch_offset, .. } = *operands;
    debug_assert!(layout.tile_rows == TILE_VECTORS * S::LANES && layout.is_binary() == E::IS_BINARY);
    debug_assert!(tile_count <= GROUP_TILES);
    let sub_blocks_per_block = if E::IS_BINARY { 4 } else { layout.format.block_length() / SUB_BLOCK_LENGTH };
    let pair_count = if E::IS_BINARY { 2 } else { layout.superblock_length() / (2 * SUB_BLOCK_LENGTH) };
    let (tile_bytes, scales_offset, scales_stride) =
        (layout.superblock_bytes(), layout.scales_offset(), layout.scales_stride());
    let (prefetch_step, block_count) = (tile_bytes / pair_count, 2 * pair_count / sub_blocks_per_block);
    let mut group_sums = [[[s.zero(); 2]; N]; MAX_BLOCK_LENGTH / SUB_BLOCK_LENGTH];
    // Hiding the address keeps the sums in memory. Otherwise LLVM interleaves the two passes and spills more.
    let group_sums = std::hint::black_box(group_sums.as_mut_ptr());
    // SAFETY: the loops visit each pair of each superblock of each tile once, and that pair's tables. The first pass
    // writes the sums that the second reads.
    unsafe {
        for superblock in 0..superblock_count {
            let tables = operands.tables.add(superblock * pair_count * 2 * N * E::TABLE_BYTES);
            for tile in 0..tile_count {
                let weights = operands.weights.add(superblock * superblock_stride + tile * tile_bytes);
                for pair in 0..pair_count {
                    let prefetch = weights.wrapping_add(prefetch_offset).wrapping_add(pair * prefetch_step);
                    let mut reader = PairReader::new::<E>(s, weights, pair);
                    unroll!(sub_block < 2 => {
                        let index = 2 * pair + sub_block;
                        let (tables, sums) = (tables.add(index * N * E::TABLE_BYTES), group_sums.add(index / A::GROUP_SUB_BLOCKS));
                        look_up_sub_block::<S, E, A, N>(s, &mut reader, sub_block, tables, prefetch, sums);
                    });
                }
                for block in 0..block_count {
                    let scales = weights.add(scales_offset + block * scales_stride).cast::<u16>();
                    let first = block * sub_blocks_per_block * N;
                    unroll!(token < N => {
                        accumulate_block::<S, E, A, N>(
                            s,
                            group_sums.cast::<GroupSums<S>>().add(first + token),
                            tables.add((first + token) * E::TABLE_BYTES + E::SCALE_OFFSET),
                            sub_blocks_per_block,
                            scales,
                            operands.row_accumulators.cast::<S::V>().add((token * GROUP_TILES + tile) * TILE_VECTORS),
                        );
                    });
                }
            }
        }
    }
}

/// One token's 16-bit sums over one accumulation group, for the rows of a tile.
type GroupSums<S> = [<S as Simd>::V; 2];

/// The first pass: adds one sub-block to each token's `sums`, or overwrites them if a group is one sub-block. It also
/// prefetches this sub-block's share of the pair at `prefetch`.
///
/// # Safety
/// As for [`PairReader::read_sub_block`]. `tables` must be valid for reads of `N * E::TABLE_BYTES`, and `sums` aligned
/// and valid for reads and writes.
#[cfg_attr(optimized, inline(always))]
unsafe fn look_up_sub_block<S: SimdBytes, E: Encoding, A: Scheme, const N: usize>(
    s: S,
    reader: &mut PairReader<S>,
    sub_block: usize,
    tables: *const u8,
    prefetch: *const u8,
    sums: *mut [GroupSums<S>; N],
) {
    let mut accumulators = [[s.zero(); 2]; N];
    // SAFETY: each digit offset is followed by 16 bytes within `E::TABLE_BYTES`, and `token` is below `N`.
    unsafe {
        reader.read_sub_block::<E>(
            s,
            sub_block,
            #[inline(always)]
            |lookup, indices, signs| {
                let first_vector = 8 * sub_block + lookup;
                if lookup % 2 == 0 && lookup < 8 && first_vector < E::PAIR_VECTORS + 2 {
                    prefetch_bytes(s, prefetch.wrapping_add(first_vector * size_of::<S::V>()), 2 * size_of::<S::V>());
                }
                unroll!(token < N => {
                    let tables = tables.add(token * E::TABLE_BYTES);
                    unroll!(digit < 2 => {
                        let mut digits = s.shuffle(s.load_broadcast_128(tables.add(E::get_digit_offsets(lookup)[digit])), indices);
                        if let Some(signs) = signs {
                            digits = s.negate_i8(digits, signs);
                        }
                        // Without the barrier, LLVM does all lookups first and spills them.
                        accumulators[token][digit] = s.optimization_barrier(s.add_i8(accumulators[token][digit], digits));
                    });
                });
                // A byte holds the digits of six triples or eight binary lookups.
                let is_full = if E::IS_BINARY { lookup == 7 } else { lookup == 5 || lookup == 10 };
                if is_full {
                    let mut widened = std::mem::replace(&mut accumulators, [[s.zero(); 2]; N]);
                    unroll!(token < N => {
                        let digits = s.unpack8(widened[token][0], widened[token][1]);
                        unroll!(half < 2 => {
                            widened[token][half] = s.optimization_barrier(s.maddubs(s.splat(0x2001_2001), digits[half]));
                        });
                    });
                    unroll!(token < N => {
                        unroll!(half < 2 => {
                            let sum = &raw mut (*sums)[token][half];
                            // With several tokens, a volatile load keeps LLVM from holding the sum in a register.
                            let earlier = match A::IS_Q8_K || lookup == 10 {
                                true if N > 1 => sum.read_volatile(),
                                true => *sum,
                                false => s.zero(),
                            };
                            *sum = s.add16(earlier, widened[token][half]);
                        });
                    });
                }
            },
        );
    }
}

/// The second pass: runs one token's float steps for one block of one tile. It clears the sums that the first pass
/// adds to.
///
/// # Safety
/// For each group of `sub_block_count` sub-blocks, `group_sums` must be valid for reads and writes at a stride of `N`
/// elements, and `activation_scales` for reads of a float at a stride of `N * E::TABLE_BYTES`. `weight_scales` and
/// `row_accumulators` must have a tile's rows.
#[cfg_attr(optimized, inline(always))]
unsafe fn accumulate_block<S: SimdBytes, E: Encoding, A: Scheme, const N: usize>(
    s: S,
    mut group_sums: *mut GroupSums<S>,
    mut activation_scales: *const u8,
    sub_block_count: usize,
    weight_scales: *const u16,
    row_accumulators: *mut S::V,
) {
    let (mut block_accumulators, mut activation_scale) = ([s.zero(); TILE_VECTORS], s.zero());
    let sub_blocks_per_iteration = A::GROUP_SUB_BLOCKS.max(2);
    // SAFETY: both pointers advance once for each group, and `vector` stays within the tile.
    unsafe {
        for _ in 0..sub_block_count / sub_blocks_per_iteration {
            unroll!(_group < if A::IS_Q8_K { 1 } else { 2 } => {
                activation_scale = s.load_splat(activation_scales);
                // Q8_0's scales include the widening factor, and Q8_K's group is scaled by it alone.
                let scale = if A::IS_Q8_K { s.splat_float(WIDENING_FACTOR) } else { activation_scale };
                unroll!(half < 2 => {
                    let widened = s.unpack16(s.zero(), (*group_sums)[half]);
                    if A::IS_Q8_K {
                        (*group_sums)[half] = s.zero();
                    }
                    unroll!(index < 2 => {
                        let accumulator = &mut block_accumulators[2 * half + index];
                        *accumulator = Q8_0::add_group(s, *accumulator, s.to_float(widened[index]), scale);
                    });
                });
                (group_sums, activation_scales) = (group_sums.wrapping_add(N), activation_scales.wrapping_add(N * E::TABLE_BYTES));
            });
        }
        unroll!(vector < 4 => {
            let (accumulator, scales) = (row_accumulators.add(vector), s.load_f16(weight_scales.add(vector * S::LANES).cast()));
            s.store(accumulator, A::add_block(s, s.load(accumulator), block_accumulators[vector], scales, activation_scale));
        });
    }
}

multiversion!(ByteShuffle: pub(super) multiply_group_entry = multiply_group<E: Encoding, A: Scheme; N: usize>(
    operands: &GroupOperands<'_>
));
