"""Grading and mining, on recorded conversations of GPT-4o: `python tests/benchmarks/episodes.py FILE`.

FILE is tau-bench's episodes.jsonl. Both measures go through the commands, as a user's would. The model is a recording.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from quiesce import Plugin, Tool, lifespan
from quiesce.shared.transcripts import read_transcripts

CHANGES_THE_DATABASE = ("book_", "cancel_", "update_", "send_")
CONFIG = """
plugins = ["{script}"]
models.default = {{ backend = "scripted", function = "episodes:recording" }}
agents.default = {{ tools = {tools}, max_repeats = 100 }}
plugin.search.max_tools = 100
"""
_replies = {}  # by the number of the episode


@lifespan
def mount(plugin: Plugin):
    async def never(turn, args):
        raise AssertionError("every result comes from the case")

    transcripts = read_transcripts(Path("episodes.jsonl"))
    _replies.update({at: [m for m in each.messages if m.role == "assistant"] for at, each in enumerate(transcripts)})
    for name in tools_of(transcripts):
        plugin.mount(Tool(name, never, effect="once" if name.startswith(CHANGES_THE_DATABASE) else "none"))


def tools_of(transcripts):
    return sorted({call.name for each in transcripts for message in each.messages for call in message.calls})


def recording(request):
    replies = _replies[int(request.messages[0].text.partition(":")[0])]
    at = sum(message.role == "assistant" for message in request.messages)
    return replies[at].content if at < len(replies) else "(the recording ends)"


def quiesce(folder, *arguments):
    command = [sys.executable, "-m", "quiesce", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode in (0, 1) and done.stdout, done.stderr
    return done.stdout


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def verdicts(episodes, folder):
    """Each episode is played again, and must make the changes that its publishers expect, and no others."""
    write(folder / "episodes.jsonl", episodes)
    tools = json.dumps(tools_of(read_transcripts(folder / "episodes.jsonl")))
    (folder / "quiesce.toml").write_text(CONFIG.format(script=Path(__file__).absolute(), tools=tools))
    cases = [json.loads(line) for line in quiesce(folder, "cases", "episodes.jsonl").splitlines()]
    for at, (case, episode) in enumerate(zip(cases, episodes, strict=True)):
        first, *rest = case.get("turns") or [case.pop("input")]
        case["turns"] = [f"{at}: {first}", *rest]
        changes = [each for each in episode["expected_actions"] if each["name"].startswith(CHANGES_THE_DATABASE)]
        case["calls"] = [{"name": each["name"], "arguments": each["kwargs"]} for each in changes]
    write(folder / "cases.jsonl", cases)
    return json.loads(quiesce(folder, "eval", "cases.jsonl", "--json", "--parallel", "1"))["cases"]


def main(episodes, folder):
    results = verdicts(episodes, folder)
    counts = Counter((result["passed"], bool(each["reward"])) for result, each in zip(results, episodes, strict=True))
    print(f"The verdicts agree with the reward for {counts[True, True] + counts[False, False]} of {len(episodes)}.")
    print(f"Both pass {counts[True, True]}, and both fail {counts[False, False]}. The others:")
    for result, episode in zip(results, episodes, strict=True):
        if result["passed"] != bool(episode["reward"]):
            run = result["runs"][0]
            print(f"  task {episode['task']}, trial {episode['trial']}, reward {episode['reward']:.0f}:", end=" ")
            print(run["error"] or "; ".join(run["failures"]) or "it made the expected changes")
    for trial in (0, 1):
        write(folder / f"trial-{trial}.jsonl", [each for each in episodes if each["trial"] == trial])
    print("\n" + quiesce(folder, "audit", "trial-0.jsonl", "--verify", "trial-1.jsonl"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main([json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()], Path(scratch))
