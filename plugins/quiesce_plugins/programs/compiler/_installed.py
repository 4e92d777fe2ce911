"""Compiled skills as tools: mounted on every worker while they are true to their skill and their tools."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import msgspec

from quiesce import CallError, Generation, Kernel, Plugin, Turn, TurnRecord
from quiesce.contracts.compiler import Recurrence
from quiesce.contracts.keys import segment
from quiesce.contracts.names import COMPILED
from quiesce.contracts.programs import Programs
from quiesce.contracts.skills import Skills
from quiesce.contracts.tools import Catalogue, Schemas, View
from quiesce.shared.mirror import Mirror, poll
from quiesce.shared.transcripts import transcripts_of

from . import _folder
from ._folder import FORMAT, Compiled, contract

_COLLECTION = "compiler/installed"
_CHANGES = "compiler/changed"
_logger = logging.getLogger("quiesce")


def install(turn: Turn, compiled: Compiled) -> None:
    turn.state.put(f"{_COLLECTION}/{segment(compiled.provenance.tool)}", Compiled(compiled.code, compiled.provenance))
    turn.state.put(_CHANGES, turn.id)


async def uninstall(kernel: Kernel, tool: str) -> bool:
    found = await kernel.get(key := f"{_COLLECTION}/{segment(tool)}") is not None
    await kernel.delete(key)
    await kernel.put(_CHANGES, kernel.clock())
    return found


class Installed:
    def __init__(
        self, plugin: Plugin, kernel: Kernel, programs: Programs, catalogue: Catalogue, schemas: Schemas, skills: Skills
    ) -> None:
        self._plugin = plugin
        self._kernel = kernel
        self._programs = programs
        self._catalogue = catalogue
        self._schemas = schemas
        self._skills = skills
        self._mirror = Mirror(kernel, _COLLECTION, _CHANGES)
        self._stored: list[Compiled] = []
        self._folders: list[Compiled] = []
        self._mounted: dict[str, tuple[Compiled, Callable[[], None]]] = {}
        self._stale: dict[str, str] = {}
        self._lock = anyio.Lock()

    def all(self) -> dict[str, Compiled]:
        return {compiled.provenance.tool: compiled for compiled in (*self._stored, *self._folders)}

    def recurring(self, turns: Sequence[TurnRecord], mounts: Generation) -> list[Recurrence]:
        from .mining._miner import describe
        from .mining._runs import Conversation

        offers = self._catalogue.offers(View(mounts))
        return [each for each, _ in describe([Conversation(each, offers) for each in transcripts_of(turns)], offers)]

    @asynccontextmanager
    async def mounted(self, folder: Path) -> AsyncIterator[None]:
        self._programs.signature((compiled := _folder.read(folder)).code)  # a broken edit fails the load
        self._folders.append(compiled)
        try:
            await self.sync()
            yield
        finally:
            self._folders.remove(compiled)

    async def follow(self) -> None:
        await poll(lambda: self.sync(self._kernel.mounts), "compiled skills")

    async def sync(self, mounts: Generation | None = None) -> None:
        """Without `mounts`, which are not all there while plugins start, only the skills are compared."""
        async with self._lock:
            await self._mirror.refresh(self._adopt)
            stale = {name: why for name, each in self.all().items() if (why := await self.staleness(each, mounts))}
            for name in stale.keys() - self._stale.keys():
                _logger.warning('the compiled skill "%s" is stale, so agents use its Markdown: %s', name, stale[name])
            self._stale, wanted = stale, {name: each for name, each in self.all().items() if name not in stale}
            for name in [name for name, (each, _) in self._mounted.items() if wanted.get(name) != each]:
                self._mounted.pop(name)[1]()
            for name in [name for name in wanted if name not in self._mounted]:
                self._mounted[name] = wanted[name], await self._mount(wanted[name])

    def _adopt(self, stored: dict[str, Any]) -> None:
        readable = [each for each in stored.values() if each["provenance"]["format"] == FORMAT]
        self._stored = msgspec.convert(readable, list[Compiled])

    async def staleness(self, compiled: Compiled, mounts: Generation | None) -> str | None:
        made = compiled.provenance
        if made.skill and getattr((await self._skills.all()).get(made.skill), "digest", None) != made.skill_digest:
            return f'the skill "{made.skill}" has changed or gone'
        offers = {offer.alias: offer for offer in self._catalogue.offers(View(mounts)).values()} if mounts else {}
        for alias, digest in made.contracts.items() if mounts else ():
            if alias not in offers or contract(offers[alias]) != digest:
                return f'the tool "{alias}" has changed or gone'
        return None

    async def _mount(self, compiled: Compiled) -> Callable[[], None]:
        made = compiled.provenance
        signature = self._programs.signature(compiled.code)
        skill = (await self._skills.all()).get(made.skill or "")
        tool = self._schemas.tool(
            COMPILED + made.tool,
            partial(self._run, compiled, signature.name),
            signature.input_schema,
            description="\n".join(filter(None, [skill.description if skill else "", signature.description])),
            effect="none",
            output_schema=signature.output_schema,
            meta={"name": made.tool, "local": True, **({"skill": made.skill} if made.skill else {})},
        )
        return self._plugin.mount(tool)

    async def _run(self, compiled: Compiled, function: str, turn: Turn, args: dict[str, Any]) -> Any:
        try:
            why = await self.staleness(compiled, turn.mounts)
            if why:
                raise CallError(f"it is stale, since {why}. Nothing was done")
            return await self._programs.call(turn, compiled.code, function, args)
        except CallError as error:
            skill = (await self._skills.all()).get(compiled.provenance.skill or "")
            by_hand = f"\n\nFinish by following the skill, and repeat no effect:\n{skill.text}" if skill else ""
            raise CallError(f"the compiled skill failed: {error}{by_hand}", retry=False) from None
