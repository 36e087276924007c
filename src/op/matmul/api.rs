//! Whole matmuls, on the caller's threads and in the caller's memory.

use super::activations::ActivationRow;
use super::config::MatmulConfig;
use super::kernels::Kernel;
use super::operands::ChunkSize;
use super::partition::Partition;
use super::select::KernelSet;
use super::weights::WeightMatrix;
use crate::error::{Result, check_capacity, check_strided_buffer, checked_size, count_blocks};
use crate::op::schedule::ChunkCounter;
use crate::{Activation, Engine, Error, Format};
use std::marker::PhantomData;

/// The most threads that a plan can be made for.
pub const MAX_THREADS: usize = 4096;

/// The matmul `out[token][row] = dot(weights[row], activations[token])`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The format of the weights.
    pub format: Format,
    /// The format that the activations are quantized to; one of [`Format::activations`].
    pub activation: Activation,
    /// The number of weight rows.
    pub rows: usize,
    /// The number of weights in a row, and of values in a token. It must be a multiple of both block lengths.
    pub length: usize,
    /// The number of activation rows.
    pub tokens: usize,
}

/// The plan for one shape on some number of threads. It owns no memory and is cheap to create.
#[derive(Clone, Copy, Debug)]
pub struct Matmul {
    config: MatmulConfig,
    row_count: usize,
    token_count: usize,
    thread_count: usize,
    /// `None` for an empty matmul.
    partition: Option<Partition>,
    scratch_bytes: usize,
}

impl Matmul {
    /// Plans `shape`. `threads` guides how the work is divided; any number of threads may then run it.
    pub fn new(engine: Engine, shape: Shape, threads: usize) -> Result<Self> {
        let Shape { format, activation, rows: row_count, length: row_length, tokens: token_count } = shape;
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::OutOfRange { what: "threads", value: threads, low: 1, high: MAX_THREADS });
        }
        let config = MatmulConfig::new(engine, format, activation, row_length)?;
        checked_size("weights", row_count, format.row_bytes(row_length)?)?;
        checked_size("prepared", token_count, config.token_bytes())?;
        checked_size("out", checked_size("out", row_count, token_count)?, size_of::<f32>())?;
        let kernels = KernelSet::find_supported(&config, None);
        Ok(Self::plan(config, kernels, ChunkSize { row_count, token_count }, threads))
    }

    /// The same matmul with the kernels of one family, whatever their estimated cost. Where the ISA has no such
    /// kernel, the choice stays as it was. Weights with code 3 fall back from [`Kernel::Table`].
    pub fn with_kernel(self, kernel: Kernel) -> Self {
        let kernels = KernelSet::find_supported(&self.config, Some(kernel));
        let size = ChunkSize { row_count: self.row_count, token_count: self.token_count };
        Self::plan(self.config, kernels, size, self.thread_count)
    }

    /// Every kernel in `kernels` must support `config`.
    fn plan(config: MatmulConfig, kernels: KernelSet, size: ChunkSize, thread_count: usize) -> Self {
        let ChunkSize { row_count, token_count } = size;
        let partition =
            (row_count > 0 && token_count > 0).then(|| Partition::new(&config, kernels, size, thread_count));
        let scratch_bytes = Partition::get_max_scratch_bytes(&config, kernels, size);
        Self { config, row_count, token_count, thread_count, partition, scratch_bytes }
    }

    /// Bytes of prepared activations for one token.
    pub fn token_bytes(&self) -> usize {
        self.config.token_bytes()
    }

    /// Bytes of prepared activations for all tokens, which are stored consecutively.
    pub fn prepared_bytes(&self) -> usize {
        self.token_count * self.token_bytes()
    }

    /// Bytes of scratch for each thread, at most 4 MiB.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    /// The number of chunks that the work is divided into.
    pub fn shares(&self) -> usize {
        self.partition.map_or(0, |partition| partition.chunk_count())
    }

    /// Quantizes tokens as ggml does on x86, and packs them for the kernels. They start `stride` floats apart.
    ///
    /// It processes as many tokens as `prepared` has [`token_bytes`](Self::token_bytes) for, so threads can each
    /// fill a slice. The result is valid for any plan with the same formats and length.
    pub fn prepare_f32(&self, values: &[f32], stride: usize, prepared: &mut [u8]) -> Result<()> {
        check_strided_buffer("values", values.len(), self.count_tokens(prepared)?, self.config.row_length, stride)?;
        for (token, packed) in self.iter_tokens(prepared) {
            // SAFETY: `values` has `row_length` floats from this token's start, and `packed` has `token_bytes`.
            unsafe { self.config.pack_f32(values[token * stride..].as_ptr(), packed.as_mut_ptr().cast(), None) };
        }
        Ok(())
    }

    /// As [`prepare_f32`](Self::prepare_f32), for tokens that are already quantized and start `stride` bytes apart.
    pub fn prepare_quantized(&self, blocks: &[u8], stride: usize, prepared: &mut [u8]) -> Result<()> {
        let MatmulConfig { activation, row_length, .. } = self.config;
        let row_bytes = activation.row_bytes(row_length)?;
        check_strided_buffer("blocks", blocks.len(), self.count_tokens(prepared)?, row_bytes, stride)?;
        for (token, packed) in self.iter_tokens(prepared) {
            // SAFETY: `blocks` has `row_bytes` from this token's start, and `packed` has `token_bytes`.
            unsafe {
                self.config.pack_quantized(blocks[token * stride..].as_ptr(), row_length, packed.as_mut_ptr().cast())
            };
        }
        Ok(())
    }

    /// With a row length of 0, a buffer of any size holds no token.
    fn iter_tokens<'a>(&self, prepared: &'a mut [u8]) -> impl Iterator<Item = (usize, &'a mut [u8])> + use<'a> {
        let token_count = prepared.len().checked_div(self.token_bytes()).unwrap_or(0);
        prepared.chunks_mut(self.token_bytes().max(1)).take(token_count).enumerate()
    }

    fn count_tokens(&self, prepared: &[u8]) -> Result<usize> {
        if self.token_bytes() == 0 { Ok(0) } else { count_blocks("prepared", prepared.len(), self.token_bytes()) }
    }

    /// Binds the operands. Weight rows start `weight_stride` bytes apart, and the tokens' results `out_stride`
    /// floats apart.
    pub fn job<'a>(
        &self,
        weights: &'a [u8],
        weight_stride: usize,
        prepared: &'a [u8],
        out: &'a mut [f32],
        out_stride: usize,
    ) -> Result<Job<'a>> {
        // SAFETY: the job borrows `out` exclusively for its lifetime.
        unsafe { self.raw_job(weights, weight_stride, prepared, out, out_stride) }
    }

    /// As [`job`](Self::job), for an output that other jobs write too.
    ///
    /// # Safety
    /// `out` must be valid for reads and writes for `'a`. Nothing else may access the results of a chunk while the
    /// job computes it.
    pub(crate) unsafe fn raw_job<'a>(
        &self,
        weights: &'a [u8],
        weight_stride: usize,
        prepared: &'a [u8],
        out: *mut [f32],
        out_stride: usize,
    ) -> Result<Job<'a>> {
        let row_bytes = self.config.format.row_bytes(self.config.row_length)?;
        check_strided_buffer("weights", weights.len(), self.row_count, row_bytes, weight_stride)?;
        check_capacity("prepared", prepared.len(), self.prepared_bytes())?;
        check_strided_buffer("out", out.len(), self.token_count, self.row_count, out_stride)?;
        Ok(Job {
            plan: *self,
            weights,
            weight_stride,
            prepared,
            output: out.cast(),
            output_stride: out_stride,
            next_chunk: ChunkCounter::default(),
            output_borrow: PhantomData,
        })
    }
}

/// A matmul with its operands. Threads share it, and each calls [`work`](Self::work).
pub struct Job<'a> {
    plan: Matmul,
    weights: &'a [u8],
    weight_stride: usize,
    prepared: &'a [u8],
    output: *mut f32,
    output_stride: usize,
    next_chunk: ChunkCounter,
    output_borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the job holds the only borrow of `output`, and `next_chunk` gives each chunk of it to one thread.
unsafe impl Send for Job<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Job<'_> {}

impl Job<'_> {
    /// Computes chunks until none is left. The matmul is complete when every thread's call has returned.
    ///
    /// `scratch` needs [`Matmul::scratch_bytes`], with any contents and alignment.
    pub fn work(&self, scratch: &mut [u8]) -> Result<()> {
        while self.work_once(scratch)? {}
        Ok(())
    }

    /// Computes the next chunk. Returns false if none was left.
    pub fn work_once(&self, scratch: &mut [u8]) -> Result<bool> {
        check_capacity("scratch", scratch.len(), self.plan.scratch_bytes())?;
        // SAFETY: the counter returns each index once, and `scratch` has `scratch_bytes`.
        Ok(unsafe { self.compute(self.next_chunk.claim(), scratch.as_mut_ptr()) })
    }

    /// Computes a chunk, or returns false if `chunk_index` is out of range.
    ///
    /// # Safety
    /// No other thread may compute the same chunk, and `scratch` must be valid for the plan's `scratch_bytes`.
    pub(crate) unsafe fn compute(&self, chunk_index: usize, scratch: *mut u8) -> bool {
        let Matmul { ref config, row_count, partition, .. } = self.plan;
        let Some(partition) = partition.filter(|partition| chunk_index < partition.chunk_count()) else { return false };
        let weights = WeightMatrix { start: self.weights.as_ptr(), row_stride: self.weight_stride, row_count };
        let get_token = |index: usize| ActivationRow {
            blocks: self.prepared[index * config.token_bytes()..].as_ptr().cast(),
            output: self.output.wrapping_add(index * self.output_stride),
        };
        // SAFETY: `raw_job` checked the sizes of the weights, the activations and the output.
        unsafe {
            partition.kernels.compute_chunk(config, weights, partition.get_chunk(chunk_index), get_token, scratch)
        };
        true
    }
}
