//! Streams one GGUF file into another, with its ternary tensors in a new type.

use super::interrupt::ensure_not_interrupted;
use super::transcode::{CHUNK_LENGTH, Loss, Source, Transcoder};
use crate::gguf::{Shard, Tensor, Value};
use crate::tensor_type::TensorType;
use anyhow::{Context, Result};
use indicatif::ProgressBar;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use ternel::Format;

/// The output formats, in order of preference: two-bit before base-3, and then the smaller first.
pub const TARGET_FORMATS: [Format; 5] = [Format::PQ2_0, Format::Q2_0, Format::TQ2_0, Format::PTQ1_0, Format::TQ1_0];
const COPY_CHUNK_BYTES: u64 = 1 << 20;

pub fn is_convertible(tensor_type: TensorType) -> bool {
    tensor_type == TensorType::I2_S || tensor_type.format().is_some_and(|format| TARGET_FORMATS.contains(&format))
}

/// The type of the converted tensors.
#[derive(Clone, Copy)]
pub struct Target {
    pub tensor_type: TensorType,
    pub format: Format,
}

impl Target {
    pub fn from_tensor_type(tensor_type: TensorType) -> Option<Self> {
        let format = tensor_type.format().filter(|format| TARGET_FORMATS.contains(format))?;
        Some(Self { tensor_type, format })
    }

    /// The value of `general.file_type`, from llama.cpp's `llama_ftype`.
    fn file_type(self) -> u64 {
        match self.format {
            _ if self.tensor_type.id == Format::Q2_0.ggml_type() => 41,
            Format::TQ1_0 => 36,
            Format::TQ2_0 => 37,
            Format::PQ2_0 => 141,
            _ => 143,
        }
    }

    pub fn changes_tensor(self, tensor: &Tensor) -> bool {
        is_convertible(tensor.tensor_type) && tensor.tensor_type != self.tensor_type
    }

    pub fn check_row_length(self, tensor: &Tensor) -> Result<()> {
        let (row_length, block_length) = (tensor.ne[0], self.format.block_length());
        let fits = !self.changes_tensor(tensor) || row_length.is_multiple_of(block_length as u64);
        fits.then_some(())
            .ok_or(Loss::RowLength { row_length, block_length })
            .with_context(|| self.describe_failure(tensor))
    }

    fn describe_failure(self, tensor: &Tensor) -> String {
        format!("cannot convert tensor {} from {} to {} losslessly", tensor.name, tensor.tensor_type, self.tensor_type)
    }
}

pub struct Rewriter<'a> {
    target: Target,
    allows_rounding: bool,
    /// Counts input bytes.
    progress: &'a ProgressBar,
    transcoder: Transcoder,
    buffer: Vec<u8>,
    /// The largest relative error of a rounded I2_S scale so far.
    pub max_scale_error: f32,
}

fn write_zeros(output: &mut impl Write, byte_count: u64) -> Result<()> {
    std::io::copy(&mut std::io::repeat(0).take(byte_count), output)?;
    Ok(())
}

impl<'a> Rewriter<'a> {
    pub fn new(target: Target, allows_rounding: bool, progress: &'a ProgressBar) -> Self {
        let (transcoder, buffer) = Default::default();
        Self { target, allows_rounding, progress, transcoder, buffer, max_scale_error: 0.0 }
    }

    /// Reads `byte_count` bytes into `self.buffer`.
    fn read_chunk(&mut self, input: &mut File, byte_count: u64) -> Result<()> {
        ensure_not_interrupted()?;
        self.buffer.resize(byte_count as usize, 0);
        input.read_exact(&mut self.buffer).context("cannot read the input")?;
        self.progress.inc(byte_count);
        Ok(())
    }

    fn copy_bytes(&mut self, input: &mut File, position: u64, byte_count: u64, output: &mut impl Write) -> Result<()> {
        input.seek(SeekFrom::Start(position))?;
        for offset in (0..byte_count).step_by(COPY_CHUNK_BYTES as usize) {
            self.read_chunk(input, COPY_CHUNK_BYTES.min(byte_count - offset))?;
            output.write_all(&self.buffer)?;
        }
        Ok(())
    }

    /// Converts `tensor`, whose data is at `position`. If that would change a weight, the error contains a [`Loss`].
    fn convert_tensor(
        &mut self,
        input: &mut File,
        position: u64,
        tensor: &Tensor,
        output: &mut impl Write,
    ) -> Result<()> {
        let (target, element_count) = (self.target, tensor.element_count());
        target.check_row_length(tensor)?;
        let source = if let Some(format) = tensor.tensor_type.format() {
            Source::Blocks(format)
        } else {
            let mut scale = [0; 4];
            input.seek(SeekFrom::Start(position + tensor.byte_count() - TensorType::I2_S_TRAILER_BYTES))?;
            input.read_exact(&mut scale)?;
            let (source, error) = Source::from_i2_s_scale(f32::from_le_bytes(scale), self.allows_rounding)
                .with_context(|| target.describe_failure(tensor))?;
            self.max_scale_error = self.max_scale_error.max(error);
            source
        };
        let TensorType { block_length, block_bytes, .. } = source.block_type();
        input.seek(SeekFrom::Start(position))?;
        for first_index in (0..element_count).step_by(CHUNK_LENGTH as usize) {
            self.read_chunk(input, CHUNK_LENGTH.min(element_count - first_index) / block_length * block_bytes)?;
            let blocks = self.transcoder.transcode(source, &self.buffer, target.format, first_index);
            output.write_all(blocks.with_context(|| target.describe_failure(tensor))?)?;
        }
        Ok(())
    }

    /// Converts the tensors of `shard` and discards the result.
    pub fn check_shard(&mut self, shard: &Shard) -> Result<()> {
        let (mut input, target) = (File::open(&shard.path)?, self.target);
        for tensor in shard.header.tensors.iter().filter(|tensor| target.changes_tensor(tensor)) {
            self.convert_tensor(
                &mut input,
                shard.header.data_position() + tensor.offset,
                tensor,
                &mut std::io::sink(),
            )?;
        }
        Ok(())
    }

    /// Writes the converted `shard` to the empty file `output`.
    ///
    /// The header keeps its size, so it is copied, and then its types, offsets and file type are overwritten.
    pub fn rewrite_shard(&mut self, shard: &Shard, output: &mut (impl Write + Seek)) -> Result<()> {
        let (Shard { path, header }, target) = (shard, self.target);
        let mut input = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        self.copy_bytes(&mut input, 0, header.byte_count, output)?;
        write_zeros(output, header.data_position() - header.byte_count)?;
        let (mut patches, mut offset) = (Vec::new(), 0u64);
        if let Some(&Value::Integer { position, byte_count, .. }) = header.metadata.get("general.file_type") {
            patches.push((position, target.file_type().to_le_bytes()[..byte_count].to_vec()));
        }
        for tensor in &header.tensors {
            let position = header.data_position() + tensor.offset;
            let (type_id, byte_count) = if target.changes_tensor(tensor) {
                self.convert_tensor(&mut input, position, tensor, output)?;
                (target.tensor_type.id, target.tensor_type.tensor_bytes(tensor.element_count()))
            } else {
                self.copy_bytes(&mut input, position, tensor.byte_count(), output)?;
                (tensor.tensor_type.id, tensor.byte_count())
            };
            patches.push((tensor.type_position, [&type_id.to_le_bytes()[..], &offset.to_le_bytes()].concat()));
            let padded_byte_count = byte_count.next_multiple_of(header.alignment);
            write_zeros(output, padded_byte_count - byte_count)?;
            offset += padded_byte_count;
        }
        for (position, bytes) in patches {
            output.seek(SeekFrom::Start(position))?;
            output.write_all(&bytes)?;
        }
        Ok(output.flush()?)
    }
}
