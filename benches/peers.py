"""The command under test, and the hosts that it is compared with."""

import json
import subprocess
from functools import cache

from cache import PROJECT, run_command
from hosts import build_host

TERNEL = PROJECT / "target" / "release" / "ternel"


@cache
def get_default_isa() -> str:
    command = [str(TERNEL), "bench", "--json", "--in-cache", "--shapes=8x64", "--formats=q2_0", "--tokens=1"]
    return str(json.loads(subprocess.check_output(command))["tier"])


def list_other_isas() -> list[str]:
    """Returns the SIMD ISAs that this CPU supports, except the default."""
    results = json.loads(subprocess.check_output([str(TERNEL), "check", "--json"]))["self_test"]
    supported = (result["tier"] for result in results if result["failures"] == [])
    return [isa for isa in supported if isa not in ("portable", get_default_isa())]


@cache
def build_ik_peer() -> str:
    """Returns the value of `ternel bench --beside` that times ik_llama.cpp."""
    run_command("cargo", "build", "--release", "--example", "ik-worker", cwd=PROJECT)
    return f"worker:{TERNEL.parent / 'examples' / 'ik-worker'}:{build_host('ik') / 'libggml.so'}"
