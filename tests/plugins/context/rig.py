"""What the tests of search, skills, memory and compaction share."""

import re
import zlib
from functools import cache

from quiesce import Committed, InvalidInput
from quiesce.contracts.messages import Message, ToolCall, ToolResult
from quiesce.contracts.search import Embedder, Search
from quiesce.contracts.tools import View
from tests.support import kernel_with, missing


class WordEmbedder:
    """Texts are as near as the words that they share, so a test of anything but ranking needs no model."""

    name = "words"

    def __init__(self):
        self.embedded = []

    def embed(self, texts):
        self.embedded += texts
        vectors = []
        for text in texts:
            slots = {zlib.crc32(word.encode()) % 512 for word in re.findall(r"\w+", text.lower())} or {0}
            vectors.append([(slot in slots) / len(slots) ** 0.5 for slot in range(512)])
        return vectors


def searching_kernel(*members, embedder=None, **options):
    return kernel_with(*members, services={Embedder: embedder or WordEmbedder()}, **options)


async def found(kernel, query, scope=None, **context):
    hits = await kernel.mounts.services(Search)["search"].search(View(kernel.mounts, scope, context), query)
    return [hit.name for hit in hits]


async def call(kernel, tool, scope=None, **args):
    """A tool's result, or its error."""
    ending = await kernel.run("call", {"tool": tool, "args": args}, scope=scope)
    return ending.result if isinstance(ending, Committed) else ending.error


def calling(tool, **arguments):
    return [ToolCall("", tool, arguments)]


def results(request):
    return [block for message in request.messages for block in message.content if isinstance(block, ToolResult)]


def check_valid(request):
    messages = request.messages
    assert messages[0].role == messages[-1].role == "user" and all(message.content for message in messages)
    for before, after in zip([Message("user", []), *messages], messages, strict=False):
        assert [call.id for call in before.calls] == [b.call_id for b in after.content if isinstance(b, ToolResult)]


class Replies:
    """A model that gives its replies in order, and then the last for ever."""

    def __init__(self, *replies):
        self.replies, self.requests = list(replies), []

    def __call__(self, request):
        check_valid(request)
        self.requests.append(request)
        return self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]


@cache
def _model_problem():
    from pathlib import Path

    from quiesce_plugins.context.search import Settings
    from quiesce_plugins.context.search._embedder import OnnxEmbedder

    try:
        OnnxEmbedder(Settings().model, Path.cwd()).embed(["ready"])
    except (InvalidInput, ImportError) as error:
        return str(error)


def need_the_model():
    if problem := _model_problem():
        missing(problem)
