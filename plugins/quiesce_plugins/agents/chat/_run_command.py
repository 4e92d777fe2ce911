"""`quiesce run`."""

import sys
from collections import Counter
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from quiesce import InvalidInput, Kernel, convert, suggest
from quiesce.cli import (
    ConfigOption,
    ContextOption,
    JsonOption,
    ScopeOption,
    SessionOption,
    harmless,
    open_kernel,
    read_text,
    show,
    synchronous,
)
from quiesce.contracts.agent import Answer
from quiesce.contracts.messages import Text
from quiesce.contracts.names import agent_handler, agents_among
from quiesce.shared.documents import read_attachment
from quiesce.shared.terminal import Screen, follow_turn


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
    prompt = read_text(prompt) if prompt == "-" else prompt
    if not prompt.strip():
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
    answer = ending.result
    usage = Counter[str]()
    for call in ending.usage:
        usage.update({name: amount for name, amount in call.amounts.items() if ":" not in name})  # not plugins' marks
    if as_json:
        show({"session": ending.session, **answer, "usage": usage}, as_json=True)
    elif not live:
        show(answer["text"])
    if not live:  # a screen has shown them
        for notice in answer.get("left_out", ()):
            print(harmless(notice), file=sys.stderr)
    if "stop" in answer and (shortfall := convert(answer, Answer).shortfall):
        print(f"{shortfall.capitalize()}.", file=sys.stderr)
        raise typer.Exit(1)


async def _find_on_a_worker(kernel: Kernel, agent: str) -> None:
    from quiesce.admin import handlers  # most runs start without it

    agents = agents_among(await handlers(kernel))
    if agent not in agents:
        raise InvalidInput(f'there is no agent "{agent}".{suggest(agent, agents)}')
