//! The library as a variant of ggml's CPU backend. It reports the highest score, loads the best real variant, and
//! returns that variant's registration with its device hooked. If the hook fails, the host still runs on the variant.

use crate::ggml::abi::{Opaque, function};
use crate::ggml::{backend, variants};
use crate::settings::{log_line, settings};
use crate::system::Module;
use once_cell::race::OnceBox;
use std::ffi::c_int;
use std::path::{Path, PathBuf};

struct Variant {
    init: unsafe extern "C" fn() -> Opaque,
    module: Module,
    /// Keeps the plug-in loaded. ggml closes a variant after scoring it, and again when it unloads it.
    _plug_in: Module,
}

fn get_directory(module: &Module) -> Option<PathBuf> {
    module.path()?.parent()?.canonicalize().ok()
}

/// The directory of each loaded copy of ggml's base library.
fn list_base_directories() -> Vec<PathBuf> {
    Module::all().filter(|module| module.defines(c"ggml_init")).filter_map(|base| get_directory(&base)).collect()
}

/// Whether the variants in `directory` were installed with the base library in `base_directory`.
fn is_same_installation(directory: &Path, base_directory: &Path) -> bool {
    let has_own_base = directory
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .any(|entry| entry.file_name().to_string_lossy().trim_start_matches("lib").starts_with("ggml-base"));
    // Debian keeps the variants in a subdirectory of the library's, and conda in the `bin` beside its `lib`.
    let is_packaged = directory.starts_with(base_directory) || directory == base_directory.with_file_name("bin");
    directory == base_directory || (is_packaged && !has_own_base)
}

/// ggml also searches the working directory, where it may find another build's plug-in. Alone, it would prefer its own
/// variants, so the plug-in must not outscore them. ggml reaches any other directory only if the program names it.
fn belongs_to_another_ggml(directory: &Path) -> bool {
    let is_directory =
        |path: Option<&Path>| path.and_then(|path| path.canonicalize().ok()).is_some_and(|path| path == directory);
    is_directory(Some(Path::new(".")))
        && !is_directory(std::env::current_exe().ok().as_deref().and_then(Path::parent))
        && !list_base_directories().iter().all(|base_directory| is_same_installation(directory, base_directory))
}

fn load_variant() -> Option<Variant> {
    let plug_in = Module::containing(load_variant as *const () as usize)?;
    let directory = get_directory(&plug_in)?;
    if belongs_to_another_ggml(&directory) {
        if settings().log > 0 {
            log_line(format_args!("ignoring the plug-in in {}, which belongs to another ggml", directory.display()));
        }
        return None;
    }
    // A plug-in with no variants beside it serves the ggml that is loaded.
    let directories = std::iter::once(directory).chain(list_base_directories());
    let paths = directories.map(|directory| variants::list_in_directory(&directory)).find(|paths| !paths.is_empty())?;
    // SAFETY: ggml itself loads these files as backends, and `init` has the signature of `ggml_backend_init`.
    unsafe {
        let (_, module) = variants::best(&paths).ok()?;
        Some(Variant { init: function(&|name| module.find(name), c"ggml_backend_init")?, module, _plug_in: plug_in })
    }
}

fn get_variant() -> Option<&'static Variant> {
    static VARIANT: OnceBox<Option<Variant>> = OnceBox::new();
    VARIANT.get_or_init(|| Box::new(load_variant())).as_ref()
}

#[unsafe(no_mangle)]
extern "C" fn ggml_backend_score() -> c_int {
    if settings().handles_graphs() && get_variant().is_some() { c_int::MAX } else { 0 }
}

#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> Opaque {
    // SAFETY: `init` belongs to `variant.module`, and returns its registration.
    get_variant().map_or(std::ptr::null_mut(), |variant| unsafe {
        let registration = (variant.init)();
        backend::install_registration_hook(registration, &variant.module);
        registration
    })
}
