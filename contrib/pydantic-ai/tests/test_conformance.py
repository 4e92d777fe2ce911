"""Pydantic AI's own suite for durable engines. Every cell is run, and none is declared as less than supported."""

from itertools import count

import anyio
import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun
from quiesce_pydantic_ai import Durability, durable

from quiesce import Kernel, Waiting, hookimpl
from tests.support import plugin


class Engine:
    """A turn is parked where the suite would have it crash. Waking it runs the agent again, from the stored journal."""

    name = "quiesce"

    def __init__(self):
        self._sessions, self._stops, self._cut = map(str, count()), count(), None
        self._attempts, self._attempted = anyio.create_memory_object_stream(100)

    def plugin(self):
        @hookimpl
        async def before_call(turn, call):
            self._live += 1
            if self._cut is not None and self._live > self._cut:
                await turn.wait(self._key)

        @hookimpl
        async def after_turn(turn, result):
            self._output = result["text"]
            for key in [*self._passed, self._key]:
                await turn.wait(key)

        @hookimpl
        def after_attempt(trace):
            self._attempts.send_nowait(trace)

        return plugin(before_call, after_turn, after_attempt)

    def durability(self):
        return Durability()

    async def run(self, agent, prompt):
        await self.kernel.load(durable(agent, name="agent"))
        self._prompt = prompt
        return await self._start()

    async def recover(self, run, *, after=None):
        if after is not None:  # a journal cannot be cut, so another run is stopped at that point
            self._cut = after
            run = await self._start()
            assert (run.output, len(run.units)) == (None, after)
        woken, self._cut = self._key, None
        self._passed += [woken] if after is None else []
        self._begin()
        await self.kernel.put(woken, True)
        recovered = await self._ended(run.id)
        assert self._live == len(recovered.units) - len(run.units), "a recorded call has run again"
        return recovered

    async def _start(self):
        self._passed, session = [], next(self._sessions)
        self._begin()
        ending = await self.kernel.run("agent", self._prompt, session=session)
        assert isinstance(ending, Waiting), ending
        return await self._ended(session)

    def _begin(self):
        self._live, self._output, self._key = 0, None, f"stops/{next(self._stops)}"

    async def _ended(self, session):
        trace = await self._attempted.receive()
        entries = {entry.id: entry for entry in trace.journal if entry.done}
        done = [(call.name, entries[call.id].error) for call in trace.calls if call.id in entries]
        return EngineRun(session, self._output, [name for name, _ in done], failed=[])


class TestConformance(DurableEngineSuite):
    @pytest.fixture
    async def engine(self, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        engine = Engine()
        async with Kernel({"url": "memory://"}, plugins=[engine.plugin()]) as engine.kernel:
            yield engine
