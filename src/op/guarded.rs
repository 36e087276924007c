//! Buffers next to a guard page, so that an out-of-bounds read or write faults.

use region::{Allocation, Protection};
use std::alloc::Layout;
use std::ops::{Deref, DerefMut};

pub struct Guarded<T> {
    _mapping: Allocation,
    contents: *mut [T],
}

impl<T: bytemuck::Pod> Guarded<T> {
    /// Allocates `count` zeros that end at a guard page or, with `at_start`, begin at one. Pages are committed on first
    /// use. Panics if the size overflows.
    pub fn zeroed(count: usize, at_start: bool) -> Self {
        // A `Layout` has at most `isize::MAX` bytes, so adding three pages cannot overflow.
        let bytes = Layout::array::<T>(count).expect("`count` elements exceed isize::MAX bytes").size();
        let page_bytes = region::page::size();
        assert!(align_of::<T>() <= page_bytes, "the element alignment exceeds the page size ({page_bytes})");
        let accessible_bytes = bytes.next_multiple_of(page_bytes).max(page_bytes);
        let mut mapping = region::alloc(accessible_bytes + 2 * page_bytes, Protection::NONE).expect("mmap failed");
        let start = mapping.as_mut_ptr::<u8>().wrapping_add(page_bytes);
        // SAFETY: the `accessible_bytes` bytes at `start` lie inside `mapping`, and nothing else refers to them.
        unsafe { region::protect(start, accessible_bytes, Protection::READ_WRITE) }.expect("mprotect failed");
        let first = start.wrapping_add(if at_start { 0 } else { accessible_bytes - bytes });
        Self { _mapping: mapping, contents: std::ptr::slice_from_raw_parts_mut(first.cast(), count) }
    }

    pub fn new(values: &[T], at_start: bool) -> Self {
        let mut copy = Self::zeroed(values.len(), at_start);
        copy.copy_from_slice(values);
        copy
    }
}

impl<T> Deref for Guarded<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `contents` is aligned, initialized and inside `_mapping`, which `self` owns.
        unsafe { &*self.contents }
    }
}

impl<T> DerefMut for Guarded<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: `contents` is aligned, initialized and inside `_mapping`, which `self` owns.
        unsafe { &mut *self.contents }
    }
}
