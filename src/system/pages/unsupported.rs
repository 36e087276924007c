//! Systems on which Ternel cannot identify a file mapping. It finds none there, so weights stay in place.
#![allow(clippy::missing_safety_doc, reason = "the signatures are those of the other systems")]

use std::ops::Range;

pub(super) fn get_page_bytes() -> usize {
    1
}

pub(super) fn visit_read_only_mappings(_visit: impl FnMut(Range<usize>) -> Option<()>) -> Option<()> {
    None
}

pub(super) unsafe fn is_page_locked(_address: usize) -> bool {
    true
}

pub(super) unsafe fn release_file_pages(_pages: Range<usize>) {}

pub(super) unsafe fn discard_pages(_pages: Range<usize>) {}

pub(super) fn map_pages(_byte_count: usize) -> *mut u8 {
    std::ptr::null_mut()
}

pub(super) unsafe fn unmap_pages(_start: *mut u8, _byte_count: usize) {}

pub(crate) fn keep_library_loaded() {}

pub(crate) fn get_available_bytes() -> Option<usize> {
    None
}
