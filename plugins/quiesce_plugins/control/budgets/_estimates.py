"""What a call will probably spend, where only its end will tell."""

from typing import NamedTuple

import msgspec

from quiesce import Call, Usage
from quiesce.contracts.names import MODEL_KIND

from ._accounts import Amounts, spent

_FIRST_GUESS = {"tokens": 32_000.0, "money": 1.0, "seconds": 10.0}  # for a model that has not answered here yet
_FEWEST_AT_ONCE = 4  # calls that a first guess lets start, however small the budget
_BYTES_A_TOKEN = 4
_FADING = 0.75


class _Recent(NamedTuple):
    amounts: Amounts
    size: int


class Estimates:
    """About the most that a tool or model has spent of late in this process, and more for a larger request."""

    def __init__(self) -> None:
        self._recent: dict[str, _Recent] = {}

    def expect(self, call: Call, size: int, limits: Amounts) -> Amounts:
        recent = self._recent.get(call.name)
        if recent:
            growth = max(size / recent.size, 1)
            amounts = {measure: amount * growth for measure, amount in recent.amounts.items()}
        elif call.tool.kind == MODEL_KIND:
            guess = _FIRST_GUESS | {"tokens": _FIRST_GUESS["tokens"] + size / _BYTES_A_TOKEN}
            amounts = {
                measure: min(guess.get(measure, 0), limit / _FEWEST_AT_ONCE) for measure, limit in limits.items()
            }
        else:
            amounts = {}
        return {measure: amount for measure, amount in amounts.items() if amount > 0 and measure in limits}

    def learn(self, call: Call, size: int, since: list[Usage]) -> None:
        """Parallel calls to it are among the usage `since` it began, so this takes the largest entry and no sum."""
        entries = [spent([each]) for each in since if each.call == call.name and "calls" not in each.amounts]
        before = self._recent.get(call.name, _Recent({}, size))
        amounts = {}
        for measure in _FIRST_GUESS:
            faded = before.amounts.get(measure, 0) * _FADING * min(size / before.size, 1)
            amounts[measure] = max([faded, *(entry[measure] for entry in entries)])
        self._recent[call.name] = _Recent(amounts, size)


def size_of(call: Call) -> int:
    """Of a model's request, in bytes. The size of a tool's arguments says nothing of its cost."""
    return len(msgspec.json.encode(call.args, enc_hook=str)) if call.tool.kind == MODEL_KIND else 1
