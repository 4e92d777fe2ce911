"""The context that a sender gives its message."""

from collections.abc import Mapping
from typing import Any

from . import _json
from ._errors import InvalidInput
from ._installed import entry_points

_LARGEST = 64 << 10  # every child and every remote call carries a copy


def _is_reserved(key: str) -> bool:
    """Whether only a turn may set a key, for its calls and children. Guards trust such keys.

    Plugins declare theirs as entry points and not in code, since a sender may have loaded no plugin.
    """
    return key == "origin" or key in entry_points("quiesce.reserved_context")


def check_context(context: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a sender's context. Raises `InvalidInput` if it sets a reserved key, or is too large."""
    if isinstance(context, Mapping):
        context = dict(context)
    copied = _json.copy_object(context, "the context")
    for key in copied:
        if _is_reserved(key):
            raise InvalidInput(f'the context cannot set "{key}", which only a turn may: choose another key')
    size = len(_json.dumps(copied))
    if size > _LARGEST:
        raise InvalidInput(f"the context takes {size:,} bytes; the limit is {_LARGEST >> 10} KiB")
    return copied
