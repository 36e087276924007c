//! The description of a small graph with synthetic inputs, on which Ternel is compared with the host.
//!
//! A case takes from a real node only what selects the op's meaning: its types, its discrete parameters, and which
//! sources and numeric parameters are present. It is also the key under which the result is cached.

use super::abi::{SOURCES, Tensor};

/// The values of an input tensor.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fill {
    /// Pseudorandom values between two bounds.
    Uniform(f32, f32),
    /// Scattered integers below this limit, distinct while there are at most that many.
    Indices(usize),
    /// These values, one for each element.
    Integers(&'static [i32]),
    /// Finite negative biases, with every fifth element negative infinity.
    Mask,
    /// The normalized Walsh-Hadamard matrix.
    Hadamard,
}

/// The shape and the values of an input tensor.
pub(super) type Input = ([usize; 4], Fill);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Contents {
    Input(Fill),
    /// The result of an op. `sources` are indices of earlier tensors of the case.
    Node {
        op: u32,
        op_params: [i32; 16],
        flags: i32,
        sources: [Option<u8>; SOURCES],
    },
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct CaseTensor {
    pub type_id: u32,
    pub ne: [usize; 4],
    pub contents: Contents,
}

#[derive(Default, PartialEq)]
pub(super) struct ValidationCase {
    /// Contiguous tensors in topological order, with any number of nodes. The last one is compared.
    pub tensors: Vec<CaseTensor>,
    /// The limit on the L2 norm of the difference, relative to that of the host's result. Types other than F32 must
    /// match exactly.
    pub tolerance: f64,
}

impl ValidationCase {
    /// Sets the tolerance, which is 0.001 by default.
    pub fn with_tolerance(self, tolerance: f64) -> Self {
        Self { tolerance, ..self }
    }

    /// Replaces numeric parameters of the last node, given as `(index, value)`. A zero parameter stays zero, because
    /// that disables its feature.
    pub fn with_integers(mut self, parameters: impl IntoIterator<Item = (usize, i32)>) -> Self {
        if let Some(CaseTensor { contents: Contents::Node { op_params, .. }, .. }) = self.tensors.last_mut() {
            for (index, value) in parameters {
                op_params[index] = if op_params[index] == 0 { 0 } else { value };
            }
        }
        self
    }

    /// As [`Self::with_integers`], for float parameters.
    pub fn with_floats(self, parameters: &[(usize, f32)]) -> Self {
        self.with_integers(parameters.iter().map(|&(index, value)| (index, value.to_bits() as i32)))
    }

    /// Appends `next`, a case with one node, whose source `source_index` becomes the last tensor of this case.
    pub fn chain(mut self, mut next: Self, source_index: usize) -> Self {
        let offset = self.tensors.len() as u8;
        if let Some(CaseTensor { contents: Contents::Node { sources, .. }, .. }) = next.tensors.last_mut() {
            sources.iter_mut().flatten().for_each(|source| *source += offset);
            sources[source_index] = Some(offset - 1);
        }
        self.tensors.append(&mut next.tensors);
        self
    }

    /// A case with one node that has the op, type and parameters of `node`, and the shape `ne`. `inputs` has the type
    /// and the description of each source that is present.
    pub fn with_single_node(
        node: &Tensor,
        flags: i32,
        ne: [usize; 4],
        inputs: [Option<(u32, Input)>; SOURCES],
    ) -> Self {
        let mut tensors = Vec::with_capacity(inputs.iter().flatten().count() + 1);
        let sources = inputs.map(|input| {
            let (type_id, (ne, fill)) = input?;
            tensors.push(CaseTensor { type_id, ne, contents: Contents::Input(fill) });
            Some(tensors.len() as u8 - 1)
        });
        let contents = Contents::Node { op: node.op, op_params: node.op_params, flags, sources };
        tensors.push(CaseTensor { type_id: node.type_id, ne, contents });
        Self { tensors, tolerance: 1e-3 }
    }
}

impl Fill {
    /// The value at flat index `index` of a tensor with rows of `row_length`. Each `seed` gives other random values.
    pub fn get_value(self, seed: usize, index: usize, row_length: usize) -> f32 {
        /// A prime that exceeds or is coprime to every limit in use.
        const INDEX_STEP: usize = 769;
        match self {
            Self::Uniform(low, high) => {
                // Two rounds of multiplicative hashing.
                let hash = (((seed as u64 + 1) << 32) + index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                let hash = (hash ^ (hash >> 32)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
                low + (high - low) * ((hash >> 40) as f32 / (1 << 24) as f32)
            }
            Self::Indices(limit) => ((index + 1) * INDEX_STEP % limit) as f32,
            Self::Integers(values) => values[index] as f32,
            Self::Mask if index % 5 == 2 => f32::NEG_INFINITY,
            Self::Mask => Self::Uniform(-4.0, 0.0).get_value(seed, index, row_length),
            Self::Hadamard => {
                let is_negative = ((index / row_length) & (index % row_length)).count_ones() % 2 == 1;
                (if is_negative { -1.0 } else { 1.0 }) / (row_length as f32).sqrt()
            }
        }
    }
}
