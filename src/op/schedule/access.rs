//! The byte ranges that a task reads or writes.

use crate::op::{View, overlap};
use num_integer::gcd;
use std::ops::Range;

#[derive(Clone, Debug)]
pub(crate) struct Access {
    pub bytes: Range<usize>,
    pub is_write: bool,
    /// A row task's rows, in order, form this many equal slices. Slice `i` accesses only the `slice_bytes` bytes at
    /// offset `i * slice_stride`.
    slice_count: usize,
    slice_stride: usize,
    slice_bytes: usize,
}

impl Access {
    /// A read of `bytes` in any order.
    pub fn anywhere(bytes: Range<usize>) -> Self {
        Self { slice_bytes: bytes.len(), slice_stride: 0, slice_count: 1, is_write: false, bytes }
    }

    /// A read of row `i` of `view` by row `i` of a row task.
    pub fn by_row(view: &View) -> Self {
        let mut access = Self::anywhere(view.bytes());
        // Merge dimensions from the outermost inwards, while they form one uniform stride.
        for dim in (1..4).rev().filter(|&dim| view.ne[dim] > 1) {
            if access.slice_count > 1 && access.slice_stride != view.ne[dim] * view.nb[dim] {
                break;
            }
            access.slice_bytes = access.slice_bytes.saturating_sub((view.ne[dim] - 1) * view.nb[dim]);
            (access.slice_count, access.slice_stride) = (access.slice_count * view.ne[dim], view.nb[dim]);
        }
        access
    }

    /// The same access as a write.
    pub fn writing(self) -> Self {
        Self { is_write: true, ..self }
    }

    /// Whether the two accesses overlap and at least one is a write.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        (self.is_write || other.is_write) && overlap(&self.bytes, &other.bytes)
    }

    /// The largest number of equal partitions of both tasks' rows such that partition `i` of one task overlaps only
    /// partition `i` of the other. Every divisor of it has the same property.
    pub(super) fn count_common_partitions(&self, other: &Self) -> usize {
        let count = gcd(self.slice_count, other.slice_count);
        let stride = |access: &Self| access.slice_count / count * access.slice_stride;
        let first_end = |access: &Self| access.bytes.start + stride(access) - access.slice_stride + access.slice_bytes;
        let extent = first_end(self).max(first_end(other)) - self.bytes.start.min(other.bytes.start);
        if stride(self) == stride(other) && extent <= stride(self) { count } else { 1 }
    }
}

/// The conflicting pairs of an access in `a` and an access in `b`.
pub(super) fn iter_conflicts<'a>(a: &'a [Access], b: &'a [Access]) -> impl Iterator<Item = (&'a Access, &'a Access)> {
    a.iter().flat_map(move |a| b.iter().map(move |b| (a, b))).filter(|(a, b)| a.conflicts_with(b))
}

pub(super) fn has_conflict(a: &[Access], b: &[Access]) -> bool {
    iter_conflicts(a, b).next().is_some()
}
