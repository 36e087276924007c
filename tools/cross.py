"""Cross-compiles. `cross.py ARGUMENT...` runs cargo for aarch64 Linux, with QEMU as its test runner."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from cache import CACHE, PROJECT, install_conda_packages, lock_path, run_command

ARM = "aarch64-unknown-linux-gnu"
ARM_TOOL_PREFIX = "aarch64-linux-gnu-"
MINGW_GCC = "x86_64-w64-mingw32-gcc"
QEMU = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")


def install_debian_packages(description: str, *packages: str) -> None:
    """Installs `packages` if this process is root. Otherwise it exits with a message that names `description`."""
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        sys.exit(f"this needs {description}: install {' and '.join(packages)}, or your system's equivalent")
    # Tests run concurrently, and apt fails if another instance is running.
    with lock_path(CACHE / "apt"):
        run_command("apt-get", "update")
        run_command("apt-get", "install", "-y", "--no-install-recommends", *packages)


def require_program(program: str, *packages: str) -> None:
    if not shutil.which(program):
        install_debian_packages(program, *packages)


def require_arm_tools() -> None:
    require_program(f"{ARM_TOOL_PREFIX}g++", "g++-aarch64-linux-gnu")
    require_program(QEMU[0], "qemu-user")


def require_mingw() -> None:
    require_program(MINGW_GCC, "gcc-mingw-w64-x86-64")


def get_cargo_environment(triple: str) -> dict[str, str]:
    """Returns the variables that cargo needs for `triple`. If rustup cannot add it, they build the standard library."""
    standard_library = Path(run_command("rustc", "--print", "target-libdir", "--target", triple).strip())
    add_target = ["rustup", "target", "add", triple]
    if standard_library.exists() or (
        shutil.which("rustup") and subprocess.run(add_target, capture_output=True).returncode == 0
    ):
        return {}
    tools = install_conda_packages("rust-1.95.0", "rust=1.95.0", "rust-src=1.95.0") / "bin"
    return {
        "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}",
        "RUSTC": str(tools / "rustc"),
        # rustup lists its own libraries here, and with them that compiler would not find its source.
        "LD_LIBRARY_PATH": "",
        "RUSTC_BOOTSTRAP": "1",
        "CARGO_UNSTABLE_BUILD_STD": "std",
    }


def run_cargo_for_arm(*arguments: str) -> Path:
    """Returns the directory of the release build."""
    require_arm_tools()
    target = f"CARGO_TARGET_{ARM.upper().replace('-', '_')}"
    variables = {
        "CARGO_BUILD_TARGET": ARM,
        "CARGO_TARGET_DIR": "target/arm",
        f"{target}_LINKER": f"{ARM_TOOL_PREFIX}gcc",
        f"{target}_RUNNER": " ".join(QEMU),
    }
    subprocess.run(
        ["cargo", *arguments], cwd=PROJECT, env=os.environ | variables | get_cargo_environment(ARM), check=True
    )
    return PROJECT / "target" / "arm" / ARM / "release"


def build_for_arm() -> Path:
    """Returns the directory of the command and the libraries."""
    return run_cargo_for_arm("build", "--quiet", "--release", "--no-default-features", "--features=cli")


if __name__ == "__main__":
    print(run_cargo_for_arm(*sys.argv[1:]) if sys.argv[1:] else build_for_arm())
