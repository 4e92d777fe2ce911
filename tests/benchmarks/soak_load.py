"""The steady work of `soak.py`, and the check that all of it was done."""

import asyncio
import itertools
import time
from collections import Counter, deque
from contextlib import asynccontextmanager
from pathlib import Path

from quiesce import Kernel, admin

SOURCE = Path(__file__).with_name("soak_plugin.py").read_text()
KINDS = ("write", "agent", "write", "agent", "wait")
GROUPS = 21
PARKED = 3


@asynccontextmanager
async def open_load(database, retention, *, expiring):
    """One worker, and a client with its own connections, so that notices pass through the bus's file."""
    (plugin := database.with_name("soaked.py")).write_text(SOURCE)
    url, seen = f"sqlite:///{database}", Counter()
    config = {
        "url": url,
        "worker": {"retention": retention},
        "models": {"default": {"backend": "scripted", "steps": [{"calls": [{"name": "effect"}]}]}},
        "triggers": [{"subject": "soak.agent", "session": "agent-{data.number}"}],
    }
    if expiring:
        config["retention"] = {"sessions": retention, "turns": retention}
    async with (
        Kernel(config, plugins=[plugin], services={Counter: seen}) as worker,
        Kernel({"url": url}, role="client") as client,
    ):
        yield Load(worker, client, plugin, seen, (*KINDS, "family") if expiring else KINDS)


class Load:
    def __init__(self, worker, client, plugin, seen, kinds):
        self._worker, self._client, self._plugin, self._seen = worker, client, plugin, seen
        self._kinds, self._parked = itertools.cycle(kinds), deque()
        self.sent, self.reloads = Counter(), 0

    async def run(self, turns, rate):
        """Start turns at a fixed rate, reload once a second, and return when the worker is idle."""
        started = time.monotonic()
        for at in range(turns):
            await asyncio.sleep(started + at / rate - time.monotonic())
            await self._emit(next(self._kinds))
            if self.sent.total() % rate == 0:
                self.reloads += 1
                self._plugin.write_text(SOURCE.replace("VERSION = 0", f"VERSION = {self.reloads}"))
                await self._worker.reload(self._plugin.stem)
        await self._worker.idle()

    async def _emit(self, kind):
        number = self.sent.total()
        self.sent[kind] += 1
        await self._client.emit(f"soak.{kind}", {"number": number, "group": number % GROUPS}, id=f"event-{number}")
        if kind == "wait":
            self._parked.append(number)
            await self._answer(leaving=PARKED)

    async def _answer(self, leaving):
        while len(self._parked) > leaving:
            await self._client.put(f"answers/{self._parked.popleft()}", True)

    async def finish(self):
        """End the waits, and return what is not as it should be."""
        await self._answer(leaving=0)
        if self.sent["family"]:
            await self._worker.run(f"{self._plugin.stem}.stop_timer")
        await self._worker.idle()
        turns = self.sent.total()
        counts = {
            "effects made": (self._seen["effects"], turns),
            "effects committed": (await self._client.get("effects"), turns),
            "writes committed": (sum((await self._client.scan("groups")).values()), self.sent["write"]),
            "unfinished turns": (await admin.backlog(self._client), 0),
            "dead letters": (len(await admin.dead_letters(self._client)), 0),
        }
        problems = [f"{found} {name}, and not {due}" for name, (found, due) in counts.items() if found != due]
        if self._seen["versions"] < self.reloads // 2:
            problems.append(f"only {self._seen['versions']} of {self.reloads} versions of the plugin ran")
        return problems
