"""The kinds of `Output` that an agent's turn streams, and that terminals and pages draw."""

__all__ = ["RETRACT", "TEXT", "TOOL_CALL", "TOOL_RESULT"]

TEXT = "text"  # the next piece of the model's reply
TOOL_CALL = "tool_call"  # a `ToolCall`, as it starts
TOOL_RESULT = "tool_result"  # a `ToolResult`
RETRACT = "retract"  # the text of this reply so far is void. The data is the reason.
