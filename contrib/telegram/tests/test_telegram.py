import json
import logging
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import anyio
import pytest

from quiesce import Kernel, tool

TOKEN = "123:dummy-token"


class StandIn(BaseHTTPRequestHandler):
    """Follows the Bot API's envelope, offsets, length limit, flood control and 409 for a second poller."""

    def do_POST(self):
        bot, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        method, answer = self.path.removeprefix(f"/bot{TOKEN}/"), {"ok": True, "result": True}
        if method == self.path:
            answer = {"ok": False, "error_code": 401, "description": "Unauthorized"}
        elif refusals := bot.refusals.get(method):
            answer = {
                "ok": False,
                "error_code": refusals.pop(),
                "description": "later",
                "parameters": {"retry_after": 0},
            }
        elif method == "getUpdates":
            time.sleep(0.02)
            answer["result"] = [update for update in bot.updates if update["update_id"] >= body["offset"]]
        elif method == "sendMessage" and not 0 < len(body["text"].strip().encode("utf-16-le")) <= 8192:
            answer = {"ok": False, "error_code": 400, "description": "Bad Request: message is too long"}
        else:
            bot.received.append(body)
        self.send_response(answer.get("error_code", 200))
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def bot():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.updates, server.received, server.refusals = [], [], {"getUpdates": [409], "sendMessage": [429]}
        server.handle_error = lambda *args: None  # a reload hangs up on a poll
        server.push = lambda **update: server.updates.append({"update_id": len(server.updates) + 1, **update})
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def quiesce_config(bot, monkeypatch):
    monkeypatch.setenv("BOT_TOKEN", TOKEN)
    own = {"token_env": "BOT_TOKEN", "chats": [-7], "approvers": [9], "base_url": f"http://127.0.0.1:{bot.server_port}"}
    return {"plugin": {"telegram": own}, "permissions": {"ask": ["refund"]}}


@pytest.fixture
def quiesce_plugins():
    @tool
    async def refund() -> str:
        return "refunded"

    return [SimpleNamespace(__name__="shop", refund=refund)]


async def received(bot, count):
    with anyio.fail_after(30):
        while len(bot.received) < count:
            await anyio.sleep(0.01)
    return bot.received


async def test_a_long_answer_is_split_and_strangers_and_repeats_are_ignored(kernel, bot, scripted_model, caplog):
    caplog.set_level(logging.DEBUG)
    scripted_model.says(text := "a" + "😀" * 3000)
    bot.push(message={"chat": {"id": 666}, "text": "let me in"})
    bot.push(message={"chat": {"id": -7}, "text": "hello"})
    assert "".join(message["text"] for message in await received(bot, 2)) == text
    await kernel.reload("telegram")  # it polls from the start again, and the stand-in has forgotten nothing
    scripted_model.says("bye")
    bot.push(message={"chat": {"id": -7}, "text": "more"})
    await received(bot, 3)
    assert [request.messages[-1].text for request in scripted_model.requests] == ["hello", "more"]
    assert TOKEN not in caplog.text


async def test_a_rotated_token_is_used_and_not_logged(quiesce_config, bot, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    file = tmp_path / "token"
    file.write_text("123:revoked-token")
    monkeypatch.delenv("BOT_TOKEN")
    monkeypatch.setenv("BOT_TOKEN_FILE", str(file))
    models = {"default": "stand-in", "stand-in": {"backend": "scripted", "function": lambda request: "hello"}}
    async with Kernel({"url": "memory://", **quiesce_config, "models": models, "agents": {"default": {}}}):
        file.write_text(TOKEN)
        bot.push(message={"chat": {"id": -7}, "text": "hi"})
        assert [message["text"] for message in await received(bot, 1)] == ["hello"]
    assert TOKEN not in caplog.text and "revoked-token" not in caplog.text


async def test_an_approver_who_has_blocked_the_bot_keeps_no_other_from_being_asked(
    quiesce_config, quiesce_plugins, bot, caplog
):
    quiesce_config["plugin"]["telegram"]["approvers"] = [8, 9]
    bot.refusals["sendMessage"] = [403]
    async with Kernel({"url": "memory://", **quiesce_config}, plugins=quiesce_plugins) as kernel:
        await kernel.send("call", {"tool": "refund"})
        assert [asked["chat_id"] for asked in await received(bot, 1)] == [9]
    assert "the approver 8 could not be asked" in caplog.text


async def test_only_an_approver_can_press_the_button(kernel, bot, scripted_model):
    scripted_model.calls("refund").says("Done.")
    bot.push(message={"chat": {"id": -7}, "text": "refund me"})
    [asked] = await received(bot, 1)
    approve, deny = (button["callback_data"] for button in asked["reply_markup"]["inline_keyboard"][0])
    assert asked["chat_id"] == 9 and len(approve.encode()) <= 64
    bot.push(callback_query={"id": "1", "from": {"id": 666}, "data": deny})
    bot.push(callback_query={"id": "2", "from": {"id": 9}, "data": approve})
    assert {"chat_id": -7, "text": "Done."} in await received(bot, 3)
    assert scripted_model.requests[-1].messages[-1].content[0].content == "refunded"


@pytest.mark.parametrize(("status", "is_unknown"), [(502, True), (504, True), (400, False)])
async def test_a_message_that_a_gateway_gave_up_on_may_have_been_sent(kernel, bot, status, is_unknown):
    bot.refusals["sendMessage"] = [status]
    ending = await kernel.run("call", {"tool": "telegram:send", "args": {"chat_id": -7, "text": "hello"}})
    assert ("outcome unknown" in ending.error) == is_unknown and TOKEN not in ending.error
