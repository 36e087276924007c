//! Compiles a generic kernel once for each ISA, inside a function that enables that ISA's target features.

/// Defines `fn $name(isa)`, which returns that ISA's build of a kernel that is generic over a SIMD backend.
/// The returned function is unsafe to call: the CPU must support `isa`, and the kernel's own contract must hold.
///
/// The name before the colon selects the backends that are compiled:
///
/// | Set | Backends |
/// |---|---|
/// | `Integer` | Every backend except `i8mm`, which runs the `dotprod` build |
/// | `Float` | The same without `avxvnni`, which runs the `avx2` build, because VNNI does not help float code |
/// | `Vector256` | The backends with 256-bit vectors; `avx512` runs the `avx2` build |
/// | `Lut256` | `portable` and `avx2` |
/// | `ByteShuffle` | `avx2` and `avx512` |
/// | `Avx2`, `Avx512`, `I8mm` | Only that backend, on every ISA that includes it |
///
/// Asking for an ISA that the set does not cover panics.
macro_rules! multiversion {
    ($set:ident: $visibility:vis $name:ident = $kernel:ident
     $(<$($parameter:ident: $bound:ident),* $(; $($constant:ident: $kind:ty),+)?>)?
     ($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?) => {
        #[inline]
        $visibility fn $name<$($($parameter: $bound,)* $($(const $constant: $kind),+)?)?>(
            isa: $crate::Isa,
        ) -> unsafe fn($($type),*) $(-> $result)? {
            $crate::simd::multiversion!(@set $set isa, (
                $kernel
                [$($($parameter: $bound,)* $($(const $constant: $kind),+)?)?]
                [$($($parameter,)* $($($constant),+)?)?]
                ($($argument: $type),*) $(-> $result)?
            ))
        }
    };

    (@set Integer $($rest:tt)*) => {
        $crate::simd::multiversion!(@match [
            Portable => portable, Avx2 => avx2, AvxVnni => avxvnni, Avx512 => avx512, DotProd | I8mm => dotprod
        ] $($rest)*)
    };
    (@set Float $($rest:tt)*) => {
        $crate::simd::multiversion!(@match [
            Portable => portable, Avx2 | AvxVnni => avx2, Avx512 => avx512, DotProd | I8mm => dotprod
        ] $($rest)*)
    };
    (@set Vector256 $($rest:tt)*) => {
        $crate::simd::multiversion!(@match [
            Portable => portable, Avx2 | AvxVnni | Avx512 => avx2, DotProd | I8mm => dotprod
        ] $($rest)*)
    };
    (@set Lut256 $($rest:tt)*) => {
        $crate::simd::multiversion!(@match [
            Portable => portable, Avx2 | AvxVnni => avx2, Avx512 | DotProd | I8mm => none
        ] $($rest)*)
    };
    (@set ByteShuffle $($rest:tt)*) => {
        $crate::simd::multiversion!(@match [
            Avx2 | AvxVnni => avx2, Avx512 => avx512, Portable | DotProd | I8mm => none
        ] $($rest)*)
    };
    (@set Avx2 $($rest:tt)*) => {
        $crate::simd::multiversion!(@match [Avx2 | AvxVnni | Avx512 => avx2, Portable | DotProd | I8mm => none] $($rest)*)
    };
    (@set Avx512 $($rest:tt)*) => {
        $crate::simd::multiversion!(@match [Avx512 => avx512, Portable | Avx2 | AvxVnni | DotProd | I8mm => none] $($rest)*)
    };
    (@set I8mm $($rest:tt)*) => {
        $crate::simd::multiversion!(@match [I8mm => i8mm, Portable | Avx2 | AvxVnni | Avx512 | DotProd => none] $($rest)*)
    };
    (@match [$($($variant:ident)|+ => $build:ident),+] $isa:ident, $kernel:tt) => {
        match $isa {
            $($($crate::Isa::$variant)|+ => $crate::simd::multiversion!(@build $build $kernel),)+
        }
    };

    (@build none $kernel:tt) => {
        unreachable!("the kernel is not compiled for this ISA")
    };
    (@build portable $kernel:tt) => {
        $crate::simd::multiversion!(@function portable, inline(never), $crate::simd::portable::Portable, $kernel)
    };
    (@build avx2 $kernel:tt) => {
        $crate::simd::multiversion!(@target avx2, (target_arch = "x86_64"), $crate::simd::avx2::Avx2<false>, $kernel)
    };
    (@build avxvnni $kernel:tt) => {
        $crate::simd::multiversion!(@target avxvnni, (target_arch = "x86_64"), $crate::simd::avx2::Avx2<true>, $kernel)
    };
    (@build avx512 $kernel:tt) => {
        $crate::simd::multiversion!(@target avx512, (target_arch = "x86_64"), $crate::simd::avx512::Avx512, $kernel)
    };
    (@build dotprod $kernel:tt) => {
        $crate::simd::multiversion!(@target dotprod, (target_arch = "aarch64"), $crate::simd::neon::Neon<false>, $kernel)
    };
    (@build i8mm $kernel:tt) => {
        $crate::simd::multiversion!(@target i8mm, (target_arch = "aarch64"), $crate::simd::neon::Neon<true>, $kernel)
    };
    (@target $build:ident, $condition:tt, $backend:ty, $kernel:tt) => {{
        #[cfg $condition]
        {
            $crate::isa::with_target_features!($build, ($crate::simd::multiversion), @features $build, $backend, $kernel)
        }
        #[cfg(not $condition)]
        unreachable!("the ISA belongs to another architecture")
    }};
    ([$($feature:tt)+] @features $build:ident, $backend:ty, $kernel:tt) => {
        $crate::simd::multiversion!(@function $build, target_feature($(enable = $feature),+), $backend, $kernel)
    };
    (@function $build:ident, $attribute:meta, $backend:ty,
     ($kernel:ident [$($parameters:tt)*] [$($generics:tt)*] ($($argument:ident: $type:ty),*) $(-> $result:ty)?)) => {{
        /// # Safety
        /// The CPU must support the backend, and the arguments must meet the kernel's contract.
        #[$attribute]
        #[allow(clippy::too_many_arguments, reason = "they are the kernel's")]
        unsafe fn $build<$($parameters)*>($($argument: $type),*) $(-> $result)? {
            // SAFETY: this function's contract covers both `assume` and the kernel.
            unsafe { $kernel::<$backend, $($generics)*>($crate::simd::Simd::assume(), $($argument),*) }
        }
        $build::<$($generics)*>
    }};
}
pub(crate) use multiversion;
