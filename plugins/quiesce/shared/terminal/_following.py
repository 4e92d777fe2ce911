"""Running one turn from a command."""

import logging
import signal
import sys
from collections.abc import Callable
from typing import Any

import anyio
import typer

from quiesce import Committed, Failed, Kernel, Stream, Update, Waiting
from quiesce.cli import harmless
from quiesce.lowlevel import background

from ._asking import attend


async def follow_turn(
    kernel: Kernel,
    handler: str,
    data: Any,
    *,
    session: str | None = None,
    scope: str | None = None,
    context: dict[str, Any] | None = None,
    watch: Callable[[Update], None] | None = None,
) -> Committed:
    """Run a turn, asking at the terminal if it needs approval. Exits 1 if it fails, and 3 if it is left waiting."""
    logged: list[str] = []

    def remember(record: logging.LogRecord) -> bool:
        logged.append(record.getMessage())
        return True

    logging.getLogger("quiesce").addFilter(remember)
    try:
        async with (
            kernel.stream(
                handler, data, session=session, scope=scope, context=context, priority=1, through_waits=True
            ) as stream,
            background() as tasks,
        ):
            tasks.start_soon(_cancel_on_interrupt, kernel, stream)
            tasks.start_soon(attend, kernel, stream)
            async for update in stream:
                if watch:
                    watch(update)
            ending = await stream.ending()
    finally:
        logging.getLogger("quiesce").removeFilter(remember)
    assert not isinstance(ending, Waiting)
    if isinstance(ending, Failed):
        from quiesce.admin import whole_error  # most runs end without it

        error = await whole_error(kernel, ending)
        if not any(error in line for line in logged):  # it ran in another process
            print(harmless(error), file=sys.stderr)
        raise typer.Exit(1)
    return ending


async def _cancel_on_interrupt(kernel: Kernel, stream: Stream) -> None:
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        await anext(signals)
    await kernel.cancel(stream.session, stream.turn)
