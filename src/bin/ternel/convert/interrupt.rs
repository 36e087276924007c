//! Turns termination signals into an error, so that destructors remove the temporary files.

use crate::system;
use anyhow::{Result, ensure};
use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

static RECEIVED_SIGNAL: AtomicI32 = AtomicI32::new(0);

extern "C" fn record_signal(signal: c_int) {
    RECEIVED_SIGNAL.store(signal, Relaxed);
}

/// A signal that is ignored, as under `nohup`, stays ignored.
pub fn install_handlers() {
    for &signal in system::TERMINATION_SIGNALS {
        // SAFETY: `signal` can be caught, and the handler only stores to an atomic, which is async-signal-safe.
        unsafe {
            if libc::signal(signal, record_signal as *const () as libc::sighandler_t) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}

pub fn ensure_not_interrupted() -> Result<()> {
    let signal = RECEIVED_SIGNAL.load(Relaxed);
    ensure!(signal == 0, "interrupted by signal {signal}; no output was written");
    Ok(())
}
