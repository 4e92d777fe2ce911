from types import SimpleNamespace
from typing import Annotated

import anyio
import pytest
from pydantic import AfterValidator

from quiesce import CallError, Config, Kernel, Turn, admin, handler, hookimpl, tool
from tests.plugins.agents.test_agent import Replies, calling
from tests.support import kernel_with, quiesce, scripted, stored_bytes

SHOW = {"plugin": {"errors": {"hide": False}}}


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
    told, everything = await run(call, {})
    assert "failed with ConnectionError" in told and "hunter2" not in everything
    [logged] = caplog.messages
    assert "hunter2" in logged and 'test_errors.py", line 17' in logged


async def test_an_error_that_is_written_for_the_model_reaches_it():
    assert (await run(calling("refund"), {}))[0] == "Refunds are down. Try tomorrow."


async def test_an_exception_is_shown_whole_if_the_project_asks_for_that():
    assert "ConnectionError: postgres://" in (await run(calling("connect"), SHOW))[0]


async def test_an_exception_with_a_known_secret_is_hidden_too_and_logged_without_it(caplog, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "sesame-1234")
    _, everything = await run(calling("connect"), {"secrets": {"shop": {"env": "SHOP_TOKEN"}}})
    assert "hunter2" not in everything and "[secret shop]" in caplog.text and "sesame-1234" not in caplog.text


@tool
async def find(order: Annotated[int, AfterValidator(lambda order: connect())]) -> None: ...


@tool
async def harmless() -> None: ...


def broken(hook):
    def run(turn):
        connect()

    def run_for_tools(call):
        if call.tool.kind == "tool":
            connect()

    function = run_for_tools if hook.endswith("call") else run
    function.__name__ = hook
    return hookimpl(function)


@pytest.mark.parametrize("hook", [None, "before_call", "after_call", "before_turn", "after_turn"])
async def test_a_validators_or_a_hooks_exception_is_hidden_too(hook, caplog):
    model = Replies([calling("harmless") if hook else calling("find", order=1)], "done")
    kernel = kernel_with(find, harmless, *([broken(hook)] if hook else []), config=scripted(model))
    async with kernel, kernel.stream("agent:default", "Go", session="s") as stream:
        everything = repr([[update async for update in stream], model.requests, await kernel.history("s")])
    assert "failed with ConnectionError" in everything and "hunter2" not in everything
    assert "hunter2" in caplog.text and 'test_errors.py", line 17' in caplog.text


@handler(name="job", retries=0)
async def job() -> None:
    connect()


async def test_a_handlers_exception_is_whole_only_in_its_dead_letter():
    async with kernel_with(job) as kernel:
        ending = await kernel.run("job", None)
        [dead] = await admin.dead_letters(kernel)
    assert ending.error == "a plugin failed with ConnectionError. The details are in the operator's log."
    assert dead.error.startswith("test_errors.py:17: ConnectionError: postgres://app:[secret]@db refused the token s")


async def test_a_known_secret_is_redacted_from_a_turns_ending(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "sesame-1234")
    async with kernel_with(job, config=SHOW | {"secrets": {"shop": {"env": "SHOP_TOKEN"}}}) as kernel:
        assert (await kernel.run("job", None)).error.endswith("refused the token [secret shop]")


async def test_a_validators_exception_is_hidden_from_a_turn_of_another_process():
    async with kernel_with(find) as kernel:
        with pytest.raises(CallError, match="failed with ConnectionError") as raised:
            await kernel.lend(kernel.mounts.tools["find"], {"order": 1}, SimpleNamespace(idempotency_key="k"))
    assert "hunter2" not in str(raised.value)


async def test_a_turn_whose_error_was_hidden_replays_as_recorded(tmp_path):
    config = 'plugins = ["job.py"]\nplugin.inspector.record = true\n'
    source = "from quiesce import handler\n@handler(retries=0)\nasync def work():\n    raise KeyError('hunter2')\n"
    (tmp_path / "quiesce.toml").write_text(config)
    (tmp_path / "job.py").write_text(source)
    async with Kernel(Config.load(tmp_path / "quiesce.toml")) as kernel:
        assert "failed with KeyError" in (await kernel.run("job.work", session="s")).error
    assert "follows the record" in quiesce("replay", "s", cwd=tmp_path).stdout
    (tmp_path / "job.py").write_text(source.replace("KeyError", "ValueError"))
    assert "departs from the record" in quiesce("replay", "s", cwd=tmp_path, status=1).stdout


@handler(name="order", retries=0)
async def order(turn: Turn) -> None:
    try:
        await turn.call("nested")
    except CallError:
        await turn.wait("go")  # so that the error comes from the journal next time
        raise


async def test_operators_get_a_tools_whole_error_with_its_own_line_and_no_known_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "sesame-1234")
    whole = "test_errors.py:17: ConnectionError: postgres://app:[secret]@db refused the token [secret shop]"
    config = {"url": f"sqlite:///{tmp_path}/.quiesce/state.db", "secrets": {"shop": {"env": "SHOP_TOKEN"}}}
    async with kernel_with(connect, nested, order, config=config) as kernel:
        await kernel.run("order", session="s", id="m")
        calls = (await admin.session_details(kernel, "s")).calls
        assert [whole in call.error for call in calls] == [True, True]
        await kernel.put("go", True)
        ending = await kernel.run("order", session="s", id="m", through_waits=True)
        [dead] = await admin.dead_letters(kernel)
    assert "hunter2" not in ending.error
    assert whole in dead.error
    assert whole in quiesce("sessions", "show", "s", cwd=tmp_path).stdout
    assert whole in quiesce("log", "s", cwd=tmp_path).stdout
    assert b"sesame-1234" not in stored_bytes(tmp_path / ".quiesce/state.db")
