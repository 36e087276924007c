//! A ggml context for tensor and graph metadata, without tensor data.

use super::abi::{Graphs, InitParams, Opaque, Tensor};
use crate::system::memory::try_with_capacity;

/// An element type with the alignment that ggml requires of a context's buffer.
#[repr(align(16))]
struct AlignedBytes(#[allow(dead_code)] [u8; 16]);

pub struct Context<'a> {
    /// A copy of the `ggml_context` pointer, for calls of ggml's constructors. No method reads it.
    pub raw: Opaque,
    handle: Opaque,
    functions: &'a Graphs,
    _buffer: Vec<AlignedBytes>,
}

impl<'a> Context<'a> {
    /// As [`Self::try_new`], for programs.
    ///
    /// # Panics
    /// If memory is exhausted.
    pub fn new(functions: &'a Graphs, tensor_count: usize, graph_sizes: &[usize]) -> Self {
        Self::try_new(functions, tensor_count, graph_sizes).expect("cannot allocate a ggml context")
    }

    /// Creates a context with capacity for `tensor_count` tensors and one graph of each of `graph_sizes`.
    pub fn try_new(functions: &'a Graphs, tensor_count: usize, graph_sizes: &[usize]) -> Option<Self> {
        // SAFETY: `functions` are ggml's. `buffer` holds `mem_size` bytes and outlives the context.
        unsafe {
            let graph_bytes = graph_sizes.iter().map(|&size| (functions.ggml_graph_overhead_custom)(size, false));
            let mem_size = tensor_count * (functions.ggml_tensor_overhead)() + graph_bytes.sum::<usize>();
            // `ggml_init` aborts if it cannot allocate. So it gets a buffer, and its one remaining allocation, a small
            // header, is covered by the headroom that `try_with_capacity` checks.
            let mut buffer = try_with_capacity::<AlignedBytes>(mem_size / size_of::<AlignedBytes>() + 1)?;
            let mem_buffer = buffer.as_mut_ptr().cast();
            let handle = (functions.ggml_init)(InitParams { mem_size, mem_buffer, no_alloc: true });
            (!handle.is_null()).then(|| Self { raw: handle, handle, functions, _buffer: buffer })
        }
    }

    /// Creates a contiguous tensor.
    ///
    /// # Safety
    /// The context must have capacity for it, the host must have `type_id`, and `ne[0]` must be a multiple of that
    /// type's block length.
    pub unsafe fn tensor(&self, type_id: u32, ne: [usize; 4]) -> *mut Tensor {
        let [ne0, ne1, ne2, ne3] = ne.map(|count| count as i64);
        // SAFETY: `handle` is live, and `type_id` and `ne` are valid for it.
        unsafe { (self.functions.ggml_new_tensor_4d)(self.handle, type_id, ne0, ne1, ne2, ne3) }
    }

    /// Creates an empty graph.
    ///
    /// # Safety
    /// The context must have capacity for a graph of `size` nodes.
    pub unsafe fn graph(&self, size: usize) -> Opaque {
        // SAFETY: `handle` is live, and has capacity for `size` nodes.
        unsafe { (self.functions.ggml_new_graph_custom)(self.handle, size, false) }
    }
}

impl Drop for Context<'_> {
    fn drop(&mut self) {
        // SAFETY: this value owns `handle`.
        unsafe { (self.functions.ggml_free)(self.handle) }
    }
}
