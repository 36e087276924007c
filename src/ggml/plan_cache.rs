//! Recently used plans, looked up by a fingerprint of the graph.

use super::abi::{Opaque, Tensor};
use super::host::Host;
use super::policy::has_seen_ternary_weights;
use super::repack::get_generation;
use super::report::GraphStats;
use super::rewritten::RewrittenGraph;
use crate::system::memory::try_with_capacity;

/// Enough for the prompt and the decode step of a model and of its draft model, whatever their sizes.
const MIN_PLAN_COUNT: usize = 4;
/// Beyond that count, the cache is limited by size. A scheduler that offloads part of a model sends the CPU one or more
/// small graphs for each layer, and this holds about 7000 nodes.
const MAX_CACHE_BYTES: usize = 8 << 20;

pub(super) struct CachedPlan {
    fingerprint: Vec<u64>,
    repack_generation: u64,
    /// `None` if every node stays with the host.
    pub rewritten: Option<RewrittenGraph>,
    pub stats: GraphStats,
}

impl CachedPlan {
    /// The tasks take about twice the memory of the fingerprint.
    fn estimate_bytes(&self) -> usize {
        3 * size_of_val(&self.fingerprint[..]) + 4096
    }
}

/// Everything that a plan depends on.
#[derive(Clone, Copy)]
pub(super) struct PlanKey<'a> {
    host: &'a Host,
    graph: Opaque,
    thread_count: usize,
    repack_generation: u64,
}

fn describe_tensor(tensor: &Tensor) -> [u64; 12] {
    let [ne0, ne1, ne2, ne3] = tensor.ne.map(|count| count as u64);
    let [nb0, nb1, nb2, nb3] = tensor.nb.map(|stride| stride as u64);
    let [data, buffer, base] = [tensor.data.addr(), tensor.buffer.addr(), tensor.view_src.addr()].map(|x| x as u64);
    let type_and_op = u64::from(tensor.type_id) << 32 | u64::from(tensor.op);
    [type_and_op, ne0, ne1, ne2, ne3, nb0, nb1, nb2, nb3, data, buffer, base]
}

impl<'a> PlanKey<'a> {
    /// # Safety
    /// `graph` must be a graph of `host` that lives, with its tensors, for as long as the key.
    pub unsafe fn new(host: &'a Host, graph: Opaque, thread_count: usize) -> Self {
        Self { host, graph, thread_count, repack_generation: get_generation() }
    }

    /// Passes the fingerprint to `visit` in pieces, until it returns false. ggml reuses addresses, so nothing shorter
    /// proves that a graph is unchanged.
    fn visit_fingerprint(self, mut visit: impl FnMut(&[u64]) -> bool) -> bool {
        let Self { host, graph, thread_count, repack_generation } = self;
        // SAFETY: `graph` and its tensors are live, and each index is below `node_count`.
        unsafe {
            let node_count = (host.nodes.ggml_graph_n_nodes)(graph);
            let host_address = std::ptr::from_ref(host).addr() as u64;
            visit(&[
                host_address,
                thread_count as u64,
                node_count as u64,
                has_seen_ternary_weights().into(),
                host.is_numa().into(),
                repack_generation,
            ]) && (0..node_count).map(|index| &*(host.nodes.ggml_graph_node)(graph, index)).all(|node| {
                let source_mask = node.src.iter().fold(0, |mask, source| mask << 1 | u64::from(!source.is_null()));
                visit(&[std::ptr::from_ref(node).addr() as u64, source_mask << 32 | u64::from(node.flags as u32)])
                    && visit(&describe_tensor(node))
                    && visit(&bytemuck::cast::<_, [u64; 8]>(node.op_params))
                    && node
                        .src
                        .iter()
                        .filter_map(|source| source.as_ref())
                        .all(|source| visit(&describe_tensor(source)))
            })
        }
    }

    fn matches(self, mut fingerprint: &[u64]) -> bool {
        self.visit_fingerprint(|words| {
            let stored = fingerprint.split_off(..words.len());
            stored.is_some_and(|stored| stored.iter().zip(words).fold(0, |bits, (a, b)| bits | a ^ b) == 0)
        })
    }
}

/// The most recently used plan is first.
#[derive(Default)]
pub(super) struct PlanCache(Vec<CachedPlan>);

impl PlanCache {
    /// Moves the plan for `key` to the front. Returns false if there is none.
    pub fn promote(&mut self, key: PlanKey<'_>) -> bool {
        let index = self.0.iter().position(|plan| key.matches(&plan.fingerprint));
        index.inspect(|&index| self.0[..=index].rotate_right(1)).is_some()
    }

    pub fn first(&self) -> Option<&CachedPlan> {
        self.0.first()
    }

    /// Inserts a plan at the front, and evicts the least recently used ones. Returns `None` if memory is exhausted.
    pub fn insert(&mut self, key: PlanKey<'_>, rewritten: Option<RewrittenGraph>, stats: GraphStats) -> Option<()> {
        let mut length = 0;
        key.visit_fingerprint(|words| (length += words.len(), true).1);
        let mut fingerprint = try_with_capacity(length)?;
        key.visit_fingerprint(|words| (fingerprint.extend_from_slice(words), true).1);
        // The generation only grows, so older plans can never match again.
        self.0.retain(|plan| plan.repack_generation >= key.repack_generation);
        self.0.try_reserve(1).ok()?;
        self.0.insert(0, CachedPlan { fingerprint, repack_generation: key.repack_generation, rewritten, stats });
        while self.0.len() > MIN_PLAN_COUNT && self.estimate_bytes() > MAX_CACHE_BYTES {
            self.0.pop();
        }
        Some(())
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn estimate_bytes(&self) -> usize {
        self.0.iter().map(CachedPlan::estimate_bytes).sum()
    }
}
