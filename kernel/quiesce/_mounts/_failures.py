"""What a tool's exception means: a failure that is certain, or an effect in doubt. And whether to try again."""

import re

from .._values._errors import (
    CallError,
    Denied,
    InvalidInput,
    OutcomeUnknown,
    Permanent,
    describe,
    leaves,
    storable,
    worth_retrying,
)
from .._values._records import Effect
from ._tool import Tool

_USUAL_RETRIES = 2
_PASSING = re.compile(r"Timeout|Connect|Transport")  # each HTTP client has such classes of its own
TRANSIENT = "transient"  # the code by which another process says that its tool's exception is worth another try


class TookTooLong(CallError):
    code = "timeout"


def is_certain(error: BaseException) -> bool:
    """Whether a tool has said that it failed. Any other exception may have come after its effect."""
    return all(map(_is_certain, leaves(error)))


def _is_certain(error: BaseException) -> bool:
    if isinstance(error, Denied):
        return error.__cause__ is None  # or a hook has a bug, perhaps one that ran after the tool
    if isinstance(error, CallError):
        return error.code not in (OutcomeUnknown.code, TRANSIENT) and not isinstance(error, TookTooLong)
    return isinstance(error, Permanent) and not isinstance(error, InvalidInput)


def retries_after(tool: Tool, error: BaseException) -> int:
    """How many more tries a tool gets, when it fails in this way."""
    if tool.effect == "once" or any(isinstance(each, (Permanent, Denied)) for each in leaves(error)):
        return 0
    if tool.retries is not None:
        return tool.retries
    if tool.effect == "idempotent":
        return _USUAL_RETRIES
    if tool.kind == "tool" and all(map(_is_passing, leaves(error))):  # a plugin has its own policy for other kinds
        return _USUAL_RETRIES
    return 0


def _is_passing(error: BaseException) -> bool:
    if isinstance(error, CallError):
        return error.code in (TookTooLong.code, TRANSIENT)
    return any(_PASSING.search(kind.__name__) for kind in type(error).__mro__)


def as_call_error(error: BaseException, started: Effect, *, in_doubt: bool = False) -> CallError:
    """`started` is the effect that the call has begun. `in_doubt` says that it may have acted in any case."""
    first = next(leaves(error))
    code = storable(str(first.code)) if isinstance(first, CallError) else None
    if in_doubt or (started != "none" and not is_certain(error)) or any(map(_is_unknown, leaves(error))):
        code = OutcomeUnknown.code
    elif code == TRANSIENT:
        code = None
    # A turn's retry repeats an "idempotent" call under the same key, so that is safe even in doubt.
    retry = started != "once" and worth_retrying(error)
    failure = CallError(describe(error), code=code, retry=retry)
    failure.__cause__ = error
    return failure


def _is_unknown(error: BaseException) -> bool:
    return isinstance(error, CallError) and error.code == OutcomeUnknown.code


def message_for(failure: CallError, shown: str) -> str:
    """To tell a caller only that a call in doubt has failed would invite a second one."""
    if failure.code != OutcomeUnknown.code or "outcome unknown" in shown:
        return shown
    return f"{shown.removesuffix('.')}, outcome unknown: it may have happened, or may still happen"
