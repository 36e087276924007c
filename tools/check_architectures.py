"""Runs a tiny model of each architecture that llama.cpp's test-llama-archs can write, without and with Ternel.

As written, those models barely depend on their layers, so their weights are rescaled first.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from cache import get_preload_environment, log_progress, run_command
from hosts import build_host
from logits import compute_logits, compute_relative_distance
from programs import compile_program

HOST = "scalar"
# With an F32 cache and F32 weights, the two sides differ only in the order of their sums.
OPTIONS = ("prompt=40", "decode=4", "all=1", "cache=f32")
MAX_DISTANCE = 1e-3
MIN_MODEL_COUNT = 100


def rescale_weights(path: Path) -> None:
    """Gives each matrix a gain of one, and moves norm weights and scale factors from around zero to around one."""
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        values = tensor.data
        if values.dtype.kind != "f":
            continue
        deviation = np.sqrt(np.mean(np.square(values, dtype=np.float64)))
        is_vector = values.size == values.shape[-1]
        if ("norm" in tensor.name or is_vector) and tensor.name.endswith((".weight", ".scale")):
            values[...] = 1 + 0.1 * values / deviation
        elif not is_vector and tensor.name.endswith(".weight"):
            values[...] = values / deviation * (1 if "embd" in tensor.name else values.shape[-1] ** -0.5)


def is_within_host_noise(program: Path, path: Path, expected: NDArray[np.float32], distance: float) -> bool:
    """In an ill-conditioned model, the host's own two attention paths can differ by more than MAX_DISTANCE."""
    without_flash = compute_logits(program, path, *OPTIONS, "flash=0").values
    return without_flash is not None and distance <= compute_relative_distance(without_flash, expected)


def main() -> None:
    generator = build_host(HOST, "test-llama-archs") / "test-llama-archs"
    program = compile_program("logits", HOST)
    distances, sensitivities, unsupported, failures = {}, {}, [], []
    with tempfile.TemporaryDirectory() as directory:
        log_progress("generating a model of each architecture")
        loader = get_preload_environment(compile_program("load_backends", HOST, "-shared", "-fPIC"))
        run_command(
            "env", *(f"{name}={value}" for name, value in loader.items()), generator, "--seed", "1", "--out", directory
        )
        for path in sorted(Path(directory).glob("*.gguf")):
            rescale_weights(path)
            expected = compute_logits(program, path, *OPTIONS).values
            # Encoders and embedding models have no logits.
            if expected is None or not np.isfinite(expected).all():
                unsupported.append(path.stem)
                continue
            actual = compute_logits(program, path, *OPTIONS, ternel_use="all")
            if actual.values is None or "ternel: total layer ops" not in actual.log:
                failures.append(f"{path.stem}: the program failed, or Ternel computed nothing\n{actual.log}")
                continue
            distances[path.stem] = compute_relative_distance(actual.values, expected)
            if not (
                distances[path.stem] <= MAX_DISTANCE
                or is_within_host_noise(program, path, expected, distances[path.stem])
            ):
                failures.append(f"{path.stem}: the logits are {distances[path.stem]:.1e} from the host's")
            # A Q4_0 cache stands in for an error in attention, which the comparison must be able to detect.
            perturbed = compute_logits(program, path, *OPTIONS, "cache=q4_0").values
            if perturbed is not None:
                sensitivities[path.stem] = compute_relative_distance(perturbed, expected)
    insensitive = [name for name, distance in sensitivities.items() if distance <= MAX_DISTANCE]
    print(f"{len(distances)} models compared; the largest distance is {max(distances.values()):.1e}")
    print(f"a Q4_0 cache moves the logits by a median of {statistics.median(sensitivities.values()):.1e}")
    print(f"insensitive to it, or without such a cache: {' '.join(insensitive)}")
    print(f"not runnable in the host alone: {' '.join(unsupported)}")
    if len(sensitivities) - len(insensitive) < MIN_MODEL_COUNT:
        failures.append(f"fewer than {MIN_MODEL_COUNT} models are sensitive to a Q4_0 cache")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
