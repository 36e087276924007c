//! Fast CPU kernels for ternary weights in ggml's formats, with the same bits on every CPU, thread
//! count and batch size.
//!
//! [`Engine`] has the functions on single rows, and [`Matmul`] plans whole products.
//!
//! ```
//! use ternel::{Activation, Engine, Format};
//!
//! let engine = Engine::default();
//! let mut weights = [0; 18];
//! engine.quantize(Format::Q2_0, &[0.5; 64], &mut weights)?;
//! let mut activations = [0; 68];
//! engine.quantize_activations(Activation::Q8_0, &[127.0; 64], &mut activations)?;
//! assert_eq!(engine.dot(Format::Q2_0, &weights, Activation::Q8_0, &activations)?, 4064.0);
//! # Ok::<(), ternel::Error>(())
//! ```
#![warn(missing_docs)]

#[cfg(target_endian = "big")]
compile_error!("Ternel reads blocks as little-endian");

#[doc(hidden)]
pub mod capi;
mod codec;
mod error;
mod format;
#[doc(hidden)]
pub mod ggml;
mod integration;
mod isa;
mod op;
mod registry;
mod settings;
mod simd;
mod system;
#[cfg(feature = "trial")]
#[doc(hidden)]
pub mod testing;

pub use error::Error;
pub use format::{Activation, Format, blocks};
pub use isa::Isa;
pub use op::matmul::{Engine, Job, Kernel, MAX_THREADS, Matmul, Shape, reference};

/// This library's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
