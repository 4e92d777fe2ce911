"""No more calls run than a limit allows, none is held while a permit is free, and a budget is a ceiling."""

import asyncio
from collections.abc import Mapping
from random import Random
from typing import Any

import anyio

from quiesce import Kernel, Tool, Turn, TurnRecord

from .._application import action
from ._jobs import Doing, Part, Program, operation

_LOOK = 0.25
_TO_HAND_ON = 1.0  # seconds, for a permit that is free
_TO_TAKE_BACK = 30.0  # from a worker that died, or from a turn that was called and has ended
_DEADLOCKED = 120.0
_BUDGET = 3


class Limits(Part):
    needs = ("shared-limits",)

    def __init__(self) -> None:
        self._running: list[tuple[str, Kernel]] = []  # each tool, and where
        self._starts = 0
        self._last_stop = -_TO_TAKE_BACK

    def configure(self, config: dict[str, Any], chance: Random) -> None:
        self._most = chance.randint(1, 2)
        limits: list[dict[str, Any]] = [{"name": "sends", "tool": "mail_send", "concurrency": self._most}]
        if chance.random() < 0.7:
            limits.append({"name": chance.choice(["all", "whole"]), "tool": "mail_*", "concurrency": 2})
        if chance.random() < 0.3:
            limits.append({"name": "each", "tool": "mail_*", "concurrency": 2, "key": "scope"})
        if chance.random() < 0.3:
            limits.append({"name": "rate", "tool": "act_again", "rate": 5, "per": 2})
        config["limits"] = limits
        self._digest_effect: Any = chance.choice(["none", "once"])  # a "once" call keeps its permit while it waits

    def mounts(self, program: Program) -> list[Any]:
        async def digest(turn: Turn, args: Mapping[str, Any]) -> None:
            await anyio.sleep(0.02)
            await turn.call("mail_send", args)

        return [
            Tool("mail_send", self._send, effect="idempotent"),
            Tool("mail_digest", digest, effect=self._digest_effect),
        ]

    async def _send(self, turn: Turn, args: Mapping[str, Any]) -> None:
        running = "mail_send", turn.mounts.services(Kernel)["Kernel"]
        self._running.append(running)
        self._starts += 1
        if len(self._running) > self._most and not self.story.stalled:
            self.story.fail("limited", f"{len(self._running)} calls ran at once, under a limit of {self._most}")
        try:
            await self.jobs.act(turn, args)
        finally:
            self._running.remove(running)

    @operation(3)
    async def mail(self, doing: Doing) -> None:
        tools = doing.chance.choices(["mail_send", "mail_digest", "mail_digest"], k=doing.chance.choice([1, 3]))
        calls = [doing.turn.call(tool, {**doing.args, "part": part}) for part, tool in enumerate(tools)]
        await asyncio.gather(*calls, return_exceptions=True)

    @operation(2)
    async def numbered_mail(self, doing: Doing) -> None:
        """Its arguments come from a key that others change."""
        number = await doing.turn.state.get("mails", 0)
        await doing.turn.call("mail_send", {**doing.args, "number": number})
        doing.turn.state.add("mails")

    @action(0.7)
    async def rush(self, chance: Random, target: str) -> None:
        """More calls than any limit admits, and time for their queue to move."""
        name = chance.choice(["mail", "numbered_mail"])
        for _ in range(8):
            await self.jobs.send(self.jobs.new_job(chance, [name]))
        await self.story.rest()

    def turn_ended(self, session: str, record: TurnRecord) -> None:
        if record.status != "committed":
            self._last_stop = self.story.time_awake

    async def begin(self) -> None:
        self.story.tasks.start_soon(self._watch)

    async def _watch(self) -> None:
        """Every limit on mail has room whenever no mail is being sent, so a turn that one holds must soon go on."""
        story = self.story
        idle = 0.0
        stuck = 0.0  # this counts busy time too, since a call that waits in place keeps its worker busy
        removed = 0
        while True:
            starts = self._starts
            await anyio.sleep(_LOOK)
            held = self._held()
            if removed != len(story.audit.removed):
                removed = len(story.audit.removed)
                self._last_stop = story.time_awake
            idle += _LOOK
            stuck += _LOOK
            if not held or self._running or starts != self._starts:
                idle = 0
                stuck = 0
            if story.is_busy:
                idle = 0
            if stuck > _DEADLOCKED:
                story.fail("permits", f'session "{held[0]}" has been held for {stuck:g} s, and no mail has been sent')
            is_calm = self.is_calm and story.time_awake > self._last_stop + _TO_TAKE_BACK
            if idle > (_TO_HAND_ON if is_calm else _TO_TAKE_BACK):
                story.fail("permits", f'session "{held[0]}" has been held for {idle:g} s, with no permit in use')

    def _held(self) -> list[str]:
        waits = self.story.audit.waits.items()
        return [name for name, each in waits if any(wait.kind == "limit" and wait.about != "rate" for wait in each)]


class Budgets(Part):
    needs = ("budgets",)

    def __init__(self) -> None:
        self._paid: dict[str, set[str]] = {}  # by the job at the root of a family

    def configure(self, config: dict[str, Any], chance: Random) -> None:
        config["budgets"] = {"turn": {"money": float(_BUDGET)}}

    def mounts(self, program: Program) -> list[Any]:
        return [Tool("pay", self._pay, meta={"price": 1.0})]

    async def _pay(self, turn: Turn, args: Mapping[str, Any]) -> None:
        root = args["label"].partition("/")[0].partition(".")[0]
        paid = self._paid.setdefault(root, set())
        paid.add(args["label"])
        if len(paid) > _BUDGET + 1:  # the call that crosses the line still runs
            self.story.fail("budgets", f"job {root} has spent ${len(paid)}, under a budget of ${_BUDGET}")
        await self.jobs.act(turn, args)

    @operation(1.5)
    async def pay(self, doing: Doing) -> None:
        labels = [f"{doing.label}/{number}" for number in range(doing.chance.choice([1, 2, 6]))]
        await asyncio.gather(*(doing.turn.call("pay", {"label": label}) for label in labels), return_exceptions=True)

    def excuses(self, session: str | None, error: str) -> bool:
        return "budget" in error
