//! The tuning values that depend on the instruction set's register file.

use crate::Isa;
use crate::op::DataType;
use crate::simd::Simd;

/// The largest value of `max_unpacked_queries` on any ISA. It sizes the scratch.
pub(super) const MAX_UNPACKED_QUERIES: usize = 8;

pub(super) struct Tuning {
    /// Up to this many queries per GQA group use the cache directly from registers: `[float cache, quantized cache]`.
    /// More queries amortize packing it into a panel.
    max_unpacked_queries: [usize; 2],
    /// The number of those queries whose accumulators and weights fit in the registers together.
    pub unpacked_query_tile: usize,
}

pub(super) const fn get_tuning(isa: Isa) -> Tuning {
    match isa {
        // 16 registers of 8 lanes. Measured on a Zen 3.
        Isa::Portable | Isa::Avx2 | Isa::AvxVnni => Tuning { max_unpacked_queries: [4, 3], unpacked_query_tile: 3 },
        // 32 registers of 16 lanes.
        Isa::Avx512 => Tuning { max_unpacked_queries: [8, 8], unpacked_query_tile: 6 },
        // 32 registers of 4 lanes, used in pairs.
        Isa::DotProd | Isa::I8mm => Tuning { max_unpacked_queries: [8, 8], unpacked_query_tile: 4 },
    }
}

/// Whether `query_count` queries are too few to amortize packing a cache of `data_type` into a panel.
#[inline(always)]
pub(super) fn prefers_unpacked<S: Simd>(query_count: usize, data_type: DataType) -> bool {
    let limit = const { get_tuning(S::ISA).max_unpacked_queries }[usize::from(data_type.is_quantized())];
    query_count <= limit.min(MAX_UNPACKED_QUERIES)
}
