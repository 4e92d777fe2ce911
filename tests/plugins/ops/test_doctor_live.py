"""`init --model` and `doctor --live`, with the real SDKs against servers on loopback."""

import json
from contextlib import ExitStack

import pytest

from quiesce import Config, InvalidInput, Kernel
from quiesce.contracts.messages import Text, ToolCall
from quiesce_plugins.ops.doctor._live import live_findings
from quiesce_plugins.ops.scaffold._init import init
from tests.plugins.models.dialects import DIALECTS, KEY_VARIABLE
from tests.support import quiesce

CHAT = DIALECTS["chat"]
WEATHER = ToolCall("", "get_weather", {"city": "Paris"})


def calls_then_answers(dialect, call):
    return lambda body: dialect.answer([Text("Done.") if [*dialect.heard(body)][-1][0] == "result" else call])


@pytest.mark.parametrize(
    ("model", "dialect", "variable"),
    [
        ("anthropic", "anthropic", "ANTHROPIC_API_KEY"),
        ("openai", "responses", "OPENAI_API_KEY"),
        ("gemini", "gemini", "GEMINI_API_KEY"),
        ("local:qwen3:8b", "chat", "UNUSED"),
    ],
)
async def test_a_new_project_works_with_each_provider_under_a_money_budget(
    tmp_path, monkeypatch, model, dialect, variable
):
    monkeypatch.setenv(variable, "dummy")
    dialect = DIALECTS[dialect]
    with dialect.serve(calls_then_answers(dialect, ToolCall("", "remember", {"note": "milk"}))) as section:
        init(tmp_path, model, section["base_url"])
        with (tmp_path / "quiesce.toml").open("a") as file:
            file.write("[budgets.turn]\nmoney = 1\n")
        async with Kernel(Config.load(tmp_path / "quiesce.toml")) as kernel:
            assert (await kernel.run("agent:default", "Remember the milk")).result == {"text": "Done."}
            assert await kernel.get("notes") == ["milk"]


def test_an_unknown_provider_writes_nothing(tmp_path):
    with pytest.raises(InvalidInput, match='Did you mean "gemini"'):
        init(tmp_path, "gemni")
    assert not [*tmp_path.iterdir()]


async def test_each_models_own_fault_is_named(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "dummy")
    as_text = '<tool_call>{"name": "get_weather", "arguments": {}}</tool_call>'
    cases = {
        "sound": (calls_then_answers(CHAT, WEATHER), "ok", "called the tool and answered"),
        "key": (lambda body: (401, {}, {"error": {"message": "who?"}}), "problem", KEY_VARIABLE),
        "unparsed": (lambda body: CHAT.answer([Text(as_text)]), "problem", "did not parse"),
        "talks": (lambda body: CHAT.answer([Text("Rainy.")]), "problem", "made no call"),
        "wrong": (lambda body: CHAT.answer([ToolCall("", "get_weather")]), "problem", "call was wrong"),
        "loops": (lambda body: CHAT.answer([WEATHER]), "warning", "no answer from the result"),
    }
    with ExitStack() as stack:
        models = {name: stack.enter_context(CHAT.serve(case[0], fallback=["sound"])) for name, case in cases.items()}
        findings = await live_findings(Config({"models": {**models, "default": "sound"}}))
    for finding, (name, (_, status, said)) in zip(findings, cases.items(), strict=True):
        assert finding.status == status and f'"{name}"' in finding.detail and said in finding.detail
        assert bool(finding.fix) == (status != "ok")


def test_the_command_asks_a_model_only_when_told_to_and_fails_if_its_server_is_down(tmp_path):
    with CHAT.serve(None) as section:
        pass
    init(tmp_path, "local", section["base_url"])
    quiesce("doctor", cwd=tmp_path)
    live = json.loads(quiesce("doctor", "--live", "--json", cwd=tmp_path, status=1).stdout)[-1]
    assert "connection to 127.0.0.1" in live["detail"] and "server is running" in live["fix"]
