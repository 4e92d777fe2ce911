"""Skills in the Agent Skills format: a folder with a `SKILL.md`, and any files that it refers to."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import msgspec

__all__ = ["Problem", "Skill", "Skills"]


class Skill(msgspec.Struct, frozen=True):
    """`text` is what follows the frontmatter of the file at `path`. `digest` changes when the other three do."""

    name: str
    description: str
    text: str
    path: Path
    digest: str


class Problem(msgspec.Struct, frozen=True):
    path: Path
    message: str
    loaded: bool  # whether the skill can be used all the same


class Skills(Protocol):
    """Both follow the files as they change."""

    async def all(self) -> Mapping[str, Skill]:
        """By name. It is the same object while no skill changes."""

    async def problems(self) -> Sequence[Problem]: ...
