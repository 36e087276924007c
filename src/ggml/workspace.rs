//! Ternel's buffers and cached plans. A graph holds a workspace exclusively while it runs, so several contexts can
//! compute at once without a lock.

use super::plan_cache::PlanCache;
use crate::op::schedule::BufferPool;
use crate::system::get_free_address_space;
use crate::system::memory::check_headroom;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

/// Under an address-space limit, an idle workspace is kept only if the host can still map this multiple of its size.
const MIN_FREE_SPACE_RATIO: usize = 256;

static IDLE_WORKSPACES: [AtomicPtr<Workspace>; 16] = [const { AtomicPtr::new(null_mut()) }; 16];

#[derive(Default)]
pub(super) struct Workspace {
    pub pool: BufferPool,
    pub plans: PlanCache,
}

impl Workspace {
    /// Returns an idle workspace or a new one, or `None` if memory is exhausted.
    pub fn acquire() -> Option<Box<Self>> {
        match IDLE_WORKSPACES.iter().map(|slot| slot.swap(null_mut(), Ordering::Acquire)).find(|idle| !idle.is_null()) {
            // SAFETY: `idle` comes from `Box::into_raw`, and the swap has removed it from its slot.
            Some(idle) => Some(unsafe { Box::from_raw(idle) }),
            None => check_headroom().map(|()| Box::default()),
        }
    }

    /// Keeps the workspace for a later graph, if a slot is free.
    pub fn release(self: Box<Self>) {
        let workspace = Box::into_raw(self);
        let try_store = |slot: &AtomicPtr<Self>| {
            slot.compare_exchange(null_mut(), workspace, Ordering::Release, Ordering::Relaxed).is_ok()
        };
        if !IDLE_WORKSPACES.iter().any(try_store) {
            // SAFETY: no slot holds `workspace`, so this thread still owns it.
            drop(unsafe { Box::from_raw(workspace) });
        }
    }

    /// Whether keeping it between graphs could make one of the host's own allocations fail.
    pub fn could_starve_host(&self) -> bool {
        let bytes = self.pool.allocated_bytes() + self.plans.estimate_bytes();
        get_free_address_space().is_some_and(|free_bytes| free_bytes / MIN_FREE_SPACE_RATIO < bytes)
    }
}
