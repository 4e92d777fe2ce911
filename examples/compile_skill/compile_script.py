"""Stands in for a model. Its first program has a type error and its second a wrong result."""

import json

from quiesce.contracts.messages import Block, ToolCall, ToolResult
from quiesce.contracts.model import Request

PROGRAM = '''async def release_notes(since: str, version: str) -> str:
    """Write and publish the notes of a release."""
    hashes = await list_commits(since=since, until=version)
    if not hashes:
        return "nothing to release"
    commits = [await read_commit(hash=hash) for hash in hashes]
    kept = [commit for commit in commits if not commit["subject"].startswith("chore:")]
    headline = await single_turn(prompt="Sum up in a few words:\\n" + "\\n".join(c["subject"] for c in kept))
    lines = [f"- {c['subject']}" + (" (breaking)" if "BREAKING" in c["body"] else "") for c in kept]
    notes = "\\n".join([f"# {version}: {headline}", *lines])
    await publish(version=version, notes=notes)
    return notes
'''
PROGRAMS = [PROGRAM.replace('commit["subject"]', 'commit["title"]'), PROGRAM.replace("BREAKING", "breaking"), PROGRAM]
EXAMPLES = [{"since": f"v1.{minor}", "version": f"v1.{minor + 1}"} for minor in range(3)]


def reply(request: Request) -> str | list[Block]:
    prompt = request.messages[0].text
    if request.instructions.startswith("Decide whether"):
        known = "# Release notes" in prompt
        verdict = {"procedure": known, "reason": "" if known else "this scripted model knows only release-notes"}
        return json.dumps(
            verdict | {"tools": ["list_commits", "read_commit", "publish"], "examples": [*map(json.dumps, EXAMPLES)]}
        )
    if request.instructions.startswith("Write a Python program"):
        return PROGRAMS[2 if "(attempt 2)" in prompt else 1 if "(attempt 1)" in prompt else 0]
    if prompt.startswith("Sum up"):
        return next((line[6:] for line in prompt.splitlines() if line.startswith("feat: ")), "small fixes").capitalize()
    return interpret(json.loads(prompt.removeprefix("Inputs: ")), request)


def interpret(inputs: dict[str, str], request: Request) -> str | list[Block]:
    """Follow the skill a step at a time, reading the commits in parallel."""
    steps = [
        [str(b.content) for b in message.content if isinstance(b, ToolResult)] for message in request.messages[2::2]
    ]
    if not steps:
        return [ToolCall("", "list_commits", {"since": inputs["since"], "until": inputs["version"]})]
    if len(steps) == 1:
        return [ToolCall("", "read_commit", {"hash": hash}) for hash in json.loads(steps[0][0])] or "nothing to release"
    kept = [commit for commit in map(json.loads, steps[1]) if not commit["subject"].startswith("chore:")]
    if len(steps) == 2:
        return [ToolCall("", "single_turn", {"prompt": "\n".join(["Sum up briefly:", *(c["subject"] for c in kept)])})]
    lines = [f"- {commit['subject']}{' (breaking)' * ('BREAKING' in commit['body'])}" for commit in kept]
    notes = "\n".join([f"# {inputs['version']}: {steps[2][0]}", *lines])
    return notes if len(steps) > 3 else [ToolCall("", "publish", {"version": inputs["version"], "notes": notes})]
