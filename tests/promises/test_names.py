"""Names that users may have stored, or compared with, do not follow the files that define them."""

import pickle

import pytest

import quiesce
from quiesce import Committed, Event, admin, drivers, on, tool
from tests.support import kernel_with

MODULES = {
    "_bus": [drivers.Driver],
    "_config": [quiesce.Config],
    "_errors": [quiesce.CallError, drivers.Conflict],
    "_event": [Event],
    "_hooks": [quiesce.Call],
    "_host": [quiesce.PluginStatus],
    "_kernel": [quiesce.Kernel],
    "_ledger": [drivers.Batch],
    "_mount": [quiesce.Mount, quiesce.Generation],
    "_plugin": [quiesce.Plugin],
    "_records": [quiesce.TurnRecord, quiesce.Usage],
    "_router": [admin.Worker],
    "_stream": [quiesce.Stream],
    "_tool": [quiesce.Tool],
    "_trace": [quiesce.Trace],
    "_trigger": [quiesce.Trigger],
    "_turn": [quiesce.Turn, quiesce.State],
    "_updates": [Committed],
}


@pytest.mark.parametrize("module", MODULES)
def test_a_class_is_pickled_under_the_name_that_it_was_released_with(module):
    for kind in MODULES[module]:
        stored = f"cquiesce.{module}\n{kind.__name__}\np0\n.".encode()
        assert pickle.loads(stored) is kind
        assert pickle.dumps(kind, protocol=0) == stored


async def test_the_contracts_of_mounts_keep_their_names():
    @tool
    @on("x")
    async def both(): ...

    async with kernel_with(both) as kernel:
        contracts = {mount.contract for mount in kernel.mounts.all if mount.plugin == "test"}
    assert contracts == {"quiesce._tool.Tool", "quiesce._tool.Handler", "quiesce._trigger.Trigger"}
