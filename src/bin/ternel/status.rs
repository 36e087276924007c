//! `ternel status`: lists the llama.cpp builds on this machine. It only reads files, and loads none of them.

use crate::host::locations::{self, Location};
use crate::host::{self, Host, search};
use crate::output::{self, TextReport, quote_argument};
use crate::system;
use anyhow::Result;
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

/// Leaves time to print the report within two seconds.
const SEARCH_TIMEOUT: Duration = Duration::from_millis(1500);
const PROGRAM_NAMES: [&str; 6] = ["llama-server", "llama-cli", "llama-bench", "llama", "whisper-cli", "ollama"];

#[derive(clap::Args)]
pub struct Options {
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    hosts: Vec<HostStatus>,
    /// False if the search timed out.
    complete: bool,
}

#[derive(Serialize)]
struct HostStatus {
    /// An argument for `enable`, `disable`, `check` and `bench`.
    name: String,
    path: String,
    ggml_version: Option<String>,
    enabled: bool,
    /// The command that turns Ternel on. `None` if it is on, or if no command can.
    command: Option<String>,
    /// Why no command can turn Ternel on.
    problem: Option<String>,
}

/// Prefers a location's name, then the program on `PATH`, then a path relative to the working directory.
fn choose_name(host: &Host, program: Option<&str>, locations: &[Location]) -> String {
    let get_relative_path = || {
        let relative_path = host.path().strip_prefix(dunce::canonicalize(".").ok()?).ok()?;
        Some(Path::new(".").join(relative_path).display().to_string())
    };
    (locations::get_name(locations, host.path()))
        .or_else(|| program.filter(|program| !Path::new(program).exists()).map(String::from))
        .or_else(get_relative_path)
        .unwrap_or_else(|| host.path().display().to_string())
}

fn describe_host(host: &Host, program: Option<&str>, locations: &[Location]) -> HostStatus {
    let name = choose_name(host, program, locations);
    let (loads_plug_ins, is_too_old) = (host.find_backend_loader().is_some(), host.is_too_old());
    let enabled = !is_too_old && (host.is_patched() || (loads_plug_ins && host.get_plug_in_path().exists()));
    let mut sibling_programs = PROGRAM_NAMES.iter().map(|name| host.main_file().with_file_name(name));
    let run_target = match program {
        Some(program) => program.into(),
        None if name.starts_with("python:") => "python".into(),
        None => sibling_programs.find(|file| file.is_file()).map_or("PROGRAM".into(), quote_argument),
    };
    let (command, problem) = match host {
        _ if enabled => (None, None),
        _ if is_too_old => (None, Some(format!("too old; update to {} or later", host::MIN_VERSION))),
        Host::Static { .. } => (None, Some(host::STATIC_LINK_ADVICE.into())),
        _ if loads_plug_ins => (Some(format!("ternel enable {}", quote_argument(&name))), None),
        _ if system::HAS_PRELOAD => (Some(format!("ternel run {run_target}")), None),
        _ => (None, Some("it loads no plug-ins; use a release, or build it with -DGGML_BACKEND_DL=ON".into())),
    };
    let path = host.path().display().to_string();
    HostStatus { name, path, ggml_version: host.read_ggml_version(), enabled, command, problem }
}

/// Searches each root on a thread of its own, so that a huge or stalled file system hides no other host.
fn discover_hosts() -> Report {
    let deadline = Instant::now() + SEARCH_TIMEOUT;
    let locations = Arc::new(locations::list_locations());
    let (sender, receiver) = mpsc::channel();
    let directories = locations.iter().map(|location| (location.directory.clone(), location.max_depth));
    for (root, max_depth) in directories.chain([(PathBuf::from("."), search::MAX_DEPTH)]) {
        let (sender, locations) = (sender.clone(), locations.clone());
        std::thread::spawn(move || {
            let hosts =
                search::walk_directories(&root, max_depth).filter_map(|directory| directory.find_host().ok()?);
            for host in hosts.filter(|host| !search::is_archive(host.main_file())) {
                // Rank 0 is the lowest: a name from `PATH` replaces it.
                let _ = sender.send((0, describe_host(&host, None, &locations)));
            }
        });
    }
    for (index, program) in PROGRAM_NAMES.into_iter().enumerate() {
        let (sender, locations) = (sender.clone(), locations.clone());
        std::thread::spawn(move || {
            let file = dunce::canonicalize(host::find_on_path(program.as_ref())?).ok()?;
            let host = search::find_host_of_file(&file).ok()??;
            sender.send((PROGRAM_NAMES.len() - index, describe_host(&host, Some(program), &locations))).ok()
        });
    }
    drop(sender);
    let mut results = Vec::new();
    let complete = loop {
        match receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(result) => results.push(result),
            Err(error) => break error == RecvTimeoutError::Disconnected,
        }
    };
    results.sort_by_key(|(rank, _)| *rank);
    // The programs of one static build share a directory, and count as one host.
    let get_directory = |path: &Path| if path.is_file() { path.with_file_name("") } else { path.into() };
    let by_directory: BTreeMap<_, _> =
        results.into_iter().map(|(_, status)| (get_directory(status.path.as_ref()), status)).collect();
    Report { hosts: by_directory.into_values().collect(), complete }
}

pub fn print_status(options: &Options) -> Result<()> {
    output::print_report(&discover_hosts(), options.json, Report::write_text)
}

impl Report {
    fn write_text(&self, text: &mut TextReport) {
        if self.hosts.is_empty() {
            text.add_line("Found no llama.cpp. For one in another directory, run `ternel check DIRECTORY`.");
        } else {
            text.add_row(["name", "ggml", "Ternel", "to turn it on"]);
        }
        for HostStatus { name, ggml_version, enabled, command, problem, .. } in &self.hosts {
            let advice = command.as_deref().or(problem.as_deref()).unwrap_or("-");
            text.add_row([
                name.as_str(),
                ggml_version.as_deref().unwrap_or("unknown"),
                if *enabled { "on" } else { "off" },
                advice,
            ]);
        }
        if !self.complete {
            text.add_line("note: the search timed out, so the list may be incomplete; run it in a smaller directory");
        }
    }
}
