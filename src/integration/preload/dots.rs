//! ggml's dot products.

use super::CallSiteCache;
use crate::ggml::FallbackReason;
use crate::ggml::dot::{Call, DotDispatch, DotSymbol, Q2_0_Q8_0};
use crate::registry::Registry;
use crate::system::Module;
use crate::{Activation, Format};
use std::ffi::{CStr, c_int, c_void};

/// Returns the dispatch for `caller` with the hosts that it pins, and whether `caller` is one of them.
fn resolve_dispatch(symbol: &DotSymbol, caller: Option<Module>) -> ((DotDispatch, Vec<Module>), bool) {
    let is_host = |module: &Module| module.is_ggml_with(symbol.name) && !module.find(c"ggml_blck_size").is_null();
    // SAFETY: the module is a ggml with this symbol, and the record keeps it loaded.
    let for_host = |module: &Module| unsafe { DotDispatch::for_host(symbol, &|name| module.find(name)) };
    if let Some(host) = caller.filter(is_host) {
        return ((for_host(&host), vec![host]), true);
    }
    // Other code may have this function from a host's traits table, and pass that host's blocks.
    let hosts: Vec<_> = Module::all().filter(is_host).collect();
    let is_compatible = |dispatch: &DotDispatch| {
        matches!(dispatch.fallback_reason, None | Some(FallbackReason::HostDotIsAsFast | FallbackReason::NoTunedIsa))
    };
    let (mut compatible, mut incompatible): (Vec<_>, Vec<_>) = hosts.iter().map(for_host).partition(is_compatible);
    let dispatch = match (compatible.pop(), incompatible.pop()) {
        (compatible, None) => DotDispatch::direct(symbol, compatible.and_then(|dispatch| dispatch.original_fn)),
        (None, Some(incompatible)) => incompatible,
        (Some(_), Some(_)) => DotDispatch::ambiguous(),
    };
    ((dispatch, hosts), false)
}

macro_rules! dot_products {
    ($($name:ident = $symbol:expr;)*) => {$(
        const _: () = {
            unsafe extern "C" fn dot(n: c_int, s: *mut f32, bs: usize, vx: *const c_void, bx: usize, vy: *const c_void, by: usize, nrc: c_int, caller: f64) {
                static CALL_SITES: Registry<CallSiteCache<(DotDispatch, Vec<Module>)>> = Registry::new();
                const SYMBOL: DotSymbol = $symbol;
                let (dispatch, _) = CALL_SITES.get_or_resolve(caller, |module| resolve_dispatch(&SYMBOL, module));
                // SAFETY: by ggml's contract, `s` is writable, and `vx` and `vy` are rows of `n` elements.
                unsafe { dispatch.call(&SYMBOL, Call { n, s, bs, vx, bx, vy, by, nrc }) }
            }
            trampoline!($name => dot);
        };
    )*};
}

const fn symbol(name: &'static CStr, format: Format, activation: Activation) -> DotSymbol {
    DotSymbol { name, format, activation }
}

dot_products! {
    ggml_vec_dot_q2_0_q8_0 = Q2_0_Q8_0;
    ggml_vec_dot_q1_0_q8_0 = symbol(c"ggml_vec_dot_q1_0_q8_0", Format::Q1_0, Activation::Q8_0);
    ggml_vec_dot_tq1_0_q8_K = symbol(c"ggml_vec_dot_tq1_0_q8_K", Format::TQ1_0, Activation::Q8_K);
    ggml_vec_dot_tq2_0_q8_K = symbol(c"ggml_vec_dot_tq2_0_q8_K", Format::TQ2_0, Activation::Q8_K);
    ggml_vec_dot_pq2_0_q8_0 = symbol(c"ggml_vec_dot_pq2_0_q8_0", Format::PQ2_0, Activation::Q8_0);
    ggml_vec_dot_pq2_0_q8_K = symbol(c"ggml_vec_dot_pq2_0_q8_K", Format::PQ2_0, Activation::Q8_K);
    ggml_vec_dot_ptq1_0_q8_0 = symbol(c"ggml_vec_dot_ptq1_0_q8_0", Format::PTQ1_0, Activation::Q8_0);
}
