//! The gated delta net. docs/results.md has the formula.
//!
//! Each output element (a column) depends on one row of the state only. The kernel keeps a few such rows transposed in
//! L1, a column in each lane, so a token is one pass over them without horizontal operations.

mod kernel;
mod plan;
#[cfg(feature = "trial")]
pub(crate) mod testing;
mod tree;

use super::View;
use super::layer::Indices;

/// Chunks are multiples of this many columns, and so must the head dimension be.
pub(crate) const COLUMN_TILE: usize = 32;
/// The maximum head dimension.
pub(crate) const MAX_HEAD_DIM: usize = 256;

/// The integer operands whose values are checked while the op runs.
#[derive(Clone, Copy, PartialEq)]
enum IndexKind {
    StateRow,
    SnapshotRow,
    ReplayCount,
    TreeToken,
    TreeLevel,
    /// A level that the walk loads before it has saved it.
    UnsavedTreeLevel,
}

/// An integer that is out of range.
type InvalidIndex = (IndexKind, i64);

/// All views are f32. A state has `state_length = heads * head_dim * head_dim` floats, indexed by head, then column,
/// then key element.
#[derive(Clone, Copy)]
pub(crate) struct DeltaNet {
    /// `[head_dim, key_heads, tokens, key_sequences]`, like `keys`. Head `h` reads key head `h % key_heads`, and
    /// `sequences / key_sequences` consecutive sequences share a key sequence.
    pub queries: View,
    pub keys: View,
    /// `[head_dim, heads, tokens, sequences]`, like `out`.
    pub values: View,
    /// `[1 or head_dim, heads, tokens, sequences]`: the logarithm of the decay, per head or per key element.
    pub gates: View,
    /// `[1, heads, tokens, sequences]`.
    pub betas: View,
    /// `[state_length, sequences]`: the initial states.
    pub states: View,
    pub out: View,
    /// `[state_length, sequences, slots]`. Slot `i` receives the state from `i` tokens before the end. Slots from
    /// `tokens` on are not written.
    pub snapshots: View,
}

/// Rows of a `table` of states, selected by `indices`: the operands of a GET_ROWS or a SET_ROWS.
#[derive(Clone, Copy)]
pub(crate) struct IndexedStates {
    pub table: View,
    pub indices: Indices,
}

/// The optional operands of a delta net. None of them changes the arithmetic, so all forms give the same bits.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extensions {
    pub raw_gates: Option<RawGates>,
    pub pending: Option<PendingTokens>,
    /// The initial states, which are read in place. It replaces the memory of [`DeltaNet::states`].
    pub state_rows: Option<IndexedStates>,
    /// The destination of each `[sequence, slot]`. It replaces the memory of [`DeltaNet::snapshots`].
    pub snapshot_rows: Option<IndexedStates>,
    /// The tokens are the nodes of a tree, which this i32 view of shape `[steps, 3]` traverses; see `tree.rs`. It needs
    /// one sequence, at most one snapshot, and no `pending` tokens.
    pub tree_walk: Option<View>,
}

/// The op's gates and betas are pre-activations: `gate = softplus(gate + dt_bias) * a` and `beta = sigmoid(beta)`. It
/// needs one gate per head. Both views are f32 `[1, heads]`.
#[derive(Clone, Copy)]
pub(crate) struct RawGates {
    pub dt_bias: View,
    pub a: View,
}

/// Tokens of the previous batch that advance the state before the op's own, and have no output. The views have the
/// shapes of the op's, with the same capacity in place of `tokens`. The gates and betas are never raw.
#[derive(Clone, Copy)]
pub(crate) struct PendingTokens {
    pub keys: View,
    pub values: View,
    pub gates: View,
    pub betas: View,
    /// For each sequence, the number of tokens to replay, up to the capacity.
    pub counts: Indices,
    /// Whether the only snapshot is the state after the replay, so that the op's own tokens can be rolled back.
    pub commits_replay: bool,
}
