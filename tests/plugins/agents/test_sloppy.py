from typing import Annotated, Any, Literal

import msgspec
import pytest
from pydantic import BaseModel, Field

from quiesce import Committed, Failed, Output, tool
from quiesce.contracts.messages import Message, Text
from quiesce.contracts.model import Reply
from quiesce.contracts.tools import Lenience
from tests.plugins.agents.test_agent import Replies, agent_kernel, calling
from tests.support import kernel_with, scripted, until


class Guest(msgspec.Struct):
    name: str
    age: int = 0


class Verdict(BaseModel):
    name: str
    score: Annotated[int, Field(le=10)] = 0


@tool(effect="none")
async def book(
    guest: Guest,
    seats: int,
    outside: bool,
    note: str = "",
    more: list[Guest] | None = None,
    floor: Literal[1, 2] = 1,
    extra: Any = None,
) -> list:
    return [guest, seats, outside, note, more, floor, extra]


@tool(effect="none")
async def note(text: str) -> str:
    return f"noted {text}"


QUOTED = {"guest": '{"name": "4", "age": "30"}', "seats": "4", "outside": "false", "note": '{"a":1}'}
QUOTED |= {"more": '[{"name": "Bo", "age": 7.0}]', "floor": "2", "extra": "4"}
READ = [{"name": "4", "age": 30}, 4, False, '{"a":1}', [{"name": "Bo", "age": 7}], 2, "4"]


async def test_quoted_arguments_are_read_as_their_types():
    model = Replies([calling("book", **QUOTED), calling("book", **QUOTED | {"seats": "four"})], "done")
    async with agent_kernel(model, book) as kernel:
        await kernel.run("agent:default", "Book")
    assert msgspec.json.decode(model.results[0].content) == READ
    assert model.results[1].is_error and "seats" in model.results[1].content


async def test_a_permission_sees_a_quoted_number_as_the_number():
    model = Replies([calling("book", **QUOTED | {"seats": seats}) for seats in ("4", "40")], "done")
    config = scripted(model) | {"permissions": {"deny": [{"tool": "book", "when": "args.seats > 10"}]}}
    async with kernel_with(book, config=config) as kernel:
        await kernel.run("agent:default", "Book")
    assert [result.is_error for result in model.results] == [False, True] and "denied" in model.results[1].content


INT, TEXT, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
LISTS = {"anyOf": [{"type": "array", "items": INT}, {"type": "array", "items": TEXT}]}
READINGS = [
    *((INT, sent, 4) for sent in ("4", " 4 ", "4.0", '"4"', 4.0)),
    *((INT, sent, sent) for sent in ("4.5", "04", "1,000", "", "true", True, None, "NaN", 1e300, "[" * 5000)),
    ({"type": "number"}, "4", 4),
    ({"type": "boolean"}, "True", True),
    ({"type": "boolean"}, "no", "no"),
    ({"anyOf": [INT, NULL]}, "None", None),
    ({"anyOf": [TEXT, NULL]}, "null", "null"),
    ({"type": ["integer", "string"]}, "4", "4"),
    (TEXT, 1234, "1234"),
    (TEXT, 1.10, 1.10),
    ({"type": "array", "items": TEXT}, "red, blue", "red, blue"),
    ({"type": "array", "prefixItems": [INT, TEXT]}, ["1", "2"], [1, "2"]),
    ({"type": "object", "additionalProperties": INT}, {"a": "1"}, {"a": 1}),
    (LISTS, '["1"]', ["1"]),
    ({"$ref": "#"}, "4", "4"),
    ({"properties": {"n": INT, "next": {"$ref": "#"}}}, {"next": {"n": "1"}}, {"next": {"n": 1}}),
]


async def test_a_value_is_changed_only_where_one_reading_fits():
    async with kernel_with() as kernel:
        lenience = kernel.mounts.services(Lenience)["lenience"]
    for schema, sent, read in READINGS:
        assert repr(lenience.read(schema, sent)) == repr(read), (schema, sent)


GOOD = '{"name": "Ann", "score": 7}'


async def outputs(shape, *replies):
    """What each reply gives as typed output, when the model says it again after a correction."""
    model = Replies("")
    async with agent_kernel(model, note, output=shape) as kernel:
        endings = []
        for reply in replies:
            model.replies = [reply]
            endings.append(await kernel.run("agent:default", "Judge"))
    return [ending.result["output"] if isinstance(ending, Committed) else None for ending in endings]


async def test_typed_output_is_found_in_its_wrapping():
    wrapped = [
        f"<think></think>{GOOD}",
        f'<think>Perhaps {{"name": "Bo"}}?</think>\n\n{GOOD}',
        f"So it is Ann.</think>{GOOD}",
        f"Here it is:\r\n```JSON\r\n{GOOD}\r\n```\r\nSee [1] or {{name}} for more.",
        f"```json {GOOD}```",
        f"The answer is {GOOD}.",
        f"{GOOD}\n{GOOD}",
        '{"name": "Ann", "score": "7"}',
        msgspec.json.encode(GOOD).decode(),
    ]
    assert await outputs(Verdict, *wrapped) == [{"name": "Ann", "score": 7}] * len(wrapped)
    assert await outputs(Verdict, '{"name": "</think>"}') == [{"name": "</think>", "score": 0}]
    assert await outputs(list[int], "These: [1, 2]", "Sure.\n```\n[]\n```") == [[1, 2], []]
    assert await outputs(int, "<think>2 + 2</think>4", "It is\n```json\n4\n```") == [4, 4]


async def test_typed_output_is_never_guessed():
    unclear = [
        f'Either {GOOD} or {{"name": "Bo"}}',
        f'{{"verdict": {GOOD}, "because": "it was cu',
        f"<think>Perhaps {GOOD}",
        f"<think>{GOOD}</think>I do not know.",
        'Here: {"name": "Ann", "score": 70}',
        '<tool_call>{"name": "note", "arguments": {"text": "a"}}</tool_call>',
        Reply(Message("assistant", [Text(f"A draft: {GOOD}. Now the real")]), "max_tokens"),
    ]
    assert await outputs(Verdict, *unclear) == [None] * len(unclear)
    assert await outputs(list[int], "I cannot, see [1].", "[ ] find out", "[1] A source") == [None] * 3


async def test_an_output_type_that_cannot_be_honoured_is_warned_of_and_fails_its_turn(caplog):
    async with agent_kernel(Replies("4"), output=Annotated[int, range(10)]) as kernel:
        await until(lambda: "[agents.default] the output type cannot be used" in caplog.text)
        assert "is not understood" in (await kernel.run("agent:default", "Judge")).error


CALL = '{"name": "note", "arguments": {"text": "milk"}}'
IN_TEXT = [
    f"<tool_call>{CALL}</tool_call>",
    f"<think>Hm.</think>I will note it.\n<tool_call>\n{CALL}\n</tool_call>",
    '<tool_call>{"name": "unknown"',
    "<function=note><parameter=text>milk</parameter></function>",
    f"[TOOL_CALLS][{CALL}]",
    '<|python_tag|>{"name": "note", "parameters": {"text": "milk"}}',
    '<function_calls><invoke name="note">',
    CALL,
    f"```json\n[{CALL}]\n```",
    '[note(text="milk")]',
]


async def test_a_call_written_as_text_is_corrected_and_the_user_told(caplog):
    model = Replies("")
    async with agent_kernel(model, note) as kernel:
        for text in IN_TEXT:
            caplog.clear()
            model.replies = [text, [calling("note", text="milk")], "Noted."]
            async with kernel.stream("agent:default", "Note milk") as stream:
                kinds = [update.kind async for update in stream if isinstance(update, Output)]
                assert (await stream.ending()).result == {"text": "Noted."}, text
            assert kinds.count("retract") == 1 and [result.content for result in model.results] == ["noted milk"]
            assert "nothing was run" in model.requests[-2].messages[-1].text
            assert "does not seem to parse calls" in caplog.text


async def test_a_model_that_keeps_writing_calls_as_text_fails_its_turn():
    model = Replies(IN_TEXT[0])
    async with agent_kernel(model, note) as kernel:
        ending = await kernel.run("agent:default", "Note milk")
    assert isinstance(ending, Failed) and "does not seem to parse calls" in ending.error and len(model.requests) == 2


async def test_an_answer_may_discuss_calls(caplog):
    model = Replies("")
    async with agent_kernel(model, note) as kernel:
        for text in (
            f"Hermes writes:\n```\n<tool_call>{CALL}</tool_call>\n```",
            "`<tool_call>` opens a call, as for note.",
            "Qwen's template has a <tool_call> tag for this.",
            f"You would send {CALL}",
            '{"name": "Ann", "arguments": ["for", "against"]}',
        ):
            model.replies = [text]
            assert (await kernel.run("agent:default", "Explain")).result == {"text": text}
    assert not caplog.messages


@pytest.mark.parametrize("reply", ["", "<think>Nothing to say.</think>"])
async def test_an_empty_answer_is_asked_for_again_and_then_fails(reply):
    async with agent_kernel(model := Replies(reply)) as kernel:
        assert "may_stay_silent" in (await kernel.run("agent:default", "Hello")).error
    assert len(model.requests) == 2
    async with agent_kernel(model := Replies([calling("note", text="milk")], reply, "Noted."), note) as kernel:
        assert (await kernel.run("agent:default", "Hello", session="s")).result == {"text": "Noted."}
        assert "was empty" in model.requests[-1].messages[-1].text
        assert "was empty" not in str(await kernel.history("s"))


async def test_an_agent_may_stay_silent():
    async with kernel_with(
        config=scripted(lambda request: "") | {"agents": {"a": {"may_stay_silent": True}}}
    ) as kernel:
        assert (await kernel.run("agent:a", "Hello")).result == {"text": ""}


async def test_an_answer_that_is_cut_short_says_so_and_names_the_limit(caplog):
    async with agent_kernel(Replies(Reply(Message("assistant", [Text("<think>Hm")]), "max_tokens"))) as kernel:
        assert (await kernel.run("agent:default", "Hello")).result["stop"] == "max_tokens"
    assert "raise max_tokens in [models.default]" in caplog.text


async def test_a_misnamed_tool_gets_a_hint():
    model = Replies([calling("functions.note", text="milk")], "done")
    async with agent_kernel(model, note) as kernel:
        await kernel.run("agent:default", "Note milk")
    assert model.results[0].content == 'there is no tool "functions.note". Did you mean "note"?'


async def test_null_means_the_default_only_where_there_is_one():
    sent = {"guest": {"name": "Bo", "age": None}, "seats": 1, "outside": True, "note": None, "floor": None}
    model = Replies([calling("book", **sent), calling("book", **sent | {"seats": None})], "done")
    async with agent_kernel(model, book) as kernel:
        await kernel.run("agent:default", "Book")
    assert msgspec.json.decode(model.results[0].content) == [{"name": "Bo", "age": 0}, 1, True, "", None, 1, None]
    assert model.results[1].is_error and "seats" in model.results[1].content


@pytest.mark.parametrize(
    ("shape", "reply", "output"),
    [
        (Literal["bug", "idea"], "<think>Hm.</think>Bug.", "bug"),
        (bool, "False", False),
        (Literal["bug", "idea"], "not a bug", None),
        (Literal["mW", "MW"], "mw", None),
    ],
)
async def test_a_choice_may_be_a_bare_word(shape, reply, output):
    async with agent_kernel(Replies(reply), output=shape) as kernel:
        ending = await kernel.run("agent:default", "Classify")
    assert isinstance(ending, Failed) if output is None else ending.result["output"] == output
