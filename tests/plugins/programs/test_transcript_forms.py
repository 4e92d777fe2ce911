"""A call in a file of conversations is read, or the file is refused."""

import json

import pytest

from quiesce import InvalidInput
from quiesce.shared.cases import from_transcript
from quiesce.shared.transcripts import performed, read_transcripts
from tests.plugins.command import command as command
from tests.support import ROOT

RECORDED = ROOT.parent / "shared/data/recorded/tau2"
ASKED = {"role": "user", "content": "Where is A7?"}
ARGUMENTS = {"id": "A7"}
IDS = {"toolCallId": "c", "toolName": "order"}
USE = {"type": "tool_use", "id": "c", "name": "order", "input": ARGUMENTS}


def in_a_page(part):
    return [{"role": "assistant", "parts": [{"type": "step-start"}, part, {"type": "text", "text": "Sent."}]}]


READ = {
    "a page of the AI SDK": in_a_page({"type": "tool-order", "toolCallId": "c", "input": ARGUMENTS, "output": "sent"}),
    "its dynamic tools": in_a_page({"type": "dynamic-tool", **IDS, "input": ARGUMENTS, "output": "sent"}),
    "its version 4": in_a_page(
        {"type": "tool-invocation", "toolInvocation": {**IDS, "args": ARGUMENTS, "result": "sent"}}
    ),
    "its messages for a model": [
        {"role": "assistant", "content": [{"type": "tool-call", **IDS, "input": ARGUMENTS}]},
        {"role": "tool", "content": [{"type": "tool-result", **IDS, "output": {"type": "text", "value": "sent"}}]},
    ],
    "calls with no function": [
        {"role": "assistant", "tool_calls": [{"id": "c", "name": "order", "args": ARGUMENTS}]},
        {"role": "tool", "tool_call_id": "c", "content": "sent"},
    ],
    "a result with no id": [
        {"role": "assistant", "tool_calls": [{"id": "c", "name": "order", "parameters": ARGUMENTS}]},
        {"role": "tool", "name": "order", "content": "sent"},
    ],
    "a call that is kept twice": [
        {"role": "assistant", "content": [USE], "tool_calls": [{"id": "c", "name": "order", "args": ARGUMENTS}]},
        {"role": "tool", "tool_call_id": "c", "content": "sent"},
    ],
    "a reply in two messages": [
        {"role": "assistant", "content": [USE]},
        {"role": "assistant", "content": "One moment."},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "sent"}]},
    ],
}
REFUSED = {
    "<tool_call>": {"role": "assistant", "content": '<tool_call>\n{"name": "order"}\n</tool_call>'},
    "tool_use": {"role": "assistant", "content": USE},
    "tool_invocations": {"role": "assistant", "parts": [{"type": "text", "text": "Sent."}], "tool_invocations": [IDS]},
    "toolUse": {"role": "assistant", "content": [{"toolUse": {"name": "order", "input": ARGUMENTS}}]},
    "functionCall": {"role": "assistant", "parts": [{"functionCall": {"name": "order", "args": ARGUMENTS}}]},
    "toolCalls": {"role": "assistant", "toolCalls": [{"function": {"name": "order"}}]},
    "toolInvocations": {"role": "assistant", "content": "Sent.", "toolInvocations": [IDS]},
    "custom_tool_call": {"type": "custom_tool_call", "name": "order", "input": "A7"},
    "tool_calls": {"role": "assistant", "additional_kwargs": {"tool_calls": [{"id": "c"}]}},
}


def read(tmp_path, *messages):
    (tmp_path / "talk.jsonl").write_text(json.dumps({"messages": [ASKED, *messages]}))
    [transcript] = read_transcripts(tmp_path / "talk.jsonl")
    return transcript


@pytest.mark.parametrize("form", READ)
def test_a_call_is_read(form, tmp_path):
    [call] = performed(read(tmp_path, *READ[form]).messages)
    assert (call.name, call.arguments, call.text, call.failed) == ("order", ARGUMENTS, "sent", False)


@pytest.mark.parametrize("form", REFUSED)
def test_a_call_in_another_form_is_refused_by_name(form, tmp_path):
    with pytest.raises(InvalidInput, match=f'talk.jsonl, line 1: message 2: it has a call as "{form}"'):
        read(tmp_path, REFUSED[form])


def test_a_reply_beside_the_messages_is_read_or_refused(tmp_path):
    reply = {"role": "assistant", "content": [USE]}
    path = tmp_path / "talk.jsonl"
    path.write_text(json.dumps({"completion": [reply], "prompt": [ASKED]}))
    [transcript] = read_transcripts(path)
    assert [(call.at, call.name) for call in performed(transcript.messages)] == [(1, "order")]
    path.write_text(json.dumps({"messages": [ASKED], "choices": [{"message": reply}]}))
    with pytest.raises(InvalidInput, match='a call under "choices"'):
        read_transcripts(path)


def test_an_audit_says_so_if_nothing_would_be_read_ahead(command, tmp_path):
    talk = json.dumps([ASKED, *READ["calls with no function"]])
    (tmp_path / "talk.jsonl").write_text(f"{talk}\n{talk}\n")
    assert "would read nothing ahead" in command("audit", tmp_path / "talk.jsonl", "--reads", "order").stdout


def test_a_providers_own_tools_are_no_calls(tmp_path):
    searched = {"role": "assistant", "content": [{"type": "server_tool_use"}, {"type": "web_search_tool_result"}]}
    assert performed(read(tmp_path, {"type": "web_search_call"}, searched).messages) == []


def test_a_conversation_that_ends_at_its_call_expects_it(tmp_path):
    called = {
        "role": "assistant",
        "tool_calls": [{"id": "c", "function": {"name": "order", "arguments": '{"id":"A7"}'}}],
    }
    case = from_transcript(read(tmp_path, called))
    assert case["calls"] == [{"name": "order", "arguments": ARGUMENTS}]
    assert "results" not in case


@pytest.mark.skipif(not RECORDED.exists(), reason="the recordings of tau2-bench are not beside the project")
def test_the_results_of_tau2_are_audited_with_their_real_usage(command):
    file = RECORDED / "telecom.json"
    simulations = json.loads(file.read_text())["simulations"]
    replies = [each for run in simulations for each in run["messages"] if each["role"] == "assistant" and each["usage"]]
    audit = json.loads(command("audit", str(file), "--json", "--price", "2,0.5,8").stdout)
    assert audit["tokens"]["input_tokens"] == sum(each["usage"]["prompt_tokens"] for each in replies)
    assert audit["cost"] == pytest.approx(sum(run["agent_cost"] for run in simulations))
    assert "toggle_data" not in [step["name"] for step in audit["steps"]]  # only the customer calls it
    forecast = audit["prefetch"]["forecast"]
    assert 0 < forecast["prefetched"]["cost"] < forecast["live"]["cost"]
