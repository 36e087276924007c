//! Ternel inside real builds of llama.cpp. `make test` runs these, with Python's tools on the path.

mod arm;
mod artifacts;
mod attention_nodes;
mod avx512;
mod command;
#[path = "../common/mod.rs"]
mod common;
mod delta_net;
mod fallbacks;
mod gpu;
mod graphs;
mod harness;
mod install;
mod layers;
mod models;
mod numa;
mod plug_in;
mod repack;
mod robustness;
mod scaled_matmul;
mod server;
mod setup;
