"""The inspector: records turns if the config asks, for `quiesce ui` to show and `quiesce replay` to run again."""

from quiesce import Kernel, Plugin, Trace, hookimpl, lifespan, provide, settings
from quiesce.contracts.keys import Cleanup, recordings
from quiesce.contracts.retention import Expiry, LedgerExpiry

from ._actions import ActionsExpiry, erase_actions
from ._recordings import Recorder, RecordingsExpiry
from ._settings import Section


@settings
class Settings(Section):
    pass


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


@provide
def actions_expiry(kernel: Kernel) -> LedgerExpiry:
    return ActionsExpiry(kernel)


@hookimpl
async def erase_scope(scope: str, cleanup: Cleanup, kernel: Kernel) -> None:
    await erase_actions(kernel, scope, cleanup)
