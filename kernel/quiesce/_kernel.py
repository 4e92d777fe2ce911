"""The kernel, as an application uses it."""

import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from random import Random, SystemRandom
from types import TracebackType
from typing import Any, Self, TypeVar, get_args

import msgspec

from ._core import Core, Role, open_ports
from ._loader import _source
from ._loader._host import PluginStatus
from ._mounts._marked import handler_name
from ._mounts._mount import Generation
from ._mounts._tool import Tool
from ._scheduler._collector import pace
from ._scheduler._stream import Follower, Stream
from ._storage import _inbox
from ._storage._bus import Driver
from ._storage._family import cancel_turn
from ._storage._ledger import Batch, read_page
from ._storage._paging import check_span
from ._storage._runtime import Runtime, derive_id
from ._storage._session import read_turns
from ._storage._state import check_collection, check_key, read_cell, read_span, write_key
from ._storage._transaction import Transaction, transact
from ._storage._waking import POLL, Signal, background
from ._triggers._registry import read_triggers
from ._triggers._router import deliver
from ._values import _json
from ._values._config import Config, kernel_keys
from ._values._context import check_context
from ._values._decoding import decode_event
from ._values._errors import InvalidInput, QuiesceError
from ._values._event import Event, check_subject, snapshot
from ._values._records import ACCEPTED, EVENTS, LIVE, NULL, SESSION, Delivery, TurnRecord
from ._values._subject import Subject
from ._values._trigger import check_priority
from ._values._updates import RECAPPED, Ending, Update

T = TypeVar("T")
_NOT_RUNNING = "the kernel is not running: use it inside `async with`"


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
        if role not in get_args(Role):
            raise InvalidInput(f'role must be "worker", "caller", "inspector" or "client", not {role!r}')
        self.role = role
        self.clock = clock
        self._config = config if isinstance(config, Config) else Config(config)
        self._given = list(plugins)
        self._services = dict(services or {})
        self._driver = driver
        self._random = random or SystemRandom()
        self._opened: Core | None = None
        self._running = False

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
        config = self.config
        async with open_ports(config, self._driver) as driver, background() as owner:
            runtime = Runtime(driver, kernel_keys(config).worker, self.clock, self._random)
            services = {**driver.services, **self._services, Kernel: self}
            self._opened = Core(self.role, runtime, owner, config, self._given, services)
            self._running = True
            try:
                async with self._opened.running():
                    yield
            finally:
                self._running = False

    @property
    def _core(self) -> Core:
        if self._opened is None:
            raise QuiesceError(_NOT_RUNNING)
        return self._opened

    @property
    def _runtime(self) -> Runtime:
        if not self._running:
            raise QuiesceError(_NOT_RUNNING)
        return self._core.runtime

    @property
    def config(self) -> Config:
        """The config in force. `refresh` may replace it."""
        return self._opened.host.config if self._opened else self._config

    # Events and messages

    async def emit(
        self,
        subject: str | Subject[T],
        data: T | None = None,
        *,
        id: str | None = None,
        headers: Mapping[str, str] | None = None,
        connection: Any = None,
    ) -> str:
        """Store an event durably and return its id. An id that was seen within the retention time is ignored.

        With the app's `connection` to the ledger's PostgreSQL database, it is stored if that transaction commits.
        """
        if isinstance(subject, Subject):
            subject = subject.name_for(data)
        runtime = self._runtime
        checked_headers = _checked_headers(headers) if headers else {}
        dedupe_key = None
        if id is not None:
            dedupe_key = _inbox.event_key(_json.check_name(id, "an id"))
        event = Event(
            check_subject(subject), snapshot(data), id or runtime.new_id(), self.clock(), headers=checked_headers
        )
        if connection is None:
            await self._core.prepare_for_an_event()
            await _inbox.accept(runtime, Batch(appends=[(EVENTS, _json.dumps(event))]), dedupe_key, event.id)
        else:
            await self._core.post(connection, None, id, event)
        return event.id

    async def ask(
        self, subject: str | Subject[T], data: T | None = None, *, headers: Mapping[str, str] | None = None
    ) -> Ending:
        """Emit an event, and wait for the ending that a trigger sends to its `reply` subject."""
        if isinstance(subject, Subject):
            subject = subject.name_for(data)
        runtime = self._runtime
        event = Event(
            check_subject(subject), _json.decode(snapshot(data)), runtime.new_id(), headers={**(headers or {})}
        )
        replies = await self._reply_subjects(event)
        accepted = Signal()
        async with runtime.bus.subscribe(ACCEPTED, accepted.fire):
            last = await runtime.ledger.last(EVENTS)
            position = last.position if last else 0
            await self.emit(subject, data, id=event.id, headers=headers)
            while True:
                notice = accepted.next
                page = await read_page(runtime.ledger, EVENTS, position)
                for record in page:
                    position = record.position
                    found = decode_event(record.value)
                    if found.cause == event.id and found.subject in replies:
                        with suppress(InvalidInput):  # the turn may have emitted something else on that subject
                            ending: Ending = _json.convert(found.data, Ending)
                            return ending
                await notice.wait(0 if page else POLL)

    async def _reply_subjects(self, event: Event) -> set[str]:
        recorded, _ = await read_triggers(self._runtime.ledger)
        subjects = set()
        for each in recorded.values():
            trigger = each.trigger
            reply = trigger.reply or trigger.options.get("reply")
            if isinstance(reply, str) and trigger.matches(event.subject):
                deliver(Batch(), trigger, event, event.id)  # an event that cannot be routed would never be answered
                subjects.add(event.render(reply))
        if not subjects:
            raise InvalidInput(f'no trigger on "{event.subject}" has a reply subject, so there is nothing to wait for')
        return subjects

    async def send(
        self,
        handler: str | Callable[..., Any],
        data: Any = None,
        *,
        session: str | None = None,
        scope: str | None = None,
        id: str | None = None,
        context: Mapping[str, Any] | None = None,
        priority: int = 0,
        headers: Mapping[str, str] | None = None,
        connection: Any = None,
    ) -> tuple[str, str]:
        """Put a message in a session's inbox, a new session by default. Returns the session and the turn's id.

        `headers` are its event's: a `traceparent` among them puts the turn in that trace.
        `connection` is as for `emit`. A repeated `id` is then dropped later, and the turn that this names never runs.
        """
        session = self._session_for(session, scope, id)
        delivery = self._delivery(handler, data, scope, id, context, priority, headers)
        if connection is not None:
            await self._core.post(connection, session, id, delivery)
            return session, delivery.id
        await self._core.relay_own()
        turn, _ = await _inbox.send(self._runtime, session, delivery, id)
        self._core.follow(session)
        return session, turn

    @asynccontextmanager
    async def stream(
        self,
        handler: str | Callable[..., Any],
        data: Any = None,
        *,
        session: str | None = None,
        scope: str | None = None,
        id: str | None = None,
        context: Mapping[str, Any] | None = None,
        priority: int = 0,
        headers: Mapping[str, str] | None = None,
        through_waits: bool = False,
    ) -> AsyncIterator[Stream]:
        """Send a message and follow its turn. With a repeated `id`, follow the first one's turn."""
        runtime = self._runtime
        session = self._session_for(session, scope, id)
        delivery = self._delivery(handler, data, scope, id, context, priority, headers)
        follower = Follower(runtime, session, delivery.id, scope, through_waits)
        async with runtime.bus.subscribe(LIVE + session, follower.receive):
            with pace:
                await self._send_followed(follower, delivery, id, "updates")
                yield Stream(follower)

    @asynccontextmanager
    async def follow(self, session: str, turn: str, *, through_waits: bool = False) -> AsyncIterator[Stream]:
        """Follow a turn that has been sent. If it is running, its attempt's output comes from the start."""
        runtime = self._runtime
        session = _json.check_name(session, "a session")
        await self._core.relay()
        follower = Follower(runtime, session, turn, None, through_waits)
        async with runtime.bus.subscribe(LIVE + session, follower.receive):
            await follower.start(turn, None, await runtime.ledger.last(SESSION + session))
            self._core.follow(session)  # a caller runs it, as it would have had it sent it
            yield Stream(follower)

    async def run(
        self,
        handler: str | Callable[..., Any],
        data: Any = None,
        *,
        session: str | None = None,
        scope: str | None = None,
        id: str | None = None,
        context: Mapping[str, Any] | None = None,
        priority: int = 0,
        headers: Mapping[str, str] | None = None,
        through_waits: bool = False,
    ) -> Ending:
        """Send a message and return how its turn ended."""
        runtime = self._runtime
        session = self._session_for(session, scope, id)
        delivery = self._delivery(handler, data, scope, id, context, priority, headers)
        follower = Follower(runtime, session, delivery.id, scope, through_waits)
        async with runtime.bus.subscribe(LIVE + session, follower.receive):
            with pace:
                await self._send_followed(follower, delivery, id, "ending")
                return await follower.ending()

    def _session_for(self, session: str | None, scope: str | None, id: str | None) -> str:
        if session is not None:
            return _json.check_name(session, "a session")
        if id is not None:  # a repeat must come to the same session, or it would not be known for one
            return derive_id(scope, id)
        return self._runtime.new_id()[:12]

    def _delivery(
        self, handler: Any, data: Any, scope: str | None, id: str | None, context: Any, priority: int, headers: Any
    ) -> Delivery:
        if callable(handler):
            handler = handler_name(handler)
        for name, what in ((handler, "a handler"), (scope, "a scope"), (id, "an id")):
            if name is not None:
                _json.check_name(name, what)
        turn = self._runtime.new_id()
        event = Event("message", snapshot(data), id or turn, self.clock(), scope=scope)
        if headers:
            event.headers.update(_checked_headers(headers))
        delivery = Delivery(turn, event, handler, scope)
        if context is not None:
            delivery.context = check_context(context)
        delivery.priority = check_priority(priority)
        return delivery

    async def _send_followed(
        self, follower: Follower, delivery: Delivery, id: str | None, awaits: _inbox.Awaits
    ) -> None:
        core = self._core
        if not (core.scheduler and delivery.handler in core.host.table.generation.handlers):
            follower.foreign_handler = delivery.handler
        await core.relay_own()
        last = await core.runtime.ledger.last(SESSION + follower.session)
        turn, place = await _inbox.send(core.runtime, follower.session, delivery, id, awaits)
        core.follow(follower.session)
        await follower.start(turn, place, last)

    async def cancel(self, session: str, turn: str | None = None) -> bool:
        """Cancel a turn, by default the session's current one, and its descendants. False if there was none."""
        await self._core.relay()
        found = await cancel_turn(self._runtime, _json.check_name(session, "a session"), turn)
        if found:
            self._core.follow(session)
        return found

    async def idle(self) -> None:
        """Return once no event is unrouted, and no turn that this worker could run is unfinished and not waiting."""
        await self._core.idle()

    async def drain(self, *, timeout: float | None = None) -> None:
        """Stop taking turns, and give those that run `timeout` seconds, by default `worker.drain`, to end."""
        if timeout is None:
            timeout = self._runtime.settings.drain
        await self._core.drain(timeout)

    @property
    def worker_id(self) -> str | None:
        """The id that `workers` lists this kernel by, while it is a worker that has started and is not draining."""
        core = self._opened
        if core and core.registry and not core.lender.draining:
            return core.registry.heartbeat.id
        return None

    async def lend(self, tool: Tool, args: dict[str, Any], turn: Any, *, hooked: Collection[str] = ()) -> bytes:
        """Run a tool for a turn of another process, which `turn` stands in for. Returns JSON, or raises `CallError`.

        The call passes validation, and the hooks of all plugins but those in `hooked`, which the caller has run.
        """
        return await self._core.lender.run(tool, args, turn, hooked)

    # What is committed

    async def get(self, key: str, default: Any = None, *, type: Any = Any) -> Any:
        """A key's committed value, checked against `type`, or `default` if the key is not set."""
        value = (await read_cell(self._runtime.ledger, check_key(key))).value
        if value is None:
            return default
        return _json.decode(value, type, f'"{key}"')

    async def scan(
        self,
        collection: str = "",
        *,
        type: Any = Any,
        after: str = "",
        before: str | None = None,
        limit: int | None = None,
        reverse: bool = False,
    ) -> dict[str, Any]:
        """Keys in order, between the whole keys `after` and `before`: the first `limit`, or in `reverse` the last."""
        span = check_span(collection and check_collection(collection), after, before, limit, reverse)
        cells = await read_span(self._runtime.ledger, span)
        return {key: _json.decode(cell.value, type, f'"{key}"') for key, cell in cells.items() if cell.value}

    async def put(self, key: str, value: Any, *, replace: bool = True) -> bool:
        """Set a key and wake the turns that wait for it. Without `replace`, False if it was set already."""
        encoded = msgspec.Raw(_json.encode(value, f'the value of "{key}"'))
        return await write_key(self._runtime, key, ("put", encoded), replace=replace)

    async def delete(self, key: str) -> None:
        """Remove a key at once, outside any turn."""
        await write_key(self._runtime, key, ("delete", NULL))

    async def transact(self, change: Callable[[Transaction], Awaitable[T]]) -> T:
        """Commit what a function writes, all or nothing. It runs again if a key that it read has changed."""
        return await transact(self._runtime, change)

    async def history(
        self,
        session: str,
        *,
        after: int = 0,
        before: int | None = None,
        limit: int | None = None,
        reverse: bool = False,
    ) -> list[TurnRecord]:
        """A session's finished turns between two `position`s: the first `limit`, or in `reverse` the last."""
        name = _json.check_name(session, "a session")
        return await read_turns(self._runtime.ledger, name, after, before, limit, reverse)

    async def sessions(
        self, *, scope: str | None = None, containing: str = "", after: str = "", limit: int | None = None
    ) -> list[str]:
        """Names in order, of one `scope` or of all. Give the last one as `after` to read on."""
        return await _inbox.list_sessions(self._runtime, containing, after, limit, scope)

    @asynccontextmanager
    async def watch(self, session: str, receive: Callable[[Update], None]) -> AsyncIterator[None]:
        """Pass on the live updates of a session's turns, whoever started them. Any of them may be lost."""
        topic = LIVE + _json.check_name(session, "a session")
        decode = msgspec.json.Decoder(Update).decode

        def pass_on(payload: bytes) -> None:
            if not payload.startswith(RECAPPED):
                receive(decode(payload))

        async with self._runtime.bus.subscribe(topic, pass_on):
            yield

    # Plugins

    @property
    def mounts(self) -> Generation:
        """The mount table as it is now."""
        return self._core.host.table.generation

    @property
    def plugins(self) -> list[PluginStatus]:
        """Each plugin's state, and why it failed if it did."""
        return self._core.host.status()

    async def load(self, plugin: Any) -> None:
        """Load a file, folder, module name or module. One whose name is already loaded is replaced."""
        await self._core.change(list(_source.resolve(plugin, self.config.root)))

    async def reload(self, name: str) -> None:
        """Import a plugin afresh. If that fails, raise `PluginError` and keep the version that runs."""
        await self._core.change([self._core.roster.loaded(name)])

    async def unload(self, name: str) -> None:
        """Remove a plugin. Its resources close once the turns that use it have ended."""
        await self._core.change([], [self._core.roster.loaded(name).name])

    async def refresh(self, changed: Iterable[str | os.PathLike[str]] = ()) -> None:
        """Read the config file and plugin folders again, and reload the plugins that own one of the changed files."""
        await self._core.refresh(map(Path, changed))


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    checked: dict[str, str] = _json.convert(dict(headers), dict[str, str])
    _json.encode(checked, "the event's headers")
    return checked


def core_of(kernel: Kernel) -> Core:
    """The one way from the handle to what runs behind it, for `admin`, the commands and the test kit."""
    if not kernel._running:  # noqa: SLF001
        raise QuiesceError(_NOT_RUNNING)
    return kernel._core  # noqa: SLF001
