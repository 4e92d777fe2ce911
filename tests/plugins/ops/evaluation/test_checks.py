import json
from pathlib import Path

import pytest

from tests.plugins.command import command as command
from tests.plugins.ops.evaluation.rig import ask, call, reasons
from tests.plugins.ops.evaluation.rig import evaluate as evaluate

LOOK, REFUND = ask("look_up", order="A7"), ask("refund", order="A7", euros=20)
TWICE = json.dumps([["look_up", {"order": "A7"}], ["look_up", {"order": "B2"}]])
CHECKS = [
    ({"input": REFUND, "calls": [call("refund", euros=20.0)]}, None),
    ({"input": REFUND, "calls": [call("refund", euros=21)]}, "it called refund, but euros is 20, not 21"),
    ({"input": REFUND, "calls": [call("refund", order={"$matches": r"^A\d"})]}, None),
    ({"input": ask("refund", order="A7"), "calls": [call("refund", euros=True)]}, "euros is 1, not true"),
    ({"input": LOOK, "calls": [call("look_up", archived=False)]}, None),
    ({"input": LOOK, "calls": ["look_up", "look_up"]}, "it did not call look_up()"),
    ({"input": TWICE, "calls": ["look_up", call("look_up", order="A7")]}, None),
    ({"input": LOOK, "calls": ["look_upp"]}, 'no tool here. Did you mean "look_up"?'),
    ({"input": ask("look_up", order=[]), "calls": ["look_up"]}, "but invalid arguments"),
    ({"input": LOOK, "calls": []}, "it also called look_up"),
    ({"turns": [LOOK, REFUND], "calls": ["refund", "look_up"]}, None),
    ({"turns": [LOOK, REFUND], "calls": ["refund", "look_up"], "ordered": True}, "in another order: look_up, refund"),
    ({"turns": [LOOK, REFUND], "calls": ["refund"], "extra": "reads"}, None),
    ({"turns": [LOOK, REFUND], "calls": ["look_up"], "extra": "reads"}, "it also called refund"),
    ({"turns": [LOOK, {"input": "thanks", "calls": ["look_up"]}]}, "turn 2: it did not call look_up"),
    ({"input": REFUND, "forbidden": [call("refund", euros=100)]}, None),
    ({"input": ask("settle", order="A7"), "forbidden": ["ref*"]}, 'refund({"order":"A7"}), which is forbidden'),
    ({"input": ask("compose", code="await look_up(order='A7')"), "calls": ["look_up"], "extra": "none"}, None),
    ({"input": "It  Shipped", "contains": "it shipped", "omits": ["sorry"], "matches": "^It"}, None),
    ({"input": "Sorry", "contains": "shipped", "omits": "sorry"}, 'lacks "shipped" and has "sorry": "Sorry"'),
    ({"input": "yes!", "text": "yes", "matches": r"^\d"}, r'is not "yes" and does not match ^\d'),
    ({"input": '{"a": [1], "b": 2}', "agent": "typed", "output": {"a": [1]}}, None),
    ({"input": '{"a": [1]}', "agent": "typed", "output": {"a": [2]}}, "output.a[0] is 1, not 2"),
    ({"input": ask("note", text="b"), "given": {"notes": ["a"]}, "state": {"notes": ["a", "b"]}}, None),
    ({"input": ask("note", text="c"), "state": {"notes": ["c"], "other": None}}, None),  # nothing of the last is left
    ({"input": "hello", "state": {"notes": ["c"]}}, 'the key "notes" is null, not ["c"]'),
    ({"input": LOOK, "judge": "It looks the order up."}, None),
    ({"input": "hello", "judge": "It looks the order up."}, "the judge failed it: Nothing was looked up."),
    ({"input": LOOK, "scorers": {"brief": 7}}, None),
    ({"input": LOOK, "scorers": {"brief": 6}}, '"brief" failed it: 7 characters, after 1 calls'),
    ({"input": LOOK, "scorers": {"brief": "six"}}, "it raised TypeError"),
    ({"input": "break"}, "the model is down"),
]


def test_each_check_passes_what_it_should_and_says_why_it_fails_the_rest(evaluate):
    report = evaluate([case for case, _ in CHECKS], status=1)
    for (case, expected), found in zip(CHECKS, reasons(report), strict=True):
        assert found is None if expected is None else expected in (found or ""), (case, found)
    assert (report["passed"], report["total"]) == (sum(reason is None for _, reason in CHECKS), len(CHECKS))


def test_a_forbidden_call_with_an_argument_that_its_tool_lacks_is_refused(evaluate, command):
    Path("cases.jsonl").write_text(json.dumps({"input": REFUND, "forbidden": [call("refund", order_id="A7")]}))
    assert (
        '"refund" has no argument "order_id". Did you mean "order"?' in command("eval", "cases.jsonl", status=2).stderr
    )


def test_no_effect_runs_and_no_ledger_is_touched_unless_the_user_allows_it(evaluate):
    cases = [
        {"input": REFUND, "text": '{"euros":0,"id":"dry-run"}'},
        {"input": ask("settle", order="A7"), "contains": "dry-run"},
        {"input": ask("compose", code="await refund(order='A7')"), "results": {"refund": "given"}, "text": "given"},
        {"input": REFUND, "calls": [{"name": "refund", "error": "declined"}], "text": "declined"},
        {
            "turns": [{"input": LOOK, "text": text} for text in ("lost", "found", "found")],
            "results": [call("look_up", order="A7") | {"result": text} for text in ("lost", "found")],
        },
    ]
    assert evaluate(cases)["passed"] == 5
    assert not Path("refunded").exists() and not Path(".quiesce").exists()
    evaluate([{"input": REFUND, "contains": "real"}], "--allow", "ref*")
    assert Path("refunded").read_text() == "A7"


def test_permissions_hold_and_only_what_will_not_run_is_approved(evaluate):
    with Path("quiesce.toml").open("a") as config:
        config.write('[permissions]\nask = ["refund", "look_up"]\ndefer = ["note"]\ndeny = ["settle"]')
    cases = [
        {"input": REFUND, "calls": ["refund"]},
        {"input": REFUND, "approve": False, "contains": "denied"},
        {"input": LOOK, "contains": "denied"},
        {"input": ask("note", text="later"), "results": {"note": []}, "calls": ["note"]},  # in a background job
        {"input": ask("settle", order="A7"), "calls": ["settle"]},
    ]
    assert reasons(evaluate(cases, status=1)) == [None, None, None, None, "it called settle, but it was denied"]
    assert not Path("refunded").exists()


def test_cases_run_at_once_each_on_its_own_ledger_and_a_slow_one_is_stopped(evaluate):
    cases = [{"turns": [ask("note", text=text), ask("meet")], "state": {"notes": [text]}} for text in "abc"]
    assert evaluate(cases, "--parallel", 3, "--timeout", 20)["passed"] == 3
    slow = evaluate([{"input": ask("stall")}], "--timeout", 0.05, status=1)
    assert reasons(slow) == ["it took longer than 0.05 s"]


def test_a_collection_of_the_real_ledger_can_be_copied_and_is_left_as_it_was(evaluate, command):
    Path("shop.py").write_text(Path("shop.py").read_text().replace('"notes"', '"shop/notes"'))
    command("call", "note", '{"text": "real"}')
    case = {"input": ask("note", text="new"), "state": {"shop/notes": ["real", "new"]}}
    assert evaluate([case, case], "--copy", "shop")["passed"] == 2
    assert json.loads(command("state", "get", "shop/notes", "--json").stdout) == ["real"]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"input": "a"', "not valid JSON"),
        ('["a"]', "a case is an object"),
        ('{"calls": []}', 'either "input" or "turns"'),
        ('{"input": " "}', "is empty"),
        ('{"input": 5}', "must be text"),
        ('{"input": "a", "call": []}', 'Did you mean "calls"?'),
        ('{"input": "a", "calls": [{"name": "x", "args": {}}]}', 'calls[0] has no key "args"'),
        ('{"input": "a", "calls": [{"arguments": {}}]}', "missing required field `name`"),
        ('{"input": "a", "calls": "refund"}', "Expected `array"),
        ('{"input": "a", "output": {"b": {"$matches": "("}}}', "not a regular expression"),
        ('{"input": "a", "results": [{"name": "refund"}]}', 'needs a "result" or an "error"'),
        ('{"input": "a", "name": "first"}', 'also named "first"'),
        ('{"input": "a", "agent": "lazzy"}', 'Did you mean "lazy"?'),
        ('{"input": "a", "scorers": {"short": 1}}', 'no plugin provides the scorer "short"'),
        pytest.param('{"input": ' + "[" * 80 + "]" * 80 + "}", "nested more than 64", id="deep"),
    ],
)
def test_a_bad_line_is_named_and_nothing_runs(line, problem, evaluate, command):
    Path("cases.jsonl").write_text(json.dumps({"name": "first", "input": ask("count")}) + f"\n\n{line}\n")
    done = command("eval", "cases.jsonl", status=2)
    assert done.stderr.startswith("cases.jsonl, line 3: ") and problem in done.stderr and not Path("count").exists()


def test_a_file_may_be_saved_as_windows_does_or_as_one_array(evaluate, command):
    cases = [{"input": "caf\xe9\u2028", "contains": "caf\xe9"}, {"input": "b"}]
    lines = "\r\n".join(json.dumps(case, ensure_ascii=False) for case in cases)
    for data in (lines.encode("utf-8-sig"), lines.encode("utf-16"), json.dumps(cases, indent=2).encode()):
        Path("cases.jsonl").write_bytes(data)
        assert "2 of 2 cases passed" in command("eval", "cases.jsonl", "--parallel", 1).stdout
    Path("cases.jsonl").write_text('[\n{"input": "a"},\n{"input": oops}\n]')
    assert "line 3: it is not valid JSON" in command("eval", "cases.jsonl", status=2).stderr
