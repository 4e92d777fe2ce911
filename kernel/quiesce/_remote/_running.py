"""Which turn the current code works for, whether that turn is in this process or in another."""

from .._edge._frame import Frame
from .._storage._waking import task_owner
from ._far import Code


def running_turn() -> dict[str, str]:
    """The `session`, `turn` and `handler` that this task or thread works for. Empty outside a turn."""
    frame = task_owner.get(None)
    if not isinstance(frame, Frame) or frame.attempt is None:
        return {}
    far: object = frame.attempt
    if isinstance(far, Code):
        return {"session": far.opening.session, "turn": far.opening.id, "handler": far.opening.handler}
    delivery = frame.attempt.delivery
    return {"session": frame.attempt.session.name, "turn": delivery.id, "handler": delivery.handler}
