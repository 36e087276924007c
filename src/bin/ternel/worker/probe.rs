//! Writes minimal GGUF files, from whose treatment a worker learns what a host supports.

use anyhow::{Context, Result};
use std::io::Write;
use tempfile::TempPath;

fn encode_string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// Writes a temporary file that has `general.architecture` and one tensor of `type_id`, filled with zeros.
pub fn write_probe_file(architecture: &str, type_id: u32) -> Result<TempPath> {
    const VERSION: u32 = 3;
    const TYPE_STRING: u32 = 8;
    /// A multiple of every block length.
    const ROW_LENGTH: u64 = 1024;
    let contents = [
        &b"GGUF"[..],
        &VERSION.to_le_bytes(),
        // The tensor count and the metadata count.
        &1u64.to_le_bytes(),
        &1u64.to_le_bytes(),
        &encode_string("general.architecture"),
        &TYPE_STRING.to_le_bytes(),
        &encode_string(architecture),
        // The tensor's name, rank, shape and type. Its offset is the first 8 of the zeros.
        &encode_string("probe"),
        &1u32.to_le_bytes(),
        &ROW_LENGTH.to_le_bytes(),
        &type_id.to_le_bytes(),
        &[0; 16 * ROW_LENGTH as usize],
    ];
    let mut file = tempfile::NamedTempFile::new().context("cannot create a temporary file")?;
    file.write_all(&contents.concat()).context("cannot write a temporary file")?;
    Ok(file.into_temp_path())
}
