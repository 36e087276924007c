//! Measures memory read bandwidth, which bounds the speed of decoding.

use crate::worker::case::STREAM_BYTES;
use std::time::Instant;

type CacheLine = [u64; 8];

/// Reads one word of each line, from `stream_count` sequential streams. More streams keep more loads in flight.
fn read_lines(lines: &[CacheLine], stream_count: usize) -> u64 {
    let stream_length = lines.len() / stream_count;
    let read_streams =
        |index: usize| (0..stream_count).map(|stream| lines[stream * stream_length + index][0]).sum::<u64>();
    (0..stream_length).map(read_streams).sum()
}

/// Returns the best bytes per second that `thread_count` threads reach.
pub fn measure_read_bandwidth(thread_count: usize) -> f64 {
    let memory: Vec<CacheLine> = vec![[1; 8]; STREAM_BYTES / size_of::<CacheLine>()];
    let measure = |stream_count: usize| {
        let start = Instant::now();
        std::thread::scope(|scope| {
            for lines in memory.chunks(memory.len().div_ceil(thread_count)) {
                scope.spawn(move || std::hint::black_box(read_lines(lines, stream_count)));
            }
        });
        STREAM_BYTES as f64 / start.elapsed().as_secs_f64()
    };
    [1, 2, 4].repeat(4).into_iter().map(measure).fold(0.0, f64::max)
}
