"""The long turns that a worker keeps in memory while they are parked.

To go on from a wait, a turn runs again from the top. If it waited after each of many steps, its cost would grow with
their square. So a worker keeps its tasks, blocked as they are, and goes on with them if the session comes back to it
unchanged. Nothing rests on this: the journal is stored as ever, and a turn that is dropped here only runs again.
"""

import asyncio
from collections.abc import Container
from contextlib import ExitStack
from contextvars import Context
from typing import NamedTuple

from .._edge._run import Run
from .._loader._host import Host
from .._storage._runtime import Runtime
from .._storage._session import Session
from .._values._errors import Parked

# So a rerun costs about a thousandth of the time waited, and no lock or connection of the turn's is held for ever.
_SECONDS_AN_ENTRY = 0.1


class _Kept(NamedTuple):
    run: Run
    expiry: asyncio.TimerHandle


class _Pin:
    def __init__(self, run: Run) -> None:
        self._run = run

    def interrupt(self, reason: Exception, replaced: Container[str]) -> bool:
        return self._run.attempt.flight.interrupt(reason, replaced)


class KeptTurns:
    def __init__(self, runtime: Runtime, host: Host) -> None:
        self._runtime = runtime
        self._host = host
        self._by_session: dict[str, _Kept] = {}
        self._alive: set[Run] = set()  # that have been kept, and have not ended

    def keep(self, run: Run) -> None:
        name = run.attempt.session.name
        self._pin(run)
        length = _SECONDS_AN_ENTRY * len(run.attempt.journal.entries)
        self._by_session[name] = _Kept(run, self._runtime.loop.call_later(length, self._drop, name, context=Context()))
        if len(self._by_session) > self._runtime.settings.concurrency:
            self._drop(next(iter(self._by_session)))

    def _pin(self, run: Run) -> None:
        """Its plugins stay open until it has unwound."""
        if run not in self._alive:
            self._alive.add(run)
            pin = ExitStack()
            pin.enter_context(self._host.pin(_Pin(run)))
            pin.callback(self._alive.discard, run)
            run.when_ended(pin.close)

    async def take(self, session: Session) -> Run | None:
        """The session's parked turn, if nothing has been written to the session since."""
        kept = self._by_session.pop(session.name, None)
        if kept is None:
            return None
        kept.expiry.cancel()
        if self.is_current(kept.run) and kept.run.attempt.session.version == session.version:
            return kept.run
        await kept.run.stop(Parked())
        return None

    def drop_outdated(self) -> None:
        """A turn that waits wakes in the newest code."""
        if self._by_session:  # later, so that a thousand new mounts make one generation
            self._runtime.loop.call_soon(self._drop_outdated, context=Context())

    def _drop_outdated(self) -> None:
        for name, kept in [*self._by_session.items()]:
            if not self.is_current(kept.run):
                self._drop(name)

    def is_current(self, run: Run) -> bool:
        return run.is_kept and run.calls.mounts is self._host.table.generation

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *_: object) -> None:
        for name in [*self._by_session]:
            self._drop(name)
        for run in [*self._alive]:
            await run.stop(Parked())

    def _drop(self, name: str) -> None:
        run, expiry = self._by_session.pop(name)
        expiry.cancel()
        run.halt(Parked())
