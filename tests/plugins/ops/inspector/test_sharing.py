"""A console that a team shares: roles, scopes and the record of actions, on every route that the app has."""

import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import httpx2
import pytest
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.routing import Mount

from quiesce import Event, InvalidInput, Kernel, LedgerError, Permanent, Turn, admin, on, tool
from quiesce.chat import Desk
from quiesce.console import Console, Member
from quiesce.contracts.keys import scope_prefix
from quiesce_plugins.ops.inspector import _streams
from quiesce_plugins.ops.inspector._causes import cause_of
from quiesce_plugins.ops.retention._sweep import Retention
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store
from tests.plugins.rig import running

OWN = "acme"
OTHER = "acme-zeta"  # it begins as the first does, so a test by prefix would let it through
STEPS = [{"when": "^Refund (?P<id>.+)", "calls": [{"name": "refund", "arguments": {"order": "$id"}}]}]
CONFIG = {
    "models": {"default": {"backend": "scripted", "steps": STEPS, "price": {"input": 3, "output": 15}}},
    "permissions": {"ask": ["refund"]},
    "plugin": {"inspector": {"record": True}},
    "triggers": [
        {"name": "zeta-only", "subject": "zeta.news", "session": "zeta-news", "scope": OTHER},
        {"name": "zeta-users", "subject": "zeta.users", "scope": "zeta-{data}"},
        {"name": "zeta-token", "subject": "tenants.zeta.*", "scope": "{tokens.1}"},
        {"name": "notes", "subject": "notes", "session": f"{OWN}-notes", "scope": OWN, "when": f"data == '{OWN}'"},
    ],
    "agents": {"default": {}, "zeta-desk": {}},
    "retention": {"actions": "1h"},
}


@tool
async def refund(order: str) -> str:
    """Refund an order."""
    return f"Refunded {order}"


@on("orders.*", session="{tokens.1}-orders", scope="{tokens.1}")
async def order(turn: Turn, event: Event) -> None:
    if event.data == "fail":
        raise Permanent(f"{turn.scope} is late")
    turn.state.put(f"{scope_prefix(turn.scope)}last", event.data)
    turn.state.put(f"shared/{turn.scope}", event.data)
    if isinstance(event.data, dict):
        turn.emit(f"orders.{event.data['for']}", "passed on")


@on("stray", session="{data.0}", scope="{data.1}")
async def stray() -> None:
    pass


@on("nightly", session="nightly")
async def dispatch(turn: Turn) -> None:
    await turn.send("ask", "Refund 7", handler="agent:default", session=f"{OWN}-chat", reply_key="reply")
    await turn.wait("reply")


@asynccontextmanager
async def mounted(kernel):
    """In a host whose sign-in is a cookie. Yields what makes a client for a member."""
    members = {}

    async def identify(request):
        return members.get(request.cookies.get("user"))

    def client_for(role, scopes):
        name = f"{role}-{len(members)}"
        members[name] = Member(name, role, scopes)
        return httpx2.AsyncClient(transport=transport, base_url="http://host/tools/console", cookies={"user": name})

    console = Console(kernel, identify)
    transport = httpx2.ASGITransport(Starlette(routes=[Mount("/tools/console", console)]))
    async with console.running():
        yield SimpleNamespace(client=client_for, members=members, routes=list(console._app.routes))


@pytest.fixture
async def team(monkeypatch):
    monkeypatch.setattr(_streams, "LONGEST", 3)
    monkeypatch.setattr(_streams, "RECHECK", 1)
    store = new_store()
    async with running(refund, order, stray, dispatch, store=store, **CONFIG) as kernel, mounted(kernel) as team:
        team.kernel = kernel
        team.store = store
        yield team


async def fill(team, scope):
    """A conversation, a question, a dead letter, keys, events and an action. Returns their names."""
    kernel = team.kernel
    said = {"data": f"Hello from {scope}", "scope": scope}
    await team.client("operator", "all").post("/api/send", json=said | {"session": f"{scope}-chat"})
    await kernel.run("agent:default", f"Refund {scope}-1", session=f"{scope}-asks", scope=scope)
    for data in ("tea", "fail"):
        await kernel.emit(f"orders.{scope}", data)
    await kernel.emit("notes", scope)
    await kernel.idle()
    await anyio.sleep(1)
    [question] = await Desk(kernel).pending(scope=scope)
    [letter] = await admin.dead_letters(kernel, session=f"{scope}-orders")
    turn = await team.client("viewer", "all").get("/page/turn", params={"session": f"{scope}-chat", "number": 1})
    names = {"question": question.id, "letter": letter.id, "cause": cause_of(letter), "handler": letter.handler}
    return SimpleNamespace(scope=scope, turn=question.turn, call=turn.json()["frames"][0]["id"], **names)


def requests(of):
    """For each route, requests that are about one scope's things, or about everything."""
    chat = {"session": f"{of.scope}-chat"}
    asks = {"session": f"{of.scope}-asks"}
    turn = chat | {"number": 1}
    keys = ["", "scopes", "shared", "console/actions", f"scopes/{of.scope}", f"scopes/{of.scope}/console/actions"]
    return {
        "GET /api/actions": [{}],
        "GET /api/attention": [{}],
        "GET /api/live": [{}, chat],
        "GET /api/overview": [{}, {"by": "scope"}, {"scope": of.scope}],
        "GET /api/session": [chat],
        "GET /api/sessions": [{}, {"q": of.scope}],
        "GET /page/approvals": [{}, {"q": of.scope}],
        "GET /page/case": [turn],
        "GET /page/dead": [{}, {"q": of.scope}],
        "GET /page/effects": [turn | {"step": 1}],
        "GET /page/events": [{}, {"q": of.scope}],
        "GET /page/member": [{}],
        "GET /page/output": [asks | {"turn": of.turn}, {"session": f"{OWN}-orders", "turn": of.letter}],
        "GET /page/pulse": [{}],
        "GET /page/request": [turn | {"call": of.call}],
        "GET /page/session": [chat, asks],
        "GET /page/sessions": [{}, {"q": of.scope}, {"scope": of.scope}, {"state": "waiting"}],
        "GET /page/side": [turn],
        "GET /page/state": [{"collection": each} for each in keys] + [{"key": f"scopes/{of.scope}/last"}],
        "GET /page/system": [{}],
        "GET /page/turn": [turn, asks | {"number": 1}],
        "POST /api/answer": [{"id": of.question, "approved": True}],
        "POST /api/cancel": [asks],
        "POST /api/discard": [{"id": of.letter}],
        "POST /api/fork": [chat | {"new": f"{of.scope}-chat-fork-1", "step": 1}],
        "POST /api/retry": [{"id": of.letter}],
        "POST /api/send": [chat | {"data": "Hi"}, {"data": "Hi", "scope": of.scope}],
        "POST /api/stream": [chat | {"data": "Hi"}, {"data": "Hi", "scope": of.scope}],
        "POST /page/dead": [{"action": "discard", "handler": of.handler, "cause": of.cause, "through": 1e12}],
    }


NOBODY = SimpleNamespace(scope="nil", question="0q", letter="0l", cause="", handler="", turn="0t", call="0c")
ACTIONS = [line for line in requests(NOBODY) if not line.startswith("GET")]


async def ask(client, line, given):
    method, path = line.split()
    return await client.request(method, path, **{"params" if method == "GET" else "json": given})


async def answers(client, of, lines):
    """Less the time of the count, and the chart's place in time."""
    found = {}
    for line in lines:
        for number, given in enumerate(requests(of)[line]):
            response = await ask(client, line, given)
            text = response.text
            if line == "GET /api/overview":
                whole = response.json() | {"time": None}
                whole["chart"] = [(each["name"], each["total"]) for each in whole["chart"]["groups"]]
                text = json.dumps(whole)
            found[line, number] = response.status_code, text
    return found


async def state_of(kernel):
    sessions = [await admin.session_status(kernel, name) for name in await kernel.sessions()]
    return sessions, await kernel.scan(), await admin.dead_letters(kernel)


async def test_these_tests_have_every_route_and_a_stranger_gets_none(team):
    assert {f"{route.method} {route.path}" for route in team.routes} == requests(NOBODY).keys()
    stranger = team.client("operator", "all")
    team.members.clear()
    for line, (given, *_) in requests(NOBODY).items():
        assert (await ask(stranger, line, given)).status_code == 401, line


@pytest.mark.parametrize("line", ACTIONS)
async def test_an_action_needs_its_role_and_its_scope_and_is_recorded(team, line):
    own = await fill(team, OWN)
    given = requests(own)[line][0]
    before = await state_of(team.kernel)
    needs = "approver" if line == "POST /api/answer" else "operator"
    for role in {"viewer", "approver"} - {needs}:
        assert (await ask(team.client(role, "all"), line, given)).status_code == 403
    for scopes in ([OTHER], []):
        outsider = team.client("operator", scopes)
        for each in requests(own)[line]:
            response = await ask(outsider, line, each)
            assert response.status_code in (400, 404) or response.json()["done"] == 0
    assert await state_of(team.kernel) == before

    member = team.client(needs, [OWN])
    assert (await ask(member, line, given)).status_code == 200
    newest, _ = (await member.get("/api/actions")).json()["actions"]
    assert (newest["by"], newest["scope"], newest["outcome"]) == (member.cookies["user"], OWN, "done")
    assert newest["session"].startswith(OWN) and newest["target"]
    if line == "POST /api/answer":
        [(_, verdict)] = await Desk(team.kernel).asked(f"{OWN}-asks", OWN)
        assert verdict.by == member.cookies["user"]


async def test_what_another_scope_does_changes_no_answer(team):
    reads = [line for line in requests(NOBODY) if line not in ACTIONS]
    own = await fill(team, OWN)
    member = team.client("operator", [OWN])
    await anyio.sleep(30)  # after which a turn that waited for nothing would be called slow
    before = await answers(member, own, reads)
    assert [line for (line, _), (status, _) in before.items() if status != 200] == ["GET /page/system"]
    assert [key for key, (_, text) in before.items() if "zeta" in text] == []
    assert f"Hello from {OWN}" in before["GET /page/session", 0][1]

    assert '"subject":"notes","data":"acme"' in before["GET /page/events", 0][1]

    other = await fill(team, OTHER)
    await team.kernel.emit("zeta.news", "zeta")
    await team.kernel.run("agent:default", "zeta has no scope", session="zeta")
    await team.kernel.send("agent:default", "zeta strays", session=f"{OWN}-chat", scope=OTHER)
    await team.kernel.emit("stray", [f"{OWN}-asks", OTHER])  # it queues behind the turn that waits
    await team.kernel.idle()
    assert await answers(member, own, reads) == before

    # Asking for the other's things by name is as asking for what does not exist.
    aimed = await answers(member, other, requests(NOBODY))
    absent = await answers(member, NOBODY, requests(NOBODY))
    for key, (status, text) in aimed.items():
        for name in ("scope", "question", "letter"):
            text = text.replace(getattr(other, name), getattr(NOBODY, name))
        assert (status, text) == absent[key], key

    everything = await answers(team.client("viewer", "all"), other, reads)
    quiet = {line for line in reads if not any("zeta" in text for key, (_, text) in everything.items() if line in key)}
    nameless = ("/api/live", "/page/effects", "/page/member", "/page/output", "/page/pulse", "/page/system")
    assert quiet <= {f"GET {path}" for path in nameless}  # so each of the others had something to hide


async def test_another_scopes_message_in_the_inbox_and_its_events_among_the_causes_are_not_shown(team):
    await fill(team, OWN)
    member = team.client("viewer", [OWN])
    await team.kernel.emit(f"orders.{OTHER}", {"for": OWN, "word": "sesame"})
    await team.kernel.idle()
    asked = {"session": f"{OWN}-orders", "number": 3}
    assert "sesame" in (await team.client("viewer", "all").get("/page/turn", params=asked)).text
    assert [each["data"] for each in (await member.get("/page/turn", params=asked)).json()["causes"]] == ["passed on"]

    async def live(client):
        heard[client] = (await client.get("/api/live", params={"session": f"{OWN}-chat"})).text

    heard = {}
    everyone = team.client("viewer", "all")
    async with anyio.create_task_group() as tasks:
        for client in (member, everyone):
            tasks.start_soon(live, client)
        await anyio.sleep(0.5)
        await team.kernel.emit("stray", [f"{OWN}-chat", OTHER])
    assert "zeta" in heard[everyone] and "zeta" not in heard[member]


async def test_a_scoped_operator_takes_no_name_and_reaches_only_agents(team):
    own = await fill(team, OWN)
    member = team.client("operator", [OWN])
    before = await state_of(team.kernel)
    assert (await member.post("/api/send", json={"data": "Hi", "session": "zeta-news"})).status_code == 404
    assert (await member.post("/api/send", json={"data": "Hi", "handler": own.handler})).status_code == 400
    forked = await member.post("/api/fork", json={"session": f"{OWN}-chat", "new": "zeta-news", "step": 1})
    assert "must begin with" in forked.json()["error"]
    assert await state_of(team.kernel) == before
    sent = (await member.post("/api/send", json={"data": "Hi"})).json()
    assert (await admin.session_status(team.kernel, sent["session"])).scope == OWN


async def test_a_scope_knows_only_its_own_agents_and_no_count_of_workers(team):
    member = team.client("operator", [OWN])
    said = {"data": "Hi", "handler": "agent:zeta-desk"}
    pulse = (await member.get("/page/pulse")).json()
    assert (pulse["workers"], pulse["handlers"]) == (None, ["agent:default"])
    assert (await member.get("/api/overview")).json()["workers"] is None
    assert (await member.post("/api/send", json=said)).json()["error"].endswith("Use one of: agent:default")
    granted = team.client("operator", [OWN])
    team.members[granted.cookies["user"]] = Member("ann", "operator", [OWN], agents=["zeta-desk"])
    assert (await granted.post("/api/send", json=said)).is_success
    await team.kernel.idle()
    assert (await member.post("/api/send", json=said)).is_success  # the scope now uses it


async def test_a_turn_with_no_scope_that_sends_to_a_scopes_session_is_not_shown(team):
    await team.kernel.run("agent:default", "Hello", session=f"{OWN}-chat", scope=OWN)
    await team.kernel.emit("nightly", "the orders of acme and zeta")
    await team.kernel.idle()
    chat = {"session": f"{OWN}-chat"}
    asked = {"/page/approvals": {}, "/page/session": chat}
    for path, params in asked.items():
        assert "zeta" in (await team.client("viewer", "all").get(path, params=params)).text, path
        shown = (await team.client("viewer", [OWN]).get(path, params=params)).text
        assert "refund" in shown and "zeta" not in shown, path


@pytest.mark.filterwarnings("ignore:The `root_path` parameter")
@pytest.mark.parametrize("path", ["/console/page/member", "/proxy/console/page/member"])
async def test_it_mounts_in_an_app_whose_proxy_may_strip_a_path(team, path):
    console = Console(team.kernel, lambda request: Member("ann", "viewer", "all"))
    app = FastAPI(root_path="/proxy")
    app.mount("/console", console)
    async with console.running(), httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as client:
        assert (await client.get(f"http://host{path}")).json()["name"] == "ann"


async def test_a_stream_ends_with_its_sign_in_and_in_any_case_soon(team, monkeypatch):
    monkeypatch.setattr(_streams, "LONGEST", 60)

    async def length(change):
        client = team.client("viewer", "all")
        began = anyio.current_time()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(change, client.cookies["user"])
            assert (await client.get("/api/live")).text.endswith('data: {"type":"expired"}\n\n')
        return round(anyio.current_time() - began)

    async def sign_out(name):
        await anyio.sleep(4.5)
        del team.members[name]

    async def narrow(name):
        await anyio.sleep(4.5)
        team.members[name] = Member(name, "viewer", [OWN])

    assert [await length(each) for each in (sign_out, narrow, lambda name: anyio.sleep(0))] == [5, 5, 60]


async def test_another_site_cannot_use_the_sign_in(team):
    client = team.client("operator", "all")
    for headers in ({"sec-fetch-site": "same-site"}, {"origin": "http://other.example"}, {"origin": "null"}):
        assert (await client.post("/api/send", json={"data": "x"}, headers=headers)).status_code == 403
        assert (await client.get("/api/sessions", headers=headers)).status_code == 403
    form = await client.post("/api/send", content=b'{"data": "x"}', headers={"content-type": "text/plain"})
    assert form.status_code == 415
    assert await team.kernel.sessions() == []
    assert (await client.get("/", headers={"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"})).is_success
    assert (await client.post("/api/send", json={"data": "x"}, headers={"origin": "http://host"})).is_success


async def test_no_action_is_taken_without_its_record_and_only_some_are_told_why(team, monkeypatch):
    own = await fill(team, OWN)

    async def fail(change):
        raise LedgerError("zeta's key is locked")

    monkeypatch.setattr(team.kernel, "transact", fail)
    told = [
        await team.client("operator", each).post("/api/discard", json={"id": own.letter}) for each in ("all", [OWN])
    ]
    assert [(each.status_code, "zeta" in each.text) for each in told] == [(503, True), (503, False)]
    assert await admin.dead_letters(team.kernel)


async def test_the_record_has_refusals_and_pages_and_goes_with_an_erasure_or_with_age(team):
    kernel = team.kernel
    own = await fill(team, OWN)
    await fill(team, OTHER)
    client = team.client("operator", "all")
    for _ in range(50):
        await anyio.sleep(0.01)
        assert (await client.post("/api/retry", json={"id": own.letter, "time": -1})).status_code == 400
    first = (await client.get("/api/actions")).json()
    assert {each["outcome"] for each in first["actions"]} == {"refused"}
    rest = (await client.get("/api/actions", params={"before": first["next"]})).json()
    assert [each["scope"] for each in rest["actions"]] == [OTHER, OWN] and rest["next"] is None

    async with Kernel({}, role="client", driver=team.store, clock=anyio.current_time) as other_process:
        await admin.erase(other_process, OTHER)
    assert "zeta" not in str({key: value for key, value in (await kernel.scan()).items() if "actions" in key})
    sweeper = kernel.mounts.services(Retention)["retention"]
    assert not (await sweeper.sweep())["actions"]
    await anyio.sleep(3500)
    await client.post("/api/send", json={"data": "Hi"})
    await anyio.sleep(101)
    await sweeper.sweep()
    assert len([key for key in await kernel.scan() if "actions" in key]) == 1


async def test_a_web_apps_client_can_host_it(team):
    own = await fill(team, OWN)
    async with (
        Kernel({}, role="client", driver=team.store, clock=anyio.current_time) as kernel,
        mounted(kernel) as hosted,
    ):
        client = hosted.client("approver", [OWN])
        assert (await client.post("/api/answer", json={"id": own.question, "approved": False})).is_success


@pytest.mark.parametrize(
    "given", [("", "viewer", "all"), ("a", "admin", "all"), ("a", "viewer", OWN), ("a", "viewer", None)]
)
def test_a_member_that_could_be_misread_is_refused(given):
    with pytest.raises(InvalidInput):
        Member(*given)
