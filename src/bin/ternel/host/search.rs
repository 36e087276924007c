//! Finds the hosts behind a program or under a directory.

use super::binary::ensure_native;
use super::build::{Host, get_file_name, is_cpu_library, list_directory, list_typed_entries};
use crate::system;
use anyhow::Result;
use std::collections::{HashSet, VecDeque};
use std::env::consts::{DLL_PREFIX, DLL_SUFFIX, EXE_SUFFIX};
use std::path::{Path, PathBuf};

/// Where source builds, Debian and Ollama keep the CPU library, relative to a program or to the other libraries.
const CPU_LIBRARY_DIRECTORIES: [&str; 6] = [".", "ggml/backends0", "lib/ollama", "../lib", "../lib64", "../lib/ollama"];
/// Enough for a scoped package in a nested `node_modules`.
pub const MAX_DEPTH: usize = 7;
/// Enough for `llama.cpp/build/bin`. Deeper files are not scanned for an embedded ggml.
const MAX_EMBEDDED_DEPTH: usize = 3;

/// Returns the file that executing `program` would start.
pub fn find_on_path(program: &Path) -> Option<PathBuf> {
    let search_path = std::env::var_os("PATH").filter(|_| program.components().count() == 1).unwrap_or_default();
    let list_candidates = |directory: PathBuf| {
        ["", EXE_SUFFIX].map(|suffix| directory.join([program.as_os_str(), suffix.as_ref()].join("".as_ref())))
    };
    std::env::split_paths(&search_path).flat_map(list_candidates).find(|file| file.is_file())
}

/// Finds the ggml that a program, a library or an archive uses.
pub fn find_host_of_file(file: &Path) -> Result<Option<Host>> {
    let file_name = get_file_name(file);
    if file_name.ends_with(".a") {
        return Ok(Host::from_embedded_ggml(file));
    }
    ensure_native(file)?;
    if is_cpu_library(file) {
        return Ok(Some(Host::Shared(vec![file.into()])));
    }
    let dependencies = system::list_dependencies(file);
    if let Some(library) = dependencies.iter().find(|path| system::HAS_PRELOAD && is_cpu_library(path)) {
        let directory = dunce::canonicalize(library.with_file_name(""))?;
        return Ok(Some(Host::Shared(vec![directory.join(library.file_name().unwrap_or_default())])));
    }
    let is_ollama = file_name.starts_with("ollama");
    if !is_ollama && let Some(host) = Host::from_embedded_ggml(file) {
        return Ok(Some(host));
    }
    let has_ggml_name = |path: &Path| {
        ["ggml", "llama"].iter().any(|prefix| get_file_name(path).starts_with(&format!("{DLL_PREFIX}{prefix}")))
    };
    let ggml_libraries: Vec<&Path> = (dependencies.iter().map(PathBuf::as_path))
        .filter(|path| has_ggml_name(path) && get_file_name(path).contains(DLL_SUFFIX))
        .collect();
    // Any other program does not load the variants that happen to be near it.
    if !ggml_libraries.is_empty() || is_ollama || has_ggml_name(file) {
        for anchor in [file].iter().chain(&ggml_libraries) {
            for directory in CPU_LIBRARY_DIRECTORIES.map(|relative| anchor.with_file_name("").join(relative)) {
                if let Some(host) = Host::from_directory(&directory, &list_directory(&directory))? {
                    return Ok(Some(host));
                }
            }
        }
    }
    Ok(ggml_libraries.into_iter().find_map(Host::from_embedded_ggml))
}

pub struct Directory {
    pub path: PathBuf,
    pub entries: Vec<PathBuf>,
    depth: usize,
}

/// Visits `root` and its subdirectories breadth first, each once. It follows symbolic links and skips hidden names.
pub fn walk_directories(root: &Path, max_depth: usize) -> impl Iterator<Item = Directory> + use<> {
    let (mut queue, mut visited) = (VecDeque::from([(root.to_owned(), 0)]), HashSet::new());
    std::iter::from_fn(move || {
        loop {
            let (path, depth) = queue.pop_front()?;
            let Some(path) = dunce::canonicalize(path).ok().filter(|path| visited.insert(path.clone())) else {
                continue;
            };
            let mut entries = Vec::new();
            for (entry, file_type) in list_typed_entries(&path) {
                if get_file_name(&entry).starts_with('.') {
                    continue;
                }
                // Only a symbolic link needs a system call of its own.
                if depth < max_depth && (file_type.is_dir() || (file_type.is_symlink() && entry.is_dir())) {
                    queue.push_back((entry.clone(), depth + 1));
                }
                entries.push(entry);
            }
            return Some(Directory { path, entries, depth });
        }
    })
}

impl Directory {
    /// The binaries and archives whose names suggest that they use ggml. Archives come last.
    pub fn iter_candidate_files(&self) -> impl Iterator<Item = &PathBuf> {
        let has_known_name = |path: &&PathBuf| {
            let name = get_file_name(path);
            ["llama", "ggml", "kobold", "diffusion"].iter().any(|part| name.contains(part)) && !name.ends_with(".o")
        };
        let files = self.entries.iter().filter(|_| self.depth <= MAX_EMBEDDED_DEPTH).filter(has_known_name);
        let archives = files.clone().filter(|path| is_archive(path));
        files.filter(|path| !is_cpu_library(path) && ensure_native(path).is_ok()).chain(archives)
    }

    /// Finds the host in this directory, without executing anything. A host for another platform is an error.
    pub fn find_host(&self) -> Result<Option<Host>> {
        let host = Host::from_directory(&self.path, &self.entries)?;
        // Ollama's executable contains a fallback ggml, but it loads CPU variants.
        let mut files = self.iter_candidate_files().filter(|file| !get_file_name(file).starts_with("ollama"));
        Ok(host.or_else(|| files.find_map(|file| Host::from_embedded_ggml(file))))
    }
}

pub fn is_archive(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "a")
}

/// Finds every host under `root` that runs on this machine, nearest first.
pub fn find_hosts_under(root: &Path) -> Result<Vec<Host>> {
    let (mut hosts, mut first_error) = (Vec::new(), None);
    for directory in walk_directories(root, MAX_DEPTH) {
        match directory.find_host() {
            Ok(host) => hosts.extend(host),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    // In a static build's tree, the archives are intermediate files of the programs.
    if !hosts.iter().all(|host| is_archive(host.main_file())) {
        hosts.retain(|host| !is_archive(host.main_file()));
    }
    if hosts.is_empty() {
        // A directory of programs, such as `bin`, whose libraries are elsewhere.
        hosts.extend(walk_directories(root, MAX_EMBEDDED_DEPTH).find_map(|directory| {
            directory.iter_candidate_files().find_map(|file| find_host_of_file(file).ok().flatten())
        }));
    }
    first_error.filter(|_| hosts.is_empty()).map_or(Ok(hosts), Err)
}
