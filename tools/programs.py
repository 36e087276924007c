"""Compiles the C programs that link with a host. `programs.py NAME HOST [FLAG...]` prints the program's path.

HOST is the name of a pinned host, or a path with a slash to any finished build.
"""

import json
import os
import sys
from pathlib import Path

from cache import CACHE, PROJECT, compute_digest, lock_path, run_command
from cross import ARM_TOOL_PREFIX, MINGW_GCC, require_arm_tools
from external_builds import is_external_build
from hosts import build_host, get_header_tree


def is_ik_tree(tree: Path) -> bool:
    return (tree / "ggml" / "src" / "iqk").exists()


def list_link_flags(directory: Path, is_ik: bool, needs_llama: bool) -> list[str]:
    libraries = ["-lllama"] * needs_llama + ["-lggml"] + ["-lggml-base"] * (not is_ik)
    if (directory / "libggml-cpu.a").exists():
        ternel = [str(path) for path in directory.parent.glob("ternel/release/libternel.a")]
        libraries = ["-lggml", "-lggml-cpu", "-lggml-base", *ternel, "-fopenmp", "-lstdc++", "-ldl"]
    # By default ik_llama.cpp leaves libggml in the directory of its source.
    search_path = [directory, *([directory.parent / "ggml" / "src"] if is_ik else [])]
    search_flags = [flag for path in search_path for flag in (f"-L{path}", "-Xlinker", f"-rpath={path}")]
    return [*search_flags, *libraries, "-lpthread", "-lm"]


def compile_program(name: str, host_name: str, *flags: str) -> Path:
    """`flags` precede ggml's libraries on the link line."""
    needs_llama = name in ("logits", "model_lifetimes")
    directory = build_host(host_name, *(["llama"] if needs_llama else []))
    tree = get_header_tree(host_name)
    compiler, libraries = os.environ.get("CC", "cc"), list_link_flags(directory, is_ik_tree(tree), needs_llama)
    # Each checkout has its own programs.
    output = directory.parent / "programs" / f"{name}-{compute_digest(str(PROJECT), *flags)}"
    if is_external_build(host_name):
        output = CACHE / "programs" / compute_digest(str(directory)) / output.name
    elif host_name.endswith("windows"):
        compiler, output = MINGW_GCC, output.with_suffix(".exe")
        libraries = [str(dll) for prefix in ("llama.", "ggml.", "ggml-base") for dll in directory.glob(f"{prefix}*dll")]
    elif host_name.endswith("arm"):
        require_arm_tools()
        compiler, libraries = f"{ARM_TOOL_PREFIX}gcc", [*libraries, "-Xlinker", f"-rpath-link={directory}"]
    llama_header = (tree / "include" / "llama.h").read_bytes()
    command = [
        compiler,
        *("-std=c11", "-O2", "-fno-strict-aliasing", "-Wall", "-Wextra"),
        f"-DHOST_DIRECTORY={json.dumps(str(directory), ensure_ascii=False)}",
        *(["-DIK"] if is_ik_tree(tree) else []),
        *(["-DHAS_ROLLBACK"] if b"n_rs_seq" in llama_header else []),
        *(["-DHAS_LOAD_MODE"] if b"llama_load_mode_from_str" in llama_header else []),
        *("-isystem", str(tree / "include"), "-isystem", str(tree / "ggml" / "include")),
        *(str(PROJECT / "c_tests" / f"{name}.c"), *flags, *libraries),
    ]
    # The rename leaves a running copy of the program intact.
    with lock_path(output):
        partial = output.with_stem(f"{output.stem}-partial")
        run_command(*command, "-o", partial)
        partial.replace(output)
    return output


if __name__ == "__main__":
    print(compile_program(*sys.argv[1:]))
