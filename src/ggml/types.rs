//! Recognises a host's types by name and block size, never by id.

use super::abi::{Find, Types, text};
use super::report::FallbackReason;
use crate::op::DataType;
use crate::{Activation, Format};
use std::ffi::CString;

/// A weight type of the host that has the name of a ternary format.
#[derive(Clone, Copy)]
pub(crate) struct TernaryType {
    pub named: Format,
    /// Its actual format, and the activation format that the host pairs it with.
    pub pairing: Result<(Format, Activation), FallbackReason>,
}

/// The formats that a type with the name and id of `named` may have. The block size tells them apart.
///
/// PrismML's older builds and files store PQ2_0's blocks under Q2_0's name and id, 42.
pub fn get_candidate_formats(named: Format) -> impl Iterator<Item = Format> {
    std::iter::once(named).chain((named == Format::Q2_0).then_some(Format::PQ2_0))
}

/// A function that takes `id` requires the host to have that type.
#[allow(clippy::missing_safety_doc, reason = "see above")]
impl Types {
    pub(crate) unsafe fn name(&self, id: u32) -> &'static str {
        // SAFETY: the host has type `id`, and type names are static strings.
        unsafe { text((self.ggml_type_name)(id)) }
    }

    /// The elements and the bytes in one block.
    pub unsafe fn geometry(&self, id: u32) -> (usize, usize) {
        // SAFETY: the host has type `id`.
        unsafe { ((self.ggml_blck_size)(id) as usize, (self.ggml_type_size)(id)) }
    }

    /// The id of the type with the name of `format`. ggml does not check an id's range, so a symbol must first show that
    /// the type exists, and the search stops at that type.
    ///
    /// # Safety
    /// `find` must return this host's functions.
    pub unsafe fn id_of(&self, find: Find<'_>, format: Format) -> Option<u32> {
        let symbol = CString::new(format!("dequantize_row_{}", format.name().to_lowercase())).ok()?;
        let mut ids = (0..=format.ggml_type()).take_while(|_| !find(&symbol).is_null());
        // SAFETY: the type exists, so every id up to its own is in range.
        ids.find(|&id| unsafe { self.name(id) }.eq_ignore_ascii_case(format.name()))
    }

    pub(super) unsafe fn get_data_type(&self, id: u32) -> Option<DataType> {
        // SAFETY: the host has type `id`.
        unsafe { self.name(id).parse().ok().filter(|data_type: &DataType| data_type.geometry() == self.geometry(id)) }
    }

    pub unsafe fn activation(&self, id: u32) -> Option<Activation> {
        // SAFETY: the host has type `id`.
        let (named, block_layout) = unsafe { (self.name(id).parse::<Activation>().ok()?, self.geometry(id)) };
        (id == named.ggml_type() && block_layout == (named.block_length(), named.block_bytes())).then_some(named)
    }

    pub(super) unsafe fn get_ternary_type(&self, id: u32) -> Option<TernaryType> {
        // SAFETY: the host has type `id`, and therefore its `vec_dot_type`.
        unsafe {
            let named: Format = self.name(id).parse().ok()?;
            let format = get_candidate_formats(named)
                .find(|format| self.geometry(id) == (format.block_length(), format.block_bytes()));
            let pairing = format.ok_or(FallbackReason::BlockSize).and_then(|format| {
                let activation = self.activation((*(self.ggml_get_type_traits_cpu)(id)).vec_dot_type);
                Ok((format, activation.ok_or(FallbackReason::Activations)?))
            });
            Some(TernaryType { named, pairing })
        }
    }
}
