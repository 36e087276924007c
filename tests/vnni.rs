//! Runs the AVX-VNNI machine code on any AVX2 CPU. Such a CPU lacks only `vpdpbusd`, which a SIGILL handler emulates.
//! The handler is process-wide, so this test has its own binary.
#![cfg(all(target_arch = "x86_64", target_os = "linux"))]

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use ternel::testing::selftest;
use ternel::{Engine, Isa};

static EMULATED_COUNT: AtomicU64 = AtomicU64::new(0);

/// For the low (XMM) and the high (YMM) halves of the vector registers: the offset in the XSAVE area, and the bit in
/// XSTATE_BV that marks the component as in use.
const XSAVE_COMPONENTS: [(usize, u64); 2] = [(160, 2), (576, 4)];
const XSTATE_BV_OFFSET: usize = 512;

/// The general registers in the order of their encoding.
const GENERAL_REGISTERS: [i32; 16] = {
    use libc::*;
    [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9, REG_R10, REG_R11,
        REG_R12, REG_R13, REG_R14, REG_R15,
    ]
};

/// Returns the address of the instruction's memory operand, and the instruction's length.
fn decode_memory_operand(code: &[u8; 10], registers: &[i64; 23]) -> (i64, usize) {
    let extension = |bit: u8| usize::from(!code[1] >> bit & 1) << 3;
    let value = |number: usize| registers[GENERAL_REGISTERS[number] as usize];
    let (mode, has_index) = (code[4] >> 6, code[4] & 7 == 4);
    let (offset, base) = if has_index { (6, code[5] & 7) } else { (5, code[4] & 7) };
    let lacks_base = mode == 0 && base == 5;
    let (displacement, length) = match mode {
        0 if !lacks_base => (0, offset),
        1 => (i64::from(code[offset] as i8), offset + 1),
        _ => (i64::from(bytemuck::pod_read_unaligned::<i32>(&code[offset..offset + 4])), offset + 4),
    };
    let index = usize::from(code[5] >> 3 & 7) | extension(6);
    let scaled = if has_index && index != 4 { value(index) << (code[5] >> 6) } else { 0 };
    let start = match (lacks_base, has_index) {
        (true, true) => 0,
        (true, false) => registers[libc::REG_RIP as usize] + length as i64,
        _ => value(usize::from(base) | extension(5)),
    };
    (start.wrapping_add(scaled).wrapping_add(displacement), length)
}

unsafe extern "C" fn emulate_vpdpbusd(_: i32, _: *mut libc::siginfo_t, context: *mut libc::ucontext_t) {
    // SAFETY: the kernel passes the interrupted thread's `context`, with an XSAVE area. Its RIP points into this
    // program's code, and the instruction's memory operand is valid for reads of 32 bytes.
    unsafe {
        let machine = &mut (*context).uc_mcontext;
        let code = &*(machine.gregs[libc::REG_RIP as usize] as *const [u8; 10]);
        let is_vpdpbusd = code[0] == 0xc4 && code[1] & 0x1f == 2 && code[2] & 0x87 == 0x05 && code[3] == 0x50;
        assert!(is_vpdpbusd, "an instruction other than 256-bit VEX vpdpbusd: {code:02x?}");
        let state = machine.fpregs.cast::<u8>();
        let xstate_bv = &mut *state.add(XSTATE_BV_OFFSET).cast::<u64>();
        let destination = usize::from(code[4] >> 3 & 7 | (!code[1] >> 7) << 3);
        let (unsigned, signed) = (usize::from(!code[2] >> 3 & 15), usize::from(code[4] & 7 | (!code[1] >> 5 & 1) << 3));
        let memory = (code[4] >> 6 != 3).then(|| decode_memory_operand(code, &machine.gregs));
        for (half, (offset, bit)) in XSAVE_COMPONENTS.into_iter().enumerate() {
            if *xstate_bv & bit == 0 {
                state.add(offset).write_bytes(0, 256);
                *xstate_bv |= bit;
            }
            let register = |number: usize| state.add(offset + 16 * number);
            let codes = register(unsigned).cast::<[u8; 16]>().read();
            let values = memory
                .map_or(register(signed), |(address, _)| (address as *mut u8).add(16 * half))
                .cast::<[i8; 16]>()
                .read();
            for byte in 0..16 {
                let sum = &mut *register(destination).cast::<i32>().add(byte / 4);
                *sum = sum.wrapping_add(i32::from(codes[byte]) * i32::from(values[byte]));
            }
        }
        machine.gregs[libc::REG_RIP as usize] += memory.map_or(5, |(_, length)| length) as i64;
    }
    EMULATED_COUNT.fetch_add(1, Ordering::Relaxed);
}

#[test]
fn avxvnni_kernels_match_the_reference() {
    assert!(Isa::Avx2.is_supported(), "this test needs AVX2");
    // SAFETY: the handler has the signature for `SA_SIGINFO`, and emulates the only instruction that may be missing.
    let engine = unsafe {
        let action = libc::sigaction {
            sa_sigaction: emulate_vpdpbusd as *const () as usize,
            sa_flags: libc::SA_SIGINFO,
            ..std::mem::zeroed()
        };
        assert_eq!(libc::sigaction(libc::SIGILL, &action, std::ptr::null_mut()), 0);
        Engine::emulated(Isa::AvxVnni)
    };
    assert_eq!(selftest::all_failures(engine), Ok(vec![]));
    let emulated_count = EMULATED_COUNT.load(Ordering::Relaxed);
    writeln!(std::io::stderr(), "ISA avxvnni ran with {emulated_count} vpdpbusd emulated").unwrap();
    assert!(emulated_count > 0 || Isa::AvxVnni.is_supported());
}
