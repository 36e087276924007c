"""Random ternary matrices, encoded in ggml's block formats."""

from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray

from model_shapes import Shape


@dataclass(frozen=True)
class BlockFormat:
    type_id: int
    block_length: int
    block_bytes: int
    is_scale_first: bool


FORMATS = {
    "Q2_0": BlockFormat(42, 64, 18, True),
    "Q1_0": BlockFormat(41, 128, 18, True),
    "TQ1_0": BlockFormat(34, 256, 54, False),
    "TQ2_0": BlockFormat(35, 256, 66, False),
    "PQ2_0": BlockFormat(142, 128, 34, True),
    "PTQ1_0": BlockFormat(143, 128, 28, False),
    # Type 42 as PrismML's older builds define it.
    "Q2_0-128": BlockFormat(42, 128, 34, True),
    # ik_llama.cpp's fastest type. Each row also starts with an f32 scale.
    "IQ2_BN": BlockFormat(135, 64, 16, True),
}


class BlockPool:
    """Blocks with independent codes and scales. Each matrix is a slice of one pool, so an 8B model is quick to write.

    The `qwen3moe` architecture also uses code 3.
    """

    def __init__(self, rng: np.random.Generator, shape: Shape, format_name: str) -> None:
        self.rng, self.format = rng, FORMATS[format_name]
        self.row_header_bytes = 4 * (format_name == "IQ2_BN")
        row_count = 2 * max(shape.vocabulary_size, shape.feed_forward_length * max(shape.expert_count, 1))
        weight_count = row_count * shape.embedding_length
        if format_name == "IQ2_BN":
            # A row's f32 scale can fall on any 32-bit word, so each word is a small float that contains no code 3.
            words = rng.integers(0, 1 << 22, weight_count // 14, np.uint32) & 0x155555 | 0x28000000
            self.pool = np.frombuffer(words.tobytes(), np.int8)
            return
        lacks_code_3 = format_name in ("Q2_0", "TQ2_0") and shape.architecture != "qwen3moe"
        valid = np.array([byte for byte in range(256) if not (lacks_code_3 and byte & byte >> 1 & 0x55)], np.uint8)
        block_count = weight_count // self.format.block_length
        codes = valid[rng.integers(0, len(valid), (block_count, self.format.block_bytes - 2), np.uint8)]
        scales = draw_scales(rng, block_count, shape.embedding_length**-0.5)
        self.pool = np.hstack([scales, codes] if self.format.is_scale_first else [codes, scales]).view(np.int8).ravel()

    def draw_matrix(self, dimensions: tuple[int, ...]) -> NDArray[np.int8]:
        block_bytes = self.format.block_bytes
        row_bytes = dimensions[-1] // self.format.block_length * block_bytes + self.row_header_bytes
        offset = block_bytes * int(self.rng.integers(len(self.pool) // block_bytes // 2))
        return self.pool[offset : offset + prod(dimensions[:-1]) * row_bytes]


class GroupPool:
    """Groups of 128 weights with one scale. The same `rng` state gives the same weights in every format."""

    FORMAT_NAMES = ("Q2_0", "Q2_0-128", "PQ2_0", "PTQ1_0")
    GROUP_COUNT = 1 << 16

    def __init__(self, rng: np.random.Generator, format_name: str, mean_scale: float) -> None:
        if format_name not in self.FORMAT_NAMES:
            raise SystemExit(f"{format_name} cannot hold groups of 128 ternary weights; use one of {self.FORMAT_NAMES}")
        self.rng = rng
        codes = rng.integers(0, 3, (self.GROUP_COUNT, 128), np.uint8)
        scales = draw_scales(rng, self.GROUP_COUNT, mean_scale)
        if format_name == "PTQ1_0":
            fields = [pack_base3(codes[:, :80], 5), pack_base3(codes[:, 80:120], 5), pack_base3(codes[:, 120:], 4)]
            fields.append(scales)
        else:
            packed = codes[:, 0::4] | codes[:, 1::4] << 2 | codes[:, 2::4] << 4 | codes[:, 3::4] << 6
            blocks = np.hsplit(packed, 128 // FORMATS[format_name].block_length)
            fields = [field for block in blocks for field in (scales, block)]
        self.groups = np.hstack(fields).view(np.int8)

    def draw_matrix(self, dimensions: tuple[int, ...]) -> NDArray[np.int8]:
        indices = self.rng.integers(0, self.GROUP_COUNT, prod(dimensions) // 128)
        return self.groups.take(indices, axis=0).ravel()


def draw_scales(rng: np.random.Generator, count: int, mean: float) -> NDArray[np.uint8]:
    """Returns `count` f16 scales, as rows of two bytes."""
    return (rng.uniform(0.5, 1.5, (count, 1)) * mean).astype(np.float16).view(np.uint8)


def pack_base3(codes: NDArray[np.uint8], digit_count: int) -> NDArray[np.uint8]:
    """Packs `digit_count` strided codes into each byte, as a fraction of 256 whose first digit is most significant."""
    digits = codes.reshape(len(codes), digit_count, -1).astype(np.uint32)
    values = (digits * (3 ** np.arange(4, 4 - digit_count, -1))[:, None]).sum(axis=1)
    return np.asarray((values * 256 + 242) // 243, np.uint8)
