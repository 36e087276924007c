//! Multiplies a matmul's result by its weights' scales, in place: `out[channel] *= scales[expert][channel]`.

use super::View;
use super::layer::{Elementwise, Indices};
use super::schedule::{Access, Planner, RowTask};
use std::ops::Range;

#[derive(Clone, Copy)]
pub(crate) struct OutputScale {
    out: View,
    /// f32, `[1 or channels, 1 or experts]`.
    scales: View,
    /// The expert of each row of `out`, if the matmul is routed.
    ids: Option<Indices>,
    expert_count: usize,
}

impl OutputScale {
    /// `experts` has the i32 ids and the expert count of a routed matmul. Returns `None` unless `scales` is a scalar,
    /// `[channels]` for a dense matmul, or `[experts]` or `[channels, experts]` for a routed one.
    pub fn new(out: View, scales: View, experts: Option<(View, usize)>) -> Option<Self> {
        let expert_count = experts.map_or(1, |(_, count)| count);
        let scales = match scales.ne {
            ne if ne == [out.ne[0], expert_count, 1, 1] || ne == [1; 4] => scales,
            ne if ne == [expert_count, 1, 1, 1] => scales.transposed(),
            _ => return None,
        };
        let ids = match experts {
            Some((ids, _)) => Some(Indices::new(ids, 4, out.ne)?),
            None => None,
        };
        Some(Self { out, scales, ids, expert_count })
    }

    pub fn is_per_channel(&self) -> bool {
        self.scales.ne[0] > 1
    }

    pub fn is_per_expert(&self) -> bool {
        self.scales.ne[1] > 1
    }

    /// Adds the task that scales the output. It skips a row whose expert is out of range, which the matmul handles.
    ///
    /// # Safety
    /// The views that were passed to [`Self::new`] must have contiguous rows, of f32 for `out` and `scales`, and be
    /// valid whenever the plan runs.
    pub unsafe fn plan(self, planner: &mut Planner) {
        let Self { out, scales, expert_count, .. } = self;
        let Some(ids) = self.ids else {
            let scales = View { ne: [scales.ne[0], out.ne[1], out.ne[2], out.ne[3]], nb: [4, 0, 0, 0], ..scales };
            // SAFETY: each row of `scales` is its only row, which has 1 or `out.ne[0]` floats.
            return unsafe { Elementwise::Multiply.plan(planner, out, out, scales) };
        };
        let is_per_channel = self.is_per_channel();
        let run = move |rows: Range<usize>| {
            for row_index in out.iter_row_indices(rows) {
                // SAFETY: `ids` has an entry for each row of `out`. A row of `scales` has `out.ne[0]` floats if
                // `is_per_channel`, and otherwise one.
                unsafe {
                    let Ok(expert) = ids.get(row_index, expert_count) else { continue };
                    let (row, factors) = (
                        out.row_ptr(row_index).cast::<f32>(),
                        scales.row_ptr([expert % scales.ne[1], 0, 0]).cast::<f32>(),
                    );
                    let first_factor = factors.read_unaligned();
                    for channel in 0..out.ne[0] {
                        let factor = if is_per_channel { factors.add(channel).read_unaligned() } else { first_factor };
                        row.add(channel).write_unaligned(row.add(channel).read_unaligned() * factor);
                    }
                }
            }
        };
        planner.add_row_task(RowTask {
            rows: out.row_count(),
            cost: 0.15 * out.element_count() as f32,
            accesses: vec![Access::by_row(&out).writing(), Access::anywhere(scales.bytes()), ids.access()],
            run: Box::new(run),
        });
    }
}

#[cfg(all(test, feature = "trial"))]
mod tests {
    use super::*;
    use crate::op::fixture::Fixture;
    use crate::{Engine, Isa};
    use fastrand::Rng;
    use std::collections::HashMap;

    const EXPERT_COUNT: usize = 5;

    /// The index in ggml's tensor of the scale for `channel` of `expert`, as `(row, element)`.
    type ScaleIndex = fn(usize, usize) -> (usize, usize);

    #[test]
    fn each_form_of_scale_gives_the_bits_of_the_reference() {
        let mut rng = Rng::with_seed(1);
        // With `EXPERT_COUNT` channels, a vector of scales is per channel if dense, and per expert if routed.
        for (isa, channel_count) in Isa::supported().flat_map(|isa| [1, EXPERT_COUNT, 37].map(|count| (isa, count))) {
            let forms: [(bool, [usize; 2], ScaleIndex); 5] = [
                (false, [1, 1], |_, _| (0, 0)),
                (false, [channel_count, 1], |_, channel| (0, channel)),
                (true, [1, 1], |_, _| (0, 0)),
                (true, [EXPERT_COUNT, 1], |expert, _| (0, expert)),
                (true, [channel_count, EXPERT_COUNT], |expert, channel| (expert, channel)),
            ];
            for (is_routed, [ne0, ne1], get_scale_index) in forms {
                let fixture = &mut Fixture::new(&mut rng);
                let (out, scales) = (
                    fixture.create_floats([channel_count, 3, 7, 1], 9.0),
                    fixture.create_floats([ne0, ne1, 1, 1], 3.0),
                );
                let (ids, mut expected) = (fixture.create_zeros((1, 4), [3, 7, 1, 1]), HashMap::new());
                for row_index @ [slot, token, _] in out.iter_row_indices(0..out.row_count()) {
                    let expert = if is_routed { fixture.rng.i32(-1..EXPERT_COUNT as i32) } else { 0 };
                    fixture.write(&ids, [token, 0, 0], slot, &[expert]);
                    let mut row = fixture.read_floats(&out, row_index);
                    for (channel, value) in row.iter_mut().enumerate().filter(|_| expert >= 0) {
                        let (scale_row, element) = get_scale_index(expert as usize, channel);
                        *value *= fixture.read_floats(&scales, [scale_row, 0, 0])[element];
                    }
                    expected.insert(row_index, row);
                }
                let op = OutputScale::new(out, scales, is_routed.then_some((ids, EXPERT_COUNT))).unwrap();
                // SAFETY: `fixture` owns the views, which have contiguous rows.
                fixture.run(Engine::new(isa).unwrap(), |planner| unsafe { op.plan(planner) });
                assert!(
                    fixture.matches(&out, |row_index| expected[&row_index].clone()),
                    "{isa}: {out:?} times {scales:?}"
                );
            }
        }
    }

    #[test]
    fn other_shapes_of_scales_are_rejected() {
        let describe = |ne| View::dense(std::ptr::null_mut(), 4, ne);
        let (out, experts) = (describe([16, 3, 7, 1]), Some((describe([3, 7, 1, 1]), EXPERT_COUNT)));
        for (ne, experts) in
            [([8, 1, 1, 1], None), ([16, 3, 1, 1], None), ([16, 1, 1, 1], experts), ([16, 4, 1, 1], experts)]
        {
            assert!(OutputScale::new(out, describe(ne), experts).is_none(), "{ne:?}");
        }
    }
}
