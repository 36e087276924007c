//! One build of llama.cpp or of another ggml program, described from its files alone.

use super::binary::{Binary, ensure_native};
use anyhow::{Result, bail, ensure};
use std::env::consts::{DLL_PREFIX, DLL_SUFFIX, EXE_SUFFIX};
use std::fs::FileType;
use std::path::{Path, PathBuf};
use ternel::ggml::variants;

pub const STATIC_LINK_ADVICE: &str =
    "it has ggml linked statically. Build llama.cpp with patches/llama.cpp-ternel.patch instead";
/// The oldest release that Ternel is tested in.
pub const MIN_VERSION: &str = "llama.cpp b9222 (ggml 0.12.0)";
/// The most recently added ggml function that the library requires.
const NEWEST_REQUIRED_SYMBOL: &str = "ggml_backend_cpu_set_use_ref";

#[derive(Clone)]
pub enum Host {
    /// The variants of the CPU library in one directory, or one shared library that contains ggml. Never empty.
    Shared(Vec<PathBuf>),
    /// A Python or Node.js extension that exports ggml. Only its interpreter can load it.
    Extension(PathBuf),
    /// A program or an archive with ggml's CPU code linked in.
    Static { file: PathBuf, is_patched: bool },
}

pub fn get_file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Lists a directory with the shortest names first, which puts a symbolic link before its versioned target.
pub fn list_typed_entries(directory: &Path) -> Vec<(PathBuf, FileType)> {
    let entries = directory.read_dir().into_iter().flatten().flatten();
    let mut entries: Vec<_> = entries.filter_map(|entry| Some((entry.path(), entry.file_type().ok()?))).collect();
    entries.sort_by_cached_key(|(path, _)| (path.as_os_str().len(), path.as_os_str().to_owned()));
    entries
}

pub fn list_directory(directory: &Path) -> Vec<PathBuf> {
    list_typed_entries(directory).into_iter().map(|(path, _)| path).collect()
}

/// Whether `path` is a ggml CPU library for any platform, other than Ternel's plug-in.
pub fn is_cpu_library(path: &Path) -> bool {
    let name = get_file_name(path);
    name.trim_start_matches("lib").starts_with("ggml-cpu")
        && [".so", ".dll", ".dylib"].iter().any(|suffix| name.contains(suffix))
        && !name.contains("ternel")
        && path.is_file()
}

/// Returns the directories that may hold the other libraries of the build that `cpu_library` belongs to.
pub fn get_library_directories(cpu_library: &Path) -> Vec<PathBuf> {
    let directory = cpu_library.with_file_name("");
    let debian_directory = directory.ends_with("ggml/backends0").then(|| directory.join("../.."));
    [directory].into_iter().chain(debian_directory).collect()
}

impl Host {
    /// Returns the variants that ggml would load from `directory`, whose files are `entries`.
    pub fn from_directory(directory: &Path, entries: &[PathBuf]) -> Result<Option<Self>> {
        let Some(library) = entries.iter().find(|path| is_cpu_library(path)) else { return Ok(None) };
        ensure_native(library)?;
        let directory = dunce::canonicalize(directory)?;
        let mut variant_paths = variants::list_in_directory(&directory);
        if variant_paths.is_empty() {
            variant_paths.push(directory.join(library.file_name().unwrap_or_default()));
        }
        Ok(Some(Self::Shared(variant_paths)))
    }

    /// Recognizes ggml's CPU code in `file` by the source file name in its assertion messages.
    pub fn from_embedded_ggml(file: &Path) -> Option<Self> {
        let binary = Binary::open(file)?;
        // The name is assembled at run time, or this executable would match too.
        let has_source_name =
            |separator| binary.contains(&["ggml-cpu", std::hint::black_box(separator), "ggml-cpu.c"].concat());
        ["/", "\\"].into_iter().any(has_source_name).then_some(())?;
        Some(match binary.exports("ggml_graph_compute") {
            true if binary.is_interpreter_extension() => Self::Extension(file.into()),
            true if get_file_name(file).contains(DLL_SUFFIX) => Self::Shared(vec![file.into()]),
            _ => Self::Static { file: file.into(), is_patched: binary.contains("TERNEL_USE") },
        })
    }

    /// A file that holds the host's CPU code.
    pub fn main_file(&self) -> &Path {
        match self {
            Self::Shared(variant_paths) => &variant_paths[0],
            Self::Extension(file) | Self::Static { file, .. } => file,
        }
    }

    /// The path that identifies the host: the directory of its CPU libraries, or else the file that contains ggml.
    pub fn path(&self) -> &Path {
        let file = self.main_file();
        file.parent().filter(|_| is_cpu_library(file)).unwrap_or(file)
    }

    /// Whether Ternel's library would fall back on every op because ggml lacks functions that it calls.
    pub fn is_too_old(&self) -> bool {
        let lacks_symbol =
            |file: &PathBuf| Binary::open(file).is_some_and(|binary| !binary.exports(NEWEST_REQUIRED_SYMBOL));
        match self {
            Self::Shared(variant_paths) => variant_paths.iter().all(lacks_symbol),
            Self::Extension(file) => lacks_symbol(file),
            Self::Static { .. } => false,
        }
    }

    pub fn ensure_recent(&self) -> Result<()> {
        let path = self.path().display();
        ensure!(!self.is_too_old(), "the ggml in {path} is too old: Ternel needs {MIN_VERSION} or later");
        Ok(())
    }

    /// Returns the CPU variants, or fails if a worker cannot load this host.
    pub fn get_loadable_variants(&self) -> Result<&[PathBuf]> {
        self.ensure_recent()?;
        match self {
            Self::Shared(variant_paths) => Ok(variant_paths),
            Self::Extension(file) => bail!(
                "cannot load {}: it is a Python or Node.js extension. Start its interpreter with `ternel run`",
                file.display()
            ),
            Self::Static { file, .. } => bail!("cannot load {}: {STATIC_LINK_ADVICE}", file.display()),
        }
    }

    /// Finds the library `name` of this build, with or without a version in its file name.
    fn find_library(&self, name: &str) -> Option<PathBuf> {
        let prefixes = [format!("{DLL_PREFIX}{name}."), format!("lib{name}.")];
        let directories = get_library_directories(self.main_file());
        directories.iter().flat_map(|directory| list_directory(directory)).find(|path| {
            let file_name = get_file_name(path);
            prefixes.iter().any(|prefix| file_name.starts_with(prefix))
                && file_name.contains(DLL_SUFFIX)
                && path.is_file()
        })
    }

    /// Finds the file with llama.cpp's model loader: the file that contains ggml, or libllama.
    pub fn find_llama_library(&self) -> Option<PathBuf> {
        if is_cpu_library(self.main_file()) {
            return self.find_library("llama");
        }
        Binary::open(self.main_file())?.contains("llama_model_load").then(|| self.main_file().into())
    }

    /// Finds the library with ggml's backend loader, if this build loads its CPU variants as plug-ins.
    pub fn find_backend_loader(&self) -> Option<PathBuf> {
        let exports = |file: &Path, symbol| Binary::open(file).is_some_and(|binary| binary.exports(symbol));
        let Self::Shared(variant_paths) = self else { return None };
        variant_paths.iter().any(|path| is_cpu_library(path) && exports(path, "ggml_backend_init")).then_some(())?;
        self.find_library("ggml").filter(|file| exports(file, "ggml_backend_load_all_from_path"))
    }

    pub fn find_llama_bench(&self) -> Option<PathBuf> {
        let directory = self.main_file().with_file_name("");
        let paths = [".", "../bin", "../../../../bin"].map(|relative| directory.join(relative));
        paths.into_iter().map(|path| path.join(format!("llama-bench{EXE_SUFFIX}"))).find(|file| file.is_file())
    }

    pub fn get_plug_in_path(&self) -> PathBuf {
        self.main_file().with_file_name(variants::plug_in_name())
    }

    /// Whether ggml's CPU code was built with Ternel's patch.
    pub fn is_patched(&self) -> bool {
        Binary::open(self.main_file()).is_some_and(|binary| binary.contains("TERNEL_USE"))
    }

    /// Reads ggml's version from libggml-base, without loading it.
    pub fn read_ggml_version(&self) -> Option<String> {
        is_cpu_library(self.main_file()).then_some(())?;
        Binary::open(&self.find_library("ggml-base")?)?.find_version_string()
    }

    pub fn list_gpu_backends(&self) -> Vec<&'static str> {
        const GPU_BACKENDS: [&str; 8] = ["cuda", "hip", "vulkan", "sycl", "opencl", "musa", "cann", "metal"];
        GPU_BACKENDS.into_iter().filter(|backend| self.find_library(&format!("ggml-{backend}")).is_some()).collect()
    }
}
