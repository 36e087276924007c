//! Resolves the paths and names that users pass to builds of llama.cpp ("hosts").

pub mod binary;
mod build;
pub mod locations;
pub mod search;

use anyhow::{Context, Result, ensure};
pub use build::{Host, MIN_VERSION, STATIC_LINK_ADVICE, get_library_directories};
pub use search::find_on_path;
use std::env::consts::DLL_PREFIX;
use std::path::{Path, PathBuf};

/// Resolves an existing path, a name from `ternel status`, or a program on `PATH`, in that order.
pub fn resolve_argument(argument: &Path) -> Result<PathBuf> {
    let resolve_name = || locations::resolve_name(&locations::list_locations(), argument.to_str()?);
    let resolved = if argument.exists() { None } else { resolve_name().or_else(|| find_on_path(argument)) };
    dunce::canonicalize(resolved.as_deref().unwrap_or(argument))
        .with_context(|| format!("cannot open {}", argument.display()))
}

/// Finds every host that `argument` refers to. It fails if there is none.
pub fn find_hosts(argument: &Path) -> Result<Vec<Host>> {
    let path = resolve_argument(argument)?;
    let hosts = if path.is_dir() {
        search::find_hosts_under(&path)?
    } else {
        Vec::from_iter(search::find_host_of_file(&path)?)
    };
    ensure!(!hosts.is_empty(), "found no ggml CPU library ({DLL_PREFIX}ggml-cpu) in {}", argument.display());
    Ok(hosts)
}

/// Finds the one host that `argument` refers to. If there are several, the error lists them.
pub fn find_single_host(argument: &Path) -> Result<Host> {
    let mut hosts = find_hosts(argument)?;
    // A host in the directory itself is what the user named, whatever its subdirectories hold.
    ensure!(
        hosts.len() == 1 || hosts[0].path() == resolve_argument(argument)?,
        "{} contains {} builds; pass one of them: {}",
        argument.display(),
        hosts.len(),
        hosts.iter().map(|host| host.path().display().to_string()).collect::<Vec<_>>().join(", ")
    );
    Ok(hosts.remove(0))
}
