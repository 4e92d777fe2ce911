"""An `[isolated.NAME]` table."""

from typing import Annotated

import msgspec


class Settings(msgspec.Struct, frozen=True):
    plugin: str
    requires: list[str] | None = None
    env: list[str] = []
    memory_mb: Annotated[int, msgspec.Meta(ge=32)] | None = None
    cpus: Annotated[float, msgspec.Meta(ge=0.01)] | None = None

    def __post_init__(self) -> None:
        for name in self.env:
            if not name.isidentifier():
                raise ValueError('"env" lists the names of variables or secrets, and not their values')
        for requirement in self.requires or ():
            if not requirement.strip() or requirement.lstrip().startswith("-"):
                raise ValueError('"requires" lists packages, such as "pydantic<2" or "./weather", and no options')
