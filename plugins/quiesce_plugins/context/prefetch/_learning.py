"""Counting, in a turn that has ended, how often each rule would have been right."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from quiesce.contracts.messages import Message
from quiesce.shared.transcripts import BYTES_A_TOKEN

from ._calls import Call, IsRead, Known, Round, identity_of, rounds_in
from ._evidence import Evidence
from ._rules import ANY_EFFECT, Rule, rules_that_explain

_LABEL = 24  # characters, that come before a result which is read ahead
_SIGN_OF_HEALTH = 0.1  # so that a rule whose reads failed is tried again, once the model has made enough of them


def tokens_of(call: Call) -> float:
    return (_LABEL + len(call.identity) + len(call.text.encode())) / BYTES_A_TOKEN


def lesson_of(
    evidence: Evidence, messages: Sequence[Message], start: int, is_read: IsRead, public: Callable[[str], str]
) -> Evidence:
    """What the messages from `start` on add to the evidence. The earlier ones were counted with their own turns.

    `public` gives the text, for a tool, whose words are nobody's data.
    """
    lesson = Evidence()
    replies = [at for at, message in enumerate(messages) if message.role == "assistant"]
    lesson.talk.replies = sum(at >= start for at in replies)
    lesson.talk.conversations = int(lesson.talk.replies == len(replies))
    rounds = [*rounds_in(messages, is_read)]
    _propose(evidence, rounds, start, public, lesson)
    rules = Evidence()
    rules.rules = evidence.rules | lesson.rules
    trials = _Trials(rules, [at for at in replies if not messages[at].calls])
    for round in rounds:
        trials.count(round, lesson if round.at >= start else Evidence())
    return lesson


def _propose(
    evidence: Evidence, rounds: list[Round], start: int, public: Callable[[str], str], lesson: Evidence
) -> None:
    known = Known()
    for round in rounds:
        for call in round.asked if round.at >= start else ():
            if not call.is_read or call.has_failed or call.identity in known.fresh:
                continue
            for rule in rules_that_explain(call, known.calls, public(call.name)):
                if rule not in evidence.rules:
                    lesson.tally(rule).trials = _chances_missed(evidence, rule)
        known.add(round.asked)
        known.add(round.ahead)


def _chances_missed(evidence: Evidence, rule: Rule) -> float:
    """A rule is first thought of when it is right. So it was wrong after each earlier call of that kind."""
    use = evidence.tools.get(rule.after)
    return use.calls if use else 0


class _Trials:
    def __init__(self, rules: Evidence, lasting_replies: list[int]) -> None:
        self._lasting_replies = lasting_replies
        self._rules = rules
        self._known = Known()
        self._called_for = defaultdict[bytes, dict[Rule, int]](dict)  # by read, since the last effect, and when

    def count(self, round: Round, lesson: Evidence) -> None:
        if self._known.is_repeat(round.asked):
            self._called_for.clear()
        for call in round.asked:
            self._count_asked(call, round, lesson)
        if not all(call.is_read for call in round.asked):
            self._called_for.clear()
            lesson.use(ANY_EFFECT).calls += 1
        self._known.add(round.asked)
        given_before = {*self._known.fresh}
        given_now = {call.identity for call in round.ahead}
        self._known.add(round.ahead)
        for call in [*round.asked, *round.ahead]:
            for rule in self._rules.rules_after(call):
                for arguments in rule.arguments_after(call, self._known.calls):
                    identity = identity_of(rule.read, arguments)
                    if identity in given_before or rule in self._called_for[identity]:
                        continue
                    self._called_for[identity][rule] = round.at
                    if identity not in given_now:
                        lesson.tally(rule).trials += 1

    def _replies_between(self, first: int, last: int) -> int:
        """Of those that make no call. The others ask for reads, and may well be spared too."""
        return sum(first < at < last for at in self._lasting_replies)

    def _count_asked(self, call: Call, round: Round, lesson: Evidence) -> None:
        use = lesson.use(call.name)
        use.calls += 1
        if not call.is_read or call.has_failed:
            return
        use.results += 1
        use.tokens += tokens_of(call)
        given = self._known.fresh.get(call.identity)
        for rule, at in self._called_for.pop(call.identity, {}).items():
            tally = lesson.tally(rule)
            if given and given.is_ahead:  # so it was of no use
                tally.asked_again += 1
                tally.trials += 1
                tally.failures += 1
            elif not given:
                tally.asked += 1
                tally.early += self._replies_between(at, round.at)
                tally.attempts += _SIGN_OF_HEALTH
                if all(each.is_read for each in round.asked):
                    tally.spared += 1 / len(round.asked)
