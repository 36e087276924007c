//! The bindings to ggml's structs and functions. `Host::new` checks the layouts against each host.
#![allow(missing_docs, clippy::missing_safety_doc, reason = "the names and contracts are ggml's")]

use std::ffi::{CStr, c_char, c_int, c_void};

/// Returns the address of a host's function, or null.
pub type Find<'a> = &'a dyn Fn(&CStr) -> *mut c_void;
/// A context, graph, buffer, backend or device.
pub type Opaque = *mut c_void;
pub type Status = c_int;

pub const SUCCESS: Status = 0;
pub const FAILED: Status = -1;
pub const TYPE_F32: u32 = 0;
pub const TYPE_I32: u32 = 26;
/// `GGML_BACKEND_BUFFER_USAGE_WEIGHTS`.
pub const USAGE_WEIGHTS: c_int = 1;
pub const FLAG_OUTPUT: i32 = 2;
/// A node without it is not computed. It is the last flag that Ternel knows.
pub const FLAG_COMPUTE: i32 = 16;
pub const SOURCES: usize = 10;

/// The start of `ggml_tensor`. What follows differs between versions.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Tensor {
    pub type_id: u32,
    pub buffer: Opaque,
    pub ne: [i64; 4],
    pub nb: [usize; 4],
    pub op: u32,
    pub op_params: [i32; 16],
    pub flags: i32,
    pub src: [*mut Tensor; SOURCES],
    pub view_src: *mut Tensor,
    pub view_offs: usize,
    pub data: *mut u8,
}

#[repr(C)]
pub struct InitParams {
    pub mem_size: usize,
    pub mem_buffer: *mut c_void,
    pub no_alloc: bool,
}

/// `ggml_cplan`.
#[repr(C)]
pub struct Cplan {
    pub work_size: usize,
    pub work_data: *mut u8,
    pub n_threads: c_int,
    pub threadpool: Opaque,
    pub abort_callback: [*mut c_void; 2],
    pub use_ref: u8,
}

/// A `ggml_cplan` with padding, since a later ggml may return a larger one.
#[repr(C)]
pub struct PaddedCplan(pub Cplan, std::mem::MaybeUninit<[usize; 56]>);

pub type VecDot = unsafe extern "C" fn(c_int, *mut f32, usize, *const c_void, usize, *const c_void, usize, c_int);
pub type CustomOp = unsafe extern "C" fn(*mut Tensor, c_int, c_int, *mut c_void);

#[repr(C)]
pub struct CpuTraits {
    pub from_float: Option<unsafe extern "C" fn(*const f32, *mut u8, i64)>,
    pub vec_dot: Option<VecDot>,
    pub vec_dot_type: u32,
}

/// Looks up the function `name`. `F` must be a function pointer type with that function's signature.
pub unsafe fn function<F>(find: Find<'_>, name: &CStr) -> Option<F> {
    let address = find(name);
    debug_assert_eq!(size_of::<F>(), size_of_val(&address));
    // SAFETY: `address` is the function `name`, whose type is `F`.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}

macro_rules! functions {
    ($($(#[$doc:meta])* $table:ident { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* })*) => {$(
        $(#[$doc])*
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            /// `find` must return ggml's functions. The error is the name of a missing one.
            pub unsafe fn find(find: Find<'_>) -> Result<Self, &'static str> {
                Ok(Self {$($name: {
                    let name = CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()).unwrap_or_default();
                    // SAFETY: `find` returns ggml's function, and the field has its signature.
                    unsafe { function(find, name) }.ok_or(stringify!($name))?
                },)*})
            }
        }
    )*};
}

functions! {
    /// The functions that describe types. None of them checks its argument's range.
    Types {
        ggml_type_name(u32) -> *const c_char;
        ggml_blck_size(u32) -> i64;
        ggml_type_size(u32) -> usize;
        ggml_get_type_traits_cpu(u32) -> *const CpuTraits;
    }

    /// Creating and computing a graph. Every fork has these.
    Graphs {
        ggml_init(InitParams) -> Opaque;
        ggml_free(Opaque);
        ggml_tensor_overhead() -> usize;
        ggml_graph_overhead_custom(usize, bool) -> usize;
        ggml_new_tensor_4d(Opaque, u32, i64, i64, i64, i64) -> *mut Tensor;
        ggml_mul_mat_id(Opaque, *mut Tensor, *mut Tensor, *mut Tensor) -> *mut Tensor;
        ggml_new_graph_custom(Opaque, usize, bool) -> Opaque;
        ggml_build_forward_expand(Opaque, *mut Tensor);
        ggml_graph_plan(Opaque, c_int, Opaque) -> PaddedCplan;
        ggml_graph_compute(Opaque, *mut Cplan) -> Status;
    }

    /// Inspecting and rewriting a graph.
    Nodes {
        ggml_graph_n_nodes(Opaque) -> c_int;
        ggml_graph_node(Opaque, c_int) -> *mut Tensor;
        ggml_graph_add_node(Opaque, *const Tensor);
        ggml_custom_4d(Opaque, u32, i64, i64, i64, i64, *mut *mut Tensor, c_int, CustomOp, c_int, *mut c_void) -> *mut Tensor;
        ggml_scale_inplace(Opaque, *mut Tensor, f32) -> *mut Tensor;
        ggml_op_desc(*const Tensor) -> *const c_char;
        ggml_nbytes(*const Tensor) -> usize;
        ggml_get_data(*const Tensor) -> *mut u8;
        ggml_get_name(*const Tensor) -> *const c_char;
        ggml_set_name(*mut Tensor, *const c_char) -> *mut Tensor;
        ggml_backend_buffer_is_host(Opaque) -> bool;
    }

    /// Buffers, for repacking their weights.
    Buffers {
        ggml_backend_buffer_get_usage(Opaque) -> c_int;
        ggml_backend_cpu_buffer_from_ptr(*mut u8, usize) -> Opaque;
        ggml_backend_buffer_free(Opaque);
    }

    /// Backends and their devices.
    Backends {
        ggml_backend_get_device(Opaque) -> Opaque;
        ggml_backend_graph_compute(Opaque, Opaque) -> Status;
        ggml_backend_dev_name(Opaque) -> *const c_char;
        ggml_backend_dev_init(Opaque, *const c_char) -> Opaque;
        ggml_backend_dev_supports_op(Opaque, *const Tensor) -> bool;
        ggml_backend_reg_dev_get(Opaque, usize) -> Opaque;
    }

    /// The registry of devices, which is in a library of its own.
    Devices {
        ggml_backend_dev_count() -> usize;
        ggml_backend_dev_get(usize) -> Opaque;
        ggml_backend_load_all_from_path(*const c_char);
        ggml_backend_init_by_name(*const c_char, *const c_char) -> Opaque;
    }

    /// The options of a CPU backend.
    CpuOptions {
        ggml_backend_cpu_set_n_threads(Opaque, c_int);
        ggml_backend_cpu_set_use_ref(Opaque, bool);
    }
}

/// Converts `string`, which must be null or a static C string. Null and invalid UTF-8 give an empty string.
pub unsafe fn text(string: *const c_char) -> &'static str {
    // SAFETY: `string` is a static C string unless it is null.
    if string.is_null() { "" } else { unsafe { CStr::from_ptr(string) }.to_str().unwrap_or("") }
}

pub use super::context::Context;
