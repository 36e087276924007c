"""Locates the libraries and headers of a finished llama.cpp or ik_llama.cpp build that is not a pinned host."""

import os
import re
import sys
from pathlib import Path

# Where libllama can be, relative to a source tree, a build directory, an installation prefix or a release directory.
LIBRARY_DIRECTORIES = (".", "bin", "lib", "build/bin", "src", "build/src")


def is_external_build(host_name: str) -> bool:
    return "/" in host_name


def find_library_directory(path: str) -> Path:
    for relative in LIBRARY_DIRECTORIES:
        if (Path(path) / relative / "libllama.so").exists():
            return (Path(path) / relative).resolve()
    sys.exit(f"{path} contains no libllama.so; expected a llama.cpp built with shared libraries")


def find_header_tree(path: str) -> Path:
    """Returns the tree that contains the build's include/llama.h: `HOST_SOURCE`, or else its own source tree."""
    directory = find_library_directory(path)
    candidates = [directory, directory.parent]
    for cmake_cache in (parent / "CMakeCache.txt" for parent in directory.parents[:1]):
        if cmake_cache.exists():
            candidates += map(Path, re.findall("^CMAKE_HOME_DIRECTORY:INTERNAL=(.*)", cmake_cache.read_text(), re.M))
    if override := os.environ.get("HOST_SOURCE"):
        candidates = [Path(override).resolve()]
    for tree in candidates:
        if (tree / "include" / "llama.h").exists():
            return tree
    sys.exit(f"found no include/llama.h for {path}; set HOST_SOURCE to the llama.cpp source tree of that version")
