"""The parts of the JetStream API that the driver uses. No read is stale, though replicas and mirrors may lag."""

import base64
import itertools
import math
import secrets
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import anyio
import msgspec
from nats.aio.msg import Msg

from ..._storage._runtime import logger
from ..._values._errors import LedgerError
from ._client import Headers, parse_headers
from ._connection import Connection, NoResponders, Unanswered, Unavailable

EXPECT = "Nats-Expected-Last-Subject-Sequence"
EXPECT_ON = "Nats-Expected-Last-Subject-Sequence-Subject"
ROLLUP = {"Nats-Rollup": "sub"}

NO_STREAM = 10059
_NO_MESSAGE = 10037
_WRONG_SEQUENCE = 10071
_NAME_IN_USE = 10058
_NEEDS_MAX_BYTES = 10113
_NO_PEERS = 10005  # also while a cluster's servers are still joining
_NOT_CLUSTERED = 10074
_NO_JETSTREAM = (10039, 10076)
# No leader; a rival commit in flight; a batch that lost a message; too many batches; a stream that is offline.
_PASSING = (10008, 10164, 10176, 10210, 10118)
_PAGE = 512
_PAGE_BYTES = 4 << 20
_PLACE = {"Nats-Stream", "Nats-Subject", "Nats-Sequence", "Nats-Time-Stamp"}  # what a page says of each message
_DOUBT = 30.0  # seconds after a page goes unanswered; a cluster takes longer still to drop a frozen replica
_SHORT_READ = 16  # messages that the leader serves meanwhile, before a page is risked

_encode = msgspec.json.encode
_decode = msgspec.json.decode


class Refused(LedgerError):
    def __init__(self, code: int, description: str) -> None:
        fix = ". The stream is full: raise its max_bytes" if "maximum bytes exceeded" in description else ""
        super().__init__(f"JetStream refused a request: {description} ({code}){fix}")
        self.code = code


class Mismatch(Exception):
    """A guard failed, and nothing was stored. The server names the sequence that it found, but not the subject."""

    def __init__(self, found: int) -> None:
        self.found = found


class Outgoing(NamedTuple):
    subject: str
    data: bytes
    headers: Headers


class Message(msgspec.Struct):
    subject: str
    sequence: int
    data: bytes
    headers: Headers
    stamp: str

    @property
    def time(self) -> float:
        return seconds(self.stamp)


def seconds(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def checked(answer: Msg) -> Any:
    body = _decode(answer.data)
    error = body.get("error")
    if error is None:
        return body
    code = error.get("err_code", 0)
    description = error.get("description", "")
    if code == _WRONG_SEQUENCE:
        found = description.rpartition(" ")[2]
        raise Mismatch(int(found) if found.isdecimal() else 0)
    if code in _PASSING or error.get("code") == 429:
        raise Unavailable(f"JetStream is unavailable: {description}")
    raise Refused(code, description)


async def api(connection: Connection, operation: str, request: Any = None) -> Any:
    async def ask() -> Any:
        try:
            return checked((await connection.request(f"$JS.API.{operation}", _encode(request or {})))[0])
        except (NoResponders, Refused) as error:
            if error.code in _NO_JETSTREAM if isinstance(error, Refused) else not connection.has_jetstream:
                raise LedgerError(
                    f"the NATS server at {connection.where} has no JetStream for this account: start it with "
                    "`jetstream { sync_interval: always }` in its config"
                ) from None
            raise

    return await connection.persist(ask)


class Size(NamedTuple):
    """What the config asks of a stream. None leaves it as it is."""

    replicas: int | None = None
    max_bytes: int | None = None
    new_replicas: int = 3  # for a new stream, if `replicas` is None and there are that many servers

    def config(self) -> dict[str, Any]:
        replicas = {"num_replicas": self.replicas} if self.replicas else {}
        return replicas | ({"max_bytes": self.max_bytes, "discard": "new"} if self.max_bytes else {})


class Stream:
    def __init__(self, connection: Connection, name: str) -> None:
        self.connection = connection
        self.name = name
        self.has_schedules = False
        self._direct = False
        self._direct_get = f"$JS.API.DIRECT.GET.{name}"
        self._doubted_until = 0.0
        self._mirrors: set[str] = set()
        self._may_lag = True
        self._batch_ids = (f"{prefix}{number}" for prefix in [secrets.token_hex(8)] for number in itertools.count())

    def adopt(self, info: Any) -> None:
        self.has_schedules = info["config"].get("allow_msg_schedules", False)
        self._direct = info["config"].get("allow_direct", False)
        # In a cluster a stream can gain replicas at any time.
        self._may_lag = info["config"]["num_replicas"] > 1 or bool(info.get("cluster", {}).get("name"))

    async def info(self, **request: Any) -> Any:
        return await api(self.connection, f"STREAM.INFO.{self.name}", request)

    async def ensure(self, config: dict[str, Any], size: Size) -> Any:
        """Create the stream if it is missing, and give it the size that is asked for."""
        try:
            info = await self.info()
        except Refused as error:
            if error.code != NO_STREAM:
                raise
            info = await self._create({**config, "name": self.name, "allow_direct": True}, size)
        if size.max_bytes and info["config"].get("allow_msg_schedules"):
            raise LedgerError(
                f"the stream {self.name} was made without max_bytes, and NATS cannot add it safely: remove "
                "max_bytes from [nats], or export the ledger and import it into a new namespace"
            )
        wanted = info["config"] | size.config()
        if wanted != info["config"]:
            info = await self.update(wanted)
        self.adopt(info)
        return info

    async def _create(self, config: dict[str, Any], size: Size) -> Any:
        """Waits for peers here, since `persist` would take the refusal for a cut-off server and leave it."""
        deadline = anyio.current_time() + self.connection.timeout
        replicas = size.replicas or size.new_replicas
        while True:
            request = config | size.config() | {"num_replicas": replicas}
            try:
                return await api(self.connection, f"STREAM.CREATE.{self.name}", request)
            except Refused as error:
                if error.code == _NAME_IN_USE:
                    return await self.info()
                if error.code == _NO_PEERS and anyio.current_time() < deadline:
                    await anyio.sleep(0.25)
                elif error.code == _NOT_CLUSTERED and not size.replicas:
                    replicas = 1
                elif error.code == _NO_PEERS and not size.replicas and replicas > 2:
                    replicas = 2  # which still outlasts a dead disk
                else:
                    fix = "Check replicas and max_bytes in [nats]."
                    if error.code == _NEEDS_MAX_BYTES:
                        fix = "Set max_bytes in [nats]."
                    raise LedgerError(f"cannot create {self.name} with replicas = {replicas}: {error}. {fix}") from None

    async def update(self, config: dict[str, Any]) -> Any:
        return await api(self.connection, f"STREAM.UPDATE.{self.name}", config)

    async def subjects(self, filter: str) -> tuple[list[str], int]:
        """Those that hold messages, and a sequence up to which none is missed."""
        found: dict[str, int] = {}
        info = first = await self.info(subjects_filter=filter)
        offset = 0
        while page := info["state"].get("subjects"):
            found.update(page)
            if offset + len(page) >= info.get("total", 0):
                break
            offset += len(page) * 9 // 10  # pages overlap, since subjects that go meanwhile shift the rest down
            info = await self.info(subjects_filter=filter, offset=offset)
        return list(found), first["state"]["last_seq"]

    async def count(self, filter: str, after: int) -> tuple[int, int] | None:
        """The first sequence past `after`, and how many messages there are from it on. Only a hint: any may answer."""
        if not self._direct or anyio.current_time() < self._doubted_until:
            return None
        request = _encode({"seq": after + 1, "next_by_subj": filter, "batch": 1})
        try:
            answers = await self.connection.request(self._direct_get, request, share=0.1, is_last=_ends_page)
        except (Unavailable, Unanswered):
            return None
        if len(answers) == 1:
            return after + 1, 0
        first = answers[0].headers or {}
        end = answers[-1].headers or {}
        return int(first["Nats-Sequence"]), 1 + int(end.get("Nats-Num-Pending", 0))

    async def last(self, subject: str) -> Message | None:
        return await self._from_leader({"last_by_subj": subject})

    async def at(self, sequence: int) -> Message | None:
        return await self._from_leader({"seq": sequence})

    async def _from_leader(self, request: dict[str, Any]) -> Message | None:
        subject = f"$JS.API.STREAM.MSG.GET.{self.name}"
        data = _encode(request)

        async def ask() -> Any:
            answer = (await self.connection.request(subject, data))[0]
            if b'"err_code":%d' % _NO_MESSAGE in answer.data[:120]:
                return None
            return checked(answer)["message"]

        found = await self.connection.persist(ask)
        if found is None:
            return None
        headers = parse_headers(base64.b64decode(found.get("hdrs", "")))
        return Message(found["subject"], found["seq"], base64.b64decode(found.get("data", "")), headers, found["time"])

    async def read(
        self, filter: str, after: int = 0, limit: int | None = None, max_bytes: float = math.inf
    ) -> list[Message]:
        """Stops at `limit` messages, or once it has `max_bytes`.

        Any replica serves pages. The leader says how far they must reach, and serves what they lack.
        """
        newest = 0
        if self._may_lag:
            last = await self.last(filter)
            newest = last.sequence if last else 0
            if newest <= after:
                return []
        found: list[Message] = []
        size = 0
        while (limit is None or len(found) < limit) and size < max_bytes:
            wanted = _PAGE if limit is None else min(_PAGE, limit - len(found))
            doubted = len(found) < _SHORT_READ and anyio.current_time() < self._doubted_until
            request = {"seq": after + 1, "next_by_subj": filter, "batch": wanted}
            page = await self._page(request) if self._direct and not doubted else []
            if page:
                found += page
                after = page[-1].sequence
                weight = weigh(page)
                size += weight
                if len(page) < wanted and weight < _PAGE_BYTES and after >= newest:
                    break
            # The answer "there are none" does not say who gave it, and a mirror may have.
            elif message := await self._from_leader({"seq": after + 1, "next_by_subj": filter}):
                found.append(message)
                after = message.sequence
                size = size + weigh([message])
            else:
                break
        return found

    async def last_of_each(self, filter: str) -> list[Message] | None:
        """The last message of each subject, or None if one page does not hold them all.

        The server finds these in its index of subjects, whereas a `read` with a wildcard walks the stream.
        """
        if not self._direct or anyio.current_time() < self._doubted_until:
            return None
        newest = await self.last(filter) if self._may_lag else None
        if self._may_lag and newest is None:
            return []
        page = await self._page({"multi_last": [filter]})
        if not page:
            if newest or await self.last(filter):
                return None
            return []
        is_stale = newest is not None and page[-1].sequence < newest.sequence
        if is_stale or weigh(page) >= _PAGE_BYTES:
            return None
        return page

    async def last_of(self, subjects: Sequence[str]) -> dict[str, Message] | None:
        """The last message of each that has one, in one request. None unless the answer is whole and not stale."""
        if not self._direct or anyio.current_time() < self._doubted_until:
            return None
        newest = (await self.info())["state"]["last_seq"] if self._may_lag else 0
        page = await self._page({"multi_last": subjects}, up_to=newest)
        if not page or weigh(page) >= _PAGE_BYTES:  # the answer "there are none" does not say who gave it
            return None
        return {message.subject: message for message in page}

    async def _page(self, request: dict[str, Any], up_to: int = 0) -> list[Message]:
        """Empty unless one of the stream's own replicas gave a sound answer, and had the stream `up_to` a sequence."""
        data = _encode(request | {"max_bytes": _PAGE_BYTES})
        try:
            *answers, end = await self.connection.request(self._direct_get, data, share=0.1, is_last=_ends_page)
        except Unavailable:
            return []
        except Unanswered:
            if anyio.current_time() > self._doubted_until:
                logger.warning("a replica of the stream %s does not answer, so its leader serves reads", self.name)
            self._doubted_until = anyio.current_time() + _DOUBT
            return []
        page = []
        previous = "0"
        for answer in answers:
            headers = answer.headers or {}
            if headers.get("Nats-Last-Sequence") != previous or not headers.keys() >= _PLACE:
                return []  # a message was lost on the way
            if headers["Nats-Stream"] != self.name:
                self._note_mirror(headers["Nats-Stream"])
                return []
            previous = headers["Nats-Sequence"]
            page.append(
                Message(headers["Nats-Subject"], int(previous), answer.data, headers, headers["Nats-Time-Stamp"])
            )
        ending = end.headers or {}
        if ending.get("Nats-Last-Sequence") == previous and int(ending.get("Nats-UpTo-Sequence", 0)) >= up_to:
            return page
        return []

    def _note_mirror(self, mirror: str) -> None:
        if mirror not in self._mirrors:
            self._mirrors.add(mirror)
            logger.warning(
                "the mirror %s answers reads of %s. Its answers are ignored, which slows them, and it keeps what is "
                "erased here. Turn its mirror_direct off.", mirror, self.name,
            )  # fmt: skip

    async def write(self, messages: Sequence[Outgoing]) -> int:
        """Store messages atomically, in a row, and return the sequence of the last. Raises `Mismatch`."""
        connection = self.connection

        async def attempt() -> int:
            subject, data, headers = messages[-1]
            if len(messages) > 1:
                id = next(self._batch_ids)
                for number, each in enumerate(messages[:-1], 1):
                    place = {"Nats-Batch-Id": id, "Nats-Batch-Sequence": str(number)}
                    connection.post(each.subject, each.data, each.headers | place)
                place = {"Nats-Batch-Id": id, "Nats-Batch-Sequence": str(len(messages)), "Nats-Batch-Commit": "1"}
                headers = headers | place
            share = 0.3 + len(messages) / 500  # a server that syncs each message takes a while over a long batch
            return int(checked((await connection.request(subject, data, headers, share=share))[0])["seq"])

        return await connection.persist(attempt, repeatable=False)

    async def purge(self, filter: str | None, through: int) -> None:
        if through > 0:  # the server takes a bound of 1 for no bound
            await api(self.connection, f"STREAM.PURGE.{self.name}", {"filter": filter or "", "seq": through + 1})

    async def delete(self, sequence: int) -> None:
        try:
            await api(self.connection, f"STREAM.MSG.DELETE.{self.name}", {"seq": sequence, "no_erase": True})
        except Refused:
            if await self.at(sequence):
                raise


def weigh(messages: list[Message]) -> int:
    """At least what the server counts against a page's `max_bytes`."""
    return sum(len(each.data) + 4096 + sum(len(k) + len(v) for k, v in each.headers.items()) for each in messages)


def _ends_page(answer: Msg) -> bool:
    return "Nats-Sequence" not in (answer.headers or ())
