"""Backups under load, and what a restore holds."""

import asyncio
import json
from collections import Counter

import anyio
import pytest

from quiesce import Event, InvalidInput, Turn, admin, handler, on, tool
from quiesce._kernel import core_of
from quiesce._storage._encryption import new_key
from quiesce._storage._session import Session
from quiesce.admin._sessions import blank_record
from quiesce.drivers import Batch
from quiesce.drivers.nats import _snapshot
from quiesce.lowlevel import dump_json
from tests.nats_servers import nats_server, on_nats  # noqa: F401
from tests.postgres_servers import on_postgres, postgres_server  # noqa: F401
from tests.support import kernel_with, quiesce, until

ACCOUNTS = 5
SESSIONS = 8


@pytest.fixture
def on_sqlite(tmp_path):
    return {"url": f"sqlite:///{tmp_path}/state.db"}


def another(config):
    """An empty ledger on the same driver."""
    for section, key in [("nats", "namespace"), ("postgres", "schema")]:
        if section in config:
            return config | {section: config[section] | {key: config[section][key] + "b"}}
    return config | {"url": config["url"] + "2"}


@tool(effect="idempotent")
async def announce(job: str) -> str:
    return job


@on("jobs", session="{data.session}")
async def transfer(turn: Turn, event: Event):
    number = event.data["number"]
    await turn.call(announce, job=event.id)
    turn.state.add(f"accounts/{number % ACCOUNTS}", -1 - number)
    turn.state.add(f"accounts/{(number + 1) % ACCOUNTS}", 1 + number)
    turn.state.put(f"marks/{event.id}", 1)
    turn.state.delete(f"latest/{turn.session}/{number - 1}")
    turn.state.put(f"latest/{turn.session}/{number}", 1)
    turn.emit("moved", event.id)
    return number


@on("moved", session="tally")
async def tally(turn: Turn, event: Event):
    turn.state.add("tally", 1)


async def check_invariants(kernel):
    """Each turn is there whole or not at all, once, and in its order. Returns how many each session has had."""
    state = await kernel.scan()
    expected = Counter()
    counts = []
    for session in [f"s{number}" for number in range(SESSIONS)]:
        history = await kernel.history(session)
        assert [turn.result for turn in history] == list(range(len(history)))
        counts.append(len(history))
        for turn in history:
            expected[f"accounts/{turn.result % ACCOUNTS}"] -= 1 + turn.result
            expected[f"accounts/{(turn.result + 1) % ACCOUNTS}"] += 1 + turn.result
            expected[f"marks/{turn.event.id}"] = 1
        if history:
            expected[f"latest/{session}/{len(history) - 1}"] = 1
    assert state.pop("tally", 0) == len(await kernel.history("tally"))
    assert state == dict(expected)
    return counts


@pytest.mark.parametrize("key", ["", new_key()], ids=["plain", "encrypted"])
@pytest.mark.parametrize("driver", ["on_sqlite", "on_nats", "on_postgres"])
async def test_a_backup_under_load_restores_to_a_state_that_holds_the_invariants(
    request, tmp_path, monkeypatch, driver, key
):
    monkeypatch.setattr(_snapshot, "_PAGE", 20)  # so that keys are rewritten ahead of the reader
    config = request.getfixturevalue(driver) | {"encryption": {"key": key}}
    accepted = [0] * SESSIONS
    large = "x" * 40 + "".join(map(str, range(400_000)))  # NATS stores it in parts

    async def keep_sending(kernel, session):
        while True:
            number = accepted[session]
            await kernel.emit("jobs", {"session": f"s{session}", "number": number}, id=f"{session}-{number}")
            accepted[session] += 1
            await until(lambda: kernel.get(f"marks/{session}-{max(number - 2, 0)}"))  # noqa: B023

    members = announce, transfer, tally
    async with kernel_with(*members, config=config) as kernel, kernel_with(config=config, role="client") as client:
        await client.send("nobody.has_it", large, session="large")
        senders = [asyncio.create_task(keep_sending(kernel, session)) for session in range(SESSIONS)]
        await until(lambda: min(accepted) > 8)
        before = [*accepted]
        await admin.backup(client, tmp_path / "backup")
        await until(lambda: sum(accepted) > sum(before) + SESSIONS)
        for sender in senders:
            sender.cancel()
        await asyncio.wait(senders)
    assert [file.name for file in tmp_path.glob("backup*")] == ["backup"]

    async with kernel_with(config=another(config), role="client") as client:
        restored = await admin.restore_backup(client, tmp_path / "backup")
        ended = await check_invariants(client)
        assert (await admin.unfinished_turns(client, "large"))[0].event.data == large
    unfinished = {session.name: len(session.turns) for session in restored.sessions}
    assert unfinished.keys() - {"large"}
    async with kernel_with(*members, config=another(config)) as kernel:
        await kernel.idle()
        counts = await check_invariants(kernel)
        assert await kernel.get("tally") == sum(counts)
    assert counts == [count + unfinished.get(f"s{session}", 0) for session, count in enumerate(ended)]
    assert all(count >= least for count, least in zip(counts, before, strict=True))


async def test_held_turns_repeat_no_effect_until_they_are_released_or_cancelled(tmp_path, on_sqlite):
    effects = []

    @tool
    async def act(what: str) -> None:
        effects.append(what)

    @on("orders", session="{data}")
    async def order(turn: Turn, event: Event):
        await turn.call(act, what=f"reserve {event.data}")
        await turn.wait("paid")
        await turn.call(act, what=f"ship {event.data}")

    @handler
    async def ping():
        return "pong"

    async with kernel_with(act, order, config=on_sqlite) as kernel:
        for session in "abb":
            await kernel.emit("orders", session)
        await kernel.idle()
    async with kernel_with(config=on_sqlite, role="client") as client:
        await client.emit("orders", "unrouted")
        await admin.backup(client, tmp_path / "backup")
    effects.clear()

    async with kernel_with(config=another(on_sqlite), role="client") as client:
        restored = await admin.restore_backup(client, tmp_path / "backup", hold=True)
    found = [(each.name, len(each.turns), each.done, each.held) for each in restored.sessions]
    assert found == [("a", 1, ["act"], True), ("b", 2, ["act"], True), ("unrouted", 1, [], True)]
    async with kernel_with(act, order, ping, config=another(on_sqlite)) as kernel:
        await kernel.put("paid", True)
        await kernel.send("test.ping", session="b")
        await kernel.emit("orders", "new")
        await kernel.idle()
        assert effects == ["reserve new", "ship new"]
        assert await admin.held_sessions(kernel) == restored.sessions
        assert len(await admin.find_sessions(kernel, states=["review"])) == 3
        effects.clear()

        await admin.release_held(kernel, "a")
        await admin.cancel_held(kernel, "b")
        with anyio.fail_after(20):
            await kernel.idle()
        assert effects == ["ship a"]
        assert [turn.status for turn in await kernel.history("b")] == ["cancelled", "cancelled", "committed"]
        assert [session.name for session in await admin.held_sessions(kernel)] == ["unrouted"]
        with pytest.raises(InvalidInput, match="is not held"):
            await admin.release_held(kernel, "a")


@pytest.mark.parametrize("has_begun_to_undo", [False, True])
@pytest.mark.parametrize("decide", [admin.release_held, admin.cancel_held])
async def test_a_turn_that_was_ending_is_held_with_those_behind_it(tmp_path, on_sqlite, decide, has_begun_to_undo):
    effects = []
    may_undo = anyio.Event()

    @tool
    async def act(what: str) -> None:
        effects.append(what)

    @tool(effect="idempotent")
    async def refund() -> None:
        effects.append("refund")
        await may_undo.wait()

    @handler
    async def order(turn: Turn, event: Event):
        await turn.call(act, what=event.data)
        if event.data == "first":
            turn.undo(refund)
            await turn.wait("never")

    members = act, refund, order
    async with kernel_with(config=on_sqlite, role="client") as client:
        async with kernel_with(*members, config=on_sqlite, worker={"drain": 0}) as kernel:
            await client.send("test.order", "first", session="s")
            await client.send("test.order", "second", session="s")
            await kernel.idle()
            if has_begun_to_undo:
                await client.cancel("s")
                await until(lambda: "refund" in effects)
        await client.cancel("s")
        await admin.backup(client, tmp_path / "backup")
    effects.clear()
    may_undo.set()

    async with kernel_with(config=another(on_sqlite), role="client") as client:
        restored = await admin.restore_backup(client, tmp_path / "backup", hold=True)
    async with kernel_with(*members, config=another(on_sqlite)) as kernel:
        await kernel.idle()
        assert effects == []
        assert await admin.held_sessions(kernel) == restored.sessions
        for session in restored.sessions:
            await (decide if session.name == "s" else admin.release_held)(kernel, session.name)
        await kernel.idle()
        assert effects == (["refund", "second"] if decide is admin.release_held else ["refund"])
        assert await admin.held_sessions(kernel) == []


async def test_a_backup_is_replaced_neither_by_an_empty_one_nor_by_two_at_once(tmp_path, on_sqlite):
    async with kernel_with(config=on_sqlite, role="client") as client:
        for _ in range(2):
            assert await admin.backup(client, tmp_path / "backup") == 0
        await client.put("a", 1)
        await asyncio.gather(*(admin.export(client, tmp_path / "backup") for _ in range(3)))
    async with kernel_with(config=another(on_sqlite), role="client") as client:
        with pytest.raises(InvalidInput, match="the ledger is empty"):
            await admin.backup(client, tmp_path / "backup")
        await admin.restore_backup(client, tmp_path / "backup")
        assert await client.get("a") == 1
    assert [file.name for file in tmp_path.glob("backup*")] == ["backup"]


async def test_the_commands(tmp_path, on_sqlite):
    async with kernel_with(config=on_sqlite, role="client") as client:
        await client.send("test.work", session="s")
    quiesce("backup", "all", cwd=tmp_path, env={"QUIESCE_URL": on_sqlite["url"]})
    assert "test.work" in quiesce("restore", "all", "--hold", cwd=tmp_path).stdout
    assert [each["name"] for each in json.loads(quiesce("held", "list", "--json", cwd=tmp_path).stdout)] == ["s"]
    assert quiesce("held", "release", "--all", cwd=tmp_path).stdout == "released s\n"
    assert "not empty" in quiesce("restore", "all", cwd=tmp_path, status=2).stderr


async def test_a_deleted_session_whose_records_were_not_yet_trimmed_stays_deleted(tmp_path, on_sqlite):
    @handler
    async def work():
        return "secret"

    async with kernel_with(work, config=on_sqlite) as kernel:
        await kernel.run("test.work", session="s")
        runtime = core_of(kernel).runtime
        session = await Session(runtime, "s").load()
        mark = dump_json(blank_record(session, session.head.cursor))
        await runtime.commit(Batch(appends=[("session/s", mark)]))
        await admin.backup(kernel, tmp_path / "backup")
    assert "secret" not in (tmp_path / "backup").read_text()
