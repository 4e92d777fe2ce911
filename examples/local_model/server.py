"""Serves a SmolLM with llama-cpp-python's server. The first run downloads it, and keeps a smaller copy."""

import argparse
import logging
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import smollm3_template
import template
import uvicorn
import weights
from llama_cpp import Llama
from llama_cpp.llama_chat_format import register_chat_completion_handler
from llama_cpp.server.app import create_app
from llama_cpp.server.settings import ModelSettings, ServerSettings
from starlette.requests import ClientDisconnect

MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-1.7B-Instruct", template),
    "smollm3": ("HuggingFaceTB/SmolLM3-3B", smollm3_template),
}
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quiesce"
_LONGEST_REPLY = 256


def complete(
    template: ModuleType, llama: Llama, messages: list[Any], tools: Any, max_tokens: int | None, stream: bool, **_: Any
) -> Any:
    if not stream:
        raise ValueError('this server only streams: set "stream" to true')
    prompt = template.prompt(messages, tools or [])
    read = len(llama.tokenize(prompt.encode(), special=True))
    # Always the likeliest token, so that a run can be repeated.
    pieces = llama(prompt, max_tokens=max_tokens or _LONGEST_REPLY, temperature=0, stream=True, stop=template.STOPS)
    return _chunks(template, pieces, llama, read)


def _chunks(template: ModuleType, pieces: Iterator[Any], llama: Llama, read: int) -> Iterator[dict[str, Any]]:
    """Text is held back for as long as it may be a call."""
    reply, shown, reason = "", 0, None
    for piece in pieces:
        reply, reason = reply + piece["choices"][0]["text"], piece["choices"][0]["finish_reason"]
        text = template.before_the_call(reply)
        if text[shown:].strip():
            yield {"choices": [{"index": 0, "delta": {"content": text[shown:]}}]}
            shown = len(text)
    calls = template.read_calls(reply)
    delta = {"tool_calls": calls} if calls else {"content": reply[shown:]}
    written = len(llama.tokenize(reply.encode(), add_bos=False))
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    yield {
        "choices": [{"index": 0, "delta": delta, "finish_reason": "tool_calls" if calls else reason}],
        "usage": usage,
    }


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """The demo kills a client in mid-request on purpose."""
    return not (record.exc_info and isinstance(record.exc_info[1], ClientDisconnect))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--threads", type=int, default=min(os.cpu_count() or 1, 8))
    parser.add_argument("--model", choices=MODELS, default="smollm2")
    options = parser.parse_args()
    name, chosen_template = MODELS[options.model]
    file = CACHE / f"{name.partition('/')[2]}-Q4_0.gguf"
    register_chat_completion_handler("tools")(partial(complete, chosen_template))
    port, threads = options.port, options.threads
    if not file.exists():
        print(f"Downloading {name} and converting it to {file}", file=sys.stderr)
        weights.convert(name, file, weights.Kind.Q4_0)
    model = ModelSettings(
        model=str(file),
        chat_format="tools",
        n_ctx=8192,
        n_threads=threads,
        n_threads_batch=threads,
        logits_all=False,
        use_mlock=False,
        verbose=False,
    )
    app = create_app(server_settings=ServerSettings(interrupt_requests=False), model_settings=[model])
    print(f"Serving {name} at http://127.0.0.1:{port}/v1", file=sys.stderr)
    logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


if __name__ == "__main__":
    main()
