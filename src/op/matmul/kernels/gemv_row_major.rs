//! GEMV for Q2_0 on AVX-512 that reads each row in address order. It supports code 3.
//!
//! Hardware prefetchers follow only that order, and software prefetches alone reach three quarters of a Zen 5's
//! bandwidth. So the integers are summed along each row, and only the blocks' floats are transposed.
//!
//! ```text
//! for rows in 16:
//!     for row, step in 8 blocks:
//!         terms[row][step] = (block sum, weight scale) for each block
//!     for step:
//!         for (sums, scales) in transpose(terms[..][step]): row_accumulator = fma(scales, sums, row_accumulator)
//! ```

use super::entry::{Kernel, KernelEntry, UnsupportedCode};
use super::tiling::MultiplyCosts;
use crate::codec::{CodeMultiplier, Codec};
use crate::op::BumpAllocator;
use crate::op::math::store_partial;
use crate::op::matmul::activations::scheme::{Q8_0, Scheme};
use crate::op::matmul::activations::{ActivationRow, PackedActivationBlock};
use crate::op::matmul::config::MatmulConfig;
use crate::op::matmul::operands::{Chunk, ChunkSize};
use crate::op::matmul::weights::q2_0_avx512::{
    BLOCKS_PER_STEP, Q2_0, STEP_BYTES, extract_block_scales, make_u16_lanes, select_lanes,
};
use crate::op::matmul::weights::{WeightLayout, WeightTile, prefetch_bytes};
use crate::simd::{MAX_LANES, Simd512, multiversion, unroll};
use crate::{Format, Isa};
use std::array::from_fn;

pub(super) const ENTRY: KernelEntry = KernelEntry {
    name: "gemv_row_major",
    family: Kernel::Gemv,
    supports,
    supports_code_3: true,
    max_row_count: usize::MAX,
    min_token_count: 1,
    token_tile: 1,
    // It repeats all its work for each token, and beats the other GEMV only for one.
    estimate_cost: |config, ChunkSize { row_count, token_count }| {
        let MultiplyCosts { decode, multiply } = MultiplyCosts::get(config);
        row_count as f32 * token_count as f32 * (0.4 * decode + multiply)
    },
    scratch_bytes: |config, _| BumpAllocator::measure(|allocator| allocate_scratch(allocator, config)),
    run,
};

/// The most blocks in a row. With more, the scratch and the prefetched weights outgrow L1.
const MAX_BLOCK_COUNT: usize = 128;
/// Bytes from the loads to the nearest prefetch, and from each repeated prefetch to the next.
const PREFETCH_DISTANCE: usize = 3072;
/// Three vector loads cover a step. This is the offset of the last.
const LAST_LOAD_OFFSET: usize = STEP_BYTES - 64;

type Vector = [u32; MAX_LANES];

/// The activations of one step.
#[repr(C)]
struct StepActivations {
    /// `[four blocks][digit]`: the values that each two-bit digit of those blocks' code bytes is multiplied with.
    values: [[Vector; 4]; 2],
    /// For each sub-block, in the lanes that [`get_block_of_lane_pair`] gives its block.
    zero_point_corrections: [i32; MAX_LANES],
    scales: [f32; MAX_LANES],
}

#[derive(Clone, Copy)]
struct Scratch {
    steps: *mut StepActivations,
    /// `[row of 16][step]`: pairs of a block's sum and its weight scale.
    terms: *mut Vector,
}

fn supports(config: &MatmulConfig) -> bool {
    let block_count = config.block_count();
    // The last step overlaps the one before, and that repeated work is limited to a third.
    let has_small_overlap = 3 * block_count.next_multiple_of(BLOCKS_PER_STEP) <= 4 * block_count;
    (config.isa(), config.format, config.layout) == (Isa::Avx512, Format::Q2_0, WeightLayout::RowMajor)
        && (BLOCKS_PER_STEP..=MAX_BLOCK_COUNT).contains(&block_count)
        && has_small_overlap
}

fn allocate_scratch(allocator: &mut BumpAllocator, config: &MatmulConfig) -> Scratch {
    let step_count = config.block_count().div_ceil(BLOCKS_PER_STEP);
    Scratch { steps: allocator.allocate(step_count), terms: allocator.allocate(MAX_LANES * step_count) }
}

/// # Safety
/// See [`KernelEntry::run`].
unsafe fn run(chunk: &Chunk<'_>, scratch: *mut u8) -> Result<(), UnsupportedCode> {
    let (config, weights) = (chunk.config, chunk.row_major_tile());
    let scratch = allocate_scratch(&mut BumpAllocator::new(scratch), config);
    // SAFETY: `chunk` is valid, `supports` bounds its blocks, and `scratch` was laid out for them.
    unsafe {
        if weights.row_count < MAX_LANES {
            scratch.terms.write_bytes(0, MAX_LANES * weights.block_count.div_ceil(BLOCKS_PER_STEP));
        }
        for &token in chunk.tokens {
            multiply_rows_entry(config.isa())(&weights, token, scratch);
        }
    }
    Ok(())
}

/// The block of a step whose two sub-block sums end up in a pair of lanes.
const fn get_block_of_lane_pair(lane_pair: usize) -> usize {
    lane_pair / 2 + lane_pair % 2 * 4
}

/// A step's first block. The last step overlaps the one before, so that it stays inside the row.
#[inline(always)]
fn get_first_block(step: usize, block_count: usize) -> usize {
    (step * BLOCKS_PER_STEP).min(block_count - BLOCKS_PER_STEP)
}

/// # Safety
/// `packed` must be valid for reads of `2 * BLOCKS_PER_STEP` elements, and `step` be aligned to 64 bytes.
#[inline(always)]
unsafe fn pack_step<S: Simd512>(s: S, packed: *const PackedActivationBlock, step: &mut StepActivations) {
    debug_assert!(step.values.as_ptr().cast::<S::V>().is_aligned());
    // SAFETY: every index into `packed` is below 16, and `values[half]` is four vectors.
    unsafe {
        unroll!(half < 2 => {
            let lanes = from_fn(|lane| packed.add(8 * half + lane / 2).cast::<u8>().add(lane % 2 * 16));
            step.values[half].as_mut_ptr().cast::<[S::V; 4]>().write(s.load_u32x4(&lanes, 0));
        });
        for lane in 0..MAX_LANES {
            let PackedActivationBlock { zero_point_correction, scale, .. } =
                *packed.add(2 * get_block_of_lane_pair(lane / 2) + lane % 2);
            (step.zero_point_corrections[lane], step.scales[lane]) = (zero_point_correction, scale);
        }
    }
}

/// For each 32-bit lane of four blocks' codes, the sum of its 16 products.
#[inline(always)]
fn dot_four_blocks<S: Simd512>(s: S, codes: S::V, values: &[Vector; 4]) -> S::V {
    let mut digits = [codes; 4];
    Q2_0::decode_k_groups(
        s,
        [codes; 4],
        0,
        CodeMultiplier::Four,
        #[inline(always)]
        |k_group, codes, _| digits[k_group % 4] = codes,
    );
    let mut accumulator = s.zero();
    // The odd digits are decoded times four, so they go first and their sum is divided.
    unroll!(iteration < 4 => {
        let digit = [1, 3, 0, 2][iteration];
        if iteration == 2 {
            accumulator = s.divide_accumulator_by_4(accumulator);
        }
        // SAFETY: `values[digit]` has the 64 bytes of a vector.
        accumulator = s.dot(accumulator, digits[digit], unsafe { s.load(&values[digit]) });
    });
    accumulator
}

/// Pairs of a block's sum and its weight scale, for the eight blocks of a step.
///
/// # Safety
/// `weights` must be valid for reads of `STEP_BYTES`.
#[inline(always)]
unsafe fn compute_terms<S: Simd512>(s: S, weights: *const u8, step: &StepActivations) -> S::V {
    let get_u16_index = |block: usize, index: usize| (block * Q2_0::BYTES + Q2_0::LAYOUT.codes_offset) / 2 + index;
    let first_codes = make_u16_lanes(s, |lane| get_u16_index(lane / 8, lane % 8));
    let second_codes = make_u16_lanes(s, |lane| match get_u16_index(4 + lane / 8, lane % 8) {
        index @ ..64 => index - 32,
        index => index - LAST_LOAD_OFFSET / 2 + 32,
    });
    // SAFETY: the last load ends at `STEP_BYTES`, and the arrays of `step` are whole vectors.
    unsafe {
        let (a, b, c) = (s.load(weights), s.load(weights.add(64)), s.load(weights.add(LAST_LOAD_OFFSET)));
        let code_sums = s.add_adjacent_i32(
            dot_four_blocks(s, s.permute2_u16(first_codes, a, b), &step.values[0]),
            dot_four_blocks(s, s.permute2_u16(second_codes, b, c), &step.values[1]),
        );
        // These products are exact, so adding them afterwards equals the scheme's fused multiply-add.
        let scaled = s.fmul(s.load(&step.scales), s.to_float(s.add32(code_sums, s.load(&step.zero_point_corrections))));
        let scales = extract_block_scales(s, [a, b], |lane| get_block_of_lane_pair(lane / 2 % BLOCKS_PER_STEP));
        select_lanes(s, |lane| lane % 2 == 1, scales, s.fadd(scaled, s.shuffle_xor(scaled, 1)))
    }
}

/// # Safety
/// `weights` must be valid for reads of `row_count` rows of `block_count >= BLOCKS_PER_STEP` blocks. `token` must
/// have `2 * block_count` packed blocks and an output of `row_count` floats. `scratch` must come from
/// [`allocate_scratch`], with its terms initialized if there are fewer than 16 rows.
#[inline(always)]
unsafe fn multiply_rows<S: Simd512>(s: S, weights: &WeightTile, token: ActivationRow, scratch: Scratch) {
    debug_assert!(weights.block_count >= BLOCKS_PER_STEP);
    let (block_count, step_count) = (weights.block_count, weights.block_count.div_ceil(BLOCKS_PER_STEP));
    let terms_ptr = |row: usize, step: usize| scratch.terms.wrapping_add(row * step_count + step);
    // SAFETY: `get_first_block` keeps each step inside its row, and the stores stop at `row_count`.
    unsafe {
        for step in 0..step_count {
            let prefetch = weights.start.wrapping_add(step * 2 * PREFETCH_DISTANCE / step_count);
            prefetch_bytes(s, prefetch, 2 * PREFETCH_DISTANCE / step_count);
            let packed = token.blocks.add(get_first_block(step, block_count) * Q2_0::SUB_BLOCKS);
            pack_step(s, packed, &mut *scratch.steps.add(step));
        }
        for first_row in (0..weights.row_count).step_by(MAX_LANES) {
            // Lanes past the last row keep earlier terms, and are not stored.
            for row in 0..MAX_LANES.min(weights.row_count - first_row) {
                for step in 0..step_count {
                    let start = weights.row_ptr(first_row + row).add(get_first_block(step, block_count) * Q2_0::BYTES);
                    // The extra 16 bytes move the repeated prefetches onto the lines that these two skip.
                    s.prefetch_repeatedly(start.wrapping_add(PREFETCH_DISTANCE), PREFETCH_DISTANCE + 16);
                    s.prefetch_repeatedly(
                        start.wrapping_add(PREFETCH_DISTANCE + STEP_BYTES / 2),
                        PREFETCH_DISTANCE + 16,
                    );
                    s.store(terms_ptr(row, step), compute_terms(s, start, &*scratch.steps.add(step)));
                }
            }
            let mut row_accumulator = s.zero();
            for step in 0..step_count {
                let overlapping_blocks = step * BLOCKS_PER_STEP - get_first_block(step, block_count);
                let mut terms = [s.zero(); MAX_LANES];
                for row in 0..MAX_LANES {
                    terms[row] = s.load(terms_ptr(row, step));
                }
                s.transpose(&mut terms);
                unroll!(block < 8 => {
                    let lane = block % 4 * 4 + block / 4 * 2;
                    if block >= overlapping_blocks {
                        row_accumulator = Q8_0::add_block(s, row_accumulator, terms[lane], terms[lane + 1], s.zero());
                    }
                });
            }
            store_partial(s, token.output.add(first_row), row_accumulator, weights.row_count - first_row);
        }
    }
}

multiversion!(Avx512: multiply_rows_entry = multiply_rows(weights: &WeightTile, token: ActivationRow, scratch: Scratch));
