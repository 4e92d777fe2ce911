"""Exceptions on their way through a call. The framework gets its own kind, and the kernel the call's error."""

import re
import sys
from contextlib import suppress
from functools import reduce
from typing import Any

import msgspec

from quiesce import CallError, QuiesceError, Tool, Turn
from quiesce.contracts.names import STEP_KIND
from quiesce.shared.backends import NO_STATUS, meaning_of, status_of

from ._http_errors import StoredResponse, store

REFUSED = "refused"  # the code of an error that a tool wrote for the model, and gave no code
# How the Agents SDK tells of a reply that a limit has cut. Asked again, it would be paid for and cut again.
_CUT_SHORT = re.compile(r"response\.incomplete|finish_reason='length'")


class _Described(msgspec.Struct):
    module: str
    name: str
    text: str
    attributes: dict[str, Any]
    response: StoredResponse | None = None


def of_model(error: Exception) -> CallError:
    """The SDKs of providers give their errors a `status_code`, or in mid-stream a `code`."""
    told = _as_told(error)
    status = getattr(error, "status_code", None)
    named = getattr(error, "code", None) or getattr(error, "provider_error_code", None) or ""
    if isinstance(error, NotImplementedError) or _CUT_SHORT.search(told):
        status = NO_STATUS
    elif not isinstance(status, int) or status == 200:
        status = status_of(str(named or getattr(error, "type", None) or ""))
    code, retry = meaning_of(status, f"{told} {named}")
    return CallError(told, code=code, retry=retry)


class Failures:
    def __init__(self) -> None:
        self._given: list[tuple[BaseException, CallError]] = []

    async def for_framework(self, turn: Turn, error: CallError, raised: Exception | None) -> BaseException:
        """`raised` is what the call raised in this attempt. The framework may catch it, and go on to an effect. So it
        is described in the journal, and the next attempt gets one that is caught in the same way."""
        is_whole = raised is not None and is_told_by(raised, error)  # a hook may have hidden it, or a secret in it

        async def as_given(turn: Turn, args: Any) -> _Described | None:
            # After a crash that came before this step was saved, only the failed call's own entry describes it.
            data = error.data if raised is None else describe(raised)
            if data is None:
                return None
            described = msgspec.convert(data, _Described)
            if str(error) != _told(described.name.rpartition(".")[2], described.text):
                described.text = str(error)
            return described

        tool = Tool("exception:describe", as_given, effect="none", kind=STEP_KIND)
        described = await turn.invoke(tool, {"error": str(error)})
        given = raised if raised is not None and is_whole else _like(described) or error
        if raised is not None and given is not error:  # only its text is hidden, which a framework shows to its model
            vars(given).update(vars(raised))
        self._given.append((given, error))
        return given

    def behind(self, escaped: BaseException) -> CallError | None:
        """The failed call that an exception came from, however the framework has wrapped it."""
        causes = [escaped]
        for cause in causes:  # grows while it is read
            inner = cause.exceptions if isinstance(cause, BaseExceptionGroup) else [cause.__cause__]
            causes += [each for each in inner if each is not None and each not in causes]
        return next((error for given, error in reversed(self._given) if any(given is each for each in causes)), None)


def is_told_by(raised: BaseException, error: CallError) -> bool:
    return str(error) == _as_told(raised)


def _as_told(error: BaseException) -> str:
    return _told(type(error).__name__, str(error))


def _told(kind: str, text: str) -> str:
    return f"{kind}: {text}".removesuffix(": ")


def describe(raised: Exception) -> Any:
    """As JSON, from which one like it can be made."""
    if isinstance(raised, QuiesceError):
        return None
    attributes = {}
    for name, value in vars(raised).items():
        with suppress(TypeError, ValueError):
            if msgspec.json.decode(msgspec.json.encode(value)) == value:
                attributes[name] = value
    kind = type(raised)
    return msgspec.to_builtins(_Described(kind.__module__, kind.__qualname__, str(raised), attributes, store(raised)))


def _like(data: Any) -> Exception | None:
    """Nothing is imported for it, and no constructor of the original is run."""
    with suppress(AttributeError, KeyError, TypeError, msgspec.ValidationError):
        old = msgspec.convert(data, _Described)
        kind: Any = reduce(getattr, old.name.split("."), sys.modules[old.module])
        if issubclass(kind, Exception):
            members = {"__init__": Exception.__init__, "__str__": lambda _: old.text, "__repr__": Exception.__repr__}
            made: Exception = type(kind.__name__, (kind,), members)(old.text)
            vars(made).update(old.attributes)
            if old.response:
                old.response.restore(made)
            return made
    return None
