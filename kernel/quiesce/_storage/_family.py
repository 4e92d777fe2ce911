"""What belongs to a turn or a session. A cancel, an undo, a deletion and retention all ask here.

A turn's family is the turns that it sent to, and theirs in turn. A session that was made for one of them belongs to it
whole: `child-TURN`, and `undo-...`. So do the sessions `child-TURN-0`, `child-TURN-1` and so on, to which a child may
deliver work. Each of those is found through the one before it, so they are numbered with no gap, and go last first.
"""

import re
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from .._values._decoding import decode_delivery
from .._values._errors import Fenced
from .._values._records import INBOX, Delivery
from ._inbox import cancel_unfinished, is_cancelled, session_exists
from ._runtime import Runtime
from ._session import Session, read_turns

_MADE_FOR_A_TURN = re.compile(r"(?P<first>(?P<kind>child|undo)-[0-9a-f]{20})(?:-(?P<number>\d+))?")

Branch = tuple[str, str | None]  # a session, and one of its turns or else all of them


class Unfinished(NamedTuple):
    session: str
    turn: str
    is_current: bool  # or else it is queued behind another
    is_undo: bool
    has_undos: bool  # known only if the search went through unfinished turns


class Family(NamedTuple):
    """In both lists, whatever started a thing comes before it."""

    unfinished: list[Unfinished]
    sessions: list[str]  # those that belong to it whole


def is_made_for_a_turn(session: str) -> bool:
    return _MADE_FOR_A_TURN.fullmatch(session) is not None


async def find_family(runtime: Runtime, roots: Iterable[Branch], *, through_unfinished: bool = False) -> Family:
    """The roots and their descendants. A turn that has not ended stops its own, so a cancel need not look past it."""
    family = Family([], [])
    queue = deque((_widened(root), True) for root in roots)
    seen: set[Branch] = set()
    while queue:
        branch, is_owned = queue.popleft()
        if branch in seen:
            continue
        seen.add(branch)
        session, turn = branch
        is_owned = is_owned and turn is None  # what a shared session's turn has started is that session's
        if is_owned:
            family.sessions.append(session)
        unfinished, below = await _look_at(runtime, branch, through_unfinished)
        family.unfinished.extend(unfinished)
        queue.extend((each, is_owned) for each in below)
    return family


async def is_needed(runtime: Runtime, session: str) -> bool:
    """Whether a cancel or a deletion may yet have to go through a finished session, to reach what it started."""
    if not is_made_for_a_turn(session):
        return bool((await find_family(runtime, [(session, None)])).unfinished)
    _, below = await _look_at(runtime, (session, None), through_unfinished=False)
    for name, turn in below:
        if turn is None and await session_exists(runtime.ledger, name):
            return True
    return bool((await find_family(runtime, below)).unfinished)


async def cancel_turn(runtime: Runtime, session: str, turn: str | None) -> bool:
    """Cancel a turn, by default the session's current one. Of a turn that has ended, cancel the descendants."""
    if await cancel_unfinished(runtime, session, turn):
        return True
    if not turn:
        return False
    return bool((await cancel_family(runtime, [(session, turn)])).unfinished)


async def cancel_family(runtime: Runtime, roots: Iterable[Branch], *, through_unfinished: bool = False) -> Family:
    """Cancel every unfinished turn but the undo calls. The turns that it returns may not have ended yet."""
    roots = list(roots)
    while True:
        family = await find_family(runtime, roots, through_unfinished=through_unfinished)
        has_missed = False
        # Those that are queued go first, so that none begins because the one before it has gone.
        for each in sorted(family.unfinished, key=lambda each: each.is_current):
            if each.is_undo or await is_cancelled(runtime.ledger, each.turn):
                continue
            if not await cancel_unfinished(runtime, each.session, each.turn):
                has_missed = True  # it has ended since, and may have started more
                if is_made_for_a_turn(each.session):  # its turns may follow each other faster than a search
                    await cancel_unfinished(runtime, each.session, None)
        if not has_missed:
            return family


def _widened(branch: Branch) -> Branch:
    session, turn = branch
    if session == f"child-{turn}" or (session.startswith("undo-") and is_made_for_a_turn(session)):
        return session, None
    return branch


async def _look_at(runtime: Runtime, branch: Branch, through_unfinished: bool) -> tuple[list[Unfinished], list[Branch]]:
    """The inbox is read first, so a turn that ends meanwhile is seen twice and not missed."""
    name, turn = branch
    session = await Session(runtime, name).load()
    inbox = [decode_delivery(record.value) for record in await runtime.ledger.read(INBOX + name, session.head.cursor)]
    unfinished = []
    children: list[tuple[str, str]] = []
    for delivery in inbox:
        if turn not in (None, delivery.id):
            continue
        is_current = delivery is inbox[0]
        has_undos = False
        if is_current and through_unfinished:
            children, has_undos = await _started_by(session, delivery)
        unfinished.append(Unfinished(name, delivery.id, is_current, bool(delivery.undoes), has_undos))
    if turn is None or not unfinished:
        for record in await read_turns(runtime.ledger, name):
            if turn in (None, record.id):
                children += record.children
    below = [_widened(child) for child in children]
    following = _following(name)
    if turn is None and following and await session_exists(runtime.ledger, following):
        below.append((following, None))
    return unfinished, below


async def _started_by(session: Session, delivery: Delivery) -> tuple[list[tuple[str, str]], bool]:
    with suppress(Fenced):  # it has ended meanwhile, so its record names them
        journal = await session.journal(delivery)
        return journal.children(), bool(journal.undos())
    return [], False


def _following(session: str) -> str | None:
    name = _MADE_FOR_A_TURN.fullmatch(session)
    if name is None or name["kind"] != "child":
        return None
    if name["number"] is None:
        return f"{session}-0"
    return f"{name['first']}-{int(name['number']) + 1}"
