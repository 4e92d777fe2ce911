"""Hypothesis strategies for events, and for any tool's arguments."""

from collections.abc import Mapping
from typing import Any

from hypothesis import strategies as st

from quiesce import Event, InvalidInput, Tool, json_schema
from quiesce.lowlevel import copy_json
from quiesce.shared.schemas import map_inner, resolve

_TOKEN = st.text("abcxyz019-_", min_size=1, max_size=6)
_RECURSION = 2


def events(subject: str, data: Any = None) -> st.SearchStrategy[Event]:
    """Events on subjects that match a pattern. `data` is a strategy, a type, a JSON Schema or None."""
    parts = {"*": _TOKEN, ">": st.lists(_TOKEN, min_size=1, max_size=3).map(".".join)}
    subjects = st.tuples(*(parts.get(token, st.just(token)) for token in subject.split("."))).map(".".join)
    if not isinstance(data, st.SearchStrategy):
        data = st.none() if data is None else _values(data if isinstance(data, Mapping) else json_schema(data))
    return st.builds(Event, subjects, data)


def arguments(tool: Tool) -> st.SearchStrategy[dict[str, Any]]:
    """Arguments that a mounted tool accepts, as in `arguments(kernel.mounts.tools["add"])`."""

    def accepted(args: dict[str, Any]) -> bool:
        try:
            tool.validate(args)
        except ValueError:
            return False
        return True

    return _values({**tool.input_schema, "type": "object"}).filter(accepted)


def _values(schema: Mapping[str, Any]) -> st.SearchStrategy[Any]:
    from hypothesis_jsonschema import from_schema

    def storable(value: Any) -> bool:
        try:
            copy_json(value, "the value")
        except InvalidInput:
            return False
        return True

    return from_schema(_unroll(schema, schema, ())).filter(storable)


def _unroll(node: Any, root: Mapping[str, Any], entered: tuple[str, ...]) -> Any:
    """Write references out, since the generator takes no recursion and would fetch those that are not local."""
    if not isinstance(node, Mapping):
        return node
    if not isinstance(reference := node.get("$ref"), str):
        kept = {key: value for key, value in node.items() if key not in ("$defs", "$schema")}
        return map_inner(kept, lambda inner: _unroll(inner, root, entered))
    if not reference.startswith("#"):
        raise InvalidInput(f'the reference "{reference}" is not local')
    return entered.count(reference) < _RECURSION and _unroll(resolve(root, reference), root, (*entered, reference))
