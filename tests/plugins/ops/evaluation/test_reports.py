import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from quiesce_plugins.ops.evaluation._noise import chance_of_amounts, chance_of_passes
from tests.plugins.command import command as command
from tests.plugins.ops.evaluation.rig import ask, call, reasons
from tests.plugins.ops.evaluation.rig import evaluate as evaluate


def test_a_case_passes_only_if_every_repeat_does_and_the_bill_is_added_up(evaluate):
    report = evaluate(
        [{"input": ask("count"), "omits": "4"}, {"input": ask("look_up", order="A")}], "--repeat", 4, status=1
    )
    assert (report["passed"], report["pass_k"]) == (1, {"1": 0.875, "2": 0.75, "3": 0.625, "4": 0.5})
    assert report["tokens"] > 0 and report["cost"] == report["tokens"] + 4 * 0.5  # a dollar a token, and a tool's price
    assert report["scripted"] == ["default"] and report["cases"][0]["runs"][0]["model_calls"] == 2


def test_a_run_is_compared_case_by_case_and_a_small_difference_is_called_noise(evaluate, command):
    cases = [{"name": f"order {n}", "input": ask("look_up", order=str(n)), "calls": ["look_up"]} for n in range(7)]
    evaluate([*cases, {"input": "dropped"}], "--out", "runs/before.json")
    worse = evaluate(cases[::-1], "--agent", "lazy", "--compare", "runs/before.json", status=1)["comparison"]
    assert worse["figures"]["passed"] == {"before": 1, "now": 0, "chance": round(2 / 2**7, 4), "verdict": "worse"}
    assert worse["figures"]["tokens"]["verdict"] == "better" and worse["removed"] == ["dropped"]
    options = "--agent", "lazy", "--only", "order [12]", "--compare", "runs/before.json"
    done = command("eval", "cases.jsonl", *options, status=1)
    assert "within noise (p = 0.5)" in done.stdout and "broke: order 2 (1 of 1 -> 0 of 1)" in done.stdout
    assert "runs: 2 of 2, 2 failed" in done.stderr
    assert "is not a report" in command("eval", "cases.jsonl", "--compare", "cases.jsonl", status=2).stderr
    assert "would replace them" in command("eval", "cases.jsonl", "--out", "cases.jsonl", status=2).stderr


def test_the_chances_are_those_of_the_textbook_tests():
    broke, mended, kept = ((1, 1), (0, 1)), ((0, 1), (1, 1)), ((1, 1), (1, 1))
    assert chance_of_passes([broke] * 8 + [mended] * 2 + [kept] * 90) == pytest.approx(2 * (1 + 10 + 45) / 2**10)
    assert chance_of_passes([((3, 4), (1, 4))]) == pytest.approx(34 / 70)  # Fisher's lady tasting tea
    assert chance_of_passes([kept]) == chance_of_amounts([]) == chance_of_amounts([3, -3]) == 1
    assert chance_of_amounts([1, 2, 3]) == 0.25 and chance_of_amounts([5] * 40) < 0.001
    assert chance_of_amounts([5, -4.9] * 20) > 0.5


def test_junit_tells_a_failure_from_an_error_and_any_text_stays_text(evaluate):
    cases = [{"input": "fine"}, {"name": '<a href="\x1b">', "input": "]]>", "text": "b"}, {"input": "break"}]
    evaluate(cases, "--junit", "report.xml", status=1)
    suite = ElementTree.parse("report.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert [[each.tag for each in case] for case in suite] == [[], ["failure"], ["error"]]
    assert suite[1].get("name") == '<a href="\ufffd">' and "]]>" in suite[1][0].text


def test_a_stored_session_becomes_a_case_that_a_worse_agent_fails(evaluate, command):
    for prompt in (ask("compose", code="await look_up(order='A7')"), ask("refund", order="A7")):
        command("run", prompt, "--session", "ada", "--scope", "acme")
    Path("refunded").unlink()
    case = json.loads(command("cases", "ada").stdout)
    assert (case["scope"], case["calls"]) == ("acme", [call("refund", order="A7"), "look_up"])
    report = evaluate([case | {"contains": '"real"'}, case | {"name": "lazy", "agent": "lazy"}], status=1)
    assert reasons(report)[0] is None and "did not call refund" in reasons(report)[1] and not Path("refunded").exists()
    assert "did not call refund" in reasons(evaluate([case], "--agent", "lazy", status=1))[0]
    assert "no session of that name" in command("cases", "nobody", status=2).stderr


ARGUMENTS = [{"order": "A7"}, {"order": "B2"}]
OPENAI = [
    {"role": "system", "content": "Help."},
    {"role": "user", "content": [{"type": "text", "text": "Refund both"}]},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": id, "type": "function", "function": {"name": "refund", "arguments": json.dumps(arguments)}}
            for id, arguments in zip("ab", ARGUMENTS, strict=True)
        ],
    },
    {"role": "tool", "tool_call_id": "b", "content": "Error: too late"},
    {"role": "tool", "tool_call_id": "a", "content": '{"euros": 5}'},
    {"role": "assistant", "content": "One is refunded."},
    {"role": "user", "content": "Thanks"},
]
ANTHROPIC = [
    {"role": "user", "content": "Refund both"},
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": "x"},
            *(
                {"type": "tool_use", "id": id, "name": "refund", "input": a}
                for id, a in zip("ab", ARGUMENTS, strict=True)
            ),
        ],
    },
    {
        "role": "user",
        "content": [
            {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": '{"euros": 5}'}]},
            {"type": "tool_result", "tool_use_id": "b", "content": "Error: too late", "is_error": True},
        ],
    },
    {"role": "assistant", "content": [{"type": "text", "text": "One is refunded."}]},
]
RESPONSES = [
    {"role": "user", "content": [{"type": "input_text", "text": "Refund both"}]},
    {"type": "reasoning", "id": "r", "summary": []},
    *(
        {"type": "function_call", "id": "fc", "call_id": id, "name": "refund", "arguments": json.dumps(arguments)}
        for id, arguments in zip("ab", ARGUMENTS, strict=True)
    ),
    {"type": "function_call_output", "call_id": "a", "output": '{"euros": 5}'},
    {"type": "function_call_output", "call_id": "b", "output": "Error: too late"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "One is refunded."}]},
]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"messages": OPENAI, "id": 7}),
        json.dumps(OPENAI, indent=2),
        "\n".join(map(json.dumps, OPENAI)),
        json.dumps([{"system": [{"type": "text", "text": "Help."}], "messages": ANTHROPIC}]),
        json.dumps({"instructions": "Help.", "input": RESPONSES[:-1], "output": RESPONSES[-1:]}),
    ],
    ids=["a record", "a list", "a message a line", "anthropic", "responses"],
)
def test_a_conversation_in_any_providers_form_becomes_the_same_case(text, command):
    Path("talk.json").write_text(text)
    case = json.loads(command("cases", "talk.json").stdout)
    done, late = (call("refund", **arguments) for arguments in ARGUMENTS)
    assert case.pop("name").startswith("talk.json:1")
    assert case == {
        "input": "Refund both",
        "calls": [done],
        "extra": "reads",
        "results": [done | {"result": {"euros": 5}}, late | {"error": "Error: too late"}],
    }


def test_a_line_that_is_no_conversation_is_named(command):
    lines = [{"messages": OPENAI}, {"prompt": "hi"}, {"messages": [OPENAI[1], {"role": "robot"}]}]
    Path("talk.jsonl").write_text("\n".join(map(json.dumps, lines)))
    done = command("cases", "talk.jsonl", status=2)
    assert "line 2: it is no conversation" in done.stderr and "line 3: message 2: its role is 'robot'" in done.stderr
    assert not done.stdout
