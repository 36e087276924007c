//! A GGUF model, in one file or split into several.

mod header;

use crate::tensor_type::TensorType;
use anyhow::{Context, Result, ensure};
pub use header::{Header, MAGIC, Tensor, Value};
use std::ffi::OsStr;
use std::fs::File;
use std::path::{Path, PathBuf};
use ternel::Format;

/// One file of a model.
pub struct Shard {
    pub path: PathBuf,
    pub header: Header,
}

pub struct Gguf {
    /// Never empty. Only the first has metadata.
    pub shards: Vec<Shard>,
}

/// Splits `PREFIX-00002-of-00003.gguf` into the prefix and the shard count.
fn parse_shard_name(path: &Path) -> Option<(&OsStr, u64)> {
    let stem = path.file_stem()?.as_encoded_bytes();
    let (prefix, suffix) = stem.split_at(stem.len().checked_sub("-00001-of-00001".len())?);
    let (number, count) = str::from_utf8(suffix).ok()?.strip_prefix('-')?.split_once("-of-")?;
    let is_number = |digits: &str| digits.len() == 5 && digits.bytes().all(|byte| byte.is_ascii_digit());
    // SAFETY: `prefix` is the start of an `OsStr`, split directly before the non-empty UTF-8 string `suffix`.
    let prefix = unsafe { OsStr::from_encoded_bytes_unchecked(prefix) };
    (is_number(number) && is_number(count)).then_some((prefix, count.parse().ok()?))
}

/// Returns the file name without `.gguf`, and without a shard's suffix.
pub fn get_model_name(path: &Path) -> &OsStr {
    let has_extension = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"));
    let stem = if has_extension { path.file_stem() } else { path.file_name() };
    parse_shard_name(path).map(|(prefix, _)| prefix).or(stem).unwrap_or_default()
}

/// Returns the path of the shard with a zero-based `index`. `path` is any shard's path, or a plain `PREFIX.gguf`.
pub fn get_shard_path(path: &Path, index: u64, shard_count: u64) -> PathBuf {
    let mut name = get_model_name(path).to_owned();
    name.push(format!("-{:05}-of-{shard_count:05}.gguf", index + 1));
    path.with_file_name(name)
}

impl Shard {
    fn read(path: PathBuf, max_tensor_count: u64) -> Result<Self> {
        let describe_open = || format!("cannot open {}", path.display());
        // Opening a FIFO would block.
        ensure!(path.metadata().with_context(describe_open)?.is_file(), "{} is not a regular file", path.display());
        let header = Header::read(&File::open(&path).with_context(describe_open)?, max_tensor_count);
        Ok(Self { header: header.with_context(|| format!("cannot read {}", path.display()))?, path })
    }

    fn shard_count(&self) -> u64 {
        self.header.get_integer("split.count").unwrap_or(1).max(1)
    }

    /// Whether a tensor with Q2_0's id has exactly the size of 128-weight blocks. No metadata marks such a file.
    fn has_legacy_q2_0(&self) -> bool {
        self.header.tensors.iter().any(|tensor| {
            let legacy_bytes = TensorType::LEGACY_Q2_0.tensor_bytes(tensor.element_count());
            tensor.tensor_type == TensorType::from_format(Format::Q2_0)
                && tensor.ne[0].is_multiple_of(TensorType::LEGACY_Q2_0.block_length)
                && tensor.available_bytes < tensor.byte_count()
                && [legacy_bytes, legacy_bytes.next_multiple_of(self.header.alignment)]
                    .contains(&tensor.available_bytes)
        })
    }
}

impl Gguf {
    /// Reads and validates the headers of the model that `path` is a file of.
    pub fn read(path: &Path) -> Result<Self> {
        let mut shards = vec![Shard::read(path.into(), header::MAX_TENSOR_COUNT)?];
        let shard_count = shards[0].shard_count();
        if shard_count > 1 {
            ensure!(
                parse_shard_name(path).is_some_and(|(_, count)| count == shard_count),
                "{} is one of {shard_count} files of a split model, so its name must end like -00001-of-{shard_count:05}.gguf",
                path.display()
            );
            shards.clear();
            let mut max_tensor_count = header::MAX_TENSOR_COUNT;
            for index in 0..shard_count {
                let mut shard = Shard::read(get_shard_path(path, index, shard_count), max_tensor_count)?;
                ensure!(
                    shard.shard_count() == shard_count && shard.header.get_integer("split.no") == Some(index),
                    "split.no or split.count in {} does not match its name",
                    shard.path.display()
                );
                max_tensor_count -= shard.header.tensors.len() as u64;
                if index > 0 {
                    shard.header.metadata = Default::default();
                }
                shards.push(shard);
            }
        }
        let has_legacy_q2_0 = shards.iter().any(Shard::has_legacy_q2_0);
        for Shard { path, header } in &mut shards {
            for tensor in &mut header.tensors {
                if has_legacy_q2_0 && tensor.tensor_type.id == TensorType::LEGACY_Q2_0.id {
                    tensor.tensor_type = TensorType::LEGACY_Q2_0;
                }
            }
            header.validate_tensors().with_context(|| format!("cannot read {}", path.display()))?;
        }
        let gguf = Self { shards };
        ensure!(gguf.iter_tensors().next().is_some(), "{} has no tensors", path.display());
        Ok(gguf)
    }

    /// The header that has the model's metadata.
    pub fn main_header(&self) -> &Header {
        &self.shards[0].header
    }

    pub fn iter_tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.shards.iter().flat_map(|shard| &shard.header.tensors)
    }
}
