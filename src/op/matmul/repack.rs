//! A tensor of weights and its repacked copy, as chunks of work that any threads can run.

use super::partition::{get_interleaved_rows, get_repacked_row_step};
use super::weights::repacked::{RepackError, RepackedLayout, repack_rows};
use super::weights::{WeightLayout, WeightMatrix};
use crate::op::View;
use crate::{Engine, Format};
use std::ops::Range;

/// About how many bytes of the source one chunk converts.
const CHUNK_BYTES: usize = 2 << 20;

/// How one contiguous tensor is repacked.
#[derive(Clone, Copy)]
pub(crate) struct Repacking {
    engine: Engine,
    layout: RepackedLayout,
    /// The row-major tensor.
    pub source: View,
}

impl Repacking {
    /// Returns `None` if the ISA has no repacked layout for this row length, if `source` is not contiguous, or if
    /// padding its rows to whole tiles would add more than a sixteenth.
    ///
    /// It first assumes that neighbouring Q2_0 blocks have equal scales, as they do in Bonsai's files.
    pub fn new(engine: Engine, format: Format, source: View) -> Option<Self> {
        let layout = RepackedLayout::new(engine.isa(), format, source.ne[0])?;
        let layout = RepackedLayout { shares_scales: layout.blocks_per_superblock() > 1, ..layout };
        let [_, row_count, ne2, _] = source.ne;
        let strides = [source.row_bytes, source.row_bytes * row_count, source.row_bytes * row_count * ne2];
        let is_contiguous = (1..4).all(|dim| source.ne[dim] == 1 || source.nb[dim] == strides[dim - 1]);
        let has_little_padding = 16 * row_count.next_multiple_of(layout.tile_rows) <= 17 * row_count;
        (is_contiguous && has_little_padding).then_some(Self { engine, layout, source })
    }

    /// Whether the ISA has a repacked layout at all.
    pub fn is_supported(engine: Engine) -> bool {
        RepackedLayout::new(engine.isa(), Format::Q1_0, Format::Q1_0.block_length()).is_some()
    }

    /// The same with a scale for each block, to retry after [`RepackError::UnequalScales`].
    pub fn with_separate_scales(self) -> Self {
        Self { layout: RepackedLayout { shares_scales: false, ..self.layout }, ..self }
    }

    fn get_matrix_bytes(&self) -> usize {
        self.layout.get_matrix_bytes(self.source.ne[1])
    }

    pub fn get_copy_bytes(&self) -> usize {
        self.get_matrix_bytes() * self.source.ne[2] * self.source.ne[3]
    }

    /// The layout and the view with which a matmul reads the copy at `copy`.
    pub fn describe_copy(&self, copy: *mut u8) -> (WeightLayout, View) {
        let (ne, matrix_bytes) = (self.source.ne, self.get_matrix_bytes());
        // Rows have no addresses of their own, so each spans its whole matrix.
        let view = View { data: copy, ne, nb: [1, 0, matrix_bytes, matrix_bytes * ne[2]], row_bytes: matrix_bytes };
        (WeightLayout::Repacked(self.layout), view)
    }

    fn get_row_step(&self, thread_count: usize) -> usize {
        get_repacked_row_step(&self.layout, self.source.ne[1], thread_count, thread_count)
    }

    fn get_chunks_per_matrix(&self, thread_count: usize) -> usize {
        let rows_per_chunk = (CHUNK_BYTES / self.source.row_bytes).max(1).next_multiple_of(self.layout.group_rows());
        self.source.ne[1].div_ceil(rows_per_chunk).next_multiple_of(thread_count)
    }

    /// A multiple of `thread_count`. Chunk `i` has rows that thread `i % thread_count` multiplies under NUMA.
    pub fn get_chunk_count(&self, thread_count: usize) -> usize {
        self.get_chunks_per_matrix(thread_count) * self.source.ne[2] * self.source.ne[3]
    }

    /// Converts one chunk, and returns the address range of the source bytes that it read.
    ///
    /// # Safety
    /// `self.source` must be valid for reads. `copy` must be aligned to 8 and valid for writes of
    /// [`Self::get_copy_bytes`]. `chunk_index` must be below the chunk count for `thread_count`, and used by this
    /// thread only.
    pub unsafe fn convert_chunk(
        &self,
        chunk_index: usize,
        thread_count: usize,
        copy: *mut u8,
    ) -> Result<Range<usize>, RepackError> {
        debug_assert!(chunk_index < self.get_chunk_count(thread_count));
        let (View { data, row_bytes, .. }, row_count) = (self.source, self.source.ne[1]);
        let (row_step, chunk_count) = (self.get_row_step(thread_count), self.get_chunks_per_matrix(thread_count));
        let matrix_index = chunk_index / chunk_count;
        let rows = get_interleaved_rows(row_count, row_step, thread_count, chunk_count, chunk_index % chunk_count);
        let start = data.wrapping_add(matrix_index * row_count * row_bytes);
        let bytes = start.addr() + rows.start * row_bytes..start.addr() + rows.end * row_bytes;
        if rows.is_empty() {
            return Ok(bytes);
        }
        // SAFETY: the matrix lies in the contiguous source and in the copy, and `rows` starts at a tile.
        unsafe {
            let matrix = WeightMatrix { start, row_stride: row_bytes, row_count };
            repack_rows(
                self.engine.isa(),
                &self.layout,
                matrix,
                rows,
                copy.add(matrix_index * self.get_matrix_bytes()),
            )?;
        }
        Ok(bytes)
    }
}
