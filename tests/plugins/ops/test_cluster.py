"""The mount table over NATS."""

import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from typing import Literal

import anyio
import pytest

from quiesce import Call, CallError, Committed, Denied, Kernel, Output, Turn, handler, hookimpl, tool
from quiesce_plugins.ops.cluster import _caller, _provider, _table
from tests.kernel.drivers.nats.deployment import Workers, write_config
from tests.nats_servers import bare_client, nats_server, on_nats  # noqa: F401
from tests.support import ROOT, kernel_with, missing, plugin, until


@pytest.fixture
def config(on_nats):  # noqa: F811
    return on_nats


@asynccontextmanager
async def calling(config, name, *members, providers=1):
    """A kernel that runs only its own turns, once it sees a remote tool."""
    async with kernel_with(*members, config=config, role="caller") as kernel:
        await until(lambda: name in kernel.mounts.tools and len(kernel.mounts.tools[name].meta["workers"]) == providers)
        yield kernel


def providing(config, *members, **options):
    return Kernel({**config, "disabled": ["call"], **options}, plugins=[plugin(*members, name="provider")])


async def call(kernel, name, **args):
    ending = await kernel.run("call", {"tool": name, "args": args})
    return ending.result if isinstance(ending, Committed) else ending.error


async def test_a_tool_appears_with_its_schema_is_validated_and_goes_with_its_provider(config):
    @tool(effect="none", meta={"price": 2, "unsendable": object()})
    def repeat(text: str, times: Literal[1, 2] = 1) -> str:
        """Say it again."""
        return text * times

    @tool(meta={"local": True})
    async def private() -> None: ...

    async with kernel_with(config=config, role="caller") as caller:
        async with providing(config, repeat, private) as provider:
            remote = await until(lambda: caller.mounts.tools.get("repeat"))
            own = provider.mounts.tools["repeat"]
            for field in ("description", "effect", "input_schema", "output_schema"):
                assert getattr(remote, field) == getattr(own, field)
            assert remote.meta == {"price": 2, "workers": [provider.worker_id]}
            assert "private" not in caller.mounts.tools
            assert await call(caller, "repeat", text="é" * 700_000, times=2) == "é" * 1_400_000
            assert 'invalid arguments for "repeat"' in await call(caller, "repeat", text="a", times=3)
        await until(lambda: "repeat" not in caller.mounts.tools)


async def test_a_local_tool_is_used_in_place_of_a_remote_one_while_it_is_loaded(config):
    def where(place):
        @tool(name="where")
        async def answer() -> str:
            return place

        return answer

    async with providing(config, where("there")), calling(config, "where") as caller:
        await caller.load(plugin(where("here"), name="own"))
        assert await call(caller, "where") == "here"
        await caller.unload("own")
        assert await call(caller, "where") == "there"


async def test_the_hooks_of_both_sides_run_and_a_plugin_that_both_have_runs_once(config):
    seen = []

    @tool
    async def echo(text: str) -> str:
        return text

    def watching(name):
        @hookimpl
        def before_call(call: Call):
            seen.append(name)
            if call.args["text"] == name:
                raise Denied(f"{name} says no")

        return before_call

    async with providing(config, echo, watching("provider")) as provider, calling(config, "echo") as caller:
        await caller.load(plugin(name="provider"))  # as a guard is that only the provider has configured
        for kernel in (provider, caller):
            await kernel.load(plugin(watching("shared"), name="shared"))
        assert (await call(caller, "echo", text="hi"), seen) == ("hi", ["shared", "provider"])
        assert [await call(caller, "echo", text=name) for name in seen[:2]] == ["shared says no", "provider says no"]


async def test_a_remote_effect_is_journalled_and_sees_its_callers_turn(config):
    runs = []

    @tool
    async def charge(turn: Turn) -> list:
        runs.append(turn.idempotency_key)
        staged = await turn.state.get("cart/a"), await turn.state.get("absent", 7), await turn.state.scan("cart")
        assert [await turn.state.scan("cart", limit=1, after=key) for key in ("", "cart/a")] == [{"cart/a": 1}, {}]
        return [turn.scope, turn.event.data, *staged, await turn.call("rate")]

    @tool(effect="none")
    async def rate() -> int:
        return 3

    @handler
    async def pay(turn: Turn):
        turn.state.put("cart/a", 1)
        receipt = await turn.call("charge")
        runs.append("handler")
        assert runs.count("handler") > 1
        return receipt

    async with providing(config, charge), calling(config, "charge", pay, rate) as caller:
        assert (await caller.run("test.pay", "x", scope="ada")).result == ["ada", "x", 1, 7, {"cart/a": 1}, 3]
    assert runs[1:] == ["handler", "handler"]


@pytest.mark.parametrize(
    ("effect", "error", "code", "tries"),
    [
        ("once", ConnectionResetError(), "outcome_unknown", 1),
        ("once", CallError("declined"), "error", 1),
        ("idempotent", ConnectionResetError(), "outcome_unknown", 3),
        ("none", ConnectionResetError(), "error", 3),
        ("none", KeyError(), "error", 1),
    ],
)
async def test_a_remote_tool_fails_and_is_tried_again_as_a_local_one_is(config, effect, error, code, tries):
    keys = []

    @tool(effect=effect)
    async def act(turn: Turn) -> None:
        keys.append(turn.idempotency_key)
        raise error

    @handler
    async def work(turn: Turn):
        with pytest.raises(CallError) as failed:
            await turn.call("act")
        return failed.value.code

    async with providing(config, act), calling(config, "act", work) as caller:
        assert (await caller.run("test.work")).result == code
    assert keys == [keys[0]] * tries


@pytest.mark.parametrize("fails", [False, True])
async def test_what_a_remote_tool_stages_commits_with_its_callers_turn(config, fails):
    @tool
    async def write(turn: Turn) -> None:
        turn.state.put("k", 1)
        if fails:
            raise CallError("no")

    async with providing(config, write), calling(config, "write") as caller:
        await call(caller, "write")
        assert await caller.scan() == ({} if fails else {"k": 1})


async def test_a_remote_call_whose_staged_write_is_lost_on_the_way_does_not_succeed(config, monkeypatch):
    @tool
    async def write(turn: Turn) -> None:
        turn.state.put("k", 1)

    monkeypatch.setattr(_provider._Served, "tell", lambda self, message: setattr(self, "told", self.told + 1))
    async with providing(config, write), calling(config, "write") as caller:
        assert "outcome unknown" in await call(caller, "write")


async def test_output_streams_and_a_cancel_or_a_timeout_reaches_the_provider(config):
    stopped = []

    async def run(turn):
        turn.output("progress", "begun")
        try:
            await anyio.sleep_forever()
        finally:
            stopped.append(1)

    @tool(effect="none")
    async def endless(turn: Turn) -> None:
        await run(turn)

    @tool(timeout=1)
    async def limited(turn: Turn) -> None:
        await run(turn)

    async with providing(config, endless, limited), calling(config, "endless") as caller:
        async with caller.stream("call", {"tool": "endless"}) as stream:
            async for update in stream:
                if isinstance(update, Output):
                    assert update.data == "begun"
                    await caller.cancel(stream.session)
            assert update.cancelled
        await until(lambda: stopped)
        assert "took longer than 1 s, outcome unknown" in await call(caller, "limited")
        await until(lambda: len(stopped) == 2)


async def test_an_agent_uses_a_model_that_only_another_worker_has(config):
    models = {"far": {"backend": "scripted", "function": lambda request: "from afar"}}
    agents = {**config, "agents": {"near": {"model": "far"}}}
    async with providing(config, models=models), calling(agents, "model:far") as caller:
        async with caller.stream("agent:near", "hello") as stream:
            updates = [update async for update in stream]
        assert "".join(u.data for u in updates if isinstance(u, Output) and u.kind == "text") == "from afar"
        assert (updates[-1].result["text"], [usage.call for usage in updates[-1].usage]) == ("from afar", ["model:far"])


async def test_providers_share_the_load_unless_their_schemas_differ(config):
    def named(name):
        @tool(name="who", effect="none")
        async def who() -> str:
            return name

        return who

    @tool(name="who", effect="none")
    async def newer(loud: bool = False) -> str:
        return "newer"

    async with (
        providing(config, named("a")),
        providing(config, named("b")),
        calling(config, "who", providers=2) as caller,
    ):
        assert {await call(caller, "who") for _ in range(30)} == {"a", "b"}
        async with providing(config, newer):
            await until(lambda: "loud" in caller.mounts.tools["who"].input_schema["properties"])
            assert {await call(caller, "who") for _ in range(10)} == {"newer"}


async def test_a_provider_that_stops_finishes_its_calls_first(config):
    inside, draining = anyio.Event(), anyio.Event()

    @tool
    async def slow() -> str:
        inside.set()
        await draining.wait()
        return "finished"

    async def provide():
        async with providing(config, slow):
            await inside.wait()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(provide)
        async with calling(config, "slow") as caller, caller.stream("call", {"tool": "slow"}) as stream:
            await until(lambda: "slow" not in caller.mounts.tools)
            draining.set()
            assert (await stream.ending()).result == "finished"


DYING = """
import os
from quiesce import tool

@tool(effect={effect!r})
async def die() -> str:
    if not os.path.exists("died"):
        open("died", "w").close()
        os.kill(os.getpid(), 9)
    return "survived"
"""


@pytest.mark.parametrize(("effect", "outcome"), [("once", "outcome unknown"), ("idempotent", "survived")])
async def test_a_provider_that_dies_in_mid_call_expires_and_only_a_safe_call_is_repeated(
    tmp_path, config, monkeypatch, effect, outcome
):
    for module in (_caller, _table):
        monkeypatch.setattr(module, "EXPIRY", 4)
    write_config(tmp_path, config, "dying.py")
    (tmp_path / "dying.py").write_text(DYING.format(effect=effect))
    async with Kernel(config, role="client") as kernel:
        with Workers(kernel) as workers:
            await workers.start(tmp_path, 2)
            async with calling(config, "die", providers=2) as caller:
                assert outcome in await call(caller, "die")
                await until(lambda: len(caller.mounts.tools["die"].meta["workers"]) == 1)


async def test_a_service_in_node_provides_a_tool(config):
    node = shutil.which("node") or missing("needs node on PATH: see https://nodejs.org")
    command = [node, ROOT / "examples/distributed/provider.mjs", config["url"], config["nats"]["namespace"]]
    with subprocess.Popen(command) as process:
        try:
            async with calling(config, "slugify") as caller:
                assert await call(caller, "slugify", title="Hello, Wörld") == "hello-wörld"
                assert await call(caller, "slugify", title="?") == "the title has no letters or digits"
                assert "invalid arguments" in await call(caller, "slugify", title=1)
        finally:
            process.kill()


async def test_a_bad_entry_in_the_table_hides_nothing_else(config, caplog):
    bucket = f"$KV.quiesce-{config['nats']['namespace']}-mounts"
    tools = b'[{"name": 1}, {"name": ""}, {"name": "sound"}]'
    async with kernel_with(config=config, role="caller") as caller, bare_client(config) as client:
        for key, value in enumerate([b"\xff", b'{"format":2,"provider":"p","tools":[]}']):
            await client.publish(f"{bucket}.bad{key}.0", value)
        await client.publish(f"{bucket}.p.0", b'{"format":1,"provider":"p","tools":%b}' % tools)
        await until(lambda: "sound" in caller.mounts.tools)
    assert (caplog.text.count("is ignored"), caplog.text.count("is not mounted")) == (3, 1)


def test_off_nats_it_imports_nothing_more():
    script = """if True:
        import anyio, sys, quiesce
        async def main():
            async with quiesce.Kernel({"url": "memory://"}):
                print([name for name in sys.modules if name == "nats" or ".cluster." in name])
        anyio.run(main)
    """
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


async def test_an_exception_is_hidden_by_the_worker_that_ran_the_tool(config):
    @tool(effect="none")
    async def connect() -> None:
        raise ConnectionError("postgres://app:hunter2@db")

    async with providing(config, connect), calling(config, "connect") as caller:
        error = await call(caller, "connect")
    assert "ConnectionError" in error and "hunter2" not in error


async def test_a_secret_that_only_the_provider_knows_is_redacted(config, monkeypatch):
    @tool(effect="none")
    async def settings() -> str:
        return "the token is sesame-1234"

    monkeypatch.setenv("SHOP_TOKEN", "sesame-1234")
    provider = providing(config, settings, secrets={"shop": {"env": "SHOP_TOKEN"}})
    async with provider, calling(config, "settings") as caller:
        assert await call(caller, "settings") == "the token is [secret shop]"
