//! Times the chunks of attention's real plan one by one, to simulate more threads than the machine has.

use crate::Engine;
use crate::op::attention::{Attention, Cache};
use crate::op::schedule::{BufferPool, Phase, Planner};
use crate::op::{DataType, View};
use crate::testing::data;
use crate::testing::workload::Heads;
use fastrand::Rng;

const ROUND_COUNT: usize = 5;

/// Returns the minimum seconds of each chunk of each phase, for one token on an F16 cache.
pub fn of_attention(heads: Heads, cells: usize, threads: usize) -> Vec<Vec<f64>> {
    let (mut rng, Heads { query, kv, size }) = (Rng::with_seed(1), heads);
    let (mut queries, mut out) = (data::floats(&mut rng, query * size), vec![0f32; query * size]);
    let mut caches =
        [(); 2].map(|()| crate::op::fixture::generate_row(&mut rng, DataType::F16, cells * kv * size, 2.0));
    let [keys, values] = caches.each_mut().map(|cache| {
        let view = View::dense(cache.as_mut_ptr(), 2, [size, cells, kv, 1]);
        Cache { view: View { nb: [2, 2 * size * kv, 2 * size, 0], ..view }, data_type: DataType::F16 }
    });
    let op = Attention::new(
        View::dense(queries.as_mut_ptr().cast(), 4, [size, 1, query, 1]),
        [keys, values],
        View::dense(out.as_mut_ptr().cast(), 4, [size, query, 1, 1]),
    );
    let mut memory = BufferPool::default();
    // SAFETY: the views fit, and their vectors outlive the plan, whose phases run in order and are idempotent.
    unsafe {
        let phases = Planner::plan(Engine::default(), threads, &mut memory, |planner| op.plan(planner), || {});
        let measure_phase = |phase: &Phase| {
            let rounds = [(); ROUND_COUNT].map(|()| phase.time_chunks());
            let get_minimum =
                |index: usize| rounds.iter().map(|round| round[index].as_secs_f64()).fold(f64::MAX, f64::min);
            (0..rounds[0].len()).map(get_minimum).collect()
        };
        phases.expect("the plan's buffers are allocated").iter().map(measure_phase).collect()
    }
}
