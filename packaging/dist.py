"""Builds the release artifacts in target/: `dist.py [linux|arm|windows]...`, or `make dist` for all of them."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from cache import PROJECT, log_progress, run_command
from cross import get_cargo_environment, require_mingw

TARGET_DIRECTORY = PROJECT / "target"
PACKAGE = tomllib.loads((PROJECT / "Cargo.toml").read_text())["package"]
VERSION = PACKAGE["version"]
GLIBC_VERSION = "2.28"
WINDOWS_TRIPLE = "x86_64-pc-windows-gnu"
# The docs link into the source, and patches/ternel.cmake compiles the crate around it, so each archive has the source.
SOURCE_PATHS = (
    *("README.md", "LICENSE", "CHANGELOG.md", "CONTRIBUTING.md", "docs", "patches", "include", "src"),
    *("Cargo.toml", "Cargo.lock", "build.rs", "Makefile"),
    *("cbindgen.toml", "mypy.ini", "ruff.toml", "rustfmt.toml"),
    *(".ci", ".github", "benches", "c_tests", "packaging", "tests", "tools"),
)


def run_cargo(triple: str, subcommand: str, **variables: str) -> None:
    variables |= get_cargo_environment(triple.removesuffix(f".{GLIBC_VERSION}"))
    command = ["cargo", subcommand, "--quiet", "--release", "--locked", "--target", triple, "--target-dir=target/dist"]
    features = ["--no-default-features", "--features=cli"]
    # A linker that the user has configured would replace Zig's, which targets the old glibc.
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("_LINUX_GNU_LINKER")}
    subprocess.run([*command, *features], cwd=PROJECT, env=inherited | variables, check=True)


def copy_tree(source: Path, destination: Path) -> None:
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)


def copy_source(directory: Path) -> None:
    for name in SOURCE_PATHS:
        (copy_tree if (PROJECT / name).is_dir() else shutil.copy)(PROJECT / name, directory / name)


def write_wheel(staging_directory: Path, platform: str, files: list[Path]) -> None:
    root, tag = staging_directory / "wheel", f"py3-none-{platform}"
    copy_tree(PROJECT / "packaging" / "ternel", root / "ternel")
    for file in files:
        shutil.copy(file, root / "ternel")
    dist_info = root / f"ternel-{VERSION}.dist-info"
    dist_info.mkdir()
    shutil.copy(PROJECT / "LICENSE", dist_info)
    (dist_info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: ternel\nVersion: {VERSION}\nSummary: {PACKAGE['description']}\n"
        f"License: {PACKAGE['license']}\nRequires-Python: >=3.8\n"
    )
    (dist_info / "WHEEL").write_text(f"Wheel-Version: 1.0\nGenerator: wheel\nRoot-Is-Purelib: false\nTag: {tag}\n")
    (dist_info / "entry_points.txt").write_text("[console_scripts]\nternel = ternel:main\n")
    run_command(sys.executable, "-m", "wheel", "pack", root, "--dest-dir", TARGET_DIRECTORY)


def package_for_linux(staging_directory: Path, processor: str) -> None:
    triple = f"{processor}-unknown-linux-gnu"
    run_cargo(f"{triple}.{GLIBC_VERSION}", "zigbuild", TERNEL_SONAME="libternel.so.0")
    build_directory, prefix = f"target/dist/{triple}/release", staging_directory / f"ternel-{VERSION}-{processor}-linux"
    run_command(
        "make", "install-files", f"BUILD_DIRECTORY={build_directory}", "DESTDIR=", f"PREFIX={prefix}", cwd=PROJECT
    )
    (prefix / "lib" / "libggml-cpu-ternel.so").hardlink_to(prefix / "lib" / f"libternel.so.{VERSION}")
    copy_source(prefix)
    archive = TARGET_DIRECTORY / f"{prefix.name}.tar.gz"
    run_command("tar", "czf", archive, "--owner=0", "--group=0", "--mode=go-w", "-C", staging_directory, prefix.name)
    binaries = [PROJECT / build_directory / name for name in ("ternel", "libternel.so")]
    write_wheel(staging_directory, f"manylinux_{GLIBC_VERSION.replace('.', '_')}_{processor}", binaries)


def package_for_windows(staging_directory: Path) -> None:
    require_mingw()
    run_cargo(WINDOWS_TRIPLE, "build")
    build_directory = TARGET_DIRECTORY / "dist" / WINDOWS_TRIPLE / "release"
    directory = staging_directory / f"ternel-{VERSION}-x86_64-windows"
    directory.mkdir()
    binaries = [build_directory / "ternel.exe", build_directory / "ternel.dll"]
    for file in (*binaries, build_directory / "libternel.dll.a"):
        shutil.copy(file, directory)
    shutil.copy(build_directory / "ternel.dll", directory / "ggml-cpu-ternel.dll")
    copy_source(directory)
    shutil.make_archive(str(TARGET_DIRECTORY / directory.name), "zip", staging_directory, directory.name)
    write_wheel(staging_directory, "win_amd64", binaries)


def main(*systems: str) -> None:
    for system in systems or ("linux", "arm", "windows"):
        log_progress(f"building the release artifacts for {system}")
        with tempfile.TemporaryDirectory() as staging_directory:
            if system == "windows":
                package_for_windows(Path(staging_directory))
            else:
                package_for_linux(Path(staging_directory), {"linux": "x86_64", "arm": "aarch64"}[system])
    files = sorted(file for file in TARGET_DIRECTORY.glob(f"ternel-{VERSION}-*") if file.is_file())
    checksums = "".join(f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n" for file in files)
    (TARGET_DIRECTORY / "SHA256SUMS").write_text(checksums)
    print(checksums, end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
