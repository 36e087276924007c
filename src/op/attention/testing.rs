//! Compares attention on random operands with the reference.

use super::plan::PARTIAL_BYTES_PER_THREAD;
use super::{Attention, Cache};
use crate::Engine;
use crate::op::DataType;
use crate::op::fixture::Fixture;
use half::f16;

const CACHE_TYPES: [DataType; 6] =
    [DataType::F16, DataType::F16, DataType::BF16, DataType::F32, DataType::Q8_0, DataType::Q4_0];

/// Writes a causal, sliding-window, interleaved-sequence or random mask. The first token may have no visible cell.
fn fill_mask(fixture: &mut Fixture<'_>, op: &Attention) {
    let Some(mask) = op.mask else { return };
    let (pattern, window, padding) =
        (fixture.rng.usize(..4), fixture.rng.usize(1..200), fixture.rng.usize(..op.cell_count().min(140)));
    for row_index @ [token, ..] in mask.iter_row_indices(0..mask.row_count()) {
        let end = (op.cell_count() - padding + token + 1).saturating_sub(op.queries.ne[1]);
        let get_mask = |cell: usize| {
            let is_visible =
                cell < end && [true, cell + window >= end, cell % 3 == token % 3, fixture.rng.bool()][pattern];
            let bias = if op.max_bias > 0.0 { -0.05 * end.abs_diff(cell) as f32 } else { 0.0 };
            if is_visible { bias } else { f32::NEG_INFINITY }
        };
        let row: Vec<f32> = (0..mask.ne[0]).map(get_mask).collect();
        if op.mask_type == DataType::F32 {
            fixture.write(&mask, row_index, 0, &row);
        } else {
            fixture.write(
                &mask,
                row_index,
                0,
                &Vec::from_iter(row.iter().map(|&bias| f16::from_f32_const(bias).to_bits())),
            );
        }
    }
}

pub(super) fn create_random_op(fixture: &mut Fixture<'_>, max_cells: usize) -> Attention {
    let (stream_count, kv_head_count, group_size) =
        (fixture.choose(&[1, 1, 2]), fixture.choose(&[1, 2, 3]), fixture.choose(&[1, 2, 3, 7]));
    let head_count = kv_head_count * group_size;
    let token_count = fixture.choose(&[1, 1, 2, 5, 60 / head_count]);
    let (row_count, kv_stream_count) = (fixture.rng.usize(1..max_cells), fixture.choose(&[1, stream_count]));
    let [keys, values] = [(); 2].map(|()| {
        let data_type = fixture.choose(&CACHE_TYPES);
        let head_dim =
            fixture.choose(if data_type.is_quantized() { &[32, 64, 96, 128, 256] } else { &[7, 40, 64, 128, 200] });
        Cache {
            view: fixture.create_random(data_type, [head_dim, row_count, kv_head_count, kv_stream_count], 1.0),
            data_type,
        }
    });
    let cache_rows = (fixture.rng.u8(..4) == 0).then(|| {
        let ne = [fixture.rng.usize(1..max_cells), stream_count, 1, 1];
        let view = fixture.create_zeros((1, 4), ne);
        for stream in 0..stream_count {
            let indices: Vec<i32> = (0..ne[0]).map(|_| fixture.rng.i32(-2..row_count as i32)).collect();
            fixture.write(&view, [stream, 0, 0], 0, &indices);
        }
        view
    });
    let cell_count = cache_rows.map_or(row_count, |view| view.ne[0]);
    let mask_ne = [cell_count, token_count, fixture.choose(&[1, 1, 1, head_count]), fixture.choose(&[1, stream_count])];
    let mask_type = fixture.choose(&[DataType::F16, DataType::F16, DataType::F32]);
    let op = Attention {
        queries: fixture.create_floats([keys.view.ne[0], token_count, head_count, stream_count], 8.0),
        keys,
        values,
        has_transposed_values: false,
        mask_type,
        mask: (fixture.rng.u8(..6) > 0).then(|| fixture.create_zeros(mask_type.geometry(), mask_ne)),
        sinks: (fixture.rng.u8(..4) == 0).then(|| fixture.create_floats([head_count, 1, 1, 1], 8.0)),
        cache_rows,
        out: fixture.create_floats([values.view.ne[0], head_count, token_count, stream_count], 1.0),
        scale: (keys.view.ne[0] as f32).sqrt().recip(),
        softcap: fixture.choose(&[0.0, 0.0, 3.0, 50.0]),
        max_bias: fixture.choose(&[0.0, 0.0, 8.0]),
    };
    fill_mask(fixture, &op);
    op
}

/// `op` with a transposed copy of its values, which must have a float type.
pub(super) fn transpose_values(fixture: &mut Fixture<'_>, op: Attention) -> Attention {
    let Cache { view, data_type } = op.values;
    let ([head_dim, row_count, ne2, ne3], element_bytes) = (view.ne, data_type.bytes(1));
    let copy = fixture.create_zeros(data_type.geometry(), [row_count, head_dim, ne2, ne3]);
    for row_index @ [cell, head, stream] in view.iter_row_indices(0..view.row_count()) {
        for (column, element) in fixture.read_bytes(&view, row_index).chunks(element_bytes).enumerate() {
            fixture.write(&copy, [column, head, stream], cell * element_bytes, element);
        }
    }
    Attention { values: Cache::from_transposed(copy, data_type), has_transposed_values: true, ..op }
}

/// Runs one random case. Some cells contain NaN, which must reach only the tokens to which they are visible.
pub(crate) fn matches_reference(engine: Engine, fixture: &mut Fixture<'_>) -> bool {
    let max_cells = fixture.choose(&[20, 300, 300, 700]);
    let op = create_random_op(fixture, max_cells);
    for distance in 0..fixture.choose(&[0, 0, 3, 140]).min(op.keys.view.ne[1] / 2) {
        let view = fixture.choose(&[op.keys.view, op.values.view]);
        fixture.write(&view, [view.ne[1] - 1 - distance, 0, 0], 0, &vec![0xffu8; view.row_bytes]);
    }
    let is_transposed = op.cache_rows.is_none() && !op.values.data_type.is_quantized() && fixture.rng.u8(..3) == 0;
    let op = if is_transposed { transpose_values(fixture, op) } else { op };
    let budget_per_thread = fixture.choose(&[0, PARTIAL_BYTES_PER_THREAD]);
    // SAFETY: `fixture` owns the views of `op`, which have matching shapes.
    fixture.run(engine, |planner| unsafe { op.plan_with_budget(planner, budget_per_thread) });
    // SAFETY: `fixture` owns the views of `op`.
    fixture.matches(&op.out, |row_index| unsafe { op.compute_reference(row_index) })
}
