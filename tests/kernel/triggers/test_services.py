"""Only a service itself takes one of its triggers for removed."""

import socket

import pytest

from quiesce import Config, Kernel, Plugin, Trigger, admin, lifespan
from tests.support import plugin

SERVICE = """
url = "sqlite:///{ledger}"
models.default.backend = "scripted"
triggers = [{{ name = "{name}", subject = "{name}.*", session = "{name}", prompt = "Hello" }}]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a service in the folder /app, as it were."""
    (tmp_path / "app").mkdir()
    monkeypatch.chdir(tmp_path / "app")

    def install(name, more=""):
        file = tmp_path / "app/quiesce.toml"
        file.write_text(SERVICE.format(ledger=tmp_path / "state.db", name=name) + more)
        return Config.load(file)

    return install


async def triggers_after_a_start(config):
    async with Kernel(config) as kernel:
        return sorted(trigger.name for trigger in await admin.triggers(kernel))


@pytest.mark.parametrize("in_code", [False, True])
async def test_a_script_in_its_folder_leaves_the_triggers_of_a_service_that_is_down(install, in_code):
    config = install("orders").data if in_code else install("orders")
    await triggers_after_a_start(config)
    async with Kernel({"url": install("orders").url}) as script:
        await script.emit("orders.placed")
        await script.idle()
    async with Kernel(config) as service:
        await service.idle()
        assert [turn.status for turn in await service.history("orders")] == ["committed"]


@pytest.mark.parametrize("differs", ["machine", "folder"])
async def test_two_images_with_one_path_keep_each_others_triggers(install, tmp_path, monkeypatch, caplog, differs):
    await triggers_after_a_start(install("orders"))
    if differs == "machine":
        monkeypatch.setattr(socket, "gethostname", lambda: "another-container")
    else:
        (tmp_path / "app").rename(tmp_path / "first")
        (tmp_path / "app").mkdir()
    assert await triggers_after_a_start(install("mail")) == ["mail", "orders"]
    assert "quiesce triggers forget 'orders'" in caplog.text


async def test_an_edit_of_the_config_removes_a_trigger(install):
    await triggers_after_a_start(install("orders"))
    assert await triggers_after_a_start(install("mail")) == ["mail"]


async def test_a_release_of_the_same_group_removes_a_trigger_from_anywhere(install, monkeypatch):
    await triggers_after_a_start(install("orders", 'worker.group = "shop"'))
    monkeypatch.setattr(socket, "gethostname", lambda: "another-container")
    assert await triggers_after_a_start(install("mail", 'worker.group = "shop"')) == ["mail"]


async def test_a_program_whose_own_trigger_leads_to_the_implied_agent_keeps_it(install):
    @lifespan
    def start(plugin: Plugin):
        plugin.mount(Trigger("own", "mail", "agent:default"))

    for _ in range(2):
        async with Kernel({"url": install("unused").url}, plugins=[plugin(start)]) as kernel:
            assert "agent:default" in kernel.mounts.handlers
