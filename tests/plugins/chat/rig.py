"""A shop's agent, on a store that several kernels share, in virtual time. The model is scripted."""

from contextlib import asynccontextmanager

import anyio

from quiesce import Kernel, Permanent, tool
from quiesce.contracts.messages import Message, Text, Thinking, ToolCall, ToolResult
from quiesce.contracts.model import Reply
from quiesce.testing._faults import FaultyLink
from tests.kernel.rig import new_store
from tests.support import plugin

WORDS = "w0 w1 w2 w3 w4 w5 w6 w7"


class Shop:
    """`refunds` and `requests` are all that any of its workers did and asked."""

    def __init__(self, **config):
        self.store, self.refunds, self.requests = new_store(), [], []
        self.story = WORDS
        self.override = None  # a function that replies in its place
        model = {"backend": "scripted", "function": self.reply, "pace": 1}
        self.config = {"models": {"default": model}, "permissions": {"ask": ["refund"]}} | config

    def reply(self, request):
        self.requests.append(request)
        if self.override:
            return self.override(request)
        last = request.messages[-1]
        if results := [block.content for block in last.content if isinstance(block, ToolResult)]:
            return f"Done: {' and '.join(map(str, results))}"
        match last.text.split():
            case ["refund", *orders]:
                return [Text("Let me refund that."), *(ToolCall("", "refund", {"order": order}) for order in orders)]
            case ["call", name, *words]:
                return [ToolCall("", name, {words[0]: " ".join(words[1:])} if words else {})]
            case ["both"]:
                return [ToolCall("", "locate"), ToolCall("", "refund", {"order": "7"})]
            case ["Suggest", "what", *_]:
                return [ToolCall("", "copilotkitSuggest", {"suggestions": [{"title": "More", "message": "Go on"}]})]
            case ["think"]:
                return Reply(Message("assistant", [Thinking("Hmm."), ToolCall("t", "absent")]), "tool_calls")
            case ["story"]:
                return self.story
            case ["fail"]:
                raise Permanent("the model is broken")
        return f"{last.text}!"

    @asynccontextmanager
    async def worker(self, *members):
        """`kernel.link.crash()` ends the block."""

        @tool
        async def refund(order: str) -> str:
            self.refunds.append(order)
            return f"refunded {order}"

        with anyio.fail_after(3000), anyio.CancelScope() as life:
            link = FaultyLink(self.store, life.cancel)
            options = {"plugins": [plugin(refund, *members)], "driver": link.driver, "clock": anyio.current_time}
            async with Kernel(self.config, **options) as kernel:
                kernel.link = link
                yield kernel

    def client(self):
        return Kernel(role="client", driver=self.store, clock=anyio.current_time)

    async def work_and_die(self, seconds):
        async with self.worker() as doomed:
            await anyio.sleep(seconds)
            doomed.link.crash()
            await anyio.sleep_forever()

    def heard(self):
        """The conversation as the model last saw it."""
        return [message.text for message in self.requests[-1].messages]


async def followed(chats, id, answer):
    async with chats.follow(id, answer) as values:
        return [value async for value in values]


async def say(chats, prompt, id="c", **options):
    return (await followed(chats, id, await chats.send(id, prompt, **options)))[-1]


async def texts(chats, id="c", **options):
    return [message.text for message in await chats.messages(id, **options)]
