//! The lookup tables of one token: for each lookup of a sub-block, the 16 sums that its index can select.
//!
//! A sum has ten or eleven bits, so it is stored as two signed base-32 digits, `low + 32 * high`. Digits are small
//! enough for six ternary or eight binary lookups to be added in bytes.
//!
//! ```text
//! sub-block: [step][low digits of lookup 2 step | of lookup 2 step + 1 | high digits of both]
//!            [low and high digits of the remainder]   (triples only)
//!            [scale]
//! ```

use crate::op::matmul::activations::PackedActivationBlock;
use crate::op::matmul::activations::scheme::Scheme;
use crate::op::matmul::weights::repacked::Encoding;
use crate::simd::{Simd256, multiversion, unroll};

/// The kernel widens each 16-bit sum into the high half of a 32-bit lane, and this factor undoes that.
pub(super) const WIDENING_FACTOR: f32 = 1.0 / 65536.0;

/// The offsets in one sub-block's tables.
pub(super) trait TableLayout: Encoding {
    const SCALE_OFFSET: usize = if Self::IS_BINARY { 4 * 64 } else { 5 * 64 + 32 };
    const TABLE_BYTES: usize = Self::SCALE_OFFSET + 32;

    /// The offsets of a lookup's low and high digits.
    #[inline(always)]
    fn get_digit_offsets(lookup: usize) -> [usize; 2] {
        let low = lookup / 2 * 64 + lookup % 2 * 16;
        [low, low + if lookup == 10 { 16 } else { 32 }]
    }
}

impl<E: Encoding> TableLayout for E {}

#[derive(Clone, Copy)]
enum TableKind {
    Binary,
    Triple,
    Remainder,
}

/// The constants that make eight entries of a table, repeated in both 128-bit lanes.
struct EntryConstants {
    /// For weights 0 and 1, and for weights 2 and 3: their values in each entry.
    weights: [[u8; 16]; 2],
    /// Removes the 128 that was added to each activation, and adds the 16 that rounds to the nearest high digit.
    bias: [u8; 16],
}

const fn tabulate_entries(kind: TableKind, first_entry: usize) -> EntryConstants {
    let mut constants = EntryConstants { weights: [[0; 16]; 2], bias: [0; 16] };
    let mut index = 0;
    while index < 8 {
        let (entry, mut digit, mut bias) = ((first_entry + index) as i16, 0, 16);
        while digit < 4 {
            let weight = match kind {
                TableKind::Binary => (entry >> digit & 1) * 2 - 1,
                TableKind::Triple if digit < 3 => (entry + 13) / 3i16.pow(digit as u32) % 3 - 1,
                TableKind::Remainder if digit < 2 => entry / 3i16.pow(digit as u32) % 3 - 1,
                _ => 0,
            };
            constants.weights[digit / 2][2 * index + digit % 2] = weight as u8;
            bias -= 128 * weight;
            digit += 1;
        }
        [constants.bias[2 * index], constants.bias[2 * index + 1]] = bias.to_le_bytes();
        index += 1;
    }
    constants
}

const ENTRY_CONSTANTS: [[EntryConstants; 2]; 3] = [
    [tabulate_entries(TableKind::Binary, 0), tabulate_entries(TableKind::Binary, 8)],
    [tabulate_entries(TableKind::Triple, 0), tabulate_entries(TableKind::Triple, 8)],
    [tabulate_entries(TableKind::Remainder, 0), tabulate_entries(TableKind::Remainder, 8)],
];

/// Added to the binary tables of each step; the total is zero. Eight sums of 512 would make the high digits add up
/// to 128. Step 0's offset lets its high digit stop at 15, with a low digit of at most 16.
const BINARY_OFFSETS: [i16; 4] = [-16, 15, 1, 0];

/// The low and the high digits of one table in each 128-bit lane, whose activations are the bytes `positions` of that
/// lane of `unsigned_values`.
#[inline(always)]
fn build_two_tables<S: Simd256>(
    s: S,
    kind: TableKind,
    unsigned_values: S::V,
    positions: [u8; 4],
    offset: i16,
) -> [S::V; 2] {
    let [a, b, c, d] = positions;
    let first_pair = s.shuffle(unsigned_values, s.splat(u32::from_le_bytes([a, b, a, b])));
    let second_pair = s.shuffle(unsigned_values, s.splat(u32::from_le_bytes([c, d, c, d])));
    let (mut low, mut high) = ([s.zero(); 2], [s.zero(); 2]);
    unroll!(half < 2 => {
        let EntryConstants { weights, bias } = const { &ENTRY_CONSTANTS }[kind as usize][half];
        let bias = s.add16(s.repeat(bias), s.splat(u32::from(offset as u16) * 0x0001_0001));
        let sums = s.add16(s.maddubs(first_pair, s.repeat(weights[0])), s.maddubs(second_pair, s.repeat(weights[1])));
        let sums = s.add16(sums, bias);
        (low[half], high[half]) = (s.and(sums, s.splat(0x001f_001f)), s.sar16(sums, 5));
        if offset < 0 {
            // 32 where the high digit is 16, which moves to the low digit.
            let excess = s.and(s.add16(high[half], s.splat(0x0010_0010)), s.splat(0x0020_0020));
            (low[half], high[half]) = (s.add16(low[half], excess), s.sub16(high[half], s.shr16(excess, 5)));
        }
    });
    [s.add8(s.pack16(low[0], low[1]), s.splat(0xf0f0_f0f0)), s.pack16(high[0], high[1])]
}

/// Builds the tables of `sub_block_count` sub-blocks, `table_stride` bytes apart.
///
/// # Safety
/// `activations` must be valid for reads of `sub_block_count` elements. For each, `tables + index * table_stride` must
/// be valid for writes of `E::TABLE_BYTES`. The backend's `maddubs` must take unsigned bytes above 127, as x86's does.
#[inline(always)]
unsafe fn build_tables<S: Simd256, E: Encoding, A: Scheme>(
    s: S,
    activations: *const PackedActivationBlock,
    sub_block_count: usize,
    tables: *mut u8,
    table_stride: usize,
) {
    debug_assert!(table_stride >= E::TABLE_BYTES);
    let sign_bits = s.splat(0x8080_8080);
    for sub_block in 0..sub_block_count {
        // SAFETY: `sub_block` is below `sub_block_count`, and each store ends within `E::TABLE_BYTES`.
        unsafe {
            let (activations, tables) = (activations.add(sub_block), tables.add(sub_block * table_stride));
            let values = s.xor(s.load(activations), sign_bits);
            let steps = tables.cast::<[S::V; 2]>();
            unroll!(step < 4 => {
                let (kind, offset) = if E::IS_BINARY { (TableKind::Binary, BINARY_OFFSETS[step]) } else { (TableKind::Triple, 0) };
                let positions = [step as u8, 4 + step as u8, 8 + step as u8, 12 + step as u8];
                steps.add(step).write_unaligned(build_two_tables(s, kind, values, positions, offset));
            });
            if !E::IS_BINARY {
                steps.add(4).write_unaligned(build_two_tables(s, TableKind::Triple, values, [12, 13, 14, 15], 0));
                // Bytes 14, 15, 30 and 31 in every 32-bit lane.
                let bytes = activations.cast::<u8>();
                let last_values =
                    s.xor(s.alternate(s.load_splat(bytes.add(14)), s.load_splat(bytes.add(28))), sign_bits);
                let [low, high] = build_two_tables(s, TableKind::Remainder, last_values, [1, 3, 0, 0], 0);
                s.store(steps.add(5), s.join(low, high));
            }
            // A Q8_0 scale is an f16, so this product is exact.
            let scale = (*activations).scale * if A::IS_Q8_K { 1.0 } else { WIDENING_FACTOR };
            tables.add(E::SCALE_OFFSET).cast::<f32>().write_unaligned(scale);
        }
    }
}

multiversion!(Avx2: pub(super) build_tables_entry = build_tables<E: Encoding, A: Scheme>(
    activations: *const PackedActivationBlock, sub_block_count: usize, tables: *mut u8, table_stride: usize
));
