"""The commands that run one turn: run and call."""

import logging
import signal
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Annotated, Any

import anyio
import typer

from .. import Committed, Failed, InvalidInput, Kernel, Stream, Update, Waiting
from .._storage._waking import background
from .._values._context import check_context
from .._values._errors import suggest
from ..contracts.documents import read_attachment
from ..contracts.messages import Text
from ..contracts.names import CALL, agent_handler, agents_among
from ._asking import attend
from ._command import ConfigOption, JsonOption, harmless, open_kernel, show, synchronous
from ._input import read_json, read_text
from ._screen import Screen


def _read_context(text: str) -> dict[str, Any]:
    return check_context(read_json(text, "--context"))


SessionOption = Annotated[str | None, typer.Option(help="The session to continue. By default, a new one.")]
ScopeOption = Annotated[str | None, typer.Option(help="Whom the session serves.")]
ContextOption = Annotated[
    dict[str, Any] | None,
    typer.Option(help='The message\'s context: a JSON object, or "@FILE".', metavar="JSON", parser=_read_context),
]


@synchronous
async def run(
    prompt: Annotated[str, typer.Argument(help='The message, or "-" to read it from standard input.')],
    agent: Annotated[str, typer.Option(help="The agent to ask.")] = "default",
    session: SessionOption = None,
    scope: ScopeOption = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    attach: Annotated[
        list[Path] | None, typer.Option(help="A PDF, an image or another file. Repeat it for more.")
    ] = None,
    context: ContextOption = None,
) -> None:
    """Run one turn of an agent, and print its answer."""
    if not (prompt := read_text(prompt) if prompt == "-" else prompt).strip():
        raise InvalidInput("the prompt is empty")
    message = [Text(prompt), *map(read_attachment, attach)] if attach else prompt
    live = Screen() if sys.stdout.isatty() and not as_json else None
    async with open_kernel(config, role="caller") as kernel:
        if agent_handler(agent) not in kernel.mounts.handlers:
            await _find_on_a_worker(kernel, agent)
        with closing(live) if live else nullcontext():
            ending = await follow_turn(
                kernel, agent_handler(agent), message, session=session, scope=scope, context=context, watch=live
            )
    answer, usage = ending.result, Counter[str]()
    for call in ending.usage:
        usage.update(call.amounts)
    if as_json:
        show({"session": ending.session, **answer, "usage": usage}, as_json=True)
    elif not live:
        show(answer["text"])
    if "stop" in answer:
        print(f"The model stopped early: {answer['stop']}.", file=sys.stderr)


async def _find_on_a_worker(kernel: Kernel, agent: str) -> None:
    from ..admin import handlers

    agents = agents_among(await handlers(kernel))
    if agent not in agents:
        raise InvalidInput(f'there is no agent "{agent}".{suggest(agent, agents)}')


@synchronous
async def call(
    tool: Annotated[str, typer.Argument(help="The tool's name.")],
    args: Annotated[str, typer.Argument(help='A JSON object, "@FILE", or "-" for standard input.')] = "{}",
    session: SessionOption = None,
    scope: ScopeOption = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """Make one tool call as a turn of its own, and print its result."""
    if not isinstance(arguments := read_json(args, "ARGS"), dict):
        raise InvalidInput("""ARGS must be a JSON object, such as '{"a": 1}'""")
    async with open_kernel(config, role="caller") as kernel:
        if not any(tool in (name, found.meta.get("name")) for name, found in kernel.mounts.tools.items()):
            raise InvalidInput(f'no tool "{tool}" is mounted.{suggest(tool, kernel.mounts.tools)}')
        if CALL not in kernel.mounts.handlers:
            raise InvalidInput('this command needs the plugin "call", which is disabled')
        ending = await follow_turn(kernel, CALL, {"tool": tool, "args": arguments}, session=session, scope=scope)
    show(ending.result, as_json=as_json)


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
        if not any(ending.error in line for line in logged):  # it ran in another process
            print(harmless(ending.error), file=sys.stderr)
        raise typer.Exit(1)
    return ending


async def _cancel_on_interrupt(kernel: Kernel, stream: Stream) -> None:
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        await anext(signals)
    await kernel.cancel(stream.session, stream.turn)
