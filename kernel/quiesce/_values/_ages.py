"""How an age is written."""

import re

from ._errors import InvalidInput

_UNITS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 7 * 86400}
_SHORT = {"": "seconds", "secs": "seconds", "mins": "minutes", "hr": "hours", "hrs": "hours"}


def seconds_in(age: float | str) -> float:
    """An age in seconds, or as text such as "90s", "15m", "12h", "30d" or "2 weeks"."""
    text = f"{age:f}" if isinstance(age, float) else str(age).strip()
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", text)
    if found:
        number, written_unit = found.groups()
        for unit, seconds in _UNITS.items():
            if unit.startswith(_SHORT.get(written_unit, written_unit)):
                return float(number) * seconds
    raise InvalidInput(f'{age!r:.80} is not an age: write seconds, or such as "90s", "15m", "12h", "30d" or "2w"')
