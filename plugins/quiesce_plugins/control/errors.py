"""Keeps the text of tools' unplanned exceptions from models and from the stream. It may hold anything at all."""

import logging
import traceback
from collections.abc import Iterator

import msgspec

from quiesce import Call, CallError, Plugin, QuiesceError, Turn, hookimpl, lifespan, settings


@settings
class Settings(msgspec.Struct):
    hide: bool = False


@lifespan
def hide_exceptions(plugin: Plugin, own: Settings) -> None:
    @hookimpl(trylast=True)  # so that another hook can first put a known exception in its own words
    def after_call(turn: Turn, call: Call, error: CallError | None) -> None:
        if error is None or error.__cause__ is None or call.tool.kind != "tool":
            return
        if unplanned := dict.fromkeys(_unplanned(error.__cause__)):
            # In the message, and not as exc_info, so that known secrets are redacted from it.
            whole = "".join(traceback.format_exception(error.__cause__)).rstrip()
            logging.getLogger("quiesce").warning('session "%s": "%s" raised:\n%s', turn.session, call.name, whole)
            message = f'"{call.name}" failed with {", ".join(unplanned)}. The details are in the operator\'s log.'
            raise CallError(message, code=error.code, retry=error.retry)

    if own.hide:
        plugin.mount(after_call)


def _unplanned(error: BaseException) -> Iterator[str]:
    """The names of the exceptions in it that were not written for a reader."""
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _unplanned(inner)
    elif not isinstance(error, QuiesceError):
        yield type(error).__name__
