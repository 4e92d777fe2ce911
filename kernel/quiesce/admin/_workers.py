"""The workers that are running, the triggers that they have recorded, and orders to them."""

from collections.abc import Iterable

import anyio

from .._kernel import Kernel, core_of
from .._scheduler._control import Action, Order
from .._storage._runtime import Runtime
from .._storage._waking import POLL, Signal
from .._triggers._registry import edit_triggers, read_triggers
from .._triggers._workers import Worker, is_alive, read_workers
from .._values import _json
from .._values._errors import InvalidInput, suggest
from .._values._records import CONTROL
from .._values._trigger import Trigger
from ..lowlevel import recorded_triggers


async def workers(kernel: Kernel) -> list[Worker]:
    """The workers that are alive."""
    return await _alive(core_of(kernel).runtime)


async def _alive(runtime: Runtime) -> list[Worker]:
    return [worker for worker in await read_workers(runtime.ledger) if is_alive(worker, runtime)]


async def handlers(kernel: Kernel, *, running: bool = False) -> list[str]:
    """The handlers that a message can reach now: this kernel's, and those of the workers that are alive.

    With `running`, this kernel's count only if it runs turns.
    """
    own = () if running and kernel.role == "inspector" else kernel.mounts.handlers
    found = {*own, *(name for worker in await workers(kernel) for name in worker.handlers)}
    table, _ = await read_triggers(core_of(kernel).runtime.ledger)
    return sorted(found.union(*(each.former for each in table.values() if each.trigger.handler in found)))


async def triggers(kernel: Kernel) -> list[Trigger]:
    """The triggers that the ledger routes by: those of every worker, running or not."""
    return await recorded_triggers(kernel)


async def forget_trigger(kernel: Kernel, name: str) -> None:
    """Stop routing for a trigger whose plugin has gone. A worker that still has it records it again."""
    known = [trigger.name for trigger in await triggers(kernel)]
    if name not in known:
        raise InvalidInput(f'there is no trigger "{name}".{suggest(name, known)}')
    await edit_triggers(core_of(kernel).runtime.ledger, lambda table: {key: table[key] for key in table if key != name})


async def tell_workers(
    kernel: Kernel, action: Action, plugin: str, *, workers: Iterable[str] = (), timeout: float = 60.0
) -> dict[str, str | None]:
    """Have running workers, by default all, load, reload or unload a plugin. Returns each one's error, or None."""
    runtime = core_of(kernel).runtime
    alive = [worker.id for worker in await _alive(runtime)]
    chosen = list(workers) or alive
    unknown = [id for id in chosen if id not in alive]
    if unknown:
        raise InvalidInput(f'no worker "{unknown[0]}" is running.{suggest(unknown[0], alive)}')
    if not alive:
        raise InvalidInput("no worker is running: start one with `quiesce serve`")
    order = _json.convert({"id": runtime.new_id(), "action": action, "plugin": plugin, "workers": chosen}, Order)
    answers = await _repeat(runtime, order, timeout)
    return {id: answers.get(id, f"it did not answer within {timeout:g} s, and may yet do it") for id in chosen}


async def _repeat(runtime: Runtime, order: Order, timeout: float) -> dict[str, str | None]:
    """Send an order until each of its workers has answered, since the bus may lose either message."""
    answers: dict[str, str | None] = {}
    answered = Signal()

    def receive(payload: bytes) -> None:
        worker, error = _json.decode(payload, tuple[str, str | None])
        answers[worker] = error
        answered.fire()

    async with runtime.bus.subscribe(f"{CONTROL}/{order.id}", receive):
        with anyio.move_on_after(timeout):
            while silent := [id for id in order.workers if id not in answers]:
                order.workers = silent
                notice = answered.next
                runtime.bus.publish(CONTROL, _json.dumps(order))
                await notice.wait(POLL)
    return answers
