"""Runs one session through both backends, against llama.cpp's server with SmolLM2-135M-Instruct."""

import json
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import anyio
import gguf
import httpx2
import numpy
from huggingface_hub import hf_hub_download

from quiesce import Committed, Kernel, Output
from tests.support import until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_json(name):
    return json.loads(Path(hf_hub_download(MODEL, name)).read_text())


def weights():
    """numpy has no bfloat16, which is the upper half of a float32."""
    data = Path(hf_hub_download(MODEL, "model.safetensors")).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8:start]).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            halves = numpy.frombuffer(data[start + first : start + last], numpy.uint16)
            yield name, (halves.astype(numpy.uint32) << 16).view(numpy.float32).reshape(entry["shape"])


def convert(path):
    config, tokenizer = read_json("config.json"), read_json("tokenizer.json")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    file = gguf.GGUFWriter(path, "llama")
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(config["hidden_size"])
    file.add_block_count(config["num_hidden_layers"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_head_count(heads["q_proj"])
    file.add_head_count_kv(heads["k_proj"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    file.add_rope_freq_base(config["rope_theta"])
    tokens = sorted(vocabulary := tokenizer["model"]["vocab"], key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(tokens)
    file.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    file.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]])
    file.add_bos_token_id(config["bos_token_id"])
    file.add_eos_token_id(config["eos_token_id"])
    file.add_chat_template(read_json("tokenizer_config.json")["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in weights():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring rows, and not halves
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        stored = tensor.astype(numpy.float16) if tensor.ndim == 2 else tensor
        file.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


async def converse(url):
    def ready():
        try:
            return httpx2.get(f"{url}/health", trust_env=False).is_success
        except httpx2.TransportError:
            return False

    await until(ready, 120)
    os.environ["LLAMA_KEY"] = "dummy-key"
    shared = {"model": "smollm2", "api_key_env": "LLAMA_KEY", "max_tokens": 24}
    bases = {"openai": f"{url}/v1", "anthropic": url}
    config = {
        "url": "memory://",
        "models": {name: {"backend": name, "base_url": base, **shared} for name, base in bases.items()},
        "agents": {name: {"model": name, "tools": []} for name in bases},
    }
    async with Kernel(config) as kernel:
        for backend, country in [("openai", "France"), ("anthropic", "Italy"), ("openai", "Japan")]:
            async with kernel.stream(f"agent:{backend}", f"What is the capital of {country}?", session="s") as stream:
                pieces = [each.data async for each in stream if isinstance(each, Output) and each.kind == "text"]
                ending = await stream.ending()
            assert isinstance(ending, Committed), ending
            assert len(pieces) > 1 and "".join(pieces) == ending.result["text"]
            assert ending.usage[0].amounts["output_tokens"] > 0
            print(f"{backend:10} {ending.result['text']!r} {ending.usage[0].amounts}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        convert(model := f"{folder}/model.gguf")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        options = f"--host 127.0.0.1 --port {port} --ctx-size 2048 --threads 1 --temp 0 --log-disable".split()
        with subprocess.Popen(["llama-server", "--model", model, *options]) as server:
            try:
                anyio.run(converse, f"http://127.0.0.1:{port}")
            finally:
                server.terminate()
