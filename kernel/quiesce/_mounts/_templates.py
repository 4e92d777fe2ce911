"""Checking templates against the type of the events that they will read, before a generation is published."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from .._values._errors import InvalidInput
from .._values._event import matches
from .._values._subject import check_templates
from .._values._trigger import Trigger
from ._mount import Mount
from ._tool import Handler


@dataclass(frozen=True)
class Templates:
    """Mount one for the templates that a plugin renders itself. A worker then refuses to load if one cannot fit.

    They are those of `trigger`, which need not be mounted, and `more`. `where` begins the error.
    """

    name: str
    trigger: Trigger
    more: Sequence[str] = ()
    where: str = ""


def check_mounted_templates(mounts: Collection[Mount]) -> None:
    handlers = {mount.name: mount.service for mount in mounts if isinstance(mount.service, Handler)}
    subjects = [each for handler in handlers.values() for each in handler.subjects.items()]
    checks = [mount.service for mount in mounts if isinstance(mount.service, Templates)]
    checks += [Templates(mount.name, mount.service) for mount in mounts if isinstance(mount.service, Trigger)]
    for check in checks:
        handler = handlers.get(check.trigger.handler)
        if handler and handler.data_type is not Any:
            _check_against_any([handler.data_type], check)
        else:
            _check_against_any([kind for pattern, kind in subjects if _covers(pattern, check.trigger.subject)], check)


def _covers(pattern: str, other: str) -> bool:
    """Whether each subject that `other` matches is matched by `pattern` too."""
    return matches(pattern, other) and (pattern.endswith(">") or not other.endswith(">"))


def _check_against_any(kinds: list[Any], check: Templates) -> None:
    """A filter may let only one of them through."""
    problems = []
    for kind in kinds:
        try:
            check_templates(check.trigger, kind, *check.more)
        except InvalidInput as error:
            problems.append(error)
        else:
            return
    if problems:
        raise InvalidInput(f"{check.where} {problems[0]}".lstrip())
