"""The approvals and the chat protocols are plugins: they reload, come and go under an app that keeps running."""

import sys

import anyio
import httpx2
import pytest
from starlette.responses import JSONResponse

from quiesce import Kernel, provide
from quiesce.chat import Caller, Desk, asgi_app
from quiesce.contracts.chat import ChatProtocol, ChatRoute
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.plugins.chat.rig import WORDS, Shop
from tests.plugins.chat.test_http import message, run, text_of


@pytest.fixture(autouse=True)
def _modules_as_they_were():
    before = dict(sys.modules)
    yield
    sys.modules.update(before)


def client_of(kernel):
    async def identify(request):
        return Caller(None)

    return httpx2.AsyncClient(
        transport=httpx2.ASGITransport(asgi_app(kernel, identify)), base_url="http://app", trust_env=False
    )


def body(protocol, chat, text="hi"):
    return run(text, threadId=chat) if protocol == "ag-ui" else {"id": chat, "messages": [message(text)]}


@pytest.mark.parametrize("name", ["ai-sdk", "ag-ui"])
async def test_a_protocol_runs_its_new_code_after_a_reload_and_goes_with_its_plugin(name):
    routes = f"quiesce_plugins.agents.{name.replace('-', '_')}._routes"
    async with Shop().worker() as kernel, client_of(kernel) as http:
        assert text_of(await http.post(f"/{name}/default", json=body(name, "a"))) == "hi!"
        old = sys.modules[routes]
        await kernel.reload(name)
        assert text_of(await http.post(f"/{name}/default", json=body(name, "b"))) == "hi!"
        assert sys.modules[routes] is not old  # only the request can have imported it again

        await kernel.unload(name)
        assert (await http.post(f"/{name}/default", json=body(name, "c"))).status_code == 404
        assert (await http.get(f"/conversations/a/messages?format={name}")).status_code == 400


@pytest.mark.parametrize("change", ["reload", "unload"])
@pytest.mark.parametrize("name", ["ai-sdk", "ag-ui"])
async def test_a_stream_goes_on_to_its_end_when_its_protocol_and_the_approvals_are_replaced(name, change):
    async def replace():
        await anyio.sleep(3.5)  # in the middle of the story
        await getattr(kernel, change)(name)
        await kernel.reload("approvals")

    async with Shop().worker() as kernel, client_of(kernel) as http, anyio.create_task_group() as tasks:
        tasks.start_soon(replace)
        assert text_of(await http.post(f"/{name}/default", json=body(name, "a", "story"))) == WORDS


@pytest.mark.parametrize("name", ["ai-sdk", "ag-ui"])
async def test_a_turn_that_waits_for_approval_outlasts_a_change_of_its_plugins(name):
    shop = Shop()
    async with shop.worker() as kernel, client_of(kernel) as http:
        await http.post(f"/{name}/default", json=body(name, "a", "refund A7"))
        await kernel.unload(name)
        await kernel.reload("approvals")
        await kernel.load(name)
        [question] = await Desk(kernel).pending()
        await Desk(kernel).answer(question.id, True, by="ann")
        await kernel.idle()
        assert shop.refunds == ["A7"]
        assert "Done: refunded A7" in (await http.get(f"/conversations/a/messages?format={name}")).text


async def test_a_client_leaves_out_a_disabled_protocol():
    async with Kernel({"url": "memory://", "disabled": ["ag-ui"]}, role="client") as kernel, client_of(kernel) as http:
        assert "there is no route" in (await http.post("/ag-ui/default", json=run("hi"))).text
        assert "no worker is running" in (await http.post("/ai-sdk/default", json=body("ai-sdk", "a"))).text


async def test_a_third_party_adds_a_protocol():
    async def say(visit, agent):
        await visit.conversations.send("c", await visit.body(str), agent=agent)
        return JSONResponse("sent")

    class Plain:
        name = "plain"

        def routes(self):
            return [ChatRoute("POST", "/plain/{agent}", say)]

        def show(self, message):
            return [message.text]

    @provide
    def plain() -> ChatProtocol:
        return Plain()

    async with Shop().worker(plain) as kernel, client_of(kernel) as http:
        assert (await http.post("/plain/nobody", json="hi")).status_code == 404
        assert (await http.post("/plain/default", json="hi")).json() == "sent"
        await kernel.idle()
        assert (await http.get("/conversations/c/messages?format=plain")).json() == ["hi", "hi!"]


async def test_a_question_outlasts_a_reload_of_approvals_and_the_new_code_answers_it(monkeypatch):
    shop = Shop()
    async with shop.worker() as kernel:
        desk = Desk(kernel)
        await kernel.run("agent:default", "refund A7", session="s")
        [question] = await desk.pending()

        old = sys.modules["quiesce_plugins.control.approvals._desk"].LedgerDesk
        await kernel.reload("approvals")
        for method in ("ask", "pending", "answer"):
            monkeypatch.delattr(old, method)
        assert await desk.pending() == [question]
        await desk.answer(question.id, True, by="ann")
        await kernel.idle()
        assert shop.refunds == ["A7"]
        assert (await kernel.history("s"))[0].result == {"text": "Done: refunded A7"}
