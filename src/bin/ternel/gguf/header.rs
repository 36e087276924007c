//! Parses the header of one GGUF file as a stream, in bounded memory.
//!
//! GGUF crates map the whole file and keep every metadata value. This parser keeps only scalars and short strings,
//! and it records the file positions that `ternel convert` rewrites.

use crate::tensor_type::TensorType;
use anyhow::{Context, Result, bail, ensure};
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{BufReader, Read};

pub const MAGIC: [u8; 4] = *b"GGUF";
/// Over ten times the header of a model with the largest vocabulary.
const MAX_HEADER_BYTES: u64 = 256 << 20;
const MAX_METADATA_COUNT: u64 = 1 << 16;
/// In all files of a model together.
pub const MAX_TENSOR_COUNT: u64 = 1 << 18;
/// The limit for keys and tensor names. Longer string values are skipped.
const MAX_STRING_BYTES: u64 = 256;
const MAX_RANK: u32 = 4;
const DEFAULT_ALIGNMENT: u64 = 32;

const TYPE_STRING: u32 = 8;
const TYPE_ARRAY: u32 = 9;

pub enum Value {
    /// An integer or a boolean, zero-extended, with its position and size in the file.
    Integer {
        value: u64,
        position: u64,
        byte_count: usize,
    },
    String(String),
    /// A float, an array or a long string.
    Skipped,
}

pub struct Tensor {
    pub name: String,
    /// The row length comes first. Missing dimensions are 1.
    pub ne: [u64; MAX_RANK as usize],
    pub rank: u32,
    pub tensor_type: TensorType,
    /// From the start of the file's data section.
    pub offset: u64,
    /// The file position of the type id (`u32`), which the offset (`u64`) follows.
    pub type_position: u64,
    /// The bytes from `offset` to the next tensor or to the end of the file.
    pub available_bytes: u64,
}

impl Tensor {
    pub fn element_count(&self) -> u64 {
        self.ne.iter().product()
    }

    /// The size of the data. For an unknown type, it includes the padding.
    pub fn byte_count(&self) -> u64 {
        if self.tensor_type.is_known() {
            self.tensor_type.tensor_bytes(self.element_count())
        } else {
            self.available_bytes
        }
    }
}

pub struct Header {
    pub metadata: HashMap<String, Value>,
    /// In the header's order.
    pub tensors: Vec<Tensor>,
    pub alignment: u64,
    /// The size of the header without its padding.
    pub byte_count: u64,
    pub file_bytes: u64,
}

struct Reader<'a> {
    input: BufReader<&'a File>,
    position: u64,
    file_bytes: u64,
}

/// The size of a scalar metadata type, and whether it is an integer or a boolean.
fn describe_scalar(type_id: u32) -> Result<(usize, bool)> {
    Ok(match type_id {
        0 | 1 | 7 => (1, true),
        2 | 3 => (2, true),
        4..=6 => (4, type_id != 6),
        10..=12 => (8, type_id != 12),
        TYPE_ARRAY => bail!("it is a nested array, which llama.cpp does not read"),
        _ => bail!("its value type ({type_id}) is not a GGUF type"),
    })
}

impl Reader<'_> {
    fn advance_position(&mut self, byte_count: u64) -> Result<()> {
        self.position = self.position.saturating_add(byte_count);
        let Self { position, file_bytes, .. } = *self;
        ensure!(
            position <= file_bytes,
            "the file is truncated or corrupt: it has {file_bytes} bytes, and its header needs at least {position}"
        );
        ensure!(position <= MAX_HEADER_BYTES, "the header exceeds the limit of {} MiB", MAX_HEADER_BYTES >> 20);
        Ok(())
    }

    fn skip_bytes(&mut self, byte_count: u64) -> Result<()> {
        self.advance_position(byte_count)?;
        Ok(self.input.seek_relative(byte_count as i64)?)
    }

    fn read_integer(&mut self, byte_count: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.advance_position(byte_count as u64)?;
        self.input.read_exact(&mut bytes[..byte_count])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn read_u32(&mut self) -> Result<u32> {
        Ok(self.read_integer(4)? as u32)
    }

    fn read_u64(&mut self) -> Result<u64> {
        self.read_integer(8)
    }

    /// Skips a string that exceeds [`MAX_STRING_BYTES`], and returns `None` for it.
    fn read_string(&mut self) -> Result<Option<String>> {
        let byte_count = self.read_u64()?;
        if byte_count > MAX_STRING_BYTES {
            return self.skip_bytes(byte_count).map(|()| None);
        }
        let mut bytes = vec![0; byte_count as usize];
        self.advance_position(byte_count)?;
        self.input.read_exact(&mut bytes)?;
        Ok(Some(String::from_utf8_lossy(&bytes).into()))
    }

    fn read_name(&mut self) -> Result<String> {
        self.read_string()?.with_context(|| format!("a key or tensor name exceeds {MAX_STRING_BYTES} bytes"))
    }

    fn skip_array(&mut self) -> Result<()> {
        let (type_id, element_count) = (self.read_u32()?, self.read_u64()?);
        if type_id != TYPE_STRING {
            return self.skip_bytes(element_count.saturating_mul(describe_scalar(type_id)?.0 as u64));
        }
        for _ in 0..element_count {
            let byte_count = self.read_u64()?;
            self.skip_bytes(byte_count)?;
        }
        Ok(())
    }

    fn read_value(&mut self) -> Result<Value> {
        Ok(match self.read_u32()? {
            TYPE_STRING => self.read_string()?.map_or(Value::Skipped, Value::String),
            TYPE_ARRAY => self.skip_array().map(|()| Value::Skipped)?,
            type_id => {
                let (position, (byte_count, is_integer)) = (self.position, describe_scalar(type_id)?);
                let value = self.read_integer(byte_count)?;
                if is_integer { Value::Integer { value, position, byte_count } } else { Value::Skipped }
            }
        })
    }

    fn read_tensor(&mut self) -> Result<Tensor> {
        let (name, rank) = (self.read_name()?, self.read_u32()?);
        ensure!(rank <= MAX_RANK, "tensor {name} has {rank} dimensions; the maximum is {MAX_RANK}");
        let mut ne = [1; MAX_RANK as usize];
        for size in &mut ne[..rank as usize] {
            *size = self.read_u64()?;
        }
        let product = ne.iter().try_fold(1i64, |product, &size| product.checked_mul(size.max(1).try_into().ok()?));
        ensure!(product.is_some(), "the element count of tensor {name} overflows: its shape is {ne:?}");
        let type_position = self.position;
        let (tensor_type, offset) = (TensorType::from_id(self.read_u32()?), self.read_u64()?);
        Ok(Tensor { name, ne, rank, tensor_type, offset, type_position, available_bytes: 0 })
    }
}

impl Header {
    /// Reads a header with at most `max_tensor_count` tensors. [`Self::validate_tensors`] checks the rest.
    pub fn read(file: &File, max_tensor_count: u64) -> Result<Self> {
        let file_bytes = file.metadata()?.len();
        let mut reader = Reader { input: BufReader::with_capacity(1 << 16, file), position: 0, file_bytes };
        ensure!(reader.read_u32()?.to_le_bytes() == MAGIC, "it is not a GGUF file: it does not start with \"GGUF\"");
        match reader.read_u32()? {
            2 | 3 => {}
            version if (1..=0xff).contains(&version.swap_bytes()) => {
                bail!("the file is big-endian, and this machine needs a little-endian one")
            }
            version => bail!("its GGUF version is {version}; only versions 2 and 3 are supported"),
        }
        let (tensor_count, metadata_count) = (reader.read_u64()?, reader.read_u64()?);
        ensure!(
            tensor_count <= max_tensor_count,
            "the tensor count ({tensor_count}) exceeds the limit of {max_tensor_count}"
        );
        ensure!(
            metadata_count <= MAX_METADATA_COUNT,
            "the metadata count ({metadata_count}) exceeds the limit of {MAX_METADATA_COUNT}"
        );
        let mut metadata = HashMap::new();
        for _ in 0..metadata_count {
            let key = reader.read_name()?;
            let value = reader.read_value().with_context(|| format!("metadata key {key}"))?;
            ensure!(metadata.insert(key.clone(), value).is_none(), "metadata key {key:?} occurs twice");
        }
        let tensors = (0..tensor_count).map(|_| reader.read_tensor()).collect::<Result<_>>()?;
        let mut header = Self { metadata, tensors, alignment: 0, byte_count: reader.position, file_bytes };
        let alignment = header.get_integer("general.alignment").unwrap_or(DEFAULT_ALIGNMENT);
        ensure!(
            alignment.is_power_of_two() && alignment <= u32::MAX.into(),
            "general.alignment ({alignment}) is not a 32-bit power of two"
        );
        header.alignment = alignment;
        header.measure_available_bytes();
        Ok(header)
    }

    fn measure_available_bytes(&mut self) {
        let mut end = self.file_bytes.saturating_sub(self.data_position());
        let mut by_offset: Vec<_> = self.tensors.iter_mut().collect();
        // An empty tensor shares its offset with the next one.
        by_offset.sort_by_key(|tensor| (tensor.offset, tensor.element_count()));
        for tensor in by_offset.into_iter().rev() {
            tensor.available_bytes = end.saturating_sub(tensor.offset);
            end = end.min(tensor.offset);
        }
    }

    /// The file position of the data section.
    pub fn data_position(&self) -> u64 {
        self.byte_count.next_multiple_of(self.alignment)
    }

    pub fn get_integer(&self, key: &str) -> Option<u64> {
        if let Value::Integer { value, .. } = self.metadata.get(key)? { Some(*value) } else { None }
    }

    pub fn get_string(&self, key: &str) -> Option<&str> {
        if let Value::String(text) = self.metadata.get(key)? { Some(text) } else { None }
    }

    /// Fails unless each tensor has a unique name, whole blocks in a row, and its own bytes within the file.
    pub fn validate_tensors(&self) -> Result<()> {
        let (mut names, file_bytes) = (HashSet::new(), self.file_bytes);
        for tensor @ Tensor { name, ne: [row_length, ..], tensor_type, offset, .. } in &self.tensors {
            ensure!(names.insert(name), "tensor {name:?} occurs twice");
            // I2_S blocks run across rows.
            let blocked_count = if *tensor_type == TensorType::I2_S { tensor.element_count() } else { *row_length };
            ensure!(
                blocked_count.is_multiple_of(tensor_type.block_length),
                "the row length of tensor {name} ({row_length}) is not a multiple of the {tensor_type} block length ({})",
                tensor_type.block_length
            );
            ensure!(
                offset.is_multiple_of(self.alignment),
                "the offset of tensor {name} ({offset}) is not a multiple of the alignment ({})",
                self.alignment
            );
            let min_bytes = tensor.byte_count().max(tensor.element_count().min(1));
            let end = self.data_position().saturating_add(*offset).saturating_add(min_bytes);
            ensure!(
                end <= file_bytes,
                "the file is truncated: it has {file_bytes} bytes, and tensor {name} ends at byte {end}"
            );
            ensure!(min_bytes <= tensor.available_bytes, "tensor {name} ({tensor_type}) overlaps the next tensor");
        }
        Ok(())
    }
}
