//! `ternel bench`: times a model or single ops, without and with Ternel, in interleaved rounds.

mod bandwidth;
mod ops;
mod options;
mod setup;
mod warnings;
mod whole_model;

use crate::model::{self, Model};
use crate::{host, system};
use anyhow::Result;
pub use options::Options;

pub fn run_benchmark(options: &Options) -> Result<()> {
    let (host_path, model_path) = model::classify_paths(&options.paths)?;
    let (model, host) = (model_path.map(Model::read).transpose()?, host_path.map(host::find_single_host).transpose()?);
    let variant_paths = host.as_ref().map(host::Host::get_loadable_variants).transpose()?;
    let usable_cpu_count = std::thread::available_parallelism()?.get();
    let thread_count = options.thread_count.unwrap_or_else(|| {
        sysinfo::System::physical_core_count().unwrap_or(usable_cpu_count).clamp(1, usable_cpu_count)
    });
    if thread_count == 1 {
        system::pin_to_current_cpu();
    }
    match (&model, host.as_ref().and_then(whole_model::ModelHost::find)) {
        (Some(model), Some(host)) => whole_model::benchmark_model(options, thread_count, model, &host),
        _ => ops::benchmark_ops(options, thread_count, variant_paths, model.as_ref()),
    }
}
