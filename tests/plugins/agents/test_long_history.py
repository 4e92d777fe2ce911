"""A worker that does not have a conversation in memory reads it back only as far as it must."""

import pytest

from quiesce import admin
from quiesce.drivers import Driver
from quiesce.drivers.memory import MemoryBus, MemoryLedger
from quiesce_plugins.agents.agent import _history
from tests.support import kernel_with


class Counting(MemoryLedger):
    turns_read = 0

    async def read(self, log, after=0, limit=None):
        return self._count(log, await super().read(log, after, limit))

    async def read_back(self, log, before, limit):
        return self._count(log, await super().read_back(log, before, limit))

    def _count(self, log, records):
        self.turns_read += len(records) * log.startswith("session/")
        return records


class Model:
    def __init__(self):
        self.sent, self.fails_on = [], None

    def __call__(self, request):
        self.sent.append([message.text for message in request.messages])
        if self.sent[-1][-1] == self.fails_on:
            raise ValueError("down")
        return "ok " * 20

    def kernel(self, store, budget=1000):
        functions = {"default": self, "cheap": lambda request: "SUMMARY"}
        config = {
            "models": {name: {"backend": "scripted", "function": each} for name, each in functions.items()},
            "agents": {"default": {"tools": []}},
            "plugin": {"compaction": {"budget": budget}},
        }
        return kernel_with(config=config, driver=store, worker={"retries": 0})


async def talk(kernel, numbers, session="s"):
    for number in numbers:
        await kernel.run("agent:default", f"question {number}", session=session)


async def test_another_worker_reads_back_only_to_the_last_compaction():
    model, store = Model(), Driver(ledger := Counting(), MemoryBus())
    async with model.kernel(store) as kernel:
        await talk(kernel, range(120))
    ledger.turns_read = 0
    async with model.kernel(store, budget=100_000) as kernel:
        await talk(kernel, [120])
    assert model.sent[-1] == [*model.sent[-2], "ok " * 20, "question 120"]
    assert "SUMMARY" in model.sent[-1][0] and ledger.turns_read <= 48


@pytest.mark.parametrize("later", [0, 1])
async def test_a_dead_letter_from_before_the_compaction_is_retold_as_if_all_had_been_read(monkeypatch, later):
    async def conversation():
        model, store = Model(), Driver(MemoryLedger(), MemoryBus())
        model.fails_on = "question 2"
        async with model.kernel(store) as kernel:
            await talk(kernel, range(60))
        model.fails_on = None
        async with model.kernel(store, budget=100_000) as kernel:
            await talk(kernel, range(60, 60 + later))
            await admin.retry_dead_letter(kernel, (await admin.dead_letters(kernel))[0].id)
            await kernel.idle()
        return model.sent[-1]

    in_pages = await conversation()
    monkeypatch.setattr(_history, "_FIRST_PAGE", 1000)
    assert in_pages == await conversation() and in_pages.count("question 2") == 1


async def test_the_cache_is_bounded_by_bytes_and_not_by_sessions(monkeypatch):
    async def turns_read(sessions):
        async with Model().kernel(Driver(ledger := Counting(), MemoryBus()), budget=100_000) as kernel:
            for number in range(4):
                ledger.turns_read = 0
                for session in range(sessions):
                    await talk(kernel, [number], f"s{session}")
        return ledger.turns_read / sessions

    assert await turns_read(260) == 2  # the new one, and the oldest, in case it has expired
    monkeypatch.setattr("quiesce.shared.recent._CACHED_BYTES", 5000)
    assert await turns_read(10) == 3
