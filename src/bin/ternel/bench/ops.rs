//! Times single ops on random operands, with one worker for each candidate.

use super::bandwidth::measure_read_bandwidth;
use super::options::Options;
use super::setup::Setup;
use super::warnings::Warnings;
use crate::measure::{Estimate, run_interleaved};
use crate::model::Model;
use crate::output::{self, TextReport};
use crate::process::Worker;
use crate::worker::case::{Case, STREAM_BYTES, Work};
use crate::worker::protocol::{Candidate, LoadMethod};
use crate::{host, library};
use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use std::path::PathBuf;
use std::time::Duration;
use ternel::Format;
use ternel::testing::data::{self, Distribution};
use ternel::testing::workload::{self, Heads};

const DEFAULT_HEADS: Heads = Heads { query: 16, kv: 8, size: 128 };

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    setup: Setup,
    read_bytes_per_second: f64,
    rows: Vec<Row>,
    warnings: Warnings,
}

#[derive(Serialize)]
struct Row {
    format: String,
    workload: String,
    #[serde(rename = "tokens")]
    token_count: usize,
    multiply_adds_per_second: Estimate,
    /// The rate at which reading the weights or the KV cache would saturate the measured bandwidth.
    memory_limit: f64,
    peers: Vec<PeerResult>,
}

#[derive(Serialize)]
struct PeerResult {
    name: String,
    multiply_adds_per_second: Estimate,
    /// Ternel's rate over this peer's.
    ratio: Estimate,
}

/// Starts the worker for a `--beside` argument.
fn start_peer(argument: &str) -> Result<Worker> {
    let (kind, path) = argument.split_once(':').unwrap_or((argument, ""));
    let find_variants = || anyhow::Ok(host::find_single_host(path.as_ref())?.get_loadable_variants()?.to_vec());
    match (kind.to_lowercase().as_str(), path.split_once(':')) {
        ("rust", _) => Worker::start(Candidate::Rust),
        ("c", _) => Worker::start(Candidate::C(library::get_path()?)),
        ("host", _) => Worker::start_without_ternel(&find_variants()?),
        ("plug-in", _) => Worker::start(Candidate::Host(find_variants()?, LoadMethod::PlugIn(library::get_path()?))),
        ("patched", _) => Worker::start(Candidate::Host(find_variants()?, LoadMethod::Direct)),
        ("worker", Some((program, library))) => {
            Worker::start_program(program.as_ref(), Candidate::Host(vec![library.into()], LoadMethod::Direct), |_| {
                Ok(())
            })
        }
        _ => bail!("unknown --beside value {argument:?}; `ternel bench --help` lists the values"),
    }
}

/// Lists the ops that `options` selects, each with its display name.
fn list_workloads(options: &Options, has_host: bool, model: Option<&Model>) -> Result<Vec<(String, Work)>> {
    ensure!(has_host || options.attention.is_empty(), "--attention needs the path of a llama.cpp");
    let distribution = if options.code3 { Distribution::Code3 } else { Distribution::Ternary };
    let (is_default, mut workloads) = (options.shapes.is_empty() && options.attention.is_empty(), Vec::new());
    let mut layers: Vec<_> = options.shapes.iter().map(|matrix| (matrix.to_string(), vec![*matrix])).collect();
    if let Some(model) = model.filter(|_| is_default) {
        workloads.extend(model.matrices.iter().map(|&(format, matrix, tensor_count)| {
            (format!("{tensor_count} of {matrix}"), Work::Matmuls { format, distribution, matrices: vec![matrix] })
        }));
    } else if is_default {
        layers.push((options.model.to_lowercase(), workload::layer(&options.model).context("unknown --model")?));
    }
    let is_selected = |format: &Format| {
        (options.formats.is_empty() || options.formats.contains(format))
            && (!options.code3 || data::has_code_3(*format))
    };
    for format in Format::ALL.into_iter().filter(is_selected) {
        for (name, matrices) in layers.clone() {
            workloads.push((name, Work::Matmuls { format, distribution, matrices }));
        }
    }
    let default_heads = (is_default && has_host && options.formats.is_empty()).then_some(DEFAULT_HEADS);
    for &heads in options.attention.iter().chain(&default_heads) {
        for &cache_type in &options.cache_types {
            workloads.extend(options.cell_counts.iter().map(|&cell_count| {
                (format!("attention {heads} on {cell_count}"), Work::Attention { cache_type, heads, cell_count })
            }));
        }
    }
    Ok(workloads)
}

/// Fails unless `worker_count` workers can hold the largest case at the same time.
fn ensure_enough_memory(cases: &[(String, Case)], worker_count: usize) -> Result<()> {
    const GIB: f64 = (1 << 30) as f64;
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let cgroup_bytes = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
    let available_gib = cgroup_bytes.min(system.available_memory()) as f64 / GIB;
    let case_bytes = cases.iter().map(|(_, case)| case.estimate_peak_bytes()).fold(0.0, f64::max);
    let required_gib = case_bytes * worker_count as f64 / GIB;
    ensure!(
        required_gib < available_gib,
        "this benchmark needs {required_gib:.1} GiB of memory, and {available_gib:.1} GiB is available"
    );
    Ok(())
}

pub fn benchmark_ops(
    options: &Options,
    thread_count: usize,
    variant_paths: Option<&[PathBuf]>,
    model: Option<&Model>,
) -> Result<()> {
    let (has_host, mut cases) = (variant_paths.is_some(), Vec::new());
    for (name, work) in list_workloads(options, has_host, model)? {
        for &token_count in &options.token_counts {
            if !matches!(work, Work::Attention { cell_count, .. } if cell_count < token_count) {
                let case = Case { work: work.clone(), token_count, thread_count, is_streaming: !options.in_cache };
                cases.push((name.clone(), case));
            }
        }
    }
    ensure_enough_memory(&cases, 1 + usize::from(has_host) + options.peers.len())?;
    let mut warnings = Warnings::default();
    if let Some(model) = model {
        ensure!(!cases.is_empty(), "nothing to time: {}", model.describe_speedup());
        warnings.add(
            "there is no llama-bench with its libllama, so this times the model's matrix shapes with random weights",
        );
    }
    warnings.check_cpu_load(thread_count);
    let mut ternel_worker = variant_paths.map_or_else(|| Worker::start(Candidate::Rust), Worker::start_with_ternel)?;
    let host_peer = variant_paths.map(|paths| anyhow::Ok(("host".to_owned(), Worker::start_without_ternel(paths)?)));
    let other_peers = options.peers.iter().map(|argument| Ok((argument.clone(), start_peer(argument)?)));
    let mut peers = host_peer.into_iter().chain(other_peers).collect::<Result<Vec<_>>>()?;
    // A large case on a slow host can take arbitrarily long.
    for worker in peers.iter_mut().map(|(_, worker)| worker).chain([&mut ternel_worker]) {
        worker.timeout = Duration::MAX;
    }

    // The kernel hands out its most fragmented pages first, which would slow the first worker by 10%.
    let _fragmented_pages = std::hint::black_box(vec![1u8; STREAM_BYTES]);
    let progress = output::create_progress_bar(cases.len() as u64, "{bar:30} {pos}/{len} {msg}")?;
    let (read_bytes_per_second, mut rows) = (measure_read_bandwidth(thread_count), Vec::new());
    for (workload, case) in progress.wrap_iter(cases.into_iter()) {
        progress.set_message(format!("{} {workload}, {} tokens", case.type_name(), case.token_count));
        let previous_op_count = ternel_worker.get_activity()?.op_count;
        if !ternel_worker.load_case(&case)? {
            continue;
        }
        let (mut peer_names, mut workers) = (Vec::new(), vec![&mut ternel_worker]);
        for (name, worker) in &mut peers {
            if worker.load_case(&case)? {
                peer_names.push(name.clone());
                workers.push(worker);
            }
        }
        let rates = run_interleaved(&mut workers, options.round_count, |worker, _| worker.measure_rate())?;
        ensure!(
            !has_host || ternel_worker.get_activity()?.op_count > previous_op_count,
            "Ternel computed no op in this host: {}",
            ternel_worker.get_fallback_reason()?
        );
        let peer_results = peer_names.into_iter().zip(&rates[1..]).map(|(name, peer_rates)| PeerResult {
            name,
            multiply_adds_per_second: Estimate::from_samples(peer_rates),
            ratio: Estimate::from_ratios(&rates[0], peer_rates),
        });
        rows.push(Row {
            format: case.type_name(),
            workload,
            token_count: case.token_count,
            multiply_adds_per_second: Estimate::from_samples(&rates[0]),
            memory_limit: read_bytes_per_second / case.estimate_bytes_read() * case.count_multiply_adds(),
            peers: peer_results.collect(),
        });
    }
    progress.finish_and_clear();
    ensure!(
        !rows.is_empty(),
        "nothing to time: the host lacks these formats, or the row lengths are not multiples of their block lengths"
    );
    warnings.check_cpu_load(thread_count);
    warnings.check_stability(rows.iter().flat_map(|row| &row.peers).map(|peer| peer.ratio));
    let report = Report { setup: Setup::new(thread_count), read_bytes_per_second, rows, warnings };
    output::print_report(&report, options.json, Report::write_text)
}

impl Report {
    fn write_text(&self, text: &mut TextReport) {
        let Self { setup, read_bytes_per_second, rows, warnings } = self;
        let format_billions = |rate: f64| format!("{:.1}", rate / 1e9);
        let bandwidth = format_billions(*read_bytes_per_second);
        text.add_line(format_args!("{setup}. Memory reads at {bandwidth} GB/s."));
        text.add_line("Speeds are billions of multiply-adds per second.");
        text.add_line("");
        let longest_peer_list = rows.iter().map(|row| &row.peers).max_by_key(|peers| peers.len());
        let peer_names: Vec<&str> = longest_peer_list.into_iter().flatten().map(|peer| peer.name.as_str()).collect();
        let peer_headers = peer_names.iter().flat_map(|name| [name.split(':').next().unwrap_or(name), "gain (range)"]);
        text.add_row(["type", "op", "tokens", "Ternel", "bandwidth limit"].into_iter().chain(peer_headers));
        for row in rows {
            let format_peer = |name: &&str| match row.peers.iter().find(|peer| peer.name == *name) {
                Some(peer) => [format_billions(peer.multiply_adds_per_second.median), peer.ratio.format_ratio()],
                None => ["-".into(), "-".into()],
            };
            let [rate, limit] = [row.multiply_adds_per_second.median, row.memory_limit].map(format_billions);
            let cells = [row.format.clone(), row.workload.clone(), row.token_count.to_string(), rate, limit];
            text.add_row(cells.into_iter().chain(peer_names.iter().flat_map(format_peer)));
        }
        warnings.write_text(text);
    }
}
