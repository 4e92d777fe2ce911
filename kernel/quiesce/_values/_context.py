"""The context that a sender gives its message."""

from collections.abc import Mapping
from typing import Any

from . import _json
from ._errors import InvalidInput

# A turn sets these for its calls and children, and guards trust them. They are refused here, and not by the plugins
# that use them, since a sender may have loaded none.
RESERVED = ("agent", "for_model", "handed", "lineage", "origin", "program_depth", "tool_call", "tools")
_LARGEST = 64 << 10  # every child and every remote call carries a copy


def check_context(context: Mapping[str, Any]) -> dict[str, Any]:
    copied = _json.copy_object(dict(context) if isinstance(context, Mapping) else context, "the context")
    if taken := [key for key in RESERVED if key in copied]:
        raise InvalidInput(f'the context cannot set "{taken[0]}", which only a turn may: choose another key')
    if (size := len(_json.dumps(copied))) > _LARGEST:
        raise InvalidInput(f"the context takes {size:,} bytes; the limit is {_LARGEST >> 10} KiB")
    return copied
