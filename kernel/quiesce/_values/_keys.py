"""Text as part of a key. All that belongs to one scope is under `scopes/SCOPE/`."""

import hashlib
import re

_UNSAFE = r"[%/\x00-\x1f\x7f\ud800-\udfff]"
_LONGEST = 160  # so that a scope, a name and a key together fit in one of the ledger's keys
_ROW = re.compile(r"((?:scopes/[^/]+/)?stores/[^/+]+)/[^/]+")


def segment(text: str) -> str:
    """Any text as one part of a key. Different texts give different parts, since escaping never writes "%-"."""
    escaped = re.sub(_UNSAFE, lambda found: "".join(f"%{byte:02X}" for byte in _utf8(found[0])), text)
    if 0 < len(escaped) <= _LONGEST:
        return escaped
    return f"%-{hashlib.sha256(_utf8(text)).hexdigest()}"


def scope_prefix(scope: str | None) -> str:
    """What a scope's keys start with, so that an erasure finds them. It is empty if there is no scope."""
    return "" if scope is None else f"scopes/{segment(scope)}/"


def endings_of(session: str, scope: str | None) -> str:
    """Where the children of `turn.run` leave their endings. Those that no turn has read go with the session."""
    return f"{scope_prefix(scope)}endings/{segment(session)}"


def index_key(key: str) -> str | None:
    """If this is a row, `stores/NAME/KEY`, the key `stores/NAME+`, which vouches for the indexes of its collection.

    A write from outside any turn passes no hook, so it deletes that key in the same commit.
    """
    row = _ROW.fullmatch(key)
    if row is None:
        return None
    return row[1] + "+"


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
