import sys
from collections.abc import AsyncIterator
from textwrap import dedent

import anyio
import msgspec
import pytest

from quiesce import (
    Committed,
    Config,
    InvalidInput,
    Kernel,
    Plugin,
    PluginError,
    Tool,
    admin,
    hookimpl,
    lifespan,
    provide,
    settings,
    tool,
)
from tests.support import kernel_with, plugin, until


class Probe:
    """Lets a plugin in a file talk to the test."""

    def __init__(self):
        self.seen, self.entered, self.gate = [], anyio.Event(), anyio.Event()


def versioned(version):
    return dedent(f"""
        import anyio
        from quiesce import *
        from {__name__} import Probe

        @lifespan
        async def life(plugin: Plugin, probe: Probe):
            async def tick():
                while True:
                    probe.seen.append("tick {version}")
                    await anyio.sleep(0.001)
            plugin.spawn(tick)
            yield
            probe.seen.append("closed {version}")

        @tool(effect="none")
        async def version() -> int:
            return {version}

        @hookimpl
        def before_call(call, probe: Probe):
            probe.seen.append("hook {version}")

        @on("ping")
        async def pinged(turn: Turn):
            turn.state.append("pings", {version})

        @handler
        async def slow(turn: Turn, probe: Probe):
            probe.entered.set()
            await probe.gate.wait()
            return [{version}, await turn.call("version")]
    """)


@pytest.fixture
def shop(tmp_path):
    (file := tmp_path / "shop.py").write_text(versioned(1))
    return file


def kernel_for(*plugins, probe=None, drain=5, **options):
    config = {"url": "memory://", "worker": {"drain": drain, "backoff": 0.001}}
    return Kernel(config, plugins=plugins, services={Probe: probe or Probe()}, **options)


async def call(kernel, name, **args):
    ending = await kernel.run("call", {"tool": name, "args": args})
    return ending.result if isinstance(ending, Committed) else ending.error


def states(kernel, name):
    return [status.state for status in kernel.plugins if status.name == name]


async def test_after_five_reloads_an_event_reaches_only_the_newest_version(shop):
    async with kernel_for(shop) as kernel:
        for version in range(2, 7):
            shop.write_text(versioned(version))
            await kernel.reload("shop")
        await kernel.emit("ping")
        await kernel.idle()
        assert await kernel.get("pings") == [6]


async def test_no_old_tick_follows_a_reload(shop):
    async with kernel_for(shop, probe=(probe := Probe())) as kernel:
        await until(lambda: "tick 1" in probe.seen)
        shop.write_text(versioned(2))
        await kernel.reload("shop")
        assert "closed 1" in probe.seen
        probe.seen.clear()
        await until(lambda: len(probe.seen) > 5)
        assert set(probe.seen) == {"tick 2"}


async def test_a_running_turn_keeps_its_version_open(shop):
    async with kernel_for(shop, probe=(probe := Probe())) as kernel, kernel.stream("shop.slow") as running:
        await probe.entered.wait()
        shop.write_text(versioned(2))
        await kernel.reload("shop")
        assert await call(kernel, "version") == 2
        assert states(kernel, "shop") == ["draining", "active"] and "closed 1" not in probe.seen
        probe.gate.set()
        assert (await running.ending()).result == [1, 1]
        await until(lambda: states(kernel, "shop") == ["active"])
        assert "closed 1" in probe.seen


async def test_a_turn_that_outlasts_the_drain_deadline_resumes_on_the_new_version(shop):
    async with kernel_for(shop, probe=(probe := Probe()), drain=0) as kernel, kernel.stream("shop.slow") as running:
        await probe.entered.wait()
        shop.write_text(versioned(2))
        await kernel.reload("shop")
        await until(lambda: "closed 1" in probe.seen)
        probe.gate.set()
        assert (await running.ending()).result == [2, 2]


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("oops", r"shop.py:\d+: NameError"),
        ("def (", r"shop.py:\d+: SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("@hookimpl\ndef befor_call(call): ...", 'Did you mean "before_call"'),
        ("@hookimpl\ndef after_call(reslt): ...", "reslt"),
        ("@hookimpl(wrapper=True)\ndef after_call(): yield", "is a wrapper"),
        ("@lifespan\ndef late(): 1 / 0", "ZeroDivisionError"),
        ("@tool\ndef single_turn(): ...", 'already mounted by plugin "agent"'),
        ("@tool(effect='twice')\ndef t(): ...", 'effect="twice"'),
        ("class Pool: ...\n@tool\ndef t(pool: Pool): ...", "needs a shop.Pool"),
        ("@on('a..b')\ndef h(): ...", "is not a subject"),
        ("@on('a', session='{dta.x}')\ndef h(): ...", 'Did you mean "data"'),
    ],
)
async def test_a_broken_reload_keeps_the_old_version_and_leaves_nothing(shop, addition, message):
    async with kernel_for(shop, probe=(probe := Probe())) as kernel:
        module, mounts = sys.modules["shop"], kernel.mounts.all
        shop.write_text(versioned(2) + addition)
        with pytest.raises(PluginError, match=f"previous version stays active: .*{message}"):
            await kernel.reload("shop")
        assert await call(kernel, "version") == 1
        assert sys.modules["shop"] is module and kernel.mounts.all == mounts
        assert states(kernel, "shop") == ["active"] and not {"tick 2", "hook 2", "closed 1"} & set(probe.seen)


async def test_an_unload_leaves_no_mount_hook_trigger_task_or_module(shop):
    async with kernel_for(probe=(probe := Probe())) as kernel:
        mounts, tasks = kernel.mounts.all, len(anyio.get_running_tasks())
        await kernel.load(shop)
        assert [trigger.name for trigger in await admin.triggers(kernel)] == ["shop.pinged"]
        await kernel.unload("shop")
        assert kernel.mounts.all == mounts and not await admin.triggers(kernel) and "shop" not in sys.modules
        assert len(anyio.get_running_tasks()) == tasks and probe.seen.pop() == "closed 1"
        probe.seen.clear()
        await call(kernel, "single_turn", prompt=" ")
        assert not probe.seen


async def test_a_configured_plugin_that_fails_stops_the_start_but_can_be_inspected(shop):
    shop.write_text("oops")
    with pytest.raises(PluginError, match=r"shop.py:1: NameError"):
        async with kernel_for(shop):
            pytest.fail("it started without a plugin that may be a guard")
    async with kernel_for(shop, role="inspector") as kernel:
        assert states(kernel, "shop") == ["failed"] and states(kernel, "agent") == ["active"]


async def test_folders_packages_and_modules_load_and_reload(tmp_path, monkeypatch):
    source = "from quiesce import tool\n@tool\ndef {0}(): return '{1}'\n".format
    (package := tmp_path / "many" / "parcel").mkdir(parents=True)
    (package / "__init__.py").write_text("from .inner import packed")
    (package / "inner.py").write_text(source("packed", "a"))
    (tmp_path / "many" / "email.py").write_text(source("mail", "a"))
    (tmp_path / "many" / "_private.py").write_text("oops")
    (tmp_path / "by_name.py").write_text(source("named", "a"))
    monkeypatch.syspath_prepend(tmp_path)
    async with kernel_for(tmp_path / "many", "by_name") as kernel:
        assert hasattr(__import__("email"), "message_from_string")
        (package / "inner.py").write_text(source("packed", "b"))
        (tmp_path / "by_name.py").write_text(source("named", "b"))
        await kernel.reload("parcel")
        await kernel.reload("by_name")
        assert [await call(kernel, name) for name in ("mail", "packed", "named")] == ["a", "b", "b"]
        await kernel.unload("by_name")


async def test_a_file_may_share_its_name_with_an_installed_plugin(tmp_path):
    (tmp_path / "agent.py").write_text("from quiesce import tool\n@tool\ndef mine(): ...")
    async with kernel_for(tmp_path / "agent.py") as kernel:
        assert {"mine", "single_turn"} <= kernel.mounts.tools.keys() and states(kernel, "local-agent") == ["active"]
    assert str(tmp_path) not in sys.path


async def test_an_installed_plugin_is_found_by_its_entry_point_and_can_be_disabled():
    async with kernel_with() as kernel:
        assert "single_turn" in kernel.mounts.tools
    async with kernel_with(config={"disabled": ["agent"]}) as kernel:
        assert "single_turn" not in kernel.mounts.tools


class Pool:
    def __init__(self, size):
        self.size = size


def pool_plugins(order):
    @settings
    class Sizes(msgspec.Struct):
        size: int = 1

    @provide
    async def pool(sizes: Sizes) -> AsyncIterator[Pool]:
        order.append("pool opens")
        yield Pool(sizes.size)
        order.append("pool closes")

    @lifespan
    def use(pool: Pool):
        order.append("user starts")
        yield
        order.append("user stops")

    @tool(effect="none")
    def size(pool: Pool) -> int:
        return pool.size

    return plugin(use, size, name="user"), plugin(Sizes, pool, name="db")


async def test_services_start_in_dependency_order_and_stop_in_reverse():
    plugins = pool_plugins(order := [])
    async with Kernel({"url": "memory://", "plugin": {"db": {"size": 7}}}, plugins=plugins) as kernel:
        assert await call(kernel, "size") == 7
        assert kernel.mounts.services(Pool)["pool"].size == 7
        assert kernel.mounts.tools["size"].input_schema["properties"] == {}
        with pytest.raises(PluginError, match=r"needs a .*Pool"):
            await kernel.unload("db")
        await kernel.reload("db")
    start, stop = ["pool opens", "user starts"], ["user stops", "pool closes"]
    assert order == start + start + stop + stop


async def test_the_application_can_swap_a_service():
    async with Kernel({"url": "memory://"}, plugins=pool_plugins(order := []), services={Pool: Pool(3)}) as kernel:
        assert await call(kernel, "size") == 3 and "pool opens" not in order


async def test_plugins_that_need_each_other_are_named():
    class Other: ...

    @provide
    def pool(other: Other) -> Pool: ...

    @provide
    def other(pool: Pool) -> Other: ...

    with pytest.raises(PluginError, match=r"need each other: \w -> \w"):
        async with kernel_for(plugin(pool, name="a"), plugin(other, name="b")):
            pass


async def test_what_is_mounted_at_run_time_makes_a_new_generation_and_can_be_undone():
    handles = []

    @lifespan
    def keep(plugin: Plugin):
        handles.append(plugin)

    async def run(turn, args):
        return args

    async with kernel_with(keep) as kernel:
        before = kernel.mounts
        undo = handles[0].mount(Tool("echo", run, effect="none"))
        assert await call(kernel, "echo", a=1) == {"a": 1} and "echo" not in before.tools
        undo()
        assert "no tool" in await call(kernel, "echo")


async def test_a_background_task_that_fails_is_reported_and_the_kernel_goes_on():
    @lifespan
    def start(plugin: Plugin):
        async def crash():
            raise RuntimeError("tick broke")

        plugin.spawn(crash)

    @tool
    def alive() -> bool:
        return True

    async with kernel_with(start, alive) as kernel:
        await until(lambda: any("tick broke" in (status.error or "") for status in kernel.plugins))
        assert await call(kernel, "alive") is True


async def test_hooks_keep_their_order_across_a_reload():
    order = []

    def noting(name):
        @hookimpl
        def before_turn():
            order.append(name)

        return plugin(before_turn, name=name)

    async with kernel_for(noting("a"), noting("b")) as kernel:
        await call(kernel, "none")
        await kernel.reload("a")
        await call(kernel, "none")
    assert order == ["b", "a", "b", "a"]


async def test_refresh_follows_the_config_file_and_keeps_it_when_it_breaks(shop, tmp_path):
    (file := tmp_path / "quiesce.toml").write_text('url = "memory://"')
    async with Kernel(Config.load(file), services={Probe: Probe()}) as kernel:
        file.write_text('url = "memory://"\nplugins = ["shop.py"]\n[agents.extra]')
        await kernel.refresh()
        assert {"agent:extra", "shop.slow"} <= kernel.mounts.handlers.keys()
        file.write_text('url = "memory://"\n[agents.extra]\nmodle = "x"')
        with pytest.raises(InvalidInput, match='Did you mean "model"'):
            await kernel.refresh()
        assert "shop.slow" in kernel.mounts.handlers
        file.write_text('url = "memory://"')
        await kernel.refresh()
        assert not {"agent:extra", "shop.slow"} & kernel.mounts.handlers.keys()


async def test_an_error_in_the_block_leaves_it_unwrapped_after_resources_close():
    with pytest.raises(KeyError):
        async with kernel_for(*pool_plugins(order := [])):
            raise KeyError
    assert order[-1] == "pool closes"


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
async def test_a_plugin_in_another_encoding_is_told_to_be_saved_as_utf_8(tmp_path, encoding):
    (path := tmp_path / "shop.py").write_text('\n\n\nNAME = "café"', encoding)
    with pytest.raises(PluginError, match=r"shop\.py is not UTF-8"):
        async with Kernel({"url": "memory://"}, plugins=[path]):
            pass
