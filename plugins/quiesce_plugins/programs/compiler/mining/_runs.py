"""Conversations as the calls in them, and the sequences of calls that recur."""

import keyword
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import msgspec

from quiesce.contracts.messages import Message
from quiesce.contracts.tools import Offer
from quiesce.shared.transcripts import Performed, Transcript, exchanges, performed

from .._demonstrate import as_written, defaults
from .._folder import Recorded
from .._replay import leaves

TIMES = 3
_LONGEST = 12
_NEAR = 100  # messages before and after a run that are taken to bear on it
_SHORTEST = 4  # shorter text occurs by chance
_NEEDED = ("Any", "bool", "dict", "float", "int", "list", "str")  # by the code that is written


class Conversation:
    """Without `offers` it was held elsewhere, and any tool's name is taken as it comes."""

    def __init__(self, transcript: Transcript, offers: Mapping[str, Offer] | None) -> None:
        self.scope = transcript.scope
        self._messages = transcript.messages
        self._calls = performed(self._messages)
        self._offers = offers
        self.replies = [at for at, message in enumerate(self._messages) if message.role == "assistant"]
        self._sizes = list(accumulate(transcript.sizes(), initial=transcript.preamble))
        texts = [*map(_searchable, self._messages)]
        self._text = transcript.instructions.casefold() + "\n" + "".join(texts)
        self._starts = list(accumulate(map(len, texts), initial=len(self._text) - sum(map(len, texts))))

    def turns(self) -> Iterator[list[Recorded]]:
        """The calls that succeeded. None is known to be a mere read, so all count as effects."""
        end = 0
        for exchange in exchanges(self._messages):
            start = end
            end = end + len(exchange)
            calls = (self._recorded(call) for call in self._calls_between(start, end) if not call.failed)
            yield [call for call in calls if call]

    def _calls_between(self, start: int, end: int) -> list[Performed]:
        first, last = (bisect_left(self._calls, at, key=lambda call: call.at) for at in (start, end))
        return self._calls[first:last]

    def _recorded(self, call: Performed) -> Recorded | None:
        if self._offers is None:
            arguments = {identifier(key): value for key, value in call.arguments.items()}
            return Recorded(call.at, identifier(call.name), arguments, call.value, effect=True)
        offer = self._offers.get(call.name)
        if not offer:
            return None
        result = call.text if offer.tool.output_schema.get("type") == "string" else call.value
        return Recorded(call.at, offer.alias, as_written(offer, call.arguments), result, effect=True)

    def billed(self, reply: int) -> int:
        """The bytes of one model call: all that came before its reply, and the reply."""
        return self._sizes[reply + 1]

    def calls_in(self, reply: int) -> int:
        return len(self._messages[reply].calls)

    def knew(self, value: Any, at: int) -> bool:
        """Whether all of a value stands, word for word, in what came before a message."""
        return all(self._has(leaf, 0, self._starts[at]) for leaf in leaves(value))

    def broke_off(self, values: list[Any], at: int) -> bool:
        """Whether these begin a longer list in an earlier result, and nobody has spoken of the last of them.

        The model then went down that list until it found what it wanted, and could not have named them beforehand.
        """
        spoken = "\n".join(message.text for message in self._messages[max(at - _NEAR, 0) : at]).casefold()
        if _spelt(values[-1]).casefold() in spoken:
            return False
        earlier = (each for call in self._calls_between(at - _NEAR, at) for each in _columns(call.value))
        return any(len(each) > len(values) and each[: len(values)] == values for each in earlier)

    def quotes(self, leaf: Any, after: int) -> bool:
        """Whether the model said something, or passed it to a tool, after a message."""
        later = self.replies[bisect_left(self.replies, after + 1) : bisect_left(self.replies, after + _NEAR)]
        if len(_spelt(leaf)) < (_SHORTEST if isinstance(leaf, str) else 2) or leaf is None or isinstance(leaf, bool):
            return False
        return any(self._has(leaf, self._starts[at], self._starts[at + 1]) for at in later)

    def _has(self, leaf: Any, start: int, end: int) -> bool:
        """As no part of a longer word. Compiling a pattern for each leaf would take far longer."""
        text = self._text
        word = _spelt(leaf).casefold()
        while word and (at := text.find(word, start, end)) >= 0:
            edges = text[at - 1 : at] + text[at + len(word) : at + len(word) + 1]
            if not any(each.isascii() and each.isalnum() for each in edges):
                return True
            start = at + 1
        return not word


def _searchable(message: Message) -> str:
    parts = [message.text, *(_spelt(leaf) for call in message.calls for leaf in leaves(call.arguments))]
    parts += [getattr(part, "text", "") for block in message.content for part in getattr(block, "parts", ())]
    return "\n".join(parts).casefold() + "\n"


def _columns(value: Any) -> Iterator[list[Any]]:
    """Each list within a value, and each field of a list of objects."""
    if isinstance(value, list):
        yield value
        rows = [item for item in value if isinstance(item, dict)]
        yield from ([row.get(key) for row in rows] for key in (rows[0] if rows else ()))
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _columns(inner)


def _spelt(leaf: Any) -> str:
    return leaf if isinstance(leaf, str) else msgspec.json.encode(leaf).decode().removesuffix(".0")


def identifier(name: str) -> str:
    alias = "".join(each if f"_{each}".isidentifier() else "_" for each in unicodedata.normalize("NFKC", name))
    alias = alias if alias[:1].isalpha() else f"x{alias}"
    return f"{alias}_" if keyword.iskeyword(alias) or alias in _NEEDED else alias


class Run(NamedTuple):
    """A turn's calls, or some in a row. Calls that follow each other to one tool are one step."""

    conversation: Conversation
    steps: list[list[Recorded]]
    before: Sequence[Recorded] = ()  # the step that it follows

    @property
    def is_led(self) -> bool:
        """Whether its first step works through what the step before it returned."""
        given = list(leaves([call.result for call in self.before]))
        return bool(given) and all(leaf in given for call in self.steps[0] for leaf in leaves(call.args))

    @property
    def start(self) -> int:
        return self.steps[0][0].step

    @property
    def end(self) -> int:
        return self.steps[-1][-1].step

    def needless_replies(self) -> list[int]:
        """The model calls that did nothing but go on with the run. One call to a program would leave them out."""
        replies = [call.step for calls in self.steps for call in calls]
        own = [at for at in dict.fromkeys(replies) if replies.count(at) == self.conversation.calls_in(at)]
        return [at for at in own if at != self.start]


Tools = tuple[str, ...]


def sequences(conversations: Sequence[Conversation]) -> dict[Tools, list[Run]]:
    """Each sequence of tools, with its longest run in each turn that has one."""
    seen = defaultdict[Tools, list[Run]](list)
    for conversation in conversations:
        for calls in conversation.turns():
            steps = [list(each) for _, each in groupby(calls, lambda call: call.tool)]
            found = dict[Tools, Run]()
            for start in range(len(steps)):
                for end in range(start + 1, min(start + _LONGEST, len(steps)) + 1):
                    run = Run(conversation, steps[start:end], steps[start - 1] if start else ())
                    tools = tuple(each[0].tool for each in run.steps)
                    found[tools] = max(found.get(tools, run), run, key=lambda each: sum(map(len, each.steps)))
            for tools, run in found.items():
                seen[tools].append(run)
    return dict(seen)


def runs_of(seen: Mapping[Tools, list[Run]], tools: Tools) -> list[Run]:
    """One tool alone is a routine only where the model came back to call it again, and no longer one explains that."""
    return [run for run in seen.get(tools, ()) if len(tools) > 1 or (run.end > run.start and not run.is_led)]


def recurring(seen: Mapping[Tools, list[Run]]) -> dict[Tools, list[Run]]:
    """Those in three turns or more, but for any that occurs only as a part of a longer one."""
    often = {tools: runs for tools in seen if len(runs := runs_of(seen, tools)) >= TIMES}
    parts = {
        part
        for tools, runs in often.items()
        for part in (tools[1:], tools[:-1])
        if len(part) > 1 and len(often.get(part, ())) == len(runs)
    }
    parts |= {
        (tool,)
        for tools, runs in often.items()
        for at, tool in enumerate(tools if len(tools) > 1 else ())
        if len(often.get((tool,), ())) == sum(run.steps[at][-1].step > run.steps[at][0].step for run in runs)
    }
    return {tools: runs for tools, runs in often.items() if tools not in parts}


def usual_arguments(offers: Mapping[str, Offer] | None, tools: Tools) -> dict[str, dict[str, Any]]:
    return {offer.alias: defaults(offer) for offer in (offers or {}).values() if offer.alias in tools}
