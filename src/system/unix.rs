//! The host process's stderr and resource limits.

use libc::{SIGPIPE, SIGTTOU, SIGXFSZ, STDERR_FILENO};
use std::io::Read;

/// Writes a short `text`, or discards it if the write would block. It raises no signal.
pub(crate) fn write_to_stderr(text: &[u8]) {
    let mut stderr = libc::pollfd { fd: STDERR_FILENO, events: libc::POLLOUT, revents: 0 };
    // SAFETY: `sigset_t` is plain data, and each pointer refers to a local variable or to the bytes of `text`.
    unsafe {
        if libc::poll(&raw mut stderr, 1, 0) != 1 || stderr.revents != libc::POLLOUT {
            return;
        }
        let create_set = |signals: &[i32]| {
            let mut set = std::mem::zeroed();
            libc::sigemptyset(&raw mut set);
            signals.iter().for_each(|&signal| _ = libc::sigaddset(&raw mut set, signal));
            set
        };
        let is_pending = |signal| {
            let mut pending = create_set(&[]);
            libc::sigpending(&raw mut pending) == 0 && libc::sigismember(&raw const pending, signal) == 1
        };
        let mut mask = create_set(&[]);
        libc::pthread_sigmask(libc::SIG_BLOCK, &create_set(&[SIGPIPE, SIGXFSZ, SIGTTOU]), &raw mut mask);
        let pending_before = [SIGPIPE, SIGXFSZ].map(|signal| (signal, is_pending(signal)));
        if libc::write(STDERR_FILENO, text.as_ptr().cast(), text.len()) < 0 {
            for (signal, _) in
                pending_before.into_iter().filter(|&(signal, was_pending)| !was_pending && is_pending(signal))
            {
                libc::sigwait(&create_set(&[signal]), &mut 0);
            }
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const mask, std::ptr::null_mut());
    }
}

/// The soft limit on `resource`, or `None` if it is unlimited.
fn get_limit(resource: i32) -> Option<usize> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: `limit` is valid for writes.
    unsafe { libc::getrlimit(resource as _, &raw mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as usize)
}

/// The address space that a new thread's stack takes by default.
pub(crate) fn get_thread_stack_bytes() -> usize {
    get_limit(libc::RLIMIT_STACK as i32).unwrap_or(8 << 20)
}

/// The bytes that the process can still map under `RLIMIT_AS` and `RLIMIT_DATA`, or `None` if neither is set or its
/// usage is unknown. A trial allocation would measure the same, but could make another thread's allocation fail.
pub(crate) fn get_free_address_space() -> Option<usize> {
    // Each limit with the field of /proc/self/statm that counts its pages.
    let limits = [(get_limit(libc::RLIMIT_AS as i32), 0), (get_limit(libc::RLIMIT_DATA as i32), 5)];
    limits.iter().find_map(|(limit, _)| *limit)?;
    let mut buffer = [0; 256];
    let length = std::fs::File::open("/proc/self/statm").ok()?.read(&mut buffer).ok()?;
    let fields = std::str::from_utf8(&buffer[..length]).ok()?.split(' ');
    // SAFETY: `sysconf` has no preconditions.
    let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let get_free_bytes = |(limit, field_index): (Option<usize>, usize)| {
        Some(limit?.saturating_sub(fields.clone().nth(field_index)?.parse::<usize>().ok()? * page_bytes))
    };
    limits.into_iter().filter_map(get_free_bytes).min()
}
