"""A real process runs the real agent loop on SQLite, and is killed at each step of a turn."""

import json
import signal
import sys
from collections import Counter, defaultdict

import anyio
import pytest

from tests import crash_victim
from tests.crash_victim import PLAN, ask, open_agent

STEPS = 32  # before and after each of 9 commits, in 4 model calls, at the start and end of 5 tool calls


async def run_process(folder, **options):
    """Returns whether it was killed."""
    done = await anyio.run_process([sys.executable, crash_victim.__file__, folder, json.dumps(options)], check=False)
    assert done.returncode in (0, -signal.SIGKILL), done.stderr.decode()
    return done.returncode != 0


def trace_of(folder):
    return [json.loads(line) for line in (folder / "trace").read_text().splitlines()]


def blocks(message, kind):
    return [block for block in message["content"] if block["type"] == kind]


def check_acceptable(messages):
    """The rules of the Messages API for a conversation."""
    assert messages[0]["role"] == messages[-1]["role"] == "user"
    ids, unanswered = [], []
    for message in messages:
        assert message["content"] and all(block["text"].strip() for block in blocks(message, "text"))
        results = blocks(message, "tool_result")
        assert sorted(result["call_id"] for result in results) == sorted(unanswered)
        assert message["content"][: len(results)] == results
        unanswered = [call["id"] for call in blocks(message, "tool_call")]
        assert not (unanswered if message["role"] == "user" else results)
        ids += unanswered
    assert len(ids) == len(set(ids))


async def resume_and_check(folder, **options):
    async with open_agent(folder, later=3600, **options) as kernel:
        assert (await ask(kernel, "first")).result["text"] == "answered first"
        assert (await ask(kernel, "second")).result["text"] == "answered second"
        assert [record.status for record in await kernel.history("s")] == ["committed"] * 2
        written = await kernel.scan("done")

    starts, acted_on = defaultdict(list), set()
    for event in (trace := trace_of(folder)):
        if event["what"] == "model":
            assert all(event["step"] > step for step in acted_on), "a reply that led to an effect was paid for again"
            check_acceptable(event["request"]["messages"])
        elif event["what"] == "start" and event["effect"] != "none":
            starts[event["tool"], event["step"]].append(event)
            acted_on.add(event["step"])

    history = [event for event in trace if event["what"] == "model"][-1]["request"]["messages"]
    results = {result["call_id"]: result for message in history for result in blocks(message, "tool_result")}
    calls = [call for message in history for call in blocks(message, "tool_call")]
    assert [call["name"] for call in calls] == [name for reply in PLAN for name in reply]
    for call in calls:
        name, step, words = call["name"], call["arguments"]["step"], call["arguments"]["words"]
        result, started = results[call["id"]], starts[name, step]
        assert all(event["words"] == words for event in started), "the history tells of another call than the one made"
        if result.get("is_error"):
            assert name in ("charge", "mail") and "outcome unknown" in result["content"]
            assert len(started) <= 1 and f"done/{name}-{step}" not in written
        else:
            assert (result["content"], written[f"done/{name}-{step}"]) == (words, 1)
            assert name == "lookup" or len({e["key"] for e in started} if name == "upload" else started) == 1
    return results


async def test_the_steps_below_are_all_that_a_turn_has(tmp_path):
    assert not await run_process(tmp_path)
    steps = Counter(event["what"] for event in trace_of(tmp_path))
    assert steps == {"before commit": 9, "after commit": 9, "model": 4, "start": 5, "finish": 5}
    assert steps.total() == STEPS
    assert not any(result.get("is_error") for result in (await resume_and_check(tmp_path)).values())


@pytest.mark.parametrize("step", range(STEPS))
@pytest.mark.parametrize(
    ("reword", "instructions"), [(False, "old"), (True, "old"), (False, "new")], ids=["same", "reworded", "redeployed"]
)
async def test_a_process_killed_at_any_step_resumes_its_turn(tmp_path, step, reword, instructions):
    assert await run_process(tmp_path, kill_at=step, reword=reword)
    results = await resume_and_check(tmp_path, reword=reword, instructions=instructions)
    assert sum(bool(result.get("is_error")) for result in results.values()) <= 1  # only the call in flight is in doubt


async def test_a_turn_survives_one_kill_after_another_as_each_lease_runs_out(tmp_path):
    kills = 0
    while await run_process(tmp_path, kill_at=6 + kills, reword=True, instructions=f"version {kills}", lease=0.4):
        kills += 1
    assert kills >= 3
    await resume_and_check(tmp_path, reword=True)
