//! `ROPE`.

use crate::ggml::case::{Fill, ValidationCase};
use crate::ggml::lowered_op::LoweredOp;
use crate::ggml::node::Node;
use crate::op::layer::{Rope, RopeMode, Yarn};
use crate::op::schedule::Planner;

/// The indices of the parameters.
const N_DIMS: usize = 1;
const MODE: usize = 2;
const N_CTX_ORIG: usize = 4;
const FREQ_BASE: usize = 5;
const FREQ_SCALE: usize = 6;
const EXT_FACTOR: usize = 7;
const ATTN_FACTOR: usize = 8;
/// `beta_fast` and `beta_slow`.
const BETAS: [usize; 2] = [9, 10];
const SECTIONS: [usize; 4] = [11, 12, 13, 14];

/// The modes.
const NORMAL: i32 = 0;
const NEOX: i32 = 2;
const MROPE: i32 = 8;
const IMROPE: i32 = 40;

pub(super) fn lower(node: Node<'_>) -> Option<LoweredOp> {
    let known_parameters =
        [&[N_DIMS, MODE, N_CTX_ORIG, FREQ_BASE, FREQ_SCALE, EXT_FACTOR, ATTN_FACTOR][..], &BETAS, &SECTIONS].concat();
    let sections = SECTIONS.map(|parameter| node.integer_parameter(parameter) as u32 as usize);
    let mode = match node.integer_parameter(MODE) {
        NORMAL => RopeMode::Normal,
        NEOX => RopeMode::Neox,
        MROPE if sections != [0; 4] => RopeMode::Mrope(sections),
        IMROPE if sections != [0; 4] => RopeMode::Imrope(sections),
        _ => return None,
    };
    let (ext_factor, n_ctx_orig) = (node.float_parameter(EXT_FACTOR), node.integer_parameter(N_CTX_ORIG) as f32);
    let (out, input) = (node.f32_view()?, node.source(0)?.f32_view()?);
    let rope = Rope {
        positions: node.source(1)?.typed_view("i32")?,
        freq_factors: node.optional_view(2, Node::f32_view)?,
        n_dims: usize::try_from(node.integer_parameter(N_DIMS)).ok()?,
        mode,
        freq_base: node.float_parameter(FREQ_BASE),
        freq_scale: node.float_parameter(FREQ_SCALE),
        attn_factor: node.float_parameter(ATTN_FACTOR),
        yarn: (ext_factor != 0.0).then(|| Yarn {
            ext_factor,
            n_ctx_orig,
            betas: BETAS.map(|index| node.float_parameter(index)),
        }),
    };
    let is_supported = node.has_only(3, &known_parameters)
        && out.ne == input.ne
        && (rope.n_dims.is_multiple_of(2) && (2..=out.ne[0]).contains(&rope.n_dims))
        && rope.positions.ne == [out.ne[2] * mode.positions_per_token(), 1, 1, 1]
        && rope.freq_factors.is_none_or(|freq_factors| freq_factors.ne[0] >= rope.n_dims / 2);
    // SAFETY: the views describe the node's tensors, and their shapes are checked here.
    let add_tasks = move |planner: &mut Planner| unsafe { rope.plan(planner, out, input) };
    is_supported.then(|| LoweredOp::new(create_case(node, mode), add_tasks).with_in_place_sources(0..1))
}

/// Positions up to 2000 turn the pairs on YaRN's ramp by many radians, while rounding errors in the angles stay small.
/// Both ends of the ramp fall halfway between two pairs, so any change to their rounding shows.
fn create_case(node: Node<'_>, mode: RopeMode) -> ValidationCase {
    let (n_dims, token_count) = (64, 4);
    let ne = [n_dims + 16, 2, token_count, 1];
    let inputs = [
        (ne, Fill::Uniform(-1.0, 1.0)),
        ([token_count * mode.positions_per_token(), 1, 1, 1], Fill::Indices(2003)),
        ([n_dims / 2, 1, 1, 1], Fill::Uniform(1.0, 4.0)),
    ];
    node.create_case(ne, &inputs)
        .with_integers([(N_DIMS, n_dims as i32), (N_CTX_ORIG, 4096)])
        .with_integers(SECTIONS.into_iter().zip([11, 9, 7, 5]))
        .with_floats(&[(FREQ_BASE, 1e4), (FREQ_SCALE, 0.25), (EXT_FACTOR, 0.75), (ATTN_FACTOR, 1.25)])
        .with_floats(&[(BETAS[0], 32.0), (BETAS[1], 1.0)])
        .with_tolerance(5e-3)
}
