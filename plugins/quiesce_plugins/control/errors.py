"""Keeps the text of unplanned exceptions from models and from the stream. It may hold anything at all."""

import logging
import traceback
from collections.abc import Iterator

import msgspec

from quiesce import Call, CallError, Denied, Plugin, QuiesceError, Turn, hookimpl, lifespan, settings
from quiesce.lowlevel import is_quiesce_file


@settings
class Settings(msgspec.Struct):
    hide: bool = True


@lifespan
def hide_exceptions(plugin: Plugin, own: Settings) -> None:
    @hookimpl(trylast=True)  # so that another hook can first put a known exception in its own words
    def after_call(turn: Turn, call: Call, error: CallError | None) -> None:
        if error is None or error.__cause__ is None or call.tool.kind != "tool":
            return
        hidden = _hide(error.__cause__, f'session "{turn.session}": "{call.name}"')
        if hidden:
            raise CallError(f'"{call.name}" {hidden}', code=error.code, retry=error.retry) from error.__cause__

    @hookimpl(trylast=True)
    def show_error(error: BaseException) -> str | None:
        """For what no `after_call` sees: the bugs of handlers, hooks and validators."""
        hidden = _hide(error, "a plugin")
        return hidden and f"a plugin {hidden}"

    if own.hide:
        plugin.mount(after_call)
        plugin.mount(show_error)


def _hide(error: BaseException, culprit: str) -> str | None:
    """Log an unplanned exception whole, and return what may be said of it."""
    unplanned = dict.fromkeys(_unplanned(error))
    if not unplanned:
        return None
    # In the message, and not as exc_info, so that known secrets are redacted from it.
    whole = "".join(_without_the_kernel(traceback.TracebackException.from_exception(error)).format()).rstrip()
    logging.getLogger("quiesce").warning("%s raised:\n%s", culprit, whole)
    return f"failed with {', '.join(unplanned)}. The details are in the operator's log."


def _without_the_kernel(trace: traceback.TracebackException) -> traceback.TracebackException:
    trace.stack[:] = [frame for frame in trace.stack if not is_quiesce_file(frame.filename)]
    for inner in filter(None, [trace.__cause__, trace.__context__, *(trace.exceptions or ())]):
        _without_the_kernel(inner)
    return trace


def _unplanned(error: BaseException) -> Iterator[str]:
    """The names of the exceptions in it that were not written for a reader."""
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _unplanned(inner)
    elif not isinstance(error, QuiesceError):
        yield type(error).__name__
    elif isinstance(error, Denied) and error.__cause__:  # a hook's bug comes as a denial that quotes it
        yield from (name for name in _unplanned(error.__cause__) if f"{name}: " in str(error))
