"""A turn in which the model neither says nor does anything has no answer to commit."""

from quiesce import Permanent
from quiesce.contracts.messages import Message, Text
from quiesce.contracts.model import Reply

from ._replies import spoken

_CORRECTION = "Your reply was empty. Give your answer or call a tool. If there is nothing to do, say so."


class Silence:
    def __init__(self, model: str) -> None:
        self.is_broken = False  # once the model has called a tool or answered, it may have nothing to add
        self._model = model
        self._corrected = False

    def check(self, reply: Reply) -> Message | None:
        """A correction, if the reply is empty. The model gets only one."""
        if self.is_broken or spoken(reply.message.text) or reply.stop == "refusal":
            return None
        if reply.stop == "max_tokens":
            raise Permanent(
                f"the model ran out of tokens before it answered: raise max_tokens in [models.{self._model}]"
            )
        if self._corrected:
            raise Permanent(f'the model "{self._model}" gave an empty answer, again after a correction')
        self._corrected = True
        return Message("user", [Text(_CORRECTION)])
