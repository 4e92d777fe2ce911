"""Downloads a model of the SmolLM family from the Hugging Face hub, and writes it as GGUF. It needs no torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy
from huggingface_hub import hf_hub_download, snapshot_download

Kind = gguf.GGMLQuantizationType
_SPLITTERS = {"llama": "smollm", "smollm3": "smaug-bpe"}  # llama.cpp's names for how each splits text into words


def convert(model: str, path: Path, kind: Kind) -> None:
    """`kind` is how the layers' matrices are stored. The file appears only once it is whole."""
    config = _read_json(model, "config.json")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    file = gguf.GGUFWriter(partial, config["model_type"])
    _describe(file, model, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in _tensors(model):
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring rows, and not halves
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        stored = Kind.F32 if tensor.ndim == 1 else Kind.Q8_0 if "embed_tokens" in name else kind
        file.add_tensor(names.get_name(name, try_suffixes=[".weight"]), gguf.quantize(tensor, stored), raw_dtype=stored)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    partial.replace(path)


def _describe(file: gguf.GGUFWriter, model: str, config: dict[str, Any]) -> None:
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(config["hidden_size"])
    file.add_block_count(config["num_hidden_layers"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_head_count(config["num_attention_heads"])
    file.add_head_count_kv(config["num_key_value_heads"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    file.add_rope_freq_base(config["rope_theta"])
    tokenizer = _read_json(model, "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = {
        token["content"]: gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        for token in tokenizer["added_tokens"]
    }
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre(_SPLITTERS[config["model_type"]])
    file.add_token_list(tokens)
    file.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in tokens])
    file.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]])
    file.add_bos_token_id(config["bos_token_id"])
    file.add_eos_token_id(config["eos_token_id"])
    file.add_add_bos_token(False)
    chat_template = _read_json(model, "tokenizer_config.json").get("chat_template")
    if chat_template:
        file.add_chat_template(chat_template)


def _read_json(model: str, name: str) -> Any:
    return json.loads(Path(hf_hub_download(model, name)).read_bytes())


def _tensors(model: str) -> Iterator[tuple[str, numpy.ndarray]]:
    folder = Path(snapshot_download(model, allow_patterns=["model*.safetensors"]))
    for shard in sorted(folder.glob("model*.safetensors")):
        yield from _tensors_in(shard)


def _tensors_in(shard: Path) -> Iterator[tuple[str, numpy.ndarray]]:
    """numpy has no bfloat16, which is the upper half of a float32."""
    data = numpy.memmap(shard, numpy.uint8, "r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    for name, entry in json.loads(data[8:start].tobytes()).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            halves = numpy.frombuffer(data[start + first : start + last], numpy.uint16)
            yield name, (halves.astype(numpy.uint32) << 16).view(numpy.float32).reshape(entry["shape"])
