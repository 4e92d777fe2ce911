import os
import pty
import subprocess

import pytest

from tests.kernel.cli.test_commands import as_json
from tests.support import QUIESCE, quiesce

CONFIG = """
[[schedules]]
name = "monthly"
cron = "0 0 1 * *"
timezone = "Europe/Berlin"
subject = "tick"

[[triggers]]
name = "big"
subject = "orders.*"
when = "data.total > 100"
session = "{data.customer}"

[permissions]
ask = ["remember"]
"""


@pytest.fixture
def project(tmp_path):
    quiesce("init", cwd=tmp_path)
    with (tmp_path / "quiesce.toml").open("a") as config:
        config.write(CONFIG)
    return tmp_path


def test_schedules_next_prints_iso_times(project):
    times = as_json("schedules", "next", "monthly", "--after", "2027-03-02", "--count", "2", cwd=project)
    assert times == ["2027-04-01T00:00:00+02:00", "2027-05-01T00:00:00+02:00"]


def test_triggers_list_and_test_say_what_would_fire_and_why(project):
    assert [t["when"] for t in as_json("triggers", "list", cwd=project) if t["name"] == "big"] == ["data.total > 100"]
    other, big = as_json("triggers", "test", "orders.new", '{"total": 101, "customer": "ann"}', cwd=project)
    assert (big["fires"], big["session"], other["why"]) == (True, "ann", "the subject is not notes.*")
    assert "is false" in quiesce("triggers", "test", "orders.new", '{"total": 1}', cwd=project).stdout


def test_run_asks_at_a_terminal_and_otherwise_says_how_to_answer(project):
    assert "quiesce approvals approve|deny" in quiesce("run", "Remember a", cwd=project, input="", status=3).stderr
    [question] = as_json("approvals", "list", cwd=project)
    quiesce("approvals", "deny", question["id"], cwd=project)
    assert "not open" in quiesce("approvals", "approve", question["id"], cwd=project, status=2).stderr

    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"y\n")
    done = subprocess.run(
        [*QUIESCE, "run", "Remember b"], cwd=project, stdin=terminal, capture_output=True, text=True, timeout=60
    )
    os.close(keyboard), os.close(terminal)
    assert 'Allow remember {"note":"b"}? [y/N]' in done.stderr and done.stdout == "Noted: b\n"


def test_an_answer_in_words_does_not_approve_a_call(project):
    quiesce("run", "Remember a", cwd=project, input="", status=3)
    [question] = as_json("approvals", "list", cwd=project)
    for verb, text in (("answer", "no"), ("settle", "false")):
        assert "approvals approve" in quiesce("approvals", verb, question["id"], text, cwd=project, status=2).stderr
    assert as_json("approvals", "list", cwd=project) == [question]


def test_send_refuses_an_agent_that_nobody_has(project):
    assert "one of: default" in quiesce("send", "s", "hi", "--agent", "defualt", cwd=project, status=2).stderr


def test_send_leaves_a_message_for_a_worker(project):
    quiesce("send", "s", "hello", "--when-busy", "interrupt", cwd=project)
    quiesce("serve", "--until-idle", cwd=project)
    assert "You said: hello" in quiesce("log", "s", cwd=project).stdout


def test_a_file_that_a_plugin_leaves_open_is_flushed_at_exit(tmp_path):
    code = 'from quiesce import tool\nLOG = open("out", "w")\n@tool\nasync def note() -> None: LOG.write("kept")'
    (tmp_path / "notes.py").write_text(code)
    (tmp_path / "quiesce.toml").write_text('plugins = ["notes.py"]')
    quiesce("call", "note", cwd=tmp_path)
    assert (tmp_path / "out").read_text() == "kept"
