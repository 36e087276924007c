//! Kernels on a single row of weights.

pub(crate) mod convert;
pub(crate) mod dot;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(crate) mod dot_avx512;
pub(crate) mod quantize;
