//! A worker with which `ternel bench` times ik_llama.cpp. Its fastest ternary type substitutes for Q2_0.

#[allow(dead_code, reason = "the command uses the rest")]
#[path = "../../src/bin/ternel/tensor_type.rs"]
mod tensor_type;
#[allow(dead_code, reason = "the command uses the rest")]
#[path = "../../src/bin/ternel/worker/mod.rs"]
mod worker;

use ternel::Format;
use worker::ggml::WeightType;

const IQ2_BN_R4: u32 = 335;

fn main() -> anyhow::Result<()> {
    worker::serve_requests(Some(|format| match format {
        Format::Q2_0 => Some(WeightType { id: IQ2_BN_R4, has_foreign_layout: true }),
        Format::Q1_0 => Some(WeightType { id: format.ggml_type(), has_foreign_layout: false }),
        _ => None,
    }))
}
