//! Locates Ternel's shared library.

use crate::system;
use anyhow::{Context, Result};
use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

fn get_file_name() -> String {
    format!("{DLL_PREFIX}ternel{DLL_SUFFIX}")
}

/// Returns a path of the library that can be loaded and that no other user can modify.
pub fn get_path() -> Result<PathBuf> {
    let path = dunce::canonicalize(find_library()?)?;
    system::ensure_loadable(&path)?;
    Ok(path)
}

/// Writes a library through a temporary file and a rename, so that no process can load a partial one.
pub fn write_atomically(path: &Path, contents: &[u8]) -> std::io::Result<()> {
    let mut file = tempfile::Builder::new().prefix(".ternel-partial-").tempfile_in(path.with_file_name(""))?;
    file.write_all(contents)?;
    system::make_world_readable(file.as_file())?;
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}

/// Makes the llama.cpp program in `command` load Ternel, with no change to its directory.
pub fn inject_into(command: &mut Command) -> Result<()> {
    if system::HAS_PRELOAD {
        return system::add_preload(command, &get_path()?);
    }
    // ggml loads this file after its own variants, and the plug-in then hooks the selected one.
    command.env("GGML_BACKEND_PATH", get_path()?);
    Ok(())
}

/// Extracts the embedded library into the user's cache directory, or into the temporary directory if that fails.
#[cfg(feature = "bundle")]
fn find_library() -> Result<PathBuf> {
    use std::hash::{DefaultHasher, Hasher};

    static LIBRARY: &[u8] = include_bytes!(env!("TERNEL_BUNDLE"));
    anyhow::ensure!(!LIBRARY.is_empty(), "cargo did not write the shared library to {}", env!("TERNEL_BUNDLE"));
    let mut hasher = DefaultHasher::new();
    hasher.write(LIBRARY);
    let extract_into = |cache_directory: Result<PathBuf>| {
        let directory = cache_directory?.join(format!("lib/{}-{:016x}", ternel::VERSION, hasher.finish()));
        let path = directory.join(get_file_name());
        let describe_failure = || format!("cannot write the library to {}", directory.display());
        system::create_private_directory(&directory).with_context(describe_failure)?;
        system::ensure_loadable(&dunce::canonicalize(&directory)?)?;
        if !std::fs::read(&path).is_ok_and(|contents| contents == LIBRARY) {
            write_atomically(&path, LIBRARY).with_context(describe_failure)?;
        }
        anyhow::Ok(path)
    };
    let [user_cache, temporary] = system::get_cache_directories();
    extract_into(user_cache).or_else(|first_error| {
        extract_into(temporary).map_err(|second_error| anyhow::anyhow!("{first_error:#}; and {second_error:#}"))
    })
}

/// Finds the library beside the executable (a build directory) or in `../lib` (an installation).
#[cfg(not(feature = "bundle"))]
fn find_library() -> Result<PathBuf> {
    let executable = dunce::canonicalize(std::env::current_exe()?)?;
    let paths = [get_file_name(), format!("../lib/{}.0", get_file_name())].map(|name| executable.with_file_name(name));
    paths.iter().find(|path| path.exists()).cloned().with_context(|| format!("{} is missing", paths[0].display()))
}
