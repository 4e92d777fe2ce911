"""The test kit, on a project whose plugin is isolated."""

import pytest

from quiesce import Config, Event, InvalidInput
from quiesce.testing import check_plugin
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

    check_plugin([], [Event("tick")], config=config(), sometimes={"counted": counted}, examples=5)
    with pytest.raises(InvalidInput, match=r"isolated.legacy.*libraries of its own"):
        check_plugin([], [Event("tick")], config=config(requires=[]), examples=5)


async def test_it_is_checked_under_its_own_name(config, tmp_path):
    findings = await check_offline(config(), str(tmp_path / "counter.py"))
    assert ("replay of legacy.count", "ok", "") in findings
    with pytest.raises(InvalidInput, match=r"isolated.legacy.*libraries of its own"):
        await check_offline(config(requires=[]), str(tmp_path / "counter.py"))
