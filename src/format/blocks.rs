//! ggml's blocks as structs. Each `d` of type `u16` holds the bits of an f16 scale.
//!
//! The API takes rows as bytes, at any alignment; these structs define what the bytes mean.
#![allow(missing_docs, reason = "the fields have ggml's names")]

/// 64 weights; the two bits at position 2(e mod 4) of byte e/4 hold element e, plus one.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct BlockQ2_0 {
    pub d: u16,
    pub qs: [u8; 16],
}

/// 128 weights; bit e mod 8 of byte e/8 is set for +1 and clear for -1.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct BlockQ1_0 {
    pub d: u16,
    pub qs: [u8; 16],
}

/// 256 weights in base 3, five in each byte of `qs` and four in each of `qh`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct BlockTq1_0 {
    pub qs: [u8; 48],
    pub qh: [u8; 4],
    pub d: u16,
}

/// 256 weights; in each group of 32 bytes, bits 2n and 2n+1 of byte m hold element 32n + m, plus one.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct BlockTq2_0 {
    pub qs: [u8; 64],
    pub d: u16,
}

/// 128 weights in Q2_0's order.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct BlockPq2_0 {
    pub d: u16,
    pub qs: [u8; 32],
}

/// 128 weights in TQ1_0's coding.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct BlockPtq1_0 {
    pub qs: [u8; 24],
    pub qh: [u8; 2],
    pub d: u16,
}

/// 32 activations.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct BlockQ8_0 {
    pub d: u16,
    pub qs: [i8; 32],
}

/// 256 activations. `bsums` holds the sum of each 16; Ternel writes it and never reads it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct BlockQ8K {
    pub d: f32,
    pub qs: [i8; 256],
    pub bsums: [i16; 16],
}

const _: () = {
    assert!(size_of::<BlockQ2_0>() == 18 && align_of::<BlockQ2_0>() == 2);
    assert!(size_of::<BlockQ1_0>() == 18 && size_of::<BlockPq2_0>() == 34 && size_of::<BlockTq2_0>() == 66);
    assert!(size_of::<BlockTq1_0>() == 54 && size_of::<BlockPtq1_0>() == 28);
    assert!(size_of::<BlockQ8_0>() == 34 && align_of::<BlockQ8_0>() == 2);
    assert!(size_of::<BlockQ8K>() == 292 && align_of::<BlockQ8K>() == 4);
};
