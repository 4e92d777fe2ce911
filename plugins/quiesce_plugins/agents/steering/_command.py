"""`quiesce send`."""

from typing import Annotated, Literal

import typer

from quiesce import InvalidInput, admin
from quiesce.cli import ConfigOption, ContextOption, open_kernel, synchronous
from quiesce.contracts.control import Steering
from quiesce.contracts.names import agents_among


@synchronous
async def send(
    session: str,
    text: str,
    agent: Annotated[str, typer.Option(help="The agent that answers, unless the message joins a turn.")] = "default",
    when_busy: Annotated[Literal["queue", "join", "interrupt"], typer.Option(help="If a turn is running.")] = "queue",
    scope: Annotated[str | None, typer.Option(help="Whom the session serves.")] = None,
    config: ConfigOption = None,
    context: ContextOption = None,
) -> None:
    """Send a message to a session, and do not wait for the answer."""
    async with open_kernel(config, role="inspector") as kernel:
        steering = kernel.mounts.services(Steering).get("steering")
        if not steering:
            raise InvalidInput('this command needs the plugin "steering", which is not active')
        # A message to an agent that nobody has would hold up all that follow it in the session.
        agents = agents_among(await admin.handlers(kernel))
        if agent not in agents:
            raise InvalidInput(f'there is no agent "{agent}". Give --agent one of: {", ".join(agents)}.')
        await steering.send(agent, text, session=session, scope=scope, when_busy=when_busy, context=context)
