"""What the kernel relies on in a ledger and a bus, as tests that any driver can inherit."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import anyio
import pytest

from ..drivers import Batch, Claim, Conflict, Driver, Lease, Ledger, Span, Stored, Wake
from ._process import OpenDriver

T = TypeVar("T")

_LONG = 600.0
_PATIENCE = 30.0
_NAMES = ["a", "A", "a.b", "a/b", "a b", "*", ">", "a.*", "a.>", ".", "%", "_", "a%2Eb", "$x", "é", "😀", "x" * 512]


async def _eventually(look: Callable[[], Awaitable[T | None]]) -> T:
    with anyio.fail_after(_PATIENCE):
        while not (found := await look()):
            await anyio.sleep(0.01)
    return found


async def _values(ledger: Ledger, log: str, after: int = 0, limit: int | None = None) -> list[bytes]:
    return [record.value for record in await ledger.read(log, after, limit)]


async def _append(ledger: Ledger, log: str, *values: bytes) -> int:
    return (await ledger.commit(Batch(appends=[(log, value) for value in values])))[log]


async def _wake(ledger: Ledger, session: str, handler: str = "h") -> None:
    await ledger.commit(Batch(appends=[("inbox/" + session, b"1")], wakes=[(session, handler)]))


def _claiming(session: str, ttl: float, granted: list[Lease]) -> Batch:
    claim = Claim([session], ttl, granted.append)
    return Batch(appends=[("inbox/" + session, b"1")], wakes=[(session, "h"), (session, "g")], claim=claim)


async def _take(ledger: Ledger, handlers: Sequence[str] = ("h",), ttl: float = _LONG) -> Lease:
    (lease,) = await _eventually(lambda: ledger.take(handlers, 1, ttl))
    return lease


async def _quiet(ledger: Ledger) -> None:
    async def nothing_pending() -> bool:
        return not await ledger.pending(["h"])

    await _eventually(nothing_pending)


class DriverContract:
    """Subclass it as `Test...`, with a fixture `open_driver`: a function whose every call opens the same, new store.

    `ttl` is the shortest lease or delay that the driver can time.
    """

    pytestmark = pytest.mark.anyio
    ttl = 0.05

    @pytest.fixture
    async def driver(self, open_driver: OpenDriver) -> AsyncIterator[Driver]:
        async with open_driver() as driver:
            yield driver

    @pytest.fixture
    async def peer(self, open_driver: OpenDriver, driver: Driver) -> AsyncIterator[Driver]:
        async with open_driver() as peer:
            yield peer

    @pytest.fixture
    def ledger(self, driver: Driver) -> Ledger:
        return driver.ledger

    # Keys

    async def test_a_key_never_written_has_version_zero(self, ledger: Ledger) -> None:
        assert await ledger.get("k") == Stored(None, 0)

    async def test_each_write_gives_a_version_never_seen_before(self, ledger: Ledger) -> None:
        versions = [0]
        for value in (b"1", b"1", None, b"1", b""):
            await ledger.commit(Batch(puts={"k": value}))
            stored = await ledger.get("k")
            assert stored.value == value
            if value is not None:
                assert stored.version not in versions
                versions.append(stored.version)

    async def test_a_deleted_key_is_guarded_by_the_version_that_get_returns(self, ledger: Ledger) -> None:
        await ledger.commit(Batch(puts={"k": b"1"}))
        before = await ledger.get("k")
        await ledger.commit(Batch(puts={"k": None, "never": None}))
        with pytest.raises(Conflict):
            await ledger.commit(Batch(expect_keys={"k": before.version}, puts={"k": b"2"}))
        for key in ("k", "never"):
            guard = {key: (await ledger.get(key)).version}
            await ledger.commit(Batch(expect_keys=guard, puts={key: b"3"}))
            with pytest.raises(Conflict):
                await ledger.commit(Batch(expect_keys=guard, puts={key: b"4"}))

    async def test_scan_lists_what_exists_under_a_prefix_in_order(self, ledger: Ledger) -> None:
        await ledger.commit(Batch(puts=dict.fromkeys(["s/b", "s/a/x", "s/a", "s/c", "s", "s0", "t/a", "s/é"], b"1")))
        await ledger.commit(Batch(puts={"s/c": None}))
        assert await ledger.scan("s/") == [(key, await ledger.get(key)) for key in ("s/a", "s/a/x", "s/b", "s/é")]
        assert [key for key, _ in await ledger.scan("s/a/")] == ["s/a/x"]
        assert await ledger.scan("none/") == []

    async def test_no_name_is_special(self, ledger: Ledger) -> None:
        for name in _NAMES:
            both = "n/" + name
            await ledger.commit(Batch({both: 0}, {both: 0}, {both: name.encode()}, [(both, b"log " + name.encode())]))
        assert [(key, stored.value) for key, stored in await ledger.scan("n/")] == [
            ("n/" + name, name.encode()) for name in sorted(_NAMES)
        ]
        assert await ledger.logs("n/") == ["n/" + name for name in sorted(_NAMES)]
        for name in _NAMES:
            assert await _values(ledger, "n/" + name) == [b"log " + name.encode()]
            await _wake(ledger, name, name)
            assert (await _take(ledger, [name])).session == name

    async def test_values_are_any_bytes(self, ledger: Ledger) -> None:
        value = bytes(range(256)) * 8192
        await ledger.commit(Batch(puts={"k": value}, appends=[("log", value)]))
        assert (await ledger.get("k")).value == value
        assert await _values(ledger, "log") == [value]

    # Logs

    async def test_an_empty_log(self, ledger: Ledger) -> None:
        assert (await ledger.read("log"), await ledger.last("log"), await ledger.logs("l/")) == ([], None, [])

    async def test_a_log_keeps_order_and_reads_from_any_position(self, ledger: Ledger) -> None:
        positions = await ledger.commit(Batch(appends=[("a", b"1"), ("b", b"x"), ("a", b"2")]))
        last = await _append(ledger, "a", b"3")
        one, two, three = await ledger.read("a")
        assert 0 < one.position < two.position < three.position == last
        assert positions == {"a": two.position, "b": (await ledger.read("b"))[0].position}
        assert await ledger.last("a") == three
        assert await _values(ledger, "a", one.position) == [b"2", b"3"]
        assert await _values(ledger, "a", 0, 2) == [b"1", b"2"]
        assert await _values(ledger, "a", last) == []

    async def test_a_large_batch_and_a_long_read(self, ledger: Ledger) -> None:
        values = [b"%d" % number for number in range(1500)]
        await _append(ledger, "log", *values)
        assert await _values(ledger, "log") == values

    async def test_a_trim_spares_everything_outside_its_range(self, ledger: Ledger) -> None:
        first, _, third, _ = [await _append(ledger, "a", value) for value in (b"1", b"2", b"3", b"4")]
        await _append(ledger, "b", b"x")
        await ledger.commit(Batch(appends=[("a", b"5")], trims=[("a", first, third)]))
        assert [value for value in await _values(ledger, "a") if value not in (b"2", b"3")] == [b"1", b"4", b"5"]
        assert await _values(ledger, "b") == [b"x"]

    async def test_a_trim_happens_in_the_end_and_its_positions_are_not_used_again(self, ledger: Ledger) -> None:
        async def is_empty() -> bool:
            return not await ledger.read("a")

        last = await _append(ledger, "a", b"1", b"2")
        await ledger.commit(Batch(trims=[("a", 0, last)]))
        await _eventually(is_empty)
        assert await _append(ledger, "a", b"3") > last

    # Pages, through the ledger's own methods if it has them

    async def test_a_page_of_keys_or_logs_is_its_part_of_the_whole(self, ledger: Ledger, peer: Driver) -> None:
        spans = [
            Span("n/", after, before, limit, reverse)
            for after, before in [("", None), ("n/a", None), ("", "n/a/b"), ("n/%", "n/b"), ("n/b", "n/a"), ("m", "o")]
            for limit in (None, 0, 1, 4)
            for reverse in (False, True)
        ]
        for written, deleted in ((_NAMES[::2], []), (_NAMES[1::2], _NAMES[:6:2])):
            names = ["n", "n0", *("n/" + name for name in written)]
            puts = {**dict.fromkeys(names, b"1"), **dict.fromkeys(("n/" + name for name in deleted), None)}
            await peer.ledger.commit(Batch(puts=puts, appends=[(name, b"1") for name in names]))
            keys, logs = await ledger.scan("n/"), await ledger.logs("n/")
            for span in spans:
                step = -1 if span.reverse else 1
                assert await ledger.scan_page(span) == [row for row in keys if span.holds(row[0])][::step][: span.limit]
                assert await ledger.logs_page(span) == [log for log in logs if span.holds(log)][::step][: span.limit]

    async def test_a_log_reads_back_from_any_position(self, ledger: Ledger) -> None:
        assert await ledger.read_back("log", None, 5) == []
        for own, others in ((60, 1), (1, 300), (40, 40), (2, 0)):
            await _append(ledger, "log", *[b"%d" % number for number in range(own)])
            await ledger.commit(Batch(appends=[("other", b"1")] * others))
        records = await ledger.read("log")
        for end in (0, 1, 30, 61, 100, len(records)):
            before = records[end].position if end < len(records) else None
            for limit in (1, 7, 200):
                assert await ledger.read_back("log", before, limit) == records[:end][::-1][:limit]

    async def test_a_page_of_a_log_ends_at_its_limit_or_once_it_has_its_bytes(self, ledger: Ledger) -> None:
        await _append(ledger, "log", *[b"%010d" % number for number in range(6)])
        records = await ledger.read("log")
        assert await ledger.read_page("log", 0, 2, 1000) == records[:2]
        assert await ledger.read_page("log", 0, 200, 21) == records[:3]
        assert await ledger.read_page("log", records[3].position, 200, 1) == records[4:5]
        assert await ledger.read_page("log", records[5].position, 200, 1000) == []

    # Commits

    @pytest.mark.parametrize("stale", ["key", "absent key", "log", "empty log"])
    async def test_one_stale_guard_stops_the_whole_batch(self, ledger: Ledger, stale: str) -> None:
        await ledger.commit(Batch(puts={"k": b"0"}, appends=[("log", b"0")]))
        version, position = (await ledger.get("k")).version, (await ledger.read("log"))[0].position
        await ledger.commit(Batch(puts={"k": b"1"}, appends=[("log", b"1")]))
        batch = Batch({}, {}, {"new": b"1"}, [("out", b"1")], [("log", 0, position)], [("s", "h")])
        batch.expect_keys = {"key": {"k": version}, "absent key": {"k": 0}}.get(stale, {"other": 0})
        batch.expect_logs = {"log": {"log": position}, "empty log": {"log": 0}}.get(stale, {"out": 0})
        with pytest.raises(Conflict):
            await ledger.commit(batch)
        assert ((await ledger.get("new")).value, await ledger.read("out")) == (None, [])
        assert await _values(ledger, "log") == [b"0", b"1"]
        assert not await ledger.pending(["h"])

    async def test_a_guard_changes_nothing(self, ledger: Ledger) -> None:
        await ledger.commit(Batch(puts={"k": b"1"}))
        position = await _append(ledger, "log", b"1")
        guards = {"k": (await ledger.get("k")).version, "absent": 0}
        for _ in range(2):
            await ledger.commit(Batch(guards, {"log": position, "empty": 0}, {"other": b"1"}))
        assert [(await ledger.get(key)).value for key in guards] == [b"1", None]
        assert (await _values(ledger, "log"), await _values(ledger, "empty")) == ([b"1"], [])

    async def test_racing_writers_lose_no_update(self, driver: Driver, peer: Driver) -> None:
        async def increment(ledger: Ledger) -> None:
            for _ in range(5):
                while True:
                    stored = await ledger.get("n")
                    value = b"%d" % (int(stored.value or 0) + 1)
                    with suppress(Conflict):
                        await ledger.commit(Batch({"n": stored.version}, {}, {"n": value}, [("log", value)]))
                        break

        async with anyio.create_task_group() as tasks:
            for each in (driver, peer, driver, peer):
                tasks.start_soon(increment, each.ledger)
        assert await _values(peer.ledger, "log") == [b"%d" % number for number in range(1, 21)]

    async def test_of_two_batches_that_guard_what_the_other_writes_one_lands(
        self, driver: Driver, peer: Driver
    ) -> None:
        async def write(ledger: Ledger, read: str, written: str) -> None:
            with suppress(Conflict):
                await ledger.commit(Batch(expect_keys={read: 0}, puts={written: b"1"}))

        for at in range(10):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(write, driver.ledger, f"{at}/a", f"{at}/b")
                tasks.start_soon(write, peer.ledger, f"{at}/b", f"{at}/a")
            assert len(await peer.ledger.scan(f"{at}/")) == 1

    async def test_a_commit_that_has_returned_is_seen_by_every_reader(self, ledger: Ledger, peer: Driver) -> None:
        for value in (b"1", b"2", b"3"):
            position = (await ledger.commit(Batch(puts={"s/k": value}, appends=[("log", value)])))["log"]
            assert (await peer.ledger.get("s/k")).value == value
            assert [stored.value for _, stored in await peer.ledger.scan("s/")] == [value]
            assert await _values(peer.ledger, "log", position - 1) == [value]

    async def test_everything_outlasts_the_driver(self, open_driver: OpenDriver) -> None:
        async with open_driver() as first:
            await first.ledger.commit(Batch(puts={"k": b"1"}, appends=[("log", b"1")], wakes=[("s", "h")]))
            before = await first.ledger.get("k"), await first.ledger.read("log")
        async with open_driver() as second:
            assert (await second.ledger.get("k"), await second.ledger.read("log")) == before
            assert (await _take(second.ledger)).session == "s"

    # Wakes and leases

    async def test_a_wake_is_pending_until_its_lease_is_released(self, ledger: Ledger) -> None:
        assert await ledger.take(["h"], 1, _LONG) == []
        await _wake(ledger, "s")
        assert await ledger.pending(["h"])
        lease = await _take(ledger)
        assert (lease.session, lease.taken_over, await ledger.pending(["h"])) == ("s", False, True)
        await ledger.release(lease)
        await _quiet(ledger)
        assert await ledger.take(["h"], 1, _LONG) == []

    async def test_a_wake_is_only_for_its_handler(self, ledger: Ledger) -> None:
        await _wake(ledger, "s", "theirs")
        assert (await ledger.take(["h", ""], 1, _LONG), await ledger.pending(["h", ""])) == ([], False)
        await _wake(ledger, "t", "")
        assert (await _take(ledger, ["h", ""])).session == "t"

    async def test_sessions_are_taken_longest_due_first_and_up_to_the_limit(self, ledger: Ledger) -> None:
        for session in "cab":
            await _wake(ledger, session)
        assert [(await _take(ledger)).session for _ in range(3)] == ["c", "a", "b"]

    async def test_a_session_has_one_lease_at_a_time(self, ledger: Ledger, peer: Driver) -> None:
        await _wake(ledger, "s", "h")
        await _wake(ledger, "s", "g")
        (lease,) = await _eventually(lambda: ledger.take(["h", "g"], 5, _LONG))
        await _wake(ledger, "s")
        assert (await peer.ledger.take(["h", "g"], 5, _LONG), await peer.ledger.claim("s", _LONG)) == ([], None)
        assert await ledger.renew([lease], _LONG) == []

    async def test_a_wake_during_a_lease_outlasts_it(self, ledger: Ledger, peer: Driver) -> None:
        await _wake(ledger, "s")
        lease = await _take(ledger)
        await _wake(peer.ledger, "s")
        await ledger.release(lease, Wake("h", _LONG, idle=True))
        assert await ledger.pending(["h"])
        assert (await _take(ledger)).session == "s"

    async def test_a_claim_needs_no_wake_and_clears_earlier_ones(self, ledger: Ledger) -> None:
        assert await ledger.claim("quiet", _LONG)
        await _wake(ledger, "s")
        lease = await ledger.claim("s", _LONG)
        assert lease and not lease.taken_over
        await ledger.release(lease)
        for spurious in await ledger.take(["h"], 1, _LONG):  # a wake too many costs only a look
            await ledger.release(spurious)
        await _quiet(ledger)

    async def test_a_commit_that_claims_a_session_leases_it_or_leaves_it_to_be_taken(
        self, ledger: Ledger, peer: Driver
    ) -> None:
        granted: list[Lease] = []
        await ledger.commit(_claiming("s", _LONG, granted))
        (lease,) = granted or [await _take(ledger)]
        assert (lease.session, lease.taken_over, await peer.ledger.pending(["h"])) == ("s", False, True)
        assert (await peer.ledger.take(["h", "g"], 5, _LONG), await ledger.renew([lease], _LONG)) == ([], [])
        await ledger.release(lease)
        await _quiet(peer.ledger)

    async def test_a_commit_claims_no_session_that_is_held_and_none_if_it_fails(
        self, ledger: Ledger, peer: Driver
    ) -> None:
        granted: list[Lease] = []
        held = await peer.ledger.claim("held", _LONG)
        assert held
        await ledger.commit(_claiming("held", _LONG, granted))
        stale = _claiming("s", _LONG, granted)
        stale.expect_logs["inbox/held"] = 0
        with pytest.raises(Conflict):
            await ledger.commit(stale)
        await peer.ledger.release(held)
        assert (granted, (await _take(ledger)).session) == ([], "held")
        assert await peer.ledger.claim("s", _LONG)

    async def test_a_wake_during_a_commits_lease_outlasts_it(self, ledger: Ledger, peer: Driver) -> None:
        granted: list[Lease] = []
        await ledger.commit(_claiming("s", _LONG, granted))
        (lease,) = granted or [await _take(ledger)]
        await peer.ledger.commit(_claiming("s", _LONG, granted))
        await ledger.release(lease)
        assert (len(granted) <= 1, (await _take(peer.ledger)).session) == (True, "s")

    async def test_a_session_that_a_commit_claimed_is_taken_over_once_its_lease_runs_out(
        self, ledger: Ledger, peer: Driver
    ) -> None:
        granted: list[Lease] = []
        await ledger.commit(_claiming("s", self.ttl, granted))
        assert (await _take(peer.ledger)).taken_over == bool(granted)

    async def test_a_session_released_with_a_wake_goes_to_the_back(self, ledger: Ledger) -> None:
        await _wake(ledger, "a")
        await _wake(ledger, "b")
        await ledger.release(await _take(ledger), Wake("h"))
        assert [(await _take(ledger)).session for _ in range(2)] == ["b", "a"]

    @pytest.mark.parametrize("idle", [False, True])
    async def test_a_delayed_wake_waits_unless_a_new_one_comes(self, ledger: Ledger, idle: bool) -> None:
        await _wake(ledger, "s")
        await ledger.release(await _take(ledger), Wake("h", _LONG, idle))
        assert await ledger.take(["h"], 1, _LONG) == []
        if idle:
            await _quiet(ledger)
        assert await ledger.pending(["h"]) is not idle
        await _wake(ledger, "s")
        assert (await _take(ledger)).session == "s"

    @pytest.mark.parametrize("idle", [False, True])
    async def test_a_delayed_wake_comes_due(self, ledger: Ledger, peer: Driver, idle: bool) -> None:
        await _wake(ledger, "s")
        await ledger.release(await _take(ledger), Wake("h", self.ttl, idle))
        assert (await _take(peer.ledger)).session == "s"

    async def test_a_lease_that_runs_out_is_taken_over_and_then_powerless(self, ledger: Ledger, peer: Driver) -> None:
        await _wake(ledger, "s")
        old = await _take(ledger, ttl=self.ttl)
        new = await _take(peer.ledger)
        assert (new.session, new.taken_over) == ("s", True)
        assert await ledger.renew([old], _LONG) == [old]
        await ledger.release(old)
        assert (await ledger.claim("s", _LONG), await ledger.pending(["h"])) == (None, True)
        assert await peer.ledger.renew([new], _LONG) == []

    async def test_renewing_extends_a_lease(self, ledger: Ledger, peer: Driver) -> None:
        kept, dropped = [await ledger.claim(session, self.ttl) for session in ("kept", "dropped")]
        assert kept and dropped
        assert await ledger.renew([kept], _LONG) == []
        assert (await _eventually(lambda: peer.ledger.claim("dropped", _LONG))).taken_over
        assert await peer.ledger.claim("kept", _LONG) is None

    # The bus

    @pytest.mark.parametrize("topic", ["woken", "live/a.b *>é"])
    async def test_notices_reach_each_subscriber_in_order(self, driver: Driver, peer: Driver, topic: str) -> None:
        near, far, other = list[bytes](), list[bytes](), list[bytes]()
        sent = [b"%d" % number for number in range(200)]

        async def heard(notice: bytes, *, say: bool) -> bool:
            if say:
                driver.bus.publish(topic, notice)
            return notice in near and notice in far

        async with (
            driver.bus.subscribe(topic, near.append),
            peer.bus.subscribe(topic, far.append),
            peer.bus.subscribe(topic + "x", other.append),
        ):
            await _eventually(lambda: heard(b"", say=True))  # the first may be lost
            for notice in sent:
                driver.bus.publish(topic, notice)
            await _eventually(lambda: heard(sent[-1], say=False))
        assert ([*filter(None, near)], [*filter(None, far)], other) == (sent, sent, [])

    async def test_a_subscription_ends_with_its_block(self, driver: Driver) -> None:
        gone, arrived = list[bytes](), anyio.Event()
        driver.bus.publish("nobody", b"1")
        async with driver.bus.subscribe("t", lambda _: arrived.set()):
            async with driver.bus.subscribe("t", gone.append):
                pass
            driver.bus.publish("t", b"1")
            with anyio.fail_after(_PATIENCE):
                await arrived.wait()
        assert gone == []
