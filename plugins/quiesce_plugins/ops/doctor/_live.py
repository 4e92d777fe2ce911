"""`doctor --live`: has each model make one small tool call, and read its result."""

import time
from types import SimpleNamespace
from typing import Any

import anyio

from quiesce import CallError, Committed, Config, Event, Kernel, QuiesceError, Turn, convert, handler
from quiesce.contracts.messages import Message, Text, ToolResult
from quiesce.contracts.model import Reply, Request, ToolSpec
from quiesce.contracts.names import model_call
from quiesce.shared.sections import filled_in, model_sections

from ._finding import Finding

_PATIENCE = 120.0  # a local model may first have to load
_PLUGIN = "doctor-live"
_PROMPT = Message("user", [Text("What is the weather in Paris? Use the tool.")])
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOL = ToolSpec("get_weather", "Get the weather in a city.", _SCHEMA)

_FIXES = {
    "credentials": "Set the key that it names, or check that the key is still valid.",
    "rate_limited": "Check the account's credit and limits, or try again later.",
    "overloaded": "Try again later, or give it a `fallback`.",
    "timeout": 'Check that the server is not stuck, or raise "timeout".',
}
_CHECK_THE_SECTION = 'Check "model" and "base_url", and that the server is running.'
_TURN_ON_CALLS = (
    "Turn on the server's parsing of calls: --jinja for llama.cpp, or --enable-auto-tool-choice and "
    "--tool-call-parser for vLLM."
)
_ANOTHER_MODEL = "Choose a model that can use tools, and check that the server's chat template shows them to it."


async def live_findings(config: Config) -> list[Finding]:
    # Each is asked live, alone and once, since a fallback would hide its fault. A second name has an empty section.
    sections = model_sections(config) or {"default": {"backend": "anthropic"}}
    written = config.data.get("models") or sections  # so that a reference is filled in once, and by its type
    sections = {name: section and written[name] for name, section in sections.items()}
    alone = {name: {**section, "fallback": [], "batch": False} for name, section in sections.items() if section}
    kept = {key: value for key, value in config.data.items() if key in ("plugins", "plugin", "disabled", "secrets")}
    bare = Config({**kept, "url": "memory://", "models": alone}, path=config.path)
    try:
        async with Kernel(bare, plugins=[SimpleNamespace(__name__=_PLUGIN, check=check)], role="caller") as kernel:
            return [await _finding(kernel, name, filled_in(config, section)) for name, section in alone.items()]
    except QuiesceError as error:
        return [Finding("live", "problem", f"no model was asked: {error}", "Correct that, and run this again.")]


async def _finding(kernel: Kernel, name: str, section: dict[str, Any]) -> Finding:
    if section.get("backend") == "scripted":
        return Finding("live", "ok", f'model "{name}" is scripted, so it was not asked')
    ending = await kernel.run(f"{_PLUGIN}.check", name)
    if isinstance(ending, Committed):
        finding = convert(ending.result, Finding)
    else:
        finding = _problem(getattr(ending, "error", "a plugin made it wait"), _CHECK_THE_SECTION)
    return Finding("live", finding.status, f'model "{name}": {finding.detail}', finding.fix)


@handler(retries=0)
async def check(turn: Turn, event: Event) -> Finding:
    try:
        with anyio.fail_after(_PATIENCE):
            return await _converse(turn, event.data)
    except TimeoutError:
        return _problem(f"no answer in {_PATIENCE:g} s", _CHECK_THE_SECTION)
    except CallError as error:
        return _problem(str(error), _FIXES.get(error.code, _CHECK_THE_SECTION))


async def _converse(turn: Turn, model: str) -> Finding:
    async def ask(*messages: Message) -> Reply:
        request = Request([*messages], tools=[_TOOL], isolated=True)
        return await turn.call(model_call(model), {"request": request}, type=Reply)

    started = time.monotonic()
    first = await ask(_PROMPT)
    fault = _fault_in(first)
    if fault:
        return fault
    results = [ToolResult(call.id, "Sunny, 21 degrees.") for call in first.message.calls]
    second = await ask(_PROMPT, first.message, Message("user", [*results]))
    if second.message.calls or not second.message.text.strip():
        fix = "Check how the server's chat template shows a tool's result, or choose a stronger model."
        return Finding("live", "warning", "it called the tool, but gave no answer from the result", fix)
    return Finding("live", "ok", f"it called the tool and answered, in {time.monotonic() - started:.1f} s")


def _fault_in(reply: Reply) -> Finding | None:
    text = reply.message.text
    calls = reply.message.calls
    if reply.stop == "max_tokens":
        return _problem("it ran out of tokens before it made a call", 'Raise "max_tokens".')
    if not calls and _TOOL.name in text and "{" in text:
        return _problem(f"it wrote its call as text, which the server did not parse: {text[:120]!r}", _TURN_ON_CALLS)
    if not calls:
        return _problem(f"it made no call, and said: {text[:120]!r}", _ANOTHER_MODEL)
    call = calls[0]
    if call.name != _TOOL.name or "paris" not in str(call.arguments.get("city")).lower():
        return _problem(f"its call was wrong: {call.name} {call.error or call.arguments}"[:300], _ANOTHER_MODEL)
    return None


def _problem(detail: str, fix: str) -> Finding:
    return Finding("live", "problem", detail, fix)
