"""Editing a plugin strands no turn, and drops no event in silence."""

import pytest

from quiesce import Config, Kernel, admin
from tests.kernel.rig import INSTALLED

SOURCE = """from quiesce import on
@on("order", name="orders", session="s")
async def {}(turn):
    return await turn.wait("go")
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "shop.py").write_text(SOURCE.format("first"))
    (tmp_path / "quiesce.toml").write_text(f'plugins = ["shop.py"]\ndisabled = {INSTALLED}')
    return tmp_path


@pytest.mark.parametrize("restart", [False, True])
async def test_a_waiting_turn_follows_its_function_through_renames(project, restart):
    config = Config.load(project / "quiesce.toml")
    async with Kernel(config) as kernel:
        await kernel.emit("order")
        await kernel.idle()
        for name in ("second", "third"):
            (project / "shop.py").write_text(SOURCE.format(name))
            if not restart:
                await kernel.reload("shop")
    async with Kernel(config) as kernel:
        assert "shop.first" in await admin.handlers(kernel)
        await kernel.put("go", "done")
        await kernel.idle()
        assert [turn.result for turn in await kernel.history("s")] == ["done"]


@pytest.mark.parametrize("file", ["shop.py", "quiesce.toml"])
async def test_a_file_that_is_emptied_under_watch_keeps_its_triggers(project, file, caplog):
    async with Kernel(Config.load(project / "quiesce.toml")) as kernel:
        (project / file).write_text("\n")
        await kernel.refresh([project / file])
        assert [trigger.name for trigger in await admin.triggers(kernel)] == ["orders"]
    assert "is empty, so its previous version stays" in caplog.text


async def test_a_trigger_that_an_edit_removes_is_named(project, caplog):
    async with Kernel(Config.load(project / "quiesce.toml")) as kernel:
        (project / "shop.py").write_text("# nothing yet\n")
        await kernel.refresh([project / "shop.py"])
        assert await admin.triggers(kernel) == []
    assert 'trigger "orders" is gone from its plugin, so its events on "order"' in caplog.text
