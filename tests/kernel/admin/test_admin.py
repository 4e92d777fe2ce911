import subprocess
import sys

from quiesce import Event, Kernel, Turn, admin, handler
from quiesce.contracts.keys import scope_prefix
from tests.support import kernel_with


def test_a_kernel_with_every_bundled_plugin_starts_without_importing_admin(tmp_path):
    code = """
import asyncio, sys, quiesce
async def main():
    async with quiesce.Kernel({"url": "memory://"}): pass
asyncio.run(main())
print([name for name in sys.modules if name.startswith("quiesce.admin")])
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True).stdout == "[]\n"


@handler
async def note(turn: Turn, event: Event):
    for collection in (f"{scope_prefix(turn.scope)}notes", f"crm/{turn.scope}", "shared"):
        turn.state.put(f"{collection}/last", event.data)


async def test_erase_takes_an_applications_own_collections_too():
    async with kernel_with(note) as kernel:
        await kernel.run("test.note", "hello", scope="ann")
        erased = await admin.erase(kernel, "ann", collections=["crm/ann"])
        assert (erased.keys, erased.kept_keys, list(await kernel.scan())) == (2, ["shared/last"], ["shared/last"])


async def test_a_client_sees_the_handlers_of_workers_while_they_run(tmp_path):
    config = {"url": f"sqlite:///{tmp_path}/state.db"}
    async with Kernel(config, role="client") as client:
        async with kernel_with(note, config=config):
            assert "test.note" in await admin.handlers(client)
        assert await admin.handlers(client) == []
