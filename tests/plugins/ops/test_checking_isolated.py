"""The test kit, on a project whose plugin is isolated."""

import pytest

from quiesce import Config, Event, InvalidInput, PluginError
from quiesce.testing import Unreached, Violation, check_plugin
from quiesce.testing._offline_checkup import check_offline

COUNTER = """
import msgspec
from quiesce import on, settings

@settings
class Settings(msgspec.Struct):
    step: int

@on("tick")
async def count(turn, own: Settings):
    turn.state.add(turn.handler, own.step)
"""


@pytest.fixture
def config(tmp_path):
    def config(**table):
        data = {"isolated": {"legacy": {"plugin": "counter.py", **table}}, "plugin": {"legacy": {"step": 7}}}
        return Config(data, path=tmp_path / "quiesce.toml")

    (tmp_path / "counter.py").write_text(COUNTER)
    return config


def test_it_is_simulated_under_its_own_name(config):
    async def counted(world):
        return await world.kernel.get("legacy.count") == 7

    with pytest.warns(Unreached, match="legacy is isolated, but it ran in this process"):
        check_plugin([], [Event("tick")], config=config(), sometimes={"counted": counted}, examples=5)
    with pytest.raises(InvalidInput, match=r"isolated.legacy.*libraries of its own"):
        check_plugin([], [Event("tick")], config=config(requires=[]), examples=5)


async def test_it_is_checked_under_its_own_name(config, tmp_path):
    findings = await check_offline(config(), str(tmp_path / "counter.py"))
    assert ("replay of legacy.count", "ok", "") in findings
    assert ("its own process", "skipped") in [finding[:2] for finding in findings]
    with pytest.raises(InvalidInput, match=r"isolated.legacy.*libraries of its own"):
        await check_offline(config(requires=[]), str(tmp_path / "counter.py"))


WORKFLOW = """
import asyncio
from quiesce import on, tool

@tool(effect="idempotent")
def note(number: int, turn) -> int:
    turn.state.add("sum", number)
    return number

@on("tick", session="{id}")
async def count(turn):
    began = turn.now()
    await asyncio.gather(turn.call(note, 1), turn.call(note, 2))
    await turn.sleep(60)
    await asyncio.sleep(1)
    assert turn.now() > began + 59
    turn.state.add("done", 1)
"""


def test_its_turns_hold_under_faults_behind_the_messages(config, tmp_path):
    async def whole(world):
        assert await world.kernel.get("sum", 0) == 3 * await world.kernel.get("done", 0)

    (tmp_path / "counter.py").write_text(COUNTER.partition("@on")[0] + WORKFLOW)
    with pytest.warns(Unreached):
        report = check_plugin([], [Event("tick")], whole, config=config(), workers=2, examples=20)
    assert report.turns and len(report.gaps) == 1


def test_a_member_of_the_turn_that_cannot_cross_fails_a_story(config, tmp_path):
    (tmp_path / "counter.py").write_text(f"{COUNTER}    turn.usage\n")
    with pytest.raises(Violation, match=r"turn\.usage"):
        check_plugin([], [Event("tick")], config=config(), examples=5)


CANNOT_CROSS = pytest.mark.parametrize(
    ("code", "refusal"),
    [
        ("@hookimpl\ndef around_call(call): ...", 'its hook "around_call"'),
        ("from quiesce.contracts.stores import Stores\n@tool\ndef t(stores: Stores | None): ...", "Stores with"),
    ],
)


@CANNOT_CROSS
def test_the_simulator_refuses_what_a_worker_would(config, tmp_path, code, refusal):
    (tmp_path / "counter.py").write_text(f"{COUNTER}from quiesce import hookimpl, tool\n{code}")
    with pytest.raises(PluginError, match=f'"legacy".*{refusal}'):
        check_plugin([], [Event("tick")], config=config(), examples=5)


@CANNOT_CROSS
async def test_the_check_refuses_what_a_worker_would(config, tmp_path, code, refusal):
    (tmp_path / "counter.py").write_text(f"{COUNTER}from quiesce import hookimpl, tool\n{code}")
    [finding] = await check_offline(config(), str(tmp_path / "counter.py"))
    assert finding.status == "problem" and refusal in finding.detail
