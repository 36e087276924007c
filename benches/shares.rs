//! Simulates many threads on one. It times every chunk of the real plan for a layer of the 8B shape and
//! for attention, one after another, and assigns them as threads would claim them. Contention for memory, caches and
//! barriers is not in these figures.

use data::Distribution;
use fastrand::Rng;
use std::time::Instant;
use ternel::testing::{chunks, data, workload};
use ternel::{Activation, Engine, Format, Matmul, Shape};
use workload::{Heads, Matrix};

const THREAD_COUNTS: [usize; 4] = [1, 8, 16, 64];
const ROUND_COUNT: usize = 5;

/// Returns the seconds for packing the activations, followed by the seconds for each chunk.
fn time_chunks(
    plan: &Matmul,
    matrix: &Matrix,
    weights: &[u8],
    values: &[f32],
    buffers: &mut (Vec<u8>, Vec<u8>, Vec<f32>),
) -> Vec<f64> {
    let (packed, scratch, out) = buffers;
    let packed = &mut packed[..plan.prepared_bytes()];
    let mut start = Instant::now();
    let mut measure_interval = || std::mem::replace(&mut start, Instant::now()).elapsed().as_secs_f64();
    plan.prepare_f32(values, matrix.length, packed).unwrap();
    let mut times = vec![measure_interval()];
    let job = plan.job(weights, weights.len() / matrix.rows, packed, out, matrix.rows).unwrap();
    while job.work_once(scratch).unwrap() {
        times.push(measure_interval());
    }
    times
}

/// Returns the time at which the last thread finishes, if each claims the next chunk as soon as it is free.
fn compute_makespan(times: &[f64], threads: usize) -> f64 {
    let mut finish_times = vec![0f64; threads];
    for chunk in times {
        *finish_times.iter_mut().min_by(|a, b| a.total_cmp(b)).unwrap() += chunk;
    }
    finish_times.into_iter().fold(0.0, f64::max)
}

fn main() {
    print_matmul_table();
    println!(
        "\n| cells, for one token on 2 heads of 256 | threads | longest thread / ideal | all work / one thread's |"
    );
    println!("|---|---|---|---|");
    for cells in [4096, 32768] {
        let plans =
            THREAD_COUNTS.map(|threads| chunks::of_attention(Heads { query: 8, kv: 2, size: 256 }, cells, threads));
        let work = |phases: &[Vec<f64>]| phases.concat().iter().sum::<f64>();
        for (threads, phases) in THREAD_COUNTS.into_iter().zip(&plans).skip(1) {
            let (makespan, single_thread_work) =
                (phases.iter().map(|times| compute_makespan(times, threads)).sum::<f64>(), work(&plans[0]));
            println!(
                "| {cells} | {threads} | {:.2} | {:.2} |",
                makespan * threads as f64 / single_thread_work,
                work(phases) / single_thread_work
            );
        }
    }
}

fn print_matmul_table() {
    let (format, mut rng) = (Format::Q2_0, Rng::with_seed(1));
    let (layer, values) = (workload::layer("8b").unwrap(), data::floats(&mut rng, 512 * 12288));
    let weights: Vec<_> = layer
        .iter()
        .map(|matrix| data::weights(&mut rng, format, matrix.rows * matrix.length, Distribution::Ternary))
        .collect();
    let mut buffers = (vec![1; 2 * values.len()], vec![1; 4 << 20], values.clone());
    println!("| tokens | threads | longest thread / ideal | all work / one thread's |\n|---|---|---|---|");
    for tokens in [1, 128, 512] {
        let mut totals = [(0.0, 0.0); THREAD_COUNTS.len()];
        for (matrix, weights) in layer.iter().zip(&weights) {
            let shape =
                Shape { format, activation: Activation::Q8_0, rows: matrix.rows, length: matrix.length, tokens };
            let plans = THREAD_COUNTS.map(|threads| Matmul::new(Engine::default(), shape, threads).unwrap());
            let rounds = [(); ROUND_COUNT]
                .map(|()| plans.each_ref().map(|plan| time_chunks(plan, matrix, weights, &values, &mut buffers)));
            for (index, total) in totals.iter_mut().enumerate() {
                let median = |step: usize| {
                    let mut times = rounds.each_ref().map(|round| round[index][step]);
                    *times.select_nth_unstable_by(ROUND_COUNT / 2, f64::total_cmp).1
                };
                let times: Vec<f64> = (0..=plans[index].shares()).map(median).collect();
                *total = (
                    total.0
                        + times[0] / THREAD_COUNTS[index] as f64
                        + compute_makespan(&times[1..], THREAD_COUNTS[index]),
                    total.1 + times.iter().sum::<f64>(),
                );
            }
        }
        for (threads, (makespan, work)) in THREAD_COUNTS.into_iter().zip(totals).skip(1) {
            let single_thread_work = totals[0].1;
            println!(
                "| {tokens} | {threads} | {:.2} | {:.2} |",
                makespan * threads as f64 / single_thread_work,
                work / single_thread_work
            );
        }
    }
}
