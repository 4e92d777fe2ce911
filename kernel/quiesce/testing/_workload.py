"""The plugin that a simulation runs. Each job is a list of operations, and each operation reports to a probe."""

import asyncio
import contextvars
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import anyio
import msgspec

from .. import Call, Denied, Event, InvalidInput, Kernel, OutcomeUnknown, Turn, handler, hookimpl, on, tool

Operation = Literal[
    "increment", "copy", "add", "sum", "parallel", "once", "idempotent", "wait", "child", "chain", "secret", "version",
    "flaky", "fail", "mixed", "timeout", "hot", "shared", "odd", "overflow", "limited", "undo", "sleep",
]  # fmt: skip
KEYS = ("n/a", "n/b")
HOT = "hot/counter"
LIMIT_AT_ONCE = 1
_ODD = (-(10**4299), msgspec.Raw(b"{"))


class Job(msgspec.Struct, frozen=True):
    id: str
    session: str
    operations: list[tuple[Operation, str]]  # each with a key that it may use
    pauses: bool = True


@dataclass(eq=False)
class Version:
    """A resource of one version of the plugin that is loaded and unloaded."""

    open: bool = True
    ticking: bool = False


@dataclass
class Probe:
    """The world outside the ledger: it sees what really ran, and decides when a paused call goes on."""

    pausing: bool = True
    paused: list[anyio.Event] = field(default_factory=list)
    attempts: list[set[tuple[int, Version | None]]] = field(default_factory=list)  # the generations that each saw
    runs: Counter[str] = field(default_factory=Counter)  # attempts, by job
    in_flight: Counter[int] = field(default_factory=Counter)  # calls, by attempt
    effect_keys: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # at each start
    results: defaultdict[str, set[Any]] = field(default_factory=lambda: defaultdict(set))  # of each effect
    hooked: set[str] = field(default_factory=set)
    ungated: list[str] = field(default_factory=list)
    flaked: set[str] = field(default_factory=set)
    versions: list[Version] = field(default_factory=list)
    used_closed: int = 0
    scarce: list[Kernel] = field(default_factory=list)  # the worker of each limited call that is running
    overlaps: list[list[Kernel]] = field(default_factory=list)  # those whose limited calls ran at once
    undone: list[str] = field(default_factory=list)  # the operations whose undo calls ran, in that order
    broken: bool = False  # whether the next load fails

    async def pause(self, turn: Turn) -> None:
        if self.pausing and turn.context["pauses"]:
            self.paused.append(go := anyio.Event())
            try:
                await go.wait()
            finally:
                self.paused.remove(go)

    @contextmanager
    def calling(self, turn: Turn) -> Iterator[None]:
        if turn.idempotency_key not in self.hooked:
            self.ungated.append("a tool ran that no hook had seen")
        self.in_flight[turn.context["attempt"]] += 1
        try:
            yield
        finally:
            self.in_flight[turn.context["attempt"]] -= 1


@hookimpl
def before_call(call: Call, probe: Probe) -> None:
    probe.hooked.add(call.id)
    if call.name == "secret":
        raise RuntimeError("this guard has a bug")


@tool(effect="none")
async def secret(probe: Probe) -> None:
    probe.ungated.append("a tool ran although its guard raised")


@tool(effect="none")
async def program(turn: Turn, probe: Probe, name: str, args: dict[str, str]) -> Any:
    with probe.calling(turn):
        await probe.pause(turn)
        return await turn.call(name, args)


@tool(effect="none")
async def bump(turn: Turn, probe: Probe, key: str) -> int:
    with probe.calling(turn):
        seen: int = await turn.state.get(key, 0)
        await probe.pause(turn)
        turn.state.put(key, seen + 1)
        return seen


@tool(name="once")
@tool(name="idempotent", effect="idempotent")
async def effect(turn: Turn, probe: Probe, label: str) -> str:
    with probe.calling(turn):
        probe.effect_keys[label].append(turn.idempotency_key)
        await probe.pause(turn)
        return "done"


@tool(effect="idempotent")
async def scarce(turn: Turn, probe: Probe, kernel: Kernel, label: str) -> None:
    with probe.calling(turn):
        probe.scarce.append(kernel)
        probe.overlaps += [[*probe.scarce]] if len(probe.scarce) > LIMIT_AT_ONCE else []
        try:
            await anyio.sleep(0.01)
            await probe.pause(turn)
        finally:
            probe.scarce.remove(kernel)


@tool
async def reverse(probe: Probe, label: str) -> None:
    probe.undone.append(label)


@tool(effect="none")
async def flaky(turn: Turn, probe: Probe) -> None:
    with probe.calling(turn):
        if turn.id not in probe.flaked:
            probe.flaked.add(turn.id)
            raise ConnectionError("only the first time")


@on("job", session="{data.session}")
async def work(turn: Turn, event: Event, probe: Probe) -> list[Any]:
    job, attempt = event.data_as(Job), len(probe.attempts)
    probe.attempts.append(set())
    probe.runs[job.id] += 1
    turn = turn.with_context(attempt=attempt, pauses=job.pauses)
    turn.state.put(f"marks/{job.id}", attempt)
    turn.emit("done", job.id)
    results = []
    for index, (operation, key) in enumerate(job.operations):
        label = f"{job.id}/{index}/{operation}"
        turn.log("call", label)
        try:
            results.append(await _perform(turn, probe, operation, key, label))
        finally:
            turn.log("result", label)
    return results


async def _perform(turn: Turn, probe: Probe, operation: Operation, key: str, label: str) -> Any:
    """Returns what the operation read. `_reference.apply` says what each should do."""
    match operation:
        case "increment" | "copy":
            seen = await turn.state.get(key, 0)
            await probe.pause(turn)
            turn.state.put(key if operation == "increment" else other_than(key), seen + 1)
            return seen
        case "add":
            turn.state.add(key, 1)
        case "sum":
            total = sum((await turn.state.scan("n")).values())
            await probe.pause(turn)
            return total
        case "parallel":
            return sorted(await asyncio.gather(*(turn.call("bump", {"key": key}) for _ in range(2))))
        case "once" | "idempotent":
            await _call_effect(turn, probe, label, operation, {"label": label})
        case "mixed":
            nested = _call_effect(turn, probe, label, "program", {"name": "once", "args": {"label": label}})
            return (await asyncio.gather(turn.call("bump", {"key": key}), nested, turn.wait(f"answers/{label}")))[0]
        case "limited":  # each in a context of its own, so that `frugal` does not count the looks of one that is held
            calls = (turn.call("scarce", {"label": f"{label}/{number}"}) for number in range(2))
            await asyncio.gather(*(asyncio.create_task(call, context=contextvars.Context()) for call in calls))
        case "undo":
            turn.undo("reverse", {"label": label})
            await _call_effect(turn, probe, label, "once", {"label": label})
        case "sleep":
            await turn.sleep(0.3)
        case "wait":
            await turn.wait(f"answers/{label}")
        case "timeout":
            with suppress(TimeoutError):
                return await turn.wait("never", timeout=0.3)
        case "shared":
            await turn.wait(shared_key(label))
        case "hot":
            await turn.state.get(HOT)
            await anyio.sleep(0.05)
        case "odd":
            for value in _ODD:
                with suppress(InvalidInput):
                    turn.emit("odd", value)
        case "overflow":
            turn.state.put("odd/sum", 10**400)
            turn.state.add("odd/sum", 1.5)
        case "child":
            await turn.send("child", label, handler="child", reply_key=f"replies/{label}")
            await turn.wait(f"replies/{label}")
        case "chain":
            turn.emit("chain")
        case "secret":
            with suppress(Denied):
                await turn.call("secret")
            with suppress(Denied):
                await turn.call("program", {"name": "secret", "args": {}})
        case "version":
            _use_version(turn, probe)
            await probe.pause(turn)
            _use_version(turn, probe)
        case "flaky":
            await turn.call("flaky")
        case "fail":
            raise ValueError("this job always fails")
    return None


async def _call_effect(turn: Turn, probe: Probe, label: str, name: str, args: dict[str, Any]) -> None:
    try:
        probe.results[label].add(await turn.call(name, args))
    except OutcomeUnknown:
        probe.results[label].add("unknown")


def shared_key(label: str) -> str:
    """Jobs that follow each other wait for the same key."""
    return f"answers/shared/{int(label.removeprefix('job-').partition('/')[0]) // 64}"


def other_than(key: str) -> str:
    return KEYS[key == KEYS[0]]


def _use_version(turn: Turn, probe: Probe) -> None:
    version = turn.mounts.services(Version).get("version")
    probe.attempts[turn.context["attempt"]].add((turn.mounts.number, version))
    probe.used_closed += bool(version and not version.open)


@handler(name="child")
async def child(turn: Turn, event: Event) -> None:
    await turn.wait(f"answers/{event.data}")


@on("job", session="audit")
async def audit() -> None:
    """A second trigger on the same events."""


@on("chain", session="chain")
async def chain(turn: Turn) -> None:
    turn.emit("chain")
