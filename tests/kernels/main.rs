//! The kernels against the reference and other oracles, on every ISA that this CPU has.

mod formats;
mod matmul;
mod rows;

use ternel::testing::{data, guarded};
use ternel::{Activation, Engine, Format, Isa, reference};

fn engines() -> impl Iterator<Item = Engine> {
    Isa::supported().map(|isa| Engine::new(isa).unwrap())
}

fn pairings() -> impl Iterator<Item = (Format, Activation)> {
    Format::ALL.into_iter().flat_map(|format| format.activations().iter().map(move |&activation| (format, activation)))
}

/// The shortest legal row.
fn step(format: Format, activation: Activation) -> usize {
    format.block_length().max(activation.block_length())
}

/// Seeded by `TERNEL_SEED`, to replay or to vary a run.
fn rng() -> fastrand::Rng {
    let seed = std::env::var("TERNEL_SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("TERNEL_SEED={seed}");
    fastrand::Rng::with_seed(seed)
}

#[track_caller]
fn assert_same(actual: &[f32], expected: &[f32], context: impl std::fmt::Debug) {
    assert_eq!(actual.len(), expected.len());
    if let Some(index) = (0..actual.len()).find(|&index| !reference::same(actual[index], expected[index])) {
        panic!("{context:?}: result {index} is {:e}, not {:e}", actual[index], expected[index]);
    }
}

#[test]
fn the_default_is_the_best_isa() {
    use std::io::Write;
    // Straight to stderr, which the test runner does not capture.
    for isa in Isa::ALL {
        let coverage = match isa {
            _ if isa.is_supported() => "runs natively",
            Isa::AvxVnni => "is not on this CPU, so tests/vnni.rs emulates it",
            _ => "is not on this CPU, and is not run here: see docs/testing.md",
        };
        writeln!(std::io::stderr(), "ISA {isa} {coverage}").unwrap();
    }
    assert_eq!(Engine::default(), engines().last().unwrap());
}
