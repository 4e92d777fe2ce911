"""The handle through which an app reaches the plugin `approvals`."""

from typing import Any

from quiesce import Kernel, QuiesceError
from quiesce.contracts.control import Question, Questions, Verdict
from quiesce.lowlevel import entry_points


class Desk:
    """Lists and answers the approvals and questions of every scope. A `Kernel` in any role will do."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    async def pending(self, origin: str | None = None, *, scope: str | None = None) -> list[Question]:
        """The open questions, the first to expire first: all, or those of one session's family, or of one scope."""
        return await self._questions().pending(origin, scope=scope)

    async def asked(self, origin: str, scope: str | None) -> list[tuple[Question, Verdict | None]]:
        """Every question of one session's family, open or not, with its answer if it has one."""
        return await self._questions().asked(origin, scope)

    async def find(self, id: str) -> Question | None:
        """The question, if it is open."""
        return await self._questions().find(id)

    async def answer(self, id: str, approved: bool, *, by: str, answer: Any = None) -> None:
        """Raises `InvalidInput` if the question is unknown, answered or expired."""
        await self._questions().answer(id, approved, by=by, answer=answer)

    def _questions(self) -> Questions:
        """The version that is mounted now. A kernel that has not loaded the plugin gets the installed one's code."""
        for mounted in self._kernel.mounts.services(Questions).values():
            return mounted
        for point in entry_points("quiesce.questions").values():
            installed: Questions = point.load()(self._kernel)
            return installed
        raise QuiesceError('the plugin "approvals" is not installed')
