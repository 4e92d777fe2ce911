"""How a worker obeys orders from the bus. An order names a plugin; it never carries code or a path."""

from collections.abc import Awaitable, Callable
from typing import Literal

import anyio
import msgspec
from anyio.abc import TaskStatus

from .._storage._runtime import Runtime, logger
from .._storage._waking import background
from .._values import _json
from .._values._errors import InvalidInput, QuiesceError
from .._values._records import CONTROL

Action = Literal["load", "reload", "unload"]
_REMEMBERED = 256


class Order(msgspec.Struct):
    id: str
    action: Action
    plugin: str
    workers: list[str]


async def obey(
    runtime: Runtime,
    worker: str,
    act: Callable[[Action, str], Awaitable[None]],
    *,
    task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED,
) -> None:
    answers: dict[str, bytes | None] = {}  # an order is repeated until it is answered, and carried out once

    async def carry_out(order: Order) -> None:
        problem = None
        try:
            await act(order.action, order.plugin)
        except QuiesceError as error:
            problem = str(error)
            logger.warning("%s", problem)
        answer = _json.dumps((worker, problem))
        answers[order.id] = answer
        runtime.bus.publish(f"{CONTROL}/{order.id}", answer)

    def receive(payload: bytes) -> None:
        try:
            order = _json.decode(payload, Order)
        except InvalidInput:
            return
        answer = answers.get(order.id)
        if answer:
            runtime.bus.publish(f"{CONTROL}/{order.id}", answer)
        elif worker in order.workers and order.id not in answers:
            answers[order.id] = None
            if len(answers) > _REMEMBERED:
                del answers[next(iter(answers))]
            tasks.start_soon(carry_out, order)

    async with background() as tasks, runtime.bus.subscribe(CONTROL, receive):
        task_status.started()
        await anyio.sleep_forever()
