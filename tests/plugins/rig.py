"""Kernels with the bundled plugins, in virtual time: a sleep here only says what happens first."""

from contextlib import asynccontextmanager

import anyio

from quiesce import Kernel, Turn, tool
from quiesce.contracts.control import Approvals
from quiesce.testing import _trees
from quiesce.testing._witness import Witness
from tests.kernel.rig import new_store
from tests.support import plugin, scripted


@asynccontextmanager
async def running(*members, model=None, store=None, **config):
    config = {"worker": {"lease": 600}} | (scripted(model) if model else {}) | config
    options = {"plugins": [plugin(*members)], "driver": store or new_store(), "clock": anyio.current_time}
    with anyio.fail_after(5000):
        async with Kernel(config, **options) as kernel:
            yield kernel


def desk(kernel):
    return kernel.mounts.services(Approvals)["approvals"]


@tool(effect="none")
async def subtree(turn: Turn, witness: Witness, seed: int) -> str:
    """Runs a generated handler."""
    turn.log(_trees.RUN, await _trees.play(turn.with_context(step=f"subtree {seed}"), witness, _trees.tree_of(seed)))
    return "played"
