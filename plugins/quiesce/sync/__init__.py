"""quiesce for code that is not async: a web app's threads, a task queue's workers, a script."""

from ._blocking import Blocking
from ._client import Client

__all__ = ["Blocking", "Client"]
