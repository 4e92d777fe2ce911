"""The messages that start a turn, from a message or from an event."""

from quiesce import Event, InvalidInput, Turn
from quiesce.contracts.agent import PROMPT_OPTION, TRUSTED_OPTION
from quiesce.contracts.marking import NOTICE, mark, unmark
from quiesce.contracts.messages import Message, Text
from quiesce.contracts.prompts import Revision, read_prompt, revision_in, with_files_as_text


def prompt_of(turn: Turn, event: Event) -> tuple[list[Message], Revision | None]:
    template = turn.options.get(PROMPT_OPTION)
    if event.subject == "message" and not template:
        return [*map(with_files_as_text, read_prompt(event.data))], revision_in(event.data)
    marked: list[str] = []

    def as_data(text: str) -> str:
        if turn.options.get(TRUSTED_OPTION):
            return text
        marked.append(text)
        return mark(text)

    if not template and isinstance(event.data, str):
        text = as_data(event.data)
    else:
        text = event.render(template or "Event {subject}: {data}", as_data)
    if not unmark(text).strip():
        raise InvalidInput("the prompt is empty")
    return [Message("user", [Text(text), Text(NOTICE)] if marked else [Text(text)])], None
