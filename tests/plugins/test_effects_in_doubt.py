"""With nothing set, a model is never told that an effect in doubt has failed, and a safe tool is tried again."""

import threading

import anyio
import httpx2
import pytest

from quiesce import CallError, Denied, Event, InvalidInput, Tool, Turn, handler, hookimpl, tool
from quiesce.contracts.messages import ToolCall, ToolResult
from tests.support import kernel_with, scripted

UNKNOWN = "outcome_unknown"


@handler(name="attempt")
async def attempt(turn: Turn, event: Event):
    """The result of the tool that the message names, or the code of its error."""
    try:
        return await turn.call(event.data)
    except CallError as error:
        assert ("outcome unknown" in str(error)) == (error.code == UNKNOWN)
        return error.code


async def outcome(name, *members, **options):
    async with kernel_with(attempt, *members, **options) as kernel:
        return (await kernel.run("attempt", name)).result


def failing(*errors, **options):
    """The tool "act", which raises each error in turn and then succeeds; and the key of each try."""
    keys = []

    @tool(**options)
    async def act(turn: Turn) -> int:
        keys.append(turn.idempotency_key)
        turn.state.add("tries", 1)
        if len(keys) <= len(errors):
            raise errors[len(keys) - 1]
        return await turn.state.get("tries")

    return act, keys


LOST = httpx2.ReadTimeout("no answer")


@pytest.mark.parametrize(
    ("options", "errors", "expected", "tries"),
    [
        ({}, [LOST], UNKNOWN, 1),
        ({}, [KeyError("id")], UNKNOWN, 1),
        ({}, [ExceptionGroup("both", [CallError("declined"), LOST])], UNKNOWN, 1),
        ({}, [CallError("declined")], "error", 1),
        ({"effect": "idempotent"}, [LOST, KeyError("id")], 1, 3),
        ({"effect": "idempotent"}, [LOST] * 3, UNKNOWN, 3),
        ({"effect": "idempotent"}, [CallError("declined")], "error", 1),
        ({"effect": "idempotent"}, [LOST, CallError("busy")], 1, 3),
        ({"effect": "idempotent"}, [LOST, CallError("refunded already", retry=False)], UNKNOWN, 2),
        ({"effect": "idempotent", "retries": 0}, [LOST], UNKNOWN, 1),
        ({"effect": "none"}, [LOST, ConnectionResetError()], 1, 3),
        ({"effect": "none"}, [LOST] * 3, "error", 3),
        ({"effect": "none"}, [KeyError("id")], "error", 1),
        ({"effect": "none", "retries": 4}, [KeyError("id")] * 4, 1, 5),
    ],
)
async def test_what_an_exception_means_and_how_often_the_tool_runs(options, errors, expected, tries):
    act, keys = failing(*errors, **options)
    assert await outcome("act", act) == expected
    assert keys == [keys[0]] * tries


def test_a_once_tool_cannot_have_retries():
    with pytest.raises(InvalidInput, match='needs effect="idempotent"'):
        Tool("pay", attempt, retries=1)


@pytest.mark.parametrize(
    ("effect", "expected", "tries"), [("once", UNKNOWN, 1), ("idempotent", UNKNOWN, 3), ("none", "timeout", 3)]
)
async def test_a_tools_own_timeout(effect, expected, tries):
    began = []

    @tool(effect=effect, timeout=0.01)
    async def hang():
        began.append(True)
        await anyio.sleep_forever()

    assert (await outcome("hang", hang), len(began)) == (expected, tries)


async def test_no_second_try_runs_beside_a_thread_that_has_timed_out():
    release = threading.Event()
    began = []

    @tool(effect="idempotent", timeout=0.2)
    def refund():
        began.append(True)
        release.wait(20)

    try:
        assert (await outcome("refund", refund), len(began)) == (UNKNOWN, 1)
    finally:
        release.set()


@pytest.mark.parametrize("errors", [[LOST], []])
async def test_a_hook_that_rewords_an_error_or_withholds_a_result_leaves_the_doubt(errors):
    @hookimpl
    def after_call(error: CallError | None):
        raise CallError("Something went wrong.") if error else Denied("that is confidential")

    assert await outcome("act", failing(*errors)[0], after_call) == UNKNOWN


@pytest.mark.parametrize("effect", ["none", "idempotent", "once"])
@pytest.mark.parametrize("then", ["raises", "times out", "is declined"])
async def test_a_tool_that_fails_after_a_call_with_an_effect_is_in_doubt(effect, then):
    act, keys = failing()

    @tool
    async def mail():
        raise CallError("no such address", retry=False)

    @tool(effect=effect, timeout=0.1)
    async def check_out(turn: Turn):
        await turn.call("act")
        if then == "times out":
            await anyio.sleep_forever()
        if then == "is declined":
            await turn.call("mail")
        raise LOST

    assert (await outcome("check_out", act, mail, check_out), len(keys)) == (UNKNOWN, 1)


async def test_a_tool_whose_only_effect_was_declined_has_plainly_failed():
    @tool(effect="none")
    async def check_out(turn: Turn):
        await turn.call("act")

    assert await outcome("check_out", failing(CallError("declined"))[0], check_out) == "error"


@pytest.mark.parametrize(
    "call",
    [
        ToolCall("", "act", {}),
        ToolCall("", "compose", {"code": "await act()"}),
        ToolCall("", "ask_clerk", {"prompt": "Charge"}),
    ],
    ids=lambda call: call.name,
)
async def test_a_model_is_told_of_the_doubt_on_each_route(call):
    def reply(request):
        last = request.messages[-1].content[0]
        is_clerk = request.messages[0].text == "Charge"
        if not isinstance(last, ToolResult):
            return [ToolCall("", "act", {}) if is_clerk else call]
        if is_clerk:
            raise CallError("the model is gone", retry=False)
        return last.content

    act, keys = failing(LOST)
    agents = {"agents": {"default": {}, "clerk": {}}, "plugin": {"children": {"agents": {"clerk": "Charges."}}}}
    async with kernel_with(act, config=scripted(reply) | agents) as kernel:
        told = (await kernel.run("agent:default", "Go", through_waits=True)).result["text"]
    assert "outcome unknown" in told and "no answer" not in told
    assert len(keys) == 1


async def test_a_handler_that_lets_the_doubt_escape_is_retried_under_the_same_key():
    @handler
    async def work(turn: Turn):
        return await turn.call("act")

    act, keys = failing(*[LOST] * 4, effect="idempotent")
    async with kernel_with(act, work) as kernel:
        assert (await kernel.run("test.work")).result == 1
    assert keys == [keys[0]] * 5
