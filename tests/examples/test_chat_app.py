"""The example under uvicorn, driven by the real clients and really killed. The model is scripted."""

import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import httpx2
import pytest

from tests.nats_servers import Server
from tests.plugins.chat.real_clients import KINDS
from tests.plugins.chat.real_clients import node as node
from tests.support import ROOT, missing


class App:
    """One server process after another, on one port."""

    def __init__(self, folder, url, stack):
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._folder, self._url, self._stack = folder, url, stack
        self.address = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.start()

    def start(self):
        command = [sys.executable, "-m", "uvicorn", "app:app", "--fd", str(self._listener.fileno())]
        options = {"cwd": self._folder, "env": os.environ | self._url, "pass_fds": [self._listener.fileno()]}
        self.process = self._stack.enter_context(subprocess.Popen(command, **options))
        self._stack.callback(self.process.kill)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def get(self, path, user):
        return httpx2.get(self.address + path, headers={"authorization": f"Bearer {user}"}, timeout=60, trust_env=False)

    def approve(self, id, user):
        options = {"headers": {"authorization": f"Bearer {user}"}, "timeout": 60, "trust_env": False}
        return httpx2.post(f"{self.address}/chat/approvals/{id}", json={"approved": True}, **options)


def together(clients, *words):
    for answer in [client.begin(*words) for client in clients]:
        answer.result(90)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "examples/chat_app", tmp_path / "app", ignore=shutil.ignore_patterns(".quiesce"))


@pytest.mark.parametrize("ledger", ["sqlite", "nats"])
def test_killed_in_mid_sentence_and_at_an_approval_the_clients_end_with_the_history(ledger, folder, node, tmp_path):
    with ExitStack() as stack:
        url = {"QUIESCE_URL": stack.enter_context(Server(tmp_path / "nats")).url} if ledger == "nats" else {}
        first = App(folder, url, stack)
        second = App(folder, url, stack) if url else first
        assert [app.get("/chat/conversations", "eve").status_code for app in (first, second)] == [401, 401]
        users = dict(zip(KINDS, ("ann", "bob"), strict=True))
        clients = [node.client(kind, f"{first.address}/chat", "support", user, "c") for kind, user in users.items()]

        together(clients, "send", "See this", {"type": "image/png", "name": "parcel.png", "data": "iVBO"})
        sending = [client.begin("send", "Where is order 7?") for client in clients]
        together(clients, "shows", "Order 7, your")
        first.kill()
        for client, sent in zip(clients, sending, strict=True):
            sent.result(60)
            state = client.state()
            assert state["errors"] and "anything else" not in str(state["messages"])
        first.start()
        together(clients, "moveTo", f"{second.address}/chat")
        together(clients, "resume")
        for client, item in zip(clients, ("anvil", "hammock"), strict=True):
            assert all(words in client.agrees() for words in ("I have parcel.png", f"your {item}", "anything else"))

        together(clients, "send", "Refund order 7")
        second.kill()
        if second is first:
            first.start()
        together(clients, "moveTo", f"{first.address}/chat")
        together(clients, "reload")
        assert all("Let me refund that." in client.agrees() for client in clients)
        for user in users.values():
            [waiting] = first.get("/chat/approvals", user).json()
            assert first.approve(waiting["id"], user).status_code == 403
            assert first.approve(waiting["id"], f"staff-for-{user}").status_code == 204
            while "is refunded" not in first.get("/chat/conversations/c/messages", user).text:
                time.sleep(0.05)
        together(clients, "reload")
        together(clients, "resume")
        assert all("is refunded" in client.agrees() and '"billing"' in client.agrees() for client in clients)
        with closing(sqlite3.connect(folder / ".quiesce/shop.db")) as db:
            assert sorted(db.execute("SELECT tenant, number FROM refunds")) == [("acme", 7), ("globex", 7)]

        if second is first:
            use_the_page(first, tmp_path)
        first.process.send_signal(signal.SIGTERM)
        assert first.process.wait(30) in (0, -signal.SIGTERM)  # uvicorn raises the signal again once it has shut down


def use_the_page(app, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or missing("needs chromium on PATH")
    (note := tmp_path / "note.txt").write_text("<b>hello</b>")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page, shown = browser.new_page(), {"timeout": 60_000}
        page.goto(app.address)
        page.get_by_label("Attachment").set_input_files(note)
        for message, answer in [("<i>See</i>", "I have note.txt."), ("Refund order 8", "Approve")]:
            page.get_by_label("Message").fill(message)
            page.keyboard.press("Enter")
            expect(page.locator("#messages")).to_contain_text(answer, **shown)
        page.reload()
        page.get_by_role("button", name="Approve").click()
        expect(page.locator("#messages")).to_contain_text("rocket skates at 45 euros, is refunded", **shown)
        expect(page.locator("#list a")).to_have_text(["<i>See</i>", "See this"])
