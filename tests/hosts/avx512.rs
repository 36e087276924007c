//! The AVX-512 kernels in Bochs, for machines whose CPU lacks those instructions.

use crate::common::{Run, assert_contains};
use crate::setup::create_python_command;
use ternel::{Engine, Isa};

/// Set by the emulated system's init process.
const GUEST_VARIABLE: &str = "IN_BOCHS";

/// Boots this test program in Bochs, where the same test runs the self-test of the AVX-512 ISA alone.
#[test]
#[ignore = "needs Bochs; `.ci/run` and `make test-full` run it"]
fn self_test_passes_in_bochs() {
    if std::env::var_os(GUEST_VARIABLE).is_some() {
        let failures = ternel::testing::selftest::all_failures(Engine::new(Isa::Avx512).unwrap()).unwrap();
        println!("AVX-512 failures: {failures:?}");
        return;
    }
    let mut command = create_python_command("bochs.py");
    command.arg(std::env::current_exe().unwrap());
    command.args(["--ignored", "--nocapture", "--exact", "avx512::self_test_passes_in_bochs"]);
    assert_contains(&command.assert_success().stdout, "AVX-512 failures: []");
}
