//! The `TERNEL_*` environment variables, read once, and logging to stderr.

use crate::{Error, Isa, system};
use once_cell::race::OnceBox;
use std::fmt::{Arguments, Display};
use std::io::{Cursor, Write};

/// The values that `TERNEL_USE` can list.
#[derive(Clone, Copy, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Use {
    Matmul,
    Attention,
    Layers,
    Dot,
    Repack,
}

pub(crate) struct Settings {
    pub isa: Isa,
    /// Whether `TERNEL_ISA` selected `isa`.
    pub isa_is_forced: bool,
    /// A bit for each [`Use`].
    uses: u8,
    pub log: u8,
}

impl Settings {
    /// Whether to replace a host's kernels. The portable ISA is no faster, so it must be selected explicitly.
    pub fn should_replace_host_kernels(&self) -> bool {
        self.isa != Isa::Portable || self.isa_is_forced
    }

    pub fn uses(&self, feature: Use) -> bool {
        self.uses >> feature as u8 & 1 == 1
    }

    /// Whether totals are logged at exit. Only then are graphs timed.
    pub fn logs_totals(&self) -> bool {
        self.log == 2
    }

    pub fn handles_graphs(&self) -> bool {
        self.uses & !(1 << Use::Dot as u8 | 1 << Use::Repack as u8) != 0
    }
}

/// Writes one line to stderr, unless that would block or raise a signal.
pub(crate) fn log_line(message: Arguments<'_>) {
    // The buffer is on the stack, because the message may report that memory is exhausted. A longer one is truncated.
    let mut buffer = [b'\n'; 1024];
    let mut cursor = Cursor::new(&mut buffer[..1023]);
    let _ = write!(cursor, "ternel: {message}");
    let length = cursor.position() as usize;
    system::write_to_stderr(&buffer[..=length]);
}

/// The parsed value of the variable `name`. Returns `None` if it is unset, or, with a message, if `parse` rejects it.
fn read_variable<T, E: Display>(name: &str, default: &str, parse: impl Fn(&str) -> Result<T, E>) -> Option<T> {
    let text = std::env::var_os(name).filter(|text| !text.is_empty())?.to_string_lossy().into_owned();
    let parsed = parse(&text.trim().to_ascii_lowercase());
    parsed.inspect_err(|cause| log_line(format_args!("{name}={text:?}: {cause}; using {default}"))).ok()
}

fn parse_uses(text: &str) -> Result<u8, &'static str> {
    let bits = |word: &str| match word {
        "all" | "on" | "1" | "yes" | "true" => Ok(u8::MAX),
        "none" | "off" | "0" | "no" | "false" | "" => Ok(0),
        _ => word.parse::<Use>().map(|feature| 1 << feature as u8),
    };
    let uses = text.split(',').try_fold(0, |uses, word| bits(word.trim()).map(|bits| uses | bits));
    uses.map_err(|_| "the choices are all, none, or any of matmul, attention, layers, dot and repack with commas")
}

/// Initialization takes no lock, so a fork at any moment is safe.
pub(crate) fn settings() -> &'static Settings {
    static SETTINGS: OnceBox<Settings> = OnceBox::new();
    SETTINGS.get_or_init(|| {
        let best = Isa::supported().last().unwrap_or(Isa::Portable);
        let forced = read_variable("TERNEL_ISA", best.name(), |text| {
            text.parse().and_then(|isa: Isa| if isa.is_supported() { Ok(isa) } else { Err(Error::Unsupported(isa)) })
        });
        let uses = read_variable("TERNEL_USE", "all", parse_uses).unwrap_or(u8::MAX);
        let log = read_variable("TERNEL_LOG", "1", |text| {
            text.parse().ok().filter(|&level| level <= 2).ok_or("the levels are 0, 1 and 2")
        });
        Box::new(Settings { isa: forced.unwrap_or(best), isa_is_forced: forced.is_some(), uses, log: log.unwrap_or(1) })
    })
}
