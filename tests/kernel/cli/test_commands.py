import json
import os
import signal
import subprocess
from contextlib import contextmanager

import pytest

from quiesce import Config, Kernel
from tests.support import QUIESCE, quiesce, until

SHOP = '''
import anyio, pathlib
from quiesce import Event, Turn, on, tool

@tool(effect="none")
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b

@tool
async def notify(text: str, turn: Turn) -> None:
    """Tell the on-call engineer."""

@tool
def buggy():
    return {}["x"]

@on("orders.*", session="{data.customer}")
async def count(turn: Turn, event: Event) -> None:
    total = await turn.state.get(f"orders/{event.data['customer']}", default=0)
    turn.state.put(f"orders/{event.data['customer']}", total + 1)
    await turn.call("notify", {"text": "new order"})
    turn.emit("counted", {"total": total + 1})

@on("slow")
async def slow(turn: Turn):
    pathlib.Path("started").touch()
    while not pathlib.Path("go").exists():
        await anyio.sleep(0.01)
    turn.state.add("slow")
'''


@pytest.fixture
def shop(tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)
    (tmp_path / "quiesce.toml").write_text('plugins = ["./shop.py"]\n[models.default]\nbackend = "scripted"\n')
    return tmp_path


def as_json(*args, cwd):
    return json.loads(quiesce(*args, "--json", cwd=cwd).stdout)


@contextmanager
def serving(folder, *flags, log="serve.log"):
    with (
        (log := folder / log).open("w") as out,
        subprocess.Popen([*QUIESCE, "serve", *flags], cwd=folder, stdout=out, stderr=out) as worker,
    ):
        try:
            yield worker, log.read_text
        finally:
            worker.kill()


def client(folder):
    return Kernel(Config.load(folder / "quiesce.toml"), role="client")


def test_init_writes_a_project_that_works_and_never_overwrites_one(tmp_path):
    quiesce("init", cwd=tmp_path)
    answer = as_json("run", "Remember the milk", "--session", "s", cwd=tmp_path)
    assert (answer["session"], answer["text"]) == ("s", "Noted: the milk") and answer["usage"]["input_tokens"] > 0
    assert as_json("state", "get", "notes", cwd=tmp_path) == ["the milk"]
    assert [entry["data"]["role"] for entry in as_json("log", "s", cwd=tmp_path)] == ["user", "assistant"] * 2
    assert "call: remember" in quiesce("log", "s", cwd=tmp_path).stdout
    assert "already exists" in quiesce("init", cwd=tmp_path, status=2).stderr


def test_events_wait_for_a_worker_and_a_repeated_id_is_ignored(shop):
    (shop / "shop.py").write_text("emit must not load this")
    for _ in range(2):
        quiesce("emit", "orders.new", '{"customer": "a"}', "--id", "one", cwd=shop)
    quiesce("emit", "orders.new", "--lines", cwd=shop, input='\ufeff{"customer": "a"}\r\n\r\n{"customer": "b"}')
    refused = quiesce("emit", "orders.new", "--lines", cwd=shop, input='{"customer": "a"}\n{oops\n', status=2)
    assert "line 2 is not valid JSON" in refused.stderr
    assert "shop.py:1: SyntaxError" in quiesce("serve", "--until-idle", cwd=shop, status=2).stderr
    (shop / "shop.py").write_text(SHOP)
    quiesce("--config", str(shop / "quiesce.toml"), "serve", "--until-idle", cwd=shop.parent)
    assert as_json("state", "list", "orders", cwd=shop) == [
        {"key": "orders/a", "value": 2},
        {"key": "orders/b", "value": 1},
    ]


def test_an_event_that_lacks_a_template_field_is_kept_until_the_trigger_is_mended(shop):
    quiesce("emit", "orders.new", '{"customer": "a"}', cwd=shop)
    (shop / "shop.py").write_text(SHOP.replace("{data.customer}", "{data.costumer}"))
    assert 'has no "costumer"' in quiesce("serve", "--until-idle", cwd=shop).stderr
    [letter] = as_json("dead", "list", cwd=shop)
    (shop / "shop.py").write_text(SHOP)
    quiesce("serve", "--until-idle", cwd=shop)
    quiesce("dead", "retry", letter["id"], cwd=shop)
    quiesce("serve", "--until-idle", cwd=shop)
    assert as_json("state", "get", "orders/a", cwd=shop) == 1


def test_call_prints_a_result_or_exits_1_with_the_plugins_frames(shop):
    assert as_json("call", "add", '{"a": 1, "b": 2}', cwd=shop) == 3
    failed = quiesce("call", "buggy", cwd=shop, status=1).stderr
    assert "KeyError" in failed and 'shop.py", line' in failed and "_call.py" not in failed


def test_mounts_and_plugins_list_what_is_there(shop):
    mounts = {mount["name"]: mount for mount in as_json("mounts", cwd=shop)}
    assert (mounts["add"]["effect"], mounts["notify"]["input_schema"]["required"]) == ("none", ["text"])
    (shop / "shop.py").write_text("oops")
    [broken] = [status for status in as_json("plugins", cwd=shop) if status["state"] != "active"]
    assert broken["name"] == "shop" and "NameError" in broken["error"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["emit", "a", "{oops"], "DATA is not valid JSON"),
        (["emit", "a", "[" * 100 + "]" * 100], "nested more than 64"),
        (["emit", "a.*"], "is not a subject"),
        (["call", "ad"], 'Did you mean "add"?'),
        (["run", "hi", "--agent", "defualt"], 'Did you mean "default"?'),
        (["log", "nobody"], 'no session "nobody"'),
        (["mounts", "--config", "gone.toml"], "cannot read"),
    ],
)
def test_a_mistake_exits_2_with_no_traceback(shop, arguments, message):
    error = quiesce(*arguments, cwd=shop, status=2).stderr
    assert message in error and "Traceback" not in error


def test_without_a_config_or_a_key_run_names_the_variable(tmp_path):
    assert not [name for name in os.environ if name.startswith("ANTHROPIC_")]
    assert "ANTHROPIC_API_KEY" in quiesce("run", "hi", cwd=tmp_path, status=1).stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
async def test_run_and_emit_work_beside_serve_and_a_signal_drains_it(shop, stop):
    with serving(shop) as (worker, log):
        quiesce("emit", "slow", cwd=shop)
        await until((shop / "started").exists, 60)
        assert quiesce("run", "hi", cwd=shop).stdout == "(scripted) You said: hi\n"
        worker.send_signal(stop)
        await until(lambda: "draining" in log())
        (shop / "go").touch()
        assert worker.wait(30) == 0
    async with client(shop) as kernel:
        assert await kernel.get("slow") == 1


async def test_a_second_signal_leaves_the_turn_to_resume(shop):
    with serving(shop) as (worker, log):
        quiesce("emit", "slow", cwd=shop)
        await until((shop / "started").exists, 60)
        worker.terminate()
        await until(lambda: "draining" in log())
        worker.terminate()
        assert worker.wait(20) == 0
    (shop / "go").touch()
    quiesce("serve", "--until-idle", cwd=shop)
    assert as_json("state", "get", "slow", cwd=shop) == 1


async def test_watch_reloads_plugins_and_config_and_survives_a_broken_edit(shop):
    with serving(shop, "--watch") as (_, log):
        async with client(shop) as kernel:

            async def add():
                return (await kernel.run("call", {"tool": "add", "args": {"a": 2, "b": 3}})).result

            await until(lambda: "serving" in log(), 60)
            (shop / "shop.py").write_text(SHOP + "oops")
            await until(lambda: "previous version stays active" in log())
            assert await add() == 5
            (shop / "next.tmp").write_text(SHOP.replace("a + b", "a * b"))
            (shop / "next.tmp").replace(shop / "shop.py")
            await until(lambda: "reloaded shop.py" in log())
            assert await add() == 6
            with (shop / "quiesce.toml").open("a") as config:
                config.write("[agents.extra]\n")
            await until(lambda: "reloaded quiesce.toml" in log())
            assert (await kernel.run("agent:extra", "hi")).result["text"].endswith("hi")


def test_output_is_utf_8_in_any_locale(tmp_path):
    quiesce("init", cwd=tmp_path)
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert quiesce("run", "-", cwd=tmp_path, input="Remember café", env=ascii_only).stdout == "Noted: café\n"


@pytest.mark.parametrize(
    ("data", "hint"),
    [('{\n"é": NaN}', "See 'NaN}', on line 2."), ("{'a': 1}", "See \"'a': 1}\"."), ("", "empty"), ("e.json", '"@"')],
)
def test_json_that_does_not_parse_is_pointed_at(tmp_path, data, hint):
    assert hint in quiesce("emit", "e", data, cwd=tmp_path, status=2).stderr


def test_an_export_survives_other_line_ends_but_not_more_lines(tmp_path):
    quiesce("init", cwd=tmp_path)
    quiesce("run", "Remember tea", cwd=tmp_path)
    quiesce("export", "backup.jsonl", cwd=tmp_path)
    backup, new = tmp_path / "backup.jsonl", {"QUIESCE_URL": "sqlite:///new.db"}
    saved = "\ufeff".encode() + backup.read_bytes().replace(b"\n", b"\r\n") + b"\r\n"
    backup.write_bytes(saved + saved)
    assert "has been changed" in quiesce("import", backup.name, cwd=tmp_path, env=new, status=2).stderr
    backup.write_bytes(saved)
    quiesce("import", backup.name, cwd=tmp_path, env=new)
    assert "tea" in quiesce("state", "get", "notes", cwd=tmp_path, env=new).stdout
