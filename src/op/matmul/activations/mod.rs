//! Activations as the matmul kernels read them.

pub(crate) mod pack;
pub(crate) mod quantize;
pub(crate) mod scheme;

use crate::format::SUB_BLOCK_LENGTH;

/// 32 quantized activations, with what a kernel needs to accumulate their dot product.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub(crate) struct PackedActivationBlock {
    /// The values in the weight format's `packed_element_order`, so each four are one k-group.
    pub values: [i8; SUB_BLOCK_LENGTH],
    /// Minus the sum of the accumulation group's values in the group's first block, and 0 in its others.
    /// Adding it turns a dot product with codes into one with weights.
    pub zero_point_correction: i32,
    pub scale: f32,
}

/// One token: its packed activations, and where its results go.
#[derive(Clone, Copy)]
pub(crate) struct ActivationRow {
    pub blocks: *const PackedActivationBlock,
    pub output: *mut f32,
}
