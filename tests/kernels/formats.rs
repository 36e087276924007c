//! Checks the element orders against independent sources, so that an error common to the quantizer and the decoder
//! cannot go unnoticed.

use crate::data::{self, Distribution};
use crate::{assert_same, engines, rng};
use ferrox_quant::ternary as ferrox;
use ternel::{Activation, Format};

#[test]
fn hand_encoded_blocks_quantize_and_dequantize_exactly() {
    // All weights are -1 but the listed elements, which are +1. A base-3 byte is ceil(256 v / 243): a 2
    // in digit 0 gives 171, in digit 1 57, in digit 2 19, in digit 3 7 and in digit 4 3.
    type TestCase = (Format, &'static [(usize, u8)], &'static [usize]);
    let cases: [TestCase; 6] = [
        (Format::Q2_0, &[(0, 0b10), (5, 0b10_0000), (15, 0b1000_0000)], &[0, 22, 63]),
        (Format::PQ2_0, &[(1, 0b1000), (31, 0b1000_0000)], &[5, 127]),
        (Format::Q1_0, &[(0, 0b10), (9, 0b1000_0001)], &[1, 72, 79]),
        (Format::TQ2_0, &[(3, 0b1000), (32, 0b10), (63, 0b1000_0000)], &[35, 128, 255]),
        (
            Format::TQ1_0,
            &[(1, 171), (31, 3), (34, 57), (47, 3), (48, 171), (49, 19), (51, 7)],
            &[1, 159, 178, 239, 240, 249, 255],
        ),
        (Format::PTQ1_0, &[(2, 57), (15, 3), (16, 171), (21, 19), (24, 57), (25, 7)], &[18, 79, 80, 101, 122, 127]),
    ];
    for (format, bytes, positive_elements) in cases {
        let mut codes = vec![0; format.block_bytes() - 2];
        bytes.iter().for_each(|&(offset, byte)| codes[offset] = byte);
        let block = data::block(format, codes, half::f16::from_f32(0.25));
        let values: Vec<f32> =
            (0..format.block_length()).map(|e| if positive_elements.contains(&e) { 0.25 } else { -0.25 }).collect();
        for engine in engines() {
            let (mut packed, mut unpacked) = (vec![0xff; block.len()], vec![0.0; values.len()]);
            engine.quantize(format, &values, &mut packed).unwrap();
            engine.dequantize(format, &block, &mut unpacked).unwrap();
            assert_eq!((&packed, &unpacked), (&block, &values), "{format}");
        }
    }
}

#[test]
fn base_3_formats_match_ferrox_quant() {
    const LENGTH: usize = 256 * 200;
    let mut rng = rng();
    for (format, layout) in [(Format::TQ1_0, ferrox::TQ1_0), (Format::PTQ1_0, ferrox::PTQ1_0)] {
        let (row, values) =
            (data::weights(&mut rng, format, LENGTH, Distribution::Code3), data::floats(&mut rng, LENGTH));
        let mut weights = vec![0; LENGTH];
        for (block, out) in row.chunks(format.block_bytes()).zip(weights.chunks_mut(format.block_length())) {
            ferrox::unpack_trits(block, layout, out);
        }
        let ferrox_activations = ferrox_quant::quantize_activations_q8(&values);
        let block = |(scale, values): (&f32, &[i8])| {
            [&half::f16::from_f32(*scale).to_le_bytes(), bytemuck::cast_slice(values)].concat()
        };
        let quantized: Vec<u8> =
            ferrox_activations.d.iter().zip(ferrox_activations.q.chunks(32)).flat_map(block).collect();
        for engine in engines() {
            let (mut unpacked, mut floats, mut packed) = (vec![9; LENGTH], vec![9.0; LENGTH], vec![9; row.len()]);
            engine.unpack(format, &row, &mut unpacked).unwrap();
            engine.dequantize(format, &row, &mut floats).unwrap();
            engine.quantize(format, &values, &mut packed).unwrap();
            assert!(unpacked == weights && packed == ferrox::quantize_trits(&values, layout), "{engine:?} {format}");
            assert_same(&floats, &ferrox::dequant_trits(&row, layout).unwrap(), format);
            assert!(
                (engine.dot_f32(format, &row, &values).unwrap() - ferrox::dot_trits_f32(&row, layout, &values)).abs()
                    < 1e-4
            );
            // ferrox's activation scales are f32, and Q8_0 rounds them to f16, so the tolerance is wider.
            assert!(
                (engine.dot(format, &row, Activation::Q8_0, &quantized).unwrap()
                    - ferrox::dot_trits_q8(&row, layout, &ferrox_activations))
                .abs()
                    < 3e-3
            );
        }
    }
}
