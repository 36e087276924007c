//! Windows' side of [`super`].

use std::ops::Range;
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN, GetModuleHandleExW,
};
use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_DECOMMIT, MEM_MAPPED, MEM_RELEASE, MEM_RESERVE, MEMORY_BASIC_INFORMATION, PAGE_READONLY,
    PAGE_READWRITE, VirtualAlloc, VirtualFree, VirtualQuery, VirtualUnlock,
};
use windows_sys::Win32::System::ProcessStatus::K32QueryWorkingSetEx;
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

pub(super) fn get_page_bytes() -> usize {
    4096
}

/// Calls `visit` with each mapping in address order, until it returns `None`.
pub(super) fn visit_read_only_mappings(mut visit: impl FnMut(Range<usize>) -> Option<()>) -> Option<()> {
    let mut address = 0usize;
    // SAFETY: `region` is plain data of the size that is passed, and any address may be queried.
    unsafe {
        let mut region: MEMORY_BASIC_INFORMATION = std::mem::zeroed();
        while VirtualQuery(address as *const _, &raw mut region, size_of_val(&region)) != 0 {
            address = region.BaseAddress.addr() + region.RegionSize;
            if (region.State, region.Type, region.AllocationProtect, region.Protect)
                == (MEM_COMMIT, MEM_MAPPED, PAGE_READONLY, PAGE_READONLY)
            {
                visit(region.BaseAddress.addr()..address)?;
            }
        }
    }
    Some(())
}

/// # Safety
/// None; the signature is that of the other systems.
pub(super) unsafe fn is_page_locked(address: usize) -> bool {
    // The bits `Valid` and `Locked` of `PSAPI_WORKING_SET_EX_BLOCK`.
    const VALID_AND_LOCKED: usize = 1 | 1 << 22;
    let mut information = [address, 0];
    // SAFETY: `information` has the layout of one `PSAPI_WORKING_SET_EX_INFORMATION`.
    unsafe {
        K32QueryWorkingSetEx(GetCurrentProcess(), information.as_mut_ptr().cast(), size_of_val(&information) as u32)
    };
    information[1] & VALID_AND_LOCKED == VALID_AND_LOCKED
}

/// # Safety
/// `pages` must be whole pages of a file mapping that are not locked.
pub(super) unsafe fn release_file_pages(pages: Range<usize>) {
    // SAFETY: unlocking pages that are not locked only removes them from the working set.
    unsafe { VirtualUnlock(pages.start as *const _, pages.len()) };
}

/// # Safety
/// `pages` must be whole pages from [`map_pages`] that are no longer used.
pub(super) unsafe fn discard_pages(pages: Range<usize>) {
    // SAFETY: nothing accesses `pages` again.
    unsafe { VirtualFree(pages.start as *mut _, pages.len(), MEM_DECOMMIT) };
}

/// Returns null on failure.
pub(super) fn map_pages(byte_count: usize) -> *mut u8 {
    // SAFETY: a new allocation affects no other memory.
    unsafe { VirtualAlloc(std::ptr::null(), byte_count, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE) }.cast()
}

/// # Safety
/// `start` must come from [`map_pages`], and must not be used afterwards.
pub(super) unsafe fn unmap_pages(start: *mut u8, _byte_count: usize) {
    // SAFETY: this is exactly one unused allocation.
    unsafe { VirtualFree(start.cast(), 0, MEM_RELEASE) };
}

/// Keeps the library that contains Ternel loaded until the process exits.
pub(crate) fn keep_library_loaded() {
    let (flags, mut module) =
        (GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN, std::ptr::null_mut());
    // SAFETY: with these flags the name is any address in the module, and `module` is valid for writes.
    unsafe { GetModuleHandleExW(flags, keep_library_loaded as *const u16, &raw mut module) };
}

/// The physical memory that is free or on the standby list, within the process's commit limit.
pub(crate) fn get_available_bytes() -> Option<usize> {
    // SAFETY: `status` is plain data, with its size in `dwLength`.
    unsafe {
        let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..std::mem::zeroed() };
        (GlobalMemoryStatusEx(&raw mut status) != 0).then(|| status.ullAvailPhys.min(status.ullAvailPageFile) as usize)
    }
}
