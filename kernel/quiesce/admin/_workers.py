"""The workers that are running, the triggers that they have recorded, and orders to them."""

from collections.abc import Iterable

import anyio

from .._kernel import Kernel, core_of
from .._scheduler._control import Action, Order
from .._scheduler._kept_orders import keep_order, read_kept_orders
from .._storage._runtime import Runtime
from .._storage._waking import POLL, Signal
from .._triggers._registry import edit_triggers, read_triggers
from .._triggers._workers import Worker, is_alive, read_workers
from .._values import _json
from .._values._errors import InvalidInput, suggest
from .._values._records import CONTROL
from .._values._trigger import Trigger
from ..lowlevel import recorded_triggers

_SILENT = "it did not answer"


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
    kernel: Kernel,
    action: Action,
    plugin: str,
    *,
    workers: Iterable[str] = (),
    timeout: float = 60.0,
    keep: bool = False,
) -> dict[str, str | None]:
    """Have running workers, by default all, load, reload or unload a plugin. Returns each one's error, or None.

    With `keep`, workers that start later do the same, unless every running one refuses.
    """
    runtime = core_of(kernel).runtime
    if not keep:
        return await _tell(runtime, action, plugin, workers, timeout)
    if action == "reload" or list(workers):
        raise InvalidInput("only an order to load or to unload that goes to all workers can be kept")
    # It is stored first, so that no worker can start in between and miss it.
    earlier = await keep_order(runtime.ledger, _json.check_name(plugin, "a plugin's name"), action == "load")
    outcomes = await _tell(runtime, action, plugin, (), timeout) if await _alive(runtime) else {}
    if outcomes and all(error and not error.startswith(_SILENT) for error in outcomes.values()):
        await keep_order(runtime.ledger, plugin, earlier)
    return outcomes


async def kept_orders(kernel: Kernel) -> dict[str, bool]:
    """The plugins that `tell_workers` has kept an order for, each with whether it is to be loaded."""
    return await read_kept_orders(core_of(kernel).runtime.ledger)


async def forget_order(kernel: Kernel, plugin: str) -> None:
    """Leave it to each worker's config again whether a plugin loads. Running workers do not change."""
    known = await kept_orders(kernel)
    if plugin not in known:
        raise InvalidInput(f'no order is kept for the plugin "{plugin}".{suggest(plugin, known)}')
    await keep_order(core_of(kernel).runtime.ledger, plugin, None)


async def _tell(
    runtime: Runtime, action: Action, plugin: str, workers: Iterable[str], timeout: float
) -> dict[str, str | None]:
    alive = [worker.id for worker in await _alive(runtime)]
    chosen = list(workers) or alive
    unknown = [id for id in chosen if id not in alive]
    if unknown:
        raise InvalidInput(f'no worker "{unknown[0]}" is running.{suggest(unknown[0], alive)}')
    if not alive:
        raise InvalidInput("no worker is running: start one with `quiesce serve`")
    order = _json.convert({"id": runtime.new_id(), "action": action, "plugin": plugin, "workers": chosen}, Order)
    answers = await _repeat(runtime, order, timeout)
    return {id: answers.get(id, f"{_SILENT} within {timeout:g} s, and may yet do it") for id in chosen}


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
