"""Encryption at rest, on each driver."""

import base64
import os
from contextlib import asynccontextmanager
from functools import partial

import psycopg
import pytest

from quiesce import Config, Event, InvalidInput, Kernel, LedgerError, Turn, admin, handler, on, tool
from quiesce._core import connect, open_ports
from quiesce._storage._encryption import new_key
from quiesce.admin import _encrypting
from quiesce.drivers import Batch, Driver
from quiesce.drivers.memory import MemoryBus, MemoryLedger
from quiesce.postgres import transactional
from quiesce.testing import DriverContract
from tests.nats_servers import bare_client, nats_server, on_nats  # noqa: F401
from tests.postgres_servers import on_postgres, postgres_server  # noqa: F401
from tests.support import kernel_with, quiesce, scripted, stored_bytes, until

DRIVERS = ["on_sqlite", "on_nats", "on_postgres"]
KEY = new_key()


@pytest.fixture
def on_sqlite(tmp_path):
    return {"url": f"sqlite:///{tmp_path}/state.db"}


def with_key(config, key=KEY, **settings):
    return config | {"encryption": {"key": key, **settings}}


class TestTheWrappedPorts(DriverContract):
    @pytest.fixture
    def open_driver(self):
        driver = Driver(MemoryLedger(), MemoryBus())

        @asynccontextmanager
        async def open_driver():
            async with open_ports(Config(with_key({})), driver) as wrapped:
                yield wrapped

        return open_driver


def all_that_is_stored(request, driver, tmp_path):
    """The bytes of every file of the store, with free pages and write-ahead logs."""
    folders = [tmp_path]
    if driver == "on_nats":
        folders.append(request.getfixturevalue("nats_server").folder)
    if driver == "on_postgres":
        server = request.getfixturevalue("postgres_server")
        server.admin("CHECKPOINT")
        folders.append(server.folder)
    found = [stored_bytes(tmp_path / "state.db")] if driver == "on_sqlite" else []
    for file in (file for folder in folders for file in folder.rglob("*") if file.is_file()):
        found.append(file.read_bytes() if file.exists() else b"")
    return b"".join(found)


@pytest.mark.parametrize("is_encrypted", [False, True], ids=["the search works", "encrypted"])
@pytest.mark.parametrize("driver", DRIVERS)
async def test_no_file_of_the_store_has_a_conversations_words(request, tmp_path, driver, is_encrypted):
    word = f"marzipan{os.urandom(4).hex()}"

    @tool
    async def note(turn: Turn, text: str) -> str:
        turn.output("text", text)
        turn.state.put("notes/last", text)
        turn.state.append("all-notes", text)
        turn.emit("noted", text)
        return text

    @transactional
    def count(text: str, connection: psycopg.Connection) -> str:
        return text

    @on("noted", session="watcher")
    async def wait_with_it(turn: Turn, event: Event):
        if driver == "on_postgres":
            await turn.call(count, text=event.data)
        await turn.wait("never")

    @handler
    async def fail(turn: Turn, event: Event):
        await turn.call(note, text=event.data)
        raise ValueError(event.data)

    @handler
    async def succeed(turn: Turn, event: Event):
        return await turn.call(note, text=event.data)

    config = request.getfixturevalue(driver) | scripted(lambda asked: f"You said {asked.messages[-1].text}")
    config |= {"agents": {"main": {}}}
    config = with_key(config) if is_encrypted else config
    members = note, count, wait_with_it, fail, succeed
    async with (
        kernel_with(*members, config=config, worker={"retries": 0}) as kernel,
        kernel_with(config=config, role="client") as client,
    ):
        assert word in str((await client.run("agent:main", word, session="talk")).result)
        await client.run("test.fail", word)
        assert (await client.run("test.succeed", word)).result == word
        if driver == "on_postgres":
            with psycopg.connect(config["url"]) as connection:
                await client.emit("noted", word, connection=connection)
        await kernel.idle()
        assert await client.get("all-notes") == [word]
        assert (await admin.session_status(client, "watcher")).state == "waiting"
        await admin.backup(client, tmp_path / "backup")
        stored = all_that_is_stored(request, driver, tmp_path)
    assert (word.encode() in stored) is not is_encrypted
    assert (word.encode() in (tmp_path / "backup").read_bytes()) is not is_encrypted


@handler
async def remember(turn: Turn, event: Event):
    turn.state.append("words", event.data)
    turn.output("text", event.data)
    return await turn.wait("go") if event.data == "waits" else event.data


async def raw_contents(config):
    async with connect(Config(config)) as driver:
        return await driver.ledger.scan(""), [await driver.ledger.read(log) for log in await driver.ledger.logs("")]


async def test_a_wrong_or_missing_key_is_named_and_changes_nothing(on_sqlite):
    async with kernel_with(remember, config=with_key(on_sqlite)) as kernel:
        await kernel.run("test.remember", "one")
    before = await raw_contents(on_sqlite)
    cases = {
        "the ledger is encrypted: set its key": on_sqlite,
        "encrypted with the key whose id is": with_key(on_sqlite, new_key()),
        "32 random bytes": with_key(on_sqlite, "hunter2"),
        '"LEDGER_KEY" has no value': with_key(on_sqlite, "${LEDGER_KEY}"),
    }
    for message, config in cases.items():
        with pytest.raises((LedgerError, InvalidInput), match=message):
            await kernel_with(remember, config=config).__aenter__()
    assert await raw_contents(on_sqlite) == before
    async with kernel_with(config=with_key(on_sqlite, base64.b64decode(KEY).hex()), role="client") as client:
        assert await client.get("words") == ["one"]


async def test_a_value_that_is_moved_or_forged_is_not_believed(on_sqlite):
    async with kernel_with(remember, config=with_key(on_sqlite)) as kernel, connect(Config(on_sqlite)) as raw:
        await kernel.put("a", 1)
        forged = b'{"subject":"x","data":1,"id":"forged"}'
        moved = (await raw.ledger.get("state/a")).value
        await raw.ledger.commit(Batch(puts={"state/b": moved, "state/c": b"1"}, appends=[("events", forged)]))
        for key, message in {"b": "has been changed", "c": "is not encrypted"}.items():
            with pytest.raises(LedgerError, match=message):
                await kernel.get(key)
        await kernel.idle()
        [dead] = await admin.dead_letters(kernel)
        assert "cannot be read" in dead.error


@pytest.mark.parametrize("driver", DRIVERS)
async def test_the_key_is_rotated_while_workers_run(request, tmp_path, driver):
    def config_with(file):
        return with_key(request.getfixturevalue(driver), "${keys}") | {"secrets": {"keys": {"file": str(file)}}}

    new = new_key()
    workers_keys = tmp_path / "the worker's"
    workers_keys.write_text(KEY)
    (tmp_path / "the operator's").write_text(f"{new}\n{KEY}\n")
    async with (
        kernel_with(remember, config=config_with(workers_keys), worker={"lease": 1.5}) as kernel,
        kernel_with(config=config_with(tmp_path / "the operator's"), role="client") as client,
    ):
        await client.run("test.remember", "waits", session="w")
        with pytest.raises(InvalidInput, match="do not have the key"):
            await admin.rotate_key(client)
        workers_keys.write_text(f"{new}\n{KEY}\n")

        async def all_have_it():
            return not (await admin.encryption_status(client)).lacking

        await until(all_have_it)
        await admin.rotate_key(client)
        await client.put("words", ["put"])
        assert (await client.run("test.remember", "after")).result == "after"
        await client.put("go", "went")
        await kernel.idle()
    config = request.getfixturevalue(driver)
    async with kernel_with(config=with_key(config, new), role="client") as client:
        assert await client.get("words") == ["put", "after", "waits"]
        assert [turn.result for turn in await client.history("w")] == ["went"]
    with pytest.raises(LedgerError, match="Add that key"):
        await kernel_with(config=with_key(config)).__aenter__()


async def test_notices_keep_their_order_through_a_rotation_that_the_listener_has_not_seen():
    driver = Driver(MemoryLedger(), MemoryBus())
    heard = []
    config = Config(with_key({}))
    async with (
        open_ports(config, driver) as one,
        open_ports(config, driver) as other,
        other.bus.subscribe("topic", heard.append),
    ):
        await one.encryption.rotate()
        one.bus.publish("topic", b"first")
        other.bus.publish("topic", b"second")
        await until(lambda: len(heard) == 2)
    assert heard == [b"first", b"second"]


@pytest.mark.parametrize("driver", DRIVERS)
async def test_a_conversion_that_is_interrupted_is_finished_later(request, tmp_path, monkeypatch, driver):
    async def fill_and_die(ledger, *args, **options):
        await ledger.commit(Batch(puts={"state/half": b"1"}, appends=[("events", b"half")]))
        raise OSError("the power has gone")

    config = request.getfixturevalue(driver)
    async with kernel_with(remember, config=config) as kernel:
        await kernel.run("test.remember", "marzipan", session="s")
        await kernel.run("test.remember", "waits", session="s")
        with pytest.raises(InvalidInput, match="stop the workers"):
            await admin.encrypt(Config(with_key(config)), tmp_path / "kept")
    with pytest.raises(LedgerError, match="quiesce encryption convert"):
        await kernel_with(config=with_key(config)).__aenter__()

    with monkeypatch.context() as patch, pytest.raises(OSError, match="the power"):
        patch.setattr(_encrypting, "fill", fill_and_die)
        await admin.encrypt(Config(with_key(config)), tmp_path / "kept")
    for each in (config, with_key(config)):
        with pytest.raises(LedgerError, match="conversion has not finished"):
            await kernel_with(config=each).__aenter__()

    with pytest.raises(InvalidInput, match="no conversion to finish"):  # a wrong url must not cost the only copy
        await admin.encrypt(Config(with_key({"url": "memory://"})), tmp_path / "kept")
    for name in ("kept", "again"):  # the second time, it is encrypted already
        await admin.encrypt(Config(with_key(config)), tmp_path / name)
    async with kernel_with(remember, config=with_key(config)) as kernel:
        await kernel.put("go", "went")
        await kernel.idle()
        assert [turn.result for turn in await kernel.history("s")] == ["marzipan", "went"]
        assert await kernel.scan() == {"go": "went", "words": ["marzipan", "waits"]}
    assert "marzipan" not in repr(await raw_contents(config)) + (tmp_path / "kept").read_text()
    if driver == "on_sqlite":
        assert b"marzipan" not in stored_bytes(tmp_path / "state.db")


async def test_what_a_client_writes_after_a_conversion_that_it_outlived_is_readable(tmp_path, on_sqlite):
    config = with_key(on_sqlite)
    async with kernel_with(config=config, role="client") as outliving:
        await outliving.put("before", 1)
        await admin.encrypt(Config(config), tmp_path / "kept")
        await outliving.put("after", 2)
        assert await outliving.get("before") == 1
    async with kernel_with(config=config, role="client") as client:
        assert await client.scan() == {"after": 2, "before": 1}


@pytest.mark.parametrize("name", ["key", "state.db"])
async def test_the_key_and_the_ledger_are_not_written_over(tmp_path, on_sqlite, name):
    (tmp_path / "key").write_text(KEY)
    config = with_key(on_sqlite)
    async with kernel_with(config=config, role="client") as client:
        await client.put("a", 1)
        for write in (admin.export, admin.backup):
            with pytest.raises(InvalidInput, match="no export or backup"):
                await write(client, tmp_path / name)
    with pytest.raises(InvalidInput, match="name of a new file"):
        await admin.encrypt(Config(config), tmp_path / name)
    assert (tmp_path / "key").read_text() == KEY
    async with kernel_with(config=config, role="client") as client:
        assert await client.get("a") == 1


@pytest.mark.parametrize(("name", "text"), [("LEDGER_KEY", "\n"), ("MASTER", KEY)], ids=["empty", "not read"])
async def test_a_file_that_gives_no_key_does_not_turn_encryption_off(tmp_path, monkeypatch, on_sqlite, name, text):
    (tmp_path / "key").write_text(text)
    monkeypatch.setenv(f"{name}_FILE", str(tmp_path / "key"))
    with pytest.raises(InvalidInput, match="gets no key from"):
        await kernel_with(config=with_key(on_sqlite, f"${{{name}:-}}")).__aenter__()
    assert not (tmp_path / "state.db").exists()


async def test_a_client_with_no_key_writes_nothing_to_a_new_ledger_that_it_opened_first(on_postgres):  # noqa: F811
    async with (
        kernel_with(config=on_postgres, role="client") as keyless,
        kernel_with(config=with_key(on_postgres), role="client"),
    ):
        before = await raw_contents(on_postgres)
        with psycopg.connect(on_postgres["url"]) as connection:
            for write in (keyless.put, keyless.emit, keyless.send, partial(keyless.emit, connection=connection)):
                with pytest.raises(LedgerError, match="the ledger is encrypted"):
                    await write("a", "marzipan")
        assert await raw_contents(on_postgres) == before


async def test_an_encrypted_export_needs_its_key_and_all_of_its_lines(tmp_path, on_sqlite):
    async with kernel_with(config=with_key(on_sqlite), role="client") as client:
        await client.put("a-telling-name", 1)
        await admin.export(client, tmp_path / "sealed")
        await admin.export(client, tmp_path / "plain", plain=True)
    assert "a-telling-name" not in (tmp_path / "sealed").read_text()
    lines = (tmp_path / "sealed").read_bytes().splitlines(keepends=True)
    (tmp_path / "short").write_bytes(b"".join([*lines[:-2], lines[-1]]))
    cases = [("sealed", "", "set its key"), ("sealed", new_key(), "Add that key"), ("short", KEY, "cut short")]
    for name, key, message in cases:
        async with Kernel(with_key({"url": "memory://"}, key), role="client") as client:
            with pytest.raises(InvalidInput, match=message):
                await admin.restore(client, tmp_path / name)
    for name, key in [("sealed", f"{new_key()},{KEY}"), ("plain", ""), ("plain", KEY)]:
        async with Kernel(with_key({"url": "memory://"}, key), role="client") as client:
            await admin.restore(client, tmp_path / name)
            assert await client.scan() == {"a-telling-name": 1}


async def test_other_clients_get_only_the_events_that_are_named(on_nats):  # noqa: F811
    @handler
    async def tell(turn: Turn):
        turn.emit("news.private", 1)
        turn.emit("news.public", 2)

    async with (
        bare_client(on_nats) as other,
        kernel_with(tell, config=with_key(on_nats, publish=["*.public"])) as kernel,
    ):
        news = await other.subscribe(f"{on_nats['nats']['namespace']}.news.*")
        await other.flush()
        await kernel.run("test.tell")
        assert (await news.next_msg(20)).data == b"2"


def test_the_commands(tmp_path):
    (tmp_path / "quiesce.toml").write_text('[encryption]\nkey = "${LEDGER_KEY:-}"\n')
    quiesce("state", "set", "a", "1", cwd=tmp_path)
    new = quiesce("encryption", "new-key", cwd=tmp_path).stdout
    quiesce("encryption", "convert", "kept", cwd=tmp_path, env={"LEDGER_KEY": KEY})
    quiesce("encryption", "rotate", cwd=tmp_path, env={"LEDGER_KEY": f"{new}{KEY}"})
    assert "is encrypted with" in quiesce("encryption", "status", cwd=tmp_path, env={"LEDGER_KEY": new}).stdout
    assert quiesce("state", "get", "a", cwd=tmp_path, env={"LEDGER_KEY": new}).stdout == "1\n"
