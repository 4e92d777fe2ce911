"""Whether a kernel that declares no agent may imply one."""

from quiesce import Config, Kernel
from quiesce.contracts.agent import FILTERED_OPTION
from quiesce.contracts.names import agent_of
from quiesce.lowlevel import recorded_triggers


async def triggers_of_a_service(kernel: Kernel, config: Config) -> set[str]:
    """For a script that opens a ledger with little but its `url`, the recorded triggers that may lead to an agent.

    If another program recorded them, an implied agent would answer that program's events, without its instructions,
    model or permissions.
    """
    if kernel.role != "worker" or config.path or "models" in config.data or "triggers" in config.data:
        return set()
    recorded = await recorded_triggers(kernel)
    return {each.name for each in recorded if agent_of(each.handler) or FILTERED_OPTION in each.options}
