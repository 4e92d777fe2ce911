"""The outside port: streams that keep what others publish on the triggers' subjects, and publishing for them."""

import itertools
import secrets
from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import anyio
from anyio.abc import TaskGroup

from ..._storage._bus import Feed, Letter
from ..._storage._runtime import logger
from ..._values._errors import InvalidInput
from ..._values._event import matches
from ..._values._json import check_name
from ..._values._records import ARRIVED
from ._bell import Bell
from ._bus import NatsBus
from ._connection import Connection
from ._names import ROOT, STREAMS, Names
from ._publisher import ID, ORIGIN, Publisher
from ._stream import Message, Size, Stream, api, seconds
from ._transform import Transform, transform_of

_ADDED_BY_READING = {
    f"Nats-{name}" for name in ("Stream", "Subject", "Sequence", "Time-Stamp", "Num-Pending", "Last-Sequence")
}
_LIST_AGE = 2.0
_READ_BYTES = 4 << 20


def overlap(one: str, other: str) -> bool:
    for a, b in itertools.zip_longest(one.split("."), other.split(".")):
        if a is None or b is None or ">" in (a, b):
            return a is not None and b is not None
        if a != b and "*" not in (a, b):
            return False
    return True


def widen(one: str, other: str) -> str:
    """The narrowest pattern that takes in both."""
    ours = one.split(".")
    theirs = other.split(".")
    tokens: list[str] = []
    for index, (a, b) in enumerate(zip(ours, theirs, strict=False), 1):
        if ">" in (a, b) or (len(ours) != len(theirs) and index == min(len(ours), len(theirs))):
            return ".".join([*tokens, ">"])
        tokens.append(a if a == b else "*")
    return ".".join(tokens)


def disjoint(patterns: Iterable[str]) -> list[str]:
    """A stream's subjects may not overlap."""
    kept: list[str] = []
    for pattern in sorted(patterns):
        while met := [other for other in kept if overlap(pattern, other)]:
            kept = [other for other in kept if other not in met]
            pattern = reduce(widen, met, pattern)
        kept.append(pattern)
    return sorted(kept)


def _is_reserved(subject: str) -> bool:
    return subject.startswith("$") or subject.partition(".")[0] in (ROOT, "*", ">")


def _loses_subjects(config: Any, pattern: str) -> bool:
    """Whether the subjects that a stream stores fail to say which of its messages were published on a pattern."""
    transform = transform_of(config)
    if transform is None:
        return False
    if not overlap(pattern, transform.source):
        return overlap(pattern, transform.destination)
    unchanged = [held for held in config["subjects"] if widen(held, transform.source) != transform.source]
    return not transform.can_be_undone or any(overlap(held, transform.destination) for held in unchanged)


class _Assignment(NamedTuple):
    own: list[str]  # the subjects for our stream
    borrowed: dict[str, list[str]]  # those to read from each of the user's streams
    unheard: dict[str, str]  # by trigger's pattern, why some of its messages would be missed


class NatsOutside:
    def __init__(self, connection: Connection, names: Names, size: Size, tasks: TaskGroup, bus: NatsBus) -> None:
        self._tasks = tasks
        self._bus = bus
        self._bells: dict[str, Bell] = {}  # by feed
        self._connection = connection
        self._names = names
        self._size = size
        self._own = Stream(connection, names.inbound_stream)
        self._publisher = Publisher(connection, names, self._keeper)
        self._feeds: dict[str, tuple[Stream, str]] = {}  # each with the filter to read it by
        self._transforms: dict[str, Transform] = {}  # by feed
        self._others: list[Any] = []
        self._listed_at: float | None = None
        self._warned: set[str] = set()

    async def unheard(self, patterns: Collection[str]) -> dict[str, str]:
        await self._list_streams()
        return self._assign(patterns).unheard

    async def listen(self, patterns: Collection[str]) -> list[Feed]:
        await self._list_streams()
        own, borrowed, unheard = self._assign(patterns)
        for pattern in unheard.keys() - self._warned:  # its worker started while it could be heard
            self._warned.add(pattern)
            logger.warning('the trigger on "%s" misses messages from other NATS clients: %s', pattern, unheard[pattern])
        placeholder = f"{self._names.root}.inbound"  # a stream needs a subject
        config = {"subjects": [placeholder], "metadata": {"quiesce_id": secrets.token_hex(4)}}
        info = await self._own.ensure(config, self._size)
        subjects = sorted([placeholder, *own])
        if sorted(info["config"]["subjects"]) != subjects:
            await self._own.update({**info["config"], "subjects": subjects})
        name = f"in-{info['config']['metadata']['quiesce_id']}"  # a stream that is made again starts again from 1
        feeds = [Feed(name, 0, info["state"]["last_seq"], 0.0)]
        streams = {name: (self._own, ">")}
        transforms = {}
        for info in self._others:
            name = info["config"]["name"]
            wanted = borrowed.get(name)
            if wanted:
                stream = Stream(self._connection, name)
                info = await stream.info()
                stream.adopt(info)
                transform = transform_of(info["config"])
                if transform and any(overlap(pattern, transform.source) for pattern in wanted):
                    transforms[name] = transform
                    wanted = [*wanted, transform.destination]
                streams[name] = stream, reduce(widen, wanted)
                last = info["state"]["last_seq"]
                feeds.append(Feed(name, last, last, seconds(info["created"])))
        self._feeds = streams
        self._transforms = transforms
        self._bells = {feed: bell for feed, bell in self._bells.items() if feed in streams}
        return feeds

    def _assign(self, patterns: Collection[str]) -> _Assignment:
        """Only one stream can hold a subject."""
        own: list[str] = []
        borrowed: dict[str, list[str]] = {}
        unheard: dict[str, str] = {}
        for given in sorted(patterns):
            pattern = self._names.outside + given
            if _is_reserved(pattern) or pattern.startswith(("_INBOX.", f"{self._connection.inbox_prefix}.")):
                unheard[given] = "it would take in the server's own subjects. Start it with a plain token."
            elif holders := self._holders(pattern):
                if not any(widen(held, pattern) == held for config in holders for held in config["subjects"]):
                    unheard[given] = f"the stream {holders[0]['name']} has only part of it."
                for config in holders:
                    if config["name"].startswith(STREAMS):
                        unheard[given] = f"it overlaps another namespace's stream, {config['name']}."
                    elif config["retention"] != "limits":
                        unheard[given] = f'the stream {config["name"]} has it, and its retention is not "limits".'
                    elif _loses_subjects(config, pattern):
                        unheard[given] = f"the subject_transform of the stream {config['name']} cannot be undone."
                    else:
                        borrowed.setdefault(config["name"], []).append(pattern)
            elif any(self._holders(merged) for merged in disjoint([*own, pattern])):
                unheard[given] = "together with the triggers that it overlaps, it overlaps another stream."
            else:
                own = disjoint([*own, pattern])
        return _Assignment(own, borrowed, unheard)

    def _holders(self, pattern: str) -> list[Any]:
        configs = (info["config"] for info in self._others)
        return [config for config in configs if any(overlap(pattern, held) for held in config.get("subjects", ()))]

    async def _list_streams(self) -> None:
        streams: list[Any] = []
        while True:
            page = await api(self._connection, "STREAM.LIST", {"offset": len(streams)})
            streams += page["streams"] or ()
            if not page["streams"] or len(streams) >= page["total"]:
                break
        # A stream that has no leader just now is left out of the list, and has not gone.
        silent = [info for info in self._others if info["config"]["name"] in (page.get("missing") or ())]
        self._others = [info for info in [*streams, *silent] if info["config"]["name"] != self._own.name]
        self._listed_at = anyio.current_time()

    async def read(self, feed: str, after: int, limit: int) -> tuple[list[Letter], int]:
        if feed not in self._feeds:
            return [], after
        stream, filter = self._feeds[feed]
        if feed not in self._bells or self._bells[feed].filters != [filter]:
            self._bells[feed] = Bell(self._tasks, stream, [filter], lambda _: self._bus.publish_here(ARRIVED))
        self._bells[feed].want()
        messages = await stream.read(filter, after, limit, _READ_BYTES)
        letters = [self._letter(feed, m) for m in messages if m.headers.get(ORIGIN) != self._names.namespace]
        return letters, messages[-1].sequence if messages else after

    @property
    def gives_notice(self) -> bool:
        return all(feed in self._bells and self._bells[feed].works for feed in self._feeds)

    def _letter(self, feed: str, message: Message) -> Letter:
        headers = {name: value for name, value in message.headers.items() if name not in _ADDED_BY_READING}
        id = f"{feed}-{message.sequence}"
        try:
            id = check_name(headers.get(ID) or id, ID)
        except InvalidInput as error:  # the header stays, so nothing is lost
            logger.warning('a message on "%.80s" has a bad id, so it has the id %s: %s', message.subject, id, error)
        subject = message.subject
        transform = self._transforms.get(feed)
        if transform and matches(transform.destination, subject):
            subject = transform.undo(subject)
        return Letter(
            subject.removeprefix(self._names.outside), message.data, id, message.time, headers, message.sequence
        )

    async def discard(self, feed: str, through: int) -> None:
        if feed in self._feeds and self._feeds[feed][0] is self._own:
            await self._own.purge(None, through)

    async def publish(self, letters: Sequence[Letter]) -> dict[str, str]:
        if self._listed_at is None or anyio.current_time() - self._listed_at > _LIST_AGE:
            await self._list_streams()
        allowed = []
        for letter in letters:
            subject = self._names.outside + letter.subject
            if _is_reserved(subject):
                logger.warning('the event on "%s" is not published, since NATS or quiesce reserves that', subject)
            else:
                allowed.append(letter)
        return await self._publisher.publish(allowed)

    def _keeper(self, subject: str) -> str | None:
        return next((config["name"] for config in self._holders(subject) if not config.get("no_ack")), None)
