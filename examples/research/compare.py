"""Search, read five pages and summarise them: once call by call, and once as a program.

The model is scripted. The tools, the sandbox and the requests are real, and tokens are the requests' bytes over four.
"""

import asyncio
import json
import re

import library
import msgspec

from quiesce import Committed, Kernel
from quiesce.contracts.messages import Block, ToolCall, ToolResult
from quiesce.contracts.model import Request

QUESTION = "How does Python handle exceptions?"
PROGRAM = """hits = await search(query="exception", limit={pages})
pages = await asyncio.gather(*[read(page=hit["page"]) for hit in hits])
await single_turn(prompt="How does Python handle exceptions?\\n" + "\\n".join(pages))"""


def summarise(text: str) -> str:
    """Stands in for judgement: the first three whole sentences that are on the subject."""
    sentences = re.findall(r'\b[A-Z][a-z]+ [a-z "(),]+\.', " ".join(text.split()))
    return " ".join(list(dict.fromkeys(each for each in sentences if "exception" in each))[:3])


class Model:
    def __init__(self, composing: bool, pages: int) -> None:
        self.composing, self.pages = composing, pages
        self.requests: list[Request] = []

    def __call__(self, request: Request) -> str | list[Block]:
        self.requests.append(request)
        if request.isolated:
            return summarise(request.messages[0].text)
        results = [str(b.content) for message in request.messages for b in message.content if isinstance(b, ToolResult)]
        if self.composing:
            return results[0] if results else [ToolCall("", "compose", {"code": PROGRAM.format(pages=self.pages)})]
        if not results:
            return [ToolCall("", "search", {"query": "exception", "limit": self.pages})]
        if len(results) == 1:
            return [ToolCall("", "read", {"page": hit["page"]}) for hit in json.loads(results[0])]
        return summarise("\n".join(results[1:]))


def tokens(value: object) -> int:
    return len(msgspec.json.encode(value)) // 4


async def measure(composing: bool, pages: int = 5) -> tuple[str, dict[str, int]]:
    model = Model(composing, pages)
    config = {
        "url": "memory://",
        "models": {"default": {"backend": "scripted", "function": model}},
        "agents": {"default": {"tools": ["search", "read", *(["compose", "single_turn"] if composing else [])]}},
    }
    async with Kernel(config, plugins=[library]) as kernel:
        ending = await kernel.run("agent:default", QUESTION, session="first")
        assert isinstance(ending, Committed), ending
    last = [request for request in model.requests if not request.isolated][-1]
    return ending.result["text"], {
        "intermediate tokens in the main context": tokens(last.messages[1:]),
        "tokens in the last request, tools included": tokens(last),
        "billed tokens, isolated call included": int(sum(sum(call.amounts.values()) for call in ending.usage)),
        "model calls": len(model.requests),
    }


async def main() -> None:
    (plain_answer, plain), (answer, composed) = await measure(False), await measure(True)
    assert answer == plain_answer
    print(f"\n# Composition: search, read five pages, summarise. The model is scripted.\n{QUESTION}\n{answer}\n")
    print(f"{'':44}{'call by call':>14}{'composed':>10}{'saved':>8}")
    for name, before in plain.items():
        print(f"{name:44}{before:>14,}{composed[name]:>10,}{1 - composed[name] / before:>8.1%}")
    print(
        "\nThe pages are still read once, by the isolated call, so this turn's bill barely moves. But call by call they"
    )
    print("stay in the session and are sent again with each later request; composed, they are gone.")


if __name__ == "__main__":
    asyncio.run(main())
