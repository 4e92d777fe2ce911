import anyio
import pytest

from quiesce import CallError, Turn, tool
from tests.plugins.agents.test_agent import Replies, calling
from tests.support import kernel_with, scripted

HIDE = {"plugin": {"errors": {"hide": True}}}


@tool(effect="none")
def connect() -> None:
    raise ConnectionError("postgres://app:hunter2@db refused the token sesame-1234")


@tool(effect="none")
async def nested(turn: Turn) -> None:
    await turn.call("connect")


@tool
async def parallel() -> None:
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, connect)


@tool
async def refund() -> None:
    try:
        connect()
    except ConnectionError as error:
        raise CallError("Refunds are down. Try tomorrow.") from error


async def run(call, config):
    model = Replies([call], "done")
    async with kernel_with(connect, nested, parallel, refund, config=scripted(model) | config) as kernel:
        async with kernel.stream("agent:default", "Go", session="s") as stream:
            updates = [update async for update in stream]
        return model.results[0].content, repr([updates, model.requests, await kernel.history("s")])


@pytest.mark.parametrize(
    "call", [calling("connect"), calling("nested"), calling("parallel"), calling("compose", code="await connect()")]
)
async def test_only_the_operator_sees_an_exceptions_text(call, caplog):
    told, everything = await run(call, HIDE)
    assert "failed with ConnectionError" in told and "hunter2" not in everything
    [logged] = caplog.messages
    assert "hunter2" in logged and 'test_errors.py", line 13' in logged


async def test_an_error_that_is_written_for_the_model_reaches_it():
    assert (await run(calling("refund"), HIDE))[0] == "Refunds are down. Try tomorrow."


async def test_an_exception_is_shown_whole_unless_the_project_hides_it():
    assert "ConnectionError: postgres://" in (await run(calling("connect"), {}))[0]


async def test_an_exception_with_a_known_secret_is_hidden_too_and_logged_without_it(caplog, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "sesame-1234")
    _, everything = await run(calling("connect"), HIDE | {"secrets": {"shop": {"env": "SHOP_TOKEN"}}})
    assert "hunter2" not in everything and "[secret shop]" in caplog.text and "sesame-1234" not in caplog.text
