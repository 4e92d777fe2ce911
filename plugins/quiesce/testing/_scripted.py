"""Models for tests: one that says what it is told, and one that says what a real one said."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from quiesce import Call, CallError, InvalidInput, convert, hookimpl
from quiesce.contracts.messages import Block, ToolCall
from quiesce.contracts.model import Reply, Request
from quiesce.lowlevel import canonical_json, decode_json, dump_json

_FORMAT = 1


class ScriptedModel:
    """The `function` of a scripted model. Each `says` or `calls` queues one reply; `requests` has what it was sent."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self._replies: list[str | list[Block]] = []

    def says(self, text: str) -> "ScriptedModel":
        self._replies.append(text)
        return self

    def calls(self, tool: str, /, **arguments: Any) -> "ScriptedModel":
        self._replies.append([ToolCall("", tool, arguments)])
        return self

    def __call__(self, request: Request) -> str | list[Block]:
        self.requests.append(request)
        if not self._replies:
            raise CallError("the scripted model has no reply left: queue one with says() or calls()", retry=False)
        return self._replies.pop(0)


class _Exchange(msgspec.Struct):
    request: Request
    reply: Reply


class _File(msgspec.Struct):
    format: int = _FORMAT
    exchanges: list[_Exchange] = []


def _read(path: Path) -> _File:
    data = path.read_bytes()
    if (found := decode_json(data, dict, str(path)).get("format")) != _FORMAT:
        raise InvalidInput(f"{path} has format {found}, and this quiesce reads {_FORMAT}: upgrade quiesce")
    file: _File = decode_json(data, _File, str(path))
    return file


class Recording:
    """Model traffic in a file. With `QUIESCE_RECORD=1` the real models answer and are recorded; otherwise it answers.

    Pass it to the kernel as a plugin, and the config through `config`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._recording = os.environ.get("QUIESCE_RECORD") == "1"
        found = not self._recording and self._path.exists()
        self._file = _read(self._path) if found else _File()

    def config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        replayed = {
            name: {"backend": "scripted", "function": self._reply} for name in config.get("models") or ["default"]
        }
        return dict(config) if self._recording else {**config, "models": replayed}

    def _reply(self, request: Request) -> Reply:
        for index, exchange in enumerate(self._file.exchanges):
            if canonical_json(exchange.request) == canonical_json(request):
                self._file.exchanges.append(self._file.exchanges.pop(index))  # a request made twice gets each reply
                return exchange.reply
        raise CallError(f"{self._path} has no reply to this request: record again with QUIESCE_RECORD=1", retry=False)

    @hookimpl(specname="after_call")
    def _record(self, call: Call, result: Any, error: CallError | None) -> None:
        if self._recording and call.tool.kind == "model" and not error:
            self._file.exchanges.append(convert({"request": call.args["request"], "reply": result}, _Exchange))
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_bytes(msgspec.json.format(dump_json(self._file)))
