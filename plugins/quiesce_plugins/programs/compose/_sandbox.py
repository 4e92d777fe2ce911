"""The adapter for pydantic-monty, which is both the type checker and the interpreter."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import anyio
import msgspec

from quiesce import CallError, settings

if TYPE_CHECKING:
    from pydantic_monty import AsyncMonty, AsyncMontySession

from ._host_calls import HostCalls, HostFunction

_Positive = Annotated[int, msgspec.Meta(ge=1)]
_Seconds = Annotated[float, msgspec.Meta(gt=0)]

_SHOWN_ERRORS = 5
_LONGEST_ERROR = 400
_PRINTED = 1 << 20


@settings
class Limits(msgspec.Struct):
    timeout: _Seconds = 600.0
    cpu_timeout: _Seconds = 5.0
    max_memory_mb: _Positive = 256
    max_calls: _Positive = 2000
    max_parallel: _Positive = 32
    max_depth: _Positive = 4
    max_processes: _Positive = 64


def refusal(problems: list[str]) -> CallError:
    more = [f"and {len(problems) - _SHOWN_ERRORS} more"] if len(problems) > _SHOWN_ERRORS else []
    lines = ["the program was not run:", *(problem[:_LONGEST_ERROR] for problem in problems[:_SHOWN_ERRORS]), *more]
    return CallError("\n".join(lines), code="refused", retry=False)


class Sandbox:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pool: AsyncMonty | None = None
        self._opening = anyio.Lock()

    async def aclose(self) -> None:
        if self._pool:
            await self._pool.__aexit__(None, None, None)
            await anyio.sleep(0.05)  # Monty's threads abort an interpreter that exits straight after the pool closes

    @asynccontextmanager
    async def _session(self, **options: Any) -> AsyncIterator["AsyncMontySession"]:
        import pydantic_monty as monty

        async with self._opening:
            if self._pool is None:
                # A program keeps its process while it waits for a nested one, so the wait for a process must end.
                pool = monty.AsyncMonty(
                    max_processes=self._limits.max_processes,
                    checkout_timeout=30,
                    request_timeout=self._limits.cpu_timeout + 30,
                    execution_clock="cpu",
                )
                with anyio.CancelScope(shield=True):
                    self._pool = await pool.__aenter__()
        assert self._pool
        try:
            async with self._pool.checkout(**options) as session:
                yield session
        except monty.MontyTypingError as error:
            found = re.findall(r"^\S+?:(\d+):\d+: \w+\[[\w-]+\] (.*)", error.display(), re.MULTILINE)
            raise refusal([f"line {line}: {text}" for line, text in found] or [error.display()]) from None
        except monty.MontySyntaxError as error:
            raise refusal([str(error)]) from None
        except monty.MontyRuntimeError as error:
            line = "".join(f"line {frame.line}: " for frame in error.traceback()[-1:])
            raise CallError(line + error.display("type-msg")[: 5 * _LONGEST_ERROR], retry=False) from None
        except (monty.MontyError, TimeoutError) as error:
            raise CallError(f"the sandbox failed: {error}") from None

    async def check(self, code: str, stubs: str, imports: list[str]) -> None:
        """Monty checks only what it is about to run, so it is given a first line that stops it."""
        first_line = "".join(f"import {module}; " for module in imports) + "stop_after_check()\n"
        stubs += "\ndef stop_after_check() -> None: ...\n"
        try:
            async with self._session(type_check=True, type_check_stubs=stubs, type_check_format="concise") as session:
                await session.feed_run(first_line + code)
        except CallError as error:
            if not str(error).startswith("line 1: NameError: name 'stop_after_check'"):
                message = re.sub(r"(?m)^line (\d+)", lambda match: f"line {int(match[1]) - 1}", str(error))
                raise CallError(message, code="refused", retry=error.retry) from None

    async def run(
        self,
        code: str,
        imports: list[str],
        functions: Mapping[str, HostFunction],
        inputs: dict[str, Any],
        now: float,
        seed: str,
    ) -> Any:
        """The clock stands at `now` and chance follows `seed`, so that a rerun makes the same calls."""
        from pydantic_monty import CollectString

        limits = self._limits
        printed = CollectString(_PRINTED)
        calls = HostCalls(functions)
        bounds = {
            "max_feed_duration_secs": limits.cpu_timeout,
            "max_memory": limits.max_memory_mb << 20,
            "max_suspensions": 4 * limits.max_calls + 1000,
        }
        policy = {"datetime": datetime.fromtimestamp(now, UTC), "random_start": {"seed": seed}, "sleep": "call_host"}
        try:
            async with self._session(limits=bounds, os_policy=policy) as session:
                if imports:
                    await session.feed_run(f"import {', '.join(imports)}")
                start = session.feed_start(code, inputs=inputs, external_lookup=calls.functions, print_callback=printed)
                result = await calls.serve(await start)
        except anyio.get_cancelled_exc_class():
            await calls.cancel()
            raise
        finally:
            calls.ended = True
        return (printed.output or None) if result is None else result
