"""Skills in the Agent Skills format: a folder with a `SKILL.md`, and any files that it refers to."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import msgspec

__all__ = ["Skill", "Skills"]


class Skill(msgspec.Struct, frozen=True):
    """`text` is what follows the frontmatter of the file at `path`. `digest` changes when the other three do."""

    name: str
    description: str
    text: str
    path: Path
    digest: str


class Skills(Protocol):
    async def all(self) -> Mapping[str, Skill]:
        """By name, as the files are now. It is the same object while no skill changes."""
