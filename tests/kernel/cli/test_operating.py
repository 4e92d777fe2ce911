"""The operator's commands, run in this process."""

import asyncio
import json
import time

import pytest
from typer.testing import CliRunner

from quiesce import Config, InvalidInput, Kernel
from quiesce.cli._app import _build

SHOP = """
from quiesce import CallError, Event, Kernel, Turn, handler, tool

@tool
async def ship(order: str, kernel: Kernel) -> None:
    if not await kernel.get("mended"):
        raise CallError("the carrier is down")

@handler(retries=0)
async def fill(turn: Turn, event: Event):
    if event.data == "sleep":
        await turn.sleep(3600)
    if event.data == "wait":
        return await turn.wait("answer")
    await turn.call("ship", {"order": event.data.upper()})
"""


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shop.py").write_text(SHOP)
    (tmp_path / "quiesce.toml").write_text('plugins = ["shop.py"]')

    def run(line, status=0):
        done = CliRunner().invoke(_build(arguments := line.split()), arguments, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return json.loads(done.stdout) if "--json" in line else done.output

    serve({"a": "a", "b": "b", "odd": 5, "sleep": "sleep", "wait": "wait"})
    return run


def serve(messages={}):  # noqa: B006
    async def work():
        async with Kernel(Config.load()) as kernel:
            for session, data in messages.items():
                await kernel.send("shop.fill", data, session=session)
            await kernel.idle()

    asyncio.run(work())


def test_a_session_is_shown_found_and_woken(cli):
    shown = cli("sessions show sleep --json")
    assert shown["state"] == "waiting" and 3500 < shown["wakes"] - time.time() <= 3600
    assert [wait["kind"] for wait in shown["waits"]] == ["time", "handler"]
    assert cli("sessions show wait --json")["wakes"] is cli("sessions show a --json")["wakes"] is None
    assert 'a worker with the handler "shop.fill"' in cli("sessions show wait") and "carrier" in cli("sessions show a")
    assert [row["name"] for row in cli("sessions list --state key --state failed --limit 3 --after a --json")] == [
        "b",
        "odd",
        "wait",
    ]
    assert cli("sessions list --handler shop.* --older-than 1h --json") == []
    assert [row["name"] for row in cli("sessions list --state handler --json")] == ["sleep", "wait"]
    with pytest.raises(InvalidInput, match='mean "sleep"'):
        cli("sessions show slep")
    with pytest.raises(InvalidInput, match='mean "waiting"'):
        cli("sessions list --state wating")
    cli("state set answer 42")
    cli("state set answer 43 --if-unset", 1)
    assert cli("sessions show wait --json")["state"] == "busy"
    serve()
    cli("state delete answer")
    assert cli("log wait --turns --json")[0]["result"] == 42 and cli("state get answer", 1)


def test_dead_letters_are_retried_and_discarded_in_bulk(cli):
    assert [row["failed_calls"] for row in cli("dead list --error carrier --newer-than 1h --json")] == [["ship"]] * 2
    cli("state set mended true")
    assert cli("dead retry all --session a").count('only replays the recorded failure of "ship"') == 1
    serve()
    assert cli("dead retry all --error carrier --again") == "retried 2\n"
    serve()
    assert [row["session"] for row in cli("dead list --json")] == ["odd"]
    with pytest.raises(InvalidInput, match="is empty"):
        cli("dead discard all --handler=")
    assert cli("dead discard all --older-than 1d") == "discarded 0\n" and cli("dead discard all") == "discarded 1\n"


def test_a_deploy_is_checked_and_old_sessions_are_pruned(cli, tmp_path):
    assert cli("deploy check --json") == {"checked": 2, "turns": []} and "no [retention]" in cli("prune")
    with pytest.raises(InvalidInput, match=r'fits no handler. Did you mean "shop.fill"'):
        cli("deploy check --handler shop.fil")
    (tmp_path / "quiesce.toml").write_text("[retention]\nsessions = 0.001\ndead_letters = 0.001")
    assert "no handler: 2" in cli("deploy check", 1)
    assert cli("prune --json") == {"dead_letters": 3, "sessions": 3}
