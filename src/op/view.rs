//! A strided view of a tensor's memory.

use std::ops::Range;

/// Four dimensions with their sizes and their strides in bytes. Dimension 0 is a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct View {
    pub data: *mut u8,
    pub ne: [usize; 4],
    pub nb: [usize; 4],
    /// The bytes from a row's start to its end.
    pub row_bytes: usize,
}

// SAFETY: a view is only an address and a shape. Dereferencing `data` is unsafe, and the planner orders the accesses
// that tasks declare.
unsafe impl Sync for View {}

impl View {
    /// A contiguous view with elements of `size` bytes.
    pub fn dense(data: *mut u8, size: usize, ne: [usize; 4]) -> Self {
        let row_bytes = size * ne[0];
        Self { data, ne, nb: [size, row_bytes, row_bytes * ne[1], row_bytes * ne[1] * ne[2]], row_bytes }
    }

    /// The product of dimensions 1 to 3.
    pub fn row_count(&self) -> usize {
        self.ne[1] * self.ne[2] * self.ne[3]
    }

    pub fn element_count(&self) -> usize {
        self.ne[0] * self.row_count()
    }

    #[inline(always)]
    pub fn row_ptr(&self, [i1, i2, i3]: [usize; 3]) -> *mut u8 {
        self.data.wrapping_add(i1 * self.nb[1] + i2 * self.nb[2] + i3 * self.nb[3])
    }

    /// Converts each flat row index in `rows` to its indices in dimensions 1 to 3.
    #[inline(always)]
    pub fn iter_row_indices(&self, rows: Range<usize>) -> impl Iterator<Item = [usize; 3]> + use<> {
        let [_, ne1, ne2, _] = self.ne;
        let mut next = [rows.start % ne1, rows.start / ne1 % ne2, rows.start / ne1 / ne2];
        rows.map(move |_| {
            let [i1, i2, i3] = next;
            next = match (i1 + 1 < ne1, i2 + 1 < ne2) {
                (true, _) => [i1 + 1, i2, i3],
                (false, true) => [0, i2 + 1, i3],
                (false, false) => [0, 0, i3 + 1],
            };
            [i1, i2, i3]
        })
    }

    /// The address range from the first byte to the last.
    pub fn bytes(&self) -> Range<usize> {
        let last =
            if self.element_count() == 0 { return 0..0 } else { self.row_ptr([1, 2, 3].map(|dim| self.ne[dim] - 1)) };
        self.data.addr()..last.addr() + self.row_bytes
    }

    /// Whether the view is contiguous, with elements of `size` bytes.
    pub fn is_dense(&self, size: usize) -> bool {
        let dense = Self::dense(self.data, size, self.ne);
        (0..4).all(|dim| self.ne[dim] == 1 || self.nb[dim] == dense.nb[dim])
    }

    /// Broadcasts dimensions 1 to 3 to `ne`. Returns `None` unless each has that size or size 1.
    pub fn broadcast(mut self, ne: [usize; 4]) -> Option<Self> {
        for dim in 1..4 {
            if self.ne[dim] != ne[dim] {
                (self.ne[dim], self.nb[dim]) = (self.ne[dim] == 1).then_some((ne[dim], 0))?;
            }
        }
        Some(self)
    }

    /// An F32 view of the same data with another shape and other strides.
    pub fn with_floats(self, ne: [usize; 4], nb: [usize; 4]) -> Self {
        Self { ne, nb, row_bytes: ne[0].saturating_sub(1) * nb[0] + size_of::<f32>(), ..self }
    }

    /// An F32 view with dimensions 0 and 1 swapped.
    pub fn transposed(self) -> Self {
        let swap = |[a, b, c, d]: [usize; 4]| [b, a, c, d];
        self.with_floats(swap(self.ne), swap(self.nb))
    }

    /// The same elements, with each row split into `segment_count` rows. Those become dimension 1, and dimension 3,
    /// which must have size 1, is dropped. A row of one element is repeated.
    pub fn split_rows(self, segment_count: usize) -> Self {
        let ([length, ne1, ne2, ne3], [nb0, nb1, nb2, _]) = (self.ne, self.nb);
        debug_assert!(ne3 == 1 && (length == 1 || length.is_multiple_of(segment_count)));
        let (length, row_bytes) = (length.div_ceil(segment_count), self.row_bytes / segment_count.min(length));
        let stride = if self.ne[0] == 1 { 0 } else { row_bytes };
        Self { ne: [length, segment_count, ne1, ne2], nb: [nb0, stride, nb1, nb2], row_bytes, ..self }
    }
}

/// Whether two address ranges intersect.
pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}
