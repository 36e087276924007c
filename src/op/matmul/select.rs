//! Selects the kernels for a chunk from the kernel table, and runs them.

use super::activations::ActivationRow;
use super::config::MatmulConfig;
use super::kernels::{KERNELS, Kernel, KernelEntry};
use super::operands::{Chunk, ChunkSize};
use super::weights::WeightMatrix;
use crate::op::BumpAllocator;
use std::ops::Range;

/// A set of entries of the kernel table, as one bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct KernelSet(pub u32);

impl KernelSet {
    fn filter(predicate: impl Fn(&KernelEntry) -> bool) -> Self {
        Self(KERNELS.iter().enumerate().fold(0, |bits, (index, entry)| bits | u32::from(predicate(entry)) << index))
    }

    /// The kernels that can run `config`. With a `family`, only that family's, if it has any that can.
    pub fn find_supported(config: &MatmulConfig, family: Option<Kernel>) -> Self {
        let supported = Self::filter(|entry| (entry.supports)(config));
        let in_family = supported.0 & Self::filter(|entry| Some(entry.family) == family).0;
        if in_family == 0 { supported } else { Self(in_family) }
    }

    /// Leaves out the kernels that cannot win with at most `token_count` tokens, unless they are the only ones.
    /// That spares a small batch their scratch.
    pub fn limit_to_tokens(self, token_count: usize) -> Self {
        let useful = self.0 & Self::filter(|entry| token_count >= entry.min_token_count).0;
        if useful == 0 { self } else { Self(useful) }
    }

    /// Each kernel, with the set that contains only it.
    pub fn iter(self) -> impl Iterator<Item = (Self, &'static KernelEntry)> + Clone {
        let all = KERNELS.iter().enumerate().map(|(index, entry)| (Self(1 << index), entry));
        all.filter(move |(single, _)| self.0 & single.0 != 0)
    }

    /// The cheapest kernel for a whole chunk, and its cost. The cost is infinite if none has capacity for the rows.
    fn find_cheapest(self, config: &MatmulConfig, size: ChunkSize) -> (Self, f32) {
        let candidates = self.iter().filter(|(_, entry)| size.row_count <= entry.max_row_count);
        let costs = candidates.map(|(single, entry)| (single, (entry.estimate_cost)(config, size)));
        costs.fold((Self(0), f32::INFINITY), |best, next| if next.1 < best.1 { next } else { best })
    }

    /// The one place where kernels are chosen. A kernel may take only the whole tiles of a chunk's tokens, and
    /// leave the remainder to another.
    pub fn select(self, config: &MatmulConfig, size: ChunkSize) -> Selection {
        let (kernel, cost) = self.find_cheapest(config, size);
        let mut best = Selection { kernels: [(kernel, size.token_count), (Self(0), 0)], cost };
        for (single, entry) in self.iter() {
            let remainder = size.token_count % entry.token_tile;
            if remainder != 0 && remainder != size.token_count {
                let tiled = size.token_count - remainder;
                let (_, tiled_cost) = single.find_cheapest(config, ChunkSize { token_count: tiled, ..size });
                let (other, other_cost) = self.find_cheapest(config, ChunkSize { token_count: remainder, ..size });
                if tiled_cost + other_cost < best.cost {
                    best = Selection { kernels: [(single, tiled), (other, remainder)], cost: tiled_cost + other_cost };
                }
            }
        }
        best
    }

    /// The scratch that [`Self::compute_chunk`] needs for any chunk up to `size`.
    pub fn get_scratch_bytes(self, config: &MatmulConfig, size: ChunkSize) -> usize {
        let clamp = |entry: &KernelEntry| ChunkSize { row_count: size.row_count.min(entry.max_row_count), ..size };
        let entries = Self(self.0 | Self::find_code_3_fallbacks(config).0).iter();
        let kernel_bytes = entries.map(|(_, entry)| (entry.scratch_bytes)(config, clamp(entry))).max().unwrap_or(0);
        BumpAllocator::measure(|allocator| allocator.allocate::<ActivationRow>(size.token_count)) + kernel_bytes
    }

    fn find_code_3_fallbacks(config: &MatmulConfig) -> Self {
        Self::filter(|entry| entry.supports_code_3 && (entry.supports)(config))
    }

    /// Computes `rows` of `weights` times `tokens`, where `get_token` returns a token with the output of row 0.
    /// Returns the kernels that produced the results.
    ///
    /// # Safety
    /// The operands must make a valid [`Chunk`], except that `config.row_length` may be 0. Every kernel in `self`
    /// must support `config`, and one must have capacity for `rows`. `scratch` must be valid for reads and writes
    /// of [`Self::get_scratch_bytes`].
    pub unsafe fn compute_chunk(
        self,
        config: &MatmulConfig,
        weights: WeightMatrix,
        (rows, tokens): (Range<usize>, Range<usize>),
        get_token: impl Fn(usize) -> ActivationRow,
        scratch: *mut u8,
    ) -> Self {
        let mut allocator = BumpAllocator::new(scratch);
        let (list, token_count) = (allocator.allocate::<ActivationRow>(tokens.len()), tokens.len());
        // SAFETY: `list` has capacity for `tokens`, and is written before it is read. Each output has `rows.end` floats.
        unsafe {
            for (index, token) in tokens.map(get_token).enumerate() {
                list.add(index).write(ActivationRow { output: token.output.add(rows.start), ..token });
            }
            let tokens = std::slice::from_raw_parts(list, token_count);
            if config.row_length == 0 {
                tokens.iter().for_each(|token| token.output.write_bytes(0, rows.len()));
                return Self(0);
            }
            self.run_kernels(&Chunk { config, weights, rows, tokens }, allocator.allocate(0))
        }
    }

    /// # Safety
    /// As for [`Self::compute_chunk`], with a valid `chunk` and the scratch that follows its list of tokens.
    unsafe fn run_kernels(self, chunk: &Chunk<'_>, scratch: *mut u8) -> Self {
        chunk.debug_assert_valid();
        let (mut remaining, mut executed) = (chunk.tokens, Self(0));
        for (single, token_count) in self.select(chunk.config, chunk.size()).kernels {
            let Some((_, entry)) = single.iter().next() else { break };
            let tokens = remaining.split_off(..token_count).expect("the selection divides the chunk's tokens");
            let part = Chunk { tokens, ..chunk.clone() };
            // SAFETY: `entry` supports the chunk, and `scratch` has capacity for it and for the fallbacks.
            executed.0 |= match unsafe { (entry.run)(&part, scratch) } {
                Ok(()) => single.0,
                // SAFETY: as above. Only row-major weights can hold code 3, and the fallbacks read those.
                Err(_) => unsafe { Self::find_code_3_fallbacks(chunk.config).run_kernels(&part, scratch).0 },
            };
        }
        assert!(remaining.is_empty(), "no kernel supports {:?}", chunk.config);
        executed
    }
}

/// Up to two kernels, each with the number of consecutive tokens that it computes.
pub(crate) struct Selection {
    kernels: [(KernelSet, usize); 2],
    /// The estimated cycles for each 32 columns.
    pub cost: f32,
}
