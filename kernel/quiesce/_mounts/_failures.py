"""What a tool's exception means: a failure that is certain, or an effect in doubt. And whether to try again."""

import re

from .._values._errors import (
    CallError,
    InvalidInput,
    OutcomeUnknown,
    Permanent,
    describe,
    leaves,
    storable,
    worth_retrying,
)
from ._hooks import Hooks
from ._tool import Tool

_USUAL_RETRIES = 2
_PASSING = re.compile(r"Timeout|Connect|Transport")  # each HTTP client has such classes of its own


def is_certain(error: BaseException) -> bool:
    """Whether the tool has said that it failed. Any other exception may have come after its effect."""
    return all(
        isinstance(each, (CallError, Permanent)) and not (isinstance(each, InvalidInput) or _is_unknown(each))
        for each in leaves(error)
    )


def retries_after(tool: Tool, error: BaseException) -> int:
    """How many more tries a tool that is safe to repeat gets, when it fails in this way."""
    if any(isinstance(each, Permanent) for each in leaves(error)):
        return 0
    if tool.retries is not None:
        return tool.retries
    if tool.effect == "idempotent":
        return _USUAL_RETRIES
    is_passing = all(_PASSING.search(" ".join(kind.__name__ for kind in type(each).__mro__)) for each in leaves(error))
    return _USUAL_RETRIES if is_passing else 0


async def in_doubt(hooks: Hooks, tool: Tool, error: BaseException) -> OutcomeUnknown:
    if isinstance(error, CallError) and _is_unknown(error):
        doubt = OutcomeUnknown(str(error))
    else:
        shown = await hooks.run_show_error(error, describe(error))
        doubt = outcome_unknown(tool.name, f"did not finish ({shown})")
    doubt.retry = tool.effect == "idempotent" and not isinstance(error, Permanent)  # its turn would keep the key
    return doubt


def outcome_unknown(name: str, what: str) -> OutcomeUnknown:
    return OutcomeUnknown(f'"{name}" {what}, outcome unknown: it may have happened, or may still happen')


def as_call_error(error: BaseException, may_retry: bool) -> CallError:
    first = next(leaves(error))
    code = storable(str(first.code)) if isinstance(first, CallError) else None
    failure = CallError(describe(error), code=code, retry=may_retry and worth_retrying(error))
    failure.__cause__ = error
    return failure


def _is_unknown(error: BaseException) -> bool:
    return isinstance(error, CallError) and error.code == OutcomeUnknown.code
