//! SSM_CONV: the depthwise causal convolution over tokens that precedes a delta net. Each lane holds one channel.

use crate::op::View;
use crate::op::schedule::{Access, Planner, RowTask};
use crate::simd::multiversion;
use crate::simd::{MAX_LANES, Simd};
use std::ops::Range;

pub(crate) const TAP_COUNT: usize = 4;

/// Loads `TAP_COUNT` consecutive floats for each of `S::LANES` channels. Vector `i` of the result holds tap `i`.
///
/// # Safety
/// `first` must be valid for reads of `S::LANES` rows of `TAP_COUNT` floats, `stride` bytes apart.
#[inline(always)]
unsafe fn load_taps<S: Simd>(simd: S, first: *const u8, stride: usize) -> [S::V; TAP_COUNT] {
    let mut lanes = [first; MAX_LANES];
    for lane in 0..S::LANES {
        lanes[lane] = first.wrapping_add(lane * stride);
    }
    // SAFETY: each of `lanes` points to `TAP_COUNT` floats, which are 16 bytes.
    unsafe { simd.load_u32x4(&lanes, 0) }
}

/// # Safety
/// `views` must be the valid `[out, input, weights]` of [`convolve`], and `rows` rows of `out`.
/// `channels` must lie in those rows, and start and end at multiples of 16.
#[inline(always)]
unsafe fn convolve_rows<S: Simd>(simd: S, views: &[View; 3], rows: Range<usize>, channels: Range<usize>) {
    /// The tokens that share one transposition of the weights. More would exceed the hardware prefetcher's streams.
    const TOKEN_TILE: usize = 4;
    let [out, input, weights] = views;
    debug_assert!(rows.end <= out.row_count() && channels.end <= out.ne[0] && channels.len().is_multiple_of(S::LANES));
    for first in rows.clone().step_by(TOKEN_TILE) {
        let (mut row_pointers, token_count) = ([(out.data, input.data); TOKEN_TILE], TOKEN_TILE.min(rows.end - first));
        for (index, [token, sequence, _]) in out.iter_row_indices(first..first + token_count).enumerate() {
            row_pointers[index] =
                (out.row_ptr([token, sequence, 0]), input.row_ptr([0, sequence, 0]).wrapping_add(token * input.nb[0]));
        }
        for channel in channels.clone().step_by(S::LANES) {
            // SAFETY: `channel + S::LANES <= out.ne[0]`, and `input` has `TAP_COUNT` positions from each token's own.
            unsafe {
                let factors = load_taps(simd, weights.data.add(channel * 4 * TAP_COUNT), 4 * TAP_COUNT);
                for &(destination, window) in &row_pointers[..token_count] {
                    let (window, token_stride) = (window.add(channel * input.nb[1]), input.nb[0]);
                    let values = match input.nb[1] {
                        4 => [
                            simd.load(window),
                            simd.load(window.add(token_stride)),
                            simd.load(window.add(2 * token_stride)),
                            simd.load(window.add(3 * token_stride)),
                        ],
                        stride => load_taps(simd, window, stride),
                    };
                    let mut accumulator = simd.zero();
                    for tap in 0..TAP_COUNT {
                        accumulator = simd.fma(values[tap], factors[tap], accumulator);
                    }
                    simd.store(destination.add(4 * channel), accumulator);
                }
            }
        }
    }
}

multiversion!(Float: convolve_entry = convolve_rows(views: &[View; 3], rows: Range<usize>, channels: Range<usize>));

/// Adds the task that computes `out[channel, token] = dot(input[token..token + TAP_COUNT, channel], weights[.., channel])`.
///
/// # Safety
/// The views must be f32: `out` `[channels, tokens, sequences]`, `input` `[tokens + TAP_COUNT - 1, channels, sequences]`
/// with a stride of 4 bytes in dimension 0 or 1, and `weights` dense `[TAP_COUNT, channels]`. `channels` must be a multiple
/// of 16. They must be valid whenever the plan runs.
pub(crate) unsafe fn convolve(planner: &mut Planner, out: View, input: View, weights: View) {
    debug_assert!(
        input.ne[..3] == [out.ne[1] + TAP_COUNT - 1, out.ne[0], out.ne[2]] && out.ne[0].is_multiple_of(MAX_LANES)
    );
    let kernel = convolve_entry(planner.isa);
    let segment_length = planner.find_segment_length(&out).unwrap_or(out.ne[0]);
    let segment_count = out.ne[0] / segment_length;
    let segments = if segment_count > 1 { out.split_rows(segment_count) } else { out };
    // SAFETY: `planner.isa` is supported, and the three views are valid. `rows` are rows of `segments`, each of which is
    // `segment_length` channels of one row of `out`.
    let run = move |rows: Range<usize>| unsafe {
        if segment_count == 1 {
            return kernel(&[out, input, weights], rows, 0..segment_length);
        }
        for index in rows {
            let (row, first_channel) = (index / segment_count, index % segment_count * segment_length);
            kernel(&[out, input, weights], row..row + 1, first_channel..first_channel + segment_length);
        }
    };
    planner.add_row_task(RowTask {
        rows: segments.row_count(),
        // With few tokens, the time goes to reading the weights from memory.
        cost: 0.2 * out.element_count() as f32 + weights.ne[1] as f32,
        accesses: vec![
            Access::anywhere(input.bytes()),
            Access::anywhere(weights.bytes()),
            Access::by_row(&segments).writing(),
        ],
        run: Box::new(run),
    });
}
