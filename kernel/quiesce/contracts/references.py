"""Following a JSON Schema's `$ref`. Nothing is ever fetched."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

__all__ = ["resolve"]


def resolve(root: Mapping[str, Any], reference: str) -> Any:
    """What a local reference points to, or an empty schema, which allows anything."""
    if reference != "#" and not reference.startswith("#/"):
        return _anchored(root, reference) or {}
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(step)] if isinstance(node, list) else node[step]
        except (LookupError, TypeError, ValueError):
            return {}
    return node


def _anchored(node: Any, reference: str) -> Any:
    if isinstance(node, Mapping) and reference in (node.get("$id"), f"#{node.get('$anchor')}"):
        return node
    children = node.values() if isinstance(node, Mapping) else node if isinstance(node, list) else ()
    return next(filter(None, (_anchored(child, reference) for child in children)), None)
