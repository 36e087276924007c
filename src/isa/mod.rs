//! The instruction sets that have kernels: their names, target features and detection.

use crate::Error;
use std::ffi::CStr;

/// An instruction set that Ternel has kernels for. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive, parse_err_ty = Error, parse_err_fn = unknown_isa)]
#[non_exhaustive]
pub enum Isa {
    /// Plain Rust, for any CPU.
    Portable,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// `Avx2` with AVX-VNNI.
    AvxVnni,
    /// `Avx2` with AVX-512 F, BW, VL and VNNI.
    Avx512,
    /// Arm's NEON with the dot product extension.
    DotProd,
    /// `DotProd` with the 8-bit integer matrix multiply extension.
    I8mm,
}

fn unknown_isa(_: &str) -> Error {
    Error::Unknown { what: "ISA; the ISAs are portable, avx2, avxvnni, avx512, dotprod and i8mm" }
}

pub(crate) struct IsaParams {
    pub name: &'static CStr,
    detect: fn() -> bool,
    /// 32-bit lanes in a vector.
    pub lanes: usize,
}

/// Calls the macro `$callback` with the bracketed target features of an ISA, followed by `$arguments`.
/// Both detection and code generation read this one list.
macro_rules! with_target_features {
    (avx2, ($($callback:tt)+), $($arguments:tt)*) => { $($callback)+!(["avx2" "fma" "f16c"] $($arguments)*) };
    (avxvnni, ($($callback:tt)+), $($arguments:tt)*) => { $($callback)+!(["avx2" "fma" "f16c" "avxvnni"] $($arguments)*) };
    (avx512, ($($callback:tt)+), $($arguments:tt)*) => {
        $($callback)+!(["avx2" "fma" "f16c" "avx512f" "avx512bw" "avx512vl" "avx512vnni"] $($arguments)*)
    };
    (dotprod, ($($callback:tt)+), $($arguments:tt)*) => { $($callback)+!(["dotprod"] $($arguments)*) };
    (i8mm, ($($callback:tt)+), $($arguments:tt)*) => { $($callback)+!(["dotprod" "i8mm"] $($arguments)*) };
}
pub(crate) use with_target_features;

/// Expands to a function that detects the features. The standard library reports an AVX feature only if XCR0
/// enables its register state.
macro_rules! detect_features {
    ([$($feature:tt)+] $architecture:literal, $detect:ident) => {|| {
        #[cfg(target_arch = $architecture)]
        return $(std::arch::$detect!($feature))&&+;
        #[cfg(not(target_arch = $architecture))]
        false
    }};
    ($isa:ident on x86_64) => { with_target_features!($isa, (detect_features), "x86_64", is_x86_feature_detected) };
    ($isa:ident on aarch64) => { with_target_features!($isa, (detect_features), "aarch64", is_aarch64_feature_detected) };
}

impl Isa {
    /// Every ISA. Of those that one CPU supports, the slowest is first.
    pub const ALL: [Self; 6] = [Self::Portable, Self::Avx2, Self::AvxVnni, Self::Avx512, Self::DotProd, Self::I8mm];

    pub(crate) const fn params(self) -> IsaParams {
        match self {
            Self::Portable => IsaParams { name: c"portable", detect: || true, lanes: 8 },
            Self::Avx2 => IsaParams { name: c"avx2", detect: detect_features!(avx2 on x86_64), lanes: 8 },
            Self::AvxVnni => IsaParams { name: c"avxvnni", detect: detect_features!(avxvnni on x86_64), lanes: 8 },
            Self::Avx512 => IsaParams { name: c"avx512", detect: detect_features!(avx512 on x86_64), lanes: 16 },
            Self::DotProd => IsaParams { name: c"dotprod", detect: detect_features!(dotprod on aarch64), lanes: 8 },
            Self::I8mm => IsaParams { name: c"i8mm", detect: detect_features!(i8mm on aarch64), lanes: 8 },
        }
    }

    /// The name that `TERNEL_ISA` takes.
    pub const fn name(self) -> &'static str {
        match self.params().name.to_str() {
            Ok(name) => name,
            Err(_) => unreachable!(),
        }
    }

    /// Whether the CPU has this ISA's instructions and the operating system saves its registers.
    pub fn is_supported(self) -> bool {
        (self.params().detect)()
    }

    /// The ISAs that this machine supports, the slowest first.
    pub fn supported() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|isa| isa.is_supported())
    }
}

/// Whether this is one of AMD's cores, which have four vector pipes for 64-byte vectors. Intel's have two.
pub(crate) fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        static IS_AMD: once_cell::race::OnceBool = once_cell::race::OnceBool::new();
        #[allow(unused_unsafe, reason = "older compilers need it")]
        // SAFETY: every x86-64 CPU has this leaf.
        IS_AMD.get_or_init(|| unsafe { std::arch::x86_64::__cpuid(0) }.ebx.to_le_bytes() == *b"Auth")
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}
