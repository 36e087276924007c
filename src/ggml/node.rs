//! Read access to a host's tensors.

use super::abi::{FLAG_COMPUTE, SOURCES, TYPE_F32, Tensor, text};
use super::case::{Input, ValidationCase};
use super::host::Host;
use super::types::TernaryType;
use crate::op::{DataType, View};
use std::ops::Range;

/// A live tensor of a host. The fields are private, so every value comes from [`Node::new`].
#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    host: &'static Host,
    tensor: &'a Tensor,
}

pub(super) fn divides(divisor: usize, value: usize) -> bool {
    divisor > 0 && value.is_multiple_of(divisor)
}

impl<'a> Node<'a> {
    /// # Safety
    /// `tensor` must be null or a tensor of `host`. It, its sources and their buffers must live for `'a`.
    pub unsafe fn new(host: &'static Host, tensor: *const Tensor) -> Option<Self> {
        // SAFETY: `tensor` is null or valid for `'a`.
        unsafe { tensor.as_ref() }.map(|tensor| Self { host, tensor })
    }

    pub fn host(self) -> &'static Host {
        self.host
    }

    pub fn tensor(self) -> &'a Tensor {
        self.tensor
    }

    /// The op's name, or the function's name for `UNARY` and `GLU`.
    pub fn op(self) -> &'static str {
        // SAFETY: `self.tensor` is live, and op names are static strings.
        unsafe { text((self.host.nodes.ggml_op_desc)(self.tensor)) }
    }

    pub fn type_name(self) -> &'static str {
        // SAFETY: the host has the type of a live tensor.
        unsafe { self.host.types.name(self.tensor.type_id) }
    }

    pub fn data_type(self) -> Option<DataType> {
        // SAFETY: the host has the type of a live tensor.
        unsafe { self.host.types.get_data_type(self.tensor.type_id) }
    }

    pub fn ternary_type(self) -> Option<TernaryType> {
        // SAFETY: the host has the type of a live tensor.
        unsafe { self.host.types.get_ternary_type(self.tensor.type_id) }
    }

    /// The elements and the bytes in one block of its type.
    fn block_layout(self) -> (usize, usize) {
        // SAFETY: the host has the type of a live tensor.
        unsafe { self.host.types.geometry(self.tensor.type_id) }
    }

    pub fn is_matmul(self) -> bool {
        matches!(self.op(), "MUL_MAT" | "MUL_MAT_ID")
    }

    /// The type of the weights, if this is a matmul with ternary weights.
    pub fn ternary_weight_type(self) -> Option<TernaryType> {
        self.source(0).filter(|_| self.is_matmul())?.ternary_type()
    }

    /// Whether the host would run a kernel for it.
    pub fn is_computed(self) -> bool {
        self.tensor.flags & FLAG_COMPUTE != 0
            && !self.tensor.ne.contains(&0)
            && !matches!(self.op(), "NONE" | "VIEW" | "RESHAPE" | "PERMUTE" | "TRANSPOSE")
    }

    pub fn source(self, index: usize) -> Option<Self> {
        // SAFETY: the sources of `self.tensor` live for `'a`.
        unsafe { Self::new(self.host, self.tensor.src[index]) }
    }

    pub fn sources(self) -> impl Iterator<Item = Self> {
        (0..SOURCES).filter_map(move |index| self.source(index))
    }

    /// Whether only the first `source_count` sources and the parameters at `parameter_indices` are set.
    pub fn has_only(self, source_count: usize, parameter_indices: &[usize]) -> bool {
        self.tensor.src[source_count..].iter().all(|source| source.is_null())
            && (0..16).all(|index| self.tensor.op_params[index] == 0 || parameter_indices.contains(&index))
    }

    pub fn integer_parameter(self, index: usize) -> i32 {
        self.tensor.op_params[index]
    }

    pub fn float_parameter(self, index: usize) -> f32 {
        f32::from_bits(self.integer_parameter(index) as u32)
    }

    /// The address range of its data.
    pub fn bytes(self) -> Range<usize> {
        // SAFETY: `self.tensor` is live.
        self.tensor.data.addr()..self.tensor.data.addr() + unsafe { (self.host.nodes.ggml_nbytes)(self.tensor) }
    }

    /// Whether both tensors have each element at the same address.
    pub fn has_same_elements(self, other: Self) -> bool {
        let (a, b) = (self.tensor, other.tensor);
        (a.data, a.type_id, a.ne) == (b.data, b.type_id, b.ne)
            && (0..4).all(|dim| a.ne[dim] == 1 || a.nb[dim] == b.nb[dim])
    }

    /// Whether its strides may give two elements the same bytes.
    pub fn overlaps_itself(self) -> bool {
        let (block_length, mut extent) = self.block_layout();
        let mut dims = [0, 1, 2, 3].map(|dim| (self.tensor.nb[dim], self.tensor.ne[dim] as usize));
        dims[0].1 /= block_length;
        dims.sort_unstable();
        dims.into_iter().filter(|&(_, count)| count > 1).any(|(stride, count)| {
            let is_overlapping = stride < extent;
            extent += stride * (count - 1);
            is_overlapping
        })
    }

    /// Whether its buffer stores ggml's standard layout, as opposed to a repacked one.
    pub fn has_standard_layout(self) -> bool {
        // SAFETY: the buffer of a live tensor is live.
        self.tensor.buffer.is_null() || unsafe { (self.host.nodes.ggml_backend_buffer_is_host)(self.tensor.buffer) }
    }

    /// A view of its data, if that is allocated, has the standard layout and has contiguous rows.
    pub fn view(self) -> Option<View> {
        let (block_length, block_bytes) = self.block_layout();
        let view = self.strided_view()?;
        let has_contiguous_rows = view.nb[0] == block_bytes || view.ne[0] == block_length;
        (divides(block_length, view.ne[0]) && has_contiguous_rows).then(|| View {
            row_bytes: view.ne[0] / block_length * block_bytes,
            nb: [block_bytes, view.nb[1], view.nb[2], view.nb[3]],
            ..view
        })
    }

    fn strided_view(self) -> Option<View> {
        let Tensor { data, ne, nb, .. } = *self.tensor;
        let is_accessible = !data.is_null() && ne.iter().all(|&count| count > 0) && self.has_standard_layout();
        is_accessible.then(|| View { data, ne: ne.map(|count| count as usize), nb, row_bytes: 0 })
    }

    /// As [`Self::view`], if its type is `type_name`.
    pub fn typed_view(self, type_name: &str) -> Option<View> {
        self.view().filter(|_| self.type_name() == type_name)
    }

    pub fn f32_view(self) -> Option<View> {
        self.view().filter(|_| self.tensor.type_id == TYPE_F32)
    }

    /// As [`Self::f32_view`], with any stride in dimension 0.
    pub fn strided_f32_view(self) -> Option<View> {
        self.strided_view().filter(|_| self.tensor.type_id == TYPE_F32).map(|view| view.with_floats(view.ne, view.nb))
    }

    /// The view of a source that may be absent. Returns `None` if it is present and `get_view` rejects it.
    pub fn optional_view(self, index: usize, get_view: impl Fn(Self) -> Option<View>) -> Option<Option<View>> {
        self.source(index).map_or(Some(None), |source| get_view(source).map(Some))
    }

    /// A case for this node's op with the output shape `ne`. `inputs[i]` replaces source `i`, if that is present.
    pub fn create_case(self, ne: [usize; 4], inputs: &[Input]) -> ValidationCase {
        let inputs = std::array::from_fn(|index| Some((self.source(index)?.tensor.type_id, *inputs.get(index)?)));
        // Flags above the known ones may change the op's meaning.
        let flags = self.tensor.flags & !(FLAG_COMPUTE - 1);
        ValidationCase::with_single_node(self.tensor, flags, ne, inputs)
    }
}
