"""The payment service that the workflow needs, and a fake of it."""

from typing import Protocol


class Payments(Protocol):
    """The provider ignores a request whose key it has seen."""

    async def hold(self, order: str) -> None:
        """Keep an order's money from being paid out to the seller."""

    async def release(self, order: str) -> None: ...

    async def refund(self, item: str, amount: int, *, key: str) -> None: ...


class FakePayments:
    def __init__(self) -> None:
        self.held: set[str] = set()
        self.refunds: dict[str, tuple[str, int]] = {}  # by key

    async def hold(self, order: str) -> None:
        self.held.add(order)

    async def release(self, order: str) -> None:
        self.held.discard(order)

    async def refund(self, item: str, amount: int, *, key: str) -> None:
        self.refunds.setdefault(key, (item, amount))
