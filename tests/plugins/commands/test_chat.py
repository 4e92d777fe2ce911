"""The chat, in a real terminal."""

import json
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack

import pytest

from tests.nats_servers import Server
from tests.support import QUIESCE, missing, quiesce

CONFIG = """
plugins = ["shop.py"]
[permissions]
ask = ["refund"]
[models.default]
backend = "scripted"
price = { input = 100, output = 100 }
steps = [
  { when = "refund", calls = [{ name = "refund", arguments = { order = 7 } }] },
  { when = "refund", text = "It is **done**: <b>$result</b> [red]x[/red] \\u001b[2J" },
  { when = "slow", calls = [{ name = "slow" }] },
]
"""
SHOP = '''
import anyio
from quiesce import Turn, tool

@tool
async def refund(order: int) -> str:
    """Refund an order."""
    return f"refunded {order}"

@tool(effect="none")
async def slow(turn: Turn) -> None:
    """Never end."""
    turn.output("text", "a *partial* answer")
    await anyio.sleep_forever()
'''


class Terminal:
    def __init__(self, socket):
        self.socket = socket

    def tmux(self, *args):
        command = ["tmux", "-S", self.socket, "-f", "/dev/null", *args]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def type(self, *keys):
        self.tmux("send-keys", *keys)

    def shows(self, text, prompt=False):
        """Wait for the text, and perhaps for an empty prompt after it."""
        deadline = time.monotonic() + 60
        while True:
            _, found, rest = (screen := self.tmux("capture-pane", "-p")).rpartition(text)
            if found and (not prompt or ("\n>\n" in rest and " context " in rest)):
                return screen
            assert time.monotonic() < deadline, screen
            time.sleep(0.03)


@pytest.fixture
def terminal():
    if not shutil.which("tmux"):
        missing("tmux is not installed")
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        terminal = Terminal(f"{folder}/tmux")
        yield terminal
        if os.path.exists(terminal.socket):
            terminal.tmux("kill-server")


@pytest.mark.parametrize("ledger", ["sqlite", "nats"])
def test_a_chat_attaches_streams_asks_cancels_and_counts(terminal, tmp_path, ledger, request):
    request.addfinalizer((stack := ExitStack()).close)
    url = f'url = "{stack.enter_context(Server(tmp_path)).url}"' if ledger == "nats" else ""
    head, rest = CONFIG.split("[permissions]")
    (tmp_path / "quiesce.toml").write_text(f"{head}{url}\n[permissions]{rest}")
    (tmp_path / "shop.py").write_text(SHOP)
    quiesce("run", "hello there", "--session", "chatted", cwd=tmp_path)
    command = shlex.join([*QUIESCE, "chat", "--session", "chatted"]) + '; echo "exit $?"; cat'
    terminal.tmux("new-session", "-d", "-x", "100", "-y", "50", "-c", str(tmp_path), command)
    before = terminal.shows("You said: hello there", prompt=True)

    terminal.type("refund it", "Enter")
    terminal.shows('Allow refund {"order":7}? [y/N]')
    terminal.type("y", "Enter")
    after = terminal.shows(r"It is done: <b>refunded 7</b> [red]x[/red] \x1b[2J", prompt=True)
    assert after.count('[refund] {"order":7}') == after.count("refund gave: refunded 7") == 1
    assert 0 < float(before.rpartition("$")[2]) < float(after.rpartition("$")[2])

    terminal.type("slow", "Enter")
    terminal.shows("a partial answer")
    terminal.type("C-c")
    terminal.shows("the turn was cancelled", prompt=True)

    terminal.type("Up", "Up", "Up", " again", "Enter")
    terminal.shows("You said: hello there again", prompt=True)
    (tmp_path / "my notes.txt").write_text("buy milk")
    terminal.type("/attach 'my notes.txt'", "Enter")
    terminal.shows("goes with your next message", prompt=True)
    terminal.type("read this", "Enter")
    terminal.shows("buy milk", prompt=True)
    terminal.type("C-d")
    terminal.shows("exit 0")
    turns = json.loads(quiesce("log", "chatted", "--turns", "--json", cwd=tmp_path).stdout)
    assert [turn["status"] for turn in turns] == ["committed", "committed", "cancelled", "committed", "committed"]


def test_in_a_pipe_it_says_what_to_use(tmp_path):
    assert "quiesce run -" in quiesce("chat", cwd=tmp_path, input="hi", status=2).stderr
