//! The AVX-512 row reader: transposes 16 rows, 64 bytes at a time, into a ring buffer on the stack. Slot `offset / 4 %
//! RING_LENGTH` holds the aligned u32 at byte `offset` of all 16 rows.
//!
//! Loading each block's codes and scale from each row would take four times as many loads, and a core issues only two
//! loads per cycle while it executes 512-bit instructions.

use super::{LanePointers, MAX_LANES, RowReader, Simd512, unroll};
use std::arch::x86_64::*;
use std::mem::MaybeUninit;

/// Bytes of each row that one transposition covers.
const SEGMENT_BYTES: usize = 64;
/// Slots in the ring buffer: enough for three of the largest blocks, and up to two segments after them.
const RING_LENGTH: usize = 128;

/// Indexed by `offset / 2 % 2`: the bit count to shift or rotate a slot by, and the bits to take from the next slot.
/// They are statics because a broadcast from memory is cheaper than one from a register.
static SHIFT_COUNTS: [u32; 2] = [0, 16];
static NEXT_SLOT_MASKS: [u32; 2] = [0, 0xffff];

pub(crate) struct TransposingReader {
    lanes: LanePointers,
    row_bytes: usize,
    transposed_bytes: usize,
    /// The first four slots are duplicated at the end, so that a read never wraps around.
    ring: MaybeUninit<[__m512i; RING_LENGTH + 4]>,
}

impl TransposingReader {
    #[cfg_attr(optimized, inline(always))]
    fn transpose_next_segment<S: Simd512<V = __m512i>>(&mut self, s: S) {
        let mask = u64::MAX >> SEGMENT_BYTES.saturating_sub(self.row_bytes - self.transposed_bytes);
        // Long rows are evicted from L1 to L2 before they are read, so prefetch them again.
        if self.transposed_bytes + 2 * SEGMENT_BYTES < self.row_bytes {
            for row in self.lanes {
                s.prefetch(row.wrapping_add(self.transposed_bytes + 2 * SEGMENT_BYTES));
            }
        }
        // SAFETY: `s` guarantees AVX-512. `mask` limits each load to the row's `row_bytes`. `RING_LENGTH` is a multiple
        // of the 16 slots that are written, so they lie inside `ring`.
        unsafe {
            let mut rows = [s.zero(); MAX_LANES];
            for (row, lane) in rows.iter_mut().zip(self.lanes) {
                *row = _mm512_maskz_loadu_epi8(mask, lane.add(self.transposed_bytes).cast());
            }
            s.transpose(&mut rows);
            let destination = self.ring.as_mut_ptr().cast::<__m512i>().add(self.transposed_bytes / 4 % RING_LENGTH);
            for (index, row) in rows.into_iter().enumerate() {
                destination.add(index).write(row);
            }
            if self.transposed_bytes.is_multiple_of(4 * RING_LENGTH) {
                destination.add(RING_LENGTH).copy_from_nonoverlapping(destination, 4);
            }
        }
        self.transposed_bytes += SEGMENT_BYTES;
    }

    /// Whether the `byte_count` bytes at `offset` are inside the rows, transposed, and not yet overwritten.
    #[inline(always)]
    fn is_readable(&self, offset: usize, byte_count: usize) -> bool {
        offset.is_multiple_of(2)
            && offset + byte_count <= self.row_bytes.min(self.transposed_bytes)
            && self.transposed_bytes <= offset + 4 * RING_LENGTH
    }

    /// Returns the slot that holds byte `offset` of each row.
    #[inline(always)]
    fn get_slot(&self, offset: usize) -> *const __m512i {
        self.ring.as_ptr().cast::<__m512i>().wrapping_add(offset / 4 % RING_LENGTH)
    }
}

impl<S: Simd512<V = __m512i>> RowReader<S> for TransposingReader {
    #[inline(always)]
    unsafe fn new(lanes: LanePointers, row_bytes: usize) -> Self {
        Self { lanes, row_bytes, transposed_bytes: 0, ring: MaybeUninit::uninit() }
    }

    #[inline(always)]
    fn advance_to(&mut self, s: S, end: usize) {
        while self.transposed_bytes < self.row_bytes.min(end + SEGMENT_BYTES) {
            self.transpose_next_segment(s);
        }
    }

    #[cfg_attr(optimized, inline(always))]
    unsafe fn load_u32x4(&self, s: S, offset: usize) -> [__m512i; 4] {
        debug_assert!(self.is_readable(offset, 16));
        // SAFETY: `s` guarantees AVX-512, and `advance_to` has written the slots for the 16 bytes at `offset`.
        unsafe {
            let (first, odd) = (self.get_slot(offset), offset / 2 % 2);
            let [rotation, next_mask] = [s.splat(SHIFT_COUNTS[odd]), s.splat(NEXT_SLOT_MASKS[odd])];
            let mut columns = [s.zero(); 4];
            unroll!(index < 4 => {
                let (current, next) = (*first.add(index), *first.add(index + if index < 3 { 1 } else { odd }));
                columns[index] = _mm512_rolv_epi32(_mm512_ternarylogic_epi32::<0xd8>(current, next, next_mask), rotation);
            });
            columns
        }
    }

    #[inline(always)]
    unsafe fn load_f16_scales(&self, s: S, offset: usize) -> __m512i {
        debug_assert!(self.is_readable(offset, 2));
        // SAFETY: `s` guarantees AVX-512, and `advance_to` has written the slot for the 2 bytes at `offset`.
        unsafe {
            let columns = _mm512_srlv_epi32(*self.get_slot(offset), s.splat(SHIFT_COUNTS[offset / 2 % 2]));
            _mm512_castps_si512(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(columns)))
        }
    }
}
