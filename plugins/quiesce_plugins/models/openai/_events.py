"""The SDK's stream, which also says how it ended. Importing this imports the SDK."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any, TypeVar

from openai import AsyncStream

T = TypeVar("T")


class Events(AsyncStream[T]):
    """The SDK ends alike at `[DONE]` and at a cut. With no finish reason, only the first makes a whole reply."""

    done = False

    async def _iter_events(self) -> AsyncIterator[Any]:
        source: Any = super()._iter_events()
        async with aclosing(source):
            async for event in source:
                self.done = event.data.startswith("[DONE]")
                yield event
