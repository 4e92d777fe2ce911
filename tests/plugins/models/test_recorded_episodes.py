"""Conversations of GPT-4o, replayed through the agent on each backend. QUIESCE_LONG=1 replays all 100."""

import json
import os

import pytest

from quiesce import Committed, Plugin, Tool, lifespan
from quiesce.contracts.messages import Text, ToolCall
from tests.plugins.models.dialects import DIALECTS
from tests.support import kernel_with, shared_data

THE_END = "The recording ends here."


def flat(messages):
    for message in messages:
        if message["role"] == "tool":
            yield "result", message["content"] or "[no output]"  # providers refuse an empty one
        elif message["content"]:
            yield message["role"], message["content"].strip() if message["role"] == "system" else message["content"]
        for call in message.get("tool_calls") or ():
            yield "call", call["function"]["name"], json.loads(call["function"]["arguments"])


def blocks(message):
    calls = [(call["id"], call["function"]) for call in message.get("tool_calls") or ()]
    said = [Text(message["content"])] if message["content"] else []
    return said + [ToolCall(id, function["name"], json.loads(function["arguments"])) for id, function in calls]


class Recording:
    """Plays the provider and the tools."""

    def __init__(self, dialect):
        self.dialect, self.messages, self.at = dialect, [], 0
        self.differences = []

    def respond(self, body):
        heard = [(each[0], each[1].strip()) if each[0] == "system" else each for each in self.dialect.heard(body)]
        if heard != [*flat(self.messages[: self.at])]:
            self.differences.append(
                [pair for pair in zip(heard, flat(self.messages), strict=False) if pair[0] != pair[1]]
            )
        self.at += 1
        return self.dialect.answer(
            blocks(self.messages[self.at - 1]) if self.at <= len(self.messages) else [Text(THE_END)]
        )

    async def run_tool(self, turn, arguments):
        [call] = self.messages[self.at - 1]["tool_calls"]
        assert arguments == json.loads(call["function"]["arguments"])
        self.at += 1
        return self.messages[self.at - 1]["content"]


@pytest.mark.parametrize("name", ["anthropic", "chat", "responses", "gemini"])
async def test_every_request_holds_the_conversation_as_recorded(name):
    episodes = [
        json.loads(line)["messages"] for line in shared_data("recorded/episodes.jsonl").read_text().splitlines()
    ]
    [system] = {messages[0]["content"] for messages in episodes}
    tools = sorted({message["name"] for messages in episodes for message in messages if message["role"] == "tool"})
    recording = Recording(DIALECTS[name])

    @lifespan
    def airline(plugin: Plugin):
        for tool in tools:
            plugin.mount(Tool(tool, recording.run_tool, "A tool of the airline's.", "none"))

    with recording.dialect.serve(recording.respond) as section:
        agent = {"instructions": system, "tools": tools, "max_repeats": 10}
        async with kernel_with(
            airline, config={"models": {"default": section}, "agents": {"default": agent}}
        ) as kernel:
            for number, messages in enumerate(episodes if os.environ.get("QUIESCE_LONG") else episodes[::50]):
                recording.messages, recording.at = messages, 1
                while recording.at < len(messages):
                    prompt = messages[recording.at]
                    assert prompt["role"] == "user"
                    recording.at += 1
                    ending = await kernel.run("agent:default", prompt["content"], session=f"episode-{number}")
                    assert isinstance(ending, Committed) and not recording.differences, number
                    ended = recording.at > len(messages)
                    assert ending.result["text"] == (THE_END if ended else messages[recording.at - 1]["content"])
