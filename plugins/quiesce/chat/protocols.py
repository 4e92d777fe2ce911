"""What the plugin of a chat protocol builds its routes from. It imports Starlette, so import it on first use.

The plugin itself provides a `quiesce.contracts.chat.ChatProtocol`.
"""

from quiesce.shared.responses import Emit, Event, EventStream

from ._http._files import file_from_data, file_from_url, url_of
from ._http._visit import Decision, Visit
from ._messages import Change, growth

__all__ = [
    "Change", "Decision", "Emit", "Event", "EventStream", "Visit", "file_from_data", "file_from_url", "growth",
    "url_of",
]  # fmt: skip
