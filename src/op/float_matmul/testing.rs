//! Compares a float matmul on random operands with a scalar reference.

use super::FloatMatmul;
use crate::Engine;
use crate::op::DataType;
use crate::op::fixture::Fixture;
use crate::op::math::reference::reduce_sum;
use crate::simd::Fused;

fn compute_reference(data_type: DataType, weights: &[u8], input: &[f32]) -> f32 {
    let mut accumulators = [0.0; 16];
    for (index, &value) in input.iter().enumerate() {
        accumulators[index % 16] = data_type.element(weights, index).fused(value, accumulators[index % 16]);
    }
    reduce_sum(accumulators)
}

pub(crate) fn matches_reference(engine: Engine, fixture: &mut Fixture<'_>) -> bool {
    let data_type = fixture.choose(&[DataType::F32, DataType::F16, DataType::BF16]);
    let (row_length, row_count) = (16 * fixture.rng.usize(1..9), fixture.rng.usize(1..40));
    let (token_count, sequence_count) = (fixture.rng.usize(1..20), fixture.rng.usize(1..3));
    let op = FloatMatmul {
        weights: fixture.create_random(data_type, [row_length, row_count, 1, 1], 1.0),
        data_type,
        input: fixture.create_floats([row_length, token_count, 1, sequence_count], 1.0),
        out: fixture.create_floats([row_count, token_count, 1, sequence_count], 1.0),
    };
    // SAFETY: `fixture` owns the views of `op`, which have matching shapes.
    fixture.run(engine, |planner| unsafe { op.plan(planner) });
    fixture.matches(&op.out, |row_index| {
        let input = fixture.read_floats(&op.input, row_index);
        (0..row_count)
            .map(|row| compute_reference(data_type, &fixture.read_bytes(&op.weights, [row, 0, 0]), &input))
            .collect()
    })
}
