//! Masks floating-point exceptions while Ternel computes. Its unused lanes can overflow where a host's loops do not.

/// A guard that masks the exceptions that a program has unmasked (as with `feenableexcept`), until it is dropped.
pub(crate) struct FloatExceptionMask(u64);

impl FloatExceptionMask {
    #[inline]
    pub fn new() -> Self {
        let saved = control::read();
        if control::mask_exceptions(saved) != saved {
            control::write(control::mask_exceptions(saved));
        }
        Self(saved)
    }
}

impl Drop for FloatExceptionMask {
    #[inline]
    fn drop(&mut self) {
        if control::mask_exceptions(self.0) != self.0 {
            control::write(self.0);
        }
    }
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
mod control {
    use std::arch::asm;

    pub fn mask_exceptions(control: u64) -> u64 {
        control | 0x1f80
    }

    #[inline]
    pub fn read() -> u64 {
        let mut control = 0u32;
        // SAFETY: `stmxcsr` writes the 4 bytes of `control`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut control, options(nostack, preserves_flags)) };
        control.into()
    }

    pub fn write(control: u64) {
        // SAFETY: `control` was read from MXCSR, and at most its exception masks differ. `ldmxcsr` reads its low 4
        // bytes.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const control, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod control {
    use std::arch::asm;

    pub fn mask_exceptions(control: u64) -> u64 {
        control & !0x9f00
    }

    #[inline]
    pub fn read() -> u64 {
        let control;
        // SAFETY: reading FPCR has no side effects.
        unsafe { asm!("mrs {}, fpcr", out(reg) control, options(nostack, preserves_flags)) };
        control
    }

    pub fn write(control: u64) {
        // SAFETY: `control` was read from FPCR, and at most its trap enable bits differ.
        unsafe { asm!("msr fpcr, {}", in(reg) control, options(nostack, preserves_flags)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    pub fn mask_exceptions(control: u64) -> u64 {
        control
    }

    pub fn read() -> u64 {
        0
    }

    pub fn write(_: u64) {}
}
