//! One descriptor for each ggml type that Ternel reads or writes.

use super::blocks::{BlockPq2_0, BlockPtq1_0, BlockQ1_0, BlockQ2_0, BlockQ8_0, BlockQ8K, BlockTq1_0, BlockTq2_0};

/// The properties of a type that ggml's `type_traits` table lists.
#[derive(Clone, Copy)]
pub(crate) struct TypeDescriptor {
    /// ggml's type name, in upper case.
    pub name: &'static str,
    /// The value in `enum ggml_type` and in GGUF files.
    pub type_id: u32,
    /// Elements in one block: ggml's `blck_size`.
    pub block_length: usize,
    /// Bytes in one block: ggml's `type_size`.
    pub block_bytes: usize,
}

macro_rules! descriptors {
    ($($name:ident: $type_id:literal, $block_length:literal, $block_bytes:expr;)*) => {$(
        pub(crate) const $name: TypeDescriptor = TypeDescriptor {
            name: stringify!($name),
            type_id: $type_id,
            block_length: $block_length,
            block_bytes: $block_bytes,
        };
    )*};
}

descriptors! {
    // name: type_id, block_length, block_bytes
    F32: 0, 1, 4;
    F16: 1, 1, 2;
    Q4_0: 2, 32, 18;
    Q8_0: 8, 32, size_of::<BlockQ8_0>();
    Q8_K: 15, 256, size_of::<BlockQ8K>();
    BF16: 30, 1, 2;
    TQ1_0: 34, 256, size_of::<BlockTq1_0>();
    TQ2_0: 35, 256, size_of::<BlockTq2_0>();
    Q1_0: 41, 128, size_of::<BlockQ1_0>();
    Q2_0: 42, 64, size_of::<BlockQ2_0>();
    PQ2_0: 142, 128, size_of::<BlockPq2_0>();
    PTQ1_0: 143, 128, size_of::<BlockPtq1_0>();
}
