//! Writes and reads GGUF files, independently of the command's parser.

use std::fs::File;
use std::path::Path;

pub const F32: u32 = 0;
pub const Q2_0: u32 = 42;

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub name: String,
    pub shape: Vec<u64>,
    pub type_id: u32,
    pub data: Vec<u8>,
}

impl Tensor {
    pub fn new(name: &str, shape: &[u64], type_id: u32, data: Vec<u8>) -> Self {
        Self { name: name.into(), shape: shape.into(), type_id, data }
    }
}

pub fn encode_string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// Encodes one metadata entry. `value` is already encoded.
pub fn encode_entry(key: &str, type_id: u32, value: &[u8]) -> Vec<u8> {
    [&encode_string(key), &type_id.to_le_bytes()[..], value].concat()
}

pub fn encode_array_start(type_id: u32, element_count: u64) -> Vec<u8> {
    [&type_id.to_le_bytes()[..], &element_count.to_le_bytes()].concat()
}

/// The magic, the version and the two counts.
pub fn encode_preamble(tensor_count: u64, entry_count: u64) -> Vec<u8> {
    [b"GGUF\x03\0\0\0", &tensor_count.to_le_bytes()[..], &entry_count.to_le_bytes()].concat()
}

/// The metadata of one file of a split model.
pub fn encode_split_entries(index: u16, file_count: u16) -> Vec<Vec<u8>> {
    vec![encode_entry("split.no", 2, &index.to_le_bytes()), encode_entry("split.count", 2, &file_count.to_le_bytes())]
}

pub fn encode_aligned_file(entries: &[Vec<u8>], tensors: &[Tensor], alignment: usize) -> Vec<u8> {
    let mut file = [encode_preamble(tensors.len() as u64, entries.len() as u64), entries.concat()].concat();
    let mut data = Vec::new();
    for tensor in tensors {
        file.extend(encode_string(&tensor.name));
        file.extend((tensor.shape.len() as u32).to_le_bytes());
        file.extend(tensor.shape.iter().flat_map(|size| size.to_le_bytes()));
        file.extend(tensor.type_id.to_le_bytes());
        file.extend((data.len() as u64).to_le_bytes());
        data.extend(&tensor.data);
        data.resize(data.len().next_multiple_of(alignment), 0);
    }
    file.resize(file.len().next_multiple_of(alignment), 0);
    [file, data].concat()
}

pub fn encode_file(entries: &[Vec<u8>], tensors: &[Tensor]) -> Vec<u8> {
    encode_aligned_file(entries, tensors, 32)
}

/// Writes `contents`, and extends the file sparsely to `file_bytes`.
pub fn write_sparse_file(path: &Path, contents: &[u8], file_bytes: u64) {
    std::fs::write(path, contents).unwrap();
    File::options().write(true).open(path).unwrap().set_len(file_bytes.max(contents.len() as u64)).unwrap();
}
