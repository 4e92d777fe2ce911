"""Lists what a release promises, one line each. `python -m tests.promises.surface` rewrites `surface.txt`.

An optional keyword, a field, a flag and a config key each have their own line, so that a change which keeps every
promise only adds lines.
"""

import ast
import asyncio
import dataclasses
import importlib
import inspect
import pkgutil
import re
import textwrap
import tomllib
import types
import typing
from pathlib import Path, PurePath

import msgspec
import msgspec.inspect as schema
import typer.main

import quiesce
import quiesce.contracts
from quiesce import Kernel
from quiesce._loader._marks import marks_of
from quiesce._mounts._hooks import Specs
from quiesce._values._config import KernelKeys
from quiesce.chat._http._routes import ROUTES as CHAT_ROUTES
from quiesce.cli._app import _build
from quiesce.contracts.model import Backend
from quiesce.drivers.nats._settings import Settings as NatsSettings
from quiesce.testing import INVARIANTS, _pytest_plugin
from quiesce_plugins.models.models._routing import Policy
from quiesce_plugins.ops import health
from quiesce_plugins.ops.inspector._api import Api
from quiesce_plugins.ops.inspector._routes import routes
from tests.support import ROOT

SNAPSHOT = Path(__file__).with_name("surface.txt")
MODULES = [
    *(f"quiesce{name}" for name in ("", ".adapters", ".admin", ".chat", ".cli", ".drivers", ".testing")),
    *(f"quiesce.drivers.{name}" for name in ("memory", "nats", "sqlite")),
    *(module.name for module in pkgutil.iter_modules(quiesce.contracts.__path__, "quiesce.contracts.")),
]
MADE_BY_THE_KERNEL = {"Generation", "Plugin", "Run", "State", "Stream", "Transaction", "Turn", "World"}
INTERNAL_FIELDS = {
    *(f"Driver.{name}" for name in ("applies_updates", "outside", "quiet_for")),
    *(f"Batch.{name}" for name in ("lanes", "updates", "versions")),
    "TracedCall.digest",
    *(f"Trace.{name}" for name in ("options", "reads", "scans")),
    *(f"Entry.{name}" for name in ("arguments", "binding", "deliveries", "events", "log", "order", "seen")),
    *(f"Entry.{name}" for name in ("sketch", "time")),
}
ENTRY_POINTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
_PROTOCOLS = ("__aenter__", "__aiter__", "__call__", "__getitem__")
_FIXTURE = type(_pytest_plugin.kernel)
_UNEXPORTED = "(unexported)"
_EMPTY = inspect.Parameter.empty


def literal(value):
    """A default or a constant, with nothing of this process in it."""
    if isinstance(value, msgspec.Struct):
        return "{}"
    if isinstance(value, msgspec.Raw):
        return bytes(value).decode()
    if isinstance(value, PurePath):
        return repr(str(value))
    if isinstance(value, (set, frozenset)):
        return repr(sorted(value))
    return value.__name__ if callable(value) and hasattr(value, "__name__") else repr(value)


def default_of(field):
    """Of a struct's or a dataclass's field."""
    unset = (msgspec.NODEFAULT, dataclasses.MISSING)
    value = field.default if field.default_factory in unset else field.default_factory()
    return "" if any(value is each for each in unset) else f" = {literal(value)}"


class Python:
    """The exported names, and any class of ours that their signatures lead to."""

    def __init__(self):
        self._reached = []

    def lines(self):
        exported = []
        for module in (importlib.import_module(name) for name in MODULES if "._" not in name):
            for name in module.__all__:
                exported.append(value := getattr(module, name))
                yield from self._describe(f"{module.__name__}.{name}", value)
        for name, spec in vars(Specs).items():
            if not name.startswith("_"):
                yield from (f"hook {line}" for line in self._function(name, spec, bound=True))
        for kind in self._reached:  # grows while it is read
            if not any(kind is each for each in exported):
                yield from self._class(f"{_UNEXPORTED} {kind.__name__}", kind)

    def _describe(self, name, value):
        if typing.get_origin(value):
            yield f"{name} = {self.annotation(value)}"
        elif inspect.isclass(value):
            yield from self._class(name, value)
        elif inspect.isfunction(value):
            yield from self._function(name, value)
        elif value is INVARIANTS:
            yield from (f"{name}[{key!r}]" for key in value)
        else:
            yield f"{name} = {value!r}" if isinstance(value, (str, int, float, tuple)) else name

    def annotation(self, kind):
        origin, inner = typing.get_origin(kind), typing.get_args(kind)
        if isinstance(kind, list):
            return f"[{', '.join(map(self.annotation, kind))}]"
        if origin is typing.Annotated:
            return self.annotation(inner[0])
        if origin is typing.Literal:
            return " | ".join(map(repr, inner))
        if origin in (typing.Union, types.UnionType):
            return " | ".join(map(self.annotation, inner))
        if origin:
            return f"{self.annotation(origin)}[{', '.join(map(self.annotation, inner))}]"
        if inspect.isclass(kind) and kind.__module__.startswith("quiesce") and kind not in self._reached:
            self._reached.append(kind)
        names = {None: "None", types.NoneType: "None", ...: "..."}
        return names.get(kind) or getattr(kind, "__forward_arg__", None) or getattr(kind, "__name__", kind)

    def _function(self, name, function, *, bound=False):
        signature, shown = inspect.signature(function), []
        for each in list(signature.parameters.values())[bound:]:
            text = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "") + each.name
            text += "" if each.annotation is _EMPTY else f": {self.annotation(each.annotation)}"
            text += "" if each.default is _EMPTY else f" = {literal(each.default)}"
            if each.kind is each.KEYWORD_ONLY and each.default is not _EMPTY:
                yield f"{name}(*, {text})"
            else:
                shown += ["*"] if each.kind is each.KEYWORD_ONLY and "*" not in shown else []
                shown += [text, "/"] if each.kind is each.POSITIONAL_ONLY else [text]
        returns = "" if signature.return_annotation is _EMPTY else f" -> {self.annotation(signature.return_annotation)}"
        original = inspect.unwrap(function)
        opens = original is not function and inspect.isasyncgenfunction(original)
        how = " [async]" if inspect.iscoroutinefunction(function) else " [async with]" if opens else ""
        yield f"{name}({', '.join(shown)}){returns}{how}"

    def _class(self, name, kind):
        bases = [base.__name__ for base in kind.__bases__ if base not in (object, typing.Generic)]
        bases = [base for base in bases if not base.startswith("_")]
        yield f"{name}: class({', '.join(bases)})".removesuffix("()")
        fields = dict(self._fields(name, kind))
        yield from filter(None, fields.values())
        if not fields and "__init__" in vars(kind) and typing.Protocol not in kind.__bases__:
            yield from (f"{name}.{each}" for each in _assigned(kind.__init__))
            if kind.__name__ not in MADE_BY_THE_KERNEL:
                yield from self._function(name, kind.__init__, bound=True)
        annotated = inspect.get_annotations(kind)
        for member in {**annotated, **vars(kind)}:
            hidden = member.startswith(("_", "test_", "pytestmark")) and member not in _PROTOCOLS
            if not hidden and member not in fields:
                yield from self._member(f"{name}.{member}", vars(kind).get(member, _EMPTY), annotated.get(member))

    def _member(self, name, value, annotation):
        if isinstance(value, property):
            yield f"{name}: {self.annotation(inspect.signature(value.fget).return_annotation)}"
        elif inspect.isfunction(function := getattr(value, "__func__", value)):
            yield from self._function(name, function, bound=not isinstance(value, staticmethod))
        elif isinstance(value, _FIXTURE):
            yield f"{name}: fixture"
        else:
            yield f"{name}: {self.annotation(annotation)}" if annotation else f"{name} = {literal(value)}"

    def _fields(self, name, kind):
        is_struct = issubclass(kind, msgspec.Struct)
        if not is_struct and not dataclasses.is_dataclass(kind):
            return
        if is_struct and (tag := kind.__struct_config__.tag):
            yield "", f"{name} has the tag {tag!r}"
        for field in msgspec.structs.fields(kind) if is_struct else dataclasses.fields(kind):
            if field.name.startswith("_") or f"{kind.__name__}.{field.name}" in INTERNAL_FIELDS:
                yield field.name, None
                continue
            order = kind.__match_args__
            place = f" [argument {order.index(field.name) + 1}]" if field.name in order else " [keyword]"
            place = "" if name.startswith(_UNEXPORTED) else place  # nobody can construct one
            yield field.name, f"{name}.{field.name}: {self.annotation(field.type)}{default_of(field)}{place}"


def _assigned(method):
    """The public attributes that a method sets."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))):
        is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_set and getattr(node.value, "id", "") == "self" and not node.attr.startswith("_"):
            yield node.attr


def commands(command, name):
    arguments = []
    for each in command.params:
        default = "" if each.default is None else f" = {literal(each.default)}"
        if each.param_type_name == "argument":
            text = each.name.upper() + ("..." if each.nargs < 0 else "")
            arguments.append(text if each.required else f"[{text}{default}]")
        elif not each.hidden:
            value = "" if each.is_flag else f" VALUE{'...' if each.multiple else ''}"
            yield f"command {name} {'|'.join([*each.opts, *each.secondary_opts])}{value and value + default}"
    yield " ".join(["command", name, *arguments])
    if hasattr(command, "list_commands"):
        context = command.context_class(command)
        for verb in command.list_commands(context):
            yield from commands(command.get_command(context, verb), f"{name} {verb}")


def keys(prefix, kind, default=""):
    """The lines of a value in a config or a request, and of all that it can hold."""
    options = _options(kind)
    yield f"{prefix}: {' | '.join(sorted(map(_word, options)))}{default}"
    for option in options:
        if isinstance(option, schema.DictType) and not isinstance(option.value_type, schema.AnyType):
            yield from keys(f"{prefix}.NAME", option.value_type)
        elif isinstance(option, schema.CollectionType):
            yield from keys(f"{prefix}[]", option.item_type)
        elif hasattr(option, "fields"):
            yield from fields(f"{prefix}.", option)


def fields(prefix, struct):
    for field in (struct if isinstance(struct, schema.Type) else schema.type_info(struct)).fields:
        yield from keys(prefix + field.encode_name, field.type, " (required)" if field.required else default_of(field))


def _options(kind):
    if isinstance(kind, schema.Metadata):
        return _options(kind.type)
    if isinstance(kind, schema.UnionType):
        return [each for option in kind.types for each in _options(option) if not isinstance(each, schema.NoneType)]
    return [kind]


def _word(kind):
    if isinstance(kind, schema.LiteralType):
        return " | ".join(map(repr, kind.values))
    if isinstance(kind, schema.CustomType):
        return kind.cls.__name__.lower()
    if isinstance(kind, schema.DictType) or hasattr(kind, "fields"):
        return "table"
    return "list" if isinstance(kind, schema.CollectionType) else type(kind).__name__.removesuffix("Type").lower()


def config():
    yield from fields("config ", KernelKeys)
    yield from fields("config nats.", NatsSettings)
    yield from fields("config models.NAME.", Policy)
    for name, struct, top_level in _settings():
        yield from fields("config " if top_level else f"config plugin.{name}.", struct)


def _settings():
    for name, module in ENTRY_POINTS["quiesce"].items():
        for member in vars(importlib.import_module(module)).values():
            yield from ((name, member, mark.options["top_level"]) for mark in marks_of(member) if mark.kind == "config")


async def mounted():
    """What a kernel mounts with every plugin's switches on."""
    switches = {
        name: {field.encode_name: True for field in schema.type_info(struct).fields if field.default is False}
        for name, struct, top_level in _settings()
        if not top_level
    }
    tools = {
        "files": {"root": "."},
        "shell": {},
        "fetch": {},
        "search": {"provider": "searxng", "url": "http://127.0.0.1"},
    }
    async with Kernel({"url": "memory://", "plugin": switches, "tools": tools}, role="inspector") as kernel:
        assert not [each for each in kernel.plugins if each.error], kernel.plugins
        mounts, lines = kernel.mounts, []
        for backend in mounts.services(Backend).values():
            lines += fields(f"config models.NAME({backend.name}).", backend.settings)
        for tool in (tool for tool in mounts.tools.values() if tool.kind == "tool"):
            required = tool.input_schema.get("required", [])
            lines.append(f"tool {tool.name}({', '.join(required)}) [{tool.effect}]")
            lines += [f"tool {tool.name}({name}=)" for name in tool.input_schema["properties"] if name not in required]
        return lines + [f"handler {name}" for name in mounts.handlers]


def others():
    for group, names in ENTRY_POINTS.items():
        yield f"entry-point group {group}"
        if group in ("quiesce", "quiesce.drivers"):
            yield from (f"{'plugin' if group == 'quiesce' else 'url scheme'} {name}" for name in names)
    yield from (f"route {route}" for route in (health.ROUTE, health.METRICS_ROUTE))
    yield from (f"route {method} {path.replace(':path', '')}" for method, path, _ in CHAT_ROUTES)
    for route in routes(Api):
        yield f"route {route.method} {route.path}"
        yield from fields(f"route {route.method} {route.path} ", route.takes)
    for name, member in vars(_pytest_plugin).items():
        if isinstance(member, _FIXTURE):
            yield f"fixture {name}"
    for file in [*(ROOT / "kernel").rglob("*.py"), *(ROOT / "plugins").rglob("*.py")]:
        yield from (f"environment {name}" for name in re.findall(r'environ\.get\("(QUIESCE_\w+)"', file.read_text()))


def surface():
    app = typer.main.get_command(_build([]))
    return sorted({*Python().lines(), *commands(app, "quiesce"), *config(), *asyncio.run(mounted()), *others()})


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in surface()))
