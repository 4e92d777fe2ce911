"""Finding skills, and following their files. They are looked at when they are asked for, so nothing polls."""

import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import anyio
import anyio.to_thread
import msgspec

from quiesce import InvalidInput
from quiesce.contracts.skills import Skill
from quiesce.shared.text_files import read_text, walk

LARGEST = 4 << 20
_REST = 30  # times as long as a look took, before the next: a large tree costs a thirtieth of the time at most

_Stamp = tuple[int, ...]


class Problem(msgspec.Struct, frozen=True):
    path: Path
    message: str
    loaded: bool  # whether the skill can be used all the same


class Folders:
    def __init__(self, configured: list[Path], conventional: Path) -> None:
        self._configured = configured
        self._conventional = conventional
        self._files: dict[str, tuple[_Stamp, Skill | None, list[Problem]]] = {}
        self._skills: Mapping[str, Skill] = {}
        self._problems: list[Problem] = []
        self._fresh_until = 0.0
        self._lock = anyio.Lock(fast_acquire=True)

    async def all(self) -> Mapping[str, Skill]:
        before = self._problems
        await self._refresh()
        for problem in set(self._problems) - set(before) if self._problems is not before else ():
            logging.getLogger("quiesce").warning("%s: %s", problem.path, problem.message)
        return self._skills

    async def problems(self) -> Sequence[Problem]:
        await self._refresh()
        return self._problems

    async def _refresh(self) -> None:
        if self._configured or self._files or os.access(self._conventional, os.F_OK):
            async with self._lock:
                if time.monotonic() >= self._fresh_until:
                    await anyio.to_thread.run_sync(self._look)

    def _look(self) -> None:
        began = time.thread_time()
        problems = list[Problem]()
        stamps = dict(self._find(problems))
        self._fresh_until = time.monotonic() + (time.thread_time() - began) * _REST
        known = self._files
        self._files = {
            file: known[file] if file in known and known[file][0] == stamp else (stamp, *_load(Path(file)))
            for file, stamp in stamps.items()
        }
        skills: dict[str, Skill] = {}
        for _, skill, own in self._files.values():
            problems += own
            if skill and (first := skills.get(skill.name)):
                skill = msgspec.structs.replace(skill, name=_other_name(skill, skills))
                message = f'the name "{first.name}" is a duplicate of that in {first.path}, so this is "{skill.name}"'
                problems.append(Problem(skill.path, message, True))
            if skill:
                skills[skill.name] = skill
        self._problems = self._problems if problems == self._problems else problems
        self._skills = self._skills if skills == self._skills else dict(sorted(skills.items()))

    def _find(self, problems: list[Problem]) -> Iterator[tuple[str, _Stamp]]:
        def failed(error: OSError) -> None:
            problems.append(Problem(Path(error.filename), f"it cannot be read: {error.strerror}", False))

        seen: set[tuple[int, int]] = set()
        for root in [*self._configured, *filter(Path.exists, [self._conventional])]:
            inside = (
                os.path.join(at, n) for at, _, names in walk(root, failed) for n in names if n.lower() == "skill.md"
            )
            for file in [str(root)] if root.is_file() else inside:
                try:
                    status = os.stat(file)
                except OSError as error:
                    failed(error)
                    continue
                identity = (status.st_dev, status.st_ino)
                if identity not in seen:  # paths may overlap
                    seen.add(identity)
                    yield file, (status.st_mtime_ns, status.st_ctime_ns, status.st_size)


def _load(path: Path) -> tuple[Skill | None, list[Problem]]:
    from ._parse import parse

    try:
        skill, warnings = parse(read_text(path, LARGEST), path)
    except InvalidInput as error:
        return None, [Problem(path, str(error), False)]
    return skill, [Problem(path, warning, True) for warning in warnings]


def _other_name(skill: Skill, taken: Mapping[str, Skill]) -> str:
    """The name behind the nearest folder that tells it apart."""
    names = (f"{folder.name}/{skill.name}" for folder in skill.path.parents if folder.name != skill.name)
    return next((name for name in names if name not in taken), str(skill.path))
