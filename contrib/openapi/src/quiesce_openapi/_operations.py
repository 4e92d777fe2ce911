"""One operation as a tool: its arguments, where each of them goes, and whether it can be repeated."""

import re
from typing import Any, NamedTuple

from quiesce import InvalidInput

from ._document import Document, Listed
from ._schemas import Translator, is_file, is_true, marked

FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"
JSON = "application/json"
_EFFECTS = {"get": "none", "head": "none", "options": "none", "put": "idempotent", "delete": "idempotent"}
_STYLES = {
    "path": ("simple", "label", "matrix"),
    "query": ("form", "spaceDelimited", "pipeDelimited", "deepObject"),
    "header": ("simple",),
    "cookie": ("form", "cookie"),
}
_OUR_HEADERS = ("accept", "authorization", "content-type")  # OpenAPI says to ignore these as parameters
_IDEMPOTENCY = re.compile(r"(x-)?idempoten(cy|ce)[-_]?(key|token)", re.IGNORECASE)
_ANY_BRANCH = ("allOf", "anyOf", "oneOf")
_IN_A_FIELD = (*_ANY_BRANCH, "items")


class Parameter(NamedTuple):
    place: str
    name: str
    style: str
    explode: bool
    is_json: bool = False


class Body(NamedTuple):
    media_type: str
    schema: Any  # as the document has it
    encoding: dict[str, Any]
    files: set[str]  # the fields that are files


class Key(NamedTuple):
    """Where an idempotency key goes."""

    place: str
    name: str
    is_uuid: bool = False


class Operation(NamedTuple):
    method: str
    path: str
    description: str
    parameters: dict[str, Parameter]  # by the name of the argument
    body: Body | None
    body_argument: str
    key: Key | None
    accepts: str | None
    input_schema: dict[str, Any]
    output_schema: dict[str, Any]

    @property
    def effect(self) -> str:
        return _EFFECTS.get(self.method, "idempotent" if self.key else "once")


def is_json(media_type: str) -> bool:
    return bool(re.search(r"[/+]json$", essence(media_type)))


def essence(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()


class Operations:
    def __init__(self, document: Document, idempotency_header: str | None) -> None:
        self._document = document
        self._idempotency_header = idempotency_header
        self._requests = Translator(document, "request")
        self._uploads = Translator(document, "upload")
        self._responses = Translator(document, "response")

    def build(self, listed: Listed) -> Operation:
        spec = self._document.follow(listed.spec)
        declared = self._declared(listed, spec)
        request = self._document.follow(spec.get("requestBody"))
        body = self._body(request)
        key = None if listed.method in _EFFECTS else self._key(declared, body)
        parameters = dict[str, Parameter]()
        properties = {}
        required = []
        for (place, name), each in declared.items():
            argument = name if name not in parameters else f"{place}_{name}"
            parameters[argument], properties[argument] = _parameter(each), _described(_schema_of(each), each)
            if key and (place, name) == key[:2]:
                properties[argument] = {"type": "string", "description": "Leave it out: it is filled in."}
            elif place == "path" or (is_true(each.get("required")) and not _is_ours(place, name)):
                required.append(argument)
        body_argument = "body_body" if "body" in parameters else "body"
        if body:
            is_raw = not is_json(body.media_type) and essence(body.media_type) not in (FORM, MULTIPART)
            properties[body_argument] = _described({"type": "file"} if is_raw else self._needed(body, key), request)
            required += [body_argument] if is_true(request.get("required")) else []
        translator = self._uploads if body and (is_raw or body.files) else self._requests
        inputs = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        description = str(spec.get("summary") or spec.get("description") or f"{listed.method.upper()} {listed.path}")
        accepts, output = self._response(listed.name, spec)
        return Operation(
            listed.method, listed.path, description.strip(), parameters, body, body_argument, key, accepts,
            translator.standalone(inputs), output,
        )  # fmt: skip

    def _declared(self, listed: Listed, spec: dict[str, Any]) -> dict[tuple[str, str], dict[str, Any]]:
        declared = {}
        for each in map(self._document.follow, [*listed.shared, *(spec.get("parameters") or ())]):
            if each.get("in") not in _STYLES or each.get("name") is None:
                raise InvalidInput(f'a parameter needs a "name", and an "in" of {", ".join(_STYLES)}: {each!r:.80}')
            declared[each["in"], str(each["name"])] = each
        for name in re.findall(r"\{([^{}]+)\}", listed.path):
            declared.setdefault(("path", name), {"in": "path", "name": name, "schema": {"type": "string"}})
        return declared

    def _body(self, request: dict[str, Any]) -> Body | None:
        content = request.get("content")
        if not content:
            return None
        declared = min(content, key=_preference)
        media = self._document.follow(content[declared])
        schema = media.get("schema") or {}
        if schema.get("properties") == {} and schema.get("additionalProperties") is False and essence(declared) == FORM:
            return None  # as Stripe writes that there is none
        is_bytes = any(map(is_file, self._document.parts(schema)))
        media_type = declared if "*" not in declared else "application/octet-stream" if is_bytes else JSON
        fields = self._fields(schema) if essence(media_type) == MULTIPART else {}
        files = {name for name, inner in fields.items() if any(map(is_file, self._document.parts(inner, _IN_A_FIELD)))}
        return Body(media_type, schema, media.get("encoding") or {}, files)

    def _fields(self, schema: Any) -> dict[str, Any]:
        branches = self._document.parts(schema, _ANY_BRANCH)
        return {name: inner for part in branches for name, inner in (part.get("properties") or {}).items()}

    def _key(self, declared: dict[tuple[str, str], dict[str, Any]], body: Body | None) -> Key | None:
        named = (self._idempotency_header or "").lower()
        for (place, name), each in declared.items():
            if (place == "header" and name.lower() == named) or (place != "path" and _IDEMPOTENCY.fullmatch(name)):
                return Key(place, name, self._is_uuid(_schema_of(each)))
        if self._idempotency_header:
            return Key("header", self._idempotency_header)
        own = (self._document.follow(body.schema).get("properties") or {}) if body else {}
        return next((Key("body", name, self._is_uuid(own[name])) for name in own if _IDEMPOTENCY.fullmatch(name)), None)

    def _is_uuid(self, schema: Any) -> bool:
        return any(part.get("format") == "uuid" for part in self._document.parts(schema))

    def _needed(self, body: Body, key: Key | None) -> Any:
        """The body's schema, without the need for a key that is filled in."""
        if not key or key.place != "body":
            return body.schema
        schema = self._document.follow(body.schema)
        filled = {key.name: {"type": "string", "description": "Leave it out: it is filled in."}}
        required = [name for name in schema.get("required") or () if name != key.name]
        return schema | {"properties": schema["properties"] | filled, "required": required}

    def _response(self, name: str, spec: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
        """A result needs no type, so an operation is kept even if that cannot be read."""
        try:
            answers = (answer for status, answer in (spec.get("responses") or {}).items() if status.startswith("2"))
            content = self._document.follow(next(answers, None)).get("content") or {}
            media_type = next(filter(is_json, content), None)
            if media_type:
                return media_type, self._responses.standalone(self._document.follow(content[media_type]).get("schema"))
        except (InvalidInput, AttributeError, TypeError) as error:
            self._document.problems.append(f'the result of "{name}" has no type: {error}')
        return None, {}

    def without_read_only(self, operation: Operation, args: dict[str, Any]) -> dict[str, Any]:
        """So that what a GET returned can be changed and sent back."""
        if not operation.body or operation.body_argument not in args:
            return args
        return args | {operation.body_argument: self._writable(args[operation.body_argument], operation.body.schema)}

    def _writable(self, value: Any, schema: Any) -> Any:
        if isinstance(value, list):
            items = {"allOf": [part["items"] for part in self._document.parts(schema) if "items" in part]}
            return [self._writable(item, items) for item in value]
        if not isinstance(value, dict):
            return value
        hidden = marked(self._document, schema, "readOnly")
        inner = dict[str, Any]()
        for part in self._document.parts(schema):
            inner |= part.get("properties") or {}
        return {name: self._writable(each, inner.get(name)) for name, each in value.items() if name not in hidden}


def _preference(media_type: str) -> int:
    kind = essence(media_type)
    return [kind == JSON, is_json(kind), kind == FORM, kind == MULTIPART, True].index(True)


def _is_ours(place: str, name: str) -> bool:
    return place == "header" and name.lower() in _OUR_HEADERS


def _parameter(spec: dict[str, Any]) -> Parameter:
    styles = _STYLES[spec["in"]]
    style = spec["style"] if spec.get("style") in styles else styles[0]
    explode = is_true(spec.get("explode", style == "form"))
    return Parameter(spec["in"], str(spec["name"]), style, explode, any(map(is_json, spec.get("content") or ())))


def _schema_of(parameter: dict[str, Any]) -> Any:
    holder = next(iter((parameter.get("content") or {}).values()), parameter)
    return holder.get("schema") or {}


def _described(schema: Any, holder: dict[str, Any]) -> Any:
    if not isinstance(schema, dict) or not holder.get("description"):
        return schema
    return schema | {"description": holder["description"]}
