//! Runs one op in a host, without and with Ternel, and compares both results with the reference.

use crate::measure::{Estimate, run_interleaved};
use crate::process::Worker;
use crate::worker::case::{Case, Work};
use crate::worker::protocol::Agreement;
use anyhow::Result;
use serde::Serialize;
use ternel::testing::data::Distribution;
use ternel::testing::internals::DataType;
use ternel::testing::workload::{Heads, Matrix};
use ternel::{Engine, Format};

pub const PROMPT_TOKEN_COUNT: usize = 64;
const ROUND_COUNT: usize = 3;

#[derive(Serialize)]
pub struct OpResult {
    /// The type of the weights, or of the KV cache.
    #[serde(rename = "format")]
    pub type_name: String,
    /// `None` if the prompt fell back to ggml.
    #[serde(rename = "tier")]
    pub isa: Option<&'static str>,
    #[serde(rename = "bits")]
    pub ternel_agreement: Agreement,
    #[serde(rename = "host_bits")]
    pub host_agreement: Agreement,
    /// Whether the host without Ternel repacks these weights, and so runs its kernel for that layout.
    pub host_repacks: bool,
    /// Ternel's speed over the host's. `None` if the op fell back to ggml.
    pub decode_ratio: Option<f64>,
    pub prompt_ratio: Option<f64>,
}

pub fn create_matmul_work(format: Format) -> Work {
    let matrices = vec![Matrix { rows: 1024, length: 2048, experts: None }];
    Work::Matmuls { format, distribution: Distribution::Ternary, matrices }
}

pub fn create_attention_work(cache_type: DataType) -> Work {
    Work::Attention { cache_type, heads: Heads { query: 8, kv: 2, size: 128 }, cell_count: 512 }
}

/// Returns `None` if the host lacks the type.
pub fn check_op(work: &Work, ternel_worker: &mut Worker, host_worker: &mut Worker) -> Result<Option<OpResult>> {
    let (mut ternel_agreement, mut host_agreement, mut ratios) = (Agreement::Exact, Agreement::Exact, [None; 2]);
    let cases = [1, PROMPT_TOKEN_COUNT].map(|token_count| Case::single_threaded(work.clone(), token_count));
    for (case, ratio) in cases.iter().zip(&mut ratios) {
        if !(host_worker.load_case(case)? && ternel_worker.load_case(case)?) {
            return Ok(None);
        }
        let previous_op_count = ternel_worker.get_activity()?.op_count;
        host_agreement = host_agreement.max(host_worker.verify_output()?);
        let agreement = ternel_worker.verify_output()?;
        let is_handled = ternel_worker.get_activity()?.op_count > previous_op_count;
        if is_handled {
            let workers = &mut [&mut *ternel_worker, &mut *host_worker];
            let rates = run_interleaved(workers, ROUND_COUNT, |worker, _| worker.measure_rate())?;
            *ratio = Some(Estimate::from_ratios(&rates[0], &rates[1]).median);
        }
        // On some ISAs a single token falls back by design, and then the result is the host's.
        if is_handled || case.token_count > 1 {
            ternel_agreement = ternel_agreement.max(agreement);
        }
    }
    let [decode_ratio, prompt_ratio] = ratios;
    let (type_name, isa) = (cases[0].type_name(), prompt_ratio.map(|_| Engine::default().isa().name()));
    let host_repacks = host_worker.has_repacked_weights()?;
    Ok(Some(OpResult { type_name, isa, ternel_agreement, host_agreement, host_repacks, decode_ratio, prompt_ratio }))
}
