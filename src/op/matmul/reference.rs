//! Scalar reference implementations, which define the exact result of every kernel and share no code with them.
//!
//! These functions are for testing. They panic if the operands' lengths do not match.

use crate::simd::Fused;
use crate::{Activation, Format};
use half::f16;

fn read_f16(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32_const()
}

fn decode_two_bit(byte: u8, index: usize) -> i8 {
    (byte >> (2 * index) & 3) as i8 - 1
}

fn decode_trits(group: &[u8], digits: u32) -> impl Iterator<Item = i8> {
    (0..digits).flat_map(move |n| group.iter().map(move |&b| (u32::from(b) * 3u32.pow(n) % 256 * 3 / 256) as i8 - 1))
}

/// Returns the scale and the unscaled weights of one block.
pub fn block(format: Format, bytes: &[u8]) -> (f32, Vec<i8>) {
    assert_eq!(bytes.len(), format.block_bytes());
    let elements = 0..format.block_length();
    match format {
        Format::Q2_0 | Format::PQ2_0 => {
            (read_f16(bytes), elements.map(|e| decode_two_bit(bytes[2 + e / 4], e % 4)).collect())
        }
        Format::Q1_0 => (read_f16(bytes), elements.map(|e| (bytes[2 + e / 8] >> (e % 8) & 1) as i8 * 2 - 1).collect()),
        Format::TQ2_0 => {
            let groups = bytes[..64].chunks(32);
            let weights =
                groups.flat_map(|group| (0..4).flat_map(move |n| group.iter().map(move |&b| decode_two_bit(b, n))));
            (read_f16(&bytes[64..]), weights.collect())
        }
        Format::TQ1_0 => {
            let weights = decode_trits(&bytes[..32], 5)
                .chain(decode_trits(&bytes[32..48], 5))
                .chain(decode_trits(&bytes[48..52], 4));
            (read_f16(&bytes[52..]), weights.collect())
        }
        Format::PTQ1_0 => {
            let weights = decode_trits(&bytes[..16], 5)
                .chain(decode_trits(&bytes[16..24], 5))
                .chain(decode_trits(&bytes[24..26], 4));
            (read_f16(&bytes[26..]), weights.collect())
        }
    }
}

fn integer_dot(weights: &[i8], values: &[u8]) -> f32 {
    weights.iter().zip(values).map(|(&w, &y)| i32::from(w) * i32::from(y as i8)).sum::<i32>() as f32
}

/// The dot product of a row of weights with a row of quantized activations.
pub fn dot(format: Format, weights: &[u8], activation: Activation, activations: &[u8]) -> f32 {
    let mut total = 0.0;
    for (index, bytes) in weights.chunks(format.block_bytes()).enumerate() {
        let (scale, weights) = block(format, bytes);
        let first_element = index * weights.len();
        total = match activation {
            Activation::Q8_0 => {
                let mut sum = 0.0;
                for (sub_block, weights) in weights.chunks(32).enumerate() {
                    let y = &activations[(first_element / 32 + sub_block) * 34..][..34];
                    sum = read_f16(y).fused(integer_dot(weights, &y[2..]), sum);
                }
                scale.fused(sum, total)
            }
            Activation::Q8_K => {
                let y = &activations[first_element / 256 * 292..][..292];
                let y_scale = f32::from_le_bytes([y[0], y[1], y[2], y[3]]);
                integer_dot(&weights, &y[4 + first_element % 256..]).fused(scale * y_scale, total)
            }
        };
    }
    total
}

/// The dot product with f32 activations, in the order of [`Engine::dot_f32`](crate::Engine::dot_f32).
pub fn dot_f32(format: Format, weights: &[u8], values: &[f32]) -> f32 {
    let mut totals = [0.0f32; 32];
    for (bytes, values) in weights.chunks(format.block_bytes()).zip(values.chunks(format.block_length())) {
        let (scale, weights) = block(format, bytes);
        for (lane, total) in totals.iter_mut().enumerate() {
            let elements = (lane..weights.len()).step_by(32);
            *total = scale.fused(elements.fold(0.0, |sum, e| f32::from(weights[e]).fused(values[e], sum)), *total);
        }
    }
    for distance in [16, 8, 4, 2, 1] {
        for lane in 0..distance {
            totals[lane] += totals[lane + distance];
        }
    }
    totals[0]
}

/// Returns whether `a` and `b` have equal bits, or are both NaN.
pub fn same(a: f32, b: f32) -> bool {
    a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
}
