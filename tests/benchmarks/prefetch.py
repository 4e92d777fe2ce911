"""Plays recorded conversations through the real agent loop, with and without `prefetch = true`.

python -m tests.benchmarks.prefetch FILE... [--reads PATTERN]... [--price 2,0.5,8]

A stand-in for the model makes the recorded replies. It leaves out a read only if the request holds that call, with
the recorded result, and no effect after it. Every other conversation is played first, and only the rest are counted.
Then the halves change places.
"""

import argparse
import asyncio
from collections import Counter
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import msgspec

from quiesce import CallError, Committed, Kernel, Plugin, Tool, lifespan
from quiesce.contracts.context import READING_AHEAD
from quiesce.contracts.messages import Text, ToolCall, ToolResult
from quiesce.shared.transcripts import BYTES_A_TOKEN, Transcript, exchanges, performed, read_transcripts

READS = ["get_*", "find_*", "list_*", "check_*", "can_*", "run_speed*"]
PRICE = (2.0, 0.5, 8.0)  # GPT-4.1's dollars for a million tokens: input, cached input and output


def written(call):
    return f"{call.name}({msgspec.json.encode(call.arguments, order='sorted').decode()})"


def tokens_in(messages):
    return sum(Transcript("", messages).sizes()) / BYTES_A_TOKEN


class Player:
    """The model and the tools of one conversation."""

    def __init__(self, transcript, is_read, elsewhere):
        self.counts = Counter()
        self.effects = []
        self.turns = [turn for turn in exchanges(transcript.messages) if turn[0].role == "user" and turn[1:]]
        messages = [message for turn in self.turns for message in turn]
        calls = performed(messages)
        replies = [(at, message) for at, message in enumerate(messages) if message.role == "assistant"]
        self._replies = [(reply, [call for call in calls if call.at == at]) for at, reply in replies]
        self._asked = []
        self._taken = set()
        self._is_read = is_read
        self._elsewhere = elsewhere
        self._preamble = transcript.preamble / BYTES_A_TOKEN
        self._cached = self._preamble

    def reply(self, request):
        while True:
            if not self._replies:  # the recording ends at a call
                return "."
            reply, calls = self._replies.pop(0)
            self._asked = [call for call in calls if not self._has_fresh(request, call)]
            if self._asked or not calls:
                break
        blocks = [ToolCall("", call.name, call.arguments) for call in self._asked] or [Text(reply.text or ".")]
        prompt = self._preamble + tokens_in(request.messages)
        output = tokens_in([msgspec.structs.replace(reply, content=blocks)])
        self.counts.update(calls=1, input=prompt, cached=self._cached, output=output)
        self._cached = prompt
        return blocks

    def _has_fresh(self, request, call):
        for at in reversed(range(len(request.messages))):
            message = request.messages[at]
            if not all(self._is_read(each.name) for each in message.calls):
                break
            parts = [part for block in message.content if isinstance(block, ToolResult) for part in block.parts[1:]]
            is_there = any(written(call) in part.text and part.text.endswith(call.text) for part in parts)
            if is_there and (at, written(call)) not in self._taken:
                self._taken.add((at, written(call)))
                return True
        return False

    async def run_tool(self, name, turn, arguments):
        wanted = written(ToolCall("", name, arguments))
        if turn.context.get(READING_AHEAD):
            self.counts["read ahead"] += 1
            call = self._coming(wanted) or self._elsewhere.get(wanted) or self._elsewhere[name]
        else:
            call = next(each for each in self._asked if written(each) == wanted)
        if not self._is_read(name):
            self.effects.append(wanted)
        if call.failed:
            raise CallError(call.text, retry=False)
        return call.text

    def _coming(self, wanted):
        """The recording shows a read's result only if the model made it before the next effect."""
        for _, calls in self._replies:
            for call in calls:
                if written(call) == wanted:
                    return call
            if not all(self._is_read(call.name) for call in calls):
                break
        return None


async def play(transcripts, is_read, *, prefetch, price=PRICE):
    """Returns each conversation's player."""
    calls = [call for each in transcripts for call in performed(each.messages)]
    elsewhere = {key: call for call in calls if not call.failed for key in (call.name, written(call))}
    players = []

    async def run_tool(name, turn, arguments):
        return await players[-1].run_tool(name, turn, arguments)

    names = sorted({call.name for call in calls})

    @lifespan
    def mount(plugin: Plugin):
        for name in names:
            plugin.mount(Tool(name, partial(run_tool, name), effect="none" if is_read(name) else "once"))

    model = {"backend": "scripted", "function": lambda request: players[-1].reply(request)}
    model["price"] = dict(zip(("input", "cache_read", "output"), price, strict=True))
    instructions = transcripts[0].instructions.ljust(transcripts[0].preamble - 100 * len(names))  # the tools' own size
    agent = {"instructions": instructions, "tools": names, "prefetch": prefetch, "max_steps": 200, "max_repeats": 200}
    config = {"url": "memory://", "disabled": ["search"], "models": {"default": model}, "agents": {"default": agent}}
    async with Kernel(config, plugins=[SimpleNamespace(__name__="recorded", mount=mount)]) as kernel:
        for number, transcript in enumerate(transcripts):
            players.append(Player(transcript, is_read, elsewhere))
            for index, turn in enumerate(players[-1].turns):
                prompt = "\n".join(message.text for message in turn if message.role == "user" and message.text)
                ending = await kernel.run("agent:default", prompt, session=f"s{number}", id=f"{number}-{index}")
                assert isinstance(ending, Committed), ending
    return players


def bills(counts, price):
    uncached, cached, output = (each / 1e6 for each in price)
    without_cache = counts["input"] * uncached + counts["output"] * output
    return without_cache - counts["cached"] * (uncached - cached), without_cache


async def compare(path, patterns=READS, price=PRICE, *, learn_from=0):
    """The counts of the half that is not learnt from: live, and prefetched."""
    transcripts = read_transcripts(path)
    learnt = transcripts[learn_from::2]
    tried = transcripts[1 - learn_from :: 2]

    def is_read(name):
        return any(fnmatchcase(name, pattern) for pattern in patterns)

    live = await play([*learnt, *tried], is_read, prefetch=False, price=price)
    prefetched = await play([*learnt, *tried], is_read, prefetch=True, price=price)
    for transcript, *players in zip([*learnt, *tried], live, prefetched, strict=True):
        effects = [written(call) for call in performed(transcript.messages) if not is_read(call.name)]
        assert [sorted(player.effects) for player in players] == [sorted(effects)] * 2, transcript.name
    live, prefetched = (sum((each.counts for each in run[len(learnt) :]), Counter()) for run in (live, prefetched))
    live["recorded input"] = sum(bill["input_tokens"] for each in tried for bill in each.bills)
    return live, prefetched


def mean(counters):
    return {name: sum(each[name] for each in counters) / len(counters) for name in (*counters[0], "read ahead")}


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--reads", action="append")
    parser.add_argument("--price", type=lambda text: [*map(float, text.split(","))], default=PRICE)
    parser.add_argument(
        "--runs", type=int, default=5, help="of each half, since chance picks the turns that are held out"
    )
    args = parser.parse_args()
    for path in args.files:
        runs = [await compare(path, args.reads or READS, args.price, learn_from=n % 2) for n in range(2 * args.runs)]
        shares = [sorted(1 - now[name] / was[name] for was, now in runs) for name in ("calls", "input")]
        costs = sorted(bills(now, args.price)[0] / bills(was, args.price)[0] for was, now in runs)
        print("Ranges of calls, input and bill:", *(f"{each[0]:.3f} to {each[-1]:.3f};" for each in (*shares, costs)))
        live, prefetched = (mean([run[at] for run in runs]) for at in (0, 1))
        print(
            f"{path.name}: {prefetched['read ahead']:,.0f} reads ahead; {live['recorded input']:,.0f} tokens recorded"
        )
        for name in ("calls", "input"):
            print(
                f"  {name}: {live[name]:,.0f} to {prefetched[name]:,.0f}, {1 - prefetched[name] / live[name]:.1%} fewer"
            )
        baseline, live_uncached = bills(live, args.price)
        cached, uncached = bills(prefetched, args.price)
        rows = {
            "live": baseline,
            "prefetched": cached,
            "batched, all hits": baseline / 2,
            "batched, no hits": live_uncached / 2,
            "both, all hits": cached / 2,
            "both, no hits": uncached / 2,
        }
        for name, dollars in rows.items():
            print(f"  {name}: ${dollars:.3f}, {dollars / baseline:.2f} of live")


if __name__ == "__main__":
    asyncio.run(main())
