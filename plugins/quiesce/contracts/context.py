"""The keys of `turn.context` that plugins share. A child inherits them from its parent.

A sender may set `MODEL`, to choose the model for one message, and none of the others.
"""

__all__ = [
    "AGENT",
    "FOR_MODEL",
    "HANDED",
    "HANDLES_REFUSALS",
    "LINEAGE",
    "MODEL",
    "ORIGIN",
    "PAST_EFFECTS",
    "PROGRAM_DEPTH",
    "READING_AHEAD",
    "TOOLS",
    "TOOL_CALL",
]

AGENT = "agent"  # the name of the agent that is running, or that started this turn
LINEAGE = "lineage"  # that agent and all those above it. The permissions and budgets of each one apply.
FOR_MODEL = "for_model"  # true if a model will read the result of this call, to a tool that has two forms of it
HANDED = "handed"  # the id of the turn, while an agent answers in it in place of the one that its handler names
HANDLES_REFUSALS = "handles_refusals"  # true if the caller of a model itself leaves out what the provider refuses
MODEL = "model"  # the name of that agent's model
PAST_EFFECTS = "past_effects"  # in a fork from a step: the original's effects that must not be made again
READING_AHEAD = "reading_ahead"  # true in a call that no model has asked for yet, and that may only read
TOOLS = "tools"  # patterns of the tools that may be offered, or None for all
TOOL_CALL = "tool_call"  # the ids of the turn and of the model's call that wait for this, in the session of origin
PROGRAM_DEPTH = "program_depth"  # how many programs enclose this call. Set it to 0 for a turn that you start.
ORIGIN = "origin"  # set by the kernel in a child: the "session" and the "turn" that its family began in
