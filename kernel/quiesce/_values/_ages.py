"""How an age is written."""

import re

from ._errors import InvalidInput

_UNITS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 7 * 86400}
_SHORT = {"": "seconds", "secs": "seconds", "mins": "minutes", "hr": "hours", "hrs": "hours"}


def seconds_in(age: float | str) -> float:
    """An age in seconds, or as text such as "90s", "15m", "12h", "30d" or "2 weeks"."""
    if found := re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", f"{age:f}" if isinstance(age, float) else str(age).strip()):
        for unit, seconds in _UNITS.items():
            if unit.startswith(_SHORT.get(found[2], found[2])):
                return float(found[1]) * seconds
    raise InvalidInput(f'{age!r:.80} is not an age: write seconds, or such as "90s", "15m", "12h", "30d" or "2w"')
