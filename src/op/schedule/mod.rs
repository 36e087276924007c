//! Packs tasks into as few phases as their memory accesses allow. A barrier follows each phase.
//!
//! Tasks arrive in a valid serial order, with the byte ranges that they read and write. Each is placed in the earliest
//! phase that follows all of its dependencies. There are two kinds:
//! - A [`ParallelTask`] consists of independent chunks, as a matmul does.
//! - A [`RowTask`] processes independent rows. Dependent row tasks can be fused into one phase: a thread runs all of
//!   them on a few tokens while those are in its cache.
//!
//! There is no other fusion. A task runs the same kernel whether or not it is fused.

mod access;
mod buffer_pool;
mod fused;
mod index_error;
mod phase;
mod planner;
mod task;

pub(crate) use access::Access;
pub(crate) use buffer_pool::{BufferKind, BufferPool};
pub(crate) use phase::{ChunkCounter, Phase};
pub(crate) use planner::Planner;
pub(crate) use task::{ParallelTask, RowTask, SharedPtr, chunk_range};
