"""What the kernel stores, and under which names. Any change but an optional field is a change of FORMAT."""

import zlib
from typing import Any, Literal

import msgspec

from ._errors import with_detail
from ._event import Event
from ._trigger import Trigger

FORMAT = 2  # `_triggers/_format.py` says how the formats differ

# Logs
EVENTS = "events"
IDS = "ids"  # (time, key) of each dedupe key, oldest first, so that they can expire
INBOX = "inbox/"
SESSION = "session/"

# Keys
FORMAT_KEY = "format"
CURSOR = "cursor"
TRIGGERS = "triggers"
PLUGINS = "plugins"  # the orders to load and unload that outlast a restart
STATE = "state/"
COLLECTION = "collection/"
SEEN = "seen/"
CANCEL = "cancel/"
DEAD = "dead/"
WORKER = "worker/"
OUTBOX = "outbox/"  # events and messages that an app has committed, on their way to a log
RECEIPT = "receipt/"  # the result of a call, committed with its SQL
FEEDS = "feeds"  # how far each stream of outside messages has been read
PUBLISHED = "published"  # the position of the last event that outside subscribers have been sent
IMPORTING = "importing"
KEYRING = "keyring"  # of an encrypted ledger

# How values start
CONVERTING = b"converting "  # that of `IMPORTING`, while the ledger is being encrypted
SEALED = b"\xfe"  # an encrypted one. No UTF-8 text has this byte.

# Topics of the bus
WOKEN = "woken"
ACCEPTED = "accepted"
ARRIVED = "arrived"  # from the driver: an outside message
POSTED = "posted"  # from the driver: an app's transaction has left something under `OUTBOX`
CHANGED = "changed"  # from the driver: the triggers, or a key named `NAME/changed`
CANCELLED = "cancelled"
ENDED = "ended"  # the name of a session whose turn has ended
LIVE = "live/"
RECAP = "recap"  # asks whoever runs a session to show again what its attempt has shown
CONTROL = "control"
INSISTING = "insisting"

REVIEW = "review"  # the kind of wait of a turn that a restore has held
REVIEW_BEFORE_UNDO = "a restore, before its undo calls"  # what that is about, if the turn was already ending

ANY_WORKER = ""  # a wake that needs no particular handler
NULL = msgspec.Raw(b"null")

# Names of the kernel's own entries in a journal
WAIT = "wait()"
SLEEP = "sleep()"
UNDO = "undo()"
READ = "read()"
TIMER = "timer()"
NOW = "now()"
ID = "id()"
VERSION = "version()"
ENDING = "ending()"  # its id too. The turn has failed or been cancelled, and is being undone.

Effect = Literal["none", "idempotent", "once"]
Write = tuple[Literal["put", "delete", "add", "append"], msgspec.Raw]


def version_key(collection: str) -> str:
    """Collections share a fixed set of these. Sharing costs a second look, never a rerun."""
    return f"{COLLECTION}{zlib.crc32(collection.encode()) % 1024}"


def version_keys_above(key: str) -> list[str]:
    found = []
    end = key.find("/") + 1
    while end:
        found.append(version_key(key[:end]))
        end = key.find("/", end) + 1
    return found


class LogEntry(msgspec.Struct, frozen=True):
    kind: str
    data: Any


class Usage(msgspec.Struct, frozen=True):
    """What one call consumed."""

    call: str
    amounts: dict[str, int | float]


class Tally(msgspec.Struct, frozen=True, array_like=True):
    """The calls that a turn made to one tool from one caller: another tool, or "" for the handler.

    Of those, `effects` had an effect, themselves or through their own calls, and `staged` staged a write or an event.
    `doubts` failed, and may have had an effect all the same. `effects` is None if an earlier release ran the turn.
    """

    name: str
    caller: str
    count: int
    result_bytes: int
    effects: int | None = None
    doubts: int = 0
    staged: int = 0


class PastEffect(msgspec.Struct, frozen=True, omit_defaults=True):
    """A call with which a finished turn changed something, or may have. Its `arguments` are None if they were not kept.

    One that is `repeated` runs again if a fork asks for it. One that `is_later` was made by a later turn.
    """

    name: str
    arguments: dict[str, Any] | None
    result: Any = None
    failed: bool = False
    caller: str = ""  # the tool or the child's handler that made it, unless the turn itself did
    repeated: bool = False
    is_later: bool = False
    digest: str = ""  # of arguments that were not kept, if it is known: see `argument_digests`


class KeptCall(msgspec.Struct, frozen=True, array_like=True):
    """Of a call whose caller has said `keep_calls`. `arguments` are null if they were too large."""

    label: str
    caller: str
    arguments: msgspec.Raw


class Problem(msgspec.Struct, frozen=True, omit_defaults=True):
    message: str
    code: str
    retry: bool
    detail: str = ""  # the exception behind it, with its place. It is for operators, and never for the caller.
    data: Any = None  # what the tool's `describe_error` made of its exception

    @property
    def whole(self) -> str:
        return with_detail(self.message, self.detail)


class Read(msgspec.Struct, omit_defaults=True):
    """What a frame's own code was shown of a key or a collection."""

    stored: dict[str, msgspec.Raw]  # in the ledger
    last: str | None = None  # the key at which a scan's limit ended it
    shown: dict[str, msgspec.Raw] | None = None  # if what the frames above had staged made that differ
    repeats: bool = False  # it saw the same as the frame's last read of that name


class Entry(msgspec.Struct, omit_defaults=True, gc=False):
    """One step in a journal. It is in no cycle, and a busy worker holds thousands, so the collector skips it."""

    id: str
    name: str
    path: tuple[str, ...] = ()  # the calls above it
    effect: Effect = "none"
    done: bool = True
    binding: bool = False
    order: int = 0  # its place among the outcomes that the turn's code was handed
    arguments: str | None = None  # of a keyed call, a digest; it is compared until the entry is binding
    result: msgspec.Raw = NULL
    error: Problem | None = None
    seen: dict[str, str] = {}  # the digest of each key and collection that it read
    writes: dict[str, list[Write]] = {}
    log: tuple[LogEntry, ...] = ()
    events: tuple[Event, ...] = ()
    deliveries: tuple[tuple[Trigger, Event], ...] = ()
    child: tuple[str, str] | None = None  # the session and turn that a send started
    sketch: Any = None  # of an effect's arguments, to say how those of a rerun differ
    time: float = 0.0  # when an unfinished effect or wait started, or an effect failed in doubt
    line: str | None = None  # of the code that asked for an effect
    branch: str = ""  # the task that asked, if its frame had several
    alias: str = ""  # its id among the steps of that task alone
    before: int = 0  # if a rerun put it in ahead of a recorded outcome, that one's order
    abandoned: bool = False  # its caller was cancelled. `order` is then when the caller went on.
    waited: bool = False  # it is a wait that has ended, or there was one below it. Of a timer: it is a sleep's.
    seconds: float | None = None  # the length of a sleep or a timer
    read: Read | None = None
    polled: bool = False  # it read a key that its code went on to read again, and what it saw is not in use
    recheck: bool = False  # though it binds, `arguments` are compared: a key that they may rest on is read again
    kept: KeptCall | None = None


class Delivery(msgspec.Struct, omit_defaults=True):
    """An entry of an inbox. Its id is the id of the turn that handles it."""

    id: str
    event: Event
    handler: str
    scope: str | None = None
    trigger: str | None = None
    options: dict[str, Any] = {}
    context: dict[str, Any] = {}
    reply: str | None = None
    reply_key: str | None = None
    journal: list[Entry] = []  # of the dead letter that this retries
    undoes: str | None = None  # a session. The turn then makes one undo call for it, and the handler does not run.
    priority: int = 0
    more_undos: bool = False  # other undo calls follow this one, so its end need not wake the session


class Dead(msgspec.Struct):
    session: str | None  # None if routing could not name one
    delivery: Delivery
    error: str
    time: float


class TurnRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """A finished turn. A retried dead letter ends a second time under the same `id`."""

    id: str
    number: int
    handler: str
    event: Event
    status: Literal["committed", "failed", "cancelled"]
    time: float
    scope: str | None = None
    result: Any = None
    error: str | None = None
    log: list[LogEntry] = []
    usage: list[Usage] = []
    calls: list[Tally] = []
    wrote: list[str] = []
    emitted: list[str] = []
    children: list[tuple[str, str]] = []
    position: int = 0  # in the session's log: pass it as `after` to read on
    context: dict[str, Any] = {}  # what its sender gave. A child's is its parent's, and is not kept again.
    copied_from: str | None = None  # the session in which it ran, if a fork has copied it
    trigger: str | None = None  # that sent it its event
    kept_calls: list[tuple[str, PastEffect]] = []  # the effects that tools made, with any label from `keep_calls`


class Head(msgspec.Struct, frozen=True, array_like=True):
    """Where a session stands. Each of its records carries this, so the last one alone is enough."""

    cursor: int = 0  # the position of the last inbox entry handled
    turns: int = 0
    scope: str | None = None

    def scope_for(self, offered: str | None) -> str | None:
        """The scope of the next turn. A session's first turn fixes it."""
        return self.scope if self.turns else offered


class Wait(msgspec.Struct, frozen=True, array_like=True):
    """One thing that a turn waits for. `kind` and `about` are for whoever looks at the session."""

    key: str
    kind: str
    about: str
    since: float
    until: float | None
    held: bool = False  # it is in no journal


class Status(msgspec.Struct, omit_defaults=True):
    """How an unfinished turn has fared."""

    attempts: int = 0
    failures: int = 0
    takeovers: int = 0
    deaths: int = 0  # of those, the last ones in a row with no new step done between them
    steps_at_death: int = 0
    died_at: float = 0.0  # when the last was counted
    calm_at: float | None = None  # when its next chance is due, while it stands aside
    alone: bool = False  # since the last death, it has had a worker to itself
    waiting: list[str] = []
    watched: list[str] = []  # the keys that name it as a waiter
    resume_at: float | None = None
    noted_at: float = 0.0  # when `resume_at` was set, which shows a clock that has been set back since
    log: tuple[int, list[msgspec.Raw]] | None = None  # at a wait: how much of the last wait's log stands, and the rest
    waits: list[Wait] = []
    errors: list[tuple[float, str]] = []  # of the last few attempts that failed, each with its time
    has_read_anew: bool = False  # a rerun was given a key's new value, so the recorded order no longer binds
    stalls: int = 0  # reruns since it was last parked that could not get a lock
    read_when_held: dict[str, str] = {}  # the digests of some keys that it had read, if it was last held
    lost_while_held: bool = False  # what it had read changed during a hold, so it now stays awake for them

    def clear_deaths(self) -> None:
        """An attempt has stopped, and its worker lives."""
        self.deaths = 0
        self.alone = False

    def clear_waits(self) -> None:
        self.waiting = []
        self.waits = []
        self.resume_at = None

    def awaits_review_before_undo(self) -> bool:
        """A cancel ends any other wait. This turn was already ending, and its undo calls may have been made."""
        return bool(self.waits) and self.waits[0].kind == REVIEW and self.waits[0].about == REVIEW_BEFORE_UNDO

    def with_holds(self) -> "Status":
        """As if a turn that is held were waiting."""
        return msgspec.structs.replace(self, waiting=self.waiting or [wait.key for wait in self.waits if wait.held])

    def due_in(self, now: float) -> float | None:
        if self.resume_at is None:
            return None
        return self.resume_at - now if now > self.noted_at - 5 else 0.0


class Progress(msgspec.Struct, tag="progress", omit_defaults=True):
    """A session record that adds to the journal of the unfinished turn."""

    head: Head
    since: int  # the journal is the records after this position
    turn: str
    status: Status
    nonce: str  # lets a writer know its own record after a commit of unknown outcome, and a cancel's by its CANCEL key
    entries: list[Entry] = []
    forget: list[str] = []
    usage: list[Usage] = []


class Edge(msgspec.Struct, tag="edge"):
    """A session record that ends a turn."""

    head: Head
    turn: TurnRecord


class EdgeHead(msgspec.Struct, tag="edge"):
    """An `Edge`, read without its turn."""

    head: Head
