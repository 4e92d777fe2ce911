"""The kernel, as an application uses it."""

import os
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from random import Random, SystemRandom
from types import TracebackType
from typing import Any, Literal, Self

import anyio
import msgspec

from ._loader import _source
from ._loader._host import Host, PluginStatus
from ._loader._roster import Roster
from ._loader._source import Source
from ._mounts._mount import Generation
from ._mounts._tool import Tool
from ._scheduler import _control
from ._scheduler._lending import Lender
from ._scheduler._scheduler import Scheduler
from ._scheduler._stream import Stream
from ._storage import _inbox
from ._storage._bus import Driver
from ._storage._ledger import Batch
from ._storage._runtime import POLL, Runtime, Signal, background, derive_id, logger
from ._storage._session import read_turns
from ._storage._state import Reads, check_collection, check_key, commit_state, read_cell, read_cells
from ._triggers._router import Router, deliver, read_triggers
from ._values import _json
from ._values._config import Config
from ._values._errors import Conflict, InvalidInput, LedgerError, QuiesceError
from ._values._event import Event, check_subject, snapshot
from ._values._records import (
    ACCEPTED,
    EVENTS,
    FORMAT,
    FORMAT_KEY,
    IMPORTING,
    INBOX,
    LIVE,
    NULL,
    SESSION,
    Delivery,
    TurnRecord,
    Write,
)
from ._values._updates import Ending, Update

Role = Literal["worker", "caller", "inspector", "client"]


class Kernel:
    """Use it with `async with`. Leaving the block drains it; it never touches signals.

    A "worker" routes events and runs any session. A "caller" runs only the sessions that it sends to, and their
    children. An "inspector" loads plugins, even if some fail, and runs nothing. A "client" loads no plugin.
    `services` are injected by type, in place of any that a plugin provides. `driver` replaces the config's `url`.
    """

    def __init__(
        self,
        config: Config | Mapping[str, Any] | None = None,
        *,
        plugins: Iterable[Any] = (),
        services: Mapping[type, Any] | None = None,
        role: Role = "worker",
        driver: Driver | None = None,
        clock: Callable[[], float] = time.time,
        random: Random | None = None,
    ) -> None:
        if role not in ("worker", "caller", "inspector", "client"):
            raise InvalidInput(f'role must be "worker", "caller", "inspector" or "client", not {role!r}')
        self.role = role
        self.clock = clock
        self._config = config if isinstance(config, Config) else Config(config)
        self._given = list(plugins)
        self._services = dict(services or {})
        self._driver = driver
        self._random = random or SystemRandom()
        self._open: Runtime | None = None
        self._scheduler: Scheduler | None = None
        self._router: Router | None = None

    async def __aenter__(self) -> Self:
        self._life = self._live()
        await self._life.__aenter__()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self._life.__aexit__(kind, error, trace)

    @asynccontextmanager
    async def _live(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            driver = self._driver or await stack.enter_async_context(_connect(self._config))
            settings = self._config._own.worker
            runtime = self._open = Runtime(driver, settings, self.clock, self._random)
            stack.callback(setattr, self, "_open", None)
            await _check_format(runtime)
            owner = await stack.enter_async_context(background())
            host = self._host = Host(owner, self._config, {**driver.services, **self._services, Kernel: self})
            stack.push_async_callback(host.close)
            self._lender, self._roster = Lender(host), Roster(host, self._given)
            if self.role in ("worker", "caller"):
                self._scheduler = Scheduler(runtime, host, only_followed=self.role == "caller")
            if self.role != "client":
                await self._roster.start(tolerant=self.role == "inspector")
            tasks = await stack.enter_async_context(background())
            if self.role == "worker":
                self._router = Router(
                    runtime, lambda: host.generation, settings.group or str(self._config.path or self._config.root)
                )
                await tasks.start(_control.obey, runtime, self._router.id, self._obey)
                await self._router.record(host.plugins)
                await tasks.start(self._router.run)
                if self._router.bridge:
                    tasks.start_soon(self._router.bridge.run)
            if self._scheduler:
                await tasks.start(self._scheduler.run)
            try:
                yield
            except Exception:
                await self._stop()
                raise
            await self._stop()

    async def _stop(self) -> None:
        await self.drain()
        if self._router:
            with suppress(LedgerError):
                if self._router.bridge:
                    await self._router.bridge.finish()
                await self._router.sign_off()

    @property
    def _runtime(self) -> Runtime:
        if self._open is None:
            raise QuiesceError("the kernel is not running: use it inside `async with`")
        return self._open

    @property
    def config(self) -> Config:
        return self._config

    # Events and messages

    async def emit(
        self, subject: str, data: Any = None, *, id: str | None = None, headers: Mapping[str, str] | None = None
    ) -> str:
        """Store an event durably and return its id. An id that was seen within the retention time is ignored."""
        runtime, checked = self._runtime, _json.convert(dict(headers or {}), dict[str, str])
        _json.encode(checked, "the event's headers")
        name = runtime.new_id() if id is None else _json.check_name(id, "an id")
        event = Event(check_subject(subject), snapshot(data), name, self.clock(), headers=checked)
        await _inbox.accept(runtime, Batch(appends=[(EVENTS, _json.dumps(event))]), id and f"event/{id}", name)
        return name

    async def ask(self, subject: str, data: Any = None, *, headers: Mapping[str, str] | None = None) -> Ending:
        """Emit an event, and wait for the ending that a trigger sends to its `reply` subject."""
        runtime, accepted = self._runtime, Signal()
        event = Event(
            check_subject(subject), _json.decode(snapshot(data)), runtime.new_id(), headers={**(headers or {})}
        )
        replies = set()
        for trigger in (each.trigger for each in (await read_triggers(runtime.ledger))[0].values()):
            if trigger.reply and trigger.matches(subject):
                deliver(Batch(), trigger, event, event.id)  # an event that cannot be routed would never be answered
                replies.add(event.render(trigger.reply))
        if not replies:
            raise InvalidInput(f'no trigger on "{subject}" has a reply subject, so there is nothing to wait for')
        async with runtime.bus.subscribe(ACCEPTED, accepted.fire):
            position = last.position if (last := await runtime.ledger.last(EVENTS)) else 0
            await self.emit(subject, data, id=event.id, headers=headers)
            while True:
                notice = accepted.next
                for record in await runtime.ledger.read(EVENTS, position):
                    position, found = record.position, _json.decode(record.value, Event)
                    if found.cause == event.id and found.subject in replies:
                        with suppress(InvalidInput):  # the turn may have emitted something else on that subject
                            ending: Ending = _json.convert(found.data, Ending)
                            return ending
                await notice.wait(POLL)

    async def send(
        self,
        handler: str,
        data: Any = None,
        *,
        session: str | None = None,
        scope: str | None = None,
        id: str | None = None,
    ) -> tuple[str, str]:
        """Put a message in a session's inbox, a new session by default. Returns the session and the turn's id."""
        session = self._session_for(session, scope, id)
        return session, await self._send(handler, data, session, scope, id, self._runtime.new_id())

    @asynccontextmanager
    async def stream(
        self,
        handler: str,
        data: Any = None,
        *,
        session: str | None = None,
        scope: str | None = None,
        id: str | None = None,
        through_waits: bool = False,
    ) -> AsyncIterator[Stream]:
        """Send a message and follow its turn. With a repeated `id`, follow the first one's turn."""
        runtime, session = self._runtime, self._session_for(session, scope, id)
        stream = Stream(runtime, session, runtime.new_id(), through_waits)
        async with runtime.bus.subscribe(LIVE + session, stream._receive):
            last = await runtime.ledger.last(SESSION + session)
            turn = await self._send(handler, data, session, scope, id, stream.turn)
            stream._start(turn, last)
            yield stream

    async def run(
        self,
        handler: str,
        data: Any = None,
        *,
        session: str | None = None,
        scope: str | None = None,
        id: str | None = None,
        through_waits: bool = False,
    ) -> Ending:
        """Send a message and return how its turn ended."""
        async with self.stream(
            handler, data, session=session, scope=scope, id=id, through_waits=through_waits
        ) as stream:
            return await stream.ending()

    def _session_for(self, session: str | None, scope: str | None, id: str | None) -> str:
        if session is None:
            return self._runtime.new_id()[:12] if id is None else derive_id(scope, id)
        return _json.check_name(session, "a session")

    async def _send(self, handler: str, data: Any, session: str, scope: str | None, id: str | None, turn: str) -> str:
        for name, what in ((handler, "a handler"), (scope, "a scope"), (id, "an id")):
            if name is not None:
                _json.check_name(name, what)
        delivery = Delivery(
            turn, Event("message", snapshot(data), id or turn, self.clock(), scope=scope), handler, scope
        )
        batch = Batch(appends=[(INBOX + session, _json.dumps(delivery))], wakes=[(session, handler)])
        earlier = await _inbox.accept(self._runtime, batch, id and f"message/{derive_id(session, scope, id)}", turn)
        if self._scheduler:
            self._scheduler.follow(session)
        return earlier or turn

    async def cancel(self, session: str, turn: str | None = None) -> bool:
        """Cancel a turn, by default the session's current one, and its descendants. False if there was none."""
        found = await _inbox.cancel_turn(self._runtime, _json.check_name(session, "a session"), turn)
        if found and self._scheduler:
            self._scheduler.follow(session)
        return found

    async def idle(self) -> None:
        """Return once no event is unrouted, and no turn that this worker could run is unfinished and not waiting."""
        if not self._router or not self._scheduler:
            raise QuiesceError("only a worker can wait until it is idle")
        while True:
            released, before = self._scheduler.released.next, await self._router.caught_up()
            if before is not None and not self._scheduler.busy:
                pending = await self._runtime.ledger.pending(self._scheduler.handlers())
                if not pending and not self._scheduler.busy and await self._router.caught_up() == before:
                    return
            await released.wait(POLL / 10)

    async def drain(self, *, timeout: float | None = None) -> None:
        """Stop taking turns, and give those that run `timeout` seconds, by default `worker.drain`, to end."""
        patience = self._runtime.settings.drain if timeout is None else timeout
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._lender.drain, patience)
            if self._scheduler:
                await self._scheduler.drain(patience)

    @property
    def worker_id(self) -> str | None:
        """The id that `workers` lists this kernel by, while it is a worker that has started and is not draining."""
        return self._router.id if self._router and not self._lender.draining else None

    async def lend(self, tool: Tool, args: dict[str, Any], turn: Any, *, hooked: Collection[str] = ()) -> bytes:
        """Run a tool for a turn of another process, which `turn` stands in for. Returns JSON, or raises `CallError`.

        The call passes validation, and the hooks of all plugins but those in `hooked`, which the caller has run.
        """
        return await self._lender.run(tool, args, turn, hooked)

    # What is committed

    async def get(self, key: str, default: Any = None, *, type: Any = Any) -> Any:
        value = (await read_cell(self._runtime.ledger, check_key(key))).value
        return default if value is None else _json.decode(value, type, f'"{key}"')

    async def scan(self, collection: str = "", *, type: Any = Any) -> dict[str, Any]:
        cells = await read_cells(self._runtime.ledger, collection and check_collection(collection))
        return {key: _json.decode(cell.value, type, f'"{key}"') for key, cell in cells.items() if cell.value}

    async def put(self, key: str, value: Any, *, replace: bool = True) -> bool:
        """Set a key and wake the turns that wait for it. Without `replace`, False if it was set already."""
        return await self._write(key, ("put", msgspec.Raw(_json.encode(value, f'the value of "{key}"'))), replace)

    async def delete(self, key: str) -> None:
        await self._write(key, ("delete", NULL), True)

    async def _write(self, key: str, write: Write, replace: bool) -> bool:
        runtime = self._runtime
        while True:
            reads = Reads(runtime.ledger)
            await reads.load(check_key(key), checked=True)
            if not replace and reads.cells[key].value is not None:
                return False
            with suppress(Conflict):
                await commit_state(runtime, runtime.commit, reads, {key: [write]})
                return True

    async def history(self, session: str, *, after: int = 0) -> list[TurnRecord]:
        """A session's finished turns, past a `position`."""
        return await read_turns(self._runtime.ledger, _json.check_name(session, "a session"), after)

    async def sessions(self, *, containing: str = "", after: str = "", limit: int | None = None) -> list[str]:
        """Names in order. Give the last one as `after` to read on."""
        return await _inbox.list_sessions(self._runtime.ledger, containing, after, limit)

    @asynccontextmanager
    async def watch(self, session: str, receive: Callable[[Update], None]) -> AsyncIterator[None]:
        """Pass on the live updates of a session's turns, whoever started them. Any of them may be lost."""
        topic, decode = LIVE + _json.check_name(session, "a session"), msgspec.json.Decoder(Update).decode
        async with self._runtime.bus.subscribe(topic, lambda payload: receive(decode(payload))):
            yield

    # Plugins

    @property
    def mounts(self) -> Generation:
        return self._host.generation

    @property
    def plugins(self) -> list[PluginStatus]:
        return self._host.status()

    async def load(self, plugin: Any) -> None:
        """Load a file, folder, module name or module. One whose name is already loaded is replaced."""
        await self._change(list(_source.resolve(plugin, self._config.root)))

    async def reload(self, name: str) -> None:
        """Import a plugin afresh. If that fails, raise `PluginError` and keep the version that runs."""
        await self._change([self._roster.loaded(name)])

    async def unload(self, name: str) -> None:
        """Remove a plugin. Its resources close once the turns that use it have ended."""
        self._roster.loaded(name)
        await self._change([], [name])

    async def _obey(self, action: _control.Action, name: str) -> None:
        if action == "unload":
            return await self.unload(name)
        config = Config.load(self._config.path) if self._config.path else self._config
        source = self._roster.loaded(name) if action == "reload" else self._roster.available(name, config)
        await self._change([source], config=None if config.data == self._config.data else config)

    async def refresh(self, changed: Iterable[str | os.PathLike[str]] = ()) -> None:
        """Read the config file and plugin folders again, and reload the plugins that own one of the changed files."""
        old = self._config
        config = Config.load(old.path) if old.path else old
        if (config.url, config._own.worker) != (old.url, old._own.worker):
            logger.warning("changes to url and [worker] take effect at the next start")
        change = self._roster.change_for(config, map(Path, changed))
        await self._change(change.load, change.unload, config)
        self._roster.configured = change.wanted

    async def _change(self, load: list[Source], unload: Iterable[str] = (), config: Config | None = None) -> None:
        await self._host.change(load, list(unload), config)
        self._config = self._host.config
        if self._router:
            await self._router.record([source.name for source in load])


def _connect(config: Config) -> AbstractAsyncContextManager[Driver]:
    drivers, (scheme, found, _) = _source.entry_points("quiesce.drivers"), config.url.partition("://")
    if not found or scheme not in drivers:
        raise config.error("", f"url must start with one of: {', '.join(f'{name}://' for name in drivers)}")
    opened: AbstractAsyncContextManager[Driver] = drivers[scheme].load()(config)
    return opened


async def _check_format(runtime: Runtime) -> None:
    while (stored := await runtime.ledger.get(FORMAT_KEY)).value is None:
        with suppress(Conflict):
            await runtime.ledger.commit(
                Batch(expect_keys={FORMAT_KEY: stored.version}, puts={FORMAT_KEY: b"%d" % FORMAT})
            )
    if (await runtime.ledger.get(IMPORTING)).value:
        raise LedgerError("an import into this ledger has not finished. If it failed, import again into a new one.")
    if int(stored.value) > FORMAT:
        raise LedgerError(
            f"the ledger holds format {int(stored.value)}, and this quiesce reads up to {FORMAT}: upgrade quiesce"
        )
