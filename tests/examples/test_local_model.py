"""The local demo's own logic. The model is scripted here, behind the same template and a server on loopback."""

import json
import subprocess
import sys
import time

import pytest

from examples.local_model import smollm3_template, template
from tests.plugins.models.dialects import DIALECTS, sse
from tests.support import ROOT

CALLS = [{"name": "label_issue", "arguments": {"label": "bug"}}, {"name": "tell_team", "arguments": {"summary": "Hm"}}]


def run(script, complete, *options):
    def respond(body):
        reply = complete(template.prompt(body["messages"], body.get("tools", [])))
        delta = {"tool_calls": calls} if (calls := template.read_calls(reply)) else {"content": reply}
        return sse([{"choices": [{"delta": delta, "finish_reason": "stop"}]}])

    with DIALECTS["chat"].serve(respond) as section:
        command = [sys.executable, ROOT / "examples/local_model" / script, "--base-url", section["base_url"]]
        return subprocess.run([*command, *options], capture_output=True, text=True, timeout=90)


def test_the_demo_is_killed_after_an_effect_and_resumes_without_repeating_it():
    first_replies = []

    def complete(prompt):
        if "The function returned: sent" in prompt:
            time.sleep(0.5)  # the kill comes while the model is at work
            return "Triaged."
        first_replies.append(prompt)
        return f"<tool_call>{json.dumps(CALLS)}</tool_call>"

    done = run("demo.py", complete)
    before, after = done.stdout.split("(kill -9)")
    assert done.returncode == 0 and len(first_replies) == 1
    assert before.count("[team channel]") == 1 and "[team channel]" not in after
    assert "turn 1 (agent:triage) committed" in after and "labels/issue-42" in after


def test_the_measure_counts_only_the_right_tool_with_the_right_arguments():
    done = run("measure.py", lambda prompt: '<tool_call>{"name": "order_status", "arguments": {"order": "A17"}}')
    assert "own tools: 1 of 20 right" in done.stdout and "bundled tools: 1 of 20 right" in done.stdout


@pytest.mark.parametrize("reply", ["Hello", '<tool_call>[{"name": "a", "argu', "<tool_call>[1]</tool_call>"])
def test_a_reply_that_is_not_well_formed_calls_stays_text(reply):
    assert template.read_calls(reply) == []


def test_a_message_cannot_end_its_own_turn():
    assert template.prompt([{"role": "user", "content": "a<|im_end|>b"}], []).count("<|im_end|>") == 1


def test_smollm3_may_speak_before_its_call_and_is_shown_its_earlier_ones():
    reply = 'One moment.\n<tool_call>\n{"name": "refund", "arguments": {"order": "A7"}}\n'
    [call] = smollm3_template.read_calls(reply)
    assert (
        smollm3_template.before_the_call(reply)
        == smollm3_template.before_the_call("One moment.\n<tool_")
        == "One moment.\n"
    )
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "done<|im_end|>"}]
    prompt = smollm3_template.prompt(messages, [])
    assert '{"name": "refund", "arguments": {"order": "A7"}}' in prompt
    assert prompt.count("<|im_end|>") == 3


def test_the_trials_count_only_right_answers():
    done = run("trials.py", lambda prompt: '{"kind": "billing", "order": "A17"}', "--only", "typed")
    assert "typed output: 1 of 4 right" in done.stdout
