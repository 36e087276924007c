"""Builds the llama.cpp hosts that tests and benchmarks run in.

hosts.py NAME [TARGET...]    prints the directory of a host's programs and libraries
hosts.py --tree PACKAGE      prints the directory of a package's llama.cpp source
hosts.py --isa ISA           prints the name of the `current` host that is built for the instructions of a Ternel ISA
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import edits
import fork
from cache import CACHE, PACKAGES, PROJECT, compute_digest, install_conda_packages, lock_path, log_progress, run_command
from cross import ARM, ARM_TOOL_PREFIX, get_cargo_environment, require_arm_tools
from external_builds import find_header_tree, find_library_directory, is_external_build

PATCH = PROJECT / "patches" / "llama.cpp-ternel.patch"

# The release's haswell variant. Without -mtune=haswell GCC may not fuse the generic C's multiply-adds.
HASWELL = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=OFF",
    *(f"-DGGML_{feature}=ON" for feature in ("SSE42", "AVX", "AVX2", "FMA", "F16C", "BMI2")),
    "-DCMAKE_C_FLAGS=-mtune=haswell",
    "-DCMAKE_CXX_FLAGS=-mtune=haswell",
    "-DGGML_CCACHE=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
)
SHARED = ("-DBUILD_SHARED_LIBS=ON",)
BACKEND_DL = (*SHARED, "-DGGML_BACKEND_DL=ON")
STATIC = ("-DBUILD_SHARED_LIBS=OFF",)
FOR_ARM = ("-DCMAKE_SYSTEM_PROCESSOR=aarch64", "-DGGML_OPENMP=OFF", "-DCMAKE_C_FLAGS=", "-DCMAKE_CXX_FLAGS=")
FOR_ARM_LINUX = (
    *FOR_ARM,
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod",
    *(f"-DCMAKE_{language}_COMPILER={ARM_TOOL_PREFIX}{name}" for language, name in (("C", "gcc"), ("CXX", "g++"))),
)
# Zig's compiler has macOS's C library but none of its frameworks.
FOR_MACOS = (
    *FOR_ARM,
    "-DCMAKE_SYSTEM_NAME=Darwin",
    "-DCMAKE_INSTALL_NAME_TOOL=true",
    *(f"-DGGML_{framework}=OFF" for framework in ("METAL", "ACCELERATE", "BLAS")),
    *(
        f"-DCMAKE_{language}_COMPILER={sys.executable};-m;ziglang;{name};-target;aarch64-macos"
        for language, name in (("C", "cc"), ("CXX", "c++"))
    ),
)
WITH_TERNEL = (f"-DGGML_TERNEL_DIR={PROJECT}", "-DGGML_TERNEL=ON")


def apply_patch(tree: Path) -> None:
    run_command("git", "init", "-q", cwd=tree)
    run_command("git", "apply", PATCH, cwd=tree)


@dataclass(frozen=True)
class Recipe:
    package: str
    options: tuple[str, ...]
    edit: Callable[[Path], None] | None = None
    edit_source: Path | None = None
    targets: tuple[str, ...] = ("ggml", "ggml-cpu")
    # The Rust target triple of a cross build.
    triple: str | None = None


RECIPES = {
    "scalar": Recipe("scalar", (*BACKEND_DL, "-DGGML_RPC=ON")),
    "current": Recipe("current", SHARED),
    # The release's alderlake and icelake variants: the peers of the VNNI ISAs.
    "current-avxvnni": Recipe("current", (*SHARED, "-DGGML_AVX_VNNI=ON")),
    "current-avx512": Recipe(
        "current", (*SHARED, *(f"-DGGML_AVX512{feature}=ON" for feature in ("", "_VBMI", "_VNNI")))
    ),
    "static": Recipe("scalar", STATIC),
    # Hides private symbols and binds calls inside each library. It also leaves multiply-adds unfused.
    "hidden-symbols": Recipe(
        "scalar",
        (*SHARED, "-DCMAKE_SHARED_LINKER_FLAGS=-Wl,-Bsymbolic-functions", "-DCMAKE_C_FLAGS=-ffp-contract=off")
        + tuple(f"-DCMAKE_{language}_VISIBILITY_PRESET=hidden" for language in ("C", "CXX")),
    ),
    # With assertions, and with ggml's override thread pool instead of OpenMP.
    "debug": Recipe("current", (*SHARED, "-DCMAKE_BUILD_TYPE=Debug", "-DGGML_OPENMP=OFF")),
    "altered-ops": Recipe("scalar", BACKEND_DL, edits.alter_ops, Path(edits.__file__)),
    "patched": Recipe("scalar", BACKEND_DL + WITH_TERNEL, apply_patch, PATCH),
    "patched-static": Recipe("current", STATIC + WITH_TERNEL, apply_patch, PATCH),
    "patched-arm": Recipe("current", SHARED + FOR_ARM_LINUX + WITH_TERNEL, apply_patch, PATCH, triple=ARM),
    "patched-macos": Recipe(
        "current", SHARED + FOR_MACOS + WITH_TERNEL, apply_patch, PATCH, triple="aarch64-apple-darwin"
    ),
    "fork": Recipe("scalar", SHARED, fork.make_recent, Path(fork.__file__)),
    "fork-old": Recipe("scalar", SHARED, fork.make_old, Path(fork.__file__)),
    "ik": Recipe(
        "ik",
        (*SHARED, "-DGGML_NATIVE=ON", "-DGGML_IQK_FA_ALL_QUANTS=OFF", "-DCMAKE_C_FLAGS=", "-DCMAKE_CXX_FLAGS=")
        + tuple(f"-DLLAMA_BUILD_{component}=OFF" for component in ("TESTS", "EXAMPLES", "SERVER")),
        edits.trim_ik,
        targets=("ggml",),
    ),
}
# Prebuilt binaries. Each name starts with the package of its source.
PUBLISHED = ("v0.5.0-linux", "v0.9.0-linux", "v0.9.0-windows", "v0.9.0-arm")


def get_source_tree(package: str) -> Path:
    override = os.environ.get("LLAMA_CPP_DIR")
    if package != "scalar" or not override:
        return PACKAGES[package].get_llama_cpp_path()
    if not (Path(override) / "ggml" / "CMakeLists.txt").exists():
        sys.exit(f"LLAMA_CPP_DIR is {override}, which has no ggml/CMakeLists.txt")
    return Path(override).resolve()


def create_edited_copy(source: Path, copy: Path, edit: Callable[[Path], None]) -> None:
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns(".git", "*.gguf", "build"))
    edit(copy)


def copy_published_build(name: str) -> Path:
    """Returns a copy of a published build, in which the libraries also have the names that a linker looks for."""
    directory = CACHE / "hosts" / name / "bin"
    with lock_path(directory.parent):
        if not directory.exists():
            partial_copy = shutil.copytree(get_source_tree(name), directory.with_suffix(".part"), dirs_exist_ok=True)
            for library in partial_copy.glob("*.v0.*.so"):
                (partial_copy / f"{library.name.split('.')[0]}.so").symlink_to(library.name)
            partial_copy.rename(directory)
    return directory


def get_header_tree(name: str) -> Path:
    """Returns the source tree whose headers match a host."""
    if is_external_build(name):
        return find_header_tree(name)
    if name in PUBLISHED:
        return get_source_tree(name.split("-")[0])
    edited = build_host(name).parent / "tree"
    return edited if edited.exists() else get_source_tree(RECIPES.get(name, RECIPES["current"]).package)


def get_host_name(isa: str) -> str:
    """Returns the variant of the `current` host that is built for the instructions of a Ternel ISA."""
    return f"current-{isa}" if f"current-{isa}" in RECIPES else "current"


def configure_build(recipe: Recipe, source: Path, build_directory: Path) -> None:
    if recipe.edit:
        create_edited_copy(source, build_directory / "tree", recipe.edit)
        source = build_directory / "tree"
    outputs = (f"-DCMAKE_{kind}_OUTPUT_DIRECTORY={build_directory / 'bin'}" for kind in ("LIBRARY", "ARCHIVE"))
    run_command("cmake", "-G", "Ninja", "-S", source, "-B", build_directory, *HASWELL, *recipe.options, *outputs)
    if recipe.edit is apply_patch and not recipe.triple:
        # These hosts link the same library, so they share cargo's target directory.
        (CACHE / "patch-target").mkdir(exist_ok=True)
        (build_directory / "ternel").symlink_to(CACHE / "patch-target")


def run_ninja(name: str, build_directory: Path, *targets: str) -> None:
    # One job for each core: ninja's default adds two, and the largest source files need gigabytes to compile.
    command = ["ninja", "-C", str(build_directory), f"-j{os.cpu_count()}", *targets]
    step_count = run_command(*command, "-n").count("\n")
    if step_count > 10:
        log_progress(f"building {' '.join(targets)} of the {name} host: {step_count} steps")
    if sys.stderr.isatty() and step_count > 10:
        subprocess.run(command, stdout=sys.stderr, check=True)
    else:
        run_command(*command)


@cache
def build_host(name: str, *targets: str) -> Path:
    """Brings a host's ggml and `targets` up to date, and returns their directory. A path names a finished build."""
    if is_external_build(name):
        return find_library_directory(name)
    if name in PUBLISHED:
        return copy_published_build(name)
    if name == "conda-9222":
        return install_conda_packages(name, "llama.cpp=9222=cpu_mkl*") / "bin"
    if name not in RECIPES:
        sys.exit(f"unknown host {name!r}; expected a path with a slash, or one of {', '.join([*RECIPES, *PUBLISHED])}")
    recipe = RECIPES[name]
    source = get_source_tree(recipe.package)
    if recipe.triple:
        require_arm_tools()
        os.environ.update(get_cargo_environment(recipe.triple))
    edit_bytes = recipe.edit_source.read_bytes() if recipe.edit_source else b""
    build_directory = CACHE / "hosts" / f"{name}-{compute_digest(str(source), edit_bytes, *recipe.options)}"
    with lock_path(build_directory):
        if not (build_directory / "build.ninja").exists():
            log_progress(f"configuring the {name} host, once")
            configure_build(recipe, source, build_directory)
        run_ninja(name, build_directory, *recipe.targets, *targets)
    return build_directory / "bin"


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--tree", package]:
            print(get_source_tree(package))
        case ["--isa", isa]:
            print(get_host_name(isa))
        case [name, *targets]:
            print(build_host(name, *targets))
        case _:
            sys.exit(__doc__)
