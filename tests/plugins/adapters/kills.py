"""Recorded conversations of GPT-4o, with a real `kill -9` in every model call and after every tool has acted.

    python -m tests.plugins.adapters.kills ENGINE EPISODES.jsonl [--every N]

The model and the tools play the recording, and note each use in a file. A worker is a fork of this process, which has
only imported the framework. It kills itself the first time that it reaches each call, and the next one goes on.
"""

import argparse
import asyncio
import importlib
import json
import logging
import os
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from quiesce import Committed, Kernel, admin, convert, hookimpl
from quiesce.contracts.messages import Message, Text, ToolCall
from tests.benchmarks.workload import go_offline
from tests.plugins.adapters.script import in_our_words, words_in
from tests.support import plugin

CHANGES_THE_DATABASE = ("book_", "cancel_", "update_", "send_")
THE_END = "(the recording ends)"


class Episode:
    def __init__(self, messages, folder):
        self.folder, self.instructions = folder, messages[0]["content"]
        self.prompts = [each["content"] for each in messages if each["role"] == "user"]
        self.replies = [each for each in messages if each["role"] == "assistant"]
        results = iter(each["content"] for each in messages if each["role"] == "tool")
        self.calls = [
            (at, call_of(call), next(results))
            for at, each in enumerate(self.replies)
            for call in each.get("tool_calls") or ()
        ]
        self.tools = sorted({call.name for _, call, _ in self.calls})
        self.expected = [said for each in messages[1:] for said in words_of(each)]
        self.expected += [THE_END] if messages[-1]["role"] != "assistant" else []
        self._uses = folder / "uses"
        self._uses.touch()

    def reply(self, messages, *_):
        at = sum(message.role == "assistant" for message in messages)
        self._use(f"model {at}")
        if at == len(self.replies):
            return THE_END
        text = self.replies[at]["content"]
        return [*([Text(text)] if text else []), *(call for place, call, _ in self.calls if place == at)]

    def tool(self, name):
        async def run(args):
            self._use(f"tool {(number := self.number_of(name, args))}")
            return self.calls[number][2]

        return run

    def numbers_of(self, name, args):
        return [n for n, (_, call, _) in enumerate(self.calls) if (call.name, call.arguments) == (name, args)]

    def number_of(self, name, args):
        """A conversation may make one call twice. It is the last one that the model has been asked for."""
        asked = [int(use.split()[1]) for use in self.uses() if use.startswith("model")][-1]
        same = self.numbers_of(name, args)
        return max((n for n in same if self.calls[n][0] <= asked), default=same[0])

    def uses(self):
        return self._uses.read_text().splitlines()

    def _use(self, use):
        is_first = use not in self.uses()
        with self._uses.open("a") as file:
            print(use, file=file)
        if is_first:
            os.kill(os.getpid(), signal.SIGKILL)

    def figures(self, conversation):
        uses, found = self.uses(), Counter(episodes=1, differing=int(conversation != self.expected))
        for number, (at, call, _) in enumerate(self.calls):
            if call.name.startswith(CHANGES_THE_DATABASE):
                began = uses.index(f"tool {number}")
                found["effects"] += 1
                found["effects repeated"] += uses.count(f"tool {number}") - 1
                found["replies paid again"] += sum(use in uses[began:] for use in (f"model {n}" for n in range(at + 1)))
        assert len(set(uses)) == len(self.calls) + len(self.replies) + (self.expected[-1] == THE_END), (
            "a call was missed"
        )
        return found


def call_of(call):
    return ToolCall(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))


def words_of(message):
    calls = [[call.name, call.arguments] for call in map(call_of, message.get("tool_calls") or ())]
    return [*([message["content"]] if message["content"] or message["role"] == "tool" else []), *calls]


class OnQuiesce:
    def __init__(self, framework):

        self.rig = importlib.import_module(f"tests.plugins.adapters.on_{framework}")
        asyncio.run(self._warm_up())

    async def _warm_up(self):
        """So that each worker need not import what is imported on first use."""
        mounted = self.rig.durable(self.rig.agent(lambda *_: "hello", []), name="airline")
        async with Kernel({"url": "memory://"}, plugins=[mounted]) as kernel:
            await kernel.run("airline", "hello")

    async def talk(self, episode):

        @hookimpl
        def settle_call(call):
            """Asks the airline what became of a call, so that the model hears what was recorded."""
            made = [n for n in episode.numbers_of(call.name, call.args) if f"tool {n}" in episode.uses()]
            return episode.calls[made[-1]][2] if made else None

        tools = [self.rig.any_arguments(name, episode.tool(name)) for name in episode.tools]
        reads = {name: "none" for name in episode.tools if not name.startswith(CHANGES_THE_DATABASE)}
        agent = self.rig.agent(episode.reply, tools, instructions=episode.instructions)
        mounted = self.rig.durable(agent, name="airline", effects=reads, **self.rig.NO_LIMIT)
        config = {"url": f"sqlite:///{episode.folder}/state.db", "worker": {"lease": 0.05, "max_deaths": 20}}
        async with Kernel(config, plugins=[plugin(mounted, settle_call)]) as kernel:
            done = len({record.id for record in await kernel.history("s") if record.status == "committed"})
            for number, prompt in list(enumerate(episode.prompts))[done:]:
                ending = await kernel.run("airline", prompt, session="s", id=str(number))
                while not isinstance(ending, Committed):  # a turn of many calls is killed too often
                    [letter] = await admin.dead_letters(kernel)
                    assert "workers died" in letter.error, letter.error
                    await admin.retry_dead_letter(kernel, letter.id)
                    await kernel.idle()
                    ending = await kernel.run("airline", prompt, session="s", id=str(number))
            return await stored_conversation(kernel, self.rig.DIALECT)


async def stored_conversation(kernel, dialect):
    """Both forms that the log holds must agree."""

    log = [entry for record in await kernel.history("s") if record.status == "committed" for entry in record.log]
    shown = words_in([convert(entry.data, Message) for entry in log if entry.kind == "message"])
    own = dialect.load([entry.data for entry in log if entry.kind == f"{dialect.name} message"])
    return shown if shown == words_in(in_our_words(dialect, own)) else ["the two forms differ"]


def work(engine, episode):
    try:
        conversation = asyncio.new_event_loop().run_until_complete(engine.talk(episode))
        (episode.folder / "conversation").write_text(json.dumps(conversation))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def play(engine, messages):
    with tempfile.TemporaryDirectory() as folder:
        episode, kills = Episode(messages, Path(folder)), 0
        while True:
            if (worker := os.fork()) == 0:
                work(engine, episode)
            if (status := os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])) != -signal.SIGKILL:
                break
            kills += 1
        assert status == 0, "a worker has failed"
        return {"kills": kills, **episode.figures(json.loads((episode.folder / "conversation").read_text()))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["pydantic_ai", "openai_agents", "langchain", "dbos"])
    parser.add_argument("episodes", type=Path)
    parser.add_argument("--every", type=int, default=1, help="play each Nth episode")
    parser.add_argument("--first", type=int, default=0, help="the number of the first, from 0")
    options, total = parser.parse_args(), Counter()
    go_offline()
    logging.getLogger("quiesce").setLevel(logging.ERROR)  # or it tells of each takeover
    engine = (
        importlib.import_module("tests.plugins.adapters.on_dbos")
        if options.engine == "dbos"
        else OnQuiesce(options.engine)
    )
    for line in options.episodes.read_text().splitlines()[options.first :: options.every]:
        total.update(play(engine, json.loads(line)["messages"]))
    print(json.dumps({"engine": options.engine, **total}))
    is_sound = not (total["differing"] or total["effects repeated"] or total["replies paid again"])
    sys.exit(0 if is_sound or options.engine == "dbos" else 1)


if __name__ == "__main__":
    main()
