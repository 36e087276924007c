//! Locates the shared library that the command embeds, and sets the installed library's soname.

use std::env;
use std::fs::File;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

fn get_variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

fn main() {
    println!("cargo::rustc-env=TERNEL_TARGET={}", get_variable("TARGET"));
    // Unoptimised code gives every inlined value a stack slot, so a kernel inlined whole would take megabytes.
    println!("cargo::rustc-check-cfg=cfg(optimized)");
    if get_variable("OPT_LEVEL") != "0" {
        println!("cargo::rustc-cfg=optimized");
    }
    // The preload and the plug-in find their host through the system's loader.
    println!("cargo::rustc-check-cfg=cfg(loader)");
    if env::var_os("CARGO_FEATURE_PRELOAD").is_some()
        && ["linux", "windows"].contains(&&*get_variable("CARGO_CFG_TARGET_OS"))
    {
        println!("cargo::rustc-cfg=loader");
    }
    // Only on request, because cargo passes this flag on to the cdylibs of crates that depend on this one.
    println!("cargo::rerun-if-env-changed=TERNEL_SONAME");
    if let Ok(soname) = env::var("TERNEL_SONAME") {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,{soname}");
    }
    if env::var_os("CARGO_FEATURE_BUNDLE").is_some() {
        println!("cargo::rustc-env=TERNEL_BUNDLE={}", reserve_shared_library_path().display());
    }
}

/// Returns the path at which rustc writes this build's cdylib.
///
/// Stable cargo cannot pass one target's artifact to another. But one rustc process writes both the cdylib and the
/// rlib that the command links, so the cdylib is complete before the command is compiled. `cargo check` links nothing,
/// so an empty file stands in until the first build. It gets an old timestamp, so that it never looks up to date.
fn reserve_shared_library_path() -> PathBuf {
    let output_directory = PathBuf::from(get_variable("OUT_DIR"));
    // OUT_DIR is PROFILE/build/ternel-HASH/out.
    let profile_directory = output_directory.ancestors().nth(3).expect("OUT_DIR is inside a profile directory");
    let file_name = match &*get_variable("CARGO_CFG_TARGET_OS") {
        "windows" => "ternel.dll",
        "macos" => "libternel.dylib",
        _ => "libternel.so",
    };
    let path = profile_directory.join("deps").join(file_name);
    if let Ok(placeholder) = File::create_new(&path) {
        placeholder.set_modified(UNIX_EPOCH).expect("the placeholder's timestamp is writable");
    }
    path
}
