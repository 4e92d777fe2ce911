"""Names that Python and every provider accept."""

import hashlib
import keyword
import re
from collections import Counter
from collections.abc import Collection, Iterable

_LONGEST = 64
FOR_PROVIDERS = re.compile(rf"[A-Za-z0-9_-]{{1,{_LONGEST}}}")


def aliases(names: Iterable[str], reserved: Collection[str] = ()) -> dict[str, str]:
    """An identifier for each name. One that is already valid keeps it; others get a digest only if they would clash."""
    plain = {name: _identifier(name, reserved) for name in names}
    uses = Counter(plain.values())
    return {
        name: alias
        if len(alias) <= _LONGEST and (alias == name or uses[alias] == 1)
        else f"{alias[: _LONGEST - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        for name, alias in plain.items()
    }


def _identifier(name: str, reserved: Collection[str]) -> str:
    alias = re.sub(r"[^A-Za-z0-9_]", "_", name)
    alias = alias if alias[:1].isalpha() else f"x{alias}"
    return f"{alias}_" if keyword.iskeyword(alias) or alias in reserved else alias
