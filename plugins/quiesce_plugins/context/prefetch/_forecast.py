"""Playing recorded conversations with prefetching, to say what it would save."""

from collections.abc import Sequence
from functools import partial

from quiesce.contracts.messages import Block, Message, ToolCall, ToolResult
from quiesce.contracts.prefetch import Bill, Forecast, Read, TokenCosts
from quiesce.contracts.transcripts import Transcript
from quiesce.shared.read_ahead import with_reads
from quiesce.shared.transcripts import BYTES_A_TOKEN

from ._calls import Call, IsRead, Known, identity_of, rounds_in
from ._choosing import Choice, Chooser, Situation
from ._evidence import Evidence
from ._learning import lesson_of
from ._report import report


async def forecast(
    learnt: Sequence[Transcript], tried: Sequence[Transcript], is_read: IsRead, costs: TokenCosts
) -> Forecast:
    """It prefetches from the first conversation on, as an agent would, and so learns only what an agent could."""
    evidence = Evidence()
    samples = _samples([*learnt, *tried], is_read)
    live = Bill()
    prefetched = Bill()
    for number, transcript in enumerate([*learnt, *tried]):
        messages = await _Playing(transcript, is_read, samples).play(evidence, costs)
        evidence.add(lesson_of(evidence, messages, 0, is_read, partial(_public, transcript)))
        if number >= len(learnt):
            _charge(live, transcript, transcript.messages, costs)
            _charge(prefetched, transcript, messages, costs)
    return Forecast(len(learnt), len(tried), live, prefetched, report({"": evidence}))


def _public(transcript: Transcript, tool: str) -> str:
    return f"{transcript.instructions} {transcript.fields.get('tools', '')}"


def _calls_of(messages: Sequence[Message], at: int, is_read: IsRead) -> list[Call]:
    return [call for round in rounds_in(messages[at : at + 2], is_read) for call in round.asked]


def _samples(transcripts: Sequence[Transcript], is_read: IsRead) -> dict[bytes | str, Call]:
    """What a read gave somewhere: by its identity, and by its tool's name."""
    samples: dict[bytes | str, Call] = {}
    for transcript in transcripts:
        for at in range(len(transcript.messages)):
            for call in _calls_of(transcript.messages, at, is_read):
                if not call.has_failed:
                    samples[call.identity] = samples[call.name] = call
    return samples


def _size(messages: Sequence[Message]) -> int:
    return sum(Transcript("", [*messages]).sizes())


def _charge(bill: Bill, transcript: Transcript, messages: Sequence[Message], costs: TokenCosts) -> None:
    """Each request finds the one before it in the cache, and the first finds the instructions and the tools."""
    cached = transcript.preamble / BYTES_A_TOKEN
    new = 0.0
    for message in messages:
        tokens = _size([message]) / BYTES_A_TOKEN
        if message.role == "assistant" and (message is not messages[0] or message.calls):  # a greeting is no request
            bill.model_calls += 1
            bill.input_tokens += round(cached + new)
            bill.cost += cached * costs.cache_read + new * costs.cache_write + tokens * costs.output
            cached += new
            new = 0
        new += tokens


class _Playing:
    def __init__(self, transcript: Transcript, is_read: IsRead, samples: dict[bytes | str, Call]) -> None:
        self._transcript = transcript
        self._recorded = transcript.messages
        self._is_read = is_read
        self._samples = samples
        self._next = 0
        self._known = Known()

    async def play(self, evidence: Evidence, costs: TokenCosts) -> list[Message]:
        messages: list[Message] = []
        while self._next < len(self._recorded):
            calls = _calls_of(self._recorded, self._next, self._is_read)
            if not calls:
                messages.append(self._recorded[self._next])
                self._next += 1
                continue
            reply = self._recorded[self._next]
            self._next += 2
            wanted = [call for call in calls if not self._take_given(call)]
            if not wanted:
                continue
            self._known.add(wanted)
            tokens = (self._transcript.preamble + _size(messages)) / BYTES_A_TOKEN
            messages += _as_messages(reply, wanted)
            chooser = Chooser(evidence, Situation(messages, self._is_read, lambda _: 0, costs, tokens))
            reads = await chooser.read(self._read)
            evidence.add(chooser.lesson)
            if reads:
                messages[-1] = with_reads(messages[-1], reads)
                self._known.add(next(rounds_in(messages[-2:], self._is_read)).ahead)
        return messages

    def _take_given(self, call: Call) -> bool:
        given = self._known.fresh.get(call.identity)
        if given is None or not given.is_ahead:
            return False
        given.is_ahead = False  # a model that asked twice would ask again
        return True

    async def _read(self, choices: list[Choice]) -> list[Read | None]:
        """What the recording goes on to show. A read that it lacks is charged as that tool's result elsewhere."""
        coming: dict[bytes | str, Call] = {}
        for at in range(self._next, len(self._recorded)):
            calls = _calls_of(self._recorded, at, self._is_read)
            coming = {call.identity: call for call in calls} | coming
            if not all(call.is_read for call in calls):
                break
        reads: list[Read | None] = []
        for _, rule, arguments in choices:
            identity = identity_of(rule.read, arguments)
            call = coming.get(identity) or self._samples.get(identity) or self._samples[rule.read]
            reads.append(None if call.has_failed else Read(rule.read, arguments, call.text))
        return reads


def _as_messages(reply: Message, calls: list[Call]) -> list[Message]:
    said: list[Block] = [block for block in reply.content if not isinstance(block, ToolCall)]
    results: list[Block] = []
    for number, call in enumerate(calls):
        said.append(ToolCall(str(number), call.name, call.arguments))
        results.append(ToolResult(str(number), call.text, call.has_failed))
    return [Message("assistant", said), Message("user", results)]
