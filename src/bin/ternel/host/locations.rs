//! The directories where programs install llama.cpp, and the short names of the hosts in them.
//!
//! A name is `LOCATION` or `LOCATION:RELATIVE_PATH`, such as `ollama` or `python:llama_cpp/lib`.

use super::build::{get_file_name, list_directory};
use super::search::find_on_path;
use std::env;
use std::path::{Path, PathBuf};

pub struct Location {
    pub name: &'static str,
    pub directory: PathBuf,
    /// How many levels of subdirectories to search.
    pub max_depth: usize,
}

fn get_path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The package directories of the active virtual or conda environment, or else of the Python on `PATH` and the user.
fn list_python_directories() -> Vec<PathBuf> {
    let environment = get_path_variable("VIRTUAL_ENV").or_else(|| get_path_variable("CONDA_PREFIX"));
    let prefixes = environment.map(|prefix| vec![prefix]).unwrap_or_else(|| {
        let interpreter = ["python3", "python"].into_iter().find_map(|name| find_on_path(name.as_ref()));
        // The interpreter is in `PREFIX/bin` or `PREFIX\Scripts`, or on Windows in `PREFIX` itself.
        let ancestors = interpreter.iter().flat_map(|file| file.ancestors().skip(1).take(2)).map(Path::to_owned);
        // Debian's pip installs into /usr/local.
        let pip_prefix = interpreter.as_ref().filter(|file| file.starts_with("/usr/bin")).map(|_| "/usr/local".into());
        ancestors.chain(pip_prefix).chain(env::home_dir().map(|home| home.join(".local"))).collect()
    });
    let mut directories = Vec::new();
    for prefix in prefixes {
        let mut parents = list_directory(&prefix.join("lib"));
        parents.retain(|path| get_file_name(path).starts_with("python"));
        parents.push(prefix.join("Lib"));
        directories
            .extend(parents.iter().flat_map(|path| ["site-packages", "dist-packages"].map(|name| path.join(name))));
    }
    directories
}

/// Lists the locations that exist on this machine.
pub fn list_locations() -> Vec<Location> {
    let mut locations = Vec::new();
    let mut add = |name, max_depth, directories: Vec<PathBuf>| {
        let existing = directories.into_iter().filter_map(|directory| dunce::canonicalize(directory).ok());
        locations.extend(existing.map(|directory| Location { name, directory, max_depth }));
    };
    let join_all = |base: Option<PathBuf>, paths: &[&str]| -> Vec<PathBuf> {
        base.iter().flat_map(|base| paths.iter().map(|path| base.join(path))).collect()
    };
    let ollama_program = find_on_path("ollama".as_ref()).and_then(|file| dunce::canonicalize(file).ok());
    add("ollama", 1, join_all(ollama_program.map(|file| file.with_file_name("")), &["../lib/ollama", "lib/ollama"]));
    add("ollama", 1, join_all(Some("/usr".into()), &["local/lib/ollama", "lib/ollama"]));
    add("ollama", 1, join_all(get_path_variable("LOCALAPPDATA"), &["Programs/Ollama/lib/ollama"]));
    let lm_studio_directories = [".lmstudio/extensions/backends", ".cache/lm-studio/extensions/backends"];
    add("lmstudio", 2, join_all(env::home_dir(), &lm_studio_directories));
    add("python", 2, list_python_directories());
    add("conda", 0, join_all(get_path_variable("CONDA_PREFIX"), &["lib", "bin", "Library/bin"]));
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    let debian = format!("{multiarch}/ggml/backends0");
    let system_directories =
        [&debian, &multiarch, "lib64", "lib64/ggml", "lib", "lib/ggml", "local/lib", "local/lib64"];
    add("system", 0, join_all(Some("/usr".into()), &system_directories));
    locations
}

/// Returns the path that a name refers to, if it exists.
pub fn resolve_name(locations: &[Location], name: &str) -> Option<PathBuf> {
    let (location_name, relative_path) = name.split_once(':').unwrap_or((name, ""));
    let matching = locations.iter().filter(|location| location.name == location_name);
    matching.into_iter().find_map(|location| dunce::canonicalize(location.directory.join(relative_path)).ok())
}

/// Returns the name of the host at `path`, if it is in a location and the name resolves back to it.
pub fn get_name(locations: &[Location], path: &Path) -> Option<String> {
    locations.iter().find_map(|location| {
        let relative_path = path.strip_prefix(&location.directory).ok()?;
        let directory_depth = relative_path.components().count() - usize::from(path.is_file());
        let name = match relative_path.to_str()? {
            "" => location.name.to_owned(),
            relative_path => format!("{}:{relative_path}", location.name),
        };
        // An existing path takes precedence over a name.
        let is_unambiguous = !Path::new(&name).exists() && resolve_name(locations, &name)? == path;
        (directory_depth <= location.max_depth && is_unambiguous).then_some(name)
    })
}
