//! Dequantizes rows of weights by index, as for token embeddings. A tied embedding is read from its repacked copy, so
//! that its pages in the file do not become resident again.

use super::weights::panel::{PANEL_K_TILE, PANEL_VECTORS, Panel};
use super::weights::repacked::{RepackedLayout, TileColumns};
use super::weights::{WeightLayout, WeightMatrix};
use crate::format::SUB_BLOCK_LENGTH;
use crate::op::View;
use crate::op::layer::{Indices, add_indexed_task};
use crate::op::schedule::Planner;
use crate::{Engine, Format};
use std::mem::MaybeUninit;

/// `out[i] = dequantize(table[indices[i]])`, within each matrix.
#[derive(Clone, Copy)]
pub(crate) struct WeightGather {
    pub engine: Engine,
    pub format: Format,
    pub layout: WeightLayout,
    pub table: View,
    pub indices: Indices,
    pub out: View,
}

impl WeightGather {
    /// # Safety
    /// `table` must hold weights of `format` in `layout`, with the shape of `out` except in dimension 1. `indices`
    /// must have been made for `out`, whose rows must be aligned floats. All must be valid whenever the plan runs.
    pub unsafe fn plan(self, planner: &mut Planner) {
        let Self { engine, format, layout, table, indices, out } = self;
        debug_assert!(table.ne[0] == out.ne[0] && table.ne[2..] == out.ne[2..]);
        // SAFETY: the views are valid while the plan runs, and `add_indexed_task` checks `row` against the table.
        let dequantize_row = move |output: *mut u8, [row, i2, i3]: [usize; 3]| unsafe {
            let output = std::slice::from_raw_parts_mut(output.cast::<f32>(), out.ne[0]);
            match layout {
                WeightLayout::RowMajor => {
                    let bytes = std::slice::from_raw_parts(table.row_ptr([row, i2, i3]), table.row_bytes);
                    engine.dequantize(format, bytes, output).expect("both rows have the same length");
                }
                WeightLayout::Repacked(layout) => {
                    let matrix =
                        WeightMatrix { start: table.row_ptr([0, i2, i3]), row_stride: 0, row_count: table.ne[1] };
                    dequantize_repacked_row(engine, &layout, matrix, row, output);
                }
            }
        };
        let cost = if layout.is_repacked() { 1.5 } else { 0.2 };
        // SAFETY: `indices` was made for `out`, and is valid whenever the plan runs.
        unsafe { add_indexed_task(planner, (out, table, indices), false, cost, dequantize_row) };
    }
}

/// # Safety
/// `matrix` must be valid for reads in `layout`, which was made for `engine`. `row` must be below its row count, and
/// `output` must have its row length.
unsafe fn dequantize_repacked_row(
    engine: Engine,
    layout: &RepackedLayout,
    matrix: WeightMatrix,
    row: usize,
    output: &mut [f32],
) {
    debug_assert!(row < matrix.row_count && output.len() == layout.superblock_count * layout.superblock_length());
    let (block_length, order) = (layout.format.block_length(), layout.format.layout().packed_element_order());
    let row_in_tile = row % layout.tile_rows;
    let tile = layout.split_rows(matrix.row_count, row - row_in_tile..row + 1, 1).next().expect("the range has a row");
    // Each k-group of a panel has four codes for each of its rows, and each block one scale.
    let panel_rows = PANEL_VECTORS * engine.isa().params().lanes;
    let mut panels = MaybeUninit::<[Panel; 2]>::uninit();
    for (index, output) in output.chunks_mut(PANEL_K_TILE).enumerate() {
        let first_block = index * PANEL_K_TILE / block_length;
        let blocks = first_block..first_block + output.len() / block_length;
        // SAFETY: `blocks` is whole superblocks of `tile`, and only the decoded part of one panel is read.
        unsafe {
            let panels = panels.as_mut_ptr().cast::<Panel>();
            TileColumns::new(layout, (matrix.start, &tile), &blocks, 4 * tile.superblock_stride)
                .decode(engine.isa(), panels);
            let panel = &raw const *panels.add(row_in_tile / panel_rows);
            for (sub_block, output) in output.as_chunks_mut::<SUB_BLOCK_LENGTH>().0.iter_mut().enumerate() {
                let block = sub_block * SUB_BLOCK_LENGTH / block_length;
                let scale = Panel::read_scale(panel, block * panel_rows + row_in_tile % panel_rows);
                for (k_group, elements) in order.as_chunks::<4>().0.iter().enumerate() {
                    let codes =
                        Panel::read_k_group(panel, (8 * sub_block + k_group) * panel_rows + row_in_tile % panel_rows);
                    for (&element, code) in elements.iter().zip(codes) {
                        output[usize::from(element)] = (f32::from(code) - 1.0) * scale;
                    }
                }
            }
        }
    }
}
