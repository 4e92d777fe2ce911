"""The example under uvicorn, driven by the real clients and really killed. The model is scripted."""

import signal
import sqlite3
import time
from contextlib import ExitStack, closing

import pytest

from tests.examples.chat_app import App, copy_of_the_example
from tests.nats_servers import Server
from tests.plugins.chat.real_clients import KINDS
from tests.plugins.chat.real_clients import node as node


def together(clients, *words):
    for answer in [client.begin(*words) for client in clients]:
        answer.result(90)


@pytest.mark.parametrize("ledger", ["sqlite", "nats"])
def test_killed_in_mid_sentence_and_at_an_approval_the_clients_end_with_the_history(ledger, node, tmp_path):
    folder = copy_of_the_example(tmp_path)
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

        first.process.send_signal(signal.SIGTERM)
        assert first.process.wait(30) in (0, -signal.SIGTERM)  # uvicorn raises the signal again once it has shut down
