//! Checks one host, and a model against it.

use super::ops::{self, OpResult, PROMPT_TOKEN_COUNT};
use crate::compatibility::Compatibility;
use crate::host::{self, Host};
use crate::model::Model;
use crate::output::TextReport;
use crate::process::Worker;
use crate::worker::protocol::Agreement;
use crate::{convert, system};
use anyhow::{Result, bail, ensure};
use serde::Serialize;
use ternel::Format;
use ternel::testing::internals::DataType;

#[derive(Default, Serialize)]
pub struct HostReport {
    /// The library or program that was checked.
    #[serde(rename = "host")]
    path: Option<String>,
    ggml_version: Option<String>,
    /// What the user should do next.
    next_step: Option<String>,
    /// Why the check failed.
    pub problem: Option<String>,
    notes: Vec<String>,
    #[serde(rename = "formats")]
    matmuls: Vec<OpResult>,
    attention: Vec<OpResult>,
}

fn describe_activation(host: &Host) -> &'static str {
    match (host.find_backend_loader(), system::HAS_PRELOAD) {
        _ if host.is_patched() => "it has Ternel patched in already",
        (Some(_), _) if host.get_plug_in_path().exists() => "it has the plug-in already",
        (Some(_), true) => "use `ternel enable` once, or `ternel run`",
        (Some(_), false) => "use `ternel enable` once",
        (None, _) => "use `ternel run`",
    }
}

impl HostReport {
    pub fn check_host(host: &Host, model: Option<&Model>) -> Self {
        let mut report = Self { path: Some(host.main_file().display().to_string()), ..Self::default() };
        report.problem = report.run_checks(host, model).err().map(|error| format!("{error:#}"));
        report
    }

    fn run_checks(&mut self, host: &Host, model: Option<&Model>) -> Result<()> {
        self.ggml_version = host.read_ggml_version();
        self.next_step = host.is_too_old().then(|| format!("update to {} or later", host::MIN_VERSION));
        host.ensure_recent()?;
        let mut host_worker = None;
        match host {
            Host::Static { is_patched: false, .. } => bail!("Ternel cannot reach it: {}", host::STATIC_LINK_ADVICE),
            Host::Static { .. } => self.notes.push("this static build has Ternel patched in; no ops were run".into()),
            Host::Extension(_) => self.notes.push(
                "this extension exports ggml's functions; only its interpreter can load it, so no ops were run".into(),
            ),
            Host::Shared(variant_paths) => {
                let worker = host_worker.insert(Worker::start_without_ternel(variant_paths)?);
                self.path = Some(worker.host_info.library.display().to_string());
                self.ggml_version = worker.host_info.version.clone();
                self.notes.extend(host.list_gpu_backends().into_iter().map(|backend| {
                    format!("with a GPU, the {backend} backend runs the model instead of Ternel; --device none keeps it on the CPU")
                }));
                self.check_ops(&mut Worker::start_with_ternel(variant_paths)?, worker)?;
            }
        }
        if let Some(model) = model {
            self.check_model(host, host_worker.as_mut(), model)?;
        }
        self.next_step = Some(describe_activation(host).into());
        Ok(())
    }

    /// Fails unless Ternel computes every prompt-sized op, with the reference's bits.
    fn check_ops(&mut self, ternel_worker: &mut Worker, host_worker: &mut Worker) -> Result<()> {
        for format in Format::ALL {
            self.matmuls.extend(ops::check_op(&ops::create_matmul_work(format), ternel_worker, host_worker)?);
        }
        for cache_type in [DataType::F16, DataType::Q8_0] {
            self.attention.extend(ops::check_op(&ops::create_attention_work(cache_type), ternel_worker, host_worker)?);
        }
        let results = || self.matmuls.iter().chain(&self.attention);
        if results().any(|result| result.host_agreement == Agreement::Rounding) {
            self.notes.push("where the host rounds differently, it sums in another order; that is not an error".into());
        }
        let repacked_types: Vec<_> =
            results().filter(|result| result.host_repacks).map(|result| &*result.type_name).collect();
        if !repacked_types.is_empty() {
            self.notes
                .push(format!("the gains for {} are against the host's repacked kernels", repacked_types.join(", ")));
        }
        ensure!(!self.matmuls.is_empty(), "this ggml has none of the ternary types");
        for OpResult { type_name, isa, ternel_agreement, .. } in results() {
            ensure!(isa.is_some(), "Ternel leaves {type_name} to ggml: {}", ternel_worker.get_fallback_reason()?);
            ensure!(*ternel_agreement == Agreement::Exact, "with Ternel, {type_name} differs from the reference");
        }
        Ok(())
    }

    fn check_model(&mut self, host: &Host, mut worker: Option<&mut Worker>, model: &Model) -> Result<()> {
        let compatibility = Compatibility::assess(host, worker.as_deref_mut(), model)?;
        self.notes.extend(compatibility.notes.iter().cloned());
        let Some(problem) = compatibility.describe_problem() else {
            if compatibility.notes.is_empty() {
                self.notes.push("this llama.cpp has the model's architecture and tensor types".into());
            }
            return Ok(());
        };
        self.next_step =
            worker.and_then(|worker| convert::suggest_command(model, host, &worker.host_info, &compatibility));
        bail!(problem)
    }

    fn write_op_table(&self, text: &mut TextReport) {
        let prompt_header = format!("gain, {PROMPT_TOKEN_COUNT} tokens");
        text.add_line("");
        text.add_row(["op", "instructions", "results with Ternel", "without", "gain, 1 token", &prompt_header]);
        let matmuls = self.matmuls.iter().map(|result| (format!("{} matmul", result.type_name), result));
        let attention = self.attention.iter().map(|result| (format!("attention, {} cache", result.type_name), result));
        for (name, result) in matmuls.chain(attention) {
            let [with_ternel, without] =
                [result.ternel_agreement, result.host_agreement].map(|agreement| match agreement {
                    Agreement::Exact => "exact",
                    Agreement::Rounding => "round differently",
                    Agreement::Wrong => "WRONG",
                });
            let [decode, prompt] = [result.decode_ratio, result.prompt_ratio]
                .map(|ratio| ratio.map_or("-".into(), |ratio| format!("{ratio:.1}x")));
            text.add_row([&name, result.isa.unwrap_or("falls back"), with_ternel, without, &decode, &prompt]);
        }
        text.add_line("");
    }

    pub fn write_text(&self, text: &mut TextReport) {
        if let Some(path) = &self.path {
            let version = self.ggml_version.as_ref().map(|version| format!(" (ggml {version})"));
            text.add_line(format_args!("llama.cpp: {path}{}", version.unwrap_or_default()));
        }
        if !self.matmuls.is_empty() {
            self.write_op_table(text);
        }
        self.notes.iter().for_each(|note| text.add_line(format_args!("note: {note}")));
        match (&self.problem, &self.next_step) {
            (Some(problem), next_step) => {
                text.add_line(format_args!("FAILED: {problem}"));
                next_step.iter().for_each(|step| text.add_line(format_args!("next step: {step}")));
            }
            (None, Some(step)) => text.add_line(format_args!("OK: Ternel works in this llama.cpp; {step}")),
            (None, None) => {}
        }
    }
}
