//! Builds blocks from integer weights and scales, with no rounding. `ternel convert` uses it.
//!
//! The element order comes from [`BlockLayout::locate`] at compile time.

use super::{BlockLayout, Format, Packing};
use half::f16;

/// The most code bytes in a block.
const MAX_CODE_BYTES: usize = 64;

/// The elements in one code byte: digit `d` holds element `first_element + d * element_stride`.
#[derive(Clone, Copy)]
struct ByteLayout {
    first_element: usize,
    element_stride: usize,
    digit_count: usize,
}

/// Inverts [`BlockLayout::locate`].
const fn describe_code_bytes(layout: BlockLayout) -> [ByteLayout; MAX_CODE_BYTES] {
    let mut bytes = [ByteLayout { first_element: 0, element_stride: 0, digit_count: 0 }; MAX_CODE_BYTES];
    let mut element = 0;
    while element < layout.length {
        let (byte_index, digit) = layout.locate(element);
        let byte = &mut bytes[byte_index];
        match digit {
            0 => byte.first_element = element,
            1 => byte.element_stride = element - byte.first_element,
            _ => {}
        }
        assert!(digit == byte.digit_count && element == byte.first_element + digit * byte.element_stride);
        byte.digit_count += 1;
        element += 1;
    }
    bytes
}

/// Consecutive code bytes whose digits lie in consecutive elements, so that one vector loop packs them.
#[derive(Clone, Copy)]
struct Segment {
    first_byte: usize,
    byte_count: usize,
    layout: ByteLayout,
}

/// Groups the code bytes into segments. Unused entries have no bytes.
const fn find_segments(layout: BlockLayout) -> [Segment; 3] {
    let bytes = describe_code_bytes(layout);
    let mut segments = [Segment { first_byte: 0, byte_count: 0, layout: bytes[0] }; 3];
    let (mut byte_index, mut segment_index) = (0, 0);
    while byte_index < layout.bytes - size_of::<f16>() {
        let Segment { byte_count, layout: first, .. } = segments[segment_index];
        let byte_stride = if first.element_stride == 1 { first.digit_count } else { 1 };
        if bytes[byte_index].first_element != first.first_element + byte_count * byte_stride {
            segment_index += 1;
            segments[segment_index] = Segment { first_byte: byte_index, byte_count: 0, layout: bytes[byte_index] };
        }
        segments[segment_index].byte_count += 1;
        byte_index += 1;
    }
    segments
}

#[inline(always)]
fn pack_segment(packing: Packing, segment: Segment, weights: &[u8], codes: &mut [u8]) {
    let ByteLayout { first_element, element_stride, digit_count } = segment.layout;
    let (weights, codes) = (&weights[first_element..], &mut codes[segment.first_byte..][..segment.byte_count]);
    if matches!(packing, Packing::Bits) {
        for (code, weights) in codes.iter_mut().zip(weights.chunks_exact(digit_count)) {
            *code = weights.iter().rev().fold(0, |code, &weight| code << 1 | u8::from(weight == 1));
        }
    } else if element_stride == 1 {
        for (code, &weights) in codes.iter_mut().zip(weights.as_chunks().0) {
            let digits = ((u32::from_le_bytes(weights) & 0x0303_0303) + 0x0101_0101) & 0x0303_0303;
            let pairs = digits | digits >> 6;
            *code = (pairs | pairs >> 12) as u8;
        }
    } else {
        // Iterating over the bytes, with the digits unrolled inside, keeps each number in a vector register.
        let weights = &weights[..(digit_count - 1) * element_stride + codes.len()];
        for (index, code) in codes.iter_mut().enumerate() {
            let get_digit = |digit: usize| {
                if digit < digit_count { weights[digit * element_stride + index].wrapping_add(1) } else { 0 }
            };
            *code = if matches!(packing, Packing::Trits { .. }) {
                let number = (0..5).fold(0u8, |number, digit| number.wrapping_mul(3).wrapping_add(get_digit(digit)));
                // The number is stored as a fraction of 256, rounded up.
                (u16::from(number) << 8).div_ceil(243) as u8
            } else {
                (0..4).fold(0, |code, digit| code | get_digit(digit) << (2 * digit))
            };
        }
    }
}

type Packer = fn(&[u8], &[f16], &mut [u8]);

/// `INDEX` selects the format in [`Format::ALL`], which makes every loop bound a constant.
fn pack_blocks<const INDEX: usize>(weights: &[u8], scales: &[f16], blocks: &mut [u8]) {
    let layout = const { Format::ALL[INDEX].layout() };
    let [first, second, third] = const { find_segments(Format::ALL[INDEX].layout()) };
    let inputs = weights.chunks_exact(layout.length).zip(scales);
    for (block, (weights, scale)) in blocks.chunks_exact_mut(layout.bytes).zip(inputs) {
        block[layout.scale_offset..][..size_of::<f16>()].copy_from_slice(&scale.to_le_bytes());
        let codes = &mut block[layout.codes_offset..];
        pack_segment(layout.packing, first, weights, codes);
        pack_segment(layout.packing, second, weights, codes);
        pack_segment(layout.packing, third, weights, codes);
    }
}

#[doc(hidden)]
impl Format {
    /// Iterates over the scales of `blocks`, with their bits unchanged.
    pub fn iter_scales(self, blocks: &[u8]) -> impl Iterator<Item = f16> {
        let BlockLayout { bytes, scale_offset, .. } = self.layout();
        blocks.chunks_exact(bytes).map(move |block| f16::from_le_bytes([block[scale_offset], block[scale_offset + 1]]))
    }

    /// Writes one block for each of `scales`; the inverse of `Engine::unpack` and [`Self::iter_scales`].
    ///
    /// A weight that the format cannot represent gives an unspecified block. Panics if the lengths do not match.
    pub fn pack_blocks(self, weights: &[i8], scales: &[f16], blocks: &mut [u8]) {
        assert_eq!(weights.len(), scales.len() * self.block_length());
        assert_eq!(blocks.len(), scales.len() * self.block_bytes());
        let packers: [Packer; Self::ALL.len()] = [
            pack_blocks::<0>,
            pack_blocks::<1>,
            pack_blocks::<2>,
            pack_blocks::<3>,
            pack_blocks::<4>,
            pack_blocks::<5>,
        ];
        packers[self as usize](bytemuck::cast_slice(weights), scales, blocks);
    }
}
