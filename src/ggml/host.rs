//! One ggml's functions. Its struct layouts are checked once, by behaviour and never by version number.

use super::abi::{
    Buffers, Context, Cplan, FLAG_COMPUTE, Find, Graphs, Nodes, TYPE_F32, TYPE_I32, Types, function, text,
};
use super::buffer_hook::has_known_free_slot;
use super::case::ValidationCase;
use super::report::FallbackReason;
use crate::op::matmul::FromFloat;
use crate::registry::Registry;
use crate::simd::FloatExceptionMask;
use crate::{Activation, Engine};
use std::ptr::null_mut;

pub(crate) type CheckedHost = Result<Host, FallbackReason>;

pub(crate) struct Host {
    pub graphs: Graphs,
    pub(super) nodes: Nodes,
    pub(super) types: Types,
    /// `None` if Ternel cannot tell when the host frees a buffer.
    pub(super) buffers: Option<Buffers>,
    /// The host's quantizer for each activation format, or `None` where Ternel's faster one gives the same bits.
    pub(super) quantizers: [Option<FromFloat>; Activation::ALL.len()],
    ggml_is_numa: Option<unsafe extern "C" fn() -> bool>,
    /// Each case that has been run, and whether the host matched Ternel.
    pub(super) validations: Registry<(ValidationCase, bool)>,
}

/// Creates tensors and a plan with the host's constructors, and returns whether each field has the offset in `abi`.
///
/// # Safety
/// `graphs`, `nodes` and `context` must belong to one ggml. `context` must have capacity for 8 tensors and a graph of 8.
unsafe fn has_known_layout(graphs: &Graphs, nodes: &Nodes, context: &Context<'_>) -> bool {
    let mut data = 0u8;
    // SAFETY: the shapes are legal, nothing is computed, and a tensor is larger than `Tensor` in every ggml.
    unsafe {
        let (weights, input) = (context.tensor(TYPE_F32, [2, 3, 5, 1]), context.tensor(TYPE_F32, [2, 1, 5, 1]));
        let ids = context.tensor(TYPE_I32, [4, 5, 1, 1]);
        let routed = (graphs.ggml_mul_mat_id)(context.raw, weights, input, ids);
        let scaled = (nodes.ggml_scale_inplace)(context.raw, routed, 2.5);
        let tensors_match = ((*ids).type_id, (*routed).type_id, (*ids).op, (*scaled).flags)
            == (TYPE_I32, TYPE_F32, 0, 0)
            && (*routed).buffer.is_null()
            && ((*routed).ne, (*routed).nb) == ([3, 4, 5, 1], [4, 12, 48, 240])
            && (&(*routed).src)[..4] == [weights, input, ids, null_mut()]
            && ((*scaled).view_src, (*scaled).op_params[0] as u32) == (routed, 2.5f32.to_bits())
            && text((nodes.ggml_op_desc)(routed)) == "MUL_MAT_ID";
        if !tensors_match {
            return false;
        }
        (*ids).data = &raw mut data;
        let graph = context.graph(8);
        (graphs.ggml_build_forward_expand)(graph, scaled);
        let Cplan { work_data, n_threads, threadpool, abort_callback, use_ref, .. } =
            (graphs.ggml_graph_plan)(graph, 3, null_mut()).0;
        (nodes.ggml_get_data)(ids) == &raw mut data
            && ((*scaled).flags, n_threads, use_ref) == (FLAG_COMPUTE, 3, 0)
            && (work_data, threadpool, abort_callback) == (null_mut(), null_mut(), [null_mut(); 2])
    }
}

/// ggml's Q8_K quantizer is scalar, and costs more than a small matmul. Ternel's may replace it only if
/// the two match where builds can differ: near halves, where a fused multiply-add rounds the other
/// way, and on ties and zeros. The values are ordinary ones, since a host may assert that.
///
/// # Safety
/// `from_float` must be a host's Q8_K quantizer.
unsafe fn matches_ternel_q8_k(from_float: FromFloat) -> bool {
    let near_halves = |extreme: f32| {
        (0..256)
            .map(move |index| if index == 0 { extreme } else { (index as f32 - 127.5).min(126.5) / 127.0 * extreme })
    };
    let mut values: Vec<f32> =
        [1.0, -0.3, 7e4, 1e-5, 3.0, -5.0, 1.1, 1.2, 0.0].into_iter().flat_map(near_halves).collect();
    (values[4 * 256 + 99], values[5 * 256 + 99]) = (-3.0, 5.0);
    let mut ternel_blocks = vec![0u32; values.len() / 256 * Activation::Q8_K.block_bytes() / 4];
    let mut host_blocks = ternel_blocks.clone();
    // SAFETY: `host_blocks` holds one Q8_K block for every 256 of `values`.
    unsafe { from_float(values.as_ptr(), host_blocks.as_mut_ptr().cast(), values.len() as i64) };
    Engine::default()
        .quantize_activations(Activation::Q8_K, &values, bytemuck::cast_slice_mut(&mut ternel_blocks))
        .is_ok()
        && ternel_blocks == host_blocks
}

impl Host {
    /// # Safety
    /// `find` must return the functions of one ggml, which stays loaded.
    pub unsafe fn new(find: Find<'_>) -> CheckedHost {
        let _guard = FloatExceptionMask::new();
        // SAFETY: `find` returns the functions of one ggml. Every ggml has the ids of Q8_0 and Q8_K.
        unsafe {
            let (Ok(types), Ok(graphs), Ok(nodes)) = (Types::find(find), Graphs::find(find), Nodes::find(find)) else {
                return Err(FallbackReason::HostTooOld);
            };
            // Without this function the host's plan ends before `use_ref`.
            if find(c"ggml_backend_cpu_set_use_ref").is_null() {
                return Err(FallbackReason::HostTooOld);
            }
            if !has_known_layout(
                &graphs,
                &nodes,
                &Context::try_new(&graphs, 8, &[8]).ok_or(FallbackReason::OutOfMemory)?,
            ) {
                return Err(FallbackReason::UnknownLayout);
            }
            let [q8_0, q8_k] = Activation::ALL.map(|activation| {
                let from_float = (*(types.ggml_get_type_traits_cpu)(activation.ggml_type())).from_float;
                from_float
                    .filter(|_| types.activation(activation.ggml_type()) == Some(activation))
                    .ok_or(FallbackReason::UnknownLayout)
            });
            let quantizers = [Some(q8_0?), Some(q8_k?).filter(|&q8_k| !matches_ternel_q8_k(q8_k))];
            let buffers = Buffers::find(find).ok().filter(|buffers| has_known_free_slot(buffers));
            let ggml_is_numa = function(find, c"ggml_is_numa");
            Ok(Self { graphs, nodes, types, buffers, quantizers, ggml_is_numa, validations: Registry::new() })
        }
    }

    /// Whether the program has enabled a NUMA strategy, on a system with several nodes.
    pub(super) fn is_numa(&self) -> bool {
        // SAFETY: the host stays loaded, and the function only reads a global.
        self.ggml_is_numa.is_some_and(|is_numa| unsafe { is_numa() })
    }
}
