"""Where a session's requests and replies are kept."""

import msgspec

from quiesce import Kernel
from quiesce.contracts.batches import KEYS
from quiesce.contracts.keys import scope_prefix, segment

CALLS = KEYS + "calls/"  # with a call's id, a key that is set from when its request is stored until its turn ends


def of_session(session: str, scope: str | None) -> str:
    return f"{scope_prefix(scope)}{KEYS}sessions/{segment(session)}"


def of_turn(session: str, scope: str | None, turn: str) -> str:
    """Each of its calls has `CALL/request`, and later `CALL/outcome` and `CALL/reply` instead."""
    return f"{of_session(session, scope)}/{segment(turn)}"


async def calls_under(kernel: Kernel, collection: str) -> set[str]:
    return {key.split("/")[-2] for key in await kernel.scan(collection, type=msgspec.Raw)}
