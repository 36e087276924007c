//! Decides which supported ops stay with the host because it is faster, and which ops other kernels must not claim.

use super::abi::Tensor;
use super::host::Host;
use super::lower::matmul::{get_config, get_float_weight_type, is_supported_hadamard};
use super::node::Node;
use super::report::{FallbackReason, OpCategory};
use crate::settings::settings;
use crate::{Format, Isa};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// This is per process, because a split of a ternary model's graph may contain no ternary weights. llama.cpp's loader
/// asks the CPU device about every weight, so it is set before that model's first graph.
static HAS_SEEN_TERNARY_WEIGHTS: AtomicBool = AtomicBool::new(false);

pub(super) fn has_seen_ternary_weights() -> bool {
    HAS_SEEN_TERNARY_WEIGHTS.load(Relaxed)
}

/// What the policy knows about an op.
#[derive(Clone, Copy)]
enum Workload {
    TernaryMatmul { format: Format, token_count: i64 },
    Attention { has_float_cache: bool, token_count: i64 },
    Layer,
}

impl Workload {
    fn for_attention(keys: Option<Node<'_>>, token_count: i64) -> Self {
        let has_float_cache = keys.and_then(Node::data_type).is_some_and(|keys| !keys.is_quantized());
        Self::Attention { has_float_cache, token_count }
    }
}

/// What the policy knows about the CPU and the model.
#[derive(Clone, Copy)]
pub(super) struct Policy {
    /// `None` if `TERNEL_ISA` selects the ISA, which asks for every op.
    isa: Option<Isa>,
    /// Whether results must be the same for every batch size and CPU.
    is_ternary_model: bool,
    has_delta_net: bool,
}

impl Policy {
    /// The policy for a graph with `nodes`. It records any ternary weights among them.
    pub fn for_nodes(nodes: &[Node<'_>]) -> Self {
        if nodes.iter().any(|node| node.ternary_weight_type().is_some()) {
            HAS_SEEN_TERNARY_WEIGHTS.store(true, Relaxed);
        }
        Self {
            isa: Some(settings().isa).filter(|_| !settings().isa_is_forced),
            is_ternary_model: has_seen_ternary_weights(),
            has_delta_net: nodes.iter().any(|node| node.op() == "GATED_DELTA_NET"),
        }
    }

    /// The reason to leave a lowered node to the host, if there is one.
    pub fn find_fallback_reason(self, node: Node<'_>, category: OpCategory) -> Option<FallbackReason> {
        let [_, ne1, ne2, ne3] = node.tensor().ne;
        self.compare_with_host(match category {
            OpCategory::Matmul(format) => {
                // Dimension 1 of `MUL_MAT_ID` counts a token's experts.
                Workload::TernaryMatmul {
                    format,
                    token_count: ne2 * ne3 * if node.op() == "MUL_MAT" { ne1 } else { 1 },
                }
            }
            OpCategory::Attention => Workload::for_attention(node.source(1), ne2),
            OpCategory::Layers => Workload::Layer,
        })
    }

    /// Whether to fuse the attention that starts with `scores`, the matmul of the keys and the queries. If the host
    /// must also store the scores, fusing saves no time, and serves only to keep a ternary model's result the same.
    pub fn allows_attention_fusion(self, scores: Node<'_>, stores_scores: bool) -> bool {
        self.compare_with_host(Workload::for_attention(scores.source(0), scores.tensor().ne[1])).is_none()
            && (self.is_ternary_model || !stores_scores)
    }

    /// The thresholds come from the Arm estimates in docs/speed.md.
    fn compare_with_host(self, workload: Workload) -> Option<FallbackReason> {
        let is_host_faster = match (self.isa?, workload) {
            // The host's kernels are about as fast, and give the same bits.
            (
                Isa::DotProd | Isa::I8mm,
                Workload::TernaryMatmul { format: Format::TQ1_0 | Format::TQ2_0, token_count: 1 },
            ) => return Some(FallbackReason::HostGemvIsAsFast),
            // 0.8x to 0.9x for one token on the Cortex-A76 and the Neoverse N1, and 1.3x for four.
            (Isa::DotProd, Workload::Attention { has_float_cache, token_count }) => has_float_cache && token_count < 4,
            // Norms and routers reach only 0.7x to 0.9x there. A delta net's gain outweighs that.
            (Isa::DotProd, Workload::Layer) => !self.has_delta_net,
            _ => false,
        };
        (is_host_faster && !self.is_ternary_model).then_some(FallbackReason::HostIsFaster)
    }
}

/// The code that would compute a matmul in place of Ternel.
#[derive(Clone, Copy)]
pub(crate) enum Competitor {
    /// An extra buffer type of the CPU device that repacks weights as they are loaded: its own, AMX's or KleidiAI's.
    RepackingBuffer,
    #[cfg_attr(not(loader), allow(dead_code))]
    BlasDevice,
}

/// Whether a device's `supports_op` must reject `op`, so that Ternel computes it at every batch size.
///
/// # Safety
/// `op` must be null or a live tensor of `host`.
pub(crate) unsafe fn must_reject_op(host: &'static Host, op: *const Tensor, competitor: Competitor) -> bool {
    // SAFETY: `op` is null or a live tensor of `host`.
    let Some(node) = (unsafe { Node::new(host, op) }).filter(|node| node.is_matmul()) else { return false };
    let policy = Policy::for_nodes(&[node]);
    let is_contested = node.source(0).is_some_and(|weights| match competitor {
        Competitor::RepackingBuffer => weights.tensor().data.is_null() && !weights.has_standard_layout(),
        Competitor::BlasDevice => true,
    });
    let is_handled = || match node.ternary_weight_type() {
        Some(ternary) => OpCategory::Matmul(ternary.named).is_enabled() && get_config(node, ternary).is_ok(),
        None => {
            (get_float_weight_type(node).is_some() || is_supported_hadamard(node))
                && OpCategory::Layers.is_enabled()
                && policy.compare_with_host(Workload::Layer).is_none()
        }
    };
    is_contested && settings().should_replace_host_kernels() && is_handled()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_model_without_ternary_weights_on_dotprod_leaves_slower_ops_to_the_host() {
        let attention = |has_float_cache, token_count| Workload::Attention { has_float_cache, token_count };
        let workloads = [attention(true, 1), Workload::Layer, attention(true, 4), attention(false, 1)];
        let get_fallbacks = |isa, is_ternary_model, has_delta_net| {
            let policy = Policy { isa, is_ternary_model, has_delta_net };
            workloads.map(|workload| policy.compare_with_host(workload).is_some())
        };
        assert_eq!(get_fallbacks(Some(Isa::DotProd), false, false), [true, true, false, false]);
        assert_eq!(get_fallbacks(Some(Isa::DotProd), false, true), [true, false, false, false]);
        assert_eq!(get_fallbacks(Some(Isa::DotProd), true, false), [false; 4]);
        for isa in [None, Some(Isa::I8mm), Some(Isa::Avx2)] {
            assert_eq!(get_fallbacks(isa, false, false), [false; 4]);
        }
    }

    #[test]
    fn single_tokens_of_the_tq_formats_stay_with_an_arm_host() {
        let falls_back = |isa, format, token_count| {
            let policy = Policy { isa: Some(isa), is_ternary_model: true, has_delta_net: false };
            policy.compare_with_host(Workload::TernaryMatmul { format, token_count }).is_some()
        };
        assert!(falls_back(Isa::DotProd, Format::TQ1_0, 1) && falls_back(Isa::I8mm, Format::TQ2_0, 1));
        assert!(!falls_back(Isa::DotProd, Format::TQ2_0, 2) && !falls_back(Isa::DotProd, Format::Q2_0, 1));
        assert!(!falls_back(Isa::Avx2, Format::TQ2_0, 1));
    }
}
