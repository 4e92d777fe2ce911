"""The keys of `turn.context` that plugins share. A child inherits them from its parent."""

__all__ = ["AGENT", "LINEAGE", "MODEL", "ORIGIN", "PROGRAM_DEPTH", "TOOLS"]

AGENT = "agent"  # the name of the agent that is running, or that started this turn
LINEAGE = "lineage"  # that agent and all those above it. The permissions and budgets of each one apply.
MODEL = "model"  # the name of that agent's model
TOOLS = "tools"  # patterns of the tools that may be offered, or None for all
PROGRAM_DEPTH = "program_depth"  # how many programs enclose this call. Set it to 0 for a turn that you start.
ORIGIN = "origin"  # set by the kernel in a child: the "session" and the "turn" that its family began in
