//! The tables of one sub-block: each entry is a signed sum of some activations, for 16 tokens in the 16-bit lanes.
//!
//! A row selects its entries with two *words*. Byte `i` of word `h` has the code of element `16h + 4d + i` of the
//! sub-block as digit `d`, in the set's radix.

use crate::format::SUB_BLOCK_LENGTH;
use crate::op::matmul::weights::repacked::{Binary, Encoding, Triples};
use crate::simd::{Simd, Simd256, unroll};

/// Tokens in a table entry.
pub(super) const TOKEN_TILE: usize = 16;
pub(super) const ENTRY_BYTES: usize = 2 * TOKEN_TILE;
/// The bytes of the tables of one pass, with either set.
pub(super) const MAX_PASS_BYTES: usize = BinaryTables::PASS_SUB_BLOCKS * BinaryTables::BYTES;

pub(super) const MAX_OFFSET_WORDS: usize = 2;

/// How the 32 weights of a sub-block are divided among tables.
pub(super) trait TableSet {
    /// How these weights are repacked.
    type Encoding: Encoding;
    const RADIX: i32;
    /// The byte offset of each table in the set, and then of the set's end.
    const TABLE_OFFSETS: &[usize];
    const TABLE_COUNT: usize = Self::TABLE_OFFSETS.len() - 1;
    const BYTES: usize = Self::TABLE_OFFSETS[Self::TABLE_COUNT];
    /// The u64 values that hold one row's offsets for one sub-block. Loads bound the lookups, so these are few.
    const OFFSET_WORDS: usize;
    /// The sub-blocks that one pass over the rows looks up. A longer pass loads and stores the rows' accumulators less
    /// often, but its tables must mostly stay in L1.
    const PASS_SUB_BLOCKS: usize;

    /// Writes the tables, where `activations[k_group][i]` holds one activation of each token.
    ///
    /// # Safety
    /// `entries` must be valid for writes of `BYTES`.
    unsafe fn build<S: Simd256>(s: S, activations: &[[S::V; 4]; SUB_BLOCK_LENGTH / 4], entries: *mut S::V);

    /// For the row in each 32-bit lane, the low and the high half of offset word `index`.
    fn pack_offsets<S: Simd>(s: S, words: [S::V; 2], index: usize) -> [S::V; 2];

    /// The byte offset of a row's entry in `table`.
    fn unpack_offset(offset_words: &[u64; MAX_OFFSET_WORDS], table: usize) -> usize;
}

/// Eight tables of 81 entries, one for each byte of the words. They take 21 KB.
pub(super) struct TernaryTables;

/// The nine signed sums of two vectors, with the weight of `a` changing fastest.
#[inline(always)]
fn compute_ternary_sums<S: Simd256>(s: S, a: S::V, b: S::V) -> [S::V; 9] {
    let (sum, difference, zero) = (s.add16(a, b), s.sub16(a, b), s.zero());
    [s.sub16(zero, sum), s.sub16(zero, b), difference, s.sub16(zero, a), zero, a, s.sub16(b, a), b, sum]
}

/// The running totals of the tables' bytes, from 0 on.
const fn accumulate_table_bytes<const N: usize>(entry_counts: &[usize]) -> [usize; N] {
    let (mut offsets, mut table) = ([0; N], 1);
    while table < N {
        offsets[table] = offsets[table - 1] + entry_counts[table - 1] * ENTRY_BYTES;
        table += 1;
    }
    offsets
}

impl TableSet for TernaryTables {
    type Encoding = Triples;
    const RADIX: i32 = 3;
    const OFFSET_WORDS: usize = 2;
    const TABLE_OFFSETS: &[usize] = &accumulate_table_bytes::<9>(&[81; 8]);
    const PASS_SUB_BLOCKS: usize = 1;

    #[inline(always)]
    unsafe fn build<S: Simd256>(s: S, activations: &[[S::V; 4]; 8], mut entries: *mut S::V) {
        for table in 0..8 {
            // Each pair of tables is for the even or the odd bytes of a word.
            let (k_groups, byte) = (&activations[table / 4 * 4..][..4], table / 2 % 2 + table % 2 * 2);
            let low_sums = compute_ternary_sums(s, k_groups[0][byte], k_groups[1][byte]);
            for high in compute_ternary_sums(s, k_groups[2][byte], k_groups[3][byte]) {
                for low in low_sums {
                    // SAFETY: the loops write 8 * 81 entries.
                    unsafe { s.store(entries, s.add16(high, low)) };
                    entries = entries.wrapping_add(1);
                }
            }
        }
    }

    #[inline(always)]
    fn pack_offsets<S: Simd>(s: S, words: [S::V; 2], index: usize) -> [S::V; 2] {
        let even_factors = ENTRY_BYTES as u32 * 0x0001_0001;
        [s.maddubs(words[index], s.splat(even_factors)), s.maddubs(words[index], s.splat(even_factors << 8))]
    }

    #[inline(always)]
    fn unpack_offset(offset_words: &[u64; MAX_OFFSET_WORDS], table: usize) -> usize {
        usize::from((offset_words[table / 4] >> (16 * (table % 4))) as u16)
    }
}

/// Four tables of 32 entries and two of 64, for weights of -1 and +1. They take 8 KB.
///
/// A row's weights are the bits of a u32, with element `i` of k-group `g` in bit `8i + g`. Each pair of tables is for
/// the same bits of both 16-bit halves.
pub(super) struct BinaryTables;

/// The four sums of two vectors with either sign, with the sign of `a` changing fastest.
#[inline(always)]
fn compute_binary_sums<S: Simd256>(s: S, a: S::V, b: S::V) -> [S::V; 4] {
    let sum = s.add16(a, b);
    [s.sub16(s.zero(), sum), s.sub16(a, b), s.sub16(b, a), sum]
}

impl TableSet for BinaryTables {
    type Encoding = Binary;
    const RADIX: i32 = 2;
    const OFFSET_WORDS: usize = 1;
    const TABLE_OFFSETS: &[usize] = &accumulate_table_bytes::<7>(&[32, 32, 32, 32, 64, 64]);
    const PASS_SUB_BLOCKS: usize = 4;

    #[cfg_attr(optimized, inline(always))]
    unsafe fn build<S: Simd256>(s: S, activations: &[[S::V; 4]; 8], mut entries: *mut S::V) {
        for table in 0..6 {
            let mut values = [s.zero(); 6];
            for (value, bit) in values.iter_mut().zip(table % 2 * 16 + table / 2 * 5..) {
                *value = activations[bit % 8][bit / 8];
            }
            let [a, b, c, d, e, f] = values;
            let (low_sums, middle_sums) = (compute_binary_sums(s, a, b), compute_binary_sums(s, c, d));
            let high_sums = compute_binary_sums(s, e, if table < 4 { s.zero() } else { f });
            for &high in &high_sums[..if table < 4 { 2 } else { 4 }] {
                for middle in middle_sums {
                    let upper = s.add16(high, middle);
                    for low in low_sums {
                        // SAFETY: the loops write 4 * 32 + 2 * 64 entries.
                        unsafe { s.store(entries, s.add16(upper, low)) };
                        entries = entries.wrapping_add(1);
                    }
                }
            }
        }
    }

    /// Each offset is stored in a byte, divided by eight, which x86's addressing undoes for free.
    #[inline(always)]
    fn pack_offsets<S: Simd>(s: S, [low, high]: [S::V; 2], _: usize) -> [S::V; 2] {
        const { assert!(ENTRY_BYTES == 8 << 2) };
        // The codes are 0 and 2, so each byte of a word is twice a nibble.
        let bits = s.or(s.shr32(low, 1), s.shl32(high, 3));
        let (first, second) =
            (s.and(s.shl32(bits, 2), s.splat(0x007c_007c)), s.and(s.shl32(bits, 5), s.splat(0x7c00_7c00)));
        [s.or(first, second), s.and(s.shr32(bits, 8), s.splat(0x00fc_00fc))]
    }

    #[inline(always)]
    fn unpack_offset(offset_words: &[u64; MAX_OFFSET_WORDS], table: usize) -> usize {
        const BYTE_INDICES: [usize; 6] = [0, 2, 1, 3, 4, 6];
        let shifted = offset_words[0] >> (8 * BYTE_INDICES[table]);
        // The last byte is zero, so the last offset needs no mask.
        8 * if table == 5 { shifted as usize } else { usize::from(shifted as u8) }
    }
}

/// The words of a row from the codes of its eight k-groups.
#[inline(always)]
pub(super) fn combine_codes<S: Simd, T: TableSet>(s: S, k_groups: &[S::V; 8]) -> [S::V; 2] {
    let mut words = [s.zero(); 2];
    unroll!(index < 8 => {
        let word = &mut words[1 - index / 4];
        // Mixing lane widths keeps LLVM from turning the additions into a slow 32-bit multiplication.
        let multiple = if T::RADIX == 3 { s.add16(*word, *word) } else { *word };
        *word = s.add32(s.add32(k_groups[7 - index], *word), multiple);
    });
    words
}
