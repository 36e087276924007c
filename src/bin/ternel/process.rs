//! Starts a worker process, and sends it requests.

use crate::tensor_type::TensorType;
use crate::worker::case::Case;
use crate::worker::protocol::{Activity, Agreement, Candidate, HostInfo, LoadMethod, ModelRun, Request};
use crate::{host, library, system};
use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::thread::JoinHandle;
use std::time::Duration;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// A worker process. It is suspended between requests.
pub struct Worker {
    child: Child,
    request_writer: PipeWriter,
    /// Held open, so that a write to a dead worker does not raise SIGPIPE.
    _request_reader: PipeReader,
    reply_lines: Receiver<String>,
    /// Collects the worker's stderr. `None` once the worker has been terminated.
    stderr_thread: Option<JoinHandle<String>>,
    /// The longest wait for a reply.
    pub timeout: Duration,
    pub host_info: HostInfo,
}

impl Worker {
    /// Starts a host with Ternel turned off, even if the host has the plug-in or the patch.
    pub fn start_without_ternel(variant_paths: &[PathBuf]) -> Result<Self> {
        let candidate = Candidate::Host(variant_paths.into(), LoadMethod::Direct);
        Self::start_program(&std::env::current_exe()?, candidate, |command| {
            command.env("TERNEL_USE", "none");
            Ok(())
        })
    }

    /// Starts a host with Ternel, without changing the host's directory.
    pub fn start_with_ternel(variant_paths: &[PathBuf]) -> Result<Self> {
        if !system::HAS_PRELOAD {
            return Self::start(Candidate::Host(variant_paths.into(), LoadMethod::PlugIn(library::get_path()?)));
        }
        let candidate = Candidate::Host(variant_paths.into(), LoadMethod::Direct);
        Self::start_program(&std::env::current_exe()?, candidate, library::inject_into)
    }

    pub fn start(candidate: Candidate) -> Result<Self> {
        Self::start_program(&std::env::current_exe()?, candidate, |_| Ok(()))
    }

    /// Starts `program`, which must implement the worker protocol, and opens `candidate` in it.
    pub fn start_program(
        program: &Path,
        candidate: Candidate,
        configure: impl FnOnce(&mut Command) -> Result<()>,
    ) -> Result<Self> {
        let (mut command, (request_reader, request_writer)) = (Command::new(program), std::io::pipe()?);
        command.arg("worker").env_remove("TERNEL_USE");
        command.stdin(request_reader.try_clone()?).stdout(Stdio::piped()).stderr(Stdio::piped());
        if let Candidate::Host(variant_paths, _) = &candidate {
            for directory in host::get_library_directories(variant_paths.first().context("there is no CPU variant")?) {
                system::add_library_directory(&mut command, &directory);
            }
        }
        configure(&mut command)?;
        system::configure_worker(&mut command);
        let mut child = command.spawn().with_context(|| format!("cannot start the worker {}", program.display()))?;
        let (stdout, mut stderr) = child.stdout.take().zip(child.stderr.take()).context("the worker has no pipes")?;
        let (sender, reply_lines) = channel();
        std::thread::spawn(move || {
            let mut lines = BufReader::new(stdout).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into()))
        });
        let stderr_thread = std::thread::spawn(move || {
            let mut bytes = Vec::new();
            let _ = stderr.read_to_end(&mut bytes);
            String::from_utf8_lossy(&bytes).into_owned()
        });
        let mut worker = Self {
            child,
            request_writer,
            _request_reader: request_reader,
            reply_lines,
            stderr_thread: Some(stderr_thread),
            timeout: DEFAULT_TIMEOUT,
            host_info: HostInfo::default(),
        };
        worker.host_info = worker.send_request(&Request::Open(candidate))?;
        Ok(worker)
    }

    fn send_request<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        self.stderr_thread.as_ref().context("the worker has exited")?;
        writeln!(self.request_writer, "{}", serde_json::to_string(request)?)?;
        system::set_running(&self.child, true);
        // Lines that are not replies are the host's own output.
        let mut lines = std::iter::from_fn(|| self.reply_lines.recv_timeout(self.timeout).ok());
        let Some(reply) = lines.find_map(|line| serde_json::from_str::<Result<T, String>>(&line).ok()) else {
            let stderr = self.terminate();
            let assertion = stderr.lines().rfind(|line| line.contains("GGML_A")).unwrap_or("");
            bail!("the host crashed or timed out ({}). {assertion}", self.child.wait()?);
        };
        system::set_running(&self.child, false);
        reply.map_err(anyhow::Error::msg)
    }

    /// Returns whether the candidate supports `case`.
    pub fn load_case(&mut self, case: &Case) -> Result<bool> {
        self.send_request(&Request::Load(case.clone()))
    }

    /// Returns the multiply-adds per second of the loaded case.
    pub fn measure_rate(&mut self) -> Result<f64> {
        self.send_request(&Request::Time)
    }

    pub fn verify_output(&mut self) -> Result<Agreement> {
        self.send_request(&Request::Verify)
    }

    pub fn has_repacked_weights(&mut self) -> Result<bool> {
        self.send_request(&Request::QueryRepacking)
    }

    pub fn get_activity(&mut self) -> Result<Activity> {
        Ok(self.send_request::<Option<Activity>>(&Request::Activity)?.unwrap_or_default())
    }

    /// Explains why Ternel did not compute the latest op.
    pub fn get_fallback_reason(&mut self) -> Result<String> {
        let default_reason = "this build's graphs do not reach Ternel; patches/llama.cpp-ternel.patch builds it in";
        Ok(self.get_activity()?.fallback_reason.unwrap_or_else(|| default_reason.into()))
    }

    pub fn describe_type(&mut self, id: u32) -> Result<Option<TensorType>> {
        self.send_request(&Request::DescribeType(id))
    }

    /// Returns `None` if the answer cannot be determined.
    pub fn query_architecture(&mut self, llama_library: &Path, architecture: &str) -> Result<Option<bool>> {
        let (llama_library, architecture) = (llama_library.into(), architecture.into());
        self.send_request(&Request::QueryArchitecture { llama_library, architecture })
    }

    /// Returns the seconds per decode step for each shape in `run`.
    pub fn time_batches(&mut self, run: ModelRun) -> Result<Vec<f64>> {
        self.send_request(&Request::TimeBatches(run))
    }

    /// Kills the worker, and returns its stderr.
    fn terminate(&mut self) -> String {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        self.stderr_thread.take().and_then(|thread| thread.join().ok()).unwrap_or_default()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.terminate();
    }
}
