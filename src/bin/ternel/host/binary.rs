//! Inspects executables and shared libraries without running them.

use anyhow::{Context, Result, ensure};
use object::{Architecture, BinaryFormat, Object, ObjectSection, SectionKind};
use std::path::Path;

/// A memory-mapped file.
pub struct Binary(memmap2::Mmap);

impl Binary {
    /// Returns `None` unless `path` is a readable regular file.
    pub fn open(path: &Path) -> Option<Self> {
        let file = path.is_file().then(|| std::fs::File::open(path))?.ok()?;
        // SAFETY: the mapping is only read. If another process truncates the file, this command gets SIGBUS.
        unsafe { memmap2::Mmap::map(&file) }.ok().map(Self)
    }

    fn parse(&self) -> Option<object::File<'_>> {
        object::File::parse(&*self.0).ok()
    }

    pub fn contains(&self, text: &str) -> bool {
        memchr::memmem::find(&self.0, text.as_bytes()).is_some()
    }

    pub fn exports(&self, symbol: &str) -> bool {
        let exports = self.parse().and_then(|object| object.exports().ok());
        exports.is_some_and(|exports| exports.iter().any(|export| export.name() == symbol.as_bytes()))
    }

    /// Whether this is a Python or Node.js extension, whose undefined symbols only the interpreter provides.
    pub fn is_interpreter_extension(&self) -> bool {
        let imports = self.parse().and_then(|object| object.imports().ok()).unwrap_or_default();
        let prefixes: [&[u8]; 3] = [b"PyModule", b"_Py", b"napi_"];
        imports.iter().any(|import| prefixes.iter().any(|prefix| import.name().starts_with(prefix)))
    }

    /// Returns the one constant string of the form `MAJOR.MINOR.PATCH`, or `None` if there are none or several.
    pub fn find_version_string(&self) -> Option<String> {
        let is_version = |text: &&str| {
            let numbers = text.strip_suffix("-dev").unwrap_or(text).split('.');
            numbers.clone().count() == 3 && numbers.into_iter().all(|number| number.parse::<u16>().is_ok())
        };
        let object = self.parse()?;
        let sections = object
            .sections()
            .filter(|section| matches!(section.kind(), SectionKind::ReadOnlyData | SectionKind::ReadOnlyString));
        let strings = sections.filter_map(|section| section.data().ok()).flat_map(|data| data.split(|&byte| byte == 0));
        let mut versions = strings.filter_map(|bytes| str::from_utf8(bytes).ok()).filter(is_version);
        let version = versions.next()?;
        versions.all(|other| other == version).then(|| version.into())
    }
}

/// Fails unless `path` is a binary for this machine. The error names the platform that it is for.
pub fn ensure_native(path: &Path) -> Result<()> {
    let binary = Binary::open(path);
    let object = binary.as_ref().and_then(Binary::parse);
    let object = object.with_context(|| format!("{} is neither a library nor a program", path.display()))?;
    let (os_name, os) = match object.format() {
        BinaryFormat::Pe => ("Windows", "windows"),
        BinaryFormat::MachO => ("macOS", "macos"),
        _ => ("Linux", "linux"),
    };
    let (architecture_name, architecture) = match object.architecture() {
        Architecture::X86_64 => ("x86-64", "x86_64"),
        Architecture::Aarch64 => ("Arm", "aarch64"),
        _ => ("another architecture", ""),
    };
    let is_native = (os, architecture) == (std::env::consts::OS, std::env::consts::ARCH);
    ensure!(is_native, "{} is for {os_name} on {architecture_name}; run ternel on that system", path.display());
    Ok(())
}
