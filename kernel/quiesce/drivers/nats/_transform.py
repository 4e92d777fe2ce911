"""A stream with a `subject_transform` stores a message under another subject than the one it was published on."""

import re
from typing import Any

_WILDCARD = re.compile(r"\$(\d+)|\{\{\s*[wW]ildcard\s*\(\s*(\d+)\s*\)\s*\}\}")
_MADE_UP = re.compile(r"\{\{\s*([pP]artition|[rR]andom)\s*\(.*\)\s*\}\}")  # one token, which says nothing


class Transform:
    def __init__(self, config: dict[str, Any]) -> None:
        self.source: str = config.get("src") or ">"
        self._places: list[int] = []  # for each token of the destination, which of the source's wildcards it is, or 0
        self._is_understood = True
        pattern = []
        for token in config["dest"].split("."):
            wildcard = _WILDCARD.fullmatch(token)
            self._places.append(int(wildcard[1] or wildcard[2]) if wildcard else 0)
            if wildcard or _MADE_UP.fullmatch(token):
                pattern.append("*")
            else:
                pattern.append(token)
                self._is_understood &= "{{" not in token
        self.destination = ".".join(pattern)

    @property
    def can_be_undone(self) -> bool:
        wildcards = range(1, self.source.split(".").count("*") + 1)
        return self._is_understood and set(self._places).issuperset(wildcards)

    def undo(self, stored: str) -> str:
        """The subject that a message was published on. `stored` must match the `destination`."""
        tokens = stored.split(".")
        published = []
        wildcards = 0
        for token in self.source.split("."):
            if token == "*":
                wildcards += 1
                published.append(tokens[self._places.index(wildcards)])
            elif token == ">":
                published += tokens[len(self._places) - 1 :]
            else:
                published.append(token)
        return ".".join(published)


def transform_of(stream_config: dict[str, Any]) -> Transform | None:
    config = stream_config.get("subject_transform")
    if config and config.get("dest"):
        return Transform(config)
    return None
