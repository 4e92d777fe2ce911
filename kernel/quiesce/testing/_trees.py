"""Generated handlers: random trees of asyncio's and anyio's constructs, over calls, effects, ids, reads and waits.

A tree is plain data, so it can be a turn's event. `play` runs one, and reports all that its code sees to a `Witness`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from random import Random
from types import SimpleNamespace
from typing import Any

import anyio
import msgspec

from .. import CallError, Event, Turn, TurnRecord, handler, tool
from ._far_away import far_away
from ._witness import Sights, Witness

_LEAVES = {
    "call": 5, "once": 5, "idempotent": 2, "failing": 1, "id": 3, "now": 1, "read": 3, "scan": 1, "write": 2,
    "tally": 2, "wait": 3, "sleep": 2, "nap": 3, "poll": 1, "child": 1, "send": 1, "version": 1,
}  # fmt: skip
_FORKS = {
    "in_turn": 4, "gather": 4, "task_group": 2, "anyio_group": 2, "loose": 2, "race": 3, "wait_all": 1,
    "as_completed": 2, "semaphore": 2, "queue": 2, "timeout": 2, "wait_for": 2, "move_on": 1, "fail_after": 1,
    "cancelled": 2, "first_error": 1, "shield": 1, "tool": 2,
}  # fmt: skip
_WRAPPERS = ("timeout", "wait_for", "move_on", "fail_after", "shield", "tool")  # which have one child
_LONG_JOURNAL = 40
FAR = "far"  # in a turn's context, it has the code run as an isolated plugin's does
RUN = "tree.run"  # the kind of log entry that names a run which the turn's commit rests on


class Node(msgspec.Struct, array_like=True):
    kind: str
    name: str
    ticks: int  # a length of time, or a choice
    children: list["Node"] = []

    def __str__(self) -> str:
        inside = "".join(f"\n{child}".replace("\n", "\n  ") for child in self.children)
        return f"{self.name}: {self.kind} {self.ticks}{inside}"


def tree_of(seed: int) -> Node:
    random = Random(seed)
    return _grow(random, random.choice([2, 2, 2, 3, 3, 4, 5, 8]))


def as_plugin() -> object:
    return SimpleNamespace(**{**globals(), "__name__": "trees"})


def runs_in(record: TurnRecord) -> list[str]:
    return [entry.data for entry in record.log if entry.kind == RUN]


def _grow(random: Random, size: int) -> Node:
    """A tree with about `size` leaves, and an effect or a wait at its end. One in five has a long journal first."""
    names = iter(range(10**6))

    def node(kind: str, children: list[Node]) -> Node:
        return Node(kind, f"n{next(names)}", random.randrange(6), children)

    def branch(leaves: int) -> Node:
        if leaves == 1 and random.random() < 0.8:
            return node(random.choices([*_LEAVES], [*_LEAVES.values()])[0], [])
        kind = random.choices([*_FORKS], [*_FORKS.values()])[0]
        if kind in _WRAPPERS or leaves == 1:
            return node(kind, [branch(leaves)])
        cuts = sorted(random.sample(range(1, leaves), min(leaves - 1, random.randint(1, 2))))
        return node(kind, [branch(end - start) for start, end in zip([0, *cuts], [*cuts, leaves], strict=True)])

    steps = [branch(size), node(random.choice(["once", "sleep"]), [])]
    if random.random() < 0.2:
        steps.insert(0, node("long", []))
    return node("in_turn", steps)


async def play(turn: Turn, witness: Witness, tree: Node) -> str:
    """Returns the name of this run, for `Witness.note_committed`."""
    if not turn.context.get(FAR):
        return await _play(turn, witness, tree)
    name: str = await far_away(turn, lambda far: _play(far, witness, tree), witness.random, witness.tick)
    return name


async def _play(turn: Turn, witness: Witness, tree: Node) -> str:
    sights = witness.begin(turn, turn.context.get("seen", []))
    await _Player(turn, witness, sights).play(tree)
    witness.note_finished(sights)
    return sights.name


@tool(name="tree_call", effect="none")
async def look_up(witness: Witness, fails: bool = False) -> int:
    """Its result and its length differ each time, so only the journal can repeat them."""
    await asyncio.sleep(witness.random.randrange(4) * witness.tick)
    if fails:
        raise CallError(f"failure {witness.new_number()}")
    return witness.new_number()


@tool(name="tree_once")
@tool(name="tree_idempotent", effect="idempotent")
async def act(turn: Turn, witness: Witness, reference: str = "") -> int:
    witness.note_effect(turn)
    return await look_up(witness)


@tool(name="tree_tally", effect="none")
async def tally(turn: Turn, witness: Witness, key: str) -> int:
    seen: int = await turn.state.get(key, 0)
    await look_up(witness)
    turn.state.put(key, seen + 1)
    return seen


@tool(name="tree_tool", effect="none")
async def play_inside(turn: Turn, witness: Witness, tree: Node) -> str:
    return await play(turn, witness, tree)


@handler(name="tree_child")
async def child(witness: Witness) -> int:
    return await look_up(witness)


@handler(name="tree")
async def play_event(turn: Turn, event: Event, witness: Witness) -> None:
    run = await play(turn, witness, event.data_as(Node))
    turn.log(RUN, run)


@contextmanager
def _own_cancel_first(scope: anyio.CancelScope) -> Iterator[None]:
    """If a scope and an `asyncio.timeout` inside it both run out, neither takes the cancel for its own."""
    try:
        yield
    except asyncio.CancelledError as cancel:
        if scope.cancel_called and not cancel.args:
            cancel.args = ("Cancelled via cancel scope ",)
        raise


def _take_error(task: asyncio.Task[None]) -> None:
    """A shielded task may outlive its turn, and then fails with nobody to await it."""
    if not task.cancelled():
        task.exception()


class _Player:
    def __init__(self, turn: Turn, witness: Witness, sights: Sights) -> None:
        self._turn = turn
        self._witness = witness
        self._sights = sights
        self._step = turn.context.get("step", "").partition("tree_")[0]  # if one turn plays several trees

    async def play(self, node: Node) -> None:
        seen = await getattr(self, f"_{node.kind}")(node)
        self._sights.add(node.name, seen)

    def _seconds(self, node: Node) -> float:
        return (node.ticks + 0.5) * self._witness.tick

    def _time_left(self, node: Node) -> float:
        """Now and then the process has stalled since it worked out the deadline."""
        if self._witness.random.random() < 0.1:
            return -self._witness.tick
        return self._seconds(node)

    def _key(self, name: str) -> str:
        return f"trees/{self._turn.id}/{self._step}{name}"

    async def _outcome(self, tool: str, node: Node, **args: Any) -> Any:
        turn = self._turn.with_context(seen=self._sights.so_far(), step=f"{self._step}{tool} {node.name}")
        try:
            return await turn.call(tool, args)
        except CallError as error:
            return str(error)

    # Leaves. Calls have no arguments that tell them apart, so that the kernel must.

    async def _call(self, node: Node) -> Any:
        return await self._outcome("tree_call", node)

    async def _failing(self, node: Node) -> Any:
        return await self._outcome("tree_call", node, fails=True)

    async def _once(self, node: Node) -> Any:
        if node.ticks % 3:
            return await self._outcome("tree_once", node)
        return await self._outcome("tree_once", node, reference=self._turn.new_id())

    async def _idempotent(self, node: Node) -> Any:
        return await self._outcome("tree_idempotent", node)

    async def _tally(self, node: Node) -> Any:
        return await self._outcome("tree_tally", node, key=self._key("tally"))

    async def _tool(self, node: Node) -> Any:
        return await self._outcome("tree_tool", node, tree=node.children[0])

    async def _id(self, node: Node) -> str:
        return self._turn.new_id()

    async def _now(self, node: Node) -> float:
        return self._turn.now()

    async def _long(self, node: Node) -> None:
        for _ in range(_LONG_JOURNAL):
            self._turn.now()

    async def _version(self, node: Node) -> int:
        self._witness.expect(
            self._turn.version(node.name) == 1, f"{self._sights.code} took the old version at {node.name}"
        )
        return 1

    async def _read(self, node: Node) -> Any:
        if node.ticks % 2:
            return await self._turn.state.get(self._key("tally"))
        self._witness.set_later(self._key("changing"), self._seconds(node), times=2)
        return await self._turn.state.get(self._key("changing"))

    async def _scan(self, node: Node) -> Any:
        return [*(await self._turn.state.scan(self._key("written"))).values()]

    async def _write(self, node: Node) -> None:
        self._turn.state.put(self._key(f"written/{node.name}"), node.ticks)

    async def _nap(self, node: Node) -> None:
        await asyncio.sleep(self._seconds(node))

    async def _sleep(self, node: Node) -> None:
        before = self._sights.so_far()
        await self._turn.sleep(self._seconds(node))
        self._witness.bind(before)

    async def _wait(self, node: Node) -> Any:
        key = self._key(node.name)
        before = self._sights.so_far()
        self._witness.set_later(key, self._seconds(node))
        try:
            return await self._turn.wait(key, timeout=None if node.ticks % 2 else 2 * self._witness.tick)
        except TimeoutError:
            self._witness.bind(before)
            return "late"

    async def _poll(self, node: Node) -> Any:
        self._witness.set_later(self._key(node.name), self._seconds(node))
        looks = 0
        while not (value := await self._turn.state.get(self._key(node.name))):
            looks += 1
            await self._turn.sleep(self._witness.pause_of_polls)
        return looks, value

    async def _send(self, node: Node) -> str:
        before = self._sights.so_far()
        id = await self._turn.send("tree.notice")
        self._witness.bind(before)
        return id

    async def _child(self, node: Node) -> Any:
        key = self._key(node.name)
        before = self._sights.so_far()
        await self._turn.send("tree.child", handler="tree_child", reply_key=key)
        self._witness.bind(before)
        return (await self._turn.wait(key)).get("result")

    # Forks

    async def _in_turn(self, node: Node) -> None:
        for each in node.children:
            await self.play(each)

    async def _gather(self, node: Node) -> None:
        await asyncio.gather(*map(self.play, node.children))

    async def _task_group(self, node: Node) -> None:
        async with asyncio.TaskGroup() as tasks:
            for each in node.children:
                tasks.create_task(self.play(each))

    async def _anyio_group(self, node: Node) -> None:
        async with anyio.create_task_group() as tasks:
            for each in node.children:
                tasks.start_soon(self.play, each)

    async def _named(self, node: Node) -> str:
        await self.play(node)
        return node.name

    async def _with_tasks(self, nodes: list[Node], use: Callable[[list[asyncio.Task[str]]], Awaitable[Any]]) -> Any:
        tasks = [asyncio.create_task(self._named(each)) for each in nodes]
        try:
            return await use(tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _loose(self, node: Node) -> None:
        async def use(tasks: list[asyncio.Task[str]]) -> None:
            await self.play(node.children[0])
            for task in tasks:
                await task

        await self._with_tasks(node.children[1:], use)

    async def _race(self, node: Node) -> Any:
        async def use(tasks: list[asyncio.Task[str]]) -> list[str]:
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            winners = [task.result() for task in done]
            if pending and node.ticks % 2:
                await asyncio.wait(pending)
            return winners

        return await self._with_tasks(node.children, use)

    async def _wait_all(self, node: Node) -> Any:
        async def use(tasks: list[asyncio.Task[str]]) -> list[str]:
            done, _ = await asyncio.wait(tasks, timeout=self._seconds(node) if node.ticks % 2 else None)
            return [task.result() for task in done]

        return await self._with_tasks(node.children, use)

    async def _as_completed(self, node: Node) -> list[str]:
        slots = asyncio.Semaphore(1 + node.ticks % 3)
        started: list[asyncio.Task[Any] | None] = []

        async def limited(each: Node) -> str:
            started.append(asyncio.current_task())
            async with slots:
                return await self._named(each)

        work = map(limited, node.children)
        try:
            return [await one for one in asyncio.as_completed([*work] if node.ticks % 2 else work)]
        finally:
            for task in filter(None, started):
                task.cancel()

    async def _semaphore(self, node: Node) -> None:
        slots = (asyncio.Lock(), anyio.Semaphore(1), asyncio.Semaphore(2))[node.ticks % 3]

        async def limited(each: Node) -> None:
            async with slots:
                await self.play(each)

        await asyncio.gather(*map(limited, node.children))

    async def _queue(self, node: Node) -> list[str]:
        queue: asyncio.Queue[str] = asyncio.Queue(1)

        async def produce(each: Node) -> None:
            await queue.put(await self._named(each))

        async with asyncio.TaskGroup() as tasks:
            for each in node.children:
                tasks.create_task(produce(each))
            return [f"{await queue.get()} {self._turn.new_id()}" for _ in node.children]

    async def _timeout(self, node: Node) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._time_left(node)):
                await self.play(node.children[0])
                return True
        return False

    async def _wait_for(self, node: Node) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.play(node.children[0]), self._seconds(node))
            return True
        return False

    async def _move_on(self, node: Node) -> bool:
        with anyio.move_on_after(self._time_left(node)) as scope, _own_cancel_first(scope):
            await self.play(node.children[0])
        return scope.cancelled_caught

    async def _fail_after(self, node: Node) -> bool:
        with suppress(TimeoutError), anyio.fail_after(self._time_left(node)) as scope, _own_cancel_first(scope):
            await self.play(node.children[0])
            return True
        return False

    async def _cancelled(self, node: Node) -> None:
        async with anyio.create_task_group() as tasks:
            for each in node.children[1:]:
                tasks.start_soon(self.play, each)
            await self.play(node.children[0])
            tasks.cancel_scope.cancel()

    async def _first_error(self, node: Node) -> list[str]:
        async def fail(each: Node) -> None:
            raise LookupError(await self._named(each))

        async def run_all() -> list[str]:
            try:
                async with asyncio.TaskGroup() as tasks:
                    for each in node.children:
                        tasks.create_task(fail(each))
            except ExceptionGroup as group:
                return [str(error) for error in group.exceptions]
            return []

        return await asyncio.create_task(run_all())  # before Python 3.13 the group leaves its task marked as cancelled

    async def _shield(self, node: Node) -> None:
        task = asyncio.create_task(self.play(node.children[0]))
        task.add_done_callback(_take_error)
        await asyncio.shield(task)
