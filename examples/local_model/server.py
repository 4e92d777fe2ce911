"""Serves SmolLM2-1.7B-Instruct with llama-cpp-python's server. The first run downloads 3.4 GB, and keeps 1 GB more."""

import argparse
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import template
import uvicorn
import weights
from llama_cpp import Llama
from llama_cpp.llama_chat_format import register_chat_completion_handler
from llama_cpp.server.app import create_app
from llama_cpp.server.settings import ModelSettings, ServerSettings
from starlette.requests import ClientDisconnect

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FILE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quiesce" / "SmolLM2-1.7B-Instruct-Q4_0.gguf"
_LONGEST_REPLY = 256


@register_chat_completion_handler("smollm2-tools")
def complete(llama: Llama, messages: list[Any], tools: Any, max_tokens: int | None, stream: bool, **_: Any) -> Any:
    if not stream:
        raise ValueError('this server only streams: set "stream" to true')
    prompt = template.prompt(messages, tools or [])
    read = len(llama.tokenize(prompt.encode(), special=True))
    # Always the likeliest token, so that a run can be repeated.
    return _chunks(llama(prompt, max_tokens=max_tokens or _LONGEST_REPLY, temperature=0, stream=True), llama, read)


def _chunks(pieces: Iterator[Any], llama: Llama, read: int) -> Iterator[template.Json]:
    """Text is held back for as long as it may be a call."""
    reply, shown, reason = "", 0, None
    for piece in pieces:
        reply, reason = reply + piece["choices"][0]["text"], piece["choices"][0]["finish_reason"]
        if not template.OPENING.startswith(reply.lstrip()[: len(template.OPENING)]):
            yield {"choices": [{"index": 0, "delta": {"content": reply[shown:]}}]}
            shown = len(reply)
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
    options = parser.parse_args()
    port, threads = options.port, options.threads
    if not FILE.exists():
        print(f"Downloading {MODEL} and converting it to {FILE}", file=sys.stderr)
        weights.convert(MODEL, FILE, weights.Kind.Q4_0)
    model = ModelSettings(
        model=str(FILE),
        chat_format="smollm2-tools",
        n_ctx=8192,
        n_threads=threads,
        n_threads_batch=threads,
        logits_all=False,
        use_mlock=False,
        verbose=False,
    )
    app = create_app(server_settings=ServerSettings(interrupt_requests=False), model_settings=[model])
    print(f"Serving {MODEL} at http://127.0.0.1:{port}/v1", file=sys.stderr)
    logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


if __name__ == "__main__":
    main()
