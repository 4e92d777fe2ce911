"""Runs one session through both backends, against llama.cpp's server with SmolLM2-135M-Instruct."""

import os
import socket
import subprocess
import tempfile
from pathlib import Path

import anyio
import httpx2

from examples.local_model import weights
from quiesce import Committed, Kernel, Output
from tests.support import until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
        weights.convert(MODEL, model := Path(folder, "model.gguf"), weights.Kind.F16)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        options = f"--host 127.0.0.1 --port {port} --ctx-size 2048 --threads 1 --temp 0 --log-disable".split()
        with subprocess.Popen(["llama-server", "--model", model, *options]) as server:
            try:
                anyio.run(converse, f"http://127.0.0.1:{port}")
            finally:
                server.terminate()
