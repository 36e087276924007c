//! Interleaved measurement, and its statistics.

use anyhow::Result;
use serde::Serialize;

/// Measures each candidate once in each round, so that drift in the machine's speed affects all alike.
/// Returns the samples of each candidate, in round order.
pub fn run_interleaved<C, T>(
    candidates: &mut [C],
    round_count: usize,
    mut measure: impl FnMut(&mut C, usize) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let mut samples: Vec<_> = candidates.iter().map(|_| Vec::new()).collect();
    for round in 0..round_count {
        for (candidate, samples) in candidates.iter_mut().zip(&mut samples) {
            samples.push(measure(candidate, round)?);
        }
    }
    Ok(samples)
}

/// A median with its confidence interval.
#[derive(Clone, Copy, Serialize)]
pub struct Estimate {
    pub median: f64,
    low: f64,
    high: f64,
}

impl Estimate {
    /// Uses the sign test's interval: about 95% from six samples up, and their whole range below that.
    /// Panics if `samples` is empty.
    pub fn from_samples(samples: &[f64]) -> Self {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        let (count, last_index) = (sorted.len() as f64, sorted.len() - 1);
        let trimmed_count = ((count - 1.0 - 1.96 * count.sqrt()) / 2.0).max(0.0) as usize;
        Self {
            median: (sorted[last_index / 2] + sorted[sorted.len() / 2]) / 2.0,
            low: sorted[trimmed_count],
            high: sorted[last_index - trimmed_count],
        }
    }

    /// Estimates the ratio of samples that were taken in the same round.
    pub fn from_ratios(numerators: &[f64], denominators: &[f64]) -> Self {
        let ratios = numerators.iter().zip(denominators).map(|(numerator, denominator)| numerator / denominator);
        Self::from_samples(&ratios.collect::<Vec<_>>())
    }

    pub fn is_stable(&self) -> bool {
        self.high <= 1.5 * self.low
    }

    pub fn format_ratio(&self) -> String {
        let Self { median, low, high } = self;
        format!("{median:.2}x ({low:.2}-{high:.2}){}", if self.is_stable() { "" } else { " unstable" })
    }
}

/// Solves `1 + a + ... + a^draft_token_count = step_cost` for the acceptance rate `a`. The left side is the expected
/// number of tokens from one speculative step, and `step_cost` is that step's time in plain decode steps.
pub fn solve_break_even_acceptance(step_cost: f64, draft_token_count: usize) -> Option<f64> {
    let get_expected_tokens = |rate: f64| (0..=draft_token_count as i32).map(|power| rate.powi(power)).sum::<f64>();
    (0..=1000).map(|permille| f64::from(permille) / 1000.0).find(|&rate| get_expected_tokens(rate) >= step_cost)
}
