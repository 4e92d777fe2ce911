"""Names the line that blocks a worker's event loop. While that lasts no other turn runs, and no lease is renewed."""

import logging
import sysconfig
import threading
import time
from pathlib import Path
from typing import Annotated

import anyio
import msgspec

from quiesce import Kernel, Plugin, lifespan, settings
from quiesce.lowlevel import is_quiesce_file, stack_of

_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


@settings
class Settings(msgspec.Struct):
    after: Annotated[float, msgspec.Meta(gt=0)] = 2.0  # seconds


class _Watchdog:
    def __init__(self, after: float) -> None:
        self._after = after
        self._loop_thread = threading.get_ident()
        self._beat = time.monotonic()
        self._stopped = threading.Event()

    async def run(self) -> None:
        self._beat = time.monotonic()
        (thread := threading.Thread(target=self._watch, name="quiesce-watchdog", daemon=True)).start()
        try:
            while True:
                await anyio.sleep(self._after / 4)
                self._beat = time.monotonic()
        finally:
            self._stopped.set()
            thread.join()

    def _watch(self) -> None:
        reported = None
        while not self._stopped.wait(self._after / 4):
            beat = self._beat
            if beat != reported and time.monotonic() - beat > self._after and (places := self._places()):
                reported = beat
                message = "the event loop has been blocked for %g s, in %s: await there, or make the tool a plain def"
                logging.getLogger("quiesce").warning(message, self._after, " > ".join(places))

    def _places(self) -> list[str]:
        """The innermost functions of the running task, leaving out libraries if there are others."""
        stack = stack_of(self._loop_thread)
        steps = [at for at, frame in enumerate(stack) if frame.name == "_run" and frame.filename.endswith("events.py")]
        task = stack[steps[-1] :] if steps else []
        if any("importlib" in frame.filename for frame in task):  # a first use of a heavy library
            return []
        frames = [frame for frame in task if not is_quiesce_file(frame.filename)]
        own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)] or frames[1:]
        return [f"{frame.name}() at {Path(frame.filename).name}:{frame.lineno}" for frame in own[-3:]]


@lifespan
def start(plugin: Plugin, kernel: Kernel, own: Settings) -> None:
    if kernel.role == "worker":
        plugin.spawn(_Watchdog(own.after).run)
