"""Writes models with random ternary weights, and LoRA adapters for them."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from model_shapes import Shape, create_writer, write_and_close
from model_smollm2 import add_smollm2_tokenizer
from model_weights import FORMATS, BlockPool, GroupPool

# The magnitude of a token's embedding in a model with a draft head. It dominates the residual streams of both the
# model and the draft head, so that some drafts are accepted and others are rejected.
DRAFT_EMBEDDING_SCALE = 3.0


class RandomModelWriter:
    """The order of the random draws determines the file's bytes."""

    def __init__(self, path: Path, shape: Shape, format_name: str) -> None:
        self.shape, self.format_name, self.rng = shape, format_name, np.random.default_rng(1)
        self.rotated_row_lengths: dict[str, int] = {}
        self.writer = create_writer(path, shape, 1e6, 1e-6)
        self.pool: BlockPool | GroupPool
        if shape.has_group_scales or format_name in ("PQ2_0", "PTQ1_0"):
            self.pool = GroupPool(self.rng, format_name, shape.embedding_length**-0.5)
        else:
            self.pool = BlockPool(self.rng, shape, format_name)

    def write_model(self) -> None:
        shape = self.shape
        if shape.has_tokenizer:
            add_smollm2_tokenizer(self.writer)
        else:
            self.writer.add_tokenizer_model("no_vocab")
        self.add_embeddings()
        self.add_norm("output_norm", shape.embedding_length)
        if shape.architecture == "maple":
            self.add_maple_metadata_and_head()
        elif not shape.has_tied_head:
            self.add_matrix("output", shape.vocabulary_size, shape.embedding_length)
        if shape.expert_count:
            self.writer.add_expert_count(shape.expert_count)
            self.writer.add_expert_used_count(shape.expert_used_count)
            self.writer.add_expert_feed_forward_length(shape.feed_forward_length)
        is_hybrid = shape.architecture == "qwen35"
        for index in range(shape.layer_count):
            self.add_layer(f"blk.{index}", has_delta_net=is_hybrid and index % 4 < 3)
        if shape.has_draft_head:
            self.add_draft_head(f"blk.{shape.layer_count}")
        if is_hybrid:
            self.add_delta_net_metadata()
        # The pinned ik_llama.cpp, which alone reads IQ2_BN, has no Hadamard rotation.
        if is_hybrid and self.format_name != "IQ2_BN" and shape.embedding_length >= 1024:
            self.add_rotation_metadata()
        write_and_close(self.writer)

    def add_embeddings(self) -> None:
        dimensions = (self.shape.vocabulary_size, self.shape.embedding_length)
        if self.shape.architecture == "bitnet":
            self.add_floats("token_embd.weight", *dimensions, tensor_type=TensorType.F16)
            return
        pool = GroupPool(self.rng, self.format_name, DRAFT_EMBEDDING_SCALE) if self.shape.has_draft_head else self.pool
        self.add_ternary("token_embd.weight", pool.draw_matrix(dimensions), dimensions)

    def add_ternary(self, name: str, blocks: NDArray[np.int8], dimensions: tuple[int, ...]) -> None:
        # gguf-py's enum lacks some of these types.
        type_id: Any = FORMATS[self.format_name].type_id
        self.writer.add_tensor(name, blocks, dimensions, type_id)

    def add_matrix(self, name: str, *dimensions: int) -> None:
        if name.startswith(f"blk.{self.shape.layer_count}."):
            self.add_floats(f"{name}.weight", *dimensions, tensor_type=TensorType.Q4_0)
            return
        self.add_ternary(f"{name}.weight", self.pool.draw_matrix(dimensions), dimensions)
        self.rotated_row_lengths[f"{name}.weight"] = dimensions[-1]
        if self.shape.architecture == "bitnet":
            self.writer.add_tensor(f"{name}.scale", self.rng.uniform(0.5, 1.5, 1).astype(np.float32))

    def add_floats(self, name: str, *dimensions: int, tensor_type: TensorType = TensorType.F32) -> None:
        self.add_values(name, self.rng.normal(0, dimensions[-1] ** -0.5, dimensions), tensor_type)

    def add_values(self, name: str, values: NDArray[np.float64], tensor_type: TensorType) -> None:
        self.writer.add_tensor(
            name, gguf.quants.quantize(values.astype(np.float32), tensor_type), raw_dtype=tensor_type
        )

    def add_norm(self, name: str, length: int) -> None:
        self.writer.add_tensor(f"{name}.weight", self.rng.uniform(0.8, 1.2, length).astype(np.float32))

    def add_layer(self, layer: str, has_delta_net: bool) -> None:
        second_norm = "post_attention_norm" if self.shape.architecture == "qwen35" else "ffn_norm"
        for name in ("attn_norm", second_norm):
            self.add_norm(f"{layer}.{name}", self.shape.embedding_length)
        (self.add_delta_net if has_delta_net else self.add_attention)(layer)
        self.add_feed_forward(layer)

    def add_attention(self, layer: str) -> None:
        shape = self.shape
        # Qwen3.5's query matrix also produces a gate for each head.
        query_count = shape.head_count * (2 if shape.architecture == "qwen35" else 1)
        for name, head_count in (("q", query_count), ("k", shape.kv_head_count), ("v", shape.kv_head_count)):
            self.add_matrix(f"{layer}.attn_{name}", head_count * shape.head_dim, shape.embedding_length)
        self.add_matrix(f"{layer}.attn_output", shape.embedding_length, shape.head_count * shape.head_dim)
        if shape.architecture == "bitnet":
            self.add_norm(f"{layer}.attn_sub_norm", shape.embedding_length)
            return
        for name in "qk":
            self.add_norm(f"{layer}.attn_{name}_norm", shape.head_dim)

    def add_delta_net(self, layer: str) -> None:
        width, (key_head_count, head_count) = self.shape.embedding_length, self.shape.delta_head_counts
        channel_count = 128 * (2 * key_head_count + head_count)
        self.add_matrix(f"{layer}.attn_qkv", channel_count, width)
        self.add_matrix(f"{layer}.attn_gate", 128 * head_count, width)
        self.add_matrix(f"{layer}.ssm_out", width, 128 * head_count)
        self.add_floats(f"{layer}.ssm_conv1d.weight", channel_count, 4)
        self.add_floats(f"{layer}.ssm_dt.bias", head_count)
        self.writer.add_tensor(f"{layer}.ssm_a", -self.rng.uniform(0.01, 1, head_count).astype(np.float32))
        for name in ("alpha", "beta"):
            self.add_floats(f"{layer}.ssm_{name}.weight", head_count, width, tensor_type=self.shape.gate_type)
        self.add_norm(f"{layer}.ssm_norm", 128)

    def add_feed_forward(self, layer: str) -> None:
        shape = self.shape
        width, inner_width = shape.embedding_length, shape.feed_forward_length
        expert_dimension, suffix = ((shape.expert_count,), "_exps") if shape.expert_count else ((), "")
        self.add_matrix(f"{layer}.ffn_gate{suffix}", *expert_dimension, inner_width, width)
        self.add_matrix(f"{layer}.ffn_up{suffix}", *expert_dimension, inner_width, width)
        self.add_matrix(f"{layer}.ffn_down{suffix}", *expert_dimension, width, inner_width)
        if shape.expert_count:
            self.add_floats(f"{layer}.ffn_gate_inp.weight", shape.expert_count, width)
        if shape.architecture == "bitnet":
            self.add_norm(f"{layer}.ffn_sub_norm", inner_width)

    def add_draft_head(self, layer: str) -> None:
        width = self.shape.embedding_length
        self.writer.add_uint32("qwen35.nextn_predict_layers", 1)
        self.add_layer(layer, has_delta_net=False)
        # Its input is the normalized embedding, followed by the normalized hidden state.
        projection = np.hstack([DRAFT_EMBEDDING_SCALE * np.eye(width), 0.1 * np.eye(width)])
        self.add_values(f"{layer}.nextn.eh_proj.weight", projection, TensorType.Q4_0)
        for name in ("enorm", "hnorm"):
            self.add_norm(f"{layer}.nextn.{name}", width)

    def add_maple_metadata_and_head(self) -> None:
        self.writer.add_sliding_window(512)
        self.writer.add_sliding_window_pattern([index % 4 < 3 for index in range(self.shape.layer_count)])
        self.writer.add_rope_dimension_count(64)
        self.writer.add_float32("maple.swiglu_clamp_exp", 7.0)
        head = self.rng.integers(
            0, 256, (self.shape.vocabulary_size, self.shape.embedding_length // 256, 144), np.uint8
        )
        head[:, :, :4] = np.array([1e-4, 7.5e-4], np.float16).view(np.uint8)
        self.writer.add_tensor("output.weight", head.reshape(len(head), -1), raw_dtype=TensorType.Q4_K)

    def add_delta_net_metadata(self) -> None:
        key_head_count, head_count = self.shape.delta_head_counts
        self.writer.add_rope_dimension_count(64)
        self.writer.add_rope_dimension_sections([11, 11, 10, 0])
        self.writer.add_ssm_conv_kernel(4)
        self.writer.add_ssm_inner_size(128 * head_count)
        self.writer.add_ssm_state_size(128)
        self.writer.add_ssm_time_step_rank(head_count)
        self.writer.add_ssm_group_count(key_head_count)

    def add_rotation_metadata(self) -> None:
        widths = sorted(set(self.rotated_row_lengths.values()))
        self.writer.add_uint32("prism.hadamard.version", 1)
        self.writer.add_uint32("prism.hadamard.block_size", 1024)
        self.writer.add_string("prism.hadamard.transform", "normalized-sylvester-walsh-hadamard")
        self.writer.add_string("prism.hadamard.axis", "input-last-dimension")
        self.writer.add_string("prism.hadamard.sign_mode", "explicit")
        self.writer.add_array("prism.hadamard.weight_names", list(self.rotated_row_lengths))
        self.writer.add_array("prism.hadamard.sign_widths", widths)
        self.writer.add_array("prism.hadamard.sign_values", self.rng.choice([-1, 1], sum(widths)).tolist())


def write_lora(path: Path, shape: Shape) -> None:
    """Writes an adapter of rank 8 for each layer's feed-forward gate."""
    writer, rng = gguf.GGUFWriter(path, shape.architecture), np.random.default_rng(2)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 8)
    for index in range(shape.layer_count):
        for factor, dimensions in (("a", (8, shape.embedding_length)), ("b", (shape.feed_forward_length, 8))):
            values = rng.normal(0, 0.05, dimensions).astype(np.float32)
            writer.add_tensor(f"blk.{index}.ffn_gate.weight.lora_{factor}", values)
    write_and_close(writer)
