//! A lock-free, append-only list. It has no lock that a forked child could inherit.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

/// Immutable records that live until the process exits.
///
/// Creating a record calls the dynamic loader, so no lock may be held meanwhile. Threads that race may
/// each add an equal record, which is harmless.
pub(crate) struct Registry<T> {
    newest: AtomicPtr<Node<T>>,
}

struct Node<T> {
    record: T,
    older: *mut Node<T>,
}

impl<T: Sync> Registry<T> {
    pub const fn new() -> Self {
        Self { newest: AtomicPtr::new(null_mut()) }
    }

    /// The newest record that satisfies `predicate`.
    #[inline]
    pub fn find(&'static self, predicate: impl Fn(&T) -> bool) -> Option<&'static T> {
        // SAFETY: nodes are complete before they are published, and are never modified or freed.
        let node = |address: *mut Node<T>| unsafe { address.as_ref() };
        let nodes = std::iter::successors(node(self.newest.load(Ordering::Acquire)), |newer| node(newer.older));
        nodes.map(|node| &node.record).find(|record| predicate(record))
    }

    pub fn add(&'static self, record: T) -> &'static T {
        let node = Box::into_raw(Box::new(Node { record, older: null_mut() }));
        // SAFETY: only this thread can reach `node` until the exchange succeeds, and is never freed.
        unsafe {
            let _ = self.newest.fetch_update(Ordering::AcqRel, Ordering::Acquire, |older| {
                (*node).older = older;
                Some(node)
            });
            &(*node).record
        }
    }
}
