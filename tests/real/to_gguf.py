"""Converts SmolLM2's safetensors to GGUF, with no need for torch.

Usage: to_gguf.py MODEL_DIR OUT.gguf
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  # Importing it teaches numpy bfloat16.
import numpy as np
from safetensors.numpy import load_file

Config = dict[str, Any]


def write_settings(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def write_vocabulary(writer: gguf.GGUFWriter, model: Path) -> None:
    tokenizer = json.loads((model / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {it["content"] for it in tokenizer["added_tokens"] if it["special"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if it in special else kinds.NORMAL for it in tokens])
    gguf.SpecialVocab(model, load_merges=True).add_to_gguf(writer)


def write_weights(writer: gguf.GGUFWriter, model: Path, config: Config) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for key, stored in load_file(model / "model.safetensors").items():
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        if name is None:
            sys.exit(f"{model} has a tensor that a llama model does not: {key}")
        tensor = stored.astype(np.float32)
        # llama.cpp interleaves the two halves of each head that rotary encoding pairs up.
        if heads := rotated.get(key.split(".")[-2]):
            halves = tensor.reshape(heads, 2, -1, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        if tensor.ndim == 2:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor)


def convert(model: Path, out: Path) -> None:
    config = json.loads((model / "config.json").read_text(encoding="utf-8"))
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_name(model.name)
    write_settings(writer, config)
    write_vocabulary(writer, model)
    write_weights(writer, model, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
