//! The delta net over a tree of draft tokens. Each token continues from its parent's state, so it gets the bits that
//! decoding its path from the root would give.
//!
//! ```text
//! walk: [token, load_level, save_level][step] i32      levels: [MAX_LEVELS + 1][COLUMN_TILE][head_dim] f32, in scratch
//!
//! for each COLUMN_TILE columns, for step until token < 0:
//!     if load_level >= 0: state = levels[load_level]
//!     state = advance(state, token)
//!     if save_level >= 0: levels[save_level] = state
//! ```

use super::kernel::{Segment, delta_net_entry, get_tile_bytes};
use super::{COLUMN_TILE, DeltaNet, IndexKind, InvalidIndex};
use crate::Isa;
use crate::op::View;
use std::ops::Range;

/// The number of states that a walk can save. A further level holds a state that is not saved.
pub(super) const MAX_LEVELS: usize = 16;

/// The bytes of scratch that [`walk_tree`] needs after the kernel's tile.
pub(super) fn get_level_bytes(head_dim: usize) -> usize {
    (MAX_LEVELS + 1) * size_of::<f32>() * COLUMN_TILE * head_dim
}

/// Computes `columns` of each visited token's output, and of `final_state` if given. Fails if a token or a
/// level is out of range, or a level is loaded before it is saved.
///
/// # Safety
/// `isa` must be supported. `op` must have valid views and one sequence, and `walk` three rows of `walk.ne[0]` readable
/// i32. `columns` must be multiples of `COLUMN_TILE` in `op`. `initial_state` must be a readable state and `final_state` a
/// writable one. `scratch` must be aligned to a cache line, with [`get_tile_bytes`] plus [`get_level_bytes`].
pub(super) unsafe fn walk_tree(
    isa: Isa,
    op: &DeltaNet,
    walk: &View,
    columns: Range<usize>,
    (initial_state, final_state): (*mut f32, Option<*mut f32>),
    scratch: *mut u8,
) -> Result<(), InvalidIndex> {
    debug_assert!(walk.ne[1..] == [3, 1, 1] && op.values.ne[3] == 1);
    let ([head_dim, _, token_count, _], kernel) = (op.values.ne, delta_net_entry(isa));
    let (levels, level_length) = (scratch.wrapping_add(get_tile_bytes(head_dim)).cast::<f32>(), COLUMN_TILE * head_dim);
    for first_column in columns.step_by(COLUMN_TILE) {
        // The kernel adds `offset` to every state pointer, but a level holds only the current columns.
        let offset = first_column * head_dim;
        let get_level_ptr = |level: usize| levels.wrapping_add(level * level_length).wrapping_sub(offset);
        let (mut state, mut is_saved) = (initial_state, [false; MAX_LEVELS]);
        for step in 0..walk.ne[0] {
            // SAFETY: each of the three rows of `walk` has `walk.ne[0]` integers.
            let entries =
                [0, 1, 2].map(|row| unsafe { walk.row_ptr([row, 0, 0]).cast::<i32>().add(step).read_unaligned() });
            let [Some(token), load_level, save_level] = entries.map(|entry| usize::try_from(entry).ok()) else { break };
            if token >= token_count {
                return Err((IndexKind::TreeToken, token as i64));
            }
            if let Some(level) = load_level.max(save_level).filter(|&level| level >= MAX_LEVELS) {
                return Err((IndexKind::TreeLevel, level as i64));
            }
            if let Some(level) = load_level {
                state =
                    is_saved[level].then(|| get_level_ptr(level)).ok_or((IndexKind::UnsavedTreeLevel, level as i64))?;
            }
            if let Some(level) = save_level {
                is_saved[level] = true;
            }
            let next_state = get_level_ptr(save_level.unwrap_or(MAX_LEVELS));
            let segment = Segment { op, tokens: token..token + 1, snapshots: &[next_state] };
            // SAFETY: `token < token_count`, and `state` and `next_state` have `level_length` floats at `offset`.
            unsafe { kernel(&[segment], 0, first_column..first_column + COLUMN_TILE, state, scratch) };
            state = next_state;
        }
        if let Some(final_state) = final_state {
            // SAFETY: `state` and `final_state` have `level_length` floats at `offset`.
            unsafe { final_state.add(offset).copy_from(state.wrapping_add(offset), level_length) };
        }
    }
    Ok(())
}
