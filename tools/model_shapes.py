"""The dimensions of the generated models, and the GGUF metadata that every model has."""

from dataclasses import dataclass, replace
from pathlib import Path

import gguf


@dataclass(frozen=True)
class Shape:
    embedding_length: int
    feed_forward_length: int
    layer_count: int
    head_count: int
    kv_head_count: int
    vocabulary_size: int
    head_dim: int = 128
    has_tied_head: bool = True
    expert_count: int = 0
    expert_used_count: int = 4
    architecture: str = "qwen3"
    # The numbers of key heads and value heads in the delta net, each of dimension 128.
    delta_head_counts: tuple[int, int] = (0, 0)
    # SmolLM2's tokenizer, which llama-server needs.
    has_tokenizer: bool = False
    # One scale for each 128 weights, as in the published Bonsai files. Every format then encodes the same weights.
    has_group_scales: bool = False
    # The type of `ssm_alpha` and `ssm_beta`.
    gate_type: gguf.GGMLQuantizationType = gguf.GGMLQuantizationType.BF16
    # A multi-token prediction (MTP) layer in Q4_0, after the others.
    has_draft_head: bool = False


def convert_to_bonsai2(shape: Shape, key_head_count: int, value_head_count: int) -> Shape:
    counts = (key_head_count, value_head_count)
    return replace(shape, head_dim=256, has_tied_head=False, architecture="qwen35", delta_head_counts=counts)


def convert_to_bonsai2_5(shape: Shape) -> Shape:
    return replace(shape, has_group_scales=True, gate_type=gguf.GGMLQuantizationType.F32)


BONSAI2_SMALL = convert_to_bonsai2(Shape(1024, 1024, 4, 4, 2, 2003), 4, 8)
# An eighth of the layers and of the vocabulary, which preserves each op's share of the time.
BONSAI2_27B = convert_to_bonsai2(Shape(5120, 17408, 8, 24, 4, 31040), 16, 48)
SHAPES = {
    "1.7b": Shape(2048, 6144, 28, 16, 8, 151669),
    "8b": Shape(4096, 12288, 36, 32, 8, 151669, has_tied_head=False),
    "small": Shape(512, 1280, 3, 4, 2, 2003),
    "moe": Shape(512, 256, 3, 4, 2, 2003, expert_count=16, architecture="qwen3moe"),
    "bonsai2-2b": convert_to_bonsai2(Shape(2048, 6144, 24, 8, 2, 248320), 16, 16),
    "bonsai2-27b": BONSAI2_27B,
    "bonsai2-small": BONSAI2_SMALL,
    "bonsai2-talking": replace(convert_to_bonsai2(Shape(512, 512, 4, 4, 2, 49152), 2, 4), has_tokenizer=True),
    "bonsai2.5-27b": convert_to_bonsai2_5(BONSAI2_27B),
    "bonsai2.5-small": replace(
        convert_to_bonsai2_5(BONSAI2_SMALL), vocabulary_size=49152, has_tokenizer=True, has_draft_head=True
    ),
    # A third of the layers and of the vocabulary.
    "maple": Shape(2048, 512, 8, 16, 4, 50688, 128, False, 256, 8, "maple"),
    "maple-small": Shape(512, 256, 4, 4, 2, 2003, 128, False, 32, 8, "maple"),
    "bitnet-2b": Shape(2560, 6912, 30, 20, 5, 128256, architecture="bitnet"),
    "bitnet-small": Shape(512, 1280, 3, 4, 2, 2003, architecture="bitnet"),
}
SHAPES |= {f"{name}-g128": replace(shape, has_group_scales=True) for name, shape in SHAPES.items()}


def create_writer(path: Path, shape: Shape, rope_base: float, epsilon: float) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.embedding_length)
    writer.add_feed_forward_length(shape.feed_forward_length)
    writer.add_block_count(shape.layer_count + shape.has_draft_head)
    writer.add_head_count(shape.head_count)
    writer.add_head_count_kv(shape.kv_head_count)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_vocab_size(shape.vocabulary_size)
    writer.add_rope_freq_base(rope_base)
    writer.add_layer_norm_rms_eps(epsilon)
    return writer


def write_and_close(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
