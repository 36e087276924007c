//! A panel: two vectors of rows, decoded to one code in each byte, so that it can be multiplied with many tokens.
//!
//! ```text
//! codes:  [k-group][vector]   lane l of a vector holds four codes of row `vector * LANES + l`
//! scales: [block][vector]     lane l holds that row's scale as an f32
//! ```

use super::tile::{RowMajor, TileLayout, WeightTile, prefetch_bytes};
use crate::codec::Codec;
use crate::op::BumpAllocator;
use crate::simd::{MAX_LANES, Simd, multiversion, unroll};

/// Vectors of rows in a panel.
pub(crate) const PANEL_VECTORS: usize = 2;
/// The most weights of a row in a panel, so that its codes stay in L1.
pub(crate) const PANEL_K_TILE: usize = 512;
/// The shortest weight block, which needs the most scales.
const MIN_BLOCK_LENGTH: usize = 64;

/// Storage for a panel on any ISA.
#[repr(C, align(64))]
pub(crate) struct Panel {
    codes: [u8; PANEL_VECTORS * MAX_LANES * PANEL_K_TILE],
    scales: [f32; PANEL_VECTORS * MAX_LANES * PANEL_K_TILE / MIN_BLOCK_LENGTH],
}

impl Panel {
    pub fn allocate(allocator: &mut BumpAllocator, panel_count: usize) -> *mut Self {
        allocator.allocate(panel_count)
    }

    /// The codes of one row in one k-group, where `index` is `k_group * panel_rows + row`.
    ///
    /// # Safety
    /// `panel` must be valid for reads, with that k-group decoded.
    pub unsafe fn read_k_group(panel: *const Self, index: usize) -> [u8; 4] {
        debug_assert!(4 * index < std::mem::offset_of!(Self, scales));
        // SAFETY: the codes come first, and each lane has four.
        unsafe { panel.cast::<[u8; 4]>().add(index).read() }
    }

    /// The scale of one row in one block, where `index` is `block * panel_rows + row`.
    ///
    /// # Safety
    /// `panel` must be valid for reads, with that block decoded.
    pub unsafe fn read_scale(panel: *const Self, index: usize) -> f32 {
        // SAFETY: only the one initialized element is read.
        unsafe { (*panel).scales[index] }
    }

    /// The first vector of codes and the first vector of scales.
    #[inline(always)]
    pub fn as_vectors<S: Simd>(panel: *mut Self) -> (*mut S::V, *mut S::V) {
        (panel.cast(), panel.wrapping_byte_add(std::mem::offset_of!(Self, scales)).cast())
    }
}

/// The layout of a [`WeightTile`] whose `start` points to consecutive, already decoded panels.
pub(crate) struct Decoded;

impl TileLayout for Decoded {
    /// The first vector of codes and of scales.
    type Reader<S: Simd> = (*mut S::V, *mut S::V);
    const NEEDS_PREFETCH: bool = false;

    #[inline(always)]
    unsafe fn create_reader<S: Simd, C: Codec>(tile: &WeightTile, first_row: usize) -> Self::Reader<S> {
        let vector = first_row / S::LANES;
        let (codes, scales) =
            Panel::as_vectors::<S>(tile.start.cast_mut().cast::<Panel>().wrapping_add(vector / PANEL_VECTORS));
        (codes.wrapping_add(vector % PANEL_VECTORS), scales.wrapping_add(vector % PANEL_VECTORS))
    }

    #[cfg_attr(optimized, inline(always))]
    unsafe fn read_block<S: Simd, C: Codec>(
        s: S,
        &mut (codes, scales): &mut Self::Reader<S>,
        block: usize,
        mut emit: impl FnMut(usize, S::V),
    ) -> S::V {
        debug_assert!((block + 1) * C::LENGTH <= PANEL_K_TILE);
        // SAFETY: the panel holds the codes and the scales of `block`.
        unsafe {
            let codes = codes.add(block * C::SUB_BLOCKS * 8 * PANEL_VECTORS);
            unroll!(sub_block < C::SUB_BLOCKS => {
                unroll!(k_group < 8 => {
                    emit(8 * sub_block + k_group, s.load(codes.add((8 * sub_block + k_group) * PANEL_VECTORS)));
                });
            });
            s.load(scales.add(block * PANEL_VECTORS))
        }
    }
}

/// Decodes the first `PANEL_VECTORS * S::LANES` rows of `tile`, and prefetches as many bytes from `prefetch` on.
///
/// # Safety
/// `tile` must be valid for reads of `row_count >= 1` rows of `block_count * C::BYTES` bytes, with at most
/// `PANEL_K_TILE` weights in each. `panel` must be valid for writes.
#[inline(always)]
unsafe fn decode_panel<S: Simd, C: Codec>(s: S, tile: &WeightTile, panel: *mut Panel, mut prefetch: *const u8) {
    const { assert!(C::LENGTH >= MIN_BLOCK_LENGTH) };
    debug_assert!(tile.block_count * C::LENGTH <= PANEL_K_TILE);
    let (codes, scales) = Panel::as_vectors::<S>(panel);
    for vector in 0..PANEL_VECTORS {
        // SAFETY: `block` is below `tile.block_count`, and `panel` has capacity for that many blocks.
        unsafe {
            let mut reader = RowMajor::create_reader::<S, C>(tile, vector * S::LANES);
            for block in 0..tile.block_count {
                prefetch = prefetch_bytes(s, prefetch, S::LANES * C::BYTES);
                let codes = codes.add(block * C::SUB_BLOCKS * 8 * PANEL_VECTORS + vector);
                let block_scales = RowMajor::read_block::<S, C>(
                    s,
                    &mut reader,
                    block,
                    #[inline(always)]
                    |k_group, value| s.store(codes.add(k_group * PANEL_VECTORS), value),
                );
                s.store(scales.add(block * PANEL_VECTORS + vector), block_scales);
            }
        }
    }
}

multiversion!(Float: pub(crate) decode_panel_entry = decode_panel<C: Codec>(
    tile: &WeightTile, panel: *mut Panel, prefetch: *const u8
));
