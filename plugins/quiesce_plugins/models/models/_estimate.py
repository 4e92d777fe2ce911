"""What a request will probably spend, which a shared limit sets aside until the reply says what it did."""

from collections.abc import Mapping

import msgspec

from quiesce.contracts.limits import Spending
from quiesce.contracts.messages import Image, ToolResult
from quiesce.contracts.model import Request
from quiesce.contracts.usage import COST, INPUT_TOKENS, TOKENS

from ._prices import Cost

_BYTES_A_TOKEN = 4
_IMAGE = 1600  # tokens, whatever its bytes
_FIRST_GUESS = 1000.0


class Estimator:
    """A request's size, and as many tokens again as the last few requests spent beyond theirs."""

    def __init__(self) -> None:
        self._beyond: float | None = None
        self._price = 0.0  # of a token, for a backend that reports costs itself

    def expect(self, request: Request, cost: Cost | None) -> Spending:
        size = _size(request)
        beyond = _FIRST_GUESS if self._beyond is None else max(self._beyond, 0)
        money = cost({INPUT_TOKENS: size, "output_tokens": beyond}) if cost else (size + beyond) * self._price
        return Spending(size + beyond, money)

    def learn(self, request: Request, spent: Spending) -> None:
        if spent.tokens:
            beyond = spent.tokens - _size(request)
            self._beyond = beyond if self._beyond is None else max(beyond, (3 * self._beyond + beyond) / 4)
            self._price = spent.money / spent.tokens


def spending_of(amounts: Mapping[str, float]) -> Spending:
    return Spending(sum(amounts.get(name, 0) for name in TOKENS), amounts.get(COST, 0))


def _size(request: Request) -> float:
    blocks = [block for message in request.messages for block in message.content]
    for result in [block for block in blocks if isinstance(block, ToolResult)]:
        blocks += [] if isinstance(result.content, str) else result.content
    images = [len(block.data) for block in blocks if isinstance(block, Image)]
    return (len(msgspec.json.encode(request)) - sum(images)) / _BYTES_A_TOKEN + len(images) * _IMAGE
