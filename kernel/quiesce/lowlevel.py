"""What a plugin needs only if it extends the machine itself: the kernel's own rules for values, keys and tasks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from ._edge._keeping import argument_digests
from ._kernel import Kernel, core_of
from ._loader._alone import LonePlugin
from ._loader._elsewhere import StandIn
from ._mounts._hooks import only_with
from ._mounts._marked import handler_name
from ._mounts._table import write_result
from ._mounts._templates import Templates
from ._remote._far import FarEnd
from ._remote._faults import pack_error, unpack_error
from ._remote._near import NearEnd
from ._remote._relay import serve_turn
from ._remote._running import running_turn
from ._storage._runtime import Reminder
from ._storage._waking import background
from ._triggers import _intake
from ._triggers._intake import Arrival, read_payload
from ._triggers._registry import read_triggers
from ._values._ages import seconds_in
from ._values._config import Config, WorkerSettings, encryption_key, kernel_keys
from ._values._context import check_context
from ._values._errors import is_quiesce_file
from ._values._event import check_template
from ._values._installed import entry_points
from ._values._json import canonical as canonical_json
from ._values._json import check_name, digest, is_too_deep
from ._values._json import copy as copy_json
from ._values._json import copy_object as copy_json_object
from ._values._json import decode as decode_json
from ._values._json import dumps as dump_json
from ._values._keys import index_key, scope_prefix, segment
from ._values._records import PastEffect
from ._values._round_trip import check_same
from ._values._stacks import stack_of
from ._values._subject import check_templates, data_schema
from ._values._text import decode_text, well_formed
from ._values._traceparent import span_of_turn, trace_headers
from ._values._trigger import Trigger
from ._values._variables import AS_WRITTEN, NO_SECRETS, REFERENCE, URL_PASSWORD, SecretSource, read_variable, secrets_in

__all__ = [
    "AS_WRITTEN", "NO_SECRETS", "REFERENCE", "URL_PASSWORD", "Arrival", "ChangeNotices", "FarEnd", "LonePlugin",
    "NearEnd", "PastEffect", "SecretSource", "StandIn", "Templates", "admit", "argument_digests", "background",
    "canonical_json", "check_context", "check_name", "check_same", "check_template", "check_templates", "copy_json",
    "copy_json_object", "data_schema", "decode_json", "decode_text", "digest", "dump_json", "entry_points",
    "handler_name", "index_key", "is_encrypted", "is_quiesce_file", "is_too_deep", "lease_length", "only_with",
    "pack_error", "prepare_to_write", "read_payload", "read_variable", "recorded_triggers", "running_turn",
    "scope_prefix", "seconds_in", "secrets_in", "segment", "serve_turn", "span_of_turn", "stack_of", "trace_headers",
    "unpack_error", "well_formed", "worker_settings", "write_result",
]  # fmt: skip


async def recorded_triggers(kernel: Kernel) -> list[Trigger]:
    """The triggers that the ledger routes by: those of every worker, running or not."""
    table, _ = await read_triggers(core_of(kernel).runtime.ledger)
    return [recorded.trigger for recorded in table.values()]


def is_encrypted(kernel: Kernel) -> bool:
    """Whether the ledger is encrypted. A plugin should then write nothing of it to a file of its own."""
    if isinstance(kernel, Kernel):  # a config that has been reloaded may say otherwise
        return core_of(kernel).runtime.encryption is not None
    return bool(encryption_key(kernel.config))  # a stand-in, in another process


async def prepare_to_write(kernel: Kernel) -> None:
    """After this, `emit` and `send` with a connection that is not async never suspend, so any thread can run them."""
    await core_of(kernel).runtime.first_write.wait()


def lease_length(kernel: Kernel) -> float:
    """`worker.lease`: the seconds for which a worker may be silent before its work is taken over."""
    return kernel_keys(kernel.config).worker.lease


def worker_settings(config: Config) -> WorkerSettings:
    """`[worker]`, with its defaults."""
    return config.parse(config.data.get("worker", {}), WorkerSettings, "worker")


async def admit(kernel: Kernel, arrivals: Sequence[Arrival], *, key: str, held: Any, becomes: Any) -> bool:
    """For a source of events: store a batch in order, and move its own key on, in one commit.

    It stores nothing, and returns False, unless the key's JSON is still that of `held`. Ids are told apart only from
    those stored before, so they must be the source's own.
    """
    core = core_of(kernel)
    await core.prepare_for_an_event()
    return await _intake.admit(core.runtime, arrivals, key, held, becomes)


class ChangeNotices:
    """Says whether a key is worth reading again, so that an idle worker need not keep asking the ledger.

    A driver may announce each write to a key named `NAME/changed`. Any other key is always worth reading.
    """

    def __init__(self, kernel: Kernel, key: str) -> None:
        self._kernel = kernel
        self._is_announced = key.partition("/")[2] == "changed"
        self._reminder = Reminder()

    def may_have_changed(self) -> bool:
        """Whether the key may have been written since the last `reading` block began."""
        return not self._is_announced or self._reminder.is_due(core_of(self._kernel).runtime)

    def reading(self) -> AbstractContextManager[None]:
        """Read the key inside this block. If the block raises, the read does not count."""
        return self._reminder.reading(core_of(self._kernel).runtime)
