//! A host's ggml with one CPU backend.

use super::ffi::{self, GgufInitParams, GraphFunctions, MainlineFunctions, Opaque, RegistryFunctions};
use super::probe::write_probe_file;
use super::protocol::{HostInfo, LoadMethod};
use crate::tensor_type::TensorType;
use anyhow::{Context, Result, ensure};
use std::ffi::c_char;
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use ternel::Format;
use ternel::testing::internals::LoadedModule;

/// The host's type for the weights of a case.
#[derive(Clone, Copy)]
pub struct WeightType {
    pub id: u32,
    /// Whether its blocks differ from the format's. Such a type interleaves four rows.
    pub has_foreign_layout: bool,
}

/// Maps a format to the type that represents it in a fork with its own types and no device API.
pub type TypeMapper = fn(Format) -> Option<WeightType>;

pub struct Ggml {
    pub functions: GraphFunctions,
    /// `None` in a fork that has a [`TypeMapper`].
    pub mainline: Option<MainlineFunctions>,
    pub backend: Opaque,
    pub info: HostInfo,
    type_mapper: Option<TypeMapper>,
}

impl Ggml {
    /// # Safety
    /// `variant_paths` must be ggml CPU libraries, and the path in `load_method` Ternel or libggml. Their code runs.
    pub unsafe fn open(
        variant_paths: &[PathBuf],
        load_method: &LoadMethod,
        type_mapper: Option<TypeMapper>,
    ) -> Result<Self> {
        // SAFETY: the paths are the libraries that the contract names, so each symbol has ggml's signature. No module
        // is ever unloaded, and each registration or device pointer is checked or comes from ggml.
        unsafe {
            let (library, module) = match variant_paths {
                // ggml's loader binds a variant eagerly, but a library that a program links may have unused undefined symbols.
                [path] if !path.file_name().unwrap_or_default().to_string_lossy().contains("ggml-cpu") => {
                    (path.clone(), ffi::load_permanently(path)?)
                }
                _ => {
                    let (path, module) = LoadedModule::load_best_variant(variant_paths).map_err(anyhow::Error::msg)?;
                    (path, &*Box::leak(Box::new(module)))
                }
            };
            let functions = GraphFunctions::find(module)?;
            let mainline = type_mapper.is_none().then(|| MainlineFunctions::find(module)).transpose()?;
            let backend = match load_method {
                LoadMethod::Direct => {
                    // A lookup in the program searches the global scope, where a preloaded library comes first.
                    let program = LoadedModule::iter_all().next();
                    let interposed = program.and_then(|program| ffi::find_function(&program, c"ggml_backend_cpu_init"));
                    interposed.unwrap_or(functions.ggml_backend_cpu_init)()
                }
                LoadMethod::PlugIn(path) => {
                    let initialize: Option<unsafe extern "C" fn() -> Opaque> =
                        ffi::find_function(ffi::load_permanently(path)?, c"ggml_backend_init");
                    let registration = initialize.map(|initialize| initialize()).filter(|pointer| !pointer.is_null());
                    let (registration, mainline) =
                        registration.zip(mainline.as_ref()).context("this build loads no plug-ins")?;
                    (mainline.ggml_backend_dev_init)((mainline.ggml_backend_reg_dev_get)(registration, 0), null())
                }
                LoadMethod::Loader(path) => {
                    let registry = RegistryFunctions::find(ffi::load_permanently(path)?)?;
                    (registry.ggml_backend_load_all_from_path)(ffi::to_c_path(&library.with_file_name(""))?.as_ptr());
                    (registry.ggml_backend_init_by_name)(c"CPU".as_ptr(), null())
                }
            };
            ensure!(!backend.is_null(), "this ggml did not create a CPU backend");
            let get_version: Option<unsafe extern "C" fn() -> *const c_char> =
                ffi::find_function(module, c"ggml_version");
            let version = get_version.and_then(|get_version| ffi::copy_string(get_version()));
            let info = HostInfo { library, version, formats: Vec::new() };
            let mut ggml = Self { functions, mainline, backend, info, type_mapper };
            for id in Format::ALL.map(Format::ggml_type) {
                let format = ggml.describe_type(id)?.and_then(TensorType::format);
                ggml.info.formats.extend(format.map(|format| (format, id)));
            }
            Ok(ggml)
        }
    }

    /// Returns the host's block size for `id`, or `None` if its GGUF reader rejects that type.
    pub fn describe_type(&self, id: u32) -> Result<Option<TensorType>> {
        let Some(mainline) = &self.mainline else { return Ok(None) };
        let file = write_probe_file("probe", id)?;
        let params = GgufInitParams { no_alloc: true, context: null_mut() };
        // SAFETY: the path is NUL-terminated. The reader has accepted `id` before it is passed to the other functions.
        unsafe {
            let context = (mainline.gguf_init_from_file)(ffi::to_c_path(&file)?.as_ptr(), params);
            Ok((!context.is_null()).then(|| {
                (mainline.gguf_free)(context);
                let (block_length, block_bytes) = ((mainline.ggml_blck_size)(id), (mainline.ggml_type_size)(id));
                TensorType { id, block_length: block_length as u64, block_bytes: block_bytes as u64 }
            }))
        }
    }

    pub fn get_weight_type(&self, format: Format) -> Option<WeightType> {
        if let Some(map_type) = self.type_mapper {
            return map_type(format);
        }
        let &(_, id) = self.info.formats.iter().find(|(host_format, _)| *host_format == format)?;
        Some(WeightType { id, has_foreign_layout: false })
    }
}
