"""The inspector: records turns if the config asks, for `quiesce ui` to show and `quiesce replay` to run again."""

import msgspec

from quiesce import Kernel, Plugin, Trace, hookimpl, lifespan, provide, settings
from quiesce.contracts.keys import Cleanup, recordings
from quiesce.contracts.retention import Expiry

from ._recordings import Recorder, RecordingsExpiry


@settings
class Settings(msgspec.Struct):
    record: bool = False


@lifespan
def start_recording(plugin: Plugin, own: Settings, kernel: Kernel) -> None:
    if not own.record:
        return
    recorder = Recorder(kernel)

    @hookimpl
    async def after_attempt(trace: Trace) -> None:
        await recorder.store(trace)

    plugin.mount(after_attempt)
    plugin.mount(recorder, name="recorder")  # a worker reports its mounts, so the console can tell that it records


@provide
def recordings_expiry(kernel: Kernel) -> Expiry:
    return RecordingsExpiry(kernel)


@hookimpl
async def delete_session(session: str, scope: str | None, cleanup: Cleanup) -> None:
    await cleanup.drop(recordings(session, scope))
