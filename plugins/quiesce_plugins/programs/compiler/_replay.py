"""Running a program against a recorded case, with no real call, and saying where it differs."""

import difflib
from collections.abc import Iterator
from functools import partial
from typing import Any

import anyio
import msgspec

from quiesce import CallError
from quiesce.contracts.programs import Programs

from ._demonstrate import JUDGEMENT
from ._folder import Case, Recorded

_SHORTEST = 4  # shorter text occurs by chance


class Differs(Exception):
    """The program did not do what the demonstration did."""


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def show(value: Any) -> str:
    return msgspec.json.encode(value).decode()[:1500]


class _Tools:
    """Answers a program's calls from a case."""

    def __init__(self, case: Case, overlaps: bool) -> None:
        self._overlaps = overlaps
        self.problem: str | None = None
        self.unused = list(case.calls)
        self._case = case
        self._running: list[Recorded] = []
        found = leaves([case.inputs, [call.result for call in case.calls]])
        self._data = {text for text in found if isinstance(text, str) and len(text) >= _SHORTEST}

    def left_out(self, recorded: Any, given: Any) -> list[str]:
        """The inputs and results that went into a recorded value, and are not in the given one."""
        before, now = ("\n".join(map(str, leaves(value))) for value in (recorded, given))
        return sorted(text for text in self._data if text in before and text not in now)

    async def call(self, tool: str, /, **args: Any) -> Any:
        try:
            found = self._find(tool, msgspec.json.decode(msgspec.json.encode(args)))
        except Differs as difference:
            self.problem = self.problem or str(difference)  # kept, since the program may catch the error
            raise
        self.unused = [call for call in self.unused if call is not found]
        if found.effect and self._overlaps:
            self._running.append(found)
            await anyio.sleep(0.02)  # so that effects which the program starts together are seen to overlap
            self._running.remove(found)
        if found.error:
            raise CallError(found.error)
        return found.result

    def _find(self, tool: str, args: dict[str, Any]) -> Recorded:
        def same(call: Recorded) -> bool:
            usual = self._case.defaults.get(tool, {})
            return call.tool == tool and usual | call.args == usual | args

        found = next(filter(same, self.unused), None) or next(
            (c for c in self._case.calls[::-1] if same(c) and not c.effect), None
        )
        if found is None and tool == JUDGEMENT:
            return self._judgement(args)
        if found is None:
            expected = [show(call.args) for call in self.unused if call.tool == tool][:1]
            raise Differs(
                f"it calls {tool}({show(args)}); the demonstration "
                + (f"passed {expected[0]}" if expected else "did not")
            )
        if found.effect and (early := [c for c in (*self.unused, *self._running) if c.effect and c.step < found.step]):
            raise Differs(f"it calls {tool}({show(args)}) before {early[0].tool}({show(early[0].args)}) has finished")
        return found

    def _judgement(self, args: dict[str, Any]) -> Recorded:
        """A question may be worded anew, but must be about the same data and ask for the same type."""
        fitting = [
            call
            for call in self.unused
            if call.tool == JUDGEMENT
            and call.args.get("schema") == args.get("schema")
            and not self.left_out(call.args, args)
        ]
        if not fitting:
            raise Differs(
                f"it asks {JUDGEMENT}({show(args)}); the demonstration asked nothing with that data and schema"
            )
        return max(fitting, key=lambda call: difflib.SequenceMatcher(None, show(call.args), show(args)).quick_ratio())


async def replay(
    programs: Programs,
    code: str,
    function: str,
    case: Case,
    tools: list[str],
    ending: str = "",
    *,
    overlaps: bool = True,
) -> Any:
    """The program's result, or what `ending` evaluates to after it. Raises `Differs`.

    Without `overlaps` it is known to await each call before the next, and so is replayed faster.
    """
    recorded = _Tools(case, overlaps)
    functions = {tool: partial(recorded.call, tool) for tool in tools}
    source = f"{code}\n_result = await {function}(**_inputs)\n(_result, {ending or None})"
    try:
        result, extra = await programs.rehearse(source, functions, {"_inputs": case.inputs})
    except CallError as error:
        raise Differs(recorded.problem or f"it fails: {error}") from None
    if recorded.problem:
        raise Differs(recorded.problem)
    skipped = [call for call in recorded.unused if call.effect]
    if skipped:
        raise Differs(f"it never calls {skipped[0].tool}({show(skipped[0].args)})")
    result = msgspec.json.decode(msgspec.json.encode(result))
    if not _same_shape(result, case.answer) or recorded.left_out(case.answer, result):
        raise Differs(f"it returns {show(result)}; the demonstration gave {show(case.answer)}")
    if case.output is not msgspec.UNSET and result != case.output:
        raise Differs(f"it returns {show(result)}; it used to return {show(case.output)}")
    return extra if ending else result


def _same_shape(result: Any, answer: Any) -> bool:
    """Text may be worded differently. Numbers and truth values are facts, and must be equal."""
    if isinstance(result, dict) and isinstance(answer, dict):
        return result.keys() == answer.keys() and all(_same_shape(result[key], answer[key]) for key in answer)
    if isinstance(result, list) and isinstance(answer, list):
        return len(result) == len(answer) and all(map(_same_shape, result, answer))
    return isinstance(result, str) if isinstance(answer, str) else result in (answer, show(answer))
