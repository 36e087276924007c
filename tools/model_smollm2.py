"""Converts SmolLM2-135M-Instruct, the one trained model that the tests use, to GGUF."""

import json
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (registers bfloat16, the type of SmolLM2's weights, with numpy)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from model_shapes import Shape, create_writer, write_and_close

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download_json(name: str) -> dict[str, Any]:
    return dict(json.loads(Path(hf_hub_download(SMOLLM2, f"{name}.json")).read_text()))


def add_smollm2_tokenizer(writer: gguf.GGUFWriter) -> None:
    config, tokenizer = download_json("config"), download_json("tokenizer")
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def write_smollm2_f16(path: Path) -> None:
    config = download_json("config")
    shape = Shape(
        embedding_length=config["hidden_size"],
        feed_forward_length=config["intermediate_size"],
        layer_count=config["num_hidden_layers"],
        head_count=config["num_attention_heads"],
        kv_head_count=config["num_key_value_heads"],
        vocabulary_size=config["vocab_size"],
        head_dim=config["hidden_size"] // config["num_attention_heads"],
        architecture="llama",
    )
    writer = create_writer(path, shape, config["rope_theta"], config["rms_norm_eps"])
    add_smollm2_tokenizer(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layer_count)
    for name, values in load_file(hf_hub_download(SMOLLM2, "model.safetensors")).items():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp's RoPE pairs adjacent elements of a head, and the checkpoint's pairs its two halves.
            halves = values.reshape(-1, 2, shape.head_dim // 2, shape.embedding_length)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(
            str(names.get_name(name, (".weight",))), values.astype(np.float16 if values.ndim == 2 else np.float32)
        )
    write_and_close(writer)
