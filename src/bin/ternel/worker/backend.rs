//! Runs cases through a host's CPU backend, as llama.cpp does.

use super::case::{Case, Work};
use super::ggml::Ggml;
use super::graphs::BuiltGraphs;
use super::pool::Pool;
use super::protocol::Agreement;
use super::runner::Runner;
use super::{attention, matmuls};
use anyhow::{Context, Result};
use std::time::{Duration, Instant};

pub struct BackendRunner {
    ggml: &'static Ggml,
    /// The graphs point into `pool`, which is reallocated only while this is `None`.
    loaded: Option<(Case, BuiltGraphs)>,
    pool: Pool,
    batch_index: usize,
}

impl BackendRunner {
    pub fn new(ggml: &'static Ggml) -> Self {
        Self { ggml, loaded: None, pool: Pool::default(), batch_index: 0 }
    }
}

impl Runner for BackendRunner {
    fn load_case(&mut self, case: &Case) -> Result<bool> {
        self.loaded = None;
        // SAFETY: `backend` is a CPU backend of this ggml.
        unsafe { (self.ggml.functions.ggml_backend_cpu_set_n_threads)(self.ggml.backend, case.thread_count as i32) };
        let built = match case.work {
            Work::Matmuls { .. } => matmuls::build_graphs(self.ggml, case, &mut self.pool)?,
            Work::Attention { .. } => attention::build_graphs(self.ggml, case, &mut self.pool)?,
        };
        self.loaded = built.map(|built| (case.clone(), built));
        Ok(self.loaded.is_some())
    }

    fn run_batch(&mut self) -> Result<(usize, Duration)> {
        let (_, built) = self.loaded.as_ref().context("no case is loaded")?;
        self.batch_index += 1;
        let ((graph, pass_count), start) = (built.graphs[self.batch_index % built.graphs.len()], Instant::now());
        // SAFETY: `graph` belongs to `built`, and `self.pool` has not been reallocated since it was built.
        unsafe { built.compute_graph(graph) }?;
        Ok((pass_count, start.elapsed()))
    }

    fn has_repacked_weights(&self) -> bool {
        self.loaded.as_ref().is_some_and(|(_, built)| built.has_repacked_weights)
    }

    fn verify_output(&mut self) -> Result<Agreement> {
        self.loaded.as_ref().context("no case is loaded")?;
        self.pool.output.as_floats().fill(f32::NAN);
        self.run_batch()?;
        let (case, built) = self.loaded.as_mut().context("no case is loaded")?;
        match case.work {
            Work::Matmuls { .. } => matmuls::verify_output(built, case, &mut self.pool),
            Work::Attention { .. } => attention::verify_output(built, case, &mut self.pool),
        }
    }
}
