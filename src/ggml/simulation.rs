//! Records the duration of every chunk for benches/critical_path.py. Only the `simulation` feature compiles it.
//!
//! `TERNEL_SIMULATED_THREADS` lists thread counts, for which successive graphs are planned in turn. The host must run
//! on one thread. Standard error receives `graph THREAD_COUNT` for each graph, and then `phase OPS NANOSECONDS...`
//! for each of its phases.

use crate::op::schedule::Phase;
use std::fmt::Write;
use std::sync::{LazyLock, Mutex};

static THREAD_COUNTS: LazyLock<Vec<usize>> = LazyLock::new(|| {
    let parse_count = |text: &str| text.parse().expect("TERNEL_SIMULATED_THREADS lists integers with commas");
    std::env::var("TERNEL_SIMULATED_THREADS").map_or(Vec::new(), |list| list.split(',').map(parse_count).collect())
});
/// The number of graphs so far, and the lines for the current one. A write between phases would evict cache lines.
static TRACE: Mutex<(usize, String)> = Mutex::new((0, String::new()));

/// Returns the thread count for which to plan the next graph.
pub(super) fn begin_graph(host_thread_count: usize) -> usize {
    if THREAD_COUNTS.is_empty() {
        return host_thread_count;
    }
    assert_eq!(host_thread_count, 1, "TERNEL_SIMULATED_THREADS requires a host with one thread");
    let (graph_count, lines) = &mut *TRACE.lock().unwrap();
    let thread_count = THREAD_COUNTS[*graph_count % THREAD_COUNTS.len()];
    *graph_count += 1;
    *lines = format!("graph {thread_count}\n");
    thread_count
}

pub(super) fn end_graph() {
    eprint!("{}", TRACE.lock().unwrap().1);
}

/// Computes and records all chunks of `phase`. Returns false, with nothing computed, if no simulation is requested.
///
/// # Safety
/// As for [`Phase::time_chunks`].
pub(super) unsafe fn trace_phase(phase: &Phase) -> bool {
    if THREAD_COUNTS.is_empty() {
        return false;
    }
    // SAFETY: the views of `phase` are valid, and all earlier phases are complete.
    let durations = unsafe { phase.time_chunks() };
    let lines = &mut TRACE.lock().unwrap().1;
    write!(lines, "phase {}", phase.op_names.join("+")).unwrap();
    durations.iter().for_each(|duration| write!(lines, " {}", duration.as_nanos()).unwrap());
    lines.push('\n');
    true
}
