//! The worker: a child process that loads a host and runs cases, so that the host's crashes and symbols stay isolated.
//!
//! benches/ik/worker.rs includes this module too, so of the command it may use only `tensor_type`.

mod api;
mod attention;
mod backend;
pub mod case;
mod ffi;
pub mod ggml;
mod graphs;
mod llama;
mod matmuls;
mod pool;
mod probe;
pub mod protocol;
mod runner;
mod weights;

use anyhow::{Context, Result};
use api::ApiRunner;
use backend::BackendRunner;
use ggml::{Ggml, TypeMapper};
use llama::Llama;
use protocol::{Activity, Candidate, HostInfo, Request};
use runner::Runner;
use serde_json::{Value, json};
use std::io::Write;
use std::path::Path;
use ternel::capi::ternel_totals;
use ternel::testing::internals::LoadedModule;

/// Returns the totals of the busiest copy of Ternel in this process.
fn get_activity() -> Option<Activity> {
    // SAFETY: `ternel_activity` has this signature in ternel.h, and its `reason` is null or a static string.
    unsafe {
        let get_totals = |module: LoadedModule| {
            ffi::find_function::<unsafe extern "C" fn() -> ternel_totals>(&module, c"ternel_activity").map(|get| get())
        };
        let totals = LoadedModule::iter_all().filter_map(get_totals).max_by_key(|totals| totals.graphs)?;
        Some(Activity {
            op_count: totals.matmuls + totals.attention_ops,
            matmul_count: totals.matmuls,
            layer_op_count: totals.layer_ops,
            fallback_reason: ffi::copy_string(totals.reason),
        })
    }
}

/// Every path in a request names a library that the user asked the command to run.
#[derive(Default)]
struct Server {
    type_mapper: Option<TypeMapper>,
    runner: Option<Box<dyn Runner>>,
    ggml: Option<&'static Ggml>,
    multiply_adds_per_pass: f64,
}

impl Server {
    fn open_candidate(&mut self, candidate: Candidate) -> Result<Value> {
        self.runner = Some(match candidate {
            Candidate::Rust => Box::new(ApiRunner::default()),
            // SAFETY: `library` is Ternel's shared library.
            Candidate::C(library) => Box::new(unsafe { ApiRunner::with_c_library(&library) }?),
            Candidate::Host(variant_paths, load_method) => {
                // SAFETY: `variant_paths` are a host's CPU libraries, and `load_method` names Ternel or its libggml.
                let ggml = unsafe { Ggml::open(&variant_paths, &load_method, self.type_mapper) }?;
                Box::new(BackendRunner::new(self.ggml.insert(Box::leak(Box::new(ggml)))))
            }
        });
        Ok(serde_json::to_value(self.ggml.map_or(&HostInfo::default(), |ggml| &ggml.info))?)
    }

    fn get_runner(&mut self) -> Result<&mut (dyn Runner + 'static)> {
        self.runner.as_deref_mut().context("no candidate is open")
    }

    fn get_ggml(&self) -> Result<&Ggml> {
        self.ggml.context("no host is open")
    }

    fn open_llama(&self, llama_library: &Path) -> Result<Llama> {
        // SAFETY: `llama_library` is the libllama of the open host.
        unsafe { Llama::open(llama_library, &self.get_ggml()?.info.library) }
    }

    fn handle_request(&mut self, request: Request) -> Result<Value> {
        Ok(match request {
            Request::Open(candidate) => self.open_candidate(candidate)?,
            Request::Load(case) => {
                self.multiply_adds_per_pass = case.count_multiply_adds();
                json!(self.get_runner()?.load_case(&case)?)
            }
            Request::Verify => json!(self.get_runner()?.verify_output()?),
            Request::Time => json!(self.get_runner()?.measure_pass_rate()? * self.multiply_adds_per_pass),
            Request::QueryRepacking => json!(self.get_runner()?.has_repacked_weights()),
            Request::Activity => json!(get_activity()),
            Request::DescribeType(id) => json!(self.get_ggml()?.describe_type(id)?),
            Request::QueryArchitecture { llama_library, architecture } => {
                json!(self.open_llama(&llama_library)?.implements_architecture(&architecture)?)
            }
            Request::TimeBatches(run) => {
                let llama = self.open_llama(&run.llama_library)?;
                if let Some(library) = &run.attached_library {
                    // SAFETY: `library` is Ternel's shared library, and `ternel_attach` has this signature in ternel.h.
                    unsafe {
                        let attach: Option<unsafe extern "C" fn() -> usize> =
                            ffi::find_function(ffi::load_permanently(library)?, c"ternel_attach");
                        attach.context("Ternel's library lacks ternel_attach")?();
                    }
                }
                json!(llama.time_batches(&run)?)
            }
        })
    }
}

/// Answers each request on stdin with one line on stdout, until stdin closes.
pub fn serve_requests(type_mapper: Option<TypeMapper>) -> Result<()> {
    let mut server = Server { type_mapper, ..Server::default() };
    for line in std::io::stdin().lines() {
        let reply = server.handle_request(serde_json::from_str(&line?)?).map_err(|error| format!("{error:#}"));
        // The leading newline ends any partial line that the host has printed.
        writeln!(std::io::stdout(), "\n{}", serde_json::to_string(&reply)?)?;
    }
    Ok(())
}
