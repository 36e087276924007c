//! Operands for testing an op against its reference: random values, random padding, and a guard page.

use super::guarded::Guarded;
use super::schedule::{BufferPool, Planner};
use super::{DataType, View};
use crate::{Engine, reference};
use fastrand::Rng;
use half::f16;
use std::ops::Range;

/// Owns the memory of the views that it creates. Its accessors check that a row lies in that memory, and copy it.
pub(crate) struct Fixture<'a> {
    pub rng: &'a mut Rng,
    /// Each buffer with its address range.
    buffers: Vec<(Guarded<u8>, Range<usize>)>,
}

impl<'a> Fixture<'a> {
    pub fn new(rng: &'a mut Rng) -> Self {
        Self { rng, buffers: Vec::new() }
    }

    pub fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    /// A zeroed view with random padding. Dimensions 1 and 2 are stored in either order.
    pub fn create_zeros(&mut self, (block_length, block_bytes): (usize, usize), ne: [usize; 4]) -> View {
        let (row_bytes, mut nb) = (ne[0] / block_length * block_bytes, [block_bytes; 4]);
        let mut extent = row_bytes;
        for dim in self.choose(&[[1, 2, 3], [2, 1, 3]]) {
            // In the unit tests, some offsets exceed 32 bits.
            let has_large_stride = cfg!(all(test, unix)) && dim == 3 && ne[dim] == 2 && self.rng.u8(..8) == 0;
            nb[dim] = extent + if has_large_stride { 1 << 32 } else { self.choose(&[0, 0, 0, 8, 40]) };
            extent += (ne[dim] - 1) * nb[dim];
        }
        let mut buffer = Guarded::<u8>::zeroed(extent, self.rng.u8(..4) == 0);
        let data = buffer.as_mut_ptr();
        self.buffers.push((buffer, data.addr()..data.addr() + extent));
        View { data, ne, nb, row_bytes }
    }

    /// A view of random values within `-magnitude..=magnitude`.
    pub fn create_random(&mut self, data_type: DataType, ne: [usize; 4], magnitude: f32) -> View {
        let view = self.create_zeros(data_type.geometry(), ne);
        for row_index in view.iter_row_indices(0..view.row_count()) {
            let row = generate_row(self.rng, data_type, ne[0], magnitude);
            self.write(&view, row_index, 0, &row);
        }
        view
    }

    pub fn create_floats(&mut self, ne: [usize; 4], magnitude: f32) -> View {
        self.create_random(DataType::F32, ne, magnitude)
    }

    /// The address of a row. It panics unless the row lies in one of the fixture's buffers.
    fn get_checked_row_ptr(&self, view: &View, row_index: [usize; 3]) -> *mut u8 {
        let row = view.row_ptr(row_index);
        let contains_row =
            |range: &Range<usize>| range.contains(&row.addr()) && view.row_bytes <= range.end - row.addr();
        assert!(
            self.buffers.iter().any(|(_, range)| contains_row(range)),
            "row {row_index:?} of {view:?} is not in the fixture"
        );
        row
    }

    /// Overwrites the elements of a row from index `first`, counted in units of `T`.
    pub fn write<T: bytemuck::Pod>(&mut self, view: &View, row_index: [usize; 3], first: usize, values: &[T]) {
        let (row, bytes) = (self.get_checked_row_ptr(view, row_index), bytemuck::cast_slice::<T, u8>(values));
        assert!(first <= view.row_bytes && first * size_of::<T>() + bytes.len() <= view.row_bytes);
        // SAFETY: the fixture owns `view.row_bytes` bytes at `row`, and never lends a reference to them.
        unsafe { row.add(first * size_of::<T>()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    pub fn read_bytes(&self, view: &View, row_index: [usize; 3]) -> Vec<u8> {
        self.get_checked_row_ptr(view, row_index);
        // SAFETY: the fixture owns the row's `view.row_bytes` bytes, and the slice is dropped before any write.
        unsafe { view.row_slice(row_index) }.to_vec()
    }

    pub fn read_floats(&self, view: &View, row_index: [usize; 3]) -> Vec<f32> {
        self.get_checked_row_ptr(view, row_index);
        // SAFETY: the fixture owns the row's `view.row_bytes` bytes.
        unsafe { view.read_floats(row_index) }
    }

    /// Whether each row of `view` has the bits of `get_expected(row_index)`. Any NaN matches any other.
    pub fn matches(&self, view: &View, mut get_expected: impl FnMut([usize; 3]) -> Vec<f32>) -> bool {
        view.iter_row_indices(0..view.row_count()).all(|row_index| {
            let (actual, expected) = (self.read_floats(view, row_index), get_expected(row_index));
            actual.len() == expected.len()
                && actual.into_iter().zip(expected).all(|(actual, expected)| reference::same(actual, expected))
        })
    }

    /// [`Self::run_with_threads`] with a random thread count.
    pub fn run(&mut self, engine: Engine, add_tasks: impl FnMut(&mut Planner)) -> usize {
        let thread_count = self.choose(&[1, 2, 3, 16, 64]);
        self.run_with_threads(engine, thread_count, add_tasks)
    }

    /// Plans for `thread_count` threads, and runs each phase's threads one at a time in a random order. Returns the
    /// number of phases.
    pub fn run_with_threads(
        &mut self,
        engine: Engine,
        thread_count: usize,
        add_tasks: impl FnMut(&mut Planner),
    ) -> usize {
        let mut buffers = BufferPool::default();
        let phases = Planner::plan(engine, thread_count, &mut buffers, add_tasks, || {})
            .expect("the plan's buffers are allocated");
        // A host may run a graph with fewer threads than it planned for.
        let mut threads: Vec<usize> =
            (0..self.choose(&[thread_count, thread_count, thread_count.div_ceil(2)])).collect();
        for phase in &phases {
            self.rng.shuffle(&mut threads);
            // SAFETY: `add_tasks` planned views that are valid now, `buffers` is alive, and each thread index runs
            // once.
            threads.iter().for_each(|&thread| unsafe { phase.work(thread, threads.len()) });
        }
        phases.len()
    }
}

/// Row access for the reference implementations.
impl View {
    /// # Safety
    /// The row must be valid for reads of `self.row_bytes` bytes, and not be written while the slice is alive.
    pub(crate) unsafe fn row_slice(&self, row_index: [usize; 3]) -> &[u8] {
        assert!((0..3).all(|dim| row_index[dim] < self.ne[dim + 1]));
        // SAFETY: row `row_index` has `self.row_bytes` readable bytes, which nothing writes meanwhile.
        unsafe { std::slice::from_raw_parts(self.row_ptr(row_index), self.row_bytes) }
    }

    /// # Safety
    /// The row must be valid for reads of `self.row_bytes` bytes.
    pub(crate) unsafe fn read_floats(&self, row_index: [usize; 3]) -> Vec<f32> {
        // SAFETY: row `row_index` has `self.row_bytes` readable bytes, and this function writes none.
        let row = unsafe { self.row_slice(row_index) };
        (0..self.ne[0]).map(|index| bytemuck::pod_read_unaligned(&row[index * self.nb[0]..][..4])).collect()
    }
}

/// Generates a row of `count` elements of `data_type`, each with a magnitude of at most `max_magnitude`.
pub(crate) fn generate_row(rng: &mut Rng, data_type: DataType, count: usize, max_magnitude: f32) -> Vec<u8> {
    let (block_length, bytes) = data_type.geometry();
    let mut row = vec![0; data_type.bytes(count)];
    rng.fill(&mut row);
    for block in row.chunks_mut(bytes) {
        // A quantized block keeps its random values, and gets a scale.
        let value = max_magnitude * (2.0 * rng.f32() - 1.0)
            / if block_length == 1 { 1.0 } else { (1 << ((bytes - 2) / 4 - 1)) as f32 };
        match data_type {
            DataType::F32 => block.copy_from_slice(&value.to_le_bytes()),
            DataType::BF16 => block.copy_from_slice(&value.to_le_bytes()[2..]),
            _ => block[..2].copy_from_slice(&f16::from_f32_const(value).to_le_bytes()),
        }
    }
    row
}
