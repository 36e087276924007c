//! Matmuls of ternary weights with quantized activations, and the functions on single rows of weights.
//!
//! | Module | Job |
//! |---|---|
//! | `weights` | the layouts that weights can have, and how each is decoded |
//! | `activations` | quantizing and packing activations, and the float steps of each activation format |
//! | `kernels` | one file for each kernel, and the table that lists them |
//! | `select`, `partition` | which kernel runs, and how a matmul is divided among threads |
//! | `batched`, `experts` | a graph node's matmul as tasks for the planner |
//! | `repack`, `gather` | converting a tensor to the repacked layout, and reading single rows of either layout |
//! | `api`, `engine`, `row` | the public API, and its kernels on single rows |

mod activations;
mod api;
mod batched;
mod config;
mod engine;
mod experts;
mod gather;
mod kernels;
mod operands;
mod partition;
pub mod reference;
mod repack;
mod row;
mod select;
#[cfg(feature = "trial")]
pub mod testing;
mod weights;

pub use api::{Job, MAX_THREADS, Matmul, Shape};
pub(crate) use batched::BatchedMatmul;
pub(crate) use config::{FromFloat, MatmulConfig};
pub use engine::Engine;
pub(crate) use gather::WeightGather;
pub use kernels::Kernel;
pub(crate) use repack::Repacking;
pub(crate) use row::dot::Dot;
pub(crate) use weights::WeightLayout;
pub(crate) use weights::repacked::RepackError;
