"""What the ledger holds for one limit and one value of its key, and the arithmetic on it."""

import math
from collections.abc import Iterable

import msgspec

from quiesce.contracts.limits import Spending

from ._limit import Limit

_MINUTE = 60.0
_SLOTS = 30  # in a window. What was spent counts to the end of its slot, so a window is never cut short.


class Claim(msgspec.Struct, omit_defaults=True):
    """A call or a turn that wants a permit. Its `ticket` is the same on every attempt."""

    ticket: str
    session: str
    turn: str
    expected: Spending = msgspec.field(default_factory=Spending)
    counts: bool = True  # towards a rate. A turn that resumes has been counted.
    lapsed: bool = False  # it was called and has not come, so its place is no longer kept
    is_nested: bool = False  # the call that makes it holds a permit
    misses: int = 0  # how often one limit has called it while another had no room
    waits_elsewhere: bool = False  # its place here is kept while it queues at another bucket


class Permit(msgspec.Struct):
    worker: str
    expected: Spending


Window = list[tuple[float, float]]  # amounts, each after the time until which it counts


class Bucket(msgspec.Struct, omit_defaults=True):
    """Only `permits` and the windows bound what runs. `called` keeps newcomers from pushing in, and no more."""

    limit: Limit
    permits: dict[str, Permit] = {}
    called: dict[str, Claim] = {}  # by ticket
    first: int = 0  # its queue is the numbered keys from this one
    end: int = 0  # to before this one
    calls: Window = []
    tokens: Window = []
    money: Window = []
    has_nested: bool = False  # a nested claim has come since the bucket was last empty
    due: float | None = None  # until then its queue cannot move, and nobody need look at it

    @property
    def queued(self) -> int:
        return self.end - self.first

    @property
    def is_empty(self) -> bool:
        return not (self.permits or self.called or self.queued or self.calls or self.tokens or self.money)

    @property
    def next_change(self) -> float | None:
        return min((until for until, _ in (*self.calls, *self.tokens, *self.money)), default=None)

    def pass_time(self, now: float) -> None:
        self.calls = _current(self.calls, now, self.limit.per)
        self.tokens, self.money = _current(self.tokens, now, _MINUTE), _current(self.money, now, _MINUTE)

    def has_room(self, claim: Claim, *, behind_called: bool) -> bool:
        limit = self.limit
        ahead = [each for each in self.called.values() if behind_called and self._keeps_place_of(each)]
        if limit.concurrency and len(self.permits) + len(ahead) >= limit.concurrency:
            return False
        if limit.rate and claim.counts and _total(self.calls) + sum(each.counts for each in ahead) >= limit.rate:
            return False
        coming = [*(each.expected for each in self.permits.values()), *(each.expected for each in ahead)]
        tokens = _total(self.tokens) + sum(each.tokens for each in coming)
        money = _total(self.money) + sum(each.money for each in coming)
        if not _fits(claim.expected.tokens, tokens, limit.tokens_per_minute):
            return False
        return _fits(claim.expected.money, money, limit.money_per_minute)

    def _keeps_place_of(self, claim: Claim) -> bool:
        """One that waits elsewhere may wait for the very permit that a nested claim's caller holds."""
        return not claim.lapsed and not (claim.waits_elsewhere and self.has_nested)

    def grant(self, id: str, claim: Claim, worker: str, now: float) -> None:
        limit = self.limit
        if limit.rate and claim.counts:
            _add(self.calls, 1, now, limit.per)
        if limit.concurrency or limit.tokens_per_minute or limit.money_per_minute:
            self.permits[id] = Permit(worker, claim.expected)

    def give_back(self, id: str, spent: Spending | None, now: float) -> None:
        """Where nobody knows what was spent, it counts as what was expected."""
        permit = self.permits.pop(id, None)
        if permit:
            spent = spent or permit.expected
            if self.limit.tokens_per_minute and spent.tokens:
                _add(self.tokens, spent.tokens, now, _MINUTE)
            if self.limit.money_per_minute and spent.money:
                _add(self.money, spent.money, now, _MINUTE)


def _fits(wanted: float, taken: float, most: float | None) -> bool:
    """A request that is larger than the limit itself goes alone."""
    return most is None or not taken or taken + wanted <= most


def _total(window: Iterable[tuple[float, float]]) -> float:
    return sum(amount for _, amount in window)


def _add(window: Window, amount: float, now: float, length: float) -> None:
    slot = length / _SLOTS
    until = math.floor(now / slot + 1) * slot + length
    if window and window[-1][0] == until:
        amount += window.pop()[1]
    window.append((until, amount))


def _current(window: Window, now: float, length: float) -> Window:
    latest = now + 2 * length  # anything later was written before the clock was set back
    return [(until if until < latest else now + length, amount) for until, amount in window if until > now]
