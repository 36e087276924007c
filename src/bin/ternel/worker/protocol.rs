//! The messages between the command and a worker. Each is one line of JSON.

use super::case::Case;
use crate::tensor_type::TensorType;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::path::PathBuf;
use ternel::{Format, reference};

/// The implementation that a worker runs cases with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Candidate {
    /// Ternel's Rust API.
    Rust,
    /// Ternel's C API, in this shared library.
    C(PathBuf),
    /// The CPU variant that ggml would select from this list.
    Host(Vec<PathBuf>, LoadMethod),
}

/// How a worker creates the host's CPU backend.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LoadMethod {
    /// With `ggml_backend_cpu_init`, which a preloaded library may interpose.
    #[serde(rename = "Directly")]
    Direct,
    /// With this copy of Ternel as the plug-in.
    PlugIn(PathBuf),
    /// With ggml's own loader, which is in this library, from the directory of the variants.
    Loader(PathBuf),
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The reply is a [`HostInfo`].
    Open(Candidate),
    /// The reply is whether the candidate supports the case.
    Load(Case),
    /// The reply is the multiply-adds per second of the loaded case.
    Time,
    /// The reply is the [`Agreement`] of the loaded case's output.
    Verify,
    /// The reply is whether the host has repacked the weights of the loaded case.
    QueryRepacking,
    /// The reply is the [`Activity`] of the copy of Ternel in the host, if there is one.
    Activity,
    /// The reply is the host's definition of this type id, if it has one.
    DescribeType(u32),
    /// The reply is whether `llama_library` implements `architecture`, or null if that cannot be determined.
    QueryArchitecture { llama_library: PathBuf, architecture: String },
    /// The reply is the seconds per decode step for each batch shape.
    TimeBatches(ModelRun),
}

#[derive(Serialize, Deserialize)]
pub struct ModelRun {
    pub llama_library: PathBuf,
    /// A copy of Ternel to attach to the host, where it cannot be preloaded.
    pub attached_library: Option<PathBuf>,
    /// Unlike a `PathBuf`, this serializes even if it is not UTF-8.
    pub model: OsString,
    pub thread_count: usize,
    /// Timed steps for each shape.
    pub step_count: usize,
    pub shapes: Vec<BatchShape>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct BatchShape {
    pub sequence_count: usize,
    pub tokens_per_sequence: usize,
}

#[derive(Default, Serialize, Deserialize)]
pub struct HostInfo {
    /// The selected CPU variant.
    pub library: PathBuf,
    pub version: Option<String>,
    /// The host's ternary formats, each with its type id.
    pub formats: Vec<(Format, u32)>,
}

impl HostInfo {
    pub fn iter_ternary_types(&self) -> impl Iterator<Item = TensorType> {
        self.formats.iter().map(|&(format, id)| TensorType { id, ..TensorType::from_format(format) })
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Activity {
    /// The ternary matmuls and attention ops that Ternel computed.
    #[serde(rename = "taken")]
    pub op_count: u64,
    #[serde(default)]
    pub matmul_count: u64,
    #[serde(default)]
    pub layer_op_count: u64,
    #[serde(rename = "reason")]
    pub fallback_reason: Option<String>,
}

/// How a result compares with the reference, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Agreement {
    Exact,
    Rounding,
    Wrong,
}

impl Agreement {
    pub fn compare(actual: f32, expected: f32, tolerance: f32) -> Self {
        if reference::same(actual, expected) {
            Self::Exact
        } else if (actual - expected).abs() < tolerance {
            Self::Rounding
        } else {
            Self::Wrong
        }
    }
}
