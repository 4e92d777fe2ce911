"""Arguments as a request. Most of OpenAPI's styles are those of RFC 6570, which uritemplate does."""

import base64
import mimetypes
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import msgspec
import uritemplate

from quiesce import InvalidInput

from ._operations import FORM, JSON, MULTIPART, Body, Operation, Parameter, essence, is_json
from ._schemas import is_true

_OPERATORS = {"simple": "", "label": ".", "matrix": ";", "form": "?", "cookie": "?"}
_DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C"}
_Part = tuple[str, tuple[str | None, bytes, str | None]]


def request_of(operation: Operation, args: dict[str, Any], key: str) -> dict[str, Any]:
    """What httpx2 needs to build it. `key` goes where the operation takes one, unless the caller gave its own."""
    values = {each: args[name] for name, each in operation.parameters.items() if args.get(name) is not None}
    body = args.get(operation.body_argument, msgspec.UNSET)
    if operation.key and operation.key.place == "body":
        body = {operation.key.name: key} | (body or {})
    elif operation.key and not any(each[:2] == operation.key[:2] for each in values):
        values[Parameter(*operation.key[:2], "simple" if operation.key.place == "header" else "form", False)] = key
    path, _, fixed = operation.path.partition("#")[0].partition("?")
    query = [fixed]
    cookies = list[str]()
    headers = {"accept": f"{operation.accepts}, */*;q=0.5"} if operation.accepts else {}
    for parameter, value in values.items():
        value = msgspec.json.encode(value).decode() if parameter.is_json else value
        if parameter.place == "path":
            path = path.replace(f"{{{parameter.name}}}", _segment(parameter, value))
        elif parameter.place == "header":
            headers[parameter.name.lower()] = _header(parameter, value)
        else:
            (query if parameter.place == "query" else cookies).extend(_pairs(parameter, value))
    if "{" in path or {".", ".."} & {*path.split("/")}:
        raise InvalidInput(f'"{path}" cannot be a path')
    headers |= {"cookie": "; ".join(cookies)} if cookies else {}
    url = "?".join(filter(None, [path, "&".join(filter(None, query))]))
    sent = _content(operation.body, body) if operation.body and body is not msgspec.UNSET else {}
    return sent | {"method": operation.method, "url": url, "headers": sent.get("headers", {}) | headers}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _texts(value: Any) -> Any:
    """No style goes deeper than one level, so what is deeper goes as JSON."""
    if isinstance(value, dict):
        return {key: _text(inner) for key, inner in value.items() if inner is not None}
    return [_text(item) for item in value if item is not None] if isinstance(value, list) else _text(value)


def _flat(value: Any) -> list[str]:
    texts = _texts(value)
    if isinstance(texts, dict):
        return [text for pair in texts.items() for text in pair]
    return texts if isinstance(texts, list) else [texts]


def _expand(parameter: Parameter, value: Any) -> str:
    name = quote(parameter.name, safe="")
    template = f"{{{_OPERATORS[parameter.style]}{name}{'*' if parameter.explode else ''}}}"
    return uritemplate.expand(template, {name: _texts(value)})


def _segment(parameter: Parameter, value: Any) -> str:
    text = _expand(parameter, value)
    if text in ("", ".", ".."):
        raise InvalidInput(f'"{text}" cannot be a part of a path')
    return text


def _header(parameter: Parameter, value: Any) -> str:
    is_exploded = parameter.explode and isinstance(value, dict)
    text = ",".join(map("=".join, _texts(value).items()) if is_exploded else _flat(value)).strip()
    if not (text.isascii() and text.isprintable()):
        raise InvalidInput(f'the header "{parameter.name}" takes only printable ASCII')
    return text


def _pairs(parameter: Parameter, value: Any) -> list[str]:
    """Each is `name=value`, encoded."""
    if parameter.style == "deepObject":
        return [f"{quote(name, safe='')}={quote(text, safe='')}" for name, text in _bracketed(parameter.name, value)]
    if parameter.style in _DELIMITERS and not parameter.explode:
        joined = _DELIMITERS[parameter.style].join(quote(text, safe="") for text in _flat(value))
        return [f"{quote(parameter.name, safe='')}={joined}"] if joined else []
    return [*filter(None, _expand(parameter._replace(style="form"), value).removeprefix("?").split("&"))]


def _bracketed(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """OpenAPI defines this for flat objects. For the rest it is as Stripe, Rails and PHP read it."""
    if value in ({}, []):
        yield name, ""
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _bracketed(f"{name}[{key}]", inner)
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from _bracketed(f"{name}[{at if isinstance(item, dict | list) else ''}]", item)
    elif value is not None:
        yield name, _text(value)


def _content(body: Body, value: Any) -> dict[str, Any]:
    kind = essence(body.media_type)
    media_type = body.media_type
    if kind in (FORM, MULTIPART) and not isinstance(value, dict):
        raise InvalidInput("the body must be an object")
    if kind == MULTIPART:
        return {"files": [part for name, inner in value.items() for part in _parts(body, name, inner)]}
    if kind == FORM:
        content = "&".join(pair for name, inner in value.items() for pair in _field(body, name, inner)).encode()
    elif is_json(kind):
        content = msgspec.json.encode(value)
    else:
        content = _bytes(value)
        media_type = value.get("media_type", media_type) if isinstance(value, dict) else media_type
    return {
        "content": content,
        "headers": {"content-type": _header(Parameter("header", "type", "", False), media_type)},
    }


def _field(body: Body, name: str, value: Any) -> list[str]:
    """With no style, an object goes as JSON, and a list as one field for each item."""
    encoding = body.encoding.get(name) or {}
    if value is None:
        return []
    has_style = "style" in encoding or "explode" in encoding
    if not has_style and (isinstance(value, dict) or is_json(encoding.get("contentType", ""))):
        value = _text(value)
    style = encoding.get("style", "form")
    return _pairs(Parameter("query", name, style, is_true(encoding.get("explode", style == "form"))), value)


def _parts(body: Body, name: str, value: Any) -> Iterator[_Part]:
    encoding = body.encoding.get(name) or {}
    declared = encoding.get("contentType", "").partition(",")[0].strip()
    declared = None if "*" in declared else declared or None
    if name not in body.files and encoding.get("style") == "deepObject":
        yield from ((key, (None, text.encode(), None)) for key, text in _bracketed(name, value))
        return
    for item in value if isinstance(value, list) and not is_json(declared or "") else [value]:
        if name in body.files and isinstance(item, str | dict):
            about = item if isinstance(item, dict) else {}
            file_name = about.get("name", name)
            media_type = about.get("media_type") or mimetypes.guess_type(file_name)[0] or declared
            yield name, (file_name, _bytes(item), media_type and _header(Parameter("", "type", "", False), media_type))
        elif item is not None:
            yield name, (None, _text(item).encode(), declared or (JSON if isinstance(item, dict | list) else None))


def _bytes(file: str | dict[str, str]) -> bytes:
    if isinstance(file, str):
        return file.encode()
    if ("text" in file) == ("base64" in file):
        raise InvalidInput('a file needs either "text" or "base64"')
    try:
        return (
            file["text"].encode()
            if "text" in file
            else base64.b64decode("".join(file["base64"].split()), validate=True)
        )
    except ValueError:
        raise InvalidInput("a file's base64 is not valid") from None
