"""The figures of an audit. docs/reference/composition.md defines each."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal

import msgspec

from quiesce import InvalidInput, Tool, TurnRecord, convert
from quiesce.contracts.messages import MESSAGE, Message, Text, Thinking, ToolCall, ToolResult
from quiesce.contracts.names import LOAD_HANDLE, SINGLE_TURN, is_program, model_of
from quiesce.contracts.usage import COST, TOKENS

_BYTES_A_TOKEN = 4
_NOT_STEPS = (SINGLE_TURN, LOAD_HANDLE)  # the first is counted as the model call that it makes


class Step(msgspec.Struct):
    name: str
    kind: Literal["model", "local", "external"]
    count: int


class Audit(msgspec.Struct):
    turns: int
    steps: list[Step]
    context_efficiency: float | None
    determinism: float | None
    tokens_per_decision: float | None
    cache_hit_rate: float | None
    tokens: dict[str, float]
    kept_out_tokens: int
    cost: float
    unpriced: list[str]
    estimated: list[str]


def audit_turns(turns: list[TurnRecord], tools: Mapping[str, Tool]) -> Audit:
    counts, kept_out = Counter[str](), 0
    for tally in (tally for turn in turns for tally in turn.calls):
        counts[tally.name] += tally.count
        kept_out += tally.result_bytes * (is_program(tally.caller) - is_program(tally.name))
    steps = [Step(name, _kind(name, tools), count) for name, count in sorted(counts.items()) if name not in _NOT_STEPS]
    decisions, all_steps = sum(s.count for s in steps if s.kind == "model"), sum(step.count for step in steps)

    tokens, unpriced = Counter[str](), set[str]()
    cost = float(sum(tools[name].meta.get("price", 0) * count for name, count in counts.items() if name in tools))
    usage = [usage for turn in turns for usage in turn.usage]
    for call in usage:
        tokens.update({name: call.amounts.get(name, 0) for name in TOKENS})
        if COST in call.amounts:
            cost += call.amounts[COST]
        elif model_of(call.call):
            unpriced.add(call.call)

    estimated = ["context_efficiency", "kept_out_tokens"]
    if any(call.call in tools and tools[call.call].meta.get("backend") == "scripted" for call in usage):
        estimated += ["tokens", "tokens_per_decision", "cost"]
    decided, data = _context(turns)
    return Audit(
        turns=len(turns),
        steps=steps,
        context_efficiency=_ratio(decided, decided + data),
        determinism=_ratio(all_steps - decisions, all_steps),
        tokens_per_decision=_ratio(tokens.total(), decisions),
        cache_hit_rate=_ratio(tokens["cache_read_tokens"], tokens.total() - tokens["output_tokens"]),
        tokens={name: tokens[name] for name in TOKENS},
        kept_out_tokens=max(kept_out, 0) // _BYTES_A_TOKEN,
        cost=round(cost, 6),
        unpriced=sorted(unpriced),
        estimated=estimated,
    )


def _kind(name: str, tools: Mapping[str, Tool]) -> Literal["model", "local", "external"]:
    if model_of(name):
        return "model"
    return "external" if name in tools and tools[name].meta.get("external") else "local"


def _ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole else None


def _context(turns: list[TurnRecord]) -> tuple[int, int]:
    """The bytes of the conversation that people and the model wrote, and those that tools returned."""
    decided = data = 0
    for entry in (entry for turn in turns for entry in turn.log if entry.kind == MESSAGE):
        try:
            blocks = convert(entry.data, Message).content
        except InvalidInput:  # a plugin's own entry of the same kind
            continue
        for block in blocks:
            match block:
                case Text(text) | Thinking(text):
                    decided += len(text.encode())
                case ToolCall(_, name, arguments):
                    decided += len(name) + len(msgspec.json.encode(arguments))
                case ToolResult(_, str(text)):
                    data += len(text.encode())
                case ToolResult(_, list(parts)):
                    data += sum(len(part.text.encode()) for part in parts if isinstance(part, Text))
    return decided, data
