"""Server-sent events that last no longer than their member's right to them."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import anyio
from starlette.responses import Response

from quiesce import QuiesceError
from quiesce.shared.responses import Emit, EventStream

RECHECK = 10.0  # seconds between questions to the sign-in
LONGEST = 300.0  # a request's own headers never change, so only a new request shows what a proxy has since decided


def event_stream(
    items: AsyncGenerator[Any, None], is_still_allowed: Callable[[], Awaitable[bool]] | None, *, tells_why: bool
) -> Response:
    async def pass_on(emit: Emit) -> None:
        async with aclosing(items):
            async for item in items:
                await emit([item])

    async def tell(emit: Emit) -> None:
        if is_still_allowed is None:
            await pass_on(emit)
            return
        failure = None
        has_ended = False
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_cancel_when_over, is_still_allowed, tasks.cancel_scope)
            try:
                await pass_on(emit)
            except QuiesceError as error:  # or the task group would wrap it
                failure = error
            has_ended = True
            tasks.cancel_scope.cancel()
        if failure:
            raise failure
        if not has_ended:
            await emit([{"type": "expired"}])

    return EventStream(tell, lambda said: {"type": "error", "error": said}, is_operator=tells_why)


async def _cancel_when_over(is_still_allowed: Callable[[], Awaitable[bool]], stream: anyio.CancelScope) -> None:
    with anyio.move_on_after(LONGEST):
        await anyio.sleep(RECHECK)
        while await is_still_allowed():
            await anyio.sleep(RECHECK)
    stream.cancel()
