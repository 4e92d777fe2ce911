"""What was stored in each format opens whole, and its unfinished work goes on."""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import msgspec
import pytest

from quiesce import Call, Kernel, admin, hookimpl
from quiesce._values._records import FORMAT
from quiesce.contracts.control import Approvals
from tests.nats_servers import nats_server, on_nats  # noqa: F401
from tests.promises.stored import DATABASE, EXPORT, WRITTEN_AT, fixtures_of, write_project
from tests.support import ROOT, plugin, quiesce, until


@pytest.fixture(params=range(1, FORMAT + 1), ids="format {}".format)
def format(request):
    return request.param


@pytest.fixture(params=["the file", "the export in SQLite", "the export in NATS"])
def place(request):
    on = request.getfixturevalue("on_nats") if request.param.endswith("NATS") else None
    return request.param, [on["url"], on["nats"]["namespace"]] if on else ["sqlite:///state.db"]


@pytest.fixture
async def config(format, place, tmp_path):
    source, where = place
    config = write_project(tmp_path, *where, format=format)
    if source == "the file":
        shutil.copyfile(fixtures_of(format) / DATABASE, tmp_path / "state.db")
    else:
        async with Kernel(config, role="client") as kernel:
            await admin.restore(kernel, fixtures_of(format) / EXPORT)
    return config


def opened(config, *, later=60, **options):
    return Kernel(config, clock=lambda: WRITTEN_AT + later, **options)


async def call(kernel, tool, scope=None, **args):
    return (await kernel.run("call", {"tool": tool, "args": args}, scope=scope)).result


def test_both_say_their_format(format):
    fixtures = fixtures_of(format)
    assert json.loads((fixtures / EXPORT).read_text().partition("\n")[0])["format"] == format
    with closing(sqlite3.connect(f"{(fixtures / DATABASE).as_uri()}?immutable=1", uri=True)) as database:
        assert database.execute("SELECT value FROM keys WHERE key = 'format'").fetchone() == (b"%d" % format,)


async def test_what_was_committed_can_be_read(config):
    async with opened(config, role="client") as kernel:
        states = {name: (await admin.session_status(kernel, name)).state for name in await kernel.sessions()}
        assert states.pop(next(name for name in states if name.startswith("timer-"))) == "waiting"
        assert states == {
            **dict.fromkeys(["author", "chat", "orders-ann", "reminders"], "committed"),
            "complaint": "waiting",
            "parcel": "waiting",
            "gift": "failed",
        }
        assert await kernel.scan("sales") == {"sales/ids": ["order-1"], "sales/total": 30}
        (placed,) = await kernel.history("orders-ann")
        assert (placed.scope, placed.time, placed.event.id) == ("ann", WRITTEN_AT, "order-1")
        assert [(entry.kind, entry.data) for entry in placed.log] == [("placed", {"customer": "ann", "total": 30})]
        shown, _, compacted = await kernel.history("chat")
        assert shown.result == {"text": "We sell lamps."} and shown.usage[0].amounts["input_tokens"] > 0
        assert [entry.data["role"] for entry in shown.log] == ["user", "assistant", "user", "assistant"]
        assert [entry.kind for entry in compacted.log] == ["compaction"]
        assert {(each.subject, each.handler) for each in await admin.triggers(kernel)} == {
            ("orders.placed", "shop.place"),
            ("bell.*", "shop.hear"),
        }
    remembered = quiesce("memory", "list", "--scope", "ann", "--json", cwd=config.root).stdout
    assert [memory["text"] for memory in json.loads(remembered)] == ["Ann likes brass."]
    assert "follows the record" in quiesce("replay", "orders-ann", cwd=config.root).stdout


async def test_plugins_go_on_from_what_they_stored(config):
    requests = []

    @hookimpl
    def before_call(call: Call):
        if call.tool.kind == "model":
            requests.append(msgspec.json.encode(msgspec.to_builtins(call.args)["request"]["messages"]).decode())

    async with opened(config, plugins=[plugin(before_call)]) as kernel:
        await kernel.emit("orders.placed", {"customer": "ann", "total": 1000}, id="order-1")
        await kernel.idle()
        assert await kernel.get("sales/total") == 42  # with the unrouted event, and without the repeated one
        orders = (await kernel.run("shop.orders", scope="ann")).result
        assert {id: order["total"] for id, order in orders.items()} == {"order-1": 30, "order-2": 12}

        again = await kernel.run("agent:default", "Other words", session="chat", scope="ann", id="message-1")
        assert (again.result, requests) == ({"text": "We sell lamps."}, [])
        await kernel.run("agent:default", "Hello", session="chat", scope="ann")
        assert "Ann has seen the catalogue." in requests[0] and "We sell lamps." not in requests[0]

        handle = re.search(r"result_\w+", str((await kernel.history("chat"))[0].log))[0]
        assert "lamp 499" in await call(kernel, "read_result", "ann", handle=handle, search="lamp 499")
        assert await call(kernel, "count_lamps") == 500


async def test_unfinished_turns_resume_and_repeat_no_effect(config):
    async with opened(config) as kernel:
        await kernel.put("signature", "Ann")
        desk = kernel.mounts.services(Approvals)["approvals"]
        (question,) = await desk.pending()
        assert (question.tool, question.session) == ("refund", "complaint")
        await desk.answer(question.id, True, by="Bob")
        (letter,) = await admin.dead_letters(kernel)
        assert (letter.session, letter.error, letter.effects) == ("gift", "there is no ribbon", ["charge"])
        (config.root / "ribbon").touch()
        await admin.retry_dead_letter(kernel, letter.id)
        await kernel.idle()

        results = {
            name: [turn.result for turn in await kernel.history(name)] for name in ("parcel", "complaint", "gift")
        }
        assert results == {
            "parcel": [[WRITTEN_AT, "done: charge postage", "Ann"], {}],
            "complaint": [{"text": "done: refund"}],
            "gift": [None, "done: charge paper"],
        }
        assert await kernel.scan("heard") == {}
    assert (config.root / "effects").read_text() == "refund\n"


async def test_the_timer_and_the_schedule_fire_when_their_time_has_come(config):
    async with opened(config, later=86400) as kernel:
        await until(lambda: kernel.get("heard/bell.timer"))
        await kernel.idle()
        assert await kernel.scan("heard") == {"heard/bell.schedule": 1, "heard/bell.timer": 1}


def test_the_files_are_not_overwritten_by_accident():
    done = subprocess.run([sys.executable, "-m", "tests.promises.stored"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "--overwrite" in done.stderr
