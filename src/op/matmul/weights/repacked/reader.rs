//! Reads the shuffle indices and signs of repacked weights. Both the shuffle kernel and the decoder use it.

use super::layout::{Encoding, Triples};
use crate::simd::{SimdBytes, unroll};

/// One pair of sub-blocks of one tile.
pub(crate) struct PairReader<S: SimdBytes> {
    vectors: *const S::V,
    /// The next extra sign is in bit 7 of each byte, and no byte is zero.
    extra_signs: S::V,
}

impl<S: SimdBytes> PairReader<S> {
    /// # Safety
    /// `superblock` must be valid for reads of a tile's superblock in encoding `E`, with more than `pair` pairs of
    /// sub-blocks, for as long as the reader is used.
    #[inline(always)]
    pub unsafe fn new<E: Encoding>(s: S, superblock: *const u8, pair: usize) -> Self {
        // SAFETY: `pair` lies in the superblock, and so does its whole segment.
        unsafe {
            let segment = superblock.cast::<S::V>().add(pair / 2 * E::SEGMENT_VECTORS);
            let extra_signs = if E::IS_BINARY {
                s.zero()
            } else {
                s.or(s.shl32(s.load(segment.add(Triples::EXTRA_SIGNS)), pair as u32 % 2 * 4), s.splat(0x0101_0101))
            };
            Self { vectors: segment.add(pair % 2 * E::PAIR_VECTORS), extra_signs }
        }
    }

    /// Calls `emit` with the number, the indices and any signs of each lookup of a sub-block, in order: eight for
    /// binary weights, or ten triples and the remainder. The signs are as [`SimdBytes::negate_i8`] takes them.
    ///
    /// # Safety
    /// `E` must be the reader's encoding. `sub_block` must be 0 in the first call, and 1 in the second and last.
    #[cfg_attr(optimized, inline(always))]
    pub unsafe fn read_sub_block<E: Encoding>(
        &mut self,
        s: S,
        sub_block: usize,
        mut emit: impl FnMut(usize, S::V, Option<S::V>),
    ) {
        debug_assert!(sub_block < 2);
        let (nibble_mask, ones) = (s.splat(0x0f0f_0f0f), s.splat(0x0101_0101));
        // SAFETY: every vector that is read belongs to this pair.
        unsafe {
            let vectors = self.vectors.add(sub_block * E::SUB_BLOCK_VECTORS);
            let mut signs = if E::IS_BINARY { ones } else { s.load(vectors.add(Triples::SIGNS)) };
            unroll!(vector < 5 => {
                if !E::IS_BINARY || vector < 4 {
                    let bytes = s.load(vectors.add(vector));
                    unroll!(half < 2 => {
                        let (lookup, indices) = (2 * vector + half, s.and(s.shr16(bytes, 4 * half as u32), nibble_mask));
                        // Doubling moves the next sign into bit 7. Once bit 0 has been vacated and set, it keeps the
                        // byte from becoming zero.
                        let current_signs = match lookup {
                            0 => s.or(signs, ones),
                            1..8 if !E::IS_BINARY => {
                                signs = s.add_i8(signs, signs);
                                signs = s.optimization_barrier(if lookup == 1 { s.or(signs, ones) } else { signs });
                                signs
                            }
                            _ => {
                                let current = self.extra_signs;
                                self.extra_signs = s.add_i8(current, current);
                                current
                            }
                        };
                        emit(lookup, indices, (!E::IS_BINARY).then_some(current_signs));
                    });
                }
            });
            if !E::IS_BINARY {
                let remainders = s.load(self.vectors.add(Triples::REMAINDERS));
                emit(10, s.and(s.shr16(remainders, 4 * sub_block as u32), nibble_mask), None);
            }
        }
    }
}
