"""Choosing reads by their expected cost."""

import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from quiesce.contracts.messages import Message
from quiesce.contracts.prefetch import Read, TokenCosts

from ._calls import Call, IsRead, Known, ahead_call, identity_of, rounds_in
from ._evidence import Evidence, Tally
from ._learning import tokens_of
from ._rules import Rule

_WAVES = 4  # a result that was read ahead may call for more
_MOST_READS = 16  # after one reply
_LONGEST_RESULT = 8000  # characters
_MOST_CHARACTERS = 24_000  # after one reply
_FEWEST_HITS = 2
_FAILURES_BORNE = 2
_DOUBT = 0.5  # standard errors, by which a rule's rate is taken to be lower than it has been
_CALL_TOKENS = 25  # that a model writes to ask for a read
_FEWEST_REPLIES_LEFT = 3


class Situation(NamedTuple):
    messages: Sequence[Message]
    is_read: IsRead
    price_of: Callable[[str], float]  # one call of a tool, in dollars
    costs: TokenCosts
    prompt_tokens: float  # of the last request


class Choice(NamedTuple):
    worth: float
    rule: Rule
    arguments: dict[str, Any]


Reader = Callable[[list[Choice]], Awaitable[list[Read | None]]]


class Chooser:
    """The reads after one reply. `lesson` gets what it made, and what that is expected to save."""

    def __init__(self, evidence: Evidence, situation: Situation) -> None:
        self.lesson = Evidence()
        self._evidence = evidence
        self._situation = situation
        self._known = Known()
        self._latest: list[Call] = []
        for round in rounds_in(situation.messages, situation.is_read):
            self._known.add(round.asked)
            self._known.add(round.ahead)
            self._latest = round.asked
        self._tried: set[bytes] = set()

        costs = situation.costs
        replies = sum(message.role == "assistant" for message in situation.messages)
        usual = evidence.talk.replies / max(evidence.talk.conversations, 1)
        self._cost_of_a_token = costs.cache_write + costs.cache_read * max(usual - replies, _FEWEST_REPLIES_LEFT)
        self._cost_of_a_call = situation.prompt_tokens * costs.cache_read + _CALL_TOKENS * costs.output

    async def read(self, reader: Reader) -> list[Read]:
        reads: list[Read] = []
        room = _MOST_CHARACTERS
        for _ in range(_WAVES):
            choices = self._choices()[: _MOST_READS - len(self._tried)]
            if not choices:
                break
            self._tried.update(identity_of(choice.rule.read, choice.arguments) for choice in choices)
            self._latest = []
            for choice, read in zip(choices, await reader(choices), strict=True):
                tally = self.lesson.tally(choice.rule)
                tally.attempts += 1
                if read is None or len(read.text) > min(room, _LONGEST_RESULT):
                    tally.failures += 1
                    tally.failed += 1
                    continue
                room -= len(read.text)
                reads.append(read)
                self._latest.append(ahead_call(read))
                self._count(choice.rule, self._latest[-1])
            self._known.add(self._latest)
        return reads

    def _choices(self) -> list[Choice]:
        """The best first."""
        best: dict[bytes, Choice] = {}
        for call in self._latest:
            for rule in self._evidence.rules_after(call):
                worth = self._worth(rule)
                for arguments in rule.arguments_after(call, self._known.calls) if worth > 0 else ():
                    identity = identity_of(rule.read, arguments)
                    is_new = identity not in self._known.fresh and identity not in self._tried
                    if is_new and (identity not in best or worth > best[identity].worth):
                        best[identity] = Choice(worth, rule, arguments)
        return sorted(best.values(), key=lambda choice: -choice.worth)

    def _worth(self, rule: Rule) -> float:
        tally = self._evidence.rules[rule]
        use = self._evidence.tools.get(rule.read)
        if tally.asked < _FEWEST_HITS or not (use and use.results and self._situation.is_read(rule.read)):
            return 0
        if tally.failures > max(tally.attempts / 2, _FAILURES_BORNE):  # it is slow, refused or not heeded
            return 0
        return self._saving(rule, _at_least(tally), use.tokens / use.results)

    def _saving(self, rule: Rule, rate: float, tokens: float) -> float:
        """A read that the model would have asked for is charged only for coming sooner."""
        tally = self._evidence.rules[rule]
        spared = tally.spared * self._cost_of_a_call
        carried = tally.early * tokens * self._situation.costs.cache_read
        return rate * (spared - carried) / tally.asked - (1 - rate) * self._cost_of_a_miss(rule, tokens)

    def _cost_of_a_miss(self, rule: Rule, tokens: float) -> float:
        price = self._situation.price_of(rule.read)
        if price and not self._situation.costs.are_dollars:
            return math.inf
        return price + tokens * self._cost_of_a_token

    def _count(self, rule: Rule, call: Call) -> None:
        known = self._evidence.rules[rule]
        rate = rate_of(known)
        tokens = tokens_of(call)
        use = self.lesson.use(call.name)
        use.results += 1
        use.tokens += tokens
        tally = self.lesson.tally(rule)
        tally.made += 1
        tally.hits += rate
        tally.wasted_tokens += (1 - rate) * tokens
        tally.saved_calls += rate * known.spared / known.asked
        if self._situation.costs.are_dollars:
            tally.saved_dollars += self._saving(rule, rate, tokens)


def rate_of(tally: Tally) -> float:
    return tally.asked / max(tally.trials, tally.asked, 1)


def _at_least(tally: Tally) -> float:
    """The lower end of Wilson's interval. A rule that is in doubt is not used, and so gathers more trials."""
    rate = rate_of(tally)
    trials = max(tally.trials, tally.asked)
    pull = _DOUBT**2 / trials
    spread = math.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
    return (rate + pull / 2 - spread) / (1 + pull)
