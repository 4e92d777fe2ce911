"""The payment service that the plugin needs, and a fake of it."""

from typing import Protocol


class Payments(Protocol):
    async def charge(self, order: str, *, idempotency_key: str) -> None:
        """The provider ignores a key that it has seen."""


class FakePayments:
    def __init__(self) -> None:
        self.orders: dict[str, str] = {}

    async def charge(self, order: str, *, idempotency_key: str) -> None:
        self.orders.setdefault(idempotency_key, order)
