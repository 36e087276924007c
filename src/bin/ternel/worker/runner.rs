//! The interface to a candidate, and the timing of one case.

use super::case::Case;
use super::protocol::Agreement;
use anyhow::Result;
use std::time::{Duration, Instant};

/// A shorter measurement is dominated by waking threads and warming caches.
const MIN_MEASUREMENT_TIME: Duration = Duration::from_millis(10);

pub trait Runner {
    /// Returns whether the candidate supports `case`.
    fn load_case(&mut self, case: &Case) -> Result<bool>;

    /// Runs the next batch of passes. Returns the pass count and the elapsed time.
    fn run_batch(&mut self) -> Result<(usize, Duration)>;

    fn has_repacked_weights(&self) -> bool {
        false
    }

    fn verify_output(&mut self) -> Result<Agreement> {
        anyhow::bail!("only a host's output can be verified")
    }

    /// Returns passes per second. A short first batch serves only as a warm-up.
    fn measure_pass_rate(&mut self) -> Result<f64> {
        let (mut pass_count, mut elapsed) = self.run_batch()?;
        if elapsed < 2 * MIN_MEASUREMENT_TIME {
            (pass_count, elapsed) = (0, Duration::ZERO);
            let start = Instant::now();
            while pass_count == 0 || start.elapsed() < MIN_MEASUREMENT_TIME {
                let (batch_pass_count, batch_elapsed) = self.run_batch()?;
                pass_count += batch_pass_count;
                elapsed += batch_elapsed;
            }
        }
        Ok(pass_count as f64 / elapsed.as_secs_f64())
    }
}
