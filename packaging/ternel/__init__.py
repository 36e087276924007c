"""Makes ternary models fast on the CPU in llama-cpp-python: call `ternel.load()` before `import llama_cpp`."""

import ctypes
import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path

_DIRECTORY = Path(__file__).resolve().parent


def library() -> Path:
    """Returns the path of the shared library."""
    return _DIRECTORY / ("ternel.dll" if sys.platform == "win32" else "libternel.so")


def load() -> None:
    """Enables Ternel for the models that are loaded from now on."""
    ternel = ctypes.CDLL(str(library()), mode=ctypes.RTLD_GLOBAL)
    # Symbol interposition works only on Linux, and only if Ternel is loaded before ggml.
    if sys.platform == "win32" or "llama_cpp" in sys.modules:
        importlib.import_module("llama_cpp").llama_backend_init()
        ternel.ternel_attach()


def main() -> None:
    """Runs the `ternel` command."""
    command = [str(_DIRECTORY / ("ternel.exe" if sys.platform == "win32" else "ternel")), *sys.argv[1:]]
    if sys.platform == "win32":
        sys.exit(subprocess.call(command))
    # Python ignores these, and the program that `ternel run` starts would inherit that.
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signal_number, signal.SIG_DFL)
    os.execv(command[0], command)
