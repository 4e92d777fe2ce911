"""A report as text for a person, and as JUnit's XML for a build server."""

import re
from collections import Counter
from collections.abc import Iterator
from xml.etree import ElementTree

from ._report import Comparison, Report, Result

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_FIGURES = {"passed": "{:.0%}", "tokens": "{:,.0f}", "cost": "${:.4f}", "seconds": "{:.2f}"}


def _reasons(result: Result) -> list[str]:
    counts = Counter(reason for run in result.runs for reason in dict.fromkeys([run.error, *run.failures]) if reason)
    several = len(result.runs) > 1
    return [f"{reason} ({count} of {len(result.runs)} runs)" if several else reason for reason, count in counts.items()]


def as_lines(report: Report) -> Iterator[str]:
    for result in (result for result in report.cases if not result.passed):
        yield f"FAILED {result.name}"
        yield from (f"  {reason}" for reason in _reasons(result))
    yield f"{report.passed} of {report.total} cases passed" + (
        f" all {report.repeat} runs" if report.repeat > 1 else ""
    )
    if report.repeat > 1:
        yield ", ".join(f"pass^{k} {share:.0%}" for k, share in report.pass_k.items() if k <= 4 or k == report.repeat)
    cost = f"${report.cost:.4f}" + (f" (no price for {', '.join(report.unpriced)})" if report.unpriced else "")
    yield f"{report.tokens:,} tokens, {cost}, {report.seconds:.1f} s"
    if report.judge_tokens:
        yield f"the judge took {report.judge_tokens:,} tokens more, ${report.judge_cost:.4f}"
    if report.scripted:
        yield "The model is scripted, and its tokens are bytes over four."
    if report.comparison:
        yield from _compared(report.comparison)


def _compared(comparison: Comparison) -> Iterator[str]:
    yield f"\nAgainst the earlier run, as means over {comparison.cases} cases:"
    for name, change in comparison.figures.items():
        figures = f"{_FIGURES[name].format(change.before)} -> {_FIGURES[name].format(change.now)}"
        chance = f" (p = {change.chance:.2g})" if change.chance else " (p < 0.0001)"
        yield f"  {name:8} {figures:20} {change.verdict}{'' if change.verdict == 'the same' else chance}"
    for word, moved in (("broke", comparison.worse), ("gained", comparison.better)):
        for case in moved:
            yield "  {}: {} ({} of {} -> {} of {})".format(word, case.name, *case.before, *case.now)
    if comparison.added or comparison.removed:
        yield f"  not compared: {len(comparison.added)} new cases, and {len(comparison.removed)} that did not run"


def as_junit(report: Report, suite_name: str) -> bytes:
    def add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: object) -> ElementTree.Element:
        legal = {name: _NOT_XML.sub("\ufffd", str(value)) for name, value in attributes.items()}
        element = ElementTree.SubElement(parent, tag, legal)
        element.text = _NOT_XML.sub("\ufffd", text)
        return element

    root = ElementTree.Element("testsuites")
    suite = add(root, "testsuite", name=suite_name, tests=report.total, time=report.seconds)
    for result in report.cases:
        seconds = round(sum(run.seconds for run in result.runs), 3)
        case = add(suite, "testcase", classname=suite_name, name=result.name, time=seconds)
        reasons = _reasons(result)
        if reasons:
            kind = "failure" if any(run.failures for run in result.runs) else "error"
            add(case, kind, "\n".join(reasons), message=reasons[0])
    suite.attrib |= {f"{kind}s": str(len(suite.findall(f"*/{kind}"))) for kind in ("failure", "error")}
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))
