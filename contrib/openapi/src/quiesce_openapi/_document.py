"""Reading an OpenAPI 3 document, and listing its operations without looking into any."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from quiesce import InvalidInput
from quiesce.shared.schemas import Schema, look_up, parts
from quiesce.shared.text_files import read_text

_METHODS = ("get", "head", "options", "put", "delete", "post", "patch")
_LARGEST = 128 << 20
_LONGEST_CHAIN = 20


class Listed(NamedTuple):
    name: str
    method: str
    path: str
    spec: Any
    shared: Any  # the parameters of its path


class Document:
    def __init__(self, path: Path) -> None:
        self.problems: list[str] = []
        try:
            text = read_text(path, _LARGEST)
            self._root = msgspec.json.decode(text) if path.suffix.lower() == ".json" else _from_yaml(text)
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"cannot read {path}: {error}") from None
        if isinstance(self._root, dict) and "swagger" in self._root:
            raise InvalidInput(f"{path} is Swagger 2: convert it to OpenAPI 3")
        if not isinstance(self._root, dict) or not str(self._root.get("openapi")).strip().startswith("3"):
            raise InvalidInput(f'{path} is not an OpenAPI 3 document: it needs a version such as "openapi: 3.1.0"')
        if not isinstance(self._root.get("paths") or {}, dict):
            raise InvalidInput(f'"paths" of {path} is not an object')

    def operations(self) -> Iterator[Listed]:
        taken: set[str] = set()
        for path, item in (self._root.get("paths") or {}).items():
            try:
                item = {} if path.startswith("x-") else self.follow(item)
            except InvalidInput as error:
                self.problems.append(f'left out "{path}": {error}')
                continue
            for method, spec in ((key.lower(), spec) for key, spec in item.items() if key.lower() in _METHODS):
                by_path = re.sub(r"\W+", "_", f"{method} {path}").strip("_")
                given = spec.get("operationId") if isinstance(spec, dict) else None
                name = re.sub(r"\s+", "_", str(given or "").strip()) or by_path
                while name in taken:
                    name = f"{name}_{by_path}"
                taken.add(name)
                yield Listed(name, method, path, spec, item.get("parameters") or [])

    def follow(self, node: Any) -> dict[str, Any]:
        """An object, through its references. What stands beside one takes the place of what it leads to."""
        for _ in range(_LONGEST_CHAIN):
            node = {} if node is None else node
            if not isinstance(node, dict):
                raise InvalidInput(f"{node!r:.40} stands where an object should")
            if "$ref" not in node:
                return node
            target = self.resolve(node["$ref"])
            node = target | {k: v for k, v in node.items() if k != "$ref"} if isinstance(target, dict) else target
        raise InvalidInput("its references go round in a circle")

    def resolve(self, reference: str) -> Any:
        try:
            return look_up(self._root, reference)
        except LookupError:
            raise InvalidInput(f'the reference "{reference}" is not in the document, and none is fetched') from None

    def parts(self, schema: Any, keywords: tuple[str, ...] = ("allOf",)) -> Iterator[Schema]:
        """A schema, and those that it is made of."""
        return parts(self._root, schema, keywords)


def _from_yaml(text: str) -> Any:
    """As YAML 1.2, which OpenAPI asks for: `on`, `NO` and a date are text."""
    import yaml_rs

    last_wins = yaml_rs.DuplicateKeyPolicy.LastWins
    return _as_json(yaml_rs.loads(text, parse_datetime=False, duplicate_key_policy=last_wins))


def _as_json(node: Any) -> Any:
    if isinstance(node, list):
        return [_as_json(item) for item in node]
    if not isinstance(node, dict):
        return node
    plain = {str(key): _as_json(value) for key, value in node.items()}
    merged = plain.pop("<<", [])
    for defaults in merged if isinstance(merged, list) else [merged]:
        plain = defaults | plain if isinstance(defaults, dict) else plain
    return plain
