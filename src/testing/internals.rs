//! The private parts of the library that the command uses, so that it does not have a second copy of their logic.

use crate::ggml::variants;
pub use crate::op::DataType;
use crate::op::attention::{Attention, Cache};
use crate::op::{View, float_matmul};
use crate::system::Module;
use crate::testing::workload::Heads;
use std::ffi::{CStr, c_void};
use std::path::{Path, PathBuf};

/// A loaded shared library, or the program. It stays loaded until this value is dropped.
pub struct LoadedModule(Module);

impl LoadedModule {
    /// # Safety
    /// The library's initializers run, so `path` must be trusted code.
    pub unsafe fn load(path: &Path) -> Result<Self, String> {
        Module::load(path).map(Self)
    }

    /// Loads the CPU variant that ggml would select.
    ///
    /// # Safety
    /// Every path in `variant_paths` must be a ggml CPU library; its initializers and score function run.
    pub unsafe fn load_best_variant(variant_paths: &[PathBuf]) -> Result<(PathBuf, Self), String> {
        // SAFETY: `variant_paths` are ggml CPU libraries.
        unsafe { variants::best(variant_paths) }.map(|(path, module)| (path, Self(module)))
    }

    /// Every loaded module in load order, so the program is the first.
    pub fn iter_all() -> impl Iterator<Item = Self> {
        Module::all().map(Self)
    }

    /// The address of a symbol of this module or of a dependency, or null.
    pub fn find_symbol(&self, name: &CStr) -> *mut c_void {
        self.0.find(name)
    }
}

/// Whether Ternel computes matmuls with an F32, F16 or BF16 weight matrix of this shape.
pub fn supports_float_matrix(row_count: usize, row_length: usize) -> bool {
    float_matmul::supports_shape(row_count, row_length)
}

/// Returns `element_count` random KV cache elements in [-2, 2].
pub fn generate_cache_data(rng: &mut fastrand::Rng, data_type: DataType, element_count: usize) -> Vec<u8> {
    crate::op::fixture::generate_row(rng, data_type, element_count, 2.0)
}

/// The operands of an attention op with the default scale, in llama.cpp's memory layout.
pub struct AttentionOperands<'a> {
    pub heads: Heads,
    pub cell_count: usize,
    pub token_count: usize,
    pub cache_type: DataType,
    /// F32, indexed by token, head and element.
    pub queries: &'a [u8],
    /// Indexed by cell, KV head and element, as `values` is.
    pub keys: &'a [u8],
    pub values: &'a [u8],
    /// F16, indexed by token and cell.
    pub mask: &'a [u8],
}

impl AttentionOperands<'_> {
    /// Returns the reference output for one head and token. Panics if an operand is too short for the shape.
    pub fn compute_reference(&self, head_index: usize, token_index: usize) -> Vec<f32> {
        let Self { heads, cell_count, token_count, cache_type, .. } = *self;
        assert!(head_index < heads.query && token_index < token_count);
        // Views hold mutable pointers, so they are made from copies.
        let (mut queries, mut keys, mut values) = (self.queries.to_vec(), self.keys.to_vec(), self.values.to_vec());
        let mut mask = self.mask[..2 * cell_count * token_count].to_vec();
        let mut output = vec![0u8; 4 * heads.size * heads.query * token_count];
        let view_by_head = |bytes: &mut [u8], row_bytes: usize, row_count: usize, head_count: usize| View {
            data: bytes[..row_bytes * row_count * head_count].as_mut_ptr(),
            ne: [heads.size, row_count, head_count, 1],
            nb: [4, head_count * row_bytes, row_bytes, 0],
            row_bytes,
        };
        let caches = [&mut keys, &mut values].map(|bytes| Cache {
            view: view_by_head(bytes, cache_type.bytes(heads.size), cell_count, heads.kv),
            data_type: cache_type,
        });
        let attention = Attention {
            mask: Some(View::dense(mask.as_mut_ptr(), 2, [cell_count, token_count, 1, 1])),
            ..Attention::new(
                view_by_head(&mut queries, 4 * heads.size, token_count, heads.query),
                caches,
                View::dense(output.as_mut_ptr(), 4, [heads.size, heads.query, token_count, 1]),
            )
        };
        // SAFETY: the four vectors above hold every view of `attention`, and the indices are within its output.
        unsafe { attention.compute_reference([head_index, token_index, 0]) }
    }
}
