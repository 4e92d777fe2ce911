"""The subjects and streams of a namespace. Every name that comes from a user is encoded before it enters one."""

import base64
import re
from functools import lru_cache

ROOT = "_quiesce"
STREAMS = "QUIESCE_"

_PLAIN = re.compile(r"[A-Za-z0-9-][A-Za-z0-9_-]*")
_SEGMENTS = 6  # the rest of a deeper name shares one token


def token(name: str) -> str:
    if _PLAIN.fullmatch(name):
        return name
    return "_" + base64.urlsafe_b64encode(name.encode()).decode().rstrip("=")


def untoken(text: str) -> str:
    if text.startswith("_"):
        return base64.urlsafe_b64decode(text[1:] + "==").decode()
    return text


@lru_cache(maxsize=4096)
def _tokens(name: str) -> str:
    return ".".join(map(token, name.split("/", _SEGMENTS)))


class Tree:
    """Names with slashes, under one subject. Each segment is a token, so that the server can list a prefix."""

    def __init__(self, root: str) -> None:
        self._root = root + "."

    def subject(self, name: str) -> str:
        return self._root + _tokens(name)

    def name(self, subject: str) -> str:
        return "/".join(map(untoken, subject.removeprefix(self._root).split(".")))

    def under(self, prefix: str) -> str:
        """A filter that takes in every name with the prefix, and perhaps more."""
        return self._root + ".".join([*map(token, prefix.split("/", _SEGMENTS)[:-1]), ">"])


class Names:
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.root = f"{ROOT}.{namespace}"
        self.ledger = f"{self.root}.ledger"
        self.keys = Tree(f"{self.ledger}.key")
        self.logs = Tree(f"{self.ledger}.log")
        self.queue = f"{self.ledger}.queue"
        self.gate = f"{self.ledger}.gate"
        self.guard = f"{self.ledger}.guard"
        self.outside = "" if namespace == "default" else f"{namespace}."
        self.ledger_stream = STREAMS + namespace
        self.inbound_stream = f"{STREAMS}IN_{namespace}"
        self.bucket = f"quiesce-{namespace}-mounts"

    def wake(self, session: str) -> str:
        return f"{self.queue}.{token(session)}.wake"
