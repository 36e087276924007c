//! The GEMM microkernel that computes both the scores and the weighted sum of the values.
//!
//! ```text
//! panel: [step][panel_width] f32      rows: [N][step] f32
//!
//! for step in 0..step_count:
//!     for row in 0..N:
//!         accumulators[row] = fma(panel[step], broadcast(rows[row][step]), accumulators[row])
//! ```

use super::KV_BLOCK_LENGTH;
use crate::simd::Simd;

/// The largest [`panel_width`] on any ISA.
pub(super) const MAX_PANEL_WIDTH: usize = 64;
/// The number of queries whose accumulators for a panel fit in the registers (MR).
pub(super) const QUERY_TILE: usize = 6;

/// One query's accumulators for a panel. A backend uses the first [`panel_vectors`].
pub(super) type Accumulators<S> = [<S as Simd>::V; 4];

/// The vectors in one step of a panel.
#[inline(always)]
pub(super) const fn panel_vectors<S: Simd>() -> usize {
    S::LANES / 4
}

/// The floats in one step of a panel (NR).
#[inline(always)]
pub(super) const fn panel_width<S: Simd>() -> usize {
    S::LANES * panel_vectors::<S>()
}

/// The address of `column` of `cell` in consecutive `panels`, each of which has one step per cell of a KV block.
#[inline(always)]
pub(super) fn get_panel_ptr<S: Simd>(panels: *mut u8, cell: usize, column: usize) -> *mut f32 {
    let width = panel_width::<S>();
    panels.cast::<f32>().wrapping_add((column / width * KV_BLOCK_LENGTH + cell) * width + column % width)
}

/// Evaluates `$body` with a constant that equals `$count`, which must be one of the listed values.
macro_rules! with_count {
    ($count:expr, [$($value:literal)+], |$constant:ident| $body:expr) => {
        match $count {
            $($value => {
                const $constant: usize = $value;
                $body
            })+
            _ => unreachable!(),
        }
    };
}
pub(super) use with_count;

/// Multiplies `N` rows by `panel`. Each step also prefetches `prefetch_address` and advances it by `prefetch_stride`.
///
/// # Safety
/// `panel` must be valid for reads of `step_count * panel_vectors` vectors, and `rows` for `N` rows of `step_count`
/// floats, `row_stride` floats apart.
#[cfg_attr(optimized, inline(always))]
pub(super) unsafe fn multiply_tile<S: Simd, const N: usize>(
    simd: S,
    panel: *const S::V,
    (rows, row_stride): (*const f32, usize),
    step_count: usize,
    (mut prefetch_address, prefetch_stride): (*const u8, usize),
) -> [Accumulators<S>; N] {
    debug_assert!(step_count <= row_stride);
    let mut accumulators = [[simd.zero(); 4]; N];
    for step in 0..step_count {
        simd.prefetch(prefetch_address);
        prefetch_address = prefetch_address.wrapping_add(prefetch_stride);
        // SAFETY: `step < step_count` and `row < N`, which bound `panel` and `rows`.
        unsafe {
            let mut columns = [simd.zero(); 4];
            for vector in 0..panel_vectors::<S>() {
                columns[vector] = simd.load(panel.add(step * panel_vectors::<S>() + vector));
            }
            for row in 0..N {
                let factor = simd.load_splat(rows.add(row * row_stride + step));
                for vector in 0..panel_vectors::<S>() {
                    accumulators[row][vector] = simd.fma(columns[vector], factor, accumulators[row][vector]);
                }
            }
        }
    }
    accumulators
}
