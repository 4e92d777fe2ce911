"""The npm packages `ai`, `@ag-ui/client` and `@copilotkit/core`, in one Node process that a test gives orders to."""

import itertools
import json
import shutil
import subprocess
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest

from tests.support import missing

FOLDER = Path(__file__).with_name("clients")
KINDS = ("ai-sdk", "ag-ui")


class Node:
    def __init__(self, process):
        self._process, self._numbers, self._answers = process, itertools.count(), {}
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        for line in self._process.stdout:
            number, value, *error = json.loads(line)
            answer = self._answers.pop(number)
            answer.set_exception(AssertionError(*error)) if error else answer.set_result(value)

    def order(self, *words):
        answer = self._answers[number := next(self._numbers)] = Future()
        print(json.dumps([number, *words]), file=self._process.stdin, flush=True)
        return answer

    def client(self, kind, base, agent, token, chat=None):
        name = f"{kind}-{next(self._numbers)}"
        self.order(name, "new", kind, base, agent, chat or name, {"authorization": f"Bearer {token}"}).result(60)
        return Client(self, kind, name, chat or name)


class Client:
    """`client.send(...)` waits for the method of that name in `drive.mjs`, and `client.begin("send", ...)` does not."""

    def __init__(self, node, kind, name, chat):
        self.kind, self.chat = kind, chat
        self.begin = lambda *words: node.order(name, *words)

    def __getattr__(self, method):
        return lambda *words: self.begin(method, *words).result(60)

    def agrees(self, errors=(), asked=0):
        """Asserts that it holds exactly the stored messages, and returns all that they say."""
        state, stored = self.state(), self.stored()
        assert _comparable(state["messages"]) == _comparable(stored)
        assert len(state["asked"]) == asked
        assert len(state["errors"]) == len(errors) and not state["warnings"], state
        assert all(expected in found for expected, found in zip(errors, state["errors"], strict=True)), state
        return json.dumps(stored)


def _comparable(messages):
    """The AI SDK's stream has no chunk for an approval's verdict, so a replayed call lacks it."""
    for part in (part for message in messages for part in message.get("parts", ())):
        if part.get("state", "").startswith("output-"):
            part.pop("approval", None)
    return [message for message in messages if message["id"] != "no-reasoning"]


@pytest.fixture(scope="session")
def node():
    if not ((FOLDER / "node_modules").exists() and shutil.which("node")):
        missing("the chat clients are not installed: run `make chat-clients`, which needs npm")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["node", FOLDER / "drive.mjs"], **pipes) as process:
        yield Node(process)
        process.kill()
