import json

import anyio
import pytest

from quiesce import Committed, Event, Failed, InvalidInput, Kernel, Permanent, Turn, admin, handler, on, tool
from tests.nats_servers import nats_server, on_nats  # noqa: F401
from tests.plugins.context.rig import Replies, call, calling, found, searching_kernel
from tests.support import kernel_with, quiesce, scripted, stored_bytes, until

MARKER, OTHER = "zqxmarkerzqx", "wvkotherwvk"


@pytest.fixture(params=["sqlite", "nats"])
def ledger(request, tmp_path):
    return request.getfixturevalue("on_nats") if request.param == "nats" else {"url": f"sqlite:///{tmp_path}/state.db"}


def said(request):
    return [message.text for message in request.messages if message.role == "user"]


async def test_a_fork_goes_on_from_an_earlier_turn_and_a_deleted_name_starts_afresh(ledger):
    async with kernel_with(config=ledger | scripted(model := Replies("ok"))) as kernel:
        for prompt in ("one", "two", "three"):
            await kernel.run("agent:default", prompt, session="s", scope="a")
        assert await admin.fork_session(kernel, "s", "t", turn=2) == 2
        await kernel.run("agent:default", "other", session="t")
        assert said(model.requests[-1]) == ["one", "two", "other"]
        assert [(turn.number, turn.scope) for turn in await kernel.history("t")][-1] == (3, "a")
        for session, new, turn, why in [
            ("s", "t", 1, "already"),
            ("s", "u", 4, "3 finished"),
            ("x", "u", 1, "no session"),
        ]:
            with pytest.raises(InvalidInput, match=why):
                await admin.fork_session(kernel, session, new, turn=turn)
        await admin.delete_session(kernel, "s")
        assert await kernel.sessions() == ["t"] and await kernel.history("s") == []
        await kernel.run("agent:default", "anew", session="s", scope="b")
        await kernel.run("agent:default", "again", session="s")
        assert said(model.requests[-1]) == ["anew", "again"]
        await admin.delete_session(kernel, "s")
        await admin.fork_session(kernel, "t", "s")
        await kernel.run("agent:default", "last", session="s")
        assert said(model.requests[-1]) == ["one", "two", "other", "last"]


async def test_a_first_turn_that_is_running_when_its_session_is_deleted_commits_nothing(ledger):
    started, deleted = anyio.Event(), anyio.Event()

    @handler(name="stalls")
    async def stalls(turn: Turn, event: Event) -> None:
        turn.state.put(event.data, True)
        started.set()
        with anyio.CancelScope(shield=True):
            await deleted.wait()

    async with kernel_with(stalls, config=ledger, worker={"lease": 1}) as kernel:
        async with kernel.stream("stalls", "old", session="s") as stream:
            await started.wait()
            await admin.delete_session(kernel, "s")
            deleted.set()
            assert isinstance(await stream.ending(), Failed)
        assert isinstance(await kernel.run("stalls", "new", session="s"), Committed)
        assert (await kernel.get("old"), len(await kernel.history("s"))) == (None, 1)


@tool(effect="none")
async def long(text: str) -> str:
    return f"{text} " * 2000


@handler(name="child")
async def child(event: Event) -> str:
    return event.data


@on("order", session="order-{data.customer}-{data.then}", scope="{data.customer}")
async def order(turn: Turn, event: Event) -> None:
    text, then = event.data["text"], event.data["then"]
    turn.log("note", text)
    turn.emit("noted", text)
    turn.state.add("orders")
    await turn.call("remember", {"text": f"likes {text}"})
    await turn.send("work", text, handler="child", reply_key=f"replies/{turn.id}")
    if then == "fail":
        raise Permanent(text)
    await turn.wait(f"replies/{turn.id}" if then == "end" else "never")


async def test_after_an_erase_a_marker_is_in_no_export_index_or_file(ledger, tmp_path):
    def model(request):
        return calling("long", text=request.messages[0].text) if len(request.messages) == 1 else "ok"

    plugins = {"memory": {"enabled": True}, "search": {"folder": str(tmp_path / "index")}}
    config = ledger | scripted(model) | {"plugin": plugins}
    async with searching_kernel(long, child, order, config=config) as kernel:
        for scope, text in (("acme", MARKER), ("acme2", OTHER)):
            for then in ("end", "fail", "wait", "wait"):
                await kernel.emit("order", {"customer": scope, "text": text, "then": then})
            await kernel.run("agent:default", text, scope=scope)
            await call(kernel, "save_program", scope, code=f'async def mine() -> int:\n  """{text}"""\n  return 1')
            await kernel.idle()
            assert len(await found(kernel, text, scope)) >= 2
        erased = await admin.erase(kernel, "acme")
        assert (erased.sessions, erased.events, erased.dead_letters) == (8, 5, 1) and erased.kept_keys == ["orders"]
        await until(lambda: "saved:mine@acme" not in kernel.mounts.tools)
        assert await found(kernel, MARKER, "acme") == [] and len(await found(kernel, OTHER, "acme2")) >= 2
        assert [letter.session for letter in await admin.dead_letters(kernel)] == ["order-acme2-fail"]
        if (tmp_path / "state.db").exists():
            assert MARKER.encode() not in stored_bytes(tmp_path / "state.db")
    async with kernel_with(config=ledger, role="client") as client:
        await client.emit("order", {"customer": "acme", "text": MARKER, "then": "not yet routed"})
        assert (await admin.erase(client, "acme")).events == 1
        await admin.export(client, tmp_path / "export")
    exported = (tmp_path / "export").read_text()
    assert OTHER in exported and "order-acme-" not in exported
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and MARKER.encode() in file.read_bytes()]


async def test_an_erase_names_the_sessions_of_no_scope_that_hold_its_events():
    @on("signup", session="{data}", scope="{data}")
    async def welcome() -> None: ...

    @on("signup", session="audit")
    async def audit() -> None: ...

    async with kernel_with(welcome, audit) as kernel:
        await kernel.emit("signup", "acme")
        await kernel.idle()
        assert (await admin.erase(kernel, "acme")).kept_sessions == await kernel.sessions() == ["audit"]


def test_the_commands(tmp_path):
    (tmp_path / "quiesce.toml").write_text(
        '[models.default]\nbackend = "scripted"\nsteps = [{text = "ok"}]\n[plugin.compaction]\nkeep = 1'
    )
    quiesce("run", "word " * 200, "--session", "s", "--scope", "acme", cwd=tmp_path)
    quiesce("sessions", "fork", "s", "t", "--turn", "1", cwd=tmp_path)
    assert json.loads(quiesce("sessions", "compact", "t", "--json", cwd=tmp_path).stdout)["before"] == 2
    quiesce("sessions", "delete", "s", cwd=tmp_path)
    (row,) = json.loads(quiesce("sessions", "list", "--json", cwd=tmp_path).stdout)
    assert (row["name"], row["scope"], row["turns"]) == ("t", "acme", 2)
    assert "erased 1 sessions" in quiesce("erase", "acme", cwd=tmp_path).stdout


async def test_a_session_is_listed_under_its_scope_before_its_first_turn_ends(tmp_path):
    async with Kernel({"url": f"sqlite:///{tmp_path}/.quiesce/state.db"}, role="client") as kernel:
        await kernel.send("agent:default", "Hello", session="s", scope="acme")
    (row,) = json.loads(quiesce("sessions", "list", "--scope", "acme", "--json", cwd=tmp_path).stdout)
    assert (row["name"], row["state"], row["turns"]) == ("s", "busy", 0)
