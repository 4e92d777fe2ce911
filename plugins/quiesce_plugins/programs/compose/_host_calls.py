"""The calls that a program makes out of the sandbox.

Each is a task of ours, its sleeps too. So the kernel can tell a program that only waits from one that has more to do.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import anyio
import anyio.lowlevel

HostFunction = Callable[..., Awaitable[Any]]


class HostCalls:
    def __init__(self, functions: Mapping[str, HostFunction]) -> None:
        self.functions = {name: _named(name, function) for name, function in functions.items()}
        self._tasks: dict[int, asyncio.Task[Any]] = {}
        self._ended: dict[int, None] = {}  # the calls whose outcomes the program has yet to get, in order
        self.ended = False
        self._cancel_scopes: dict[int, anyio.CancelScope] = {}

    async def serve(self, step: Any) -> Any:
        """Run a program to its end. The kernel waits for the calls that it leaves in flight."""
        from pydantic_monty import AsyncFunctionSnapshot, AsyncFutureSnapshot, MontyComplete

        while not isinstance(step, MontyComplete):
            if isinstance(step, AsyncFutureSnapshot):
                step = await step.resume(await self._next_of(step.pending_call_ids))
            elif not isinstance(step, AsyncFunctionSnapshot) or step.object_id:
                step = await step.resume_auto()
            elif step.is_os_function and step.function_name == "time.sleep":
                await anyio.sleep(*step.args)
                step = await step.resume({"return_value": None})
            elif function := self._function_for(step):
                id = step.call_id
                self._cancel_scopes[id] = anyio.CancelScope()
                self._tasks[id] = asyncio.create_task(self._call(id, function, step.args, step.kwargs))
                step = await step.resume({"future": ...})
            else:
                step = await step.resume_auto()  # which refuses it
        return step.output

    def _function_for(self, step: Any) -> HostFunction | None:
        if step.is_os_function:
            return self._sleep if step.function_name == "asyncio.sleep" else None
        return self.functions.get(step.function_name)

    async def _call(self, id: int, function: HostFunction, args: Any, kwargs: Any) -> dict[str, Any]:
        try:
            with self._cancel_scopes[id]:
                await anyio.lowlevel.checkpoint_if_cancelled()
                return {"return_value": await function(*args, **kwargs)}
            raise asyncio.CancelledError
        except Exception as error:
            return {"exception": error}
        finally:
            del self._cancel_scopes[id]
            self._ended[id] = None

    async def _sleep(self, seconds: float) -> None:
        """It is work for as long as the program runs, and is not left behind."""
        while seconds > 0 and not self.ended:
            await anyio.sleep(min(seconds, 1))
            seconds -= 1

    async def _next_of(self, ids: list[int]) -> dict[int, Any]:
        """The earliest outcome. How many are ready depends on the sandbox's speed, which a rerun does not repeat."""
        while not (ended := [id for id in self._ended if id in ids]):
            await asyncio.wait([self._tasks[id] for id in ids], return_when=asyncio.FIRST_COMPLETED)
        first = ended[0]
        del self._ended[first]
        return {first: self._tasks.pop(first).result()}

    async def cancel(self) -> None:
        for cancel_scope in self._cancel_scopes.values():
            cancel_scope.cancel()
        if self._tasks:
            with anyio.move_on_after(10, shield=True):
                await asyncio.wait(self._tasks.values())


def _named(name: str, function: HostFunction) -> HostFunction:
    """A function that a program passes as a value is called by its `__name__`."""

    async def call(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs)

    call.__name__ = name
    return call
