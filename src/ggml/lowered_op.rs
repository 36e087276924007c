//! The result of lowering a node.

use crate::ggml::case::ValidationCase;
use crate::ggml::report::{FallbackReason, OpCategory};
use crate::op::schedule::Planner;
use std::ops::Range;

/// A node that Ternel can compute.
pub(super) struct LoweredOp {
    pub category: OpCategory,
    /// Adds the node's tasks. They are valid while the node and its sources keep their addresses and shapes.
    pub add_tasks: Box<dyn Fn(&mut Planner)>,
    /// The case on which the host must match Ternel before the op is used.
    pub case: ValidationCase,
    /// The indices of the sources that may have exactly the output's elements. Any other overlap falls back.
    pub in_place_sources: Range<usize>,
}

impl LoweredOp {
    /// A layer op that does not run in place.
    pub fn new(case: ValidationCase, add_tasks: impl Fn(&mut Planner) + 'static) -> Self {
        Self { category: OpCategory::Layers, add_tasks: Box::new(add_tasks), case, in_place_sources: 0..0 }
    }

    pub fn with_in_place_sources(self, in_place_sources: Range<usize>) -> Self {
        Self { in_place_sources, ..self }
    }
}

/// `None` for an op or a form that Ternel does not implement, and an error where the reason is more specific.
pub(super) type Lowering = Option<Result<LoweredOp, (OpCategory, FallbackReason)>>;

pub(super) fn require(condition: bool, reason: FallbackReason) -> Result<(), FallbackReason> {
    if condition { Ok(()) } else { Err(reason) }
}
