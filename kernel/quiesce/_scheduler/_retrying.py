"""What becomes of a turn whose attempt has failed: another try, or a dead letter."""

import traceback

from .._edge._attempt import Attempt
from .._mounts._hooks import Hooks
from .._mounts._tool import Handler
from .._storage._runtime import logger
from .._values._errors import QuiesceError, explain, leaves, plugin_frames, storable, worth_retrying

_ERRORS_KEPT = 5


async def back_off(attempt: Attempt, hooks: Hooks, handler: Handler | None, error: BaseException) -> bool:
    """Count a failure. If the turn has retries left, store when the next is due."""
    runtime = attempt.runtime
    status = attempt.journal.status
    session = attempt.session.name
    attempt.journal.forget_errors(error)
    status.failures += 1
    whole = await hooks.run_redact_error(explain(error))
    retries = runtime.settings.retries
    if handler and handler.retries is not None:
        retries = handler.retries
    if status.failures > retries or not worth_retrying(error):
        message = 'a turn of session "%s" failed and is now dead letter %s: %s%s'
        logger.warning(message, session, attempt.delivery.id, whole, _frames(error))
        return False
    status.noted_at = runtime.clock()
    status.errors = [*status.errors, (status.noted_at, whole[:500])][-_ERRORS_KEPT:]
    status.resume_at = status.noted_at + runtime.backoff(status.failures)
    await attempt.save()
    logger.warning('a turn of session "%s" failed and will be retried: %s', session, whole)
    return True


def _frames(error: BaseException) -> str:
    """A plugin's own bug shows the plugin's frames."""
    cause: BaseException | None = next(leaves(error))
    while isinstance(cause, QuiesceError):
        cause = cause.__cause__
    if cause is None:
        return ""
    return "\n" + storable("".join(traceback.format_list(plugin_frames(cause))).rstrip())
