//! Runs every kernel of an ISA against the reference.

pub use crate::op::matmul::testing::run_each_kernel;
use crate::op::{self, fixture::Fixture};
use crate::testing::data::{self, Distribution};
use crate::{Engine, Error, Format, Shape, reference};
use fastrand::Rng;

/// The names of the kernels for `format` whose results differ from the reference.
pub fn find_format_failures(engine: Engine, format: Format) -> Result<Vec<String>, Error> {
    let mut rng = Rng::with_seed(format.ggml_type().into());
    let mut failures = Vec::new();
    // An odd row count past a tile of any ISA; then every token tile, and rows that wrap the transposing reader's ring.
    for (row_count, row_length, token_count, distribution) in [
        (69, 768, 17, Distribution::Ternary),
        (9, 256, 7, Distribution::Extreme),
        (3, 512, 2, Distribution::Code3),
        (5, 512, 1, Distribution::Code3),
    ]
    .into_iter()
    .chain((1..=8).map(|count| (2, if count == 1 { 4352 } else { 256 }, count, Distribution::Ternary)))
    {
        let row_bytes = format.row_bytes(row_length)?;
        let weights = data::weights(&mut rng, format, row_count * row_length, distribution);
        let mut compare = |name: String, actual: &[f32], expected: &[f32]| {
            if !actual.iter().zip(expected).all(|(&actual, &expected)| reference::same(actual, expected)) {
                failures.push(name);
            }
        };

        let row = &weights[..row_bytes];
        let blocks = row.chunks(format.block_bytes()).map(|block| reference::block(format, block));
        let expected: Vec<f32> =
            blocks.flat_map(|(scale, block)| block.into_iter().map(move |weight| f32::from(weight) * scale)).collect();
        let mut values = data::floats(&mut rng, row_length);
        compare(
            "f32 dot".into(),
            &[engine.dot_f32(format, row, &values)?],
            &[reference::dot_f32(format, row, &values)],
        );
        engine.dequantize(format, row, &mut values)?;
        compare("dequantize".into(), &values, &expected);

        for &activation in format.activations() {
            let token_bytes = activation.row_bytes(row_length)?;
            let input = data::activations(&mut rng, activation, token_count * row_length, distribution);
            let iter_pairs =
                || input.chunks(token_bytes).flat_map(|token| weights.chunks(row_bytes).map(move |row| (row, token)));
            let expected: Vec<f32> =
                iter_pairs().map(|(row, token)| reference::dot(format, row, activation, token)).collect();
            let dots: Result<Vec<f32>, _> =
                iter_pairs().map(|(row, token)| engine.dot(format, row, activation, token)).collect();
            compare(format!("{activation} dot"), &dots?, &expected);
            let shape = Shape { format, activation, rows: row_count, length: row_length, tokens: token_count };
            for result in run_each_kernel(engine, shape, (1, 1), (&weights, &input), <[u8]>::to_vec)? {
                compare(format!("{activation} {}", result.name), &result.output, &expected);
            }
        }
    }
    failures.sort();
    failures.dedup();
    Ok(failures)
}

/// The names of the other ops whose results differ from their references, in `case_count` random cases of each.
pub fn find_op_failures(engine: Engine, rng: &mut Rng, case_count: usize) -> Vec<String> {
    type Check = fn(Engine, &mut Fixture<'_>) -> bool;
    let checks: [(&str, Check); 4] = [
        ("attention", op::attention::testing::matches_reference),
        ("delta net", op::delta_net::testing::matches_reference),
        ("narrow matmul", op::float_matmul::testing::matches_reference),
        ("ops on rows", op::layer::testing::matches_reference),
    ];
    let fails = |(_, check): &(&str, Check)| !(0..case_count).all(|_| check(engine, &mut Fixture::new(rng)));
    checks.into_iter().filter(fails).map(|(name, _)| name.into()).collect()
}

/// A short test of every kernel of an ISA.
pub fn all_failures(engine: Engine) -> Result<Vec<String>, Error> {
    let mut failures = find_op_failures(engine, &mut Rng::with_seed(1), 6);
    for format in Format::ALL {
        failures.extend(find_format_failures(engine, format)?.into_iter().map(|name| format!("{format} {name}")));
    }
    Ok(failures)
}

#[test]
fn every_op_matches_its_reference_on_every_isa() {
    use crate::Isa;
    let seed = std::env::var("TERNEL_SEED").map_or(1, |seed| seed.parse().unwrap());
    for isa in Isa::supported() {
        let case_count = if isa == Isa::Portable { 30 } else { 100 };
        let failures = find_op_failures(Engine::new(isa).unwrap(), &mut Rng::with_seed(seed + isa as u64), case_count);
        assert_eq!(failures, [""; 0], "{isa}, TERNEL_SEED={seed}");
    }
}
