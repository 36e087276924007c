//! Lists the variants of ggml's CPU library in a directory, and selects one as ggml does.

use super::abi::function;
use crate::system::Module;
use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::ffi::c_int;
use std::path::{Path, PathBuf};

/// The plug-in's file name, which matches ggml's pattern for variants.
pub fn plug_in_name() -> String {
    format!("{DLL_PREFIX}ggml-cpu-ternel{DLL_SUFFIX}")
}

fn has_variant_suffix(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&format!("{DLL_PREFIX}ggml-cpu-")))
}

/// The files that ggml's loader would consider, except the plug-in.
pub fn list_in_directory(directory: &Path) -> Vec<PathBuf> {
    let is_variant = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_plain = name == format!("{DLL_PREFIX}ggml-cpu{DLL_SUFFIX}");
        (is_plain || (has_variant_suffix(path) && name.ends_with(DLL_SUFFIX)))
            && name != plug_in_name()
            && path.is_file()
    };
    std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).filter(is_variant).collect()
}

/// Loads the first variant with the highest score, or else the one without a suffix. All stay loaded until it has been
/// selected, because some builds of the base library cannot be loaded twice.
///
/// # Safety
/// Each file in `variants` must be a ggml backend. This runs their code.
pub(crate) unsafe fn best(variants: &[PathBuf]) -> Result<(PathBuf, Module), String> {
    let (mut loaded, mut cause) = (Vec::new(), "no variant of ggml's CPU library there runs on this CPU".to_owned());
    for path in variants {
        match Module::load_eagerly(path) {
            Ok(module) => {
                // SAFETY: `module` is a ggml backend, and this is the signature of `ggml_backend_score`.
                let score = unsafe {
                    function::<unsafe extern "C" fn() -> c_int>(&|name| module.find(name), c"ggml_backend_score")
                        .map(|score| score())
                };
                let is_ternel = !module.find(c"ternel_version").is_null();
                let rank = if has_variant_suffix(path) {
                    score.filter(|&score| score > 0)
                } else {
                    (score != Some(0)).then_some(0)
                };
                loaded.push((rank.filter(|_| !is_ternel), path.clone(), module));
            }
            Err(error) => cause = format!("cannot load {}: {error}", path.display()),
        }
    }
    let best = (0..loaded.len())
        .rev()
        .filter(|&index| loaded[index].0.is_some())
        .max_by_key(|&index| loaded[index].0)
        .ok_or(cause)?;
    let (_, path, module) = loaded.swap_remove(best);
    Ok((path, module))
}
