"""A hosted agent's history against a plain list. Its framework is a toy, and two mounts stand for two workers."""

from random import Random

import pytest

from quiesce import Failed, Permanent, admin
from quiesce.adapters import host
from quiesce.contracts.agent import Hosted
from quiesce.contracts.messages import Message, Text
from tests.support import kernel_with


class Pairs:
    name = "pairs"

    def to_ours(self, message):
        return Message(message[0], [Text(message[1])])

    def from_ours(self, message, called):
        return [[message.role, message.text]]

    def dump(self, messages):
        return messages

    load = dump


def kept_and_added(texts, prompt):
    """How many messages a prompt leaves as they are, and what follows them."""
    exchange = [prompt, f"re: {prompt}"]
    if prompt.startswith("compact"):
        return 0, [f"summary for {prompt}", *exchange]
    if prompt.startswith("clip") and texts:
        return len(texts) - 1, [f"clipped for {prompt}", *exchange]
    return len(texts), exchange


class Toy:
    dialect = Pairs()

    def survey(self):
        return Hosted()

    async def run(self, run):
        prompt = run.prompt[-1].text
        self.heard = [text for _, text in run.history]
        if prompt.startswith("fail"):
            raise Permanent("as asked")
        kept, added = kept_and_added(self.heard, prompt)
        await run.save([*run.history[:kept], *(["user", text] for text in added)])
        return "ok"


@pytest.mark.parametrize("seed", range(6))
async def test_each_worker_has_the_history_after_forks_deletions_rewrites_and_retention(seed):
    chance = Random(seed)
    toy = Toy()
    sessions = {"a": [], "b": []}  # each message's text, after the id of the turn that wrote it
    async with kernel_with(*(host(toy, name, {}, ("deps", None)) for name in ("one", "two"))) as kernel:
        for step in range(80):
            name, other = chance.sample([*sessions], 2)
            expected = sessions[name]
            turns = await kernel.history(name)
            action = chance.choices(["say", "clip", "compact", "fail", "fork", "expire"], [10, 5, 1, 2, 1, 2])[0]
            if action == "fork":
                if turns:
                    await admin.delete_session(kernel, name)
                expected.clear()
                if await kernel.history(other):
                    await admin.fork_session(kernel, other, name)
                    expected += sessions[other]
            elif action == "expire":
                if turns:
                    await admin.expire_turns(kernel, name, before=chance.choice(turns).time)
                left = {turn.id for turn in await kernel.history(name)}
                expected[:] = [each for each in expected if each[0] in left]
            else:
                prompt = f"{action} {step}"
                ending = await kernel.run(chance.choice(["one", "two"]), prompt, session=name)
                assert toy.heard == [text for _, text in expected]
                assert isinstance(ending, Failed) == (action == "fail")
                kept, added = (len(expected), [prompt]) if action == "fail" else kept_and_added(toy.heard, prompt)
                expected[kept:] = [(ending.turn, text) for text in added]
