//! Keeps a failed allocation from aborting the host.
//!
//! Rust aborts when a `Box` or a `Vec` cannot allocate, and so does `ggml_init`. Replacing the global allocator would
//! conflict with every Rust program that has its own. So code that runs inside a host follows three rules:
//! - An allocation whose size depends on the graph is fallible: [`try_with_capacity`] or [`AllocationMonitor::reserve`].
//! - Every other allocation is small, and follows a successful [`check_headroom`]. A loop calls
//!   [`AllocationMonitor::check`] in each iteration.
//! - Logging, and running a cached plan, do not allocate.

use std::cell::Cell;

/// With [`CHECK_INTERVAL`], this allows 128 KiB for each iteration of a loop. The largest, adding a task to a full phase,
/// allocates about 20 KiB.
const HEADROOM_BYTES: usize = 1 << 20;
/// The iterations between two checks, which may each cost a system call.
const CHECK_INTERVAL: usize = 8;

/// Allocates and frees [`HEADROOM_BYTES`], which leaves them available to this thread's next allocations. Returns `None`
/// if that fails.
pub(crate) fn check_headroom() -> Option<()> {
    let mut block = Vec::<u8>::new();
    block.try_reserve_exact(HEADROOM_BYTES).ok()?;
    // The compiler would remove an unused allocation.
    std::hint::black_box(block.as_mut_ptr());
    Some(())
}

/// Returns an empty vector with `capacity`, or `None` if there is no memory for it and for the headroom after it.
pub(crate) fn try_with_capacity<T>(capacity: usize) -> Option<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(capacity).ok()?;
    check_headroom().map(|()| vector)
}

/// Checks the headroom during a loop. After one failure, every call fails.
pub(crate) struct AllocationMonitor {
    /// The iterations that the latest check still covers, or `None` after a failure.
    remaining_iterations: Cell<Option<usize>>,
}

impl AllocationMonitor {
    pub fn start() -> Self {
        Self { remaining_iterations: Cell::new(check_headroom().map(|()| CHECK_INTERVAL)) }
    }

    /// Returns `None` unless there is memory for the small allocations of one more iteration.
    pub fn check(&self) -> Option<()> {
        let remaining = self.remaining_iterations.get()?.checked_sub(1);
        self.remaining_iterations.set(remaining.or_else(|| check_headroom().map(|()| CHECK_INTERVAL - 1)));
        self.remaining_iterations.get().map(drop)
    }

    /// As [`Self::check`], after reserving capacity for `additional` more elements of `vector`.
    pub fn reserve<T>(&self, vector: &mut Vec<T>, additional: usize) -> Option<()> {
        if vector.capacity() - vector.len() < additional {
            self.remaining_iterations.get()?;
            self.remaining_iterations.set(vector.try_reserve(additional).ok().map(|()| 0));
        }
        self.check()
    }
}
