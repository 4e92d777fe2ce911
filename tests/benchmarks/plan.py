"""What `bench.py` runs: who, on which workload, at what size."""

from typing import NamedTuple


class Runner(NamedTuple):
    name: str
    command: str
    peer: str | None = None  # its environment, if it is not quiesce's own
    default: bool = False  # a peer's default durable mode, which targets are set against


QUIESCE = Runner("quiesce", "w1.py --durable")
ONCE = Runner('quiesce, `effect="once"`', "w1.py --durable --effect once")
FLOOR = Runner("floor: a bare loop, two syncs a turn", "w1_floor.py")
SYNCED_FLOOR = Runner("floor, with a sync before each tool", "w1_floor.py --sync-each-tool")
BARE_SDK = Runner("floor: the bare SDK, storing nothing", "w1_sdk.py")
LANGGRAPH = Runner("LangGraph", "w1_langgraph.py", "langgraph", default=True)
AT_EXIT = Runner("LangGraph, saving at exit", "w1_langgraph.py --exit", "langgraph")
DELTAS = Runner("LangGraph, saving deltas at exit", "w1_langgraph.py --exit --delta", "langgraph")
PYDANTIC_AI = Runner("Pydantic AI", "w1_pydantic_ai.py", "pydantic-ai", default=True)
DBOS = Runner("Pydantic AI with DBOS", "w1_dbos.py", "dbos", default=True)
OPENAI_AGENTS = Runner("OpenAI Agents SDK", "w1_openai_agents.py", "openai-agents", default=True)
PEERS = (LANGGRAPH, AT_EXIT, PYDANTIC_AI, DBOS, OPENAI_AGENTS)

HELP, SCRIPTED_RUN = "`quiesce --help`", "a scripted `quiesce run`"
IMPORTS = {
    LANGGRAPH: "from langchain.agents import create_agent; import langgraph.checkpoint.sqlite.aio",
    PYDANTIC_AI: "from pydantic_ai import Agent; import pydantic_ai_harness.conversation_store",
    DBOS: "from pydantic_ai import Agent; from dbos import DBOS; import pydantic_ai.durable_exec.dbos",
    OPENAI_AGENTS: "from agents import Agent, Runner, SQLiteSession",
}


class Sizes(NamedTuple):
    turns: int = 200
    slow_turns: int = 100  # of a peer, whose rate shows as well in fewer
    sdk_turns: int = 40
    length: int = 100  # of the long session
    long_sessions: int = 5
    crowd: int = 500
    latency_ms: int = 50
    starts: int = 2  # in each round


QUICK = Sizes(turns=10, slow_turns=5, sdk_turns=3, length=10, long_sessions=2, crowd=10, latency_ms=5, starts=1)
WORKLOADS = ("w1", "history", "crowd", "startup", "sdk", "sdk-history")


class Job(NamedTuple):
    table: str
    runner: Runner
    arguments: str
    each_round: bool = True  # or else it is too slow for more than one


def jobs(workload, sizes):
    """A workload's jobs for one round. Start-up has none, as it is not a run of W1."""

    def long(sessions=1, length=sizes.length):
        return f"--turns {sessions * length} --history {length - 1}"

    if workload == "w1":
        yield from (Job("w1", own, f"--turns {sizes.turns}") for own in (QUIESCE, ONCE, FLOOR, SYNCED_FLOOR))
        yield from (Job("w1", peer, f"--turns {sizes.slow_turns}") for peer in PEERS)
    elif workload == "history":
        yield Job("history", QUIESCE, long(sizes.long_sessions))
        yield Job("stored", QUIESCE, long(), False)
        yield from (Job("history", peer, long(), False) for peer in (*PEERS[:2], DELTAS, *PEERS[2:]))
    elif workload == "crowd":
        arguments = f"--turns {sizes.crowd} --concurrency {sizes.crowd} --latency-ms {sizes.latency_ms}"
        yield from (Job("crowd", runner, arguments, not runner.peer) for runner in (QUIESCE, *PEERS))
    elif workload == "sdk":
        runners = QUIESCE, BARE_SDK, LANGGRAPH, AT_EXIT, PYDANTIC_AI, DBOS
        yield from (Job("sdk", runner, f"--turns {sizes.sdk_turns}", not runner.peer) for runner in runners)
    elif workload == "sdk-history":
        yield from (Job("sdk-history", runner, long(), False) for runner in (QUIESCE, BARE_SDK, AT_EXIT))
