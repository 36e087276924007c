//! `ternel check`: tests a model, the hosts at a path, both together, or this CPU's kernels.

mod host_report;
pub mod ops;

use crate::host::{self, Host};
use crate::library;
use crate::model::{self, Model};
use crate::output::{self, TextReport};
use anyhow::Result;
use host_report::HostReport;
use serde::Serialize;
use std::path::PathBuf;
use ternel::testing::selftest;
use ternel::{Engine, Isa};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ternel check model.gguf\n  ternel check llama.cpp/build/bin model.gguf\n  ternel check"
)]
pub struct Options {
    /// A model, a llama.cpp (its directory, a program or its CPU library), or both. With neither, test this CPU
    #[arg(num_args = 0..=2, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Report {
    ok: bool,
    model: Option<Model>,
    verdict: Option<String>,
    /// The first host that failed, or else the first host. It also holds the problem of a failed self-test.
    #[serde(flatten)]
    main_host: HostReport,
    other_hosts: Vec<HostReport>,
    self_test: Vec<SelfTestResult>,
}

#[derive(Serialize)]
struct SelfTestResult {
    #[serde(rename = "tier")]
    isa: &'static str,
    /// The kernels that differ from the reference. `None` if this CPU lacks the ISA.
    failures: Option<Vec<String>>,
}

/// Returns whether every check passed.
pub fn run_check(options: &Options) -> Result<bool> {
    let (host_path, model_path) = model::classify_paths(&options.paths)?;
    let model = model_path.map(Model::read).transpose()?;
    let mut report = Report { verdict: model.as_ref().map(Model::describe_speedup), model, ..Report::default() };
    if let Some(host_path) = host_path {
        report.check_hosts(&host::find_hosts(host_path)?)?;
    } else if report.model.is_none() {
        report.run_self_test()?;
    }
    report.ok = report.main_host.problem.is_none();
    output::print_report(&report, options.json, Report::write_text)?;
    Ok(report.ok)
}

fn write_model_summary(model: &Model, text: &mut TextReport) {
    let Model { path, file_count, architecture, weight_count, types, .. } = model;
    let files = if *file_count > 1 { format!(", in {file_count} files") } else { String::new() };
    let billions = *weight_count as f64 / 1e9;
    text.add_line(format_args!("model: {} ({architecture}, {billions:.2} billion weights{files})", path.display()));
    text.add_line("");
    text.add_row(["type", "tensors", "share of weights", "Ternel multiplies it"]);
    for summary in types {
        let coverage = match summary.multiplied_tensor_count {
            0 => "no".into(),
            count if count == summary.tensor_count || summary.format.is_some() => "yes".into(),
            count => format!("yes, {count} of the tensors"),
        };
        let share = format!("{:.1}%", 100.0 * summary.weight_fraction);
        text.add_row([summary.tensor_type.to_string(), summary.tensor_count.to_string(), share, coverage]);
    }
    text.add_line("");
    text.add_line(format_args!("verdict: {}", model.describe_speedup()));
}

impl Report {
    fn check_hosts(&mut self, hosts: &[Host]) -> Result<()> {
        // A failure to provide Ternel's own library must not be reported as a host's problem.
        library::get_path()?;
        self.other_hosts = hosts.iter().map(|host| HostReport::check_host(host, self.model.as_ref())).collect();
        let main_index = self.other_hosts.iter().position(|report| report.problem.is_some()).unwrap_or(0);
        self.main_host = self.other_hosts.remove(main_index);
        Ok(())
    }

    fn run_self_test(&mut self) -> Result<()> {
        for isa in Isa::ALL {
            let failures = Engine::new(isa).ok().map(selftest::all_failures).transpose()?;
            if failures.as_ref().is_some_and(|failures| !failures.is_empty()) {
                self.main_host.problem = Some(format!("the {isa} kernels differ from the reference"));
            }
            self.self_test.push(SelfTestResult { isa: isa.name(), failures });
        }
        Ok(())
    }

    fn write_text(&self, text: &mut TextReport) {
        if let Some(model) = &self.model {
            write_model_summary(model, text);
        }
        if !self.self_test.is_empty() {
            text.add_row(["instructions", "result"]);
        }
        for SelfTestResult { isa, failures } in &self.self_test {
            match failures.as_deref() {
                None => text.add_row([isa, "not on this CPU"]),
                Some([]) => text.add_row([isa, "every kernel matches the reference"]),
                Some(failures) => text.add_row([*isa, &format!("DIFFERS: {}", failures.join(", "))]),
            }
        }
        // The main host comes last, so that the last lines give the overall result.
        for host in &self.other_hosts {
            host.write_text(text);
            text.add_line("");
        }
        self.main_host.write_text(text);
        if self.ok && !self.self_test.is_empty() {
            text.add_line("OK");
        }
    }
}
