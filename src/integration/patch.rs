//! The entry points for a ggml that was built with the patch. It passes in a lookup function, because a static
//! host has no `dlsym`. patches/ggml-ternel.c declares these functions.

use crate::ggml::dot::{Call, DotDispatch, Q2_0_Q8_0};
use crate::ggml::{CheckedHost, Competitor, Host, compute_with_cplan, must_reject_op};
use crate::registry::Registry;
use std::ffi::{CStr, c_char, c_int, c_void};

/// Returns the address of the ggml function with this name, or null.
type Lookup = unsafe extern "C" fn(name: *const c_char) -> *mut c_void;

struct PatchedHost {
    lookup: usize,
    host: CheckedHost,
    dot: DotDispatch,
}

/// # Safety
/// `lookup` must return the functions of one ggml.
unsafe fn get_patched_host(lookup: Lookup) -> &'static PatchedHost {
    static HOSTS: Registry<PatchedHost> = Registry::new();
    HOSTS.find(|host| host.lookup == lookup as usize).unwrap_or_else(|| {
        // SAFETY: `lookup` returns the functions of one ggml, and `name` is a C string.
        unsafe {
            let find = |name: &CStr| lookup(name.as_ptr());
            HOSTS.add(PatchedHost {
                lookup: lookup as usize,
                host: Host::new(&find),
                dot: DotDispatch::for_host(&Q2_0_Q8_0, &find),
            })
        }
    })
}

/// The start of `ggml_graph_compute`, which Ternel calls again with the rewritten graph. Returns whether it has
/// set the status; otherwise ggml computes the graph itself.
#[unsafe(no_mangle)]
unsafe extern "C" fn ternel_ggml_graph_compute(
    lookup: Lookup,
    graph: *mut c_void,
    plan: *mut c_void,
    status: *mut c_int,
) -> bool {
    // SAFETY: ggml passes its `lookup`, a `graph` that is ready to compute, its `plan`, and a writable `status`.
    unsafe {
        let host = &get_patched_host(lookup).host;
        let run = |rewritten| {
            host.as_ref()
                .map_or(crate::ggml::abi::FAILED, |host| (host.graphs.ggml_graph_compute)(rewritten, plan.cast()))
        };
        compute_with_cplan(host, graph, plan.cast(), run).inspect(|&outcome| status.write(outcome)).is_some()
    }
}

/// Whether the CPU device must reject an op, so that its weights are not repacked.
#[unsafe(no_mangle)]
unsafe extern "C" fn ternel_ggml_keeps_plain(lookup: Lookup, op: *const c_void) -> bool {
    // SAFETY: ggml passes its `lookup` and a live tensor `op`.
    unsafe {
        get_patched_host(lookup)
            .host
            .as_ref()
            .is_ok_and(|host| must_reject_op(host, op.cast(), Competitor::RepackingBuffer))
    }
}

/// Q2_0's dot product, by Ternel or by ggml.
#[unsafe(no_mangle)]
unsafe extern "C" fn ternel_ggml_vec_dot_q2_0(
    lookup: Lookup,
    n: c_int,
    s: *mut f32,
    bs: usize,
    vx: *const c_void,
    bx: usize,
    vy: *const c_void,
    by: usize,
    nrc: c_int,
) {
    // SAFETY: ggml passes its `lookup`, a writable `s`, and rows `vx` and `vy` of `n` elements.
    unsafe { get_patched_host(lookup).dot.call(&Q2_0_Q8_0, Call { n, s, bs, vx, bx, vy, by, nrc }) }
}
