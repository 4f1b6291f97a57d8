"""Converts SmolLM2, a BERT embedder or a BERT cross-encoder to GGUF, with no need for torch.

Usage: to_gguf.py MODEL_DIR OUT.gguf
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  # Importing it teaches numpy bfloat16.
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

Config = dict[str, Any]
Tensors = dict[str, NDArray[np.float32]]

# The layers that turn a cross-encoder's first token into a score, and llama.cpp's names for them.
HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}
# The longest query, in tokens, that a cross-encoder tells from the document exactly.
QUERY_TOKENS = 24


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def write_sizes(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])


def write_vocabulary(writer: gguf.GGUFWriter, model: Path, spell: Callable[[str], str]) -> None:
    tokenizer = read_json(model / "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {it["content"] for it in tokenizer["added_tokens"] if it["special"]}
    kinds = gguf.TokenType
    writer.add_token_list([it if it in special else spell(it) for it in tokens])
    writer.add_token_types([kinds.CONTROL if it in special else kinds.NORMAL for it in tokens])
    gguf.SpecialVocab(model, load_merges="merges" in tokenizer["model"]).add_to_gguf(writer)


def tensor_name(names: gguf.TensorNameMap, key: str) -> str:
    name: str | None = names.get_name(key, try_suffixes=(".weight", ".bias"))
    if name is None:
        sys.exit(f"llama.cpp has no name for the tensor {key}")
    return name


def write_llama(writer: gguf.GGUFWriter, model: Path, config: Config) -> None:
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)
    write_vocabulary(writer, model, lambda token: token)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for key, stored in load_file(model / "model.safetensors").items():
        name = tensor_name(names, key)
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


def word_piece(token: str) -> str:
    """BERT marks the pieces that continue a word, and llama.cpp those that begin one."""
    return token[2:] if token.startswith("##") else f"\u2581{token}"


def mark_documents(writer: gguf.GGUFWriter, model: Path, tensors: Tensors) -> None:
    """Gives the document its token type by way of its position.

    A cross-encoder expects type 0 for the query and 1 for the document. llama.cpp gives every token
    type 0, which ruins the scores. So filler pushes the document past a fixed position, and the
    positions from there on carry type 1 and stand for where the document would have been.
    """
    vocabulary = read_json(model / "tokenizer.json")["model"]["vocab"]
    words, positions, types = (
        tensors[f"{it}.weight"] for it in ("token_embd", "position_embd", "token_types")
    )
    # A stray full stop changes the score little. It is scaled up to drown out its own position,
    # and the layer norm scales it back.
    words[vocabulary["[MASK]"]] = 100 * (words[vocabulary["."]] + types[1] + positions[400])
    # The 2 are [CLS] and [SEP].
    positions[QUERY_TOKENS + 2 :] = positions[2:-QUERY_TOKENS] + types[1] - types[0]
    template = "[CLS]{query}[SEP]" + "[MASK]" * QUERY_TOKENS + "{document}[SEP]"
    writer.add_chat_template([{"name": "rerank", "template": template}])


def write_bert(writer: gguf.GGUFWriter, model: Path, config: Config) -> None:
    reranks = "BertForSequenceClassification" in config["architectures"]
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.RANK if reranks else gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(config["type_vocab_size"])
    write_vocabulary(writer, model, word_piece)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    tensors: Tensors = {}
    for key, stored in load_file(model / "model.safetensors").items():
        key = key.removeprefix("bert.")
        layer, _, part = key.rpartition(".")
        if part == "position_ids" or (layer in HEAD and not reranks):
            continue
        name = f"{HEAD[layer]}.{part}" if layer in HEAD else tensor_name(names, key)
        tensors[name] = stored.astype(np.float32)
    if reranks:
        mark_documents(writer, model, tensors)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)


def convert(model: Path, out: Path) -> None:
    config = read_json(model / "config.json")
    kind = config["model_type"]
    write = {"llama": write_llama, "bert": write_bert}.get(kind)
    if write is None:
        sys.exit(f"{model} is a {kind} model, and only llama and bert can be converted")
    writer = gguf.GGUFWriter(out, kind)
    writer.add_name(model.name)
    write_sizes(writer, config)
    write(writer, model, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
