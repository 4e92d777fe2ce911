"""The three-time rule: sequences of calls that recur across turns, and the cases that they make."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import msgspec

from quiesce import InvalidInput, TurnRecord, convert
from quiesce.contracts.compiler import Recurrence
from quiesce.contracts.messages import MESSAGE, Message, ToolResult
from quiesce.contracts.tools import Offer

from ._demonstrate import as_written, defaults
from ._folder import Case, Recorded
from ._replay import leaves

_TIMES = 3
_LONGEST = 12
_Run = list[list[Recorded]]  # a turn's calls, those in a row to one tool together


def _calls(turn: TurnRecord, offers: Mapping[str, Offer]) -> Iterator[Recorded]:
    """The calls that an agent made and that succeeded. None is known to be a mere read, so all count as effects."""
    try:
        messages = convert([entry.data for entry in turn.log if entry.kind == MESSAGE], list[Message])
    except InvalidInput:
        return
    results = {
        block.call_id: block for message in messages for block in message.content if isinstance(block, ToolResult)
    }
    for step, message in enumerate(messages):
        for call in message.calls:
            offer, result = offers.get(call.name), results.get(call.id)
            if offer and result and not result.is_error and isinstance(value := result.content, str):
                if offer.tool.output_schema.get("type") != "string":
                    with suppress(msgspec.DecodeError):  # plain text, or a handle
                        value = msgspec.json.decode(value)
                yield Recorded(step, offer.alias, as_written(offer, call.arguments), value, effect=True)


def find(turns: Sequence[TurnRecord], offers: Mapping[str, Offer]) -> list[tuple[Recurrence, list[_Run]]]:
    seen: defaultdict[tuple[str, ...], dict[str, _Run]] = defaultdict(dict)
    for turn in (turn for turn in turns if turn.status == "committed"):
        run = [list(calls) for _, calls in groupby(_calls(turn, offers), lambda call: call.tool)]
        for start in range(len(run)):
            for end in range(start + 2, min(start + _LONGEST, len(run)) + 1):
                seen[tuple(calls[0].tool for calls in run[start:end])].setdefault(turn.id, run[start:end])
    often = {tools: list(runs.values()) for tools, runs in seen.items() if len(runs) >= _TIMES}
    parts = {
        part
        for tools, runs in often.items()
        for part in (tools[1:], tools[:-1])
        if len(often.get(part, ())) == len(runs)
    }
    found = [(_describe(tools, runs), runs) for tools, runs in often.items() if tools not in parts]
    return sorted(found, key=lambda each: -each[0].saves_tokens)


def _source(run: _Run, at: int, key: str) -> int | None:
    """The latest earlier call whose result holds all that this argument is made of."""
    wanted = [leaf for call in run[at] for leaf in leaves(call.args.get(key))]
    for before in reversed(range(at)):
        given = list(leaves([call.result for call in run[before]]))
        texts = [text for text in given if isinstance(text, str) and len(text) > 3]
        if wanted and all(
            leaf in given or (isinstance(leaf, str) and any(t in leaf or (len(leaf) > 3 and leaf in t) for t in texts))
            for leaf in wanted
        ):
            return before
    return None


def _arguments(runs: list[_Run]) -> Iterator[tuple[int, str, int | None]]:
    for at in range(len(runs[0])):
        for key in dict.fromkeys(key for run in runs for call in run[at] for key in call.args):
            sources = {_source(run, at, key) for run in runs}
            yield at, key, sources.pop() if len(sources) == 1 else None


def _describe(tools: tuple[str, ...], runs: list[_Run]) -> Recurrence:
    flow = [f"{tools[source]} -> {tools[at]}.{key}" for at, key, source in _arguments(runs) if source is not None]
    # All but the last result would stay out of the context, where each later step of the turn sends it again.
    saved = sum(
        len(msgspec.json.encode([call.args, call.result])) * (len(run) - at)
        for run in runs
        for at, calls in enumerate(run[:-1])
        for call in calls
    )
    return Recurrence(
        hashlib.sha256(" ".join(tools).encode()).hexdigest()[:8], list(tools), flow, len(runs), saved // 4
    )


def cases_of(runs: list[_Run], offers: Mapping[str, Offer]) -> list[Case]:
    """An argument that varies, and that no earlier result explains, is an input."""
    inputs: list[dict[str, Any]] = [{} for _ in runs]
    for at, key, source in _arguments(runs):
        several = any(len(run[at]) > 1 for run in runs)
        values = [[call.args.get(key) for call in run[at]] if several else run[at][0].args.get(key) for run in runs]
        known = any(
            all(given[name] == value for given, value in zip(inputs, values, strict=True)) for name in inputs[0]
        )
        if source is None and not known and any(value != values[0] for value in values):
            name = key if key not in inputs[0] else f"{runs[0][at][0].tool}_{key}"
            for given, value in zip(inputs, values, strict=True):
                given[name] = value
    usual = {
        offer.alias: defaults(offer)
        for offer in offers.values()
        if any(offer.alias == calls[0].tool for calls in runs[0])
    }
    several = any(len(run[-1]) > 1 for run in runs)
    cases = [
        Case(
            given,
            [call for calls in run for call in calls],
            [c.result for c in run[-1]] if several else run[-1][0].result,
            usual,
        )
        for given, run in zip(inputs, runs, strict=True)
    ]
    return list({msgspec.json.encode(case.inputs): case for case in cases}.values())
