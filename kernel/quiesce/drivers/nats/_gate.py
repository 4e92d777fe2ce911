"""Commits too large for one atomic batch.

The writer closes a gate, which every other commit but a lone append checks. With keys now still, it checks its guards
and stores its plan. One batch then decides the commit, and more carry out the plan. Each batch swaps the gate's state,
so none is applied twice, and anyone who finds the writer stalled can finish the commit or, if undecided, call it off.
"""

import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from random import randrange

import anyio
import msgspec

from ..._storage._runtime import logger
from ..._values._errors import Conflict, LedgerError
from ._group import Value
from ._names import Names
from ._parts import split
from ._stream import EXPECT, EXPECT_ON, Mismatch, Outgoing, Refused, Stream
from ._values import read_values

# A replicated stream lets only one batch in flight check a subject, so there are many, and a commit checks any one.
_BARS = 128
_STEP_MESSAGES = 500
_STEP_BYTES = 16 << 20
_STALLED = 5.0


class _State(msgspec.Struct):
    decided: bool = False
    done: int = 0  # the steps of the plan that have been applied
    over: bool = False


class _Overtaken(Exception):
    """Someone else has moved the gate's state."""


def steps(values: Iterable[Value]) -> Iterator[list[Outgoing]]:
    step: list[Outgoing] = []
    size = 0
    for value in values:
        weight = sum(len(part.data) for part in value)
        if step and (len(step) + len(value) > _STEP_MESSAGES or size + weight > _STEP_BYTES):
            yield step
            step = []
            size = 0
        step += value
        size += weight
    if step:
        yield step


class Gate:
    def __init__(self, stream: Stream, names: Names) -> None:
        self._stream = stream
        self._root = names.gate + "."
        self._state = self._root + "state"
        self._plan = self._root + "plan"
        self._turns = itertools.count(randrange(_BARS))

    def guard(self) -> dict[str, str]:
        """The headers with which a message fails while the gate is closed."""
        return {EXPECT: "0", EXPECT_ON: f"{self._root}{next(self._turns) % _BARS}"}

    async def wait(self) -> bool:
        """Return once the gate is open, and say whether it was closed."""
        seen = 0
        since = 0.0
        while last := await self._stream.last(self._root + "*"):
            if last.sequence != seen:
                seen = last.sequence
                since = anyio.current_time()
            is_stalled = anyio.current_time() - since > _STALLED
            is_half_applied = last.subject != self._state  # each batch ends with the state
            state = _State(over=True)
            if not is_half_applied:
                state = msgspec.json.decode(last.data, type=_State)
            if (is_half_applied or not state.over) and not is_stalled:  # its writer is still at work
                await anyio.sleep(0.02)
                continue
            if is_stalled:
                fate = "finished" if state.decided or state.over else "called off"
                logger.warning(
                    "a large commit has held %s for %g s, so it is %s here", self._stream.name, _STALLED, fate
                )
            with suppress(_Overtaken):
                plan = await read_values(self._stream, self._plan) if state.decided and not state.over else []
                await self._finish(seen, state, [msgspec.msgpack.decode(s.data, type=list[Outgoing]) for s in plan])
        return bool(seen)

    async def commit(self, checks: Sequence[Outgoing], decisive: list[Outgoing], rest: Sequence[Value]) -> int:
        """Apply `decisive` and then `rest`, if all guards hold. Returns the sequence of the last of `decisive`."""
        plan = list(steps(rest))
        stored = [split(msgspec.msgpack.encode(step), self._stream.connection.capacity) for step in plan]
        preparation = [
            *steps([check] for check in checks),
            *([Outgoing(self._plan, *part) for part in parts] for parts in stored),
        ]
        while True:
            await self.wait()
            try:
                at = await self._close()
                try:
                    for messages in preparation:
                        at = await self._advance(at, _State(), messages)
                    at = await self._advance(at, _State(decided=True), decisive)
                except (Conflict, Refused):
                    with suppress(_Overtaken):
                        await self._finish(at, _State(), [])
                    raise
                break
            except _Overtaken:
                continue
        try:
            await self._finish(at, _State(decided=True), plan)
        except (_Overtaken, LedgerError):
            await self.wait()
        return at - 1

    async def _close(self) -> int:
        return await self._advance(0, _State(), [Outgoing(f"{self._root}{number}", b"", {}) for number in range(_BARS)])

    async def while_closed(self, read: Callable[[], Awaitable[bool]]) -> bool:
        """Whether `read` succeeded, with the gate closed throughout. To others it is a commit that is called off."""
        await self.wait()
        try:
            at = await self._close()
            try:
                return await read()
            finally:
                with anyio.move_on_after(_STALLED, shield=True):
                    await self._finish(at, _State(), [])
        except _Overtaken:
            return False

    async def _finish(self, at: int, state: _State, plan: Sequence[list[Outgoing]]) -> None:
        if not state.over:
            for done, step in enumerate(plan[state.done :], state.done + 1):
                at = await self._advance(at, _State(decided=True, done=done), step)
            at = await self._advance(at, _State(over=True), [])
        await self._stream.purge(self._root + "*", at)

    async def _advance(self, at: int, state: _State, messages: list[Outgoing]) -> int:
        swap = Outgoing(self._state, msgspec.json.encode(state), {EXPECT: str(at)})
        try:
            return await self._stream.write([*messages, swap])
        except Mismatch:
            last = await self._stream.last(self._state)
            if at and last and last.sequence == at:
                raise Conflict("something that the commit read has changed") from None
            raise _Overtaken from None
