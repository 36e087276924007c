//! Runs each entry of the kernel table on its own, for the self-test and the property tests.

use super::activations::ActivationRow;
use super::config::MatmulConfig;
use super::operands::ChunkSize;
use super::partition::Partition;
use super::select::KernelSet;
use super::weights::repacked::{RepackedLayout, repack_rows};
use super::weights::{WeightLayout, WeightMatrix};
use crate::{Engine, Error, Matmul, Shape};
use std::ops::DerefMut;
use std::time::{Duration, Instant};

/// What one kernel computed.
pub struct KernelResult {
    pub name: &'static str,
    /// Whether the kernel produced every result itself. If not, it met code 3 and another kernel took over.
    pub ran_alone: bool,
    pub supports_code_3: bool,
    /// The shortest time of the rounds, on one thread.
    pub duration: Duration,
    /// `[token][row]`
    pub output: Vec<f32>,
}

/// Computes a matmul with each kernel that supports it, in each layout that the weights fit, on chunks for `thread_count` threads,
/// `round_count` times.
///
/// `weights` and `quantized` are contiguous rows. `allocate` returns a copy of some bytes, so that a test can put each
/// buffer beside a guard page.
pub fn run_each_kernel<B: DerefMut<Target = [u8]>>(
    engine: Engine,
    shape: Shape,
    (thread_count, round_count): (usize, usize),
    (weights, quantized): (&[u8], &[u8]),
    allocate: impl Fn(&[u8]) -> B,
) -> Result<Vec<KernelResult>, Error> {
    let Shape { format, activation, rows: row_count, length: row_length, tokens: token_count } = shape;
    let (plan, row_stride) = (Matmul::new(engine, shape, thread_count)?, format.row_bytes(row_length)?);
    assert!(row_count > 0 && token_count > 0 && row_length > 0 && weights.len() == row_count * row_stride);
    let mut packed = allocate(&vec![0xff; plan.prepared_bytes()]);
    plan.prepare_quantized(quantized, activation.row_bytes(row_length)?, &mut packed)?;

    let config = MatmulConfig::new(engine, format, activation, row_length)?;
    let mut layouts = vec![(config, allocate(weights))];
    for shares_scales in [false, true] {
        let Some(layout) = RepackedLayout::new(engine.isa(), format, row_length) else { break };
        let layout = RepackedLayout { shares_scales: shares_scales && layout.blocks_per_superblock() > 1, ..layout };
        let matrix = WeightMatrix { start: layouts[0].1.as_ptr(), row_stride, row_count };
        let mut copy = allocate(&vec![0xff; layout.get_matrix_bytes(row_count)]);
        assert!(copy.as_ptr().cast::<u64>().is_aligned());
        // SAFETY: `matrix` has this shape, and `copy` has the repacked size and is aligned.
        let result = unsafe { repack_rows(engine.isa(), &layout, matrix, 0..row_count, copy.as_mut_ptr()) };
        if result.is_ok() && layout.shares_scales == shares_scales {
            layouts.push((MatmulConfig { layout: WeightLayout::Repacked(layout), ..config }, copy));
        }
    }
    let mut results = Vec::new();
    for (config, weights) in layouts {
        for (kernel, entry) in KernelSet::find_supported(&config, None).iter() {
            let partition = Partition::new(&config, kernel, ChunkSize { row_count, token_count }, thread_count);
            let mut scratch = allocate(&vec![0xff; kernel.get_scratch_bytes(&config, partition.max_chunk_size())]);
            let mut output = allocate(&vec![0xff; size_of::<f32>() * row_count * token_count]);
            let floats = bytemuck::cast_slice_mut::<u8, f32>(&mut output).as_mut_ptr();
            let get_token = |index: usize| ActivationRow {
                blocks: packed[index * config.token_bytes()..].as_ptr().cast(),
                output: floats.wrapping_add(index * row_count),
            };
            let matrix = WeightMatrix { start: weights.as_ptr(), row_stride, row_count };
            let (mut ran_alone, mut duration) = (true, Duration::MAX);
            for _ in 0..round_count {
                let start = Instant::now();
                for chunk in (0..partition.chunk_count()).map(|index| partition.get_chunk(index)) {
                    // SAFETY: `kernel` supports `config`, and each buffer was allocated for this shape and partition.
                    let executed =
                        unsafe { kernel.compute_chunk(&config, matrix, chunk, get_token, scratch.as_mut_ptr()) };
                    ran_alone &= executed == kernel;
                }
                duration = duration.min(start.elapsed());
            }
            let (supports_code_3, output) = (entry.supports_code_3, bytemuck::cast_slice(&output).to_vec());
            results.push(KernelResult { name: entry.name, ran_alone, supports_code_3, duration, output });
        }
    }
    Ok(results)
}
