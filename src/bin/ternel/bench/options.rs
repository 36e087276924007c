//! The arguments of `ternel bench`.

use clap::builder::RangedU64ValueParser;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use ternel::Format;
use ternel::testing::internals::DataType;
use ternel::testing::workload::{Heads, MODELS, Matrix};

const EXAMPLES: &str = "\
Examples:
  ternel bench llama.cpp model.gguf --depth 4096 --cache q8_0
  ternel bench llama.cpp --formats q2_0 --tokens 1,512
  ternel bench llama.cpp --attention 16x8x128 --cells 16384 --caches f16,q8_0";
const WITH_A_MODEL: &str = "With a model";
const SINGLE_OPS: &str = "Single ops";

fn parse_count(range: RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// A llama.cpp (its directory, a program or its CPU library), a model, or both. With neither, time the Rust API
    #[arg(num_args = 0..=2, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Number of threads [default: one for each core]
    #[arg(long = "threads", value_name = "COUNT", value_parser = parse_count(1..=512))]
    pub thread_count: Option<usize>,
    /// Number of measurements of each candidate
    #[arg(long = "rounds", value_name = "COUNT", default_value = "3", value_parser = parse_count(1..=1000))]
    pub round_count: usize,
    /// Print the results as JSON
    #[arg(long)]
    pub json: bool,

    /// Also time prompts and decoding with this many tokens already in the context
    #[arg(long, help_heading = WITH_A_MODEL, value_name = "TOKENS", value_parser = parse_count(0..=1 << 24))]
    pub depth: Option<usize>,
    /// Number of tokens in the prompt
    #[arg(long = "prompt", help_heading = WITH_A_MODEL, value_name = "TOKENS", default_value = "128")]
    #[arg(value_parser = parse_count(1..=65536))]
    pub prompt_token_count: usize,
    /// Number of tokens to generate
    #[arg(long = "decode", help_heading = WITH_A_MODEL, value_name = "TOKENS", default_value = "32")]
    #[arg(value_parser = parse_count(1..=65536))]
    pub decode_token_count: usize,
    /// Number of draft tokens that a speculative step verifies
    #[arg(long = "draft", help_heading = WITH_A_MODEL, value_name = "TOKENS", default_value = "3")]
    #[arg(value_parser = parse_count(1..=63))]
    pub draft_token_count: usize,
    /// Number of sequences to decode in parallel
    #[arg(long = "parallel", help_heading = WITH_A_MODEL, value_name = "COUNT", default_value = "4")]
    #[arg(value_parser = parse_count(1..=64))]
    pub sequence_count: usize,
    /// KV cache type for prompts and decoding, with flash attention on: f16, bf16, q8_0 or q4_0
    #[arg(long = "cache", help_heading = WITH_A_MODEL, value_name = "TYPE")]
    pub model_cache_type: Option<DataType>,

    /// The model whose layer to time, with random weights
    #[arg(long, help_heading = SINGLE_OPS, default_value = "1.7b", ignore_case = true)]
    #[arg(value_parser = MODELS.map(|(name, _)| name))]
    pub model: String,
    /// Time these matrices instead: ROWSxLENGTH, or ROWSxLENGTHxEXPERTSxUSED
    #[arg(long, help_heading = SINGLE_OPS, value_delimiter = ',', conflicts_with = "model")]
    pub shapes: Vec<Matrix>,
    /// Weight formats [default: all that the host has]
    #[arg(long, help_heading = SINGLE_OPS, value_delimiter = ',', value_parser = |text: &str| text.trim().parse::<Format>())]
    pub formats: Vec<Format>,
    /// Time attention with these heads, in a llama.cpp: HEADSxKVHEADSxSIZE
    #[arg(long, help_heading = SINGLE_OPS, value_delimiter = ',')]
    pub attention: Vec<Heads>,
    /// Numbers of cells in the KV cache
    #[arg(long = "cells", help_heading = SINGLE_OPS, value_name = "COUNTS", value_delimiter = ',')]
    #[arg(default_value = "4096", value_parser = parse_count(1..=1 << 24))]
    pub cell_counts: Vec<usize>,
    /// KV cache types: f16, bf16, f32, q8_0 or q4_0
    #[arg(long = "caches", help_heading = SINGLE_OPS, value_name = "TYPES", value_delimiter = ',', default_value = "f16")]
    pub cache_types: Vec<DataType>,
    /// Batch sizes
    #[arg(long = "tokens", help_heading = SINGLE_OPS, value_name = "COUNTS", value_delimiter = ',')]
    #[arg(default_value = "1,4,16,128", value_parser = parse_count(1..=65536))]
    pub token_counts: Vec<usize>,
    /// Also use code 3 (the weight +2), in the formats that have it
    #[arg(long, help_heading = SINGLE_OPS)]
    pub code3: bool,
    /// Reuse one copy of the weights, instead of streaming them from memory
    #[arg(long, help_heading = SINGLE_OPS)]
    pub in_cache: bool,
    /// A further candidate: rust, c, host:PATH, plug-in:PATH, patched:PATH, or worker:PROGRAM:LIBRARY
    #[arg(long = "beside", help_heading = SINGLE_OPS, value_name = "PEER")]
    pub peers: Vec<String>,
}
