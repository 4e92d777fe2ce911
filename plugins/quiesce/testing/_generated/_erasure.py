"""After an erasure, no byte of the scope is in the ledger, an export or a file, unless it is named as kept."""

from random import Random

from quiesce import admin

from .._application import action
from .._inside import places_holding
from ._jobs import SCOPES, Part


class Erasure(Part):
    def __init__(self) -> None:
        self._erased: dict[str, admin.Erased] = {}  # by word
        self._gone: set[tuple[str | None, str]] = set()  # dead letters, by session and error

    @action(1)
    async def erase(self, chance: Random, target: str) -> None:
        scope = chance.choice(SCOPES)
        word = self.jobs.words[scope]
        self.jobs.words[scope] = f"secret-{scope}-{len(self._erased) + 1}-"
        self.story.tell(f"the scope {scope} is erased")
        earlier = set(self.story.audit.dead)
        erased = await admin.erase(self.story.kernel, scope)
        left = {letter.id for letter in await admin.dead_letters(self.story.kernel)}
        for id, dead in self.story.audit.dead.items():
            if dead.delivery.scope == scope and id not in earlier and id not in left:
                self._gone.add((dead.session, dead.error))
        self._erased[word] = erased
        await self._look_for(word, erased)
        if not any(await places_holding(self.story.kernel, word.encode())):
            self._look_in_files(word)

    def excuses(self, session: str | None, error: str) -> bool:
        """A turn may fail as its keys are erased under it, if the erasure then removes its dead letter."""
        return (session, error) in self._gone

    async def _look_for(self, word: str, erased: admin.Erased) -> None:
        sessions, keys, others = await places_holding(self.story.kernel, word.encode())
        left = [f'session "{name}"' for name in sessions if name not in erased.kept_sessions]
        left += [f'the key "{key}"' for key in keys if key not in erased.kept_keys]
        left += [f'"{name}"' for name in others]
        if left:
            self.story.fail("erased", f"{word} is still in {', '.join(left[:3])}")

    def _look_in_files(self, word: str) -> None:
        for file in sorted(self.story.folder.iterdir()):
            if word.encode() in file.read_bytes():
                self.story.fail("erased from files", f"{word} is still in the file {file.name}")

    async def check(self) -> None:
        """Again in the end, since something that was under way may have brought it back."""
        if not self.story.finished or not self._erased:
            return
        for word, erased in self._erased.items():
            await self._look_for(word, erased)

    async def finish(self) -> None:
        unnamed = [word for word in self._erased if not any(await places_holding(self.story.kernel, word.encode()))]
        if unnamed and self.story.roll("export") < 0.25:
            async with self.story.workers_stopped():
                export = await self.story.export()
            for word in unnamed:
                if word.encode() in export.read_bytes():
                    self.story.fail("erased", f"{word} is in an export")
            export.unlink()
