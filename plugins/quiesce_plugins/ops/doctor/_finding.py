"""What one check found."""

from typing import Literal

import msgspec


class Finding(msgspec.Struct):
    check: str
    status: Literal["ok", "warning", "problem"]
    detail: str
    fix: str | None = None
