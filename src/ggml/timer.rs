//! Measures the time in a graph and in its host nodes, for `TERNEL_LOG=2`.

use super::abi::Tensor;
use super::report;
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};

/// Two custom ops enclose each sequence of host nodes. They follow a barrier, so no wait for one of Ternel's phases
/// is attributed to the host. Only thread 0 accesses the timer during a run.
#[derive(Default)]
pub(super) struct HostTimer {
    start: Cell<Option<Instant>>,
    elapsed: Cell<Duration>,
}

impl HostTimer {
    /// The custom op that starts the timer if it is stopped, and otherwise stops it.
    ///
    /// # Safety
    /// `timer` must point to a live `HostTimer`, whose graph is running inside [`Self::measure_run`].
    pub unsafe extern "C" fn toggle(_: *mut Tensor, thread_index: c_int, _: c_int, timer: *mut c_void) {
        if thread_index == 0 {
            // SAFETY: `timer` is live, and no other thread accesses it until the run ends.
            let timer = unsafe { &*timer.cast::<Self>() };
            match timer.start.take() {
                Some(start) => timer.elapsed.set(timer.elapsed.get() + start.elapsed()),
                None => timer.start.set(Some(Instant::now())),
            }
        }
    }

    /// Calls `run_graph`, and adds its duration and that of its host nodes to the totals.
    pub fn measure_run<T>(&self, run_graph: impl FnOnce() -> T) -> T {
        // An aborted run may have left the timer running.
        self.start.set(None);
        let start = Instant::now();
        let result = run_graph();
        report::add_graph_time(start.elapsed(), self.elapsed.take());
        result
    }
}
