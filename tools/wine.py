"""Prints the directory of a Wine prefix in which Rust programs can start."""

import os

from cache import CACHE, run_command
from cross import MINGW_GCC, require_mingw, require_program

# Rust's standard library imports this function, which Windows 10 has and Wine 8 lacks.
PROCESS_PRNG_SOURCE = """
#include <windows.h>
BOOLEAN NTAPI SystemFunction036(PVOID, ULONG);
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE bytes, SIZE_T count) { return SystemFunction036(bytes, count); }
"""

require_program("wine", "wine", "wine64")
require_mingw()
prefix = CACHE / "wine"
library = prefix / "drive_c" / "windows" / "system32" / "bcryptprimitives.dll"
if not library.exists():
    os.environ.update(WINEPREFIX=str(prefix), WINEDEBUG="-all")
    run_command("wineboot", "--init")
if not library.exists():
    (prefix / "random.c").write_text(PROCESS_PRNG_SOURCE)
    run_command(MINGW_GCC, "-shared", prefix / "random.c", "-ladvapi32", "-o", library)
print(prefix)
