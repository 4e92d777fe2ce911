"""What can be found out about a plugin with no test code. No tool with an effect runs."""

import asyncio
import dataclasses
import re
import sys
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from random import Random
from typing import Any, Literal, NamedTuple

import anyio
import msgspec

from .. import Config, Event, InvalidInput, Kernel, PluginError, Tool, Trigger, Turn, admin
from .._kernel import core_of
from .._loader import _source
from .._storage._ledger import Batch
from .._storage._waking import background
from .._triggers._router import deliver
from .._values import _json
from .._values._config import kernel_keys
from .._values._records import EVENTS, INBOX
from .._values._stacks import stack_of
from ..admin import with_whole_errors
from ._data_reads import unknown_fields
from ._guessing import clues_for, own_functions
from ._inside import IN_PROCESS, brought_in
from ._names import trigger_problems, unknown_names
from ._samples import Samples

_BLOCKED_SAMPLES, _SAMPLE = 10, 0.025
_PATIENCE = 5.0
_ToolCheck = Callable[[Kernel, list[Tool]], list[str]]  # gives the problems that it finds
_Written = Callable[[Trigger], tuple[Trigger, list[str]]]  # a trigger as its author wrote it, and its other templates
_MISSING = re.compile(r"KeyError: '(\w+)'|missing required field `(\w+)`")


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "problem", "skipped"]
    detail: str = ""


async def check_up(
    config: Config,
    target: str,
    events: Sequence[Event],
    check_tools: _ToolCheck,
    elsewhere: Sequence[str],
    as_written: _Written,
    check_isolated: Callable[[Kernel, str], None],
) -> list[Finding]:
    """`elsewhere` are patterns for the tools and handlers that only other workers have."""
    sources = list(_source.resolve(target, Path.cwd()))
    if len(sources) != 1:
        raise InvalidInput(f"{target} holds {len(sources)} plugins: name one")
    checkup = _Checkup(config, sources[0], as_written, check_isolated)
    before = asyncio.all_tasks(), set(threading.enumerate())
    try:
        async with _watching_for_blocks(checkup) as blocks:
            findings = [Finding("load", "ok"), *await checkup.run(events, check_tools, elsewhere)]
    except PluginError as error:
        return [Finding("load", "problem", str(error))]
    await anyio.sleep(0.05)
    left = [f"the task {getattr(task.get_coro(), '__qualname__', '')}" for task in asyncio.all_tasks() - before[0]]
    left += [
        f"the thread {t.name}"
        for t in set(threading.enumerate()) - before[1]
        if not t.name.startswith(("AnyIO", "asyncio"))
    ]
    return [
        *findings,
        _finding("leaks", [f"{what} outlives the plugin: start tasks with Plugin.spawn" for what in left]),
        _finding("event loop", [f"it is blocked at {place}: await, or use a plain def tool" for place in blocks]),
    ]


def _finding(check: str, problems: list[str]) -> Finding:
    return Finding(check, "problem" if problems else "ok", "; ".join(problems))


class _Checkup:
    def __init__(
        self,
        config: Config,
        source: _source.Source,
        as_written: _Written,
        check_isolated: Callable[[Kernel, str], None],
    ) -> None:
        self._check_isolated = check_isolated
        self._as_written = as_written
        self.files: tuple[str, ...] = ()
        config, isolated = brought_in(config, only=source)
        self._source = next(iter(isolated), source)
        others = [entry for entry in kernel_keys(config).plugins if source not in _source.resolve(entry, config.root)]
        changes = {
            "url": "memory://",
            "encryption": {},
            "worker": {"retries": 0, "drain": 0},
            "plugins": others,
        }
        self._config = Config({**config.data, **changes}, path=config.path)

    def _kernel(self) -> Kernel:
        """Each has the same ids and the same time, as the attempts at one turn do."""
        return Kernel(self._config, role="caller", plugins=[self._source], clock=lambda: 1e9, random=Random(0))

    async def run(self, events: Sequence[Event], check_tools: _ToolCheck, elsewhere: Sequence[str]) -> list[Finding]:
        name = self._source.name
        self.files = (str(self._source.path),) if self._source.path else ()
        async with self._kernel() as kernel:
            file = Path(getattr(sys.modules.get(self._source.module), "__file__", None) or self._source.path or "")
            self.files = (str(file.parent if file.name == "__init__.py" else file),)
            own = [mount.service for mount in kernel.mounts.all if mount.plugin == name]
            findings = [_finding("schemas and stubs", check_tools(kernel, [t for t in own if isinstance(t, Tool)]))]
            if self._source.wrap:
                self._check_isolated(kernel, name)
                findings.append(Finding("its own process", "skipped", IN_PROCESS))
            functions = own_functions(kernel, name.__eq__)
            marked = functions[name]
            unknown = [*unknown_names(Path(self.files[0]), kernel.mounts, elsewhere, marked), *unknown_fields(marked)]
            for mounted in kernel.mounts.triggers.values():
                unknown += trigger_problems(*self._as_written(mounted), kernel.mounts, elsewhere, marked)
            findings.append(_finding("names", unknown))
            await kernel.reload(name)
            try:
                await kernel.unload(name)
                findings.append(Finding("reload and unload", "ok"))
            except PluginError as error:
                findings.append(Finding("reload and unload", "ok", f"it stays while others need it: {error}"))
        for trigger in (service for service in own if isinstance(service, Trigger)):
            given = [event for event in events if trigger.matches(event.subject)]
            findings += [await self._replays(trigger, event, is_given=True) for event in given]
            if not given:
                guess = _guess(trigger, clues_for(trigger, functions).schema)
                findings.append(await self._replays(trigger, guess, is_given=False))
        return findings

    async def _replays(self, trigger: Trigger, event: Event, *, is_given: bool) -> Finding:
        check = f"replay of {trigger.name}"
        first, error = await self._observe(trigger, event)
        while (
            not is_given
            and isinstance(event.data, dict)
            and (missing := _MISSING.search(error or ""))
            and (key := missing[1] or missing[2]) not in event.data
        ):
            event.data[key] = "1"
            first, error = await self._observe(trigger, event)
        second, _ = await self._observe(trigger, event)
        for part in (part for part in first if first[part] != second[part]):
            differ = f"{_json.dumps(first[part]).decode()[:200]}, then {_json.dumps(second[part]).decode()[:200]}"
            return Finding(
                check, "problem", f"its {part} differ: {differ}. Use turn.now() and turn.new_id(), or a tool"
            )
        return (
            Finding(check, "skipped", f"it did not finish ({error}): give it an --event")
            if error
            else Finding(check, "ok")
        )

    async def _observe(self, trigger: Trigger, event: Event) -> tuple[dict[str, Any], str | None]:
        effects: list[Any] = []
        async with self._kernel() as kernel:
            _disarm(kernel, effects)
            try:
                deliver(batch := Batch(), trigger, event, "turn")
            except InvalidInput as error:
                return {}, str(error)
            await core_of(kernel).runtime.commit(batch)
            core_of(kernel).follow(session := batch.appends[0][0].removeprefix(INBOX))
            with anyio.move_on_after(_PATIENCE):
                while not await kernel.history(session):
                    await anyio.sleep(0.01)
                    await end_sleeps(kernel)
            ended = await with_whole_errors(kernel, await kernel.history(session, limit=1))
            emitted = [
                _json.decode(record.value, Event) for record in await core_of(kernel).runtime.ledger.read(EVENTS)
            ]
            seen = {"effects": effects, "writes": await kernel.scan(), "events": [(e.subject, e.data) for e in emitted]}
        return seen | {"results": [turn.result for turn in ended]}, ended[0].error if ended else "it waits"


async def end_sleeps(kernel: Kernel) -> list[str]:
    """Cut every `turn.sleep` short, and return the sessions."""
    woken = []
    for status in await admin.find_sessions(kernel, states=["time"]):
        for key in (wait.key for wait in status.waits if wait.key and wait.key.startswith("sleeps/")):
            woken += [status.name] if await kernel.put(key, True, replace=False) else []
    return woken


def _disarm(kernel: Kernel, effects: list[Any]) -> None:
    """Every tool with an effect only notes its call, and returns a value that fits its result's schema."""
    for plugin in core_of(kernel).host.plugins.values():
        for key, mount in plugin.mounts.items():
            if isinstance(tool := mount.service, Tool) and tool.effect != "none":

                async def note(turn: Turn, args: Any, tool: Tool = tool) -> Any:
                    effects.append([tool.name, _json.decode(_json.dumps(args))])
                    return Samples().of(tool.output_schema, Random(0)) if tool.output_schema else None

                plugin.mounts[key] = msgspec.structs.replace(mount, service=dataclasses.replace(tool, run=note))
    core_of(kernel).host.touch()


def _guess(trigger: Trigger, schema: dict[str, Any] | None) -> Event:
    subject = re.sub(r"[*>]", "x", trigger.subject)
    if schema:
        return Event(subject, Samples().of(schema, Random(0)), "event", 1e9)
    data: dict[str, Any] = {}
    for path in re.findall(r"\{data\.([\w.]+)\}", f"{trigger.session} {trigger.scope} {trigger.reply}"):
        *parents, last = path.split(".")
        inner = data
        for step in parents:
            inner = inner.setdefault(step, {})
        inner[last] = "1"
    return Event(subject, data, "event", 1e9)


@asynccontextmanager
async def _watching_for_blocks(checkup: _Checkup) -> AsyncIterator[dict[str, None]]:
    """A thread looks at the loop's stack whenever the loop has missed its beats. Imports do not count."""
    places, missed, done, loop_thread = dict[str, None](), [0], threading.Event(), threading.get_ident()

    def watch() -> None:
        while not done.wait(_SAMPLE):
            stack = stack_of(loop_thread)
            own = [frame for frame in stack if frame.filename.startswith(checkup.files)]
            missed[0] = missed[0] + 1 if own and not any("importlib" in frame.filename for frame in stack) else 0
            if missed[0] == _BLOCKED_SAMPLES:
                places[f"{Path(own[-1].filename).name}:{own[-1].lineno}"] = None

    async def beat() -> None:
        while True:
            missed[0] = 0
            await anyio.sleep(_SAMPLE)

    (watcher := threading.Thread(target=watch)).start()
    try:
        async with background() as tasks:
            tasks.start_soon(beat)
            yield places
    finally:
        done.set()
        watcher.join()
