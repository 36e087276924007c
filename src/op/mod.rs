//! The ops. Each is a directory of kernels with a scalar reference, and is independent of ggml: it receives [`View`]s,
//! and adds its tasks to a [`schedule::Planner`].
#![allow(clippy::needless_range_loop, reason = "one index addresses several arrays of registers")]

pub(crate) mod attention;
mod bump;
mod data_type;
pub(crate) mod delta_net;
#[cfg(feature = "trial")]
pub(crate) mod fixture;
pub(crate) mod float_matmul;
#[cfg(feature = "trial")]
#[allow(missing_docs, reason = "it is public only for the tests")]
pub mod guarded;
pub(crate) mod layer;
mod math;
pub(crate) mod matmul;
pub(crate) mod output_scale;
pub(crate) mod schedule;
mod view;

pub(crate) use bump::{BumpAllocator, CACHE_LINE};
pub use data_type::DataType;
pub(crate) use view::{View, overlap};
