//! Times a whole model: prompts and decoding with the host's llama-bench, and small batches with its libllama.

use super::options::Options;
use super::setup::Setup;
use super::warnings::Warnings;
use crate::compatibility::Compatibility;
use crate::host::Host;
use crate::measure::{Estimate, run_interleaved, solve_break_even_acceptance};
use crate::model::Model;
use crate::output::{self, TextReport};
use crate::process::Worker;
use crate::worker::protocol::{Activity, BatchShape, ModelRun};
use crate::{library, system};
use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::Duration;

/// The limit on the timed steps for each batch shape.
const MAX_STEP_COUNT: usize = 8;

/// A host that can run whole models.
pub struct ModelHost<'a> {
    host: &'a Host,
    llama_bench: PathBuf,
    llama_library: PathBuf,
}

impl<'a> ModelHost<'a> {
    pub fn find(host: &'a Host) -> Option<Self> {
        Some(Self { host, llama_bench: host.find_llama_bench()?, llama_library: host.find_llama_library()? })
    }
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    setup: Setup,
    verdict: String,
    /// The categories of ops that Ternel computed, with the names that its log uses.
    #[serde(rename = "taken")]
    op_categories: Vec<String>,
    /// The fraction of the time for a prompt and decoding, with Ternel, in the ops that stayed with the host. `None` if
    /// Ternel timed no graph.
    host_time_share: Option<f64>,
    rows: Vec<Row>,
    break_even_acceptance: BreakEven,
    warnings: Warnings,
}

#[derive(Serialize)]
struct Row {
    test: &'static str,
    #[serde(rename = "tokens")]
    token_count: usize,
    depth: usize,
    /// Tokens per second without Ternel.
    without: Estimate,
    with: Estimate,
    /// `None` if Ternel computed nothing.
    ratio: Option<Estimate>,
}

/// The draft acceptance rate above which speculation beats plain decoding. `None` if no rate is enough.
#[derive(Serialize)]
struct BreakEven {
    without: Option<f64>,
    with: Option<f64>,
}

fn list_op_categories(activity: &Activity, model: &Model) -> Vec<String> {
    let mut formats: Vec<_> = model.matrices.iter().map(|&(format, ..)| format).collect();
    formats.dedup();
    let matmuls = formats.iter().map(|format| (format!("{format} matmuls"), activity.matmul_count));
    let others = [("attention", activity.op_count - activity.matmul_count), ("layer ops", activity.layer_op_count)];
    let categories = matmuls.chain(others.map(|(name, op_count)| (name.into(), op_count)));
    categories.filter(|&(_, op_count)| op_count > 0).map(|(name, _)| name).collect()
}

fn describe_candidate(with_ternel: bool) -> &'static str {
    if with_ternel { "with Ternel" } else { "without Ternel" }
}

/// The samples of one figure without and with Ternel, in round order.
type Samples = [Vec<f64>; 2];

struct Benchmark<'a> {
    options: &'a Options,
    thread_count: usize,
    model_path: PathBuf,
    host: &'a ModelHost<'a>,
}

impl Benchmark<'_> {
    fn run_llama_bench(&self, depth: usize, with_ternel: bool, log_level: &str) -> Result<Output> {
        let Options { prompt_token_count, decode_token_count, model_cache_type, .. } = *self.options;
        let mut command = Command::new(&self.host.llama_bench);
        command.arg("-m").arg(&self.model_path).args(["-o", "json", "-r", "1"]).env("TERNEL_LOG", log_level);
        for (flag, count) in
            [("-t", self.thread_count), ("-p", prompt_token_count), ("-n", decode_token_count), ("-d", depth)]
        {
            command.arg(flag).arg(count.to_string());
        }
        if let Some(cache_type) = model_cache_type.map(|cache_type| cache_type.to_string().to_lowercase()) {
            command.args(["-fa", "1", "-ctk", &cache_type, "-ctv", &cache_type]);
        }
        if with_ternel {
            library::inject_into(command.env_remove("TERNEL_USE"))?;
        } else {
            command.env("TERNEL_USE", "none");
        }
        let output = command.output().context("cannot run llama-bench")?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        let cause =
            stderr.lines().rfind(|line| !line.trim().is_empty() && !line.starts_with("ternel: total")).unwrap_or("");
        let (status, candidate) = (output.status, describe_candidate(with_ternel));
        ensure!(status.success(), "llama-bench failed {candidate} ({status}): {cause}");
        Ok(output)
    }

    /// Returns the fraction of the time in the host's ops. This has its own run, since timing them adds barriers.
    fn measure_host_time_share(&self) -> Result<Option<f64>> {
        let output = self.run_llama_bench(0, true, "2")?;
        let parse_line = |line: &str| {
            let (_, percentage) = line.split_once("ternel: total share of time in host ops: ")?;
            percentage.strip_suffix('%')?.parse::<f64>().ok()
        };
        Ok(String::from_utf8_lossy(&output.stderr).lines().find_map(parse_line).map(|percentage| percentage / 100.0))
    }

    /// Returns the prompt and decode tokens per second.
    fn measure_rates(&self, depth: usize, with_ternel: bool) -> Result<[f64; 2]> {
        #[derive(Deserialize)]
        struct LlamaBenchResult {
            avg_ts: f64,
        }
        let output = self.run_llama_bench(depth, with_ternel, "0")?;
        let results: [LlamaBenchResult; 2] =
            serde_json::from_slice(&output.stdout).context("cannot parse the output of llama-bench")?;
        Ok(results.map(|result| result.avg_ts))
    }

    /// Returns the seconds per step for each of `shapes`, and what Ternel computed.
    fn time_batches<const N: usize>(&self, shapes: [BatchShape; N], with_ternel: bool) -> Result<([f64; N], Activity)> {
        let start_worker = if with_ternel { Worker::start_with_ternel } else { Worker::start_without_ternel };
        let mut worker = start_worker(self.host.host.get_loadable_variants()?)?;
        worker.timeout = Duration::MAX;
        let seconds = worker.time_batches(ModelRun {
            llama_library: self.host.llama_library.clone(),
            attached_library: (with_ternel && !system::HAS_PRELOAD).then(library::get_path).transpose()?,
            model: self.model_path.clone().into(),
            thread_count: self.thread_count,
            step_count: self.options.decode_token_count.min(MAX_STEP_COUNT),
            shapes: shapes.into(),
        })?;
        Ok((seconds.as_slice().try_into()?, worker.get_activity()?))
    }

    /// Runs `measure` without and with Ternel in each round, and returns the samples of each of its `N` figures.
    fn collect_samples<const N: usize>(
        &self,
        label: &str,
        progress: &ProgressBar,
        warnings: &mut Warnings,
        mut measure: impl FnMut(bool) -> Result<[f64; N]>,
    ) -> Result<[Samples; N]> {
        let round_count = self.options.round_count;
        let results = run_interleaved(&mut [false, true], round_count, |&mut with_ternel, round| {
            warnings.check_cpu_load(self.thread_count);
            let message = format!("{label}, round {} of {round_count}, {}", round + 1, describe_candidate(with_ternel));
            if progress.is_hidden() {
                output::log_line(message)
            } else {
                progress.set_message(message)
            }
            measure(with_ternel).inspect(|_| progress.inc(1))
        })?;
        let select_figure = |index: usize, candidate: usize| results[candidate].iter().map(|row| row[index]).collect();
        Ok(std::array::from_fn(|index| [0, 1].map(|candidate| select_figure(index, candidate))))
    }
}

pub fn benchmark_model(options: &Options, thread_count: usize, model: &Model, host: &ModelHost<'_>) -> Result<()> {
    let benchmark = Benchmark { options, thread_count, model_path: std::path::absolute(&model.path)?, host };
    ensure!(
        !benchmark.model_path.to_string_lossy().contains(','),
        "llama-bench splits a model path at commas; link to the model by another name"
    );
    let mut worker = Worker::start_without_ternel(host.host.get_loadable_variants()?)?;
    let compatibility = Compatibility::assess(host.host, Some(&mut worker), model)?;
    drop(worker);
    compatibility.describe_problem().map_or(Ok(()), |problem| Err(anyhow::Error::msg(problem)))?;

    let depths: Vec<usize> = [0].into_iter().chain(options.depth.filter(|&depth| depth > 0)).collect();
    let run_count = 2 * options.round_count * (depths.len() + 1);
    let progress = output::create_progress_bar(run_count as u64, "{bar:30} {pos}/{len} {msg}")?;
    let (mut warnings, mut tests) = (Warnings::default(), Vec::new());
    for depth in depths {
        let measure = |with_ternel| benchmark.measure_rates(depth, with_ternel);
        let [prompt, decode] =
            benchmark.collect_samples(&format!("depth {depth}"), &progress, &mut warnings, measure)?;
        tests.push(("prompt", options.prompt_token_count, depth, prompt));
        tests.push(("decode", options.decode_token_count, depth, decode));
    }
    // A speculative step evaluates the last accepted token and the draft.
    let (step_token_count, sequence_count) = (options.draft_token_count + 1, options.sequence_count);
    let shapes = [(1, 1), (1, step_token_count), (sequence_count, 1)]
        .map(|(sequence_count, tokens_per_sequence)| BatchShape { sequence_count, tokens_per_sequence });
    let mut activity = Activity::default();
    let [draft, parallel, step_costs] =
        benchmark.collect_samples("batches", &progress, &mut warnings, |with_ternel| {
            let ([single_seconds, draft_seconds, parallel_seconds], run_activity) =
                benchmark.time_batches(shapes, with_ternel)?;
            if with_ternel {
                activity = run_activity;
            }
            Ok([
                step_token_count as f64 / draft_seconds,
                sequence_count as f64 / parallel_seconds,
                draft_seconds / single_seconds,
            ])
        })?;
    tests.extend([("draft", step_token_count, 0, draft), ("parallel", sequence_count, 0, parallel)]);
    progress.set_message("the share of the host's ops");
    let host_time_share = benchmark.measure_host_time_share()?;
    progress.finish_and_clear();

    let op_categories = list_op_categories(&activity, model);
    let create_row = |(test, token_count, depth, [without, with]): (_, _, _, Samples)| {
        let ratio = (!op_categories.is_empty()).then(|| Estimate::from_ratios(&with, &without));
        let (without, with) = (Estimate::from_samples(&without), Estimate::from_samples(&with));
        Row { test, token_count, depth, without, with, ratio }
    };
    let rows: Vec<_> = tests.into_iter().map(create_row).collect();
    warnings.check_stability(rows.iter().filter_map(|row| row.ratio));
    if op_categories.is_empty() {
        warnings.add("Ternel computed nothing, so any difference is noise. Either a GPU ran the model, or `ternel check` gives the reason");
    } else if activity.matmul_count == 0 {
        warnings.add("Ternel computed no ternary matmul, so expect a gain only at depth");
    }
    let [without, with] = step_costs
        .map(|costs| solve_break_even_acceptance(Estimate::from_samples(&costs).median, options.draft_token_count));
    let report = Report {
        setup: Setup::new(thread_count),
        verdict: model.describe_speedup(),
        op_categories,
        host_time_share,
        rows,
        break_even_acceptance: BreakEven { without, with },
        warnings,
    };
    output::print_report(&report, options.json, Report::write_text)
}

impl Report {
    fn write_text(&self, text: &mut TextReport) {
        let Self { setup, verdict, op_categories, break_even_acceptance, .. } = self;
        text.add_line(format_args!("{setup}. Speeds are tokens per second."));
        text.add_line("");
        text.add_row(["test", "tokens", "depth", "without Ternel", "with Ternel", "gain (range)"]);
        for Row { test, token_count, depth, without, with, ratio } in &self.rows {
            let [without, with] = [without, with].map(|rate| format!("{:.1}", rate.median));
            let ratio = ratio.map_or("-".into(), |ratio| ratio.format_ratio());
            text.add_row([test.to_string(), token_count.to_string(), depth.to_string(), without, with, ratio]);
        }
        text.add_line("");
        let [without, with] = [break_even_acceptance.without, break_even_acceptance.with]
            .map(|rate| rate.map_or("never".into(), |rate| format!("{:.0}%", 100.0 * rate)));
        text.add_line(format_args!(
            "break-even acceptance rate, excluding the cost of drafting: {with} with Ternel, {without} without"
        ));
        text.add_line(format_args!("model: {verdict}"));
        let computed = if op_categories.is_empty() { "nothing".into() } else { op_categories.join(", ") };
        text.add_line(format_args!("Ternel computed: {computed}"));
        if let Some(share) = self.host_time_share {
            text.add_line(format_args!("share of time in the host's ops: {:.2}%", 100.0 * share));
        }
        self.warnings.write_text(text);
    }
}
