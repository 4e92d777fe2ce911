"""One configured model. Pydantic AI is an extra and is slow to import, so the first request imports it."""

from typing import TYPE_CHECKING

import anyio
import anyio.to_thread

from quiesce import CallError
from quiesce.contracts.model import Listener, Reply, Request
from quiesce.shared.backends import estimate_tokens, read_key

from ._settings import Settings

if TYPE_CHECKING:
    from ._direct import Direct


class LazyModel:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._direct: Direct | None = None
        self._key: str | None = None
        self._replaced: list[Direct] = []  # a call may still be using one
        self._opening = anyio.Lock()

    async def aclose(self) -> None:
        for direct in filter(None, [*self._replaced, self._direct]):
            await direct.aclose()

    async def reply(self, request: Request, listener: Listener) -> Reply:
        async with self._opening:
            key = read_key(self._settings.api_key_env) if self._settings.api_key_env else None
            if self._direct and key != self._key:
                self._replaced.append(self._direct)
                self._direct = None
            self._key = key
            if self._direct is None:  # in a thread, since leases must still be renewed meanwhile
                direct = await anyio.to_thread.run_sync(self._make, abandon_on_cancel=True)
                await direct.open()
                self._direct = direct
        return await self._direct.reply(request, listener)

    async def count_tokens(self, request: Request) -> int:
        return estimate_tokens(request)

    def _make(self) -> "Direct":
        try:
            from ._direct import Direct
        except ImportError as error:
            problem = f"the backend \"pydantic-ai\" is an extra: pip install 'quiesce[pydantic-ai]' ({error})"
            raise CallError(problem, retry=False) from None
        return Direct(self._settings, self._key)
