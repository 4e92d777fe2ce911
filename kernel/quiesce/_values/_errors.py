"""Every error that the kernel raises."""

import difflib
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

RAISED_AT = "_quiesce_raised_at"  # on an exception from another process: what `raised_at` gave there


class QuiesceError(Exception):
    """An error whose message is meant for a person, and needs no traceback."""


class Permanent(QuiesceError):
    """Raised in a turn, makes it a dead letter at once: another attempt would not help."""


class InvalidInput(Permanent, ValueError):
    """A value, name, template or config that the kernel refuses."""


class PluginError(QuiesceError):
    """A plugin could not be loaded, reloaded or unloaded."""


class LedgerError(QuiesceError):
    """The ledger could not be reached, read or written. A commit that raised it may still have landed."""


class Conflict(QuiesceError):
    """Something that a commit relied on has changed."""


class Stale(Conflict):
    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(f'"{names[0]}" changed')
        self.names = names


class Diverged(Permanent):
    """A turn that has performed effects can no longer follow its journal."""

    def __init__(self, cause: str, effects: Sequence[str]) -> None:
        super().__init__(f"{cause}. Effects already started: {', '.join(effects) or 'none'}")
        self.cause = cause
        self.effects = tuple(effects)


class CallError(QuiesceError):
    """A call failed. `retry` says whether a turn that lets it escape is worth another attempt."""

    code = "error"
    retry = True
    detail = ""  # the exception behind a call's failure, as the journal has it. Show it only to operators.
    data: object = None  # what the tool's `describe_error` made of that exception

    def __init__(self, message: str, *, code: str | None = None, retry: bool | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code
        if retry is not None:
            self.retry = retry


class Denied(CallError):
    """A hook refused a call or a turn."""

    code = "denied"
    retry = False


class OutcomeUnknown(CallError):
    """A "once" call was interrupted. It may have happened, and may still happen."""

    code = "outcome_unknown"
    retry = False


class Parked(Exception):
    """Every call of the turn has finished or is waiting."""


class Cancelled(Exception):
    """Someone cancelled the turn."""


class Interrupted(Exception):
    """The worker cannot go on. The turn is not at fault, and resumes from its journal."""


class Stalled(Interrupted):
    """The turn lets go of what it holds, and tries again later."""


class Fenced(Exception):
    """Another worker has written to the session."""


def leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from leaves(inner)
    else:
        yield error


def describe(error: BaseException) -> str:
    """Text that can always be stored, whatever the error holds."""
    return storable("; ".join(map(_describe_one, leaves(error))))


def storable(text: str) -> str:
    return text[:100_000].encode(errors="backslashreplace").decode()


def _describe_one(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = "(its __str__ failed)"
    if isinstance(error, QuiesceError):
        return text
    return f"{type(error).__name__}: {text}".removesuffix(": ")


def worth_retrying(error: BaseException) -> bool:
    for leaf in leaves(error):
        if isinstance(leaf, Permanent):
            return False
        if isinstance(leaf, CallError) and not leaf.retry:
            return False
    return True


def plugin_frames(error: BaseException) -> traceback.StackSummary:
    """The frames of a traceback that belong to neither the kernel nor Python itself."""
    frames = traceback.extract_tb(next(leaves(error)).__traceback__)
    return traceback.StackSummary.from_list([frame for frame in frames if _is_plugin_code(frame.filename)])


def is_quiesce_file(file: str) -> bool:
    """Whether a file is part of the package `quiesce`, whose frames are of no use to a plugin's author."""
    return any(file.startswith(f"{folder}/") for folder in sys.modules["quiesce"].__path__)


def _is_plugin_code(file: str) -> bool:
    if is_quiesce_file(file) or file.startswith("<"):
        return False
    return "site-packages" in file or not file.startswith(sysconfig.get_path("stdlib"))


def locate(error: BaseException) -> str:
    """Describe a plugin's bug with the line that raised it."""
    if isinstance(error, SyntaxError) and error.filename:
        return storable(f"{Path(error.filename).name}:{error.lineno}: {type(error).__name__}: {error.msg}")
    if not isinstance(error, QuiesceError):
        place = raised_at(error)
        if place:
            return storable(f"{place}: {describe(error)}")
    return describe(error)


def explain(error: BaseException) -> str:
    """As `locate`, with the exception behind it, which its caller may not have been told. For operators only."""
    return with_detail(locate(error), detail_of(error))


def detail_of(error: BaseException) -> str:
    """The unplanned exception that an error is or comes from, with its place. Empty if there is none."""
    details = []
    for leaf in leaves(error):
        if isinstance(leaf, CallError) and leaf.detail:
            details.append(leaf.detail)
        elif not isinstance(leaf, QuiesceError):
            details.append(locate(leaf))
        elif leaf.__cause__:
            details.append(detail_of(leaf.__cause__))
    return storable("; ".join(filter(None, details)))


def with_detail(text: str, detail: str) -> str:
    return text if detail in text else f"{text} ({detail})"


def raised_at(error: BaseException) -> str | None:
    """The file and line, of a plugin's own code where there is any, from which an error or its cause came."""
    while isinstance(error, QuiesceError) and error.__cause__:
        error = error.__cause__
    if hasattr(next(leaves(error)), RAISED_AT):
        return getattr(next(leaves(error)), RAISED_AT)  # type: ignore[no-any-return]
    frames = plugin_frames(error)
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    if own:
        return storable(f"{Path(own[-1].filename).name}:{own[-1].lineno}")
    return None


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing if no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    if not close:
        return ""
    return f' Did you mean "{close[0]}"?'
