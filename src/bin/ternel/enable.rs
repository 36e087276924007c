//! `ternel enable` and `ternel disable`: add and remove the plug-in file beside a host's CPU variants.

use crate::check::ops;
use crate::host::{self, Host, search};
use crate::process::Worker;
use crate::worker::case::Case;
use crate::worker::protocol::{Agreement, Candidate, LoadMethod};
use crate::{library, output, system};
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{fs, io};
use ternel::ggml::variants::{list_in_directory, plug_in_name};
use ternel::testing::internals::DataType;

fn explain_write_error(error: io::Error, file: &Path) -> anyhow::Error {
    let cause = match error.kind() {
        // Windows locks a loaded DLL.
        _ if cfg!(windows) && file.exists() && tempfile::tempfile_in(file.with_file_name("")).is_ok() => {
            "a running program has it loaded; close that program first"
        }
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
            "the directory is read-only for this user; use a copy of it, or run as its owner"
        }
        _ => return anyhow!("cannot change {}: {error}", file.display()),
    };
    anyhow!("cannot change {}: {cause}", file.display())
}

/// Fails unless Ternel computes an op, with the reference's bits, in a backend created by `load_method`.
fn verify_plug_in(variant_paths: &[PathBuf], load_method: LoadMethod) -> Result<()> {
    let mut worker = Worker::start(Candidate::Host(variant_paths.into(), load_method))?;
    let format = worker.host_info.formats.first().map(|&(format, _)| format);
    let work = format.map_or(ops::create_attention_work(DataType::F16), ops::create_matmul_work);
    let is_loaded = worker.load_case(&Case::single_threaded(work, 2))?;
    let agreement = is_loaded.then(|| worker.verify_output()).transpose()?;
    ensure!(worker.get_activity()?.op_count > 0, "{}", worker.get_fallback_reason()?);
    ensure!(agreement == Some(Agreement::Exact), "with Ternel, the results differ from the reference");
    Ok(())
}

fn enable_host(host: &Host) -> Result<()> {
    let directory = host.get_loadable_variants()?[0].with_file_name("");
    let Some(loader) = host.find_backend_loader() else {
        let alternative = if system::HAS_PRELOAD {
            "start it with `ternel run`"
        } else {
            "build it with -DGGML_BACKEND_DL=ON, or use a release"
        };
        bail!("the llama.cpp in {} loads no plug-ins; {alternative} instead", directory.display());
    };
    let (variant_paths, plug_in, library) =
        (list_in_directory(&directory), host.get_plug_in_path(), library::get_path()?);
    let describe_failure = |problem| format!("{problem} the llama.cpp in {}, so it is unchanged", directory.display());
    verify_plug_in(&variant_paths, LoadMethod::PlugIn(library.clone()))
        .with_context(|| describe_failure("Ternel does not work in"))?;
    let (new_contents, old_contents) = (fs::read(library)?, fs::read(&plug_in).ok());
    if old_contents.as_ref() != Some(&new_contents) {
        library::write_atomically(&plug_in, &new_contents).map_err(|error| explain_write_error(error, &plug_in))?;
    }
    if let Err(cause) = verify_plug_in(&variant_paths, LoadMethod::Loader(loader)) {
        old_contents
            .map_or_else(|| fs::remove_file(&plug_in), |contents| library::write_atomically(&plug_in, &contents))
            .map_err(|error| explain_write_error(error, &plug_in))?;
        return Err(cause.context(describe_failure("the plug-in was not loaded by")));
    }
    output::print_line(format_args!(
        "Enabled: this llama.cpp now loads {}. Restart any of its programs that are running.",
        plug_in.display()
    ))
}

/// Consumes every result and logs each error, so that one failure does not stop the rest. Returns whether all succeeded.
fn log_failures(results: impl Iterator<Item = Result<()>>) -> bool {
    results.filter_map(Result::err).map(|error| output::log_line(format_args!("{error:#}"))).count() == 0
}

/// Enables every host that `argument` refers to. Returns whether all succeeded.
pub fn enable_hosts(argument: &Path) -> Result<bool> {
    Ok(log_failures(host::find_hosts(argument)?.iter().map(enable_host)))
}

fn remove_plug_in(file: &Path) -> Result<()> {
    if file.symlink_metadata().is_err() {
        return output::print_line(format_args!("Disabled already: there is no {}.", file.display()));
    }
    fs::remove_file(file).map_err(|error| explain_write_error(error, file))?;
    output::print_line(format_args!("Disabled: removed {}.", file.display()))
}

/// Removes every plug-in that `argument` refers to. Returns whether all were removed.
pub fn disable_hosts(argument: &Path) -> Result<bool> {
    // A plug-in is removed even where its host's variants are missing or broken.
    let directories = search::walk_directories(&host::resolve_argument(argument)?, search::MAX_DEPTH);
    let mut files: Vec<_> = directories.map(|directory| directory.path.join(plug_in_name())).collect();
    files.retain(|file| file.symlink_metadata().is_ok());
    match host::find_hosts(argument) {
        Ok(hosts) => files.extend(hosts.iter().map(Host::get_plug_in_path)),
        Err(error) if files.is_empty() => return Err(error),
        Err(_) => {}
    }
    files.sort();
    files.dedup();
    Ok(log_failures(files.iter().map(|file| remove_plug_in(file))))
}
