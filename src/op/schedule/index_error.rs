//! The report of an expert or row index that a task found out of range.

use std::fmt::{self, Display, Formatter};
use std::sync::Mutex;

#[derive(Clone, Copy)]
pub(crate) struct IndexError {
    pub(super) op_name: &'static str,
    pub(super) name: &'static str,
    pub(super) value: i64,
    pub(super) limit_name: &'static str,
    pub(super) limit: usize,
}

impl Display for IndexError {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        let Self { op_name, name, value, limit_name, limit } = self;
        write!(formatter, "{op_name}: {name} {value} is out of range ({limit_name} = {limit})")
    }
}

/// Holds the first error of a run. It never blocks: a thread that finds it locked has lost to another report.
#[derive(Default)]
pub(super) struct IndexErrorSlot(Mutex<Option<IndexError>>);

impl IndexErrorSlot {
    pub fn report(&self, error: IndexError) {
        if let Ok(mut first) = self.0.try_lock() {
            first.get_or_insert(error);
        }
    }

    pub fn take(&self) -> Option<IndexError> {
        self.0.try_lock().ok()?.take()
    }
}
