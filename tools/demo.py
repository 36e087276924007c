"""Runs llama.cpp without and with Ternel, and compares speed and logits: `demo.py [MODEL.gguf]`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cache import PROJECT, log_progress
from hosts import build_host
from logits import compute_logits, compute_relative_distance
from models import generate_model
from programs import compile_program

TERNEL = PROJECT / "target" / "release" / "ternel"


def run_ternel(*arguments: str | Path) -> None:
    if subprocess.run([TERNEL, *arguments], check=False).returncode != 0:
        sys.exit(1)


def compute_demo_logits(model_path: Path, ternel_use: str | None) -> NDArray[np.float32]:
    options = ("prompt=16", "decode=4", f"text={PROJECT / 'LICENSE'}")
    result = compute_logits(compile_program("logits", "scalar"), model_path, *options, ternel_use=ternel_use)
    if result.values is None:
        sys.exit(f"{result.log}llama.cpp could not run {model_path}")
    if ternel_use and "ternel: total" not in result.log:
        sys.exit(f"{result.log}Ternel was not loaded")
    return result.values


def main(user_model: str = "") -> None:
    if user_model:
        run_ternel("check", "--", user_model)
    log_progress("1 of 3: building llama.cpp, which takes minutes the first time")
    directory = build_host("scalar", "llama", "llama-bench")
    model_path = Path(user_model).resolve() if user_model else generate_model("1.7b", "Q2_0")
    log_progress(f"2 of 3: timing {user_model or 'the shape of Ternary-Bonsai-1.7B in Q2_0, with random weights'}")
    run_ternel("bench", directory, model_path, "--prompt=32", "--decode=8", "--rounds=1")
    log_progress("3 of 3: comparing the logits with llama.cpp's own")
    expected = compute_demo_logits(model_path, None)
    for ternel_use in ("dot,matmul", "all"):
        actual = compute_demo_logits(model_path, ternel_use)
        difference = f"{compute_relative_distance(actual, expected):.1%} apart, from rounding"
        verdict = "identical" if actual.tobytes() == expected.tobytes() else difference
        print(f"logits with TERNEL_USE={ternel_use}: {verdict}")


if __name__ == "__main__":
    main(*sys.argv[1:])
