"""From an OpenAPI 3 document to operations, each with plain JSON Schemas."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from quiesce import InvalidInput

_METHODS = ("get", "head", "put", "delete", "post", "patch")


class Operation(NamedTuple):
    name: str
    method: str
    path: str
    description: str
    places: dict[str, tuple[str, str]]  # each argument's place (path, query, header or body) and its name there
    input_schema: dict[str, Any]
    output_schema: dict[str, Any]


class Document:
    def __init__(self, path: Path) -> None:
        try:
            decode = msgspec.json.decode if path.suffix == ".json" else msgspec.yaml.decode
            self._root = msgspec.to_builtins(decode(path.read_text("utf-8-sig")), str_keys=True)
        except (OSError, ValueError) as error:
            raise InvalidInput(f"cannot read {path}: {error}") from None
        if not isinstance(self._root, dict) or not str(self._root.get("openapi")).startswith("3"):
            raise InvalidInput(f"{path} is not an OpenAPI 3 document")

    def operations(self) -> Iterator[Operation]:
        for path, item in self._root.get("paths", {}).items():
            for method in (method for method in _METHODS if method in item):
                yield self._operation(path, method, item[method], item.get("parameters", []))

    def _operation(self, path: str, method: str, spec: dict[str, Any], shared: list[Any]) -> Operation:
        declared = {(p["in"], p["name"]): p for p in map(self._follow, [*shared, *spec.get("parameters", [])])}
        body = self._follow(spec.get("requestBody", {}))
        if (schema := _json_schema(body)) is not None:
            declared["body", "body"] = {**body, "schema": schema}
        places, properties, required = dict[str, tuple[str, str]](), {}, []
        for (place, name), parameter in declared.items():
            if place != "cookie":
                places[key := name if name not in places else f"{place}_{name}"] = place, name
                properties[key] = parameter.get("schema", {}) | {
                    k: parameter[k] for k in ["description"] if k in parameter
                }
                required += [key] * (place == "path" or bool(parameter.get("required")))
        answer: dict[str, Any] = next(
            (self._follow(r) for status, r in spec.get("responses", {}).items() if status.startswith("2")), {}
        )
        inputs = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        name = spec.get("operationId") or re.sub(r"\W+", "_", f"{method} {path}").strip("_")
        description = spec.get("summary") or spec.get("description") or f"{method.upper()} {path}"
        return Operation(
            name,
            method,
            path,
            description,
            places,
            self._standalone(inputs),
            self._standalone(_json_schema(answer) or {}),
        )

    def _follow(self, node: Any) -> Any:
        for _ in range(20):
            if "$ref" not in node:
                return node
            node = self._resolve(node["$ref"])
        raise InvalidInput("its references go round in a circle")

    def _resolve(self, reference: str) -> Any:
        node = self._root if reference.startswith("#/") else {}
        for step in reference.split("/")[1:] or [reference]:
            if not isinstance(node, dict) or (node := node.get(step.replace("~1", "/").replace("~0", "~"))) is None:
                raise InvalidInput(f'the reference "{reference}" is not in the document, and none is fetched')
        return node

    def _standalone(self, schema: dict[str, Any]) -> dict[str, Any]:
        """The schema with the components that it uses, and OpenAPI 3.0's own keywords translated."""
        definitions: dict[str, Any] = {}

        def translate(node: Any) -> Any:
            if isinstance(node, list):
                return [translate(item) for item in node]
            if not isinstance(node, dict):
                return node
            plain = {key: translate(value) for key, value in node.items()}
            if isinstance(reference := node.get("$ref"), str):
                if (name := re.sub(r"\W", "_", reference.removeprefix("#/components/schemas/"))) not in definitions:
                    definitions[name] = {}
                    definitions[name] = translate(self._resolve(reference))
                plain["$ref"] = f"#/$defs/{name}"
            for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
                if isinstance(plain.get(flag), bool) and plain.pop(flag) and bound in plain:
                    plain[flag] = plain.pop(bound)
            return {"anyOf": [plain, {"type": "null"}]} if plain.get("nullable") is True else plain

        translated: dict[str, Any] = translate(schema)
        return translated | ({"$defs": definitions} if definitions else {})


def _json_schema(holder: dict[str, Any]) -> Any:
    return next((media.get("schema", {}) for kind, media in holder.get("content", {}).items() if "json" in kind), None)
