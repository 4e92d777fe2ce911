"""Plugins in processes of their own."""

import asyncio
import os
import signal
import subprocess
import sys
import textwrap

import anyio
import psutil
import pytest

from quiesce import Committed, Config, InvalidInput, Kernel, Output, PluginError, Turn, Waiting, admin, handler
from quiesce.shared.readings import readings
from quiesce_plugins.ops.isolation import _caps
from tests.nats_servers import nats_server, on_nats  # noqa: F401
from tests.support import until

HEAD = """
import asyncio, os, sys, time
from pathlib import Path
import anyio, msgspec
from quiesce import *

@tool(effect="none")
def pid() -> int:
    return os.getpid()
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def project(code="", table="", more="", name="guest", isolated=True, url="memory://"):
        (tmp_path / f"{name}.py").write_text(HEAD + textwrap.dedent(code))
        loaded = f'[isolated.{name}]\nplugin = "{name}.py"\n{table}' if isolated else f'plugins = ["{name}.py"]'
        (tmp_path / "quiesce.toml").write_text(f'url = "{url}"\n{loaded}\n{more}\n[worker]\nbackoff = 0.01\n')
        return Config.load(tmp_path / "quiesce.toml")

    return project


async def call(kernel, tool, **args):
    ending = await kernel.run("call", {"tool": tool, "args": args})
    return ending.result if isinstance(ending, Committed) else ending.error


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


WORKFLOW = """
@settings
class Settings(msgspec.Struct):
    rate: int = 1

class Till:
    def __init__(self):
        self.charged = 0

@provide
def till() -> Till:
    return Till()

@tool
def charge(euros: int, till: Till, own: Settings, turn: Turn) -> int:
    till.charged += euros * own.rate
    turn.state.add("takings", euros)
    turn.record_usage(charges=1)
    return till.charged

@tool(effect="none")
async def refuse(why: str) -> None:
    raise CallError(why, code="refused", retry=False)

@handler(name="child")
async def child(event: Event) -> int:
    return event.data * 2

@hookimpl
def before_call(call: Call):
    if call.name == "charge":
        call.args["euros"] = min(call.args["euros"], 50)

@hookimpl
async def after_turn(turn: Turn, result):
    turn.log("seen", await turn.state.get("takings", 0))

@on("orders.*", session="{data.id}")
async def order(turn: Turn, event: Event) -> dict:
    began = turn.now()
    reference = turn.new_id()
    charged = await asyncio.gather(*(turn.call("charge", {"euros": each}) for each in (5, 500)))
    try:
        await turn.call("refuse", {"why": "no stock"})
    except CallError as error:
        refusal = error.code, str(error)
    await turn.send("double", 4, handler="child", reply_key="doubled")
    doubled = await turn.wait("doubled")
    turn.output("text", "waiting")
    try:
        async with asyncio.timeout(0.05):
            await turn.wait("never")
    except TimeoutError:
        turn.state.put("orders/late", True)
    await turn.call("note", {"began": began, "reference": reference})
    approved = await turn.wait("approved", type=bool)
    turn.emit("done", {"version": turn.version("v")})
    stored = await turn.state.scan("orders")
    return {"charged": max(charged), "refusal": refusal, "doubled": doubled["result"], "ok": approved, "stored": stored}

@tool
async def note(began: float, reference: str) -> None:
    with open("notes", "a") as notes:
        print(reference, file=notes)
"""


@pytest.mark.parametrize("isolated", [False, True])
async def test_a_plugin_does_the_same_in_either_process_through_a_restart(project, tmp_path, isolated):
    config = project(WORKFLOW, more="[plugin.guest]\nrate = 2", isolated=isolated, url="sqlite:///state.db")
    async with Kernel(config) as kernel:
        assert (await call(kernel, "pid") != os.getpid()) == isolated
        await kernel.emit("orders.new", {"id": "a"})
        await until(lambda: (tmp_path / "notes").exists())
        await kernel.idle()
    async with Kernel(config) as kernel:
        await kernel.put("approved", True)
        await kernel.idle()
        [record] = await kernel.history("a")
        stored = {"orders/late": True}
        assert record.result == {
            "charged": 110, "refusal": ["refused", "no stock"], "doubled": 8, "ok": True, "stored": stored
        }  # fmt: skip
        assert [(entry.kind, entry.data) for entry in record.log] == [("seen", 55)]
        assert sum(usage.amounts["charges"] for usage in record.usage) == 2
        assert await kernel.get("takings") == 55
    assert len((tmp_path / "notes").read_text().split()) == 1


CRASHES = """
import ctypes

def tries() -> int:
    with open("tries", "a+") as file:
        file.write("x")
        return file.tell()

@tool(name="exit_once")
@tool(name="exit_none", effect="none")
@tool(name="exit_idempotent", effect="idempotent")
async def leave() -> str:
    if tries() == 1:
        os._exit(3)
    return "second try"

@tool
async def segfault() -> None:
    ctypes.string_at(0)

@tool
async def leak() -> None:
    kept = []
    while True:
        kept.append(b"x" * 2**20)
        await asyncio.sleep(0.001)

@tool
async def bug() -> None:
    {}["missing"]
"""


@pytest.mark.parametrize(
    ("tool", "outcome"),
    [
        ("exit_once", 'plugin "guest" exited with the code 3 in a call to "exit_once"; outcome unknown'),
        ("exit_none", "second try"),
        ("exit_idempotent", "second try"),
        ("segfault", "was killed by SIGSEGV"),
        ("leak", "was stopped for using over 150 MB of memory"),
    ],
)
async def test_a_crash_fails_a_call_by_its_effect_and_the_plugin_starts_again(project, tool, outcome):
    async with Kernel(project(CRASHES, "memory_mb = 150")) as kernel:
        first = await call(kernel, "pid")
        assert outcome in await call(kernel, tool)
        assert await call(kernel, "pid") != first
        assert is_gone(first)


async def test_a_bug_is_reported_with_its_line_and_costs_no_process(project):
    async with Kernel(project(CRASHES)) as kernel:
        first = await call(kernel, "pid")
        assert "KeyError" in await call(kernel, "bug")
        [dead] = await admin.dead_letters(kernel)
        assert "guest.py:" in dead.error and "KeyError: 'missing'" in dead.error
        assert await call(kernel, "pid") == first


BLOCKS = """
@tool(timeout=0.1)
def in_thread(seconds: float) -> None:
    time.sleep(seconds)
    Path("acted").touch()

@tool(timeout=0.1)
async def on_loop(seconds: float) -> None:
    time.sleep(seconds)
    Path("acted").touch()

@tool(timeout=0.1)
async def in_executor(seconds: float) -> None:
    await asyncio.to_thread(lambda: [time.sleep(seconds), Path("acted").touch()])

@tool
async def slow() -> str:
    await asyncio.sleep(1.5)
    return "finished"
"""


@pytest.mark.parametrize(
    ("tool", "seconds"), [("in_thread", 0.6), ("in_thread", 600), ("on_loop", 1), ("in_executor", 0.6)]
)
async def test_a_timeout_stops_the_code_and_spares_the_other_calls(project, tmp_path, caplog, tool, seconds):
    async with Kernel(project(BLOCKS)) as kernel:
        first = await call(kernel, "pid")
        neighbour, stopped = await asyncio.gather(call(kernel, "slow"), call(kernel, tool, seconds=seconds))
        assert neighbour == "finished" and "took longer than 0.1 s" in stopped
        assert not (tmp_path / "acted").exists()
        assert (await call(kernel, "pid") != first) == (seconds == 600)
        await until(lambda: is_gone(first) == (seconds == 600))
    assert "runs on" not in caplog.text


PROGRAMS = """
import multiprocessing, subprocess, threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

def family(name):
    "An orphan, a child with no variables, and the shell itself."
    return f"(sleep 600 & echo $! >> {name}); env -i sleep 600 & echo $! $$ >> {name}; wait"

class Helpers:
    def __init__(self):
        self.program = subprocess.Popen(["sleep", "600"])
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))

@provide
def helpers() -> Helpers:
    return Helpers()

@tool
def of_helpers(helpers: Helpers) -> list[int]:
    return [helpers.program.pid, helpers.pool.submit(os.getpid).result()]

@tool
def in_thread(name: str) -> None:
    subprocess.run(family(name), shell=True, start_new_session=name != "neighbour")
    Path("acted").touch()

@tool
async def awaited(name: str, helpers: Helpers) -> None:
    Path("pool").write_text(str(await asyncio.wrap_future(helpers.pool.submit(os.getpid))))
    await (await asyncio.create_subprocess_shell(family(name))).wait()

@tool
async def on_loop(name: str) -> None:
    os.system(family(name))
    Path("acted").touch()

@tool
def in_pool(name: str) -> None:
    with ThreadPoolExecutor() as pool:
        pool.submit(os.system, family(name)).result()
    Path("acted").touch()

@tool
async def forked(name: str) -> None:
    multiprocessing.get_context("fork").Process(target=os.system, args=[family(name)]).start()
    await asyncio.sleep(600)

@tool
async def served(name: str) -> None:
    multiprocessing.get_context("forkserver").Process(target=os.execvp, args=["sh", ["sh", "-c", trio(name)]]).start()
    await asyncio.sleep(600)

def trio(name):
    return f"for each in 1 2; do sleep 600 & echo $! >> {name}; done; echo $$ >> {name}; wait"

@tool
async def own_thread(name: str) -> None:
    threading.Thread(target=os.system, args=[family(name)]).start()
    await asyncio.sleep(600)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it takes /proc")
@pytest.mark.parametrize("victim", ["worker", "guest"])
async def test_a_process_with_a_session_of_its_own_ends_with_the_guest(project, tmp_path, victim):
    project(PROGRAMS)
    file = tmp_path / "pids"
    command = [sys.executable, "-m", "quiesce", "call", "in_thread", '{"name": "pids"}']
    async with await anyio.open_process(command) as worker:
        await until(lambda: file.exists() and len(file.read_text().split()) == 3)
        pids = [*map(int, file.read_text().split())]
        os.kill(worker.pid if victim == "worker" else psutil.Process(pids[-1]).ppid(), signal.SIGKILL)
        await until(lambda: all(map(is_gone, pids)))


async def test_a_cancel_ends_the_calls_own_processes_and_no_others(project, tmp_path):
    async def start(tool, name):
        file = tmp_path / name
        await kernel.send("call", {"tool": tool, "args": {"name": name}}, session=name)
        await until(lambda: file.exists() and len(file.read_text().split()) == 3)
        return [*map(int, file.read_text().split())]

    async with Kernel(project(PROGRAMS)) as kernel:
        first = await call(kernel, "pid")
        spared = await start("in_thread", "neighbour")
        for tool in ("awaited", "in_thread", "on_loop", "in_pool", "forked", "served", "own_thread"):
            pids = await start(tool, tool)
            await kernel.cancel(tool)
            await until(lambda pids=pids: all(map(is_gone, pids)))
        helpers = await call(kernel, "of_helpers")
        assert helpers[1] == int((tmp_path / "pool").read_text())
        assert not any(map(is_gone, [*spared, *helpers]))
        assert await call(kernel, "pid") == first
        await kernel.cancel("neighbour")
        await until(lambda: all(map(is_gone, spared)))
    assert not (tmp_path / "acted").exists()


async def test_it_gets_only_its_own_variables_and_settings_and_its_secrets_are_redacted(project, monkeypatch, caplog):
    code = """
    @tool(effect="none")
    def look(config: Config) -> list:
        print(os.environ["SHOP_KEY"], file=sys.stderr)
        return [os.environ["SHOP_KEY"], "OTHER_KEY" in os.environ, sorted(config.data)]
    """
    monkeypatch.setenv("SHOP_KEY", "sesame-1234")
    monkeypatch.setenv("OTHER_KEY", "not yours")
    async with Kernel(project(code, 'env = ["SHOP_KEY"]')) as kernel:
        assert await call(kernel, "look") == ["[secret SHOP_KEY]", False, ["plugin"]]
        await until(lambda: 'plugin "guest": [secret SHOP_KEY]' in caplog.text)


async def test_a_flood_of_printing_is_cut_down(project, caplog):
    code = """
    @tool
    def flood() -> None:
        sys.stderr.write("line\\n" * 200_000)
    """
    async with Kernel(project(code)) as kernel:
        assert await call(kernel, "flood") is None
    assert "some are left out" in caplog.text and caplog.text.count(": line") < 1000


async def test_its_tasks_use_the_kernel_mount_tools_and_show_their_trouble(project):
    code = """
    @lifespan
    def start(plugin: Plugin, kernel: Kernel) -> None:
        async def work() -> None:
            await kernel.put("role", [kernel.role, await kernel.get("absent", 7)])
            plugin.mount(tool(name="late")(lambda: "mounted"))
            await plugin.report("the feed", "it is down")

        plugin.spawn(work)
    """
    async with Kernel(project(code)) as kernel:
        await until(lambda: any(each.state == "degraded" and "it is down" in each.error for each in kernel.plugins))
        assert await call(kernel, "late") == "mounted"
        assert await kernel.get("role") == ["worker", 7]


async def test_a_model_backend_streams_counts_and_opens_again_after_a_crash(project):
    code = """
    from contextlib import asynccontextmanager
    from quiesce.contracts.messages import Message, Text
    from quiesce.contracts.model import Backend, Reply

    class Options(msgspec.Struct):
        word: str = "hi"
        times: int | None = 0

    class Echo:
        def __init__(self, word):
            self.word = word

        async def reply(self, request, listener):
            listener.output("text", self.word)
            listener.record_usage(input_tokens=3)
            return Reply(Message("assistant", [Text(self.word)]))

    @asynccontextmanager
    async def open_echo(options):
        yield Echo(options.word * options.times)

    @provide
    def echo() -> Backend:
        return Backend("echo", Options, open_echo)
    """
    async with Kernel(
        project(code, more='[models.default]\nbackend = "echo"\nword = "hello"\ntimes = "${TIMES:-1}"')
    ) as kernel:
        for _ in range(2):
            async with kernel.stream("agent:default", "hi") as stream:
                updates = [update async for update in stream]
            assert [each.data for each in updates if isinstance(each, Output) and each.kind == "text"] == ["hello"]
            assert updates[-1].result == {"text": "hello"} and updates[-1].usage[0].amounts["input_tokens"] == 3
            first = await call(kernel, "pid")
            os.kill(first, signal.SIGKILL)
            await until(lambda first=first: is_gone(first))


@pytest.mark.parametrize(
    ("code", "refusal"),
    [
        (
            "from quiesce.contracts.stores import Stores\n@tool\ndef t(stores: Stores | None): ...",
            "Stores of plugin",
        ),
        ("from quiesce.contracts.sources import Broker\n@provide\ndef b() -> Broker: ...", '"brokers" needs its'),
        ("@hookimpl\ndef around_call(call): ...", 'its hook "around_call"'),
        ("import missing_library", "guest.py:10: ModuleNotFoundError"),
        ("os._exit(4)", "its process exited with the code 4"),
    ],
)
async def test_what_cannot_cross_is_refused_by_name_and_leaves_no_process(project, code, refusal):
    before = psutil.Process().children()
    with pytest.raises(PluginError, match='plugin "guest" failed to load') as raised:
        async with Kernel(project(code)):
            pass
    assert refusal in str(raised.value)
    await until(lambda: all(is_gone(child.pid) for child in psutil.Process().children() if child not in before))


async def test_a_reload_is_a_new_process_with_new_libraries_and_the_old_one_drains(project, tmp_path):
    code = """
    import rates

    @tool
    async def rate(wait_for: str = ".") -> int:
        Path("began").touch()
        while not Path(wait_for).exists():
            await asyncio.sleep(0.01)
        return rates.RATE
    """
    (tmp_path / "rates.py").write_text("RATE = 1")
    async with Kernel(project(code)) as kernel:
        first = await call(kernel, "pid")
        old = asyncio.create_task(call(kernel, "rate", wait_for="go"))
        await until(lambda: (tmp_path / "began").exists())
        (tmp_path / "rates.py").write_text("RATE = 2")
        await kernel.reload("guest")
        assert await call(kernel, "rate") == 2
        (tmp_path / "go").touch()
        assert await old == 1
        await until(lambda: is_gone(first))


async def test_two_plugins_need_conflicting_versions_of_a_library(project, tmp_path):
    code = """
    import pydantic

    @tool(name=f"version_{pydantic.VERSION[0]}", effect="none")
    def version() -> str:
        return pydantic.VERSION
    """
    project(code, name="modern")
    config = project(code, 'requires = ["pydantic<2"]', more='[isolated.modern]\nplugin = "modern.py"')
    (tmp_path / "modern.py").write_text((tmp_path / "modern.py").read_text().replace("def pid", "def other_pid"))
    async with Kernel(config) as kernel:
        assert (await call(kernel, "version_1")).startswith("1.")
        assert (await call(kernel, "version_2")).startswith("2.")
    [built] = (tmp_path / ".quiesce" / "environments").glob("*-*")
    async with Kernel(config) as kernel:
        assert [built] == [*(tmp_path / ".quiesce" / "environments").glob("*-*")]
        await kernel.reload("guest")
        assert (await call(kernel, "version_1")).startswith("1.")


def test_it_dies_with_its_worker_and_so_do_its_children(project, tmp_path):
    code = """
    import subprocess

    @lifespan
    def start() -> None:
        child = subprocess.Popen(["sleep", "600"])
        Path("pids.new").write_text(f"{os.getpid()} {child.pid}")
        os.rename("pids.new", "pids")
        time.sleep(600)
    """
    project(code)
    with subprocess.Popen([sys.executable, "-m", "quiesce", "serve"], cwd=tmp_path) as worker:
        try:
            anyio.run(until, (tmp_path / "pids").exists)
        finally:
            worker.kill()
    pids = [*map(int, (tmp_path / "pids").read_text().split())]
    anyio.run(until, lambda: all(map(is_gone, pids)))


async def test_another_worker_calls_an_isolated_tool_that_writes_and_waits(project, on_nats):  # noqa: F811
    code = """
    @tool(effect="none")
    async def book(turn: Turn) -> list:
        turn.state.put("booked", True)
        return await asyncio.gather(turn.wait("seat"), turn.state.get("booked"))
    """

    @handler(name="trip")
    async def trip(turn: Turn):
        return await turn.call("book")

    provider = Config({**project(code).data, **on_nats})
    async with Kernel(provider), Kernel(on_nats, plugins=[type("P", (), {"trip": trip})]) as kernel:
        await until(lambda: "book" in kernel.mounts.tools)
        assert isinstance(await kernel.run("trip", session="s", id="m"), Waiting)
        await kernel.put("seat", 12)
        assert (await kernel.run("trip", session="s", id="m", through_waits=True)).result == [12, True]
        assert await kernel.get("booked")


@pytest.mark.parametrize("isolated", [False, True])
async def test_a_handler_is_found_by_its_function_under_the_name_that_the_config_gives(
    project, tmp_path, monkeypatch, isolated
):
    module = f"carrier_{isolated}"
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / f"{module}.py").write_text("from quiesce import handler\n@handler\nasync def ship(): return 3")
    code = f"""
    import {module}

    @tool(effect="none")
    async def order(turn: Turn) -> int:
        return await turn.run({module}.ship)
    """
    config = project(code, more=f'[isolated.post]\nplugin = "{module}.py"', isolated=isolated)
    async with Kernel(config=config) as kernel:
        with anyio.fail_after(20):
            assert (await kernel.run("call", {"tool": "order"}, through_waits=True)).result == 3


async def test_a_turn_that_keeps_killing_the_process_is_the_only_one_lost(project):
    code = """
    inside = asyncio.Event()

    @handler(name="poison")
    async def poison() -> None:
        with anyio.move_on_after(0.3):
            await inside.wait()
        os._exit(1)

    @tool(effect="none")
    async def work() -> str:
        inside.set()
        await asyncio.sleep(0.5)
        inside.clear()
        return "done"

    @handler(name="innocent")
    async def innocent(turn: Turn) -> str:
        return await turn.call(work)
    """
    async with Kernel(project(code)) as kernel:
        poison, *others = await asyncio.gather(*map(kernel.run, ["poison", "innocent", "innocent"]))
        assert "exited with the code 1" in poison.error
        assert [getattr(each, "result", each) for each in others] == ["done", "done"]


async def test_a_cancel_reaches_the_tool_and_its_handler_and_the_undo_calls_run(project, tmp_path):
    code = """
    @tool
    def note(text: str) -> None:
        with open("notes", "a") as notes:
            print(text, file=notes)

    @tool
    async def hang() -> None:
        try:
            note("began")
            await anyio.sleep_forever()
        finally:
            note("tool")

    @handler(name="job")
    async def job(turn: Turn) -> None:
        turn.undo(note, "undone")
        try:
            await turn.call(hang)
        finally:
            note("handler")
    """
    async with Kernel(project(code)) as kernel:
        await kernel.send("job", session="s")
        await until((tmp_path / "notes").exists)
        await kernel.cancel("s")
        await until(lambda: "undone" in (tmp_path / "notes").read_text())
        assert sorted((tmp_path / "notes").read_text().split()) == ["began", "handler", "tool", "undone"]


@pytest.mark.parametrize("isolated", [False, True])
async def test_a_decimal_may_be_a_number_and_a_hook_sees_what_a_tool_raised(project, isolated):
    code = """
    from decimal import Decimal

    @tool
    def pay(euros: list[Decimal]) -> None:
        raise LookupError(str(sum(euros)))

    @hookimpl
    def after_call(error):
        raise CallError(f"{isinstance(error.__cause__, LookupError)} {error.__cause__}", retry=False)
    """
    async with Kernel(project(code, isolated=isolated)) as kernel:
        assert (await call(kernel, "pay", euros=[1, 2.5, "3"])).startswith("True 6.5")


@pytest.mark.parametrize("isolated", [False, True])
async def test_pydantic_coerces_arguments_in_either_process(project, isolated):
    code = """
    from pydantic import BaseModel, StrictInt

    class Line(BaseModel):
        count: int
        exact: StrictInt = 0

    @tool
    def double(line: Line) -> int:
        return line.count * 2
    """
    async with Kernel(project(code, isolated=isolated)) as kernel:
        assert await call(kernel, "double", line={"count": "3"}) == 6
        assert "invalid arguments" in await call(kernel, "double", line={"count": "3", "exact": "3"})


@pytest.mark.parametrize("isolated", [False, True])
async def test_a_rule_sees_what_the_tools_validators_make_of_its_arguments(project, isolated):
    code = """
    from typing import Annotated
    from pydantic import AfterValidator, BaseModel

    class User(BaseModel):
        name: Annotated[str, AfterValidator(str.lower)]

    @tool
    def remove(user: User) -> str:
        return user.name
    """
    rules = """
    [permissions]
    deny = [{ tool = "remove", when = 'args.user.name == "root"' }]
    ask = [{ tool = "remove", when = 'args.user.name == "bo"' }]
    """
    async with Kernel(project(code, more=rules, isolated=isolated)) as kernel:
        assert await call(kernel, "remove", user={"name": "Ann"}) == "ann"
        assert "is denied" in await call(kernel, "remove", user={"name": "ROOT"})
        assert isinstance(await kernel.run("call", {"tool": "remove", "args": {"user": {"name": "BO"}}}), Waiting)


async def test_another_worker_coerces_arguments_for_its_rules(project, on_nats):  # noqa: F811
    code = """
    from pydantic import BaseModel

    class Line(BaseModel):
        count: int
        rush: bool = False

    @tool
    def order(line: Line) -> int:
        return line.count * 2
    """
    async with Kernel(Config({**project(code).data, **on_nats})), Kernel(on_nats) as kernel:
        await until(lambda: "order" in kernel.mounts.tools)
        far = kernel.mounts.tools["order"]
        assert readings(far, {"line": {"count": "3", "rush": "no"}})[0] == {"line": {"count": 3, "rush": False}}
        assert await call(kernel, "order", line={"count": "3", "rush": "no"}) == 6


async def test_large_values_cross_whole_beside_small_ones(project):
    code = """
    @tool(effect="none")
    async def echo(text: str) -> str:
        return text

    @handler(name="scan")
    async def scan(turn: Turn) -> int:
        return sum(map(len, (await turn.state.scan("large")).values()))
    """
    async with Kernel(project(code)) as kernel:
        texts = [f"{size}é" * size for size in (1, 40_000, 3, 300_000, 0, 9_000)]
        assert await asyncio.gather(*(call(kernel, "echo", text=text) for text in texts)) == texts
        for number in range(7):
            await kernel.put(f"large/{number}", "x" * (7 << 20))
        assert (await kernel.run("scan")).result == 49 << 20


async def test_the_cpu_of_children_that_have_ended_is_counted(project):
    code = """
    import subprocess

    @tool
    def work() -> list:
        subprocess.run([sys.executable, "-c", "import time\\nwhile time.process_time() < 0.3: pass"])
        return [os.getpid(), sum(os.times()[:4])]
    """
    async with Kernel(project(code, "cpus = 0.9")) as kernel:
        pid, seconds = await call(kernel, "work")
        assert _caps._usage(psutil, [psutil.Process(pid)])[1] >= seconds - 0.05


async def test_a_trigger_of_the_config_is_checked_against_an_isolated_handlers_type(project):
    code = """
    class Order(msgspec.Struct):
        customer: str

    @handler(name="ship")
    async def ship(event: Event[Order]) -> None: ...
    """
    trigger = '[[triggers]]\nsubject = "a"\nhandler = "ship"\nsession = "{data.costumer}"'
    with pytest.raises(InvalidInput, match=r'Order has no "costumer" there. Did you mean "customer"'):
        async with Kernel(project(code, more=trigger)):
            pass


async def test_an_installed_plugin_is_found_beside_the_folder_that_it_came_from(tmp_path, monkeypatch):
    (tmp_path / "weather").mkdir()
    (tmp_path / "weather" / "pyproject.toml").touch()
    installed = tmp_path / "site" / "forecasts-1.dist-info"
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text("Name: forecasts\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[quiesce]\nweather = forecasts\n")
    (tmp_path / "site" / "forecasts.py").write_text(HEAD)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site")])
    (tmp_path / "quiesce.toml").write_text('url = "memory://"\n[isolated.weather]\nplugin = "weather"')
    async with Kernel(Config.load(tmp_path / "quiesce.toml")) as kernel:
        assert psutil.Process(await call(kernel, "pid")).ppid() == os.getpid()


async def test_its_own_section_gets_the_variables_that_it_names(project, monkeypatch):
    code = """
    @settings
    class Settings(msgspec.Struct):
        rate: int
        key: str

    @tool
    async def tell(own: Settings = injected) -> list:
        return [own.rate, len(own.key), own.key, os.environ.get("OTHER_KEY")]
    """
    for name, value in {"RATE": "7", "SHOP_KEY": "hunter2hunter2", "OTHER_KEY": "not for it"}.items():
        monkeypatch.setenv(name, value)
    async with Kernel(project(code, more='[plugin.guest]\nrate = "${RATE}"\nkey = "${SHOP_KEY}"')) as kernel:
        assert await call(kernel, "tell") == [7, 14, "[secret SHOP_KEY]", None]


@pytest.mark.parametrize("key", ["", "ab" * 32], ids=["plain", "encrypted"])
async def test_it_can_tell_that_the_ledger_is_encrypted_and_gets_no_key(project, key):
    code = """
    from quiesce.lowlevel import is_encrypted

    @tool
    async def tell(kernel: Kernel = injected) -> list:
        return [is_encrypted(kernel), "abab" in repr(kernel.config.data)]
    """
    async with Kernel(project(code, more=f'[encryption]\nkey = "{key}"')) as kernel:
        assert await call(kernel, "tell") == [bool(key), False]
