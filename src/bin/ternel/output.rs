//! Text, JSON and progress output.

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use std::fmt::Display;
use std::io::Write;
use std::path::Path;

pub fn print_bytes(bytes: &[u8]) -> Result<()> {
    let mut stdout = std::io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).context("cannot write the output")
}

pub fn print_line(text: impl Display) -> Result<()> {
    print_bytes((escape_controls(text) + "\n").as_bytes())
}

/// Writes one line to stderr. A failed write is ignored.
pub fn log_line(message: impl Display) {
    let _ = writeln!(std::io::stderr(), "ternel: {}", escape_controls(message));
}

/// Escapes control and formatting characters, so that text from a file cannot control the terminal.
fn escape_controls(text: impl Display) -> String {
    let mut escaped = String::new();
    for character in text.to_string().chars() {
        if matches!(character, '\\' | '"' | '\'') || character.is_alphanumeric() {
            escaped.push(character);
        } else {
            escaped.extend(character.escape_debug());
        }
    }
    escaped
}

/// Serializes a path as a string. JSON cannot hold bytes that are not UTF-8, so those are replaced.
pub fn serialize_path<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

/// Formats a path as one argument of a command that the user can paste into a shell.
pub fn quote_argument(path: impl AsRef<Path>) -> String {
    let text = path.as_ref().to_string_lossy();
    let text = if text.starts_with('-') { format!("./{text}") } else { text.into() };
    let is_literal = |character: char| {
        character.is_alphanumeric() || "/._-+:@".contains(character) || (cfg!(windows) && character == '\\')
    };
    match text.chars().all(is_literal) {
        true => text,
        false if cfg!(windows) => format!("\"{text}\""),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

/// Returns a progress bar on stderr, which is hidden unless that is a terminal.
pub fn create_progress_bar(length: u64, template: &str) -> Result<ProgressBar> {
    Ok(ProgressBar::new(length).with_style(ProgressStyle::with_template(template)?))
}

/// Lines of text. Consecutive rows are aligned as a table.
#[derive(Default)]
pub struct TextReport(String);

impl TextReport {
    pub fn add_line(&mut self, text: impl Display) {
        self.add_row([text]);
    }

    pub fn add_row(&mut self, cells: impl IntoIterator<Item = impl Display>) {
        self.0 += &(cells.into_iter().map(escape_controls).collect::<Vec<_>>().join("\t") + "\n");
    }
}

/// Prints `report` as JSON, or as the text that `write_text` produces.
pub fn print_report<T: Serialize>(
    report: &T,
    as_json: bool,
    write_text: impl FnOnce(&T, &mut TextReport),
) -> Result<()> {
    if as_json {
        return print_bytes((serde_json::to_string_pretty(report)? + "\n").as_bytes());
    }
    let (mut text, mut aligned) = (TextReport::default(), tabwriter::TabWriter::new(Vec::new()));
    write_text(report, &mut text);
    aligned.write_all(text.0.as_bytes())?;
    print_bytes(&aligned.into_inner()?)
}
