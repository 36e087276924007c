"""Generates the models that tests and benchmarks run. `models.py NAME FORMAT` prints a model's path.

NAME is `smollm2` or a key of `SHAPES` in model_shapes.py. With the suffix `-g128`, each 128 weights share a scale.
With the further suffix `-mixed`, the embedding is in Q2_0, since the pinned fork lacks GET_ROWS for its own formats.
FORMAT is a key of `FORMATS` in model_weights.py, or `LORA` for an adapter. `smollm2` takes llama-quantize's formats.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cache import CACHE, compute_digest, lock_path, log_progress, run_command
from hosts import build_host
from model_random import RandomModelWriter, write_lora
from model_shapes import SHAPES
from model_smollm2 import write_smollm2_f16
from model_weights import FORMATS, GroupPool


class MixedModelWriter(RandomModelWriter):
    def add_embeddings(self) -> None:
        dimensions = (self.shape.vocabulary_size, self.shape.embedding_length)
        blocks = GroupPool(self.rng, "Q2_0", self.shape.embedding_length**-0.5).draw_matrix(dimensions)
        type_id: Any = FORMATS["Q2_0"].type_id
        self.writer.add_tensor("token_embd.weight", blocks, dimensions, type_id)


def get_or_write(name: str, write_file: Callable[[Path], object]) -> Path:
    generators = sorted(Path(__file__).parent.glob("model_*.py"))
    path = CACHE / "models" / f"{name}-{compute_digest(*(file.read_bytes() for file in generators))}.gguf"
    with lock_path(path):
        if not path.exists():
            log_progress(f"generating the model {name}, once")
            write_file(path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
    return path


def generate_model(name: str, format_name: str) -> Path:
    label = f"{name}-{format_name}"
    if name == "smollm2":
        source = get_or_write("smollm2-F16", write_smollm2_f16)
        if format_name == "F16":
            return source
        quantize = build_host("scalar", "llama-quantize") / "llama-quantize"
        return get_or_write(label, lambda path: run_command(quantize, "--pure", source, path, format_name))
    writer_class = MixedModelWriter if name.endswith("-mixed") else RandomModelWriter
    name = name.removesuffix("-mixed")
    if name not in SHAPES:
        sys.exit(f"unknown model {name!r}; expected smollm2 or one of {', '.join(SHAPES)}")
    if format_name == "LORA":
        return get_or_write(label, lambda path: write_lora(path, SHAPES[name]))
    if format_name not in FORMATS:
        sys.exit(f"unknown format {format_name!r}; expected LORA or one of {', '.join(FORMATS)}")
    return get_or_write(label, lambda path: writer_class(path, SHAPES[name], format_name).write_model())


if __name__ == "__main__":
    print(generate_model(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__))
