"""What a plugin's module declares, read without running any of it."""

import inspect
from collections.abc import Collection
from typing import Any

from .._mounts._hooks import Specs
from .._mounts._mount import contract_of
from .._values._config import Config, fields_of, refuse_unknown, type_info
from ._inject import Signature, provided_by
from ._marks import MARKED_HERE, Kind, marks_of
from ._source import Source


class Definition:
    def __init__(self, source: Source, *, fresh: bool = False) -> None:
        self.source = source
        self.name = source.name
        module, self.imported = source.load(fresh=fresh)
        try:
            members = [member for name in _names(module) if _is_own(member := getattr(module, name, None), module)]
            self._members = list({id(member): member for member in members}.values())
            self._marks = [(member, mark.kind) for member in self._members for mark in marks_of(member)]
            self.hooks: list[Any] = [m for m in self._members if isinstance(getattr(m, "quiesce_impl", None), dict)]
            reached = {id(mark) for member in self._members for mark in marks_of(member)}
            self.unreached = {id(m): name for m, name in getattr(module, MARKED_HERE, ()) if id(m) not in reached}
            self.provides = {function: provided_by(function) for function in self.marked("provide")}
            self._structs = {s: m.options["top_level"] for s in self.marked("config") for m in marks_of(s)}
            self._claims = {s: list(fields_of(type_info(s)) or ()) for s, top in self._structs.items() if top}
            self.sections = [name for names in self._claims.values() for name in names]
        except BaseException:
            self.imported.undo()
            raise

    def marked(self, *kinds: Kind) -> list[Any]:
        return list(dict.fromkeys(member for member, kind in self._marks if kind in kinds))

    def contracts(self) -> list[str]:
        return [*self.provides.values(), *map(contract_of, self._structs)]

    def analyse(self, contracts: Collection[str]) -> dict[Any, Signature]:
        """The signature of each of the plugin's functions, given the contracts that can be injected."""
        functions = self.marked("tool", "handler", "trigger", "provide", "lifespan")
        return {f: Signature(f, contracts) for f in functions} | {f: hook_signature(f, contracts) for f in self.hooks}

    def is_configured(self, config: Config) -> bool:
        if not self.source.installed or self.name in config.data.get("plugin", {}):
            return True
        return any(section in config.data for section in self.sections)

    def settings(self, config: Config) -> dict[str, Any]:
        """The plugin's config structs, by contract."""
        own, section = config.data.get("plugin", {}).get(self.name, {}), f"plugin.{self.name}"
        if all(self._structs.values()):
            refuse_unknown(config, own, [], section)
        return {
            contract_of(kind): config.parse({k: v for k, v in config.data.items() if k in self._claims[kind]}, kind)
            if top_level
            else config.parse(own, kind, section)
            for kind, top_level in self._structs.items()
        }


def hook_signature(function: Any, contracts: Collection[str]) -> Signature:
    spec = getattr(Specs, function.quiesce_impl.get("specname") or function.__name__, None)
    return Signature(function, contracts, {"turn", "event", *(inspect.signature(spec).parameters if spec else ())})


def _names(module: Any) -> list[str]:
    in_order = dict.fromkeys([*getattr(module, "__dict__", ()), *dir(module)])
    return [name for name in in_order if not name.startswith("__")]


def _is_own(member: Any, module: Any) -> bool:
    """A name imported from another plugin is that plugin's to mount, unless `__all__` takes it over.

    A factory that makes a marked function for its caller sets its `__module__` to None.
    """
    if not (inspect.isroutine(member) or inspect.isclass(member) or marks_of(member)):
        return False
    if not inspect.ismodule(module) or getattr(member, "__name__", None) in getattr(module, "__all__", ()):
        return True
    if marks_of(member) and getattr(member, "__module__", "") is None:
        return True
    return f"{getattr(member, '__module__', '')}.".startswith(module.__name__ + ".")
