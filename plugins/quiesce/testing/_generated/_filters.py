"""Events that reach their session through a batch, or past a rule that a model judges. Each arrives once."""

from collections import Counter
from contextlib import suppress
from random import Random
from typing import Any

from quiesce import Denied, Event, Handler, InvalidInput, Turn, TurnRecord, admin, hookimpl
from quiesce.contracts.control import JUDGE

from .._application import action
from ._jobs import SCOPES, Doing, Part, Program, operation

FREE = {"input": 0, "output": 0}
_DENIED = "a guard says no"


class _Filtered(Part):
    subject: str
    is_scoped = True

    def __init__(self) -> None:
        self.sent: list[dict[str, Any]] = []
        self.arrived = Counter[int | str]()
        self.excused: set[int] = set()

    def add_trigger(self, config: dict[str, Any], **filters: Any) -> None:
        names = {"session": self.subject + "-{data.scope}"}
        if self.is_scoped:
            names["scope"] = "{data.scope}"
        config.setdefault("triggers", []).append({"subject": self.subject, "handler": self.subject, **names, **filters})

    def mounts(self, program: Program) -> list[Any]:
        async def receive(turn: Turn, event: Event) -> None:
            pass

        return [Handler(self.subject, receive)]

    async def emit(self, chance: Random) -> None:
        scope = chance.choice(SCOPES)
        data = {"number": len(self.sent), "scope": scope, "word": self.jobs.words[scope]}
        self.sent.append(data)
        self.story.tell(f'event {data["number"]} arrives on "{self.subject}", for {scope}')
        shown = data if self.is_scoped else {**data, "word": ""}  # nothing would say whose it is
        await self.story.kernel.emit(self.subject, shown)

    def note_arrival(self, data: dict[str, Any]) -> None:
        self.arrived[data["number"]] += 1

    async def check(self) -> None:
        for data in self.sent if self.story.finished else ():
            times = self.arrived[data["number"]]
            may_be_lost = data["word"] != self.jobs.words[data["scope"]] or data["number"] in self.excused
            if times > 1 or not (times or may_be_lost):
                self.story.fail("filters", f'event {data["number"]} on "{self.subject}" has arrived {times} times')


class Batches(_Filtered):
    needs = ("triggers", "timers", "expressions")
    subject = "batched"

    def configure(self, config: dict[str, Any], chance: Random) -> None:
        self.is_scoped = chance.random() < 0.5
        self.add_trigger(config, batch={"size": chance.choice([2, 5]), "seconds": chance.choice([1, 60])})

    @operation(2)
    async def report(self, doing: Doing) -> None:
        """An event of the job's scope, which a batch may hold among those of others."""
        doing.turn.emit(self.subject, {"number": doing.label, "scope": doing.job.scope, "word": doing.job.word})

    @action(4)
    async def add_to_a_batch(self, chance: Random, target: str) -> None:
        await self.emit(chance)

    def turn_ended(self, session: str, record: TurnRecord) -> None:
        for event in record.event.data if record.handler == self.subject else ():
            self.note_arrival(event["data"])


class Rules(_Filtered):
    needs = ("triggers", "timers", "expressions", "models", "scripted")
    subject = "judged"

    def __init__(self) -> None:
        super().__init__()
        self._denials = 0
        self._denied: set[str] = set()  # turns

    def configure(self, config: dict[str, Any], chance: Random) -> None:
        self.add_trigger(config, rule="It matters")
        judge = {"backend": "scripted", "function": lambda request: '{"holds": [1]}', "latency": 0.05, "price": FREE}
        config.setdefault("models", {})["classifier"] = judge

    def mounts(self, program: Program) -> list[Any]:
        @hookimpl
        def before_turn(turn: Turn, event: Event) -> None:
            if turn.handler == JUDGE and event.subject != "undo" and self._denials:
                self._denials -= 1
                self._denied.add(turn.id)
                self.excused.add(event.data["event"]["data"]["number"])
                self.story.tell(f'a guard denies the turn of session "{turn.session}"')
            if turn.id in self._denied:
                raise Denied(_DENIED)

        return [*super().mounts(program), before_turn]

    @action(4)
    async def ask_a_judge(self, chance: Random, target: str) -> None:
        await self.emit(chance)

    @action(0.3)
    async def deny_a_judge(self, chance: Random, target: str) -> None:
        self._denials += 1

    @action(0.5)
    async def discard_dead_letters(self, chance: Random, target: str) -> None:
        for letter in await admin.dead_letters(self.story.kernel):
            self.story.tell(f'the dead letter of session "{letter.session}" is discarded')
            with suppress(InvalidInput):  # retention was quicker
                await admin.discard_dead_letter(self.story.kernel, letter.id)

    async def finish(self) -> None:
        """The events behind a dead letter may wait for what becomes of it."""
        await self.discard_dead_letters(Random(), "")

    def excuses(self, session: str | None, error: str) -> bool:
        return _DENIED in error

    def turn_ended(self, session: str, record: TurnRecord) -> None:
        if record.handler == self.subject:
            self.note_arrival(record.event.data)
