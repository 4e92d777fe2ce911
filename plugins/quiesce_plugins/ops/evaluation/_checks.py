"""Each way in which a run falls short of what its case expects, in words."""

import inspect
import re
import unicodedata
from collections.abc import Iterator, Mapping

from msgspec import UNSET

from quiesce import suggest
from quiesce.contracts.evaluation import Made, Run, Score, Scorer
from quiesce.shared.cases import MEANS

from ._cases import Checks, Wanted
from ._matching import brief, difference, in_order, pair
from ._tools import Tools


def failures(checks: Checks, run: Run, tools: Tools) -> Iterator[str]:
    yield from _expected_calls(checks, run.calls, tools)
    for call in run.calls:  # an attempt counts, even if a guard refused it
        if any(tools.fits(wanted, call) for wanted in checks.forbidden_calls):
            yield f"it called {_written(call)}, which is forbidden"
    yield from _text(checks, run.text)
    found = [] if checks.output is UNSET else [difference(checks.output, run.output, "output")]
    found += [difference(value, run.state.get(key), f'the key "{key}"') for key, value in checks.state.items()]
    yield from filter(None, found)


def _written(call: Made | Wanted) -> str:
    return f"{call.name}({brief(call.arguments) if call.arguments else ''})"


def _expected_calls(checks: Checks, calls: list[Made], tools: Tools) -> Iterator[str]:
    expected = checks.expected_calls
    options = [[at for at, call in enumerate(calls) if not call.refused and tools.fits(e, call)] for e in expected]
    # Of a call that failed and the same one made again, the second is the one that was meant.
    paired = pair([sorted(fitting, key=lambda at: calls[at].failed) for fitting in options])
    others = [call for at, call in enumerate(calls) if at not in paired.values()]
    for wanted in (wanted for at, wanted in enumerate(expected) if at not in paired):
        near = [call for call in others if tools.names(wanted.name, call)]
        if near:
            others.remove(near[-1])
            yield f"it called {near[-1].name}, but {near[-1].refused or tools.difference(wanted, near[-1])}"
        elif tools.knows(wanted.name):
            yield f"it did not call {_written(wanted)}"
        else:
            yield f"it did not call {wanted.name}, which is no tool here.{suggest(wanted.name, tools.offered)}"
    if checks.ordered and len(paired) == len(expected) and not in_order(options):
        yield f"it made the calls in another order: {', '.join(calls[at].name for at in sorted(paired.values()))}"
    extra = checks.extra or ("none" if checks.calls == [] else "any")
    for call in (call for call in others if call.name not in MEANS):
        if extra == "none" or (extra == "reads" and call.effect and not call.failed):
            yield f"it also called {_written(call)}"


def _text(checks: Checks, text: str) -> Iterator[str]:
    def each(phrases: str | list[str]) -> list[str]:
        return [phrases] if isinstance(phrases, str) else phrases

    def has(phrase: str) -> bool:
        return _plain(phrase) in _plain(text)

    problems = [f"lacks {brief(phrase)}" for phrase in each(checks.contains) if not has(phrase)]
    problems += [f"has {brief(phrase)}" for phrase in each(checks.omits) if has(phrase)]
    if checks.text is not None and text.strip() != checks.text.strip():
        problems.append(f"is not {brief(checks.text)}")
    if checks.matches is not None and not re.search(checks.matches, text):
        problems.append(f"does not match {checks.matches}")
    if problems:
        yield f"the answer {' and '.join(problems)}: {brief(text)}"


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


async def scored(checks: Checks, run: Run, scorers: Mapping[str, Scorer]) -> list[str]:
    found = []
    for name, settings in checks.scorers.items():
        try:
            answer = scorers[name].score(run, settings)
            score = await answer if inspect.isawaitable(answer) else answer
        except Exception as error:
            score = Score(False, f"it raised {error!r}")
        if not isinstance(score, Score):
            score = Score(False, f"it must return a Score, and returned {score!r:.80}")
        if not score.passed:
            found.append(f'the scorer "{name}" failed it' + (score.reason and f": {score.reason}"))
    return found
