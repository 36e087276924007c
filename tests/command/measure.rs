//! The statistics of `ternel bench`, which real timings are too noisy to test.

#[allow(dead_code, reason = "the command uses the rest")]
#[path = "../../src/bin/ternel/measure.rs"]
mod implementation;

use implementation::{Estimate, run_interleaved, solve_break_even_acceptance};

#[test]
fn the_break_even_rate_makes_the_expected_tokens_equal_the_step_cost() {
    // 1 + 0.5 + 0.25 + 0.125
    assert_eq!(solve_break_even_acceptance(1.875, 3), Some(0.5));
    assert_eq!(solve_break_even_acceptance(1.25, 1), Some(0.25));
    assert_eq!(solve_break_even_acceptance(0.9, 3), Some(0.0));
    assert_eq!(solve_break_even_acceptance(4.1, 3), None);
}

#[test]
fn interleaving_cancels_drift_from_the_ratio() {
    let mut calls = Vec::new();
    let samples = run_interleaved(&mut [6.0, 2.0], 3, |&mut speed, round| {
        calls.push(speed);
        Ok(speed / (round + 1) as f64)
    });
    let samples = samples.unwrap();
    assert_eq!(calls, [6.0, 2.0].repeat(3));
    assert_eq!(Estimate::from_ratios(&samples[0], &samples[1]).format_ratio(), "3.00x (3.00-3.00)");
    assert!(!Estimate::from_samples(&samples[0]).is_stable());
}
