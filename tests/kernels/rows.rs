//! The functions on single rows.

use crate::data::{self, Distribution};
use crate::guarded::Guarded;
use crate::{assert_same, engines, pairings, rng, step};
use ternel::{Activation, Engine, Error, Format, reference};

#[test]
fn dot_products_match_the_reference_and_stay_in_bounds_for_every_block_count() {
    let mut rng = rng();
    for (format, activation) in pairings() {
        for step_count in (0..=17).chain([17408 / step(format, activation)]) {
            let (length, at_start) = (step_count * step(format, activation), rng.bool());
            let distribution = if rng.bool() { Distribution::Extreme } else { Distribution::Code3 };
            let row = Guarded::new(&data::weights(&mut rng, format, length, distribution), at_start);
            let input = Guarded::new(&data::activations(&mut rng, activation, length, distribution), at_start);
            let values = Guarded::new(&data::floats(&mut rng, length), at_start);
            let expected =
                [reference::dot(format, &row, activation, &input), reference::dot_f32(format, &row, &values)];
            for engine in engines() {
                let actual = [
                    engine.dot(format, &row, activation, &input).unwrap(),
                    engine.dot_f32(format, &row, &values).unwrap(),
                ];
                assert_same(&actual, &expected, (engine, format, activation, length));
            }
        }
    }
}

#[test]
fn every_byte_value_unpacks_in_every_position() {
    for format in Format::ALL {
        let block = |value: usize| {
            let codes = (0..format.block_bytes() - 2).map(|index| (value + 37 * index) as u8).collect();
            data::block(format, codes, half::f16::from_bits(257 * value as u16))
        };
        let row = Guarded::new(&(0..256).flat_map(block).collect::<Vec<_>>(), false);
        let blocks: Vec<_> = row.chunks(format.block_bytes()).map(|block| reference::block(format, block)).collect();
        let weights: Vec<i8> = blocks.iter().flat_map(|(_, weights)| weights.clone()).collect();
        let floats: Vec<f32> =
            blocks.iter().flat_map(|(scale, weights)| weights.iter().map(move |&w| f32::from(w) * scale)).collect();
        for engine in engines() {
            let (mut unpacked, mut dequantized) =
                (Guarded::new(&vec![9; weights.len()], false), Guarded::new(&vec![9.0; weights.len()], false));
            engine.unpack(format, &row, &mut unpacked).unwrap();
            engine.dequantize(format, &row, &mut dequantized).unwrap();
            assert!(*unpacked == weights, "{engine:?} {format}");
            assert_same(&dequantized, &floats, (engine, format));
        }
        let scales: Vec<f32> = (0..256).map(|index| format.block_scale(&row, index).unwrap()).collect();
        assert_same(&scales, &blocks.iter().map(|block| block.0).collect::<Vec<_>>(), format);
    }
}

#[test]
fn quantize_rounds_to_nearest_with_ties_away_from_zero() {
    let mut rng = rng();
    let (values, nearest) =
        ([2.0, 1.0, 1.0f32.next_down(), 0.0, -0.0, (-1.0f32).next_up(), -1.0, -2.0], [1, 1, 0, 0, 0, 0, -1, -1]);
    for format in Format::ALL {
        for blocks in 0..=17 {
            let value_indices: Vec<usize> = (0..blocks * format.block_length())
                .map(|index| if index % 64 == 9 { 0 } else { rng.usize(..8) })
                .collect();
            let input = Guarded::new(
                &value_indices.iter().map(|&value_index| values[value_index]).collect::<Vec<f32>>(),
                false,
            );
            let weight = |&value_index: &usize| {
                if format != Format::Q1_0 {
                    nearest[value_index]
                } else if value_index < 5 {
                    1
                } else {
                    -1
                }
            };
            for engine in engines() {
                let mut row = Guarded::new(&vec![0xff; blocks * format.block_bytes()], false);
                engine.quantize(format, &input, &mut row).unwrap();
                let actual = row.chunks(format.block_bytes()).flat_map(|block| reference::block(format, block).1);
                assert!(actual.eq(value_indices.iter().map(weight)), "{engine:?} {format}");
            }
        }
    }
}

#[test]
fn activation_quantization_is_identical_on_every_isa_including_non_finite_values() {
    let mut rng = rng();
    let mut values = data::floats(&mut rng, 256 * 64);
    values[256..512].fill(1e-44);
    values[512..768].fill(0.0);
    for special in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 3e38, 1e9].repeat(8) {
        values[rng.usize(768..256 * 64)] = special;
    }
    for activation in Activation::ALL {
        let quantize = |engine: Engine| {
            let mut out = Guarded::new(&vec![0xff; activation.row_bytes(values.len()).unwrap()], false);
            engine.quantize_activations(activation, &Guarded::new(&values, false), &mut out).unwrap();
            out.to_vec()
        };
        assert!(engines().all(|engine| quantize(engine) == quantize(Engine::default())), "{activation}");
    }
    let mut ties = [0.0; 32];
    ties[..5].copy_from_slice(&[127.0, 0.5, 1.5, 2.5, -2.5]);
    let mut block = [0; 34];
    Engine::default().quantize_activations(Activation::Q8_0, &ties, &mut block).unwrap();
    assert_eq!(block[..7], [0x00, 0x3c, 127, 0, 2, 2, -2i8 as u8]);
}

#[test]
fn errors_name_the_argument_and_sizes_and_do_not_modify_the_output() {
    let engine = Engine::default();
    for format in Format::ALL {
        let (length, bytes) = (format.block_length(), format.block_bytes());
        let (mut out, mut floats) = (vec![7; bytes], vec![7.0; length]);
        let message = engine.dequantize(format, &vec![0; bytes + 1], &mut floats).unwrap_err().to_string();
        assert_eq!(message, format!("`row_bytes` ({}) is not a multiple of the block size ({bytes})", bytes + 1));
        let message = engine.dequantize(format, &vec![0; 2 * bytes], &mut floats).unwrap_err().to_string();
        assert_eq!(message, format!("`out` holds {length} elements, but {} are required", 2 * length));
        assert!(matches!(engine.quantize(format, &floats[1..], &mut out), Err(Error::PartialBlock { .. })));
        assert!(matches!(engine.dot_f32(format, &out, &floats[1..]), Err(Error::LengthMismatch { .. })));
        assert!(matches!(format.block_scale(&out, usize::MAX), Err(Error::Overflow { .. })));
        for bad in [f32::NAN, f32::NEG_INFINITY] {
            let mut values = floats.clone();
            values[length - 1] = bad;
            assert_eq!(engine.quantize(format, &values, &mut out), Err(Error::NotFinite { index: length - 1 }));
        }
        assert!(out.iter().all(|&byte| byte == 7) && floats.iter().all(|&value| value == 7.0));
        assert_eq!(format.name().to_lowercase().parse(), Ok(format));
    }
    assert!(matches!(engine.dot(Format::TQ2_0, &[], Activation::Q8_0, &[]), Err(Error::Pairing { .. })));
}

#[test]
#[should_panic(expected = "`count` elements exceed isize::MAX bytes")]
fn guarded_buffer_rejects_a_count_whose_byte_size_wraps_around() {
    Guarded::<f32>::zeroed(usize::MAX / 4 + 2, false);
}
