"""The turns that the release 5b1f8b0 left unfinished go on, and repeat no effect."""

import shutil
from pathlib import Path

import pytest

from quiesce import Config, Kernel, admin
from quiesce.chat import Conversations, Desk
from tests.nats_servers import nats_server, on_nats  # noqa: F401
from tests.promises.in_flight.write import WRITTEN_AT
from tests.support import until


@pytest.mark.parametrize("ledger", ["the file", "an export in NATS"])
async def test_they_end_as_they_would_have(ledger, tmp_path, request):
    shutil.copytree(Path(__file__).parent / "in_flight", tmp_path, dirs_exist_ok=True)
    config = Config.load(tmp_path / "quiesce.toml")
    before = (tmp_path / "effects").read_text().splitlines()
    if ledger != "the file":
        async with Kernel(config, role="client") as kernel:
            await admin.export(kernel, tmp_path / "export.jsonl")
        config = Config({**config.data, **request.getfixturevalue("on_nats")}, path=config.path)
        async with Kernel(config, role="client") as kernel:
            await admin.restore(kernel, tmp_path / "export.jsonl")

    async with Kernel(config, role="inspector", clock=lambda: WRITTEN_AT + 60) as kernel:
        assert {each.verdict for each in await admin.rehearse(kernel)} == {"follows"}

    async with Kernel(config, clock=lambda: WRITTEN_AT + 7200) as kernel:
        await kernel.put("go", True)
        [question] = await Desk(kernel).pending()
        await Desk(kernel).answer(question.id, True, by="bob")
        names = ("parallel", "race", "undone", "indexed", "parent", "limited")
        ended = {name: await kernel.run(f"shop.{name}", session=name, id="m", through_waits=True) for name in names}
        chats = Conversations(kernel, scope="ann")

        async def is_answered():
            return (await chats.messages("c1"))[-1].text == "Refunded."

        await until(is_answered)
    assert ended.pop("undone").error == "no stock"
    assert {name: ending.result for name, ending in ended.items()} == {
        "parallel": {"B": before.index("label") + 1, "A": before.index("label") + 2},
        "race": 0,
        "indexed": ["A30", "A40"],
        "parent": [2, 4, 6],
        "limited": None,
    }
    assert sorted((tmp_path / "effects").read_text().splitlines()[len(before) :]) == ["mail bob", "refund", "unbook"]
