//! The functions of ggml and llama.cpp that a worker calls, looked up by name.

use anyhow::{Context, Result};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::path::Path;
pub use ternel::ggml::abi::{InitParams, Opaque, SUCCESS, TYPE_F32, TYPE_I32, Tensor};
use ternel::testing::internals::LoadedModule;

pub const BUFFER_USAGE_WEIGHTS: c_int = 1;
pub const LOG_LEVEL_WARN: c_int = 3;

/// The start of `ggml_type_traits_cpu`.
#[repr(C)]
pub struct CpuTypeTraits {
    pub from_float: Option<unsafe extern "C" fn(*const f32, *mut u8, i64)>,
    vec_dot: Opaque,
    pub vec_dot_type: u32,
}

#[repr(C)]
pub struct GgufInitParams {
    pub no_alloc: bool,
    pub context: *mut Opaque,
}

/// A struct that is passed by value and grows between versions. Every supported ABI passes a struct of over 16
/// bytes in memory, so a callee reads and writes only the prefix that it knows.
#[repr(C)]
pub struct Padded<T>(pub T, MaybeUninit<[usize; 64]>);

/// The start of `llama_context_params`.
#[repr(C)]
pub struct ContextParams {
    pub n_ctx: u32,
    pub n_batch: u32,
    pub n_ubatch: u32,
    pub n_seq_max: u32,
}

/// `llama_batch`.
#[repr(C)]
pub struct LlamaBatch {
    pub n_tokens: i32,
    pub token: *const i32,
    pub embd: *const f32,
    pub pos: *const i32,
    pub n_seq_id: *const i32,
    pub seq_id: *const *const i32,
    pub logits: *const i8,
}

/// Loads a library for the rest of the process's life.
///
/// # Safety
/// The initializers of the library at `path` run.
pub unsafe fn load_permanently(path: &Path) -> Result<&'static LoadedModule> {
    // SAFETY: the library at `path` may run.
    let module = unsafe { LoadedModule::load(path) };
    Ok(Box::leak(Box::new(module.map_err(|cause| anyhow::anyhow!("cannot load {}: {cause}", path.display()))?)))
}

/// # Safety
/// `F` must be a function pointer type with the signature of the symbol `name`, and `module` must stay loaded.
pub unsafe fn find_function<F>(module: &LoadedModule, name: &CStr) -> Option<F> {
    debug_assert_eq!(size_of::<F>(), size_of::<Opaque>());
    let address = module.find_symbol(name);
    // SAFETY: `address` is the function `name`, whose type is `F`.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}

/// # Safety
/// `string` must be null or point to a NUL-terminated string.
pub unsafe fn copy_string(string: *const c_char) -> Option<String> {
    // SAFETY: `string` is not null, so it is NUL-terminated.
    (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) }.to_string_lossy().into())
}

pub fn to_c_path(path: &Path) -> Result<CString> {
    Ok(CString::new(path.as_os_str().as_encoded_bytes())?)
}

macro_rules! function_tables {
    ($($(#[$doc:meta])* $table:ident { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* })*) => {$(
        $(#[$doc])*
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            /// # Safety
            /// In `module` and its dependencies, symbols with these names must be those of ggml or llama.cpp.
            pub unsafe fn find(module: &'static LoadedModule) -> Result<Self> {
                Ok(Self {$($name: {
                    let name = CString::new(stringify!($name))?;
                    // SAFETY: the field has the signature of the function `name`, and `module` is never unloaded.
                    let function = unsafe { find_function(module, &name) };
                    function.context(concat!("this build lacks ", stringify!($name)))?
                },)*})
            }
        }
    )*};
}

function_tables! {
    /// Builds and runs graphs. ik_llama.cpp has these too.
    GraphFunctions {
        ggml_init(InitParams) -> Opaque;
        ggml_free(Opaque);
        ggml_tensor_overhead() -> usize;
        ggml_graph_overhead_custom(usize, bool) -> usize;
        ggml_new_tensor_4d(Opaque, u32, i64, i64, i64, i64) -> *mut Tensor;
        ggml_new_graph_custom(Opaque, usize, bool) -> Opaque;
        ggml_build_forward_expand(Opaque, *mut Tensor);
        ggml_row_size(u32, usize) -> usize;
        ggml_nbytes(*const Tensor) -> usize;
        ggml_mul_mat(Opaque, *mut Tensor, *mut Tensor) -> *mut Tensor;
        ggml_mul_mat_id(Opaque, *mut Tensor, *mut Tensor, *mut Tensor) -> *mut Tensor;
        ggml_permute(Opaque, *mut Tensor, c_int, c_int, c_int, c_int) -> *mut Tensor;
        ggml_flash_attn_ext(Opaque, *mut Tensor, *mut Tensor, *mut Tensor, *mut Tensor, f32, f32, f32) -> *mut Tensor;
        ggml_backend_cpu_init() -> Opaque;
        ggml_backend_cpu_set_n_threads(Opaque, c_int);
        ggml_backend_graph_compute(Opaque, Opaque) -> c_int;
        ggml_backend_cpu_buffer_from_ptr(*mut u8, usize) -> Opaque;
        ggml_backend_buft_alloc_buffer(Opaque, usize) -> Opaque;
        ggml_backend_buft_get_alloc_size(Opaque, *const Tensor) -> usize;
        ggml_backend_buffer_get_base(Opaque) -> *mut u8;
        ggml_backend_buffer_set_usage(Opaque, c_int);
        ggml_backend_buffer_free(Opaque);
        ggml_backend_tensor_alloc(Opaque, *mut Tensor, *mut u8);
        ggml_backend_tensor_set(*mut Tensor, *const u8, usize, usize);
    }

    /// Describes types and devices. The `ggml_` functions on types do not check that the id exists.
    MainlineFunctions {
        gguf_init_from_file(*const c_char, GgufInitParams) -> Opaque;
        gguf_free(Opaque);
        ggml_blck_size(u32) -> i64;
        ggml_type_size(u32) -> usize;
        ggml_get_type_traits_cpu(u32) -> *const CpuTypeTraits;
        ggml_backend_get_device(Opaque) -> Opaque;
        ggml_backend_dev_init(Opaque, *const c_char) -> Opaque;
        ggml_backend_dev_supports_op(Opaque, *const Tensor) -> bool;
        ggml_backend_dev_backend_reg(Opaque) -> Opaque;
        ggml_backend_reg_dev_get(Opaque, usize) -> Opaque;
        ggml_backend_reg_get_proc_address(Opaque, *const c_char) -> Option<unsafe extern "C" fn(Opaque) -> *const Opaque>;
    }

    /// The backend registry, which is in libggml.
    RegistryFunctions {
        ggml_backend_load_all_from_path(*const c_char);
        ggml_backend_init_by_name(*const c_char, *const c_char) -> Opaque;
    }

    /// Loads and runs a model.
    LlamaFunctions {
        llama_backend_init();
        llama_log_set(unsafe extern "C" fn(c_int, *const c_char, *mut c_void), *mut c_void);
        llama_model_default_params() -> Padded<()>;
        llama_model_load_from_file(*const c_char, Padded<()>) -> Opaque;
        llama_model_free(Opaque);
        llama_model_get_vocab(Opaque) -> Opaque;
        llama_vocab_n_tokens(Opaque) -> i32;
        llama_context_default_params() -> Padded<ContextParams>;
        llama_init_from_model(Opaque, Padded<ContextParams>) -> Opaque;
        llama_set_n_threads(Opaque, i32, i32);
        llama_decode(Opaque, LlamaBatch) -> i32;
        llama_synchronize(Opaque);
        llama_free(Opaque);
    }
}
