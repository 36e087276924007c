//! A pass over a panel's rows, which adds up the table entries that their offsets select.

use super::panel::{LutPanel, ROW_TILE};
use super::prefetch::PrefetchPattern;
use super::tables::{MAX_OFFSET_WORDS, MAX_PASS_BYTES, TOKEN_TILE, TableSet};
use crate::op::BumpAllocator;
use crate::simd::{Simd256, unroll};

/// The working memory of the lookups. Every pointer is aligned to 32 bytes.
#[derive(Clone, Copy)]
pub(super) struct LookupBuffers {
    /// The tables of one pass.
    pub tables: *mut u8,
    /// `[row][token]`: i16 sums that wait for the next sub-block.
    pub int_accumulators: *mut i16,
    /// `[row][token]`: f32 sums that wait for the end of the block.
    pub block_accumulators: *mut f32,
}

impl LookupBuffers {
    pub fn allocate(allocator: &mut BumpAllocator, row_count: usize) -> Self {
        Self {
            tables: allocator.allocate(MAX_PASS_BYTES),
            int_accumulators: allocator.allocate(row_count * TOKEN_TILE),
            block_accumulators: allocator.allocate(row_count * TOKEN_TILE),
        }
    }
}

/// A filled panel, and its position along K.
#[derive(Clone, Copy)]
pub(super) struct LookupOperands<'a> {
    pub panel: LutPanel,
    pub buffers: LookupBuffers,
    pub prefetch: Option<&'a PrefetchPattern>,
    pub first_sub_block: usize,
    pub block_count: usize,
    pub sub_blocks_per_block: usize,
}

/// The sum of the entries that a row selects in one sub-block's `tables`.
///
/// # Safety
/// `offsets` must point to the row's first offset word in a filled panel, and `tables` to a built set.
#[cfg_attr(optimized, inline(always))]
unsafe fn sum_entries<S: Simd256, T: TableSet>(s: S, tables: *const u8, offsets: *const u64) -> S::V {
    let (mut sum, mut offset_words) = (s.zero(), [0; MAX_OFFSET_WORDS]);
    // SAFETY: the row has `T::OFFSET_WORDS` words, and each offset lies within its table.
    unsafe {
        for index in 0..T::OFFSET_WORDS {
            // Volatile keeps LLVM from splitting the load.
            offset_words[index] = offsets.add(index * ROW_TILE).read_volatile();
        }
        unroll!(table < T::TABLE_COUNT => {
            sum = s.add16(sum, s.load(tables.add(T::TABLE_OFFSETS[table] + T::unpack_offset(&offset_words, table))));
        });
    }
    s.optimization_barrier(sum)
}

/// One pass over the panel's rows, for the `T::PASS_SUB_BLOCKS` sub-blocks from `first_sub_block` on. Calls
/// `accumulate(row, index_in_pass, sum)` with each sum of table entries, in that order.
///
/// # Safety
/// The sub-blocks must lie in the filled panel, and their tables must be built.
#[cfg_attr(optimized, inline(always))]
pub(super) unsafe fn look_up_rows<S: Simd256, T: TableSet>(
    s: S,
    operands: &LookupOperands<'_>,
    first_sub_block: usize,
    mut accumulate: impl FnMut(usize, usize, S::V),
) {
    let LookupOperands { panel, buffers: LookupBuffers { tables, .. }, prefetch, .. } = *operands;
    let offsets = &panel.offsets[first_sub_block..][..T::PASS_SUB_BLOCKS];
    for first_row in (0..panel.row_count).step_by(ROW_TILE) {
        if let Some(pattern) = prefetch {
            for index in 0..T::PASS_SUB_BLOCKS {
                pattern.prefetch_step(s, first_sub_block + index, first_row);
            }
        }
        // Two steps later a sum is ready, so its float steps do not wait in the scheduler.
        let mut pending = [None::<(usize, usize, S::V)>; 2];
        unroll!(row < ROW_TILE => {
            unroll!(index < T::PASS_SUB_BLOCKS => {
                // SAFETY: the panel has the row's offsets, and `tables` has a set for each sub-block of the pass.
                let sum = unsafe {
                    let offsets = offsets[index].cast::<u64>().add(first_row * T::OFFSET_WORDS + row);
                    sum_entries::<S, T>(s, tables.add(index * T::BYTES), offsets)
                };
                let [ready, previous] = pending;
                pending = [previous, Some((first_row + row, index, sum))];
                if let Some((row, index, sum)) = ready {
                    accumulate(row, index, sum);
                }
            });
        });
        unroll!(step < 2 => {
            if let Some((row, index, sum)) = pending[step] {
                accumulate(row, index, sum);
            }
        });
    }
}
