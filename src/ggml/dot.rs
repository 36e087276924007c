//! Dot products with ggml's signature, and the choice between Ternel's and a host's.

use super::abi::{Find, Types, VecDot, function};
use super::report::{self, FallbackReason};
use crate::op::matmul::Dot;
use crate::settings::{Use, log_line, settings};
use crate::{Activation, Engine, Format};
use std::cell::Cell;
use std::ffi::{CStr, CString, c_int, c_void};
use std::fmt::Arguments;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// The number of threads inside [`with_host_dot_products`]. While it is zero, a call skips the thread-local lookup.
static BYPASSING_THREAD_COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_BYPASSING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body` with this thread's dot products computed by the host, as validation requires.
pub(super) fn with_host_dot_products<T>(body: impl FnOnce() -> T) -> T {
    BYPASSING_THREAD_COUNT.fetch_add(1, Ordering::Relaxed);
    IS_BYPASSING.set(true);
    let result = body();
    IS_BYPASSING.set(false);
    BYPASSING_THREAD_COUNT.fetch_sub(1, Ordering::Relaxed);
    result
}

#[inline(always)]
fn is_bypassing() -> bool {
    BYPASSING_THREAD_COUNT.load(Ordering::Relaxed) > 0 && IS_BYPASSING.get()
}

/// One of ggml's dot products.
pub(crate) struct DotSymbol {
    pub name: &'static CStr,
    pub format: Format,
    pub activation: Activation,
}

pub(crate) const Q2_0_Q8_0: DotSymbol =
    DotSymbol { name: c"ggml_vec_dot_q2_0_q8_0", format: Format::Q2_0, activation: Activation::Q8_0 };

/// The arguments of ggml's signature.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub n: c_int,
    pub s: *mut f32,
    pub bs: usize,
    pub vx: *const c_void,
    pub bx: usize,
    pub vy: *const c_void,
    pub by: usize,
    pub nrc: c_int,
}

impl DotSymbol {
    #[inline(always)]
    pub fn kernel(&self) -> Dot {
        Engine::default().dot_kernel(self.format, self.activation).expect("every symbol is a legal pairing")
    }

    /// ggml's signature cannot return an error, so this ends the program as ggml's assertions do.
    #[cold]
    pub fn abort(&self, cause: Arguments<'_>) -> ! {
        log_line(format_args!("{}: {cause}", self.name.to_string_lossy()));
        std::process::abort()
    }

    /// # Safety
    /// `kernel` must be this symbol's, and each pointer null or valid: `s` for one float, `vx` and `vy` for `n` elements.
    #[inline(always)]
    pub unsafe fn compute(&self, kernel: Dot, Call { n, s, vx, vy, nrc, .. }: Call) {
        let block_length = self.format.block_length().max(self.activation.block_length());
        if nrc != 1 {
            self.abort(format_args!("nrc is {}, and only 1 is supported", { nrc }));
        } else if n < 0 {
            self.abort(format_args!("the length, {}, is negative", { n }));
        } else if !(n as usize).is_multiple_of(block_length) {
            self.abort(format_args!("the length, {}, is no multiple of {}", { n }, { block_length }));
        } else if s.is_null() || vx.is_null() || vy.is_null() {
            self.abort(format_args!("a pointer is null"));
        }
        // SAFETY: the pointers are not null, and `n` is a whole number of blocks.
        unsafe { s.write(kernel(vx.cast(), vy.cast(), n as usize / self.format.block_length())) }
    }
}

/// Selects the implementation for the calls of one symbol from one module.
pub(crate) struct DotDispatch {
    /// `None` forwards every call to the host.
    ternel_kernel: Option<Dot>,
    pub original_fn: Option<VecDot>,
    /// Why `ternel_kernel` is `None`, unless the user chose that.
    pub fallback_reason: Option<FallbackReason>,
    is_in_host: bool,
    has_logged: AtomicBool,
}

impl DotDispatch {
    /// For a caller outside ggml, which has asked for Ternel's kernel.
    #[cfg_attr(not(all(loader, unix)), allow(dead_code))]
    pub fn direct(symbol: &DotSymbol, original_fn: Option<VecDot>) -> Self {
        Self {
            ternel_kernel: Some(symbol.kernel()),
            original_fn,
            fallback_reason: None,
            is_in_host: false,
            has_logged: false.into(),
        }
    }

    /// # Safety
    /// `find` must return the functions of one ggml that has this symbol, and stays loaded.
    pub unsafe fn for_host(symbol: &DotSymbol, find: Find<'_>) -> Self {
        // SAFETY: `find` returns one ggml's functions, and `symbol.name` has the signature `VecDot`.
        let (original_fn, support) = unsafe { (function(find, symbol.name), Self::check_host(symbol, find)) };
        let ternel_kernel = (support.is_ok() && settings().uses(Use::Dot)).then(|| symbol.kernel());
        Self { ternel_kernel, original_fn, fallback_reason: support.err(), is_in_host: true, has_logged: false.into() }
    }

    /// # Safety
    /// As for [`Self::for_host`].
    unsafe fn check_host(symbol: &DotSymbol, find: Find<'_>) -> Result<(), FallbackReason> {
        // SAFETY: `find` returns one ggml's functions, `id_of` returns an id that it has, and `ggml_cpu_has_*` have this signature.
        unsafe {
            let types = Types::find(find).map_err(|_| FallbackReason::HostTooOld)?;
            let ternary = types.id_of(find, symbol.format).and_then(|id| types.get_ternary_type(id));
            let (format, _) = ternary.ok_or(FallbackReason::BlockSize)?.pairing?;
            let has_feature =
                |name: &CStr| function::<unsafe extern "C" fn() -> c_int>(find, name).is_some_and(|query| query() != 0);
            // A host has a separate `_generic` function only beside a SIMD kernel.
            let generic = find(&CString::new([symbol.name.to_bytes(), b"_generic"].concat()).unwrap_or_default());
            let has_fast_dot = !generic.is_null()
                && generic != find(symbol.name)
                && (has_feature(c"ggml_cpu_has_avx2") || has_feature(c"ggml_cpu_has_neon"));
            if format != symbol.format {
                Err(FallbackReason::BlockSize)
            } else if !settings().should_replace_host_kernels() {
                Err(FallbackReason::NoTunedIsa)
            } else if has_fast_dot {
                Err(FallbackReason::HostDotIsAsFast)
            } else {
                Ok(())
            }
        }
    }

    /// # Safety
    /// `self` must have been created for `symbol`, and `call` must be valid for the host's function.
    #[inline(always)]
    pub unsafe fn call(&self, symbol: &DotSymbol, call: Call) {
        let Call { n, s, bs, vx, bx, vy, by, nrc } = call;
        // SAFETY: both implementations belong to `symbol`, and accept the arguments in `call`.
        unsafe {
            match (self.ternel_kernel, self.original_fn) {
                (_, Some(original_fn)) if is_bypassing() => original_fn(n, s, bs, vx, bx, vy, by, nrc),
                (Some(kernel), original_fn) if nrc <= 1 || original_fn.is_none() => {
                    if self.is_in_host {
                        report::count_dot_product(symbol.format);
                    }
                    symbol.compute(kernel, call);
                }
                (_, Some(original_fn)) => {
                    if !self.has_logged.load(Ordering::Relaxed) {
                        self.has_logged.store(true, Ordering::Relaxed);
                        if let Some(reason) = self.fallback_reason.filter(|_| settings().uses(Use::Dot)) {
                            report::log_fallback(format_args!("{} dot products", symbol.format), reason);
                        }
                    }
                    original_fn(n, s, bs, vx, bx, vy, by, nrc);
                }
                (_, None) => symbol.abort(format_args!("the loaded ggml libraries disagree on this type's blocks")),
            }
        }
    }

    /// For a caller that could mean either of two hosts with different blocks: every call aborts.
    #[cfg_attr(not(all(loader, unix)), allow(dead_code))]
    pub fn ambiguous() -> Self {
        Self {
            ternel_kernel: None,
            original_fn: None,
            fallback_reason: None,
            is_in_host: false,
            has_logged: false.into(),
        }
    }
}
