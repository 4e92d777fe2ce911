import json
import os
import re
import subprocess
import sys
import time
from importlib.metadata import entry_points

import anyio
import msgspec
import pytest
from hypothesis import HealthCheck, given, settings

from quiesce import Config, Event, InvalidInput, Kernel, Turn, admin, on, tool
from quiesce.contracts.messages import ToolCall
from quiesce.testing import Recording, ScriptedModel, Violation, arguments, check_plugin, events, virtual_time
from quiesce.testing._offline_checkup import check_offline
from quiesce.testing._plans import draw_plan
from quiesce.testing._seeded import KernelJobs
from tests.benchmarks import reloads
from tests.kernel.loader.test_tool_types import Folder
from tests.kernel.rig import INSTALLED
from tests.kernel.testing.test_invariants import PLANTED, plant
from tests.support import ROOT, kernel_with, plugin, quiesce, scripted

pytestmark = pytest.mark.filterwarnings("ignore::quiesce.testing.Unreached")
BARE = {"disabled": [name for name in INSTALLED if name not in ("models", "scripted")]}
QUICK = settings(
    max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def test_a_new_plugin_installs_and_passes_its_tests_and_the_check(tmp_path):
    quiesce("new", "plugin", "acme-crm", cwd=tmp_path)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        "site",
        "./acme-crm",
    ]
    subprocess.run(pip, cwd=tmp_path, check=True, capture_output=True)
    installed = {"PYTHONPATH": str(tmp_path / "site")}
    tests = subprocess.run(
        [sys.executable, "-m", "pytest"],
        cwd=tmp_path / "acme-crm",
        env=os.environ | installed,
        capture_output=True,
        text=True,
    )
    assert "3 passed" in tests.stdout, tests.stdout
    mypy = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", str(tmp_path / "acme-crm")]
    # In a source tree quiesce.testing lies in two folders, and mypy does not find its names.
    mypy.append("--disable-error-code=attr-defined")
    typed = subprocess.run(mypy, cwd=ROOT, capture_output=True, text=True)
    assert typed.returncode == 0, typed.stdout
    assert quiesce("call", "acme_crm_greet", '{"name": "you"}', cwd=tmp_path, env=installed).stdout == "Hello, you!\n"
    assert {
        row["status"] for row in json.loads(quiesce("check", "acme-crm", "--json", cwd=tmp_path, env=installed).stdout)
    } == {"ok"}


@virtual_time
async def test_the_kernel_fixture_runs_in_virtual_time_and_waits_for_threads(kernel, scripted_model):
    @tool
    def slow() -> str:
        time.sleep(0.05)
        return "done"

    await kernel.load(plugin(slow))
    scripted_model.calls("slow").says("ok")
    assert (await kernel.run("agent:default", "go")).result == {"text": "ok"}
    assert scripted_model.requests[-1].messages[-1].content[0].content == "done"
    await anyio.sleep(600)
    assert 600 <= kernel.clock() < 610


async def test_model_traffic_is_recorded_and_replayed(tmp_path, monkeypatch):
    async def ask(prompt):
        recording, real = Recording(tmp_path / "traffic.json"), scripted(ScriptedModel().says("Paris"))
        async with Kernel(recording.config({"url": "memory://", **real}), plugins=[recording]) as kernel:
            return await kernel.run("agent:default", prompt)

    monkeypatch.setenv("QUIESCE_RECORD", "1")
    await ask("France?")
    monkeypatch.delenv("QUIESCE_RECORD")
    assert (await ask("France?")).result == {"text": "Paris"}
    assert "record again" in (await ask("Spain?")).error
    (tmp_path / "traffic.json").write_text('{"format": 2, "exchanges": {}}')
    with pytest.raises(InvalidInput, match="upgrade quiesce"):
        await ask("France?")


def test_an_event_keeps_its_headers_under_faults():
    @on("ping")
    async def note(turn: Turn, event: Event):
        turn.state.put("headers", event.headers)

    async def headers_arrive(world):
        assert await world.kernel.get("headers") in (None, {"Tenant": "acme"})

    check_plugin(plugin(note), [Event("ping", headers={"Tenant": "acme"})], headers_arrive, config=BARE, examples=10)


def test_strategies_give_matching_events_and_accepted_arguments():
    class Order(msgspec.Struct):
        total: int

    @tool
    def walk(root: Folder, depth: int = 1) -> None: ...

    async def mounted():
        async with kernel_with(walk) as kernel:
            return kernel.mounts.tools["walk"]

    @QUICK
    @given(events("orders.*.>", Order), arguments(anyio.run(mounted)))
    def check(event, args):
        assert event.subject.count(".") >= 2 and isinstance(event.data_as(Order).total, int)
        assert isinstance(args["root"]["address"]["city"], str)

    check()


def test_the_example_shrinks_a_double_charge_to_a_short_story():
    out = subprocess.run(
        [sys.executable, ROOT / "examples/property_testing/search.py"], capture_output=True, text=True
    ).stdout
    story = re.findall(r"^ +\d+\. (.*)", out, re.M)
    assert len(story) == 2 and "arrives" in story[0] and re.search("dies|freezes|then fails|hangs", story[1])
    assert "charged for ['a', 'a']" in out and "billing_fixed: no story" in out


def test_the_machine_finds_an_upgrade_that_cannot_read_old_state():
    def version(shape):
        @on("tick")
        async def count(turn: Turn):
            turn.state.put("n", await turn.state.get("n", shape(), type=shape))

        return plugin(count)

    async def nothing_fails(world):
        return not await admin.dead_letters(world.kernel)

    with pytest.raises(Violation, match="the plugin is upgraded"):
        check_plugin(version(int), [Event("tick")], nothing_fails, upgrade=version(list), examples=300, config=BARE)


def test_a_model_that_varies_on_rerun_causes_no_second_effect():
    class Outbox(list): ...

    @tool
    async def mail(text: str, turn: Turn, outbox: Outbox):
        outbox.append(turn.id)

    def model(request, random):
        return "sent" if len(request.messages) > 1 else [ToolCall("", "mail", {"text": str(random.random())})]

    sent = []

    def once_a_turn(world):
        sent.extend(world[Outbox])
        return len(set(world[Outbox])) == len(world[Outbox])

    config = {"triggers": [{"subject": "ask"}]}
    check_plugin(
        plugin(mail), [Event("ask", "go")], once_a_turn, fakes={Outbox: Outbox}, model=model, config=config, examples=20
    )
    assert sent


START = "@lifespan\nasync def start(plugin: Plugin):\n    "
FAULTS = {
    "leaks": START + "globals()['kept'] = asyncio.create_task(asyncio.sleep(60))",
    "event loop": START + "time.sleep(0.6)",
    "schemas and stubs": START + "plugin.mount(Tool('t', print, input_schema={'type': 'dict'}))",
    "replay of faulty.h": "@on('a')\nasync def h(turn, event):\n"
    "    await turn.call('boom', {'n': event.data['n'] + str(time.time())})",
    "load": "oops",
}


@pytest.mark.parametrize("check", FAULTS)
async def test_the_check_finds_each_kind_of_fault_and_runs_no_effect(check, tmp_path):
    boom = f"@tool\ndef boom(n: str):\n    open({str(tmp_path / 'ran')!r}, 'w').close()\n"
    (file := tmp_path / "faulty.py").write_text(f"import asyncio, time\nfrom quiesce import *\n{boom}{FAULTS[check]}")
    findings = await check_offline(Config(), str(file))
    assert [finding.check for finding in findings if finding.status == "problem"] == [check]
    assert not (tmp_path / "ran").exists()


def test_every_bundled_plugin_passes_the_check(tmp_path):
    # In a process of its own, since the check reloads modules that other tests have imported.
    code = """
import asyncio, sys
from quiesce import Config
from quiesce.testing._offline_checkup import check_offline
for module in sys.argv[1:]:
    print(module, [finding for finding in asyncio.run(check_offline(Config(), module)) if finding.status != "ok"])
"""
    modules = [point.module for point in entry_points(group="quiesce") if point.module.startswith("quiesce_plugins.")]
    done = subprocess.run([sys.executable, "-c", code, *modules], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"{module} []" for module in modules], done.stderr


def run_seed(seed):
    return KernelJobs().play(draw_plan(KernelJobs(), seed))


@pytest.mark.parametrize("kind", ["--kernel", "--generated"])
def test_a_seed_replays_exactly_in_other_processes(kind, tmp_path):
    def digest_of(seed, processes):
        flags = [kind, "--seed", seed, "--runs", "1", "--processes", processes, "--json"]
        return json.loads(quiesce("simulate", *flags, cwd=tmp_path, env={"PYTHONHASHSEED": processes}).stdout)["digest"]

    assert digest_of("3", "1") == digest_of("3", "2") != digest_of("1", "1")


@pytest.mark.parametrize("row", PLANTED, ids=lambda row: row[0])
def test_the_simulator_finds_each_planted_bug_unaided(row, monkeypatch):
    plant(monkeypatch, *row[1:4])
    for seed in range(200):
        failure = run_seed(seed).failure
        if failure and f"{row[0]}: " in failure.message:
            return
    pytest.fail("no seed found it")


async def test_reloads_under_load_lose_no_turn(tmp_path):
    count = 1000 if os.environ.get("QUIESCE_LONG") else 50
    assert (await reloads.main(count, tmp_path))["turns"] == 3 * count


def test_without_its_extra_the_kit_says_what_to_install():
    code = "import sys; sys.modules['hypothesis'] = None; from quiesce.testing import events"
    assert "quiesce[testing]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
