//! The data types of KV caches and float weights, and their conversion to vectors of f32.

use crate::format::descriptor::{self, TypeDescriptor};
use crate::simd::{MAX_LANES, Simd};

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
#[cfg_attr(feature = "cli", derive(serde::Serialize, serde::Deserialize))]
#[strum(ascii_case_insensitive)]
#[allow(non_camel_case_types, missing_docs, reason = "these are ggml's names")]
pub enum DataType {
    F32,
    F16,
    BF16,
    /// An f16 scale and 32 signed bytes.
    Q8_0,
    /// An f16 scale and 16 bytes. The low nibbles, minus 8, are the first 16 values, and the high nibbles the rest.
    Q4_0,
}

/// Evaluates `$body` with `$constant` as a compile-time constant equal to `$data_type`, which must be in the list.
macro_rules! with_data_type {
    ($data_type:expr, [$($name:ident),+], |$constant:ident| $body:expr) => {
        match $data_type {
            $($crate::op::DataType::$name => {
                const $constant: $crate::op::DataType = $crate::op::DataType::$name;
                $body
            })+
            #[allow(unreachable_patterns)]
            _ => unreachable!("the data type is not one that this kernel is compiled for"),
        }
    };
}
pub(super) use with_data_type;

impl DataType {
    #[inline(always)]
    const fn descriptor(self) -> TypeDescriptor {
        match self {
            Self::F32 => descriptor::F32,
            Self::F16 => descriptor::F16,
            Self::BF16 => descriptor::BF16,
            Self::Q8_0 => descriptor::Q8_0,
            Self::Q4_0 => descriptor::Q4_0,
        }
    }

    /// Returns `(block_length, block_bytes)`.
    #[inline(always)]
    pub const fn geometry(self) -> (usize, usize) {
        (self.descriptor().block_length, self.descriptor().block_bytes)
    }

    #[inline(always)]
    pub(crate) const fn is_quantized(self) -> bool {
        self.geometry().0 > 1
    }

    /// The size in bytes of `element_count` elements, rounded down to whole blocks.
    #[inline(always)]
    pub const fn bytes(self, element_count: usize) -> usize {
        element_count / self.geometry().0 * self.geometry().1
    }

    /// Loads `S::LANES` elements from `index` as f32, with zeros from `row_length` on.
    ///
    /// # Safety
    /// `self` must not be quantized, and `row` must be valid for reads of `self.bytes(row_length)` bytes.
    #[inline(always)]
    pub(super) unsafe fn load<S: Simd>(self, s: S, row: *const u8, index: usize, row_length: usize) -> S::V {
        debug_assert!(!self.is_quantized());
        let address = row.wrapping_add(self.bytes(index));
        // SAFETY: the load and the copy end at or before element `row_length` of `row`. `padded` holds `MAX_LANES`
        // elements of any float type.
        unsafe {
            if index + S::LANES <= row_length {
                return self.load_full_vector(s, address);
            }
            let mut padded = [0u8; 4 * MAX_LANES];
            padded.as_mut_ptr().copy_from_nonoverlapping(address, self.bytes(row_length.saturating_sub(index)));
            self.load_full_vector(s, padded.as_ptr())
        }
    }

    /// # Safety
    /// `self` must not be quantized, and `address` must be valid for reads of `self.bytes(S::LANES)` bytes.
    #[inline(always)]
    pub(super) unsafe fn load_full_vector<S: Simd>(self, s: S, address: *const u8) -> S::V {
        debug_assert!(!self.is_quantized());
        // SAFETY: `address` is valid for reads of `S::LANES` elements of this type.
        unsafe {
            match self {
                Self::F16 => s.load_f16(address),
                Self::BF16 => s.load_bf16(address),
                _ => s.load(address),
            }
        }
    }

    /// Loads `S::LANES` elements from `index` of a quantized block as f32, without applying its scale.
    ///
    /// # Safety
    /// `self` must be quantized, and `block` valid for reads of one block. `index` must be a multiple of `S::LANES`
    /// below 32.
    #[inline(always)]
    pub(super) unsafe fn load_unscaled<S: Simd>(self, s: S, block: *const u8, index: usize) -> S::V {
        debug_assert!(self.is_quantized() && index < self.geometry().0 && index.is_multiple_of(S::LANES));
        // SAFETY: the `S::LANES` bytes that are loaded lie within the 32 (Q8_0) or 16 (Q4_0) bytes after the scale.
        unsafe {
            if self == Self::Q8_0 {
                return s.to_float(s.load_i8_as_i32(block.add(2 + index).cast()));
            }
            let nibbles = s
                .and(s.shr32(s.load_i8_as_i32(block.add(2 + index % 16).cast()), 4 * (index / 16) as u32), s.splat(15));
            s.to_float(s.add32(nibbles, s.splat(-8i32 as u32)))
        }
    }

    /// Returns element `index` of `row`, for the reference implementations.
    #[cfg(feature = "trial")]
    pub(super) fn element(self, row: &[u8], index: usize) -> f32 {
        let (scale, value) = self.scale_and_value(row, index);
        scale * value
    }

    #[cfg(feature = "trial")]
    pub(super) fn scale_and_value(self, row: &[u8], index: usize) -> (f32, f32) {
        let block = &row[self.bytes(index)..];
        let bits = u16::from_le_bytes([block[0], block[1]]);
        let f16_value = half::f16::from_bits(bits).to_f32_const();
        match self {
            Self::F32 => (1.0, f32::from_le_bytes([block[0], block[1], block[2], block[3]])),
            Self::F16 => (1.0, f16_value),
            Self::BF16 => (1.0, f32::from_bits(u32::from(bits) << 16)),
            Self::Q8_0 => (f16_value, f32::from(block[2 + index % 32] as i8)),
            Self::Q4_0 => (f16_value, f32::from(block[2 + index % 16] >> (index % 32 / 16 * 4) & 15) - 8.0),
        }
    }
}
