//! Rotary position embedding. One table of sines and cosines serves every layer and head.

use super::add_row_task;
use crate::op::math::store_partial;
use crate::op::schedule::{Access, BufferKind, Planner, RowTask};
use crate::op::{DataType, View};
use crate::simd::Simd;
use crate::simd::multiversion;
use std::f32::consts::TAU;
use std::ops::Range;

/// ggml's RoPE mode: which elements form a pair, and which of a token's positions gives the pair's angle.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RopeMode {
    /// Adjacent elements (`GGML_ROPE_TYPE_NORMAL`).
    Normal,
    /// Element `i` and element `i + n_dims / 2` (`GGML_ROPE_TYPE_NEOX`).
    Neox,
    /// The pairs of NEOX, in sections of these lengths for four positions (`GGML_ROPE_TYPE_MROPE`).
    Mrope([usize; 4]),
    /// As MROPE, with the first three positions interleaved (`GGML_ROPE_TYPE_IMROPE`).
    Imrope([usize; 4]),
}

/// The parameters of YaRN's mix of interpolated and extrapolated angles.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Yarn {
    pub ext_factor: f32,
    pub n_ctx_orig: f32,
    /// `[beta_fast, beta_slow]`: the rotation counts over the original context at which the ramp starts and ends.
    pub betas: [f32; 2],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rope {
    /// i32, `[tokens]`, or `[4 * tokens]` in the modes with sections.
    pub positions: View,
    /// f32, `[n_dims / 2]`: each pair's angle is divided by its factor.
    pub freq_factors: Option<View>,
    /// The number of leading elements of a head that are rotated.
    pub n_dims: usize,
    pub mode: RopeMode,
    pub freq_base: f32,
    pub freq_scale: f32,
    pub attn_factor: f32,
    pub yarn: Option<Yarn>,
}

impl RopeMode {
    pub fn positions_per_token(self) -> usize {
        if matches!(self, Self::Normal | Self::Neox) { 1 } else { 4 }
    }

    pub(super) fn select_position(self, pair: usize) -> usize {
        let (Self::Mrope(lengths) | Self::Imrope(lengths)) = self else { return 0 };
        let index = pair % lengths.iter().sum::<usize>();
        match self {
            Self::Imrope(_) => Some(index % 3).filter(|&section| index < 3 * lengths[section]).unwrap_or(3),
            _ => (1..4).filter(|&section| index >= lengths[..section].iter().sum()).count(),
        }
    }
}

impl Rope {
    /// Calls `emit(pair, cosine, sine)` for each pair of `token`. Both values include the attention factor.
    ///
    /// # Safety
    /// The positions must be valid for reads and include `token`, and the frequency factors for `n_dims / 2` floats.
    pub(super) unsafe fn compute_rotations(&self, token: usize, mut emit: impl FnMut(usize, f32, f32)) {
        let (token_count, n_dims) = (self.positions.ne[0] / self.mode.positions_per_token(), self.n_dims as f32);
        debug_assert!(token < token_count);
        // SAFETY: `self.positions` has `token_count` integers for each section, and `token < token_count`.
        let get_position = |section: usize| unsafe {
            self.positions.data.cast::<i32>().add(section * token_count + token).read_unaligned()
        };
        let mut angles = [0, 1, 2, 3].map(|section| get_position(section % self.mode.positions_per_token()) as f32);
        let theta_scale = libm::powf(self.freq_base, -2.0 / n_dims);
        let (mut mscale, mut ramp) = (self.attn_factor, [0.0; 2]);
        if let Some(yarn) = self.yarn {
            let [low, high] = yarn
                .betas
                .map(|beta| n_dims * libm::logf(yarn.n_ctx_orig / (beta * TAU)) / (2.0 * libm::logf(self.freq_base)));
            ramp = [low.floor().max(0.0), high.ceil().min(n_dims - 1.0)];
            mscale *= 1.0 + 0.1 * libm::logf(1.0 / self.freq_scale);
        }
        for pair in 0..self.n_dims / 2 {
            // SAFETY: `pair < n_dims / 2`, the number of frequency factors.
            let freq_factor =
                self.freq_factors.map_or(1.0, |view| unsafe { view.data.cast::<f32>().add(pair).read_unaligned() });
            let extrapolated = angles[self.mode.select_position(pair)] / freq_factor;
            let angle = self.yarn.map_or(self.freq_scale * extrapolated, |yarn| {
                let ramp_mix = (1.0 - ((pair as f32 - ramp[0]) / (ramp[1] - ramp[0]).max(0.001)).clamp(0.0, 1.0))
                    * yarn.ext_factor;
                self.freq_scale * extrapolated * (1.0 - ramp_mix) + extrapolated * ramp_mix
            });
            let (sine, cosine) = libm::sincosf(angle);
            emit(pair, cosine * mscale, sine * mscale);
            angles = angles.map(|angle| angle * theta_scale);
        }
    }

    /// Adds the tasks that fill the table of sines and cosines, unless it is current, and rotate `input` into `out`.
    ///
    /// # Safety
    /// `out` and `input` must be f32 `[head_dim, heads, tokens, ..]`, with an even `n_dims <= head_dim`. The views of
    /// `self` must have the shapes that their fields document. All must be valid whenever the plan runs.
    pub unsafe fn plan(self, planner: &mut Planner, out: View, input: View) {
        debug_assert!(out.ne == input.ne && self.n_dims.is_multiple_of(2) && self.n_dims <= out.ne[0]);
        let (token_count, n_dims, has_adjacent_pairs) = (out.ne[2], self.n_dims, self.mode == RopeMode::Normal);
        // Each token has `n_dims` cosines, which multiply the elements, then `n_dims` signed sines for their partners.
        let table = View::dense(
            planner.buffer(BufferKind::Angles, 8 * n_dims * token_count),
            4,
            [2 * n_dims, 1, token_count, 1],
        );
        // SAFETY: `rows` are tokens of `self.positions`, and `table` has `2 * n_dims` floats for each.
        let fill_table = move |rows: Range<usize>| unsafe {
            for token in rows {
                let factors = table.row_ptr([0, token, 0]).cast::<f32>();
                self.compute_rotations(token, |pair, cosine, sine| {
                    let (first, second) =
                        if has_adjacent_pairs { (2 * pair, 2 * pair + 1) } else { (pair, pair + n_dims / 2) };
                    (*factors.add(first), *factors.add(n_dims + first)) = (cosine, -sine);
                    (*factors.add(second), *factors.add(n_dims + second)) = (cosine, sine);
                });
            }
        };
        let sources =
            [Some(self.positions), self.freq_factors].into_iter().flatten().map(|view| Access::anywhere(view.bytes()));
        planner.derive(BufferKind::Angles, self, || RowTask {
            rows: token_count,
            cost: 10.0 * (n_dims * token_count) as f32,
            accesses: sources.chain([Access::by_row(&table).writing()]).collect(),
            run: Box::new(fill_table),
        });
        let (views, kernel) = (
            [out, input, table.broadcast(out.ne).expect("the table has a row for each token of `out`")],
            rope_entry(planner.isa),
        );
        // SAFETY: `planner.isa` is supported, `views` are valid with `table` filled, and `rows` are rows of `out`.
        add_row_task(planner, &out, &[&input, &views[2]], 0.1, move |rows| unsafe {
            kernel(&views, has_adjacent_pairs, rows)
        });
    }
}

/// # Safety
/// `views` must be the valid `[out, input, table]` of [`Rope::plan`], with `table` filled, and `rows` rows of `out`.
#[inline(always)]
unsafe fn rotate_rows<S: Simd>(simd: S, views: &[View; 3], has_adjacent_pairs: bool, rows: Range<usize>) {
    let ([out, input, table], n_dims) = (views, views[2].ne[0] / 2);
    debug_assert!(rows.end <= out.row_count() && n_dims <= out.ne[0]);
    let count = if has_adjacent_pairs { n_dims } else { n_dims / 2 };
    for row_index in out.iter_row_indices(rows) {
        let (destination, row, factors) =
            (out.row_ptr(row_index).cast::<f32>(), input.row_ptr(row_index), table.row_ptr(row_index));
        // SAFETY: the loads and stores stop at `n_dims` elements, and the copy at `out.ne[0]`. Both elements of a pair
        // are read before either is written, so `out` may equal `input`.
        unsafe {
            for index in (0..count).step_by(S::LANES) {
                macro_rules! store_rotated {
                    ($first:expr, $own:expr, $partner:expr) => {{
                        let cosine = DataType::F32.load(simd, factors.add(4 * $first), index, count);
                        let sine = DataType::F32.load(simd, factors.add(4 * (n_dims + $first)), index, count);
                        store_partial(
                            simd,
                            destination.add($first + index),
                            simd.fma($partner, sine, simd.fmul($own, cosine)),
                            count - index,
                        );
                    }};
                }
                let first_elements = DataType::F32.load(simd, row, index, count);
                let partners = if has_adjacent_pairs {
                    simd.shuffle_xor(first_elements, 1)
                } else {
                    DataType::F32.load(simd, row.add(4 * count), index, count)
                };
                store_rotated!(0, first_elements, partners);
                if !has_adjacent_pairs {
                    store_rotated!(count, partners, first_elements);
                }
            }
            if destination.cast() != row && n_dims < out.ne[0] {
                destination.add(n_dims).cast::<u8>().copy_from(row.add(4 * n_dims), 4 * (out.ne[0] - n_dims));
            }
        }
    }
}

multiversion!(Float: rope_entry = rotate_rows(views: &[View; 3], has_adjacent_pairs: bool, rows: Range<usize>));
