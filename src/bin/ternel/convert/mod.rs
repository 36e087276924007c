//! `ternel convert`: rewrites a model's ternary tensors in another format, losslessly.

mod interrupt;
mod rewrite;
mod transcode;

use crate::compatibility::Compatibility;
use crate::gguf::{self, Gguf};
use crate::host::{self, Host};
use crate::model::Model;
use crate::output::{self, quote_argument};
use crate::process::Worker;
use crate::tensor_type::TensorType;
use crate::worker::protocol::HostInfo;
use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::ProgressBar;
use rewrite::{Rewriter, TARGET_FORMATS, Target, is_convertible};
use std::collections::HashSet;
use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};
use ternel::Format;
use transcode::Loss;

const EXAMPLES: &str = "\
Examples:
  ternel convert model-PQ2_0.gguf model-Q2_0.gguf --to q2_0
  ternel convert model.gguf converted.gguf --for llama.cpp/build/bin";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group(clap::ArgGroup::new("target").required(true)))]
pub struct Options {
    /// The model to read, or any file of a split model
    input: PathBuf,
    /// The file to write. For a split model, -00001-of-0000N and so on are added to this name
    output: PathBuf,
    /// The output format: Q2_0, PQ2_0, PTQ1_0, TQ1_0 or TQ2_0
    #[arg(long = "to", group = "target", value_parser = parse_target_format)]
    format: Option<Format>,
    /// Choose a lossless format that this llama.cpp loads
    #[arg(long = "for", group = "target", value_name = "LLAMA_CPP")]
    host: Option<PathBuf>,
    /// Replace existing output files
    #[arg(long)]
    overwrite: bool,
    /// Allow rounding an I2_S tensor's f32 scale to f16, and report the error
    #[arg(long)]
    round_scales: bool,
}

fn parse_target_format(text: &str) -> Result<Format, &'static str> {
    let format = text.trim().parse().ok().filter(|format| TARGET_FORMATS.contains(format));
    format.ok_or("expected Q2_0, PQ2_0, PTQ1_0, TQ1_0 or TQ2_0")
}

/// Lists the targets among `types`, in order of preference.
fn list_targets(types: impl Iterator<Item = TensorType>) -> Vec<Target> {
    let mut targets: Vec<_> = types.filter_map(Target::from_tensor_type).collect();
    targets.sort_by_key(|target| TARGET_FORMATS.iter().position(|&format| format == target.format));
    targets
}

/// Whether the only obstacle is types that a conversion removes.
fn is_fixable(compatibility: &Compatibility) -> bool {
    compatibility.missing_feature.is_none() && compatibility.missing_types.iter().copied().all(is_convertible)
}

/// Returns the command that makes `model` loadable in `host`, if a conversion can.
pub fn suggest_command(model: &Model, host: &Host, info: &HostInfo, compatibility: &Compatibility) -> Option<String> {
    (is_fixable(compatibility) && !list_targets(info.iter_ternary_types()).is_empty()).then(|| {
        let mut name = gguf::get_model_name(&model.path).to_owned();
        name.push("-converted.gguf");
        let [input, output, host] = [&*model.path, &model.path.with_file_name(name), host.path()].map(quote_argument);
        format!("ternel convert {input} {output} --for {host}")
    })
}

/// Lists the targets that the host at `host_path` loads. It fails if a conversion would not help.
fn list_host_targets(host_path: &Path, gguf: &Gguf) -> Result<Vec<Target>> {
    let host = host::find_single_host(host_path)?;
    let mut worker = Worker::start_without_ternel(host.get_loadable_variants()?)?;
    let compatibility = Compatibility::assess(&host, Some(&mut worker), &Model::summarize(gguf))?;
    compatibility.notes.iter().for_each(output::log_line);
    match compatibility.describe_problem() {
        None => bail!("this llama.cpp loads the model as it is; to change its format anyway, use --to"),
        Some(problem) => ensure!(is_fixable(&compatibility), problem),
    }
    let targets = list_targets(worker.host_info.iter_ternary_types());
    ensure!(!targets.is_empty(), "this llama.cpp has none of the ternary formats");
    Ok(targets)
}

/// Returns the path of each output file. It fails if one is an input, or exists and must not be replaced.
fn list_output_paths(options: &Options, gguf: &Gguf) -> Result<Vec<PathBuf>> {
    let shard_count = gguf.shards.len() as u64;
    ensure!(!options.output.is_dir(), "the output {} is a directory", options.output.display());
    let paths: Vec<PathBuf> = match shard_count {
        1 => vec![options.output.clone()],
        _ => (0..shard_count).map(|index| gguf::get_shard_path(&options.output, index, shard_count)).collect(),
    };
    let input_paths = gguf.shards.iter().map(|shard| dunce::canonicalize(&shard.path));
    let input_paths: HashSet<_> = input_paths.collect::<Result<_, _>>()?;
    for path in paths.iter().filter(|path| path.symlink_metadata().is_ok()) {
        let is_input = dunce::canonicalize(path).is_ok_and(|path| input_paths.contains(&path));
        ensure!(!is_input, "the output {} is the input; choose another name", path.display());
        ensure!(path.is_file(), "the output {} exists and is not a regular file", path.display());
        ensure!(options.overwrite, "the output {} exists; --overwrite replaces it", path.display());
    }
    Ok(paths)
}

struct Conversion<'a> {
    options: &'a Options,
    gguf: &'a Gguf,
    output_paths: Vec<PathBuf>,
    progress: ProgressBar,
}

impl Conversion<'_> {
    /// Checks the shapes, which needs no tensor data, and restarts the progress bar.
    fn start_pass(&self, action: &str, target: Target) -> Result<Rewriter<'_>> {
        self.gguf.iter_tensors().try_for_each(|tensor| target.check_row_length(tensor))?;
        self.progress.reset();
        self.progress.set_message(format!("{action} {}", target.format));
        Ok(Rewriter::new(target, self.options.round_scales, &self.progress))
    }

    fn is_lossless(&self, target: Target) -> Result<bool> {
        let result = (self.start_pass("trying", target))
            .and_then(|mut rewriter| self.gguf.shards.iter().try_for_each(|shard| rewriter.check_shard(shard)));
        result.map(|()| true).or_else(|error| if error.is::<Loss>() { Ok(false) } else { Err(error) })
    }

    /// Writes every file under a temporary name, and renames them all at the end. Returns the largest scale error.
    fn write_files(&self, target: Target) -> Result<f32> {
        let (mut rewriter, mut temporary_paths) = (self.start_pass("writing", target)?, Vec::new());
        for (shard, path) in self.gguf.shards.iter().zip(&self.output_paths) {
            let mut write_file = || {
                let directory = std::path::absolute(path)?.with_file_name("");
                // Unlike `tempfile_in`, this gives the file the default permissions.
                let file = tempfile::Builder::new()
                    .prefix(".ternel-partial-")
                    .make_in(directory, |path| File::create_new(path))?;
                rewriter.rewrite_shard(shard, &mut BufWriter::with_capacity(1 << 20, file.as_file()))?;
                // Some file systems report a full disk only here.
                file.as_file().sync_all()?;
                anyhow::Ok(file.into_temp_path())
            };
            temporary_paths.push(write_file().map_err(|error| {
                if error.is::<Loss>() { error } else { error.context(format!("cannot write {}", path.display())) }
            })?);
        }
        interrupt::ensure_not_interrupted()?;
        for (index, (temporary, path)) in temporary_paths.into_iter().zip(&self.output_paths).enumerate() {
            let result =
                if self.options.overwrite { temporary.persist(path) } else { temporary.persist_noclobber(path) };
            if let Err(failure) = result {
                self.output_paths[..index].iter().for_each(|renamed| _ = std::fs::remove_file(renamed));
                return Err(failure.error).with_context(|| format!("cannot write {}", path.display()));
            }
        }
        Ok(rewriter.max_scale_error)
    }

    /// Writes the first of `targets` that is lossless. If none is, the error lists the formats that would be.
    fn write_first_lossless(&self, targets: &[Target]) -> Result<(Target, f32)> {
        let mut first_loss = None;
        for &target in targets {
            match self.write_files(target) {
                Err(error) if error.is::<Loss>() => first_loss = first_loss.or(Some(error)),
                result => return Ok((target, result?)),
            }
        }
        let mut alternatives = Vec::new();
        for target in list_targets(TARGET_FORMATS.into_iter().map(TensorType::from_format)) {
            let is_untried = targets.iter().all(|tried| tried.tensor_type != target.tensor_type);
            if is_untried
                && self.gguf.iter_tensors().any(|tensor| target.changes_tensor(tensor))
                && self.is_lossless(target)?
            {
                alternatives.push(target.format.name());
            }
        }
        let advice = match (alternatives.join(", "), &self.options.host) {
            (names, _) if names.is_empty() => "No other format is lossless for this model".into(),
            (names, None) => format!("Lossless formats for this model: {names}"),
            (names, Some(_)) => format!("This llama.cpp lacks the formats that are lossless for this model: {names}"),
        };
        Err(anyhow!("{:#}. {advice}", first_loss.context("there is no target format")?))
    }
}

pub fn convert_model(options: &Options) -> Result<()> {
    let (gguf, input) = (Gguf::read(&options.input)?, options.input.display());
    let output_paths = list_output_paths(options, &gguf)?;
    let has_ternary_tensors = gguf.iter_tensors().any(|tensor| is_convertible(tensor.tensor_type));
    ensure!(has_ternary_tensors, "{input} has no tensor in Q2_0, PQ2_0, PTQ1_0, TQ1_0, TQ2_0 or I2_S");
    let targets = match &options.host {
        Some(host_path) => list_host_targets(host_path, &gguf)?,
        None => list_targets(options.format.into_iter().map(TensorType::from_format)),
    };
    interrupt::install_handlers();
    let input_bytes = gguf.shards.iter().map(|shard| shard.header.file_bytes).sum();
    let progress = output::create_progress_bar(input_bytes, "{bar:30} {bytes}/{total_bytes} {eta} {msg}")?;
    let conversion = Conversion { options, gguf: &gguf, output_paths, progress };
    let result = conversion.write_first_lossless(&targets);
    conversion.progress.finish_and_clear();
    let (target, max_scale_error) = result?;
    let tensor_count = gguf.iter_tensors().filter(|tensor| target.changes_tensor(tensor)).count();
    let other_files =
        if gguf.shards.len() > 1 { format!(" (the first of {} files)", gguf.shards.len()) } else { String::new() };
    let accuracy = match max_scale_error {
        0.0 => "Every weight has the same value.".into(),
        error => format!("Scales were rounded to f16, with a relative error of at most {error:.1e}."),
    };
    output::print_line(format_args!(
        "Wrote {}{other_files}, with {tensor_count} tensors converted to {}. {accuracy}",
        conversion.output_paths[0].display(),
        target.tensor_type
    ))
}
