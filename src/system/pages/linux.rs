//! Linux's side of [`super`].

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::path::Path;

pub(super) fn get_page_bytes() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Calls `visit` with each mapping in address order, until it returns `None`.
pub(super) fn visit_read_only_mappings(mut visit: impl FnMut(Range<usize>) -> Option<()>) -> Option<()> {
    // A line is `START-END PERMISSIONS OFFSET DEVICE INODE PATH`, and the path need not be UTF-8.
    for line in BufReader::new(File::open("/proc/self/maps").ok()?).split(b'\n') {
        let line = line.ok()?;
        let mut fields = line.split(|&byte| byte == b' ');
        if let (Some(addresses), Some(b"r--s")) = (fields.next(), fields.next()) {
            let (start, end) = std::str::from_utf8(addresses).ok()?.split_once('-')?;
            visit(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)?;
        }
    }
    Some(())
}

/// # Safety
/// `pages` must be whole pages whose contents may be dropped: a file's, or anonymous ones that are no longer used.
unsafe fn drop_pages(pages: Range<usize>) -> bool {
    debug_assert!(pages.start.is_multiple_of(get_page_bytes()));
    // SAFETY: the caller allows the contents of `pages` to be dropped.
    unsafe { libc::madvise(pages.start as *mut _, pages.len(), libc::MADV_DONTNEED) == 0 }
}

/// # Safety
/// `address` must be the start of a page of a read-only file mapping.
pub(super) unsafe fn is_page_locked(address: usize) -> bool {
    // SAFETY: the page comes back from its file. The call fails for a locked page.
    !unsafe { drop_pages(address..address + get_page_bytes()) }
}

/// # Safety
/// `pages` must be whole pages of a read-only file mapping.
pub(super) unsafe fn release_file_pages(pages: Range<usize>) {
    // SAFETY: the pages come back from their file.
    unsafe { drop_pages(pages) };
}

/// # Safety
/// `pages` must be whole pages from [`map_pages`] that are no longer used.
pub(super) unsafe fn discard_pages(pages: Range<usize>) {
    // SAFETY: nothing reads `pages` again.
    unsafe { drop_pages(pages) };
}

/// Returns null on failure.
pub(super) fn map_pages(byte_count: usize) -> *mut u8 {
    let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new anonymous mapping affects no other memory, and the advice only changes its page size.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), byte_count, protection, flags, -1, 0);
        if start == libc::MAP_FAILED {
            return std::ptr::null_mut();
        }
        libc::madvise(start, byte_count, libc::MADV_HUGEPAGE);
        start.cast()
    }
}

/// # Safety
/// `start` must come from [`map_pages`] with `byte_count`, and must not be used afterwards.
pub(super) unsafe fn unmap_pages(start: *mut u8, byte_count: usize) {
    // SAFETY: this is exactly one unused mapping.
    unsafe { libc::munmap(start.cast(), byte_count) };
}

/// Keeps the library that contains Ternel loaded until the process exits. In a program, it has no effect.
pub(crate) fn keep_library_loaded() {
    // SAFETY: `info` is plain data, and `dladdr` fills it with a C string. `RTLD_NOLOAD` runs no new code.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(keep_library_loaded as *const _, &raw mut info) != 0 {
            libc::dlopen(info.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
            // A failure must not show up in the host's next `dlerror`.
            libc::dlerror();
        }
    }
}

/// The memory that can be allocated without swapping, counting the page cache as free, under every cgroup limit.
pub(crate) fn get_available_bytes() -> Option<usize> {
    get_available_bytes_under(Path::new("/"))
}

/// The number after `key` in a file of `key value` lines.
fn find_value(text: &str, key: &str) -> Option<usize> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.split_whitespace().next()?.parse().ok())
}

fn get_available_bytes_under(root: &Path) -> Option<usize> {
    let read = |path: &Path| std::fs::read_to_string(path).unwrap_or_default();
    let mut available_bytes = find_value(&read(&root.join("proc/meminfo")), "MemAvailable:")? << 10;
    for line in read(&root.join("proc/self/cgroup")).lines() {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        // The mount point, the files with limits, and the counters of memory that cannot be evicted.
        let (mount, limits, counters) = match controllers {
            "" => ("sys/fs/cgroup", ["memory.max", "memory.high"], ["anon", "shmem"]),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("sys/fs/cgroup/memory", ["memory.limit_in_bytes"; 2], ["total_rss", "total_shmem"])
            }
            _ => continue,
        };
        for group in Path::new(path.trim_start_matches('/')).ancestors() {
            let directory = root.join(mount).join(group);
            for limit in limits.iter().filter_map(|name| read(&directory.join(name)).trim().parse::<usize>().ok()) {
                let statistics = read(&directory.join("memory.stat"));
                let used_bytes: usize = counters.iter().filter_map(|key| find_value(&statistics, key)).sum();
                available_bytes = available_bytes.min(limit.saturating_sub(used_bytes));
            }
        }
    }
    Some(available_bytes)
}

#[test]
fn available_memory_is_the_minimum_over_the_machine_and_all_enclosing_cgroups() {
    let root = tempfile::tempdir().unwrap();
    let write = |path: &str, text: &str| {
        std::fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
        std::fs::write(root.path().join(path), text).unwrap();
        get_available_bytes_under(root.path())
    };
    assert_eq!(write("proc/self/cgroup", "4:cpu,memory:/old\n0::/outer/inner\n"), None);
    assert_eq!(write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n"), Some(8000 << 10));
    assert_eq!(write("sys/fs/cgroup/outer/inner/memory.max", "max\n"), Some(8000 << 10));
    assert_eq!(write("sys/fs/cgroup/outer/memory.max", "7000\n"), Some(7000));
    assert_eq!(write("sys/fs/cgroup/outer/memory.stat", "anon_thp 5\nanon 1000\nfile 4000\nshmem 100\n"), Some(5900));
    assert_eq!(write("sys/fs/cgroup/memory.high", "5000\n"), Some(5000));
    assert_eq!(write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "4000\n"), Some(4000));
    assert_eq!(write("sys/fs/cgroup/memory/old/memory.stat", "total_rss 4500\n"), Some(0));
}
