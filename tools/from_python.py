"""Drives hosts from Python, for the tests.

from_python.py llama MODEL [LIBRARY]   prints a hash of llama-cpp-python's logits, with LIBRARY loaded first,
                                       or with the wheel's `load` called "before" or "after" the import
from_python.py hosts PROGRAM...        runs graph_ops, built as libraries for different hosts, in f16_one process
from_python.py traits LIBRARY...       calls each ggml's Q2_0 dot product through its traits table
"""

import ctypes
import hashlib
import os
import sys
from collections.abc import Callable
from importlib import import_module

from cache import PACKAGES
from hosts import build_host


def hash_llama_logits(model: str, library: str = "") -> None:
    if library == "before":
        import_module("ternel").load()
    elif library not in ("", "after"):
        ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)
    directory = build_host("scalar", "llama")
    os.environ["LLAMA_CPP_LIB_PATH"] = str(directory)
    # This host loads its CPU backend at run time, from the working directory among others.
    os.chdir(directory)
    sys.path.insert(0, str(PACKAGES["scalar"].extract()))
    llama_cpp = import_module("llama_cpp")
    if library == "after":
        import_module("ternel").load()
    llama_model = llama_cpp.Llama(model, n_ctx=64, n_threads=2, logits_all=True, verbose=False)
    llama_model.create_completion("The quick brown fox jumps over the lazy dog, and then", max_tokens=4, temperature=0)
    print(llama_model.n_tokens, hashlib.sha256(llama_model.scores[: llama_model.n_tokens].tobytes()).hexdigest())


def run_hosts(*programs: str) -> None:
    arguments = (ctypes.c_char_p * 3)(b"graph_ops", b"plain", b"q2_0")
    for program in [ctypes.CDLL(path) for path in programs] * 2:
        program.main(3, arguments)


def call_type_traits(*libraries: str) -> None:
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int, pointer, size, pointer, size, pointer, size, ctypes.c_int)
    for path in libraries:
        ggml = ctypes.CDLL(path)
        ggml.ggml_cpu_init()
        ggml.ggml_get_type_traits_cpu.restype = ctypes.POINTER(pointer)
        block_length, f16_one = ggml.ggml_blck_size(42), b"\x00\x3c"
        weights, values = (
            (f16_one + b"\xaa" * (block_length // 4)) * (128 // block_length),
            (f16_one + b"\x01" * 32) * 4,
        )
        result = ctypes.c_float()
        for row_count in (1, 2):
            signature(ggml.ggml_get_type_traits_cpu(42)[1])(
                128, ctypes.byref(result), 0, weights, 0, values, 0, row_count
            )
            print(result.value, flush=True)


if __name__ == "__main__":
    commands: dict[str, Callable[..., None]] = {
        "llama": hash_llama_logits,
        "hosts": run_hosts,
        "traits": call_type_traits,
    }
    commands[sys.argv[1]](*sys.argv[2:])
