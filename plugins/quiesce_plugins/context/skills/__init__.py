"""Skills: instructions in `SKILL.md` files, which an agent finds by searching and reads when it needs them."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

import anyio.to_thread
import msgspec

from quiesce import CallError, Config, InvalidInput, provide, settings, tool
from quiesce.contracts.search import Entry, Shelf, Source
from quiesce.contracts.skills import Skill, Skills
from quiesce.contracts.tools import Catalogue, Offer, Viewer
from quiesce.shared.text_files import read_text, walk

from ._folders import LARGEST, Folders

_LISTED = 100
_CACHED = 64


class _Section(msgspec.Struct):
    paths: list[Path] = []


@settings(top_level=True)
class Settings(msgspec.Struct):
    skills: _Section = msgspec.field(default_factory=_Section)


@provide
def skills(own: Settings, config: Config) -> Skills:
    return Folders(own.skills.paths, config.root / ".agents" / "skills")


class _SkillSource:
    kind = "skill"

    def __init__(self, skills: Skills, catalogue: Catalogue) -> None:
        self._skills = skills
        self._catalogue = catalogue
        self._by_offers: dict[int, tuple[Mapping[str, Offer], Shelf]] = {}
        self._shelved: Mapping[str, Skill] = {}
        self._shelf = Shelf("skills", [])

    async def shelves(self, viewer: Viewer) -> Sequence[Shelf]:
        skills = await self._skills.all()
        if skills is not self._shelved:
            entries = [Entry(s.name, f"{re.sub(r'[-_/]', ' ', s.name)}: {s.description}", s) for s in skills.values()]
            self._shelved = skills
            self._shelf = Shelf("skills", entries)
            self._by_offers.clear()
        if not skills:
            return [self._shelf]
        offers = self._catalogue.offers(viewer)
        if id(offers) not in self._by_offers:
            if len(self._by_offers) >= _CACHED:
                self._by_offers.clear()
            self._by_offers[id(offers)] = offers, self._without_compiled(offers)
        return [self._by_offers[id(offers)][1]]

    def _without_compiled(self, offers: Mapping[str, Offer]) -> Shelf:
        """A skill that has been compiled is found as its tool."""
        compiled = {offer.tool.meta.get("skill") for offer in offers.values()}
        left = [entry for entry in self._shelf.entries if entry.name not in compiled]
        return self._shelf if len(left) == len(self._shelf.entries) else Shelf("skills", left, partial=True)

    def page(self, entry: Entry, room: int) -> str:
        skill: Skill = entry.value
        whole = f"{skill.description}\n\n{skill.text}"
        if len(whole) <= room:
            return whole
        return f"{skill.description[: room - 100]}\n\n[Its instructions are long: get them with read_skill.]"


@provide
def skill_source(skills: Skills, catalogue: Catalogue) -> Source:
    return _SkillSource(skills, catalogue)


@tool(effect="none", meta={"local": True, "pinned": True, "source": "skill"})
async def read_skill(skills: Skills, name: str, file: str = "") -> str:
    """Read a skill's instructions, or a `file` that they refer to, by its path in the skill's folder."""
    skill = (await skills.all()).get(name)
    if not skill:
        raise CallError(f'there is no skill "{name}": find one with contextual_search', code="not_found", retry=False)
    return await anyio.to_thread.run_sync(_read, skill, file)


def _read(skill: Skill, file: str) -> str:
    folder = skill.path.parent.resolve()
    if not file:
        return skill.text + _listing(folder)
    path = Path(os.path.realpath(folder / file.replace("\\", "/").replace("\0", "")))
    if not _is_bundled(path, folder):
        raise InvalidInput(f'"{file}" is not one of the files of the skill "{skill.name}"')
    try:
        return read_text(path, LARGEST)
    except InvalidInput as error:
        raise InvalidInput(f'"{file}": {error}{_listing(folder)}') from None


def _is_bundled(path: Path, folder: Path) -> bool:
    """Hidden files are not, since a folder that is also a project keeps its secrets in them."""
    return path.is_relative_to(folder) and not any(part.startswith(".") for part in path.relative_to(folder).parts)


def _listing(folder: Path) -> str:
    paths = (Path(inner, name) for inner, _, names in walk(folder, lambda error: None) for name in names)
    files = (path for path in paths if path.name.lower() != "skill.md" and _is_bundled(path.resolve(), folder))
    names = [path.relative_to(folder).as_posix() for path in islice(files, _LISTED)]
    return f"\n\nFiles of this skill: {', '.join(names)}" if names else ""
