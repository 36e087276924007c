//! The repacked copies of each weights buffer. All contexts share them, and they are freed with their buffer.
//!
//! Nothing here waits for another thread, so a forked child cannot inherit a lock. A thread that finds a buffer busy
//! computes in place, and plans again once the generation has changed.

use crate::ggml::abi::Opaque;
use crate::ggml::buffer_hook::get_free_slot;
use crate::op::matmul::Repacking;
use crate::registry::Registry;
use crate::system::pages::{Pages, keep_library_loaded, release_file_pages};
use std::cell::Cell;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

/// Records are reused for later buffers, so this grows only with the number of live ones.
static RECORDS: Registry<BufferRecord> = Registry::new();
static GENERATION: AtomicU64 = AtomicU64::new(0);
static REPLACED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Changes whenever copies appear or are freed. A plan is valid only for the generation that was read before it was made.
pub(in crate::ggml) fn get_generation() -> u64 {
    GENERATION.load(Acquire)
}

/// The bytes of mapped weights that live copies replace.
pub(super) fn get_replaced_bytes() -> usize {
    REPLACED_BYTES.load(Relaxed)
}

/// A tensor whose repacking has been attempted.
pub(super) struct TensorRecord {
    pub type_id: u32,
    pub repacking: Repacking,
    /// `None` if the tensor stays in place.
    pub copy: Option<*mut u8>,
}

/// The tensors that were repacked together, sorted by address. It is immutable once published.
struct Batch {
    tensors: Vec<TensorRecord>,
    _pages: Pages,
    older: *mut Batch,
}

impl Batch {
    fn iter_replaced_ranges(&self) -> impl Iterator<Item = std::ops::Range<usize>> {
        self.tensors.iter().filter(|tensor| tensor.copy.is_some()).map(|tensor| tensor.repacking.source.bytes())
    }
}

#[derive(Default)]
pub(super) struct BufferRecord {
    /// Null while the record is unused.
    buffer: AtomicPtr<std::ffi::c_void>,
    newest_batch: AtomicPtr<Batch>,
    is_busy: AtomicBool,
}

/// # Safety
/// Only the host may call this, as it frees `buffer`. No graph uses the buffer then.
unsafe extern "C" fn free_copies(buffer: Opaque) {
    let Some(record) = BufferRecord::find(buffer) else { return };
    GENERATION.fetch_add(1, AcqRel);
    let mut next = record.newest_batch.swap(null_mut(), AcqRel);
    while !next.is_null() {
        // SAFETY: each batch comes from `Box::into_raw`, and the swap has made the list unreachable.
        let batch = unsafe { Box::from_raw(next) };
        REPLACED_BYTES.fetch_sub(batch.iter_replaced_ranges().map(|bytes| bytes.len()).sum(), Relaxed);
        next = batch.older;
    }
    record.is_busy.store(false, Relaxed);
    record.buffer.store(null_mut(), Release);
}

impl BufferRecord {
    pub fn find(buffer: Opaque) -> Option<&'static Self> {
        RECORDS.find(|record| record.buffer.load(Acquire) == buffer).filter(|_| !buffer.is_null())
    }

    /// Returns the buffer's record, and hooks the buffer if it has none. The error tells whether another thread is
    /// doing so right now. Otherwise the buffer owns its memory, or another copy of Ternel has hooked it.
    ///
    /// # Safety
    /// `buffer` must be a live buffer of a host for which `has_known_free_slot` holds.
    pub unsafe fn find_or_attach(buffer: Opaque) -> Result<&'static Self, bool> {
        // SAFETY: `buffer` is live, and its slot is the one that was probed.
        let exchange =
            unsafe { get_free_slot(buffer) }.compare_exchange(null_mut(), free_copies as *mut _, AcqRel, Acquire);
        if let Err(function) = exchange {
            return Self::find(buffer).ok_or(function == free_copies as *mut _);
        }
        keep_library_loaded();
        let claim = |record: &Self| record.buffer.compare_exchange(null_mut(), buffer, AcqRel, Acquire).is_ok();
        Ok(RECORDS
            .find(claim)
            .unwrap_or_else(|| RECORDS.add(Self { buffer: AtomicPtr::new(buffer), ..Self::default() })))
    }

    /// # Safety
    /// The record's buffer must live for `'a`.
    unsafe fn iter_batches<'a>(&self) -> impl Iterator<Item = &'a Batch> + use<'a> {
        // SAFETY: published batches are immutable, and are freed only with the buffer.
        unsafe { std::iter::successors(self.newest_batch.load(Acquire).as_ref(), |batch| batch.older.as_ref()) }
    }

    /// The record of the tensor at `data`.
    ///
    /// # Safety
    /// The record's buffer must live for `'a`.
    pub unsafe fn find_tensor<'a>(&self, data: *mut u8) -> Option<&'a TensorRecord> {
        // SAFETY: the buffer lives for `'a`.
        unsafe { self.iter_batches() }.find_map(|batch| {
            let index = batch.tensors.binary_search_by_key(&data, |tensor| tensor.repacking.source.data).ok()?;
            Some(&batch.tensors[index])
        })
    }

    /// Takes the exclusive right to add copies. Returns `None` if another thread has it.
    pub fn try_lock(&'static self) -> Option<BufferLock> {
        (!self.is_busy.swap(true, Acquire)).then(|| BufferLock { record: self, has_published: Cell::new(false) })
    }

    /// Releases the source pages of every copy again.
    ///
    /// # Safety
    /// The record's buffer must be live.
    pub unsafe fn release_source_pages(&self) {
        // SAFETY: the buffer is live, and each copied tensor was found in a read-only file mapping.
        unsafe {
            self.iter_batches().flat_map(Batch::iter_replaced_ranges).for_each(|bytes| release_file_pages(&bytes))
        };
    }
}

pub(super) struct BufferLock {
    record: &'static BufferRecord,
    has_published: Cell<bool>,
}

impl BufferLock {
    /// Makes finished copies visible to every context. `tensors` must be sorted by address.
    pub fn publish(&self, tensors: Vec<TensorRecord>, pages: Pages) {
        debug_assert!(tensors.is_sorted_by_key(|tensor| tensor.repacking.source.data));
        let batch = Batch { tensors, _pages: pages, older: self.record.newest_batch.load(Acquire) };
        REPLACED_BYTES.fetch_add(batch.iter_replaced_ranges().map(|bytes| bytes.len()).sum(), Relaxed);
        self.record.newest_batch.store(Box::into_raw(Box::new(batch)), Release);
        self.has_published.set(true);
    }
}

impl Drop for BufferLock {
    /// Invalidates all plans if there are new copies. After a failure they stay valid, or every graph would be planned
    /// again, and would repeat the attempt.
    fn drop(&mut self) {
        self.record.is_busy.store(false, Release);
        if self.has_published.get() {
            GENERATION.fetch_add(1, AcqRel);
        }
    }
}
