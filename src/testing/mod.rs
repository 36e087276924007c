//! Seeded operands, the self-test and workload shapes, for the command and for the project's tests.
//! None of it is in the shared library, and it may change in any release.
#![allow(missing_docs)]

#[cfg(feature = "cli")]
pub mod chunks;
pub mod data;
#[cfg(feature = "cli")]
pub mod internals;
pub mod selftest;
#[cfg(feature = "cli")]
pub mod workload;

pub use crate::op::guarded;
