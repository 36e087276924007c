//! Times every entry of the matmul kernel table on one thread, to calibrate the entries' cost estimates.
//!
//! `cargo bench --bench kernels -- [ROWS LENGTH [TOKENS,... [FORMAT,...]]]` prints billions of multiply-adds a second,
//! from the fastest round. Weights that fit in the cache stay there between rounds.

use fastrand::Rng;
use ternel::testing::data::{self, Distribution};
use ternel::testing::guarded::Guarded;
use ternel::testing::selftest::run_each_kernel;
use ternel::{Engine, Format, Shape};

/// About how many multiply-adds each kernel runs for one figure.
const WORK_PER_FIGURE: usize = 3 << 30;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let get_argument = |index: usize, default| arguments.get(index).map_or(default, String::as_str);
    let (rows, length): (usize, usize) = (get_argument(0, "1024").parse()?, get_argument(1, "2048").parse()?);
    let mut rng = Rng::with_seed(1);
    for name in get_argument(3, "Q2_0,Q1_0,TQ1_0,TQ2_0,PQ2_0,PTQ1_0").split(',') {
        let format: Format = name.parse()?;
        let activation = format.activations()[0];
        let weights = data::weights(&mut rng, format, rows * length, Distribution::Ternary);
        for token_count in get_argument(2, "1,2,4,8,16,32,256").split(',') {
            let tokens: usize = token_count.parse()?;
            let input = data::activations(&mut rng, activation, tokens * length, Distribution::Ternary);
            let (shape, multiply_adds) = (Shape { format, activation, rows, length, tokens }, rows * length * tokens);
            let round_count = (WORK_PER_FIGURE / multiply_adds).max(5);
            let allocate = |bytes: &[u8]| Guarded::new(bytes, true);
            print!("{format:<6} {tokens:>4}");
            for result in run_each_kernel(Engine::default(), shape, (1, round_count), (&weights, &input), allocate)? {
                print!("  {} {:.0}", result.name, 1e-9 * multiply_adds as f64 / result.duration.as_secs_f64());
            }
            println!();
        }
    }
    Ok(())
}
