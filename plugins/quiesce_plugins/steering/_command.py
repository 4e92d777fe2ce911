"""`quiesce send`."""

from typing import Annotated, Literal

import typer

from quiesce import InvalidInput
from quiesce.cli import ConfigOption, open_kernel, synchronous
from quiesce.contracts.control import Steering


@synchronous
async def send(
    session: str,
    text: str,
    agent: Annotated[str, typer.Option(help="The agent that answers, unless the message joins a turn.")] = "default",
    when_busy: Annotated[Literal["queue", "join", "interrupt"], typer.Option(help="If a turn is running.")] = "queue",
    scope: Annotated[str | None, typer.Option(help="Whom the session serves.")] = None,
    config: ConfigOption = None,
) -> None:
    """Send a message to a session, and do not wait for the answer."""
    async with open_kernel(config, role="inspector") as kernel:
        if not (steering := kernel.mounts.services(Steering).get("steering")):
            raise InvalidInput('this command needs the plugin "steering", which is not active')
        await steering.send(agent, text, session=session, scope=scope, when_busy=when_busy)
