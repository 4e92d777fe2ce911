"""What the scripted models of all the frameworks share."""

from quiesce.adapters._dialect import Translator
from quiesce.contracts.messages import Text, ToolCall


def in_our_words(dialect, messages):
    return Translator(dialect).to_ours(messages)


def words(text):
    """The pieces in which a scripted model streams it."""
    first, *rest = text.split(" ")
    return [first, *(f" {word}" for word in rest)] if text else []


def blocks_of(reply):
    """A script's reply as its text and its calls."""
    blocks = [Text(reply)] if isinstance(reply, str) else reply
    return "".join(b.text for b in blocks if isinstance(b, Text)), [b for b in blocks if isinstance(b, ToolCall)]


def words_in(messages):
    """Each text, call and result of our messages, as plain data."""
    return [_words_of(block) for message in messages for block in message.content]


def _words_of(block):
    if isinstance(block, ToolCall):
        return [block.name, block.arguments]
    return block.text if isinstance(block, Text) else block.content
