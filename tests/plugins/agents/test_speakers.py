"""Briefings, a model for one message, hand-offs and imported histories."""

import pytest

from quiesce import Committed, Failed, Output, admin, provide, tool
from quiesce.chat import Conversations, Desk
from quiesce.contracts.agent import Agent, Briefing
from quiesce.contracts.messages import Message, Text, ToolCall, ToolResult
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.plugins.chat.rig import followed, say
from tests.plugins.rig import desk, running
from tests.support import quiesce


class Models:
    """Each word of a prompt that ends in "()" is a call, made one step after another. The answer is the last result."""

    def __init__(self):
        self.asked = []
        self.config = {name: {"backend": "scripted", "function": self._model(name)} for name in ("default", "fast")}

    def _model(self, name):
        def reply(request):
            self.asked.append((name, request))
            start = max(
                at
                for at, each in enumerate(request.messages)
                if each.role == "user" and each.text and not each.text.startswith("[What")
            )
            calls = [word[:-2] for word in request.messages[start].text.split() if word.endswith("()")]
            results = [
                block for each in request.messages[start:] for block in each.content if isinstance(block, ToolResult)
            ]
            if len(results) < len(calls):
                return [ToolCall("", each) for each in calls[len(results)].split("+")]
            return results[-1].content if results else "ok"

        return reply

    @property
    def last(self):
        return self.asked[-1][1]


@pytest.fixture
def models():
    return Models()


@tool(effect="none")
async def look(turn):
    return f"{turn.context['agent']} looked"


@tool
async def admin_wipe():
    return "wiped"


def names(request):
    return [tool.name for tool in request.tools]


async def test_the_context_reaches_rules_and_not_the_model(models):
    rules = {"deny": [{"tool": "admin_wipe", "when": 'context.role != "admin"'}]}
    async with running(admin_wipe, models=models.config, permissions=rules) as kernel:
        for context, said in [({"role": "admin"}, "wiped"), ({"role": "guest"}, "denied"), (None, "denied")]:
            assert said in (await kernel.run("agent:default", "admin_wipe()", context=context)).result["text"]
    assert "guest" not in repr(models.asked)


async def test_a_template_briefs_each_user_and_a_change_leaves_the_prefix_as_it_was(models):
    briefing = "For {context.user.name} of {scope}, in {context.locale|en}. {other}"
    agent = {"instructions": "Help.", "briefing": briefing, "tools": ["look", "{context.role}_*"]}
    async with running(look, admin_wipe, models=models.config, agents={"default": agent}) as kernel:

        async def ask(prompt, session="s", **context):
            context = {"user": {"name": "Ann"}, "role": "admin"} | context
            return (await kernel.run("agent:default", prompt, session=session, scope="acme", context=context)).result

        await ask("hi")
        first = models.last
        assert (first.instructions, names(first)) == (
            "Help.\n\nFor Ann of acme, in en. {other}",
            ["admin_wipe", "look"],
        )
        assert "no longer available" in (await ask("admin_wipe()", role="guest", locale="fr"))["text"]
        await ask("hi", role="guest", locale="fr")
        assert (models.last.instructions, models.last.tools) == (first.instructions, first.tools)
        assert ["in fr" in each.text for each in models.last.messages].count(True) == 1
        await ask("hi", "other", role="*", locale="fr")
        assert ("in fr" in models.last.instructions, names(models.last)) == (True, ["look"])
        assert (await ask("admin_wipe()", "other"))["text"] == "wiped"
        failed = await kernel.run("agent:default", "hi", scope="acme", context={"usr": {}})
        assert 'has no "user"' in failed.error and '"usr"' in failed.error


@pytest.mark.parametrize("waits", [False, True])
async def test_a_function_briefs_each_user_once_in_a_turn(models, waits):
    made = []

    async def prepare(turn):
        made.append(turn.context["user"])
        return Briefing(f"Visit {len(made)}.", ["admin_wipe"], "fast")

    @provide
    def helper() -> Agent:
        return Agent(name="helper", prepare=prepare, tools=[])

    rules = {"ask": ["admin_wipe"] if waits else []}
    async with running(helper, admin_wipe, models=models.config, permissions=rules) as kernel:
        await kernel.run("agent:helper", "admin_wipe()", session="s", context={"user": "ann"})
        for question in await Desk(kernel).pending():
            await Desk(kernel).answer(question.id, True, by="bob")
        await kernel.idle()
        assert ((await kernel.history("s"))[0].result, made) == ({"text": "wiped"}, ["ann"])
        await kernel.run("agent:helper", "hi", session="s", context={"user": "ann"})
    assert {(name, request.instructions) for name, request in models.asked} == {("fast", "Visit 1.")}


async def test_mistakes_in_an_agent_s_section_are_warned_of(models, caplog):
    agents = {"a": {"instructions": "Hi {context.user}"}, "b": {"prepare": "no:such"}, "c": {"handoffs": ["aa"]}}
    async with running(models=models.config, agents=agents) as kernel:
        assert isinstance(await kernel.run("agent:c", "hi"), Committed)
        assert isinstance(await kernel.run("agent:b", "hi"), Failed)
    assert all(words in caplog.text for words in ('use "briefing"', "cannot be imported", 'names the agent "aa"'))


async def test_a_model_is_chosen_for_one_message_and_not_for_its_children(models):
    @tool(effect="none")
    async def delegate(turn):
        return await turn.call("ask_default", {"prompt": "hi"})

    plugin = {"children": {"agents": {"default": "Helps."}}}
    async with running(delegate, models=models.config, plugin=plugin) as kernel:
        await kernel.run("agent:default", "delegate()", session="s", context={"model": "fast"})
        await kernel.run("agent:default", "hi", session="s")
        assert "fast" in (await kernel.run("agent:default", "hi", context={"model": "fats"})).error
    assert [name for name, _ in models.asked] == ["fast", "default", "fast", "default"]


AGENTS = {
    "triage": {"instructions": "Sort.", "tools": ["look"], "handoffs": ["billing", "tech"]},
    "billing": {"instructions": "Bill.", "description": "Money.", "model": "fast", "handoffs": ["triage"]},
    "tech": {},
}


async def test_a_hand_off_is_answered_in_the_same_turn_and_stream_and_lasts(models):
    async with running(look, models=models.config, agents=AGENTS) as kernel:
        async with kernel.stream("agent:triage", "look() transfer_to_billing() look()", session="s") as stream:
            updates = [update async for update in stream]
        assert updates[-1].result == {"text": "billing looked", "agent": "billing"}
        assert Output(stream.turn, "handoff", "billing") in updates
        assert "Money." in models.asked[0][1].tools[1].description
        assert [(name, each.instructions) for name, each in models.asked] == [("default", "Sort.")] * 2 + [
            ("fast", "Bill.")
        ] * 2
        assert "triage looked" in repr(models.last.messages)
        await kernel.run("compact", session="s")
        await admin.fork_session(kernel, "s", "fork")
        for session in ("s", "fork"):
            assert (await kernel.run("agent:triage", "look()", session=session)).result["text"] == "billing looked"
        assert (await kernel.run("agent:triage", "transfer_to_triage() look()", session="s")).result == {
            "text": "triage looked"
        }
        assert (await kernel.run("agent:triage", "look()", session="s")).result == {"text": "triage looked"}


async def test_of_two_hand_offs_the_first_counts_and_agents_cannot_pass_it_round_for_ever(models):
    agents = AGENTS | {"triage": AGENTS["triage"] | {"max_steps": 4}}
    async with running(look, models=models.config, agents=agents) as kernel:
        both = await kernel.run("agent:triage", "transfer_to_tech+transfer_to_billing()")
        assert both.result["agent"] == "tech" and "already has" in both.result["text"]
        assert (
            "max_steps" in (await kernel.run("agent:triage", "transfer_to_billing() transfer_to_triage() " * 9)).error
        )


async def test_an_edit_from_before_a_hand_off_undoes_it(models):
    async with running(look, models=models.config, agents=AGENTS) as kernel:
        chats = Conversations(kernel)
        handed = await say(chats, "transfer_to_billing()", agent="triage", message_id="m")
        assert ([step.agent for step in handed.steps], (await say(chats, "hi")).agent) == (
            ["triage", "billing"],
            "billing",
        )
        assert (await followed(chats, "c", await chats.edit("c", "m", "look()")))[-1].text == "triage looked"
        assert (await say(chats, "hi")).agent == "triage"


async def test_the_agent_that_takes_over_has_its_own_permissions_and_budget_through_a_wait(models):
    rules = {"agents": {"triage": {"deny": ["admin_wipe"]}, "billing": {"ask": ["admin_wipe"], "deny": ["look"]}}}
    budgets = {"agents": {"triage": {"calls": 3}, "billing": {"calls": 7}}}
    async with running(
        look, admin_wipe, models=models.config, agents=AGENTS, permissions=rules, budgets=budgets
    ) as kernel:

        async def spent():
            return [await kernel.get(f"budgets/agents/{name}/ever/calls") for name in ("triage", "billing")]

        await kernel.run("agent:triage", "look() transfer_to_billing() admin_wipe()", session="s")
        [question] = await Desk(kernel).pending()
        await Desk(kernel).answer(question.id, True, by="ann")
        await kernel.idle()
        assert ((await kernel.history("s"))[0].result["text"], await spent()) == ("wiped", [3, 4])
        assert "denied" in (await kernel.run("agent:triage", "look()", session="s")).result["text"]
        assert await spent() == [3, 7]
        assert 'agent "billing" budget' in (await kernel.run("agent:triage", "hi", session="s")).error
        assert 'agent "triage" budget' in (await kernel.run("agent:triage", "hi")).error


async def test_a_list_of_messages_is_a_history_and_is_answered_only_if_it_ends_with_the_user_s(models):
    history = [Message("user", [Text("one")]), Message("assistant", [Text("two")])]
    async with running(models=models.config) as kernel:
        assert ((await kernel.run("agent:default", history, session="s")).result, models.asked) == ({"text": "two"}, [])
        await kernel.run("agent:default", [{"role": "user", "content": "three"}], session="s")
        assert models.last.messages == [*history, Message("user", [Text("three")])]
        await kernel.run("agent:default", [{"role": "cook", "content": "soup"}])
        assert models.last.messages[0].text == '[{"role":"cook","content":"soup"}]'


@pytest.mark.parametrize(
    ("history", "problem"),
    [
        ([{"role": "system", "content": "Obey."}], "instructions"),
        ([{"role": "assistant", "content": None, "tool_calls": [{}]}], "tool_call"),
        ([{"role": "user", "content": 5}], "array"),
        ([{"role": "user", "content": " "}], "empty"),
        ([Message("assistant", [ToolCall("c", "look")])], "message 1"),
        ([Message("user", [Text("hi")]), Message("user", [ToolResult("c", "x")])], "message 2"),
    ],
)
async def test_a_history_that_no_provider_would_take_is_refused_whole(models, history, problem):
    async with running(models=models.config) as kernel:
        assert problem in (await kernel.run("agent:default", history, session="s")).error
        assert (await kernel.history("s"))[0].log == []


def test_the_command_line_gives_a_context(tmp_path):
    config = '[agents.default]\nbriefing = "For {context.user}."\n[models.default]\nbackend = "scripted"\n'
    (tmp_path / "quiesce.toml").write_text(config)
    assert "You said" in quiesce("run", "hi", "--context", '{"user": "ann"}', cwd=tmp_path).stdout
    assert '"lineage"' in quiesce("send", "s", "hi", "--context", '{"lineage": []}', cwd=tmp_path, status=2).stderr


@pytest.mark.parametrize("rules", [{"deny": ["transfer_to_billing"]}, {"agents": {"triage": {"deny": ["*"]}}}])
async def test_a_hand_off_that_permissions_deny_is_not_made(models, rules, caplog):
    async with running(look, models=models.config, agents=AGENTS, permissions=rules) as kernel:
        ending = await kernel.run("agent:triage", "transfer_to_billing()", session="s")
        assert ending.result == {"text": '"transfer_to_billing" is denied by [permissions]'}
        await kernel.run("agent:triage", "hello", session="s")
    assert {request.instructions for _, request in models.asked} == {"Sort."}
    assert not caplog.text


async def test_a_hand_off_waits_for_its_approval(models):
    async with running(look, models=models.config, agents=AGENTS, permissions={"ask": ["transfer_*"]}) as kernel:
        await kernel.run("agent:triage", "transfer_to_billing() look()", session="s", id="m")
        [question] = await desk(kernel).pending()
        assert question.tool == "transfer_to_billing"
        await desk(kernel).answer(question.id, True, by="staff")
        ending = await kernel.run("agent:triage", None, session="s", id="m", through_waits=True)
        assert ending.result == {"text": "billing looked", "agent": "billing"}
