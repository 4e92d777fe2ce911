"""Messages to a busy session. One that may join is both a key, which the running turn looks for at each step, and an
entry of the inbox, which does nothing if the key is gone. So it is said exactly once, whenever that turn ends."""

import secrets
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from quiesce import Event, InvalidInput, Kernel, Plugin, Tool, Turn, handler, hookimpl, lifespan, provide, settings
from quiesce.contracts import outputs
from quiesce.contracts.agent import Interjector
from quiesce.contracts.control import DELIVER, Joining, Steering
from quiesce.contracts.keys import Cleanup, scope_prefix, segment
from quiesce.contracts.messages import Aside, Message, Text
from quiesce.contracts.names import agent_handler


@settings
class Settings(msgspec.Struct):
    join: bool = False  # it costs each step of each agent a look at the ledger


def _collection(scope: str | None, session: str) -> str:
    return f"{scope_prefix(scope)}steering/{segment(session)}"


class _Steering:
    def __init__(self, kernel: Kernel, join: bool) -> None:
        self._kernel = kernel
        self._join = join

    async def send(
        self,
        agent: str,
        text: str,
        *,
        session: str,
        scope: str | None = None,
        when_busy: Literal["queue", "join", "interrupt"] = "queue",
        context: Mapping[str, Any] | None = None,
    ) -> str:
        kernel = self._kernel
        if not text.strip():
            raise InvalidInput("the message is empty")
        if when_busy == "join":
            if not self._join:
                raise InvalidInput("to let messages join a turn, set join = true in [plugin.steering]")
            key = f"{_collection(scope, session)}/{kernel.clock():017.6f}-{secrets.token_hex(4)}"
            await kernel.put(key, text)
            return (await kernel.send(DELIVER, Joining(agent, key), session=session, scope=scope, context=context))[1]
        if when_busy == "interrupt":
            await kernel.cancel(session)
        return (await kernel.send(agent_handler(agent), text, session=session, scope=scope, context=context))[1]


class _Joiner:
    def __init__(self, join: bool) -> None:
        self._join = join

    async def interject(self, turn: Turn, messages: list[Message], step: int, answered: bool) -> list[Message]:
        if not self._join or (step == 0 and not answered):  # what is there by now was sent to follow this turn
            return []
        texts = await turn.call("steering:take")
        for text in texts:
            turn.output(outputs.JOINED, text)
        return [Aside("user", [Text(text)], "joined") for text in texts]


@provide
def steering(kernel: Kernel, own: Settings) -> Steering:
    return _Steering(kernel, own.join)


@provide
def joiner(own: Settings) -> Interjector:
    return _Joiner(own.join)


@lifespan
def mount_take(plugin: Plugin, kernel: Kernel, own: Settings) -> None:
    async def take(turn: Turn, args: Any) -> list[str]:
        # The kernel's scan, since the turn's own would repeat its first answer. A sender need not know the scope.
        keys = [key for scope in {None, turn.scope} for key in await kernel.scan(_collection(scope, turn.session))]
        taken = []
        for key in sorted(keys, key=lambda key: key.rpartition("/")[2]):
            text = await turn.state.get(key)
            if text is not None:
                turn.state.delete(key)
                taken.append(text)
        return taken

    if own.join:
        description = "Takes the messages that join a turn."
        plugin.mount(Tool("steering:take", take, description, "none", kind="steering", meta={"local": True}))


@handler(name=DELIVER)
async def deliver(turn: Turn, event: Event) -> Any:
    message = event.data_as(Joining)
    text = await turn.state.get(message.key)
    if text is None:
        return {"text": "", "joined": True}
    turn.state.delete(message.key)
    agent = turn.mounts.handlers.get(agent_handler(message.agent))
    if agent is None:
        raise InvalidInput(f'there is no agent "{message.agent}"')
    return await agent.run(turn, msgspec.structs.replace(event, data=text))


@hookimpl
async def delete_session(session: str, scope: str | None, cleanup: Cleanup) -> None:
    for owner in {None, scope}:
        await cleanup.drop(_collection(owner, session))
