"""Runs c_tests/logits.c, and compares its results."""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cache import TERNEL_LIBRARY, get_preload_environment


@dataclass(frozen=True)
class LogitsResult:
    # None if the program failed.
    values: NDArray[np.float32] | None
    log: str

    def get_last_log_line(self) -> str:
        return ["", *(line for line in self.log.splitlines() if not line.startswith("ternel: total"))][-1]


def compute_logits(program: Path, model_path: Path, *options: str, ternel_use: str | None = None) -> LogitsResult:
    """`ternel_use` is the value of TERNEL_USE. With None, Ternel is not preloaded."""
    environment = os.environ | {"OMP_WAIT_POLICY": "passive", "TERNEL_LOG": "2", "TERNEL_USE": ternel_use or "none"}
    if ternel_use:
        environment |= get_preload_environment(TERNEL_LIBRARY)
    with tempfile.NamedTemporaryFile() as output:
        command = [str(program), str(model_path), f"out={output.name}", *options]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
        return LogitsResult(np.fromfile(output.name, np.float32) if result.returncode == 0 else None, result.stderr)


def compute_relative_distance(actual: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
    expected_f64 = expected.astype(np.float64)
    return float(np.linalg.norm(actual - expected_f64) / np.linalg.norm(expected_f64))
