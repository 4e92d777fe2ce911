"""The name for whoever puts a file in a message. Its code is in `quiesce.shared.documents`."""

from quiesce.shared.documents import document

__all__ = ["document"]
