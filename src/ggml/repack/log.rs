//! Logs why weights are not repacked.

use crate::settings::{log_line, settings};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Why Ternel computes from the host's own bytes.
#[derive(Clone, Copy)]
pub(super) enum InPlaceReason {
    NotMapped,
    UnknownMappings,
    Locked,
    LowMemory,
    OutOfMemory,
    UnknownBuffers,
    Shape,
    Code3,
    Aborted,
}

/// Logs each reason once.
pub(super) fn log_in_place(reason: InPlaceReason) {
    static LOGGED_REASONS: AtomicU32 = AtomicU32::new(0);
    let message = match reason {
        InPlaceReason::NotMapped => "they are not in a read-only file mapping, as with --no-mmap",
        InPlaceReason::UnknownMappings => "the process's file mappings cannot be listed",
        InPlaceReason::Locked => "their pages are locked, as with --mlock",
        InPlaceReason::LowMemory => "too little memory or address space is available for a copy",
        InPlaceReason::OutOfMemory => "the copy could not be allocated",
        InPlaceReason::UnknownBuffers => "Ternel cannot tell when this host frees them",
        InPlaceReason::Shape => "a tensor's shape does not fit the repacked layout",
        InPlaceReason::Code3 => "a tensor contains code 3",
        InPlaceReason::Aborted => "the host aborted the repacking",
    };
    let bit = 1 << reason as u32;
    if LOGGED_REASONS.fetch_or(bit, Relaxed) & bit == 0 && settings().log > 0 {
        log_line(format_args!("computing weights in place: {message}"));
    }
}
