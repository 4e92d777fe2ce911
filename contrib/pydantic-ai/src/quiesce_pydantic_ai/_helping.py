"""The agents that the hosted one runs: in a tool, a history processor, a validator or a capability."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, wraps
from typing import Any

from pydantic_ai import Agent, RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelMessage, ModelResponse

from quiesce.adapters import Asking, Response, Run
from quiesce.contracts.model import Listener

from ._backend import billed_in, response_of
from ._capability import Durability
from ._messages import MESSAGES

_begun: ContextVar[Run[Any] | None] = ContextVar("quiesce_pydantic_ai.begun", default=None)


@cache
def count_every_agent() -> None:
    """Often only a function's own code can reach such an agent. So this wraps the method that every run goes through.
    Outside a turn the wrapper does nothing."""
    agents: Any = Agent
    start = agents.iter

    @asynccontextmanager
    async def start_in(run: Run[Any], agent: Any, *args: Any, **options: Any) -> AsyncIterator[Any]:
        if _begun.get() is not run:  # the hosted agent itself
            _begun.set(run)
            async with start(agent, *args, **options) as started:
                yield started
            return
        given = options.get("capabilities") or ()
        if not (Durability.from_agent(agent) or any(isinstance(each, Durability) for each in given)):
            options["capabilities"] = [*given, _Counted()]
        with run.aside():
            async with start(agent, *args, **options) as started:
                yield started

    @wraps(start)
    def start_anywhere(agent: Any, *args: Any, **options: Any) -> Any:
        run = Run.current(MESSAGES)
        if run is None:
            return start(agent, *args, **options)
        return start_in(run, agent, *args, **options)

    agents.iter = start_anywhere


class _Counted(AbstractCapability[Any]):
    """Makes an agent's requests calls of the turn, and leaves its tools as they are."""

    async def wrap_model_request(self, ctx: RunContext[Any], *, request_context: Any, handler: Any) -> ModelResponse:
        run = Run.current(MESSAGES)
        assert run
        model = request_context.model
        asking = Asking(model.system, model.model_name, request_context.messages, billed_in=billed_in)

        async def send(final: Asking[ModelMessage], listener: Listener) -> Response[ModelMessage]:
            changed = request_context if final is asking else replace(request_context, messages=final.messages)
            reply = await handler(changed)
            return response_of(asking, reply, None, reply)

        response = await run.ask(asking, send)
        reply = response.live or response.messages[0]
        assert isinstance(reply, ModelResponse)
        return reply
