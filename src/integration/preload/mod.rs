//! ggml's own symbol names, for `LD_PRELOAD` and for linking ahead of ggml.
//!
//! One process can hold several hosts, so each export is a trampoline that adds its return address to
//! the arguments, and the address selects the host. There is no undefined ggml symbol.

/// Exports `$name` as a jump to `$target`, which takes the return address as a last, float argument.
/// That leaves the integer arguments, in registers and on the stack, where they are.
macro_rules! trampoline {
    ($name:ident => $target:path) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!("movq xmm0, [rsp]", "jmp {}", sym $target);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!("fmov d0, x30", "b {}", sym $target);
        }
    };
}

mod dots;
mod graphs;

use crate::registry::Registry;
use crate::system::{LoaderGeneration, Module};
use std::ffi::CStr;
use std::ops::Range;

impl Module {
    /// Whether this module has its own definition of `name`, and is not a copy of Ternel.
    fn is_ggml_with(&self, name: &CStr) -> bool {
        let is_ternel =
            self.addresses.contains(&(Self::is_ggml_with as *const () as usize)) || self.defines(c"ternel_version");
        !is_ternel && self.defines(name)
    }
}

/// The resolved target of one export, for the callers in one module.
struct CallSiteCache<T> {
    callers: Range<usize>,
    /// `None` if the callers are in a ggml that stays loaded. Other modules are never pinned.
    generation: Option<LoaderGeneration>,
    target: T,
}

impl<T: Sync> Registry<CallSiteCache<T>> {
    /// `resolve` receives the caller's module, and returns the target and whether it has pinned that module.
    #[inline(always)]
    fn get_or_resolve(&'static self, caller: f64, resolve: impl FnOnce(Option<Module>) -> (T, bool)) -> &'static T {
        let caller = caller.to_bits() as usize;
        let known = self.find(|site| site.callers.contains(&caller));
        let known = known.filter(|site| site.generation.as_ref().is_none_or(LoaderGeneration::is_current));
        &known.unwrap_or_else(|| self.add_caller(caller, resolve)).target
    }

    #[cold]
    fn add_caller(
        &'static self,
        caller: usize,
        resolve: impl FnOnce(Option<Module>) -> (T, bool),
    ) -> &'static CallSiteCache<T> {
        let (generation, module) = (LoaderGeneration::now(), Module::containing(caller));
        let callers = module.as_ref().map_or(caller..caller + 1, |module| module.addresses.clone());
        let (target, is_pinned) = resolve(module);
        self.add(CallSiteCache { callers, generation: (!is_pinned).then_some(generation), target })
    }
}
