//! The matmul kernels. Each file defines one [`KernelEntry`] for each weight layout that it reads.
//!
//! To add a kernel, write its file and list its entry in [`KERNELS`]. Selection, scratch sizes, the self-test and
//! the property tests all read that table.

mod entry;
#[cfg_attr(not(target_arch = "aarch64"), allow(dead_code))]
mod gemm_i8mm;
mod gemm_panel;
mod gemv;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
mod gemv_row_major;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
mod hybrid;
mod lut;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
mod shuffle;
mod tiling;

pub use entry::Kernel;
pub(crate) use entry::KernelEntry;

/// Every kernel. Of two with the same estimated cost, the earlier is selected.
pub(crate) static KERNELS: &[KernelEntry] = &[
    gemv_row_major::ENTRY,
    gemv::ENTRY,
    gemm_i8mm::ENTRY,
    gemm_panel::ENTRY,
    lut::ENTRY,
    hybrid::ENTRY,
    shuffle::ROW_MAJOR_ENTRY,
    shuffle::REPACKED_ENTRY,
    gemm_panel::REPACKED_ENTRY,
    lut::REPACKED_ENTRY,
    hybrid::REPACKED_ENTRY,
];
