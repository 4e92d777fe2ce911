"""An exception on its way to another process, where it must mean the same: certain or not, and worth a retry."""

import functools
import sys
from typing import Any

import msgspec

from .._values._errors import RAISED_AT, CallError, Conflict, QuiesceError, detail_of, leaves, raised_at, storable


class Fault(msgspec.Struct):
    classes: list[tuple[str, str]]  # by module and name, from its own up
    message: str
    fields: dict[str, Any]


def pack_error(error: BaseException) -> list[Fault]:
    """JSON data from which `unpack_error` makes a like exception."""
    return [_pack(leaf) for leaf in leaves(error)]


def unpack_error(packed: Any) -> Exception:
    """It is an instance of the same built-in and quiesce classes. Of other classes it has only the names."""
    errors = [_unpack(fault) for fault in msgspec.convert(packed, list[Fault], from_attributes=True)]
    return errors[0] if len(errors) == 1 else ExceptionGroup("several errors", errors)


def _pack(error: BaseException) -> Fault:
    fields: dict[str, Any] = {
        name: storable(value) if isinstance(value, str) else value
        for name, value in vars(error).items()
        if isinstance(error, QuiesceError) and isinstance(value, (str, int, float))
    }
    fields[RAISED_AT] = raised_at(error)
    if isinstance(error, CallError):
        fields |= {"code": str(error.code), "retry": bool(error.retry), "detail": detail_of(error)}
        fields["data"] = _plain(error.data)
    try:
        message = storable(str(error))
    except Exception:
        message = "(its __str__ failed)"
    classes = [(kind.__module__, kind.__name__) for kind in type(error).__mro__ if issubclass(kind, BaseException)]
    return Fault(classes, message, fields)


def _plain(data: object) -> Any:
    try:
        return msgspec.json.decode(msgspec.json.encode(data))
    except (TypeError, ValueError, RecursionError):
        return None


def _unpack(fault: Fault) -> Exception:
    kind = _class_like(tuple(fault.classes))
    error = kind.__new__(kind)
    error.args = (fault.message,)
    vars(error).update(fault.fields)
    return error


@functools.lru_cache(256)
def _class_like(classes: tuple[tuple[str, str], ...]) -> type[Exception]:
    known = next((at for at, each in enumerate(classes) if _known_class(*each)), len(classes))
    kind = _known_class(*classes[known]) if known < len(classes) else None
    made: type[Exception] = kind or Exception
    for _, name in reversed(classes[: max(known, 1)]):
        made = type(name, (made,), {"__str__": lambda self: self.args[0]})
    return made


def _known_class(module: str, name: str) -> type[Exception] | None:
    """Never one of those by which the kernel stops an attempt."""
    kind = getattr(sys.modules.get(module), name, None)
    if not isinstance(kind, type) or not issubclass(kind, Exception) or issubclass(kind, Conflict):
        return None
    is_ours = module.startswith("quiesce.") and issubclass(kind, QuiesceError)
    return kind if is_ours or module == "builtins" else None
