"""Which triggers must pass through the gate of those with a rule, since they may name the same session."""

from collections.abc import Iterable

from ._entry import Entry


def ordered_with_rules(entries: Iterable[Entry]) -> list[Entry]:
    named = [entry for entry in entries if entry.session]
    found = [entry for entry in named if entry.rule]
    for entry in found:  # grows while it is read
        found += [other for other in named if other not in found and may_meet(entry.session or "", other.session or "")]
    return found


def may_meet(template: str, other: str) -> bool:
    """Whether two templates could give one name, by the text before their first field and after their last."""
    if "{" not in template and "{" not in other:
        return template == other
    starts = sorted((each.partition("{")[0] for each in (template, other)), key=len)
    ends = sorted((each.rpartition("}")[2] for each in (template, other)), key=len)
    return starts[1].startswith(starts[0]) and ends[1].endswith(ends[0])
