import pytest

from quiesce import Config, InvalidInput, Kernel, admin
from tests.kernel.rig import INSTALLED, new_store
from tests.support import quiesce

SHOP = """
import msgspec
from quiesce import settings

@settings(top_level=True)
class Settings(msgspec.Struct):
    shop: dict = {}
"""


@pytest.fixture
def worker(tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)
    (tmp_path / "quiesce.toml").write_text(f"plugins = ['shop.py']\ndisabled = {INSTALLED}\n[shop]\nopen = true")
    store = new_store()
    return lambda **options: Kernel(Config.load(tmp_path / "quiesce.toml"), driver=store, **options)


def loaded(kernel):
    return [status.name for status in kernel.plugins]


async def test_a_worker_that_starts_later_agrees_with_the_others(worker):
    async with worker() as kernel:
        for action, name in [("unload", "shop"), ("unload", "shop"), ("load", "scripted")]:
            assert not any((await admin.tell_workers(kernel, action, name, keep=True)).values())
        await kernel.refresh()
        assert loaded(kernel) == ["scripted"]
    async with worker() as kernel:
        assert loaded(kernel) == ["scripted"]
        await admin.forget_order(kernel, "shop")
        await admin.forget_order(kernel, "scripted")
    async with worker() as kernel:
        assert loaded(kernel) == ["shop"]


async def test_an_order_that_every_worker_refuses_is_not_kept(worker):
    async with worker() as kernel:
        [error] = (await admin.tell_workers(kernel, "unload", "shpo", keep=True)).values()
        assert 'mean "shop"' in error and await admin.kept_orders(kernel) == {}
        with pytest.raises(InvalidInput, match="all workers"):
            await admin.tell_workers(kernel, "unload", "shop", workers=["one"], keep=True)


def test_a_plugin_that_kills_each_worker_as_it_starts_can_be_left_out(tmp_path):
    (tmp_path / "fatal.py").write_text("import os; os._exit(7)")
    (tmp_path / "quiesce.toml").write_text("plugins = ['fatal.py']")
    quiesce("plugins", "unload", "fatal", "--keep", cwd=tmp_path)
    assert "unload --keep" in quiesce("plugins", cwd=tmp_path).stdout
    quiesce("plugins", "forget", "fatal", cwd=tmp_path)
    quiesce("serve", "--until-idle", cwd=tmp_path, status=7)
