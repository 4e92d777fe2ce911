"""The kinds of `Output` that an agent's turn streams, and that terminals and pages draw."""

__all__ = ["HANDOFF", "JOINED", "PROGRESS", "RETRACT", "STEP", "TEXT", "THINKING", "TOOL_CALL", "TOOL_RESULT"]

TEXT = "text"  # the next piece of the model's reply
THINKING = "thinking"  # the next piece of its reasoning
TOOL_CALL = "tool_call"  # a `ToolCall`, as it starts. All those of a reply come before any result.
TOOL_RESULT = "tool_result"  # a `ToolResult`
STEP = "step"  # a reply without calls has ended, and another follows
RETRACT = "retract"  # the text of this reply so far is void. The data is the reason.
PROGRESS = "progress"  # a few words from a tool on how far it is, which MCP clients are sent
HANDOFF = "handoff"  # the name of the agent that answers from here on. It is a kind of log entry too.
JOINED = "joined"  # the text of a user's message that has joined the turn
