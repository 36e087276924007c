//! Runs Ternel's ops inside ggml, through ggml's public API. docs/integration.md describes the design.
//!
//! A graph enters at `graph::compute`. Each node is lowered to tasks (`lower`), each new form of an op is compared with
//! the host on synthetic data (`validation`), and the host's threads run a graph in which Ternel's phases are custom
//! ops (`rewritten`).

pub mod abi;
#[cfg(loader)]
pub(crate) mod backend;
mod buffer_hook;
mod case;
mod comparison;
mod context;
#[cfg(loader)]
pub(crate) mod device;
pub(crate) mod dot;
mod fallback;
mod graph;
mod host;
mod lower;
mod lowered_op;
mod node;
mod patterns;
mod plan_cache;
mod policy;
mod repack;
pub(crate) mod report;
mod rewritten;
#[cfg(feature = "simulation")]
mod simulation;
mod timer;
mod types;
mod validation;
#[cfg(loader)]
pub mod variants;
#[cfg(loader)]
mod vtable;
mod workspace;

pub(crate) use graph::compute_with_cplan;
pub(crate) use host::{CheckedHost, Host};
pub(crate) use policy::{Competitor, must_reject_op};
pub(crate) use report::FallbackReason;
pub use types::get_candidate_formats;
