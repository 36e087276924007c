//! Owns the ggml context, the buffers and the graphs of one case.

use super::ffi::{InitParams, Opaque, SUCCESS, Tensor};
use super::ggml::Ggml;
use super::pool::Buffer;
use anyhow::{Result, ensure};

/// An upper bound on the tensors that one op needs: its operands, their views and its result.
const TENSORS_PER_OP: usize = 8;

/// A ggml buffer over memory that ggml does not own.
#[derive(Clone, Copy)]
pub struct BorrowedBuffer {
    ggml: &'static Ggml,
    pub handle: Opaque,
    memory: *mut [u8],
}

impl BorrowedBuffer {
    /// Allocates `tensor` at a byte `offset`, and returns it. Panics if it does not fit.
    ///
    /// # Safety
    /// `tensor` must be unallocated, and belong to the live [`BuiltGraphs`] that made this buffer.
    pub unsafe fn place_tensor(self, tensor: *mut Tensor, offset: usize) -> *mut Tensor {
        let functions = &self.ggml.functions;
        // SAFETY: `tensor` is valid, and its bytes from `offset` are within `self.memory`.
        unsafe {
            assert!(offset + (functions.ggml_nbytes)(tensor) <= self.memory.len());
            (functions.ggml_backend_tensor_alloc)(self.handle, tensor, self.memory.cast::<u8>().add(offset));
        }
        tensor
    }
}

pub struct BuiltGraphs {
    pub ggml: &'static Ggml,
    pub context: Opaque,
    /// Freed on drop.
    pub buffers: Vec<Opaque>,
    /// The expert indices, or the attention mask.
    pub side_input: Buffer,
    /// The file mapping that holds the weights.
    pub mapping: Option<memmap2::Mmap>,
    /// Whether some weights are in a buffer in which the host repacks them.
    pub has_repacked_weights: bool,
    /// Each timed graph, with its number of passes.
    pub graphs: Vec<(Opaque, usize)>,
}

impl BuiltGraphs {
    /// Creates a context with capacity for one graph for each of `op_counts`.
    pub fn new(ggml: &'static Ggml, op_counts: &[usize]) -> Self {
        let functions = &ggml.functions;
        // SAFETY: these functions accept any size.
        let context = unsafe {
            let get_graph_bytes = |tensor_count| {
                tensor_count * (functions.ggml_tensor_overhead)()
                    + (functions.ggml_graph_overhead_custom)(tensor_count, false)
            };
            let mem_size = op_counts.iter().map(|op_count| get_graph_bytes(TENSORS_PER_OP * op_count)).sum();
            (functions.ggml_init)(InitParams { mem_size, mem_buffer: std::ptr::null_mut(), no_alloc: true })
        };
        let (buffers, graphs, side_input) = Default::default();
        Self { ggml, context, buffers, side_input, mapping: None, has_repacked_weights: false, graphs }
    }

    /// # Safety
    /// The host must have `type_id`, `ne[0]` must be a multiple of its block length, and the context must have
    /// capacity for another tensor.
    pub unsafe fn create_tensor(&self, type_id: u32, ne: [usize; 3]) -> *mut Tensor {
        let [ne0, ne1, ne2] = ne.map(|size| size as i64);
        // SAFETY: `type_id` and `ne` are valid, and `self.context` has capacity.
        unsafe { (self.ggml.functions.ggml_new_tensor_4d)(self.context, type_id, ne0, ne1, ne2, 1) }
    }

    /// # Safety
    /// `memory` must be 64-byte aligned, and stay valid while a graph that uses it can run.
    pub unsafe fn borrow_buffer(&mut self, memory: *mut [u8]) -> BorrowedBuffer {
        debug_assert!(memory.addr().is_multiple_of(super::pool::ALIGNMENT));
        // SAFETY: `memory` is aligned and valid for `memory.len()` bytes.
        let handle = unsafe { (self.ggml.functions.ggml_backend_cpu_buffer_from_ptr)(memory.cast(), memory.len()) };
        self.buffers.push(handle);
        BorrowedBuffer { ggml: self.ggml, handle, memory }
    }

    /// # Safety
    /// `nodes` must be allocated tensors of this context, and `nodes.len()` an unused entry of `op_counts`.
    pub unsafe fn create_graph(&self, nodes: &[*mut Tensor]) -> Opaque {
        let functions = &self.ggml.functions;
        // SAFETY: the context has capacity for this graph, which holds `nodes` and their operands.
        unsafe {
            let graph = (functions.ggml_new_graph_custom)(self.context, TENSORS_PER_OP * nodes.len(), false);
            nodes.iter().for_each(|&node| (functions.ggml_build_forward_expand)(graph, node));
            graph
        }
    }

    /// # Safety
    /// `graph` must come from [`Self::create_graph`], and the memory of every borrowed buffer must still be valid.
    pub unsafe fn compute_graph(&self, graph: Opaque) -> Result<()> {
        // SAFETY: `graph` belongs to this ggml, and the data of its tensors is valid.
        let status = unsafe { (self.ggml.functions.ggml_backend_graph_compute)(self.ggml.backend, graph) };
        ensure!(status == SUCCESS, "ggml_backend_graph_compute failed with status {status}");
        Ok(())
    }
}

impl Drop for BuiltGraphs {
    fn drop(&mut self) {
        // SAFETY: this value owns `buffers` and `context`, and frees each once.
        unsafe {
            self.buffers.iter().for_each(|&buffer| (self.ggml.functions.ggml_backend_buffer_free)(buffer));
            (self.ggml.functions.ggml_free)(self.context);
        }
    }
}
