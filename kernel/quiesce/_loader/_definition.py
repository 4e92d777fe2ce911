"""What a plugin's module declares, read without running any of it."""

import inspect
from collections.abc import Collection
from typing import Any

import anyio

from .._mounts._hook_specs import Specs
from .._mounts._marked import Kind, Mark, marks_of
from .._mounts._mount import contract_of
from .._values._config import Config, fields_of, refuse_unknown, type_info
from ._elsewhere import StandIn
from ._inject import Signature, provided_by
from ._marks import MARKED_HERE
from ._source import Imported, Source


class Definition:
    def __init__(self, source: Source, *, fresh: bool = False, stand_in: StandIn | None = None) -> None:
        self.source = source
        self.name = source.name
        self.stand_in = stand_in
        if stand_in:
            module = stand_in.plugin
            self.imported = Imported("", {})
        else:
            module, self.imported = source.load(fresh=fresh)
        try:
            members = _own_members(module)
            self._marks = [(member, mark) for member in members for mark in marks_of(member)]
            self.hooks = [member for member in members if _is_hook(member)]
            self.provides = {function: provided_by(function) for function in self.marked("provide")}

            # The name of each marked function that no member leads to, by the id of its mark.
            reached = {id(mark) for _, mark in self._marks}
            self.unreached = {
                id(mark): name for mark, name in getattr(module, MARKED_HERE, ()) if id(mark) not in reached
            }

            # For each struct of settings, the sections that it claims, or None if it is read from `[plugin.NAME]`.
            self._claims = {
                struct: _claimed_sections(struct, mark) for struct, mark in self._marks if mark.kind == "config"
            }
            self.sections = [name for claimed in self._claims.values() for name in claimed or ()]
            self.sections += stand_in.sections if stand_in else ()
        except BaseException:
            self.imported.undo()
            raise

    async def discard(self) -> None:
        """It will not be started after all."""
        self.imported.undo()
        if self.stand_in:
            with anyio.CancelScope(shield=True):
                await self.stand_in.discard()

    def marked(self, *kinds: Kind) -> list[Any]:
        return list(dict.fromkeys(member for member, mark in self._marks if mark.kind in kinds))

    def contracts(self) -> list[str]:
        return [*self.provides.values(), *map(contract_of, self._claims)]

    def analyse(self, contracts: Collection[str]) -> dict[Any, Signature]:
        """The signature of each of the plugin's functions, given the contracts that can be injected."""
        signatures = {}
        for function in self.marked("tool", "handler", "trigger", "provide", "lifespan"):
            signatures[function] = Signature(function, contracts)
        for hook in self.hooks:
            signatures[hook] = hook_signature(hook, contracts)
        return signatures

    def is_configured(self, config: Config) -> bool:
        if not self.source.installed or self.name in config.data.get("plugin", {}):
            return True
        return any(section in config.data for section in self.sections)

    def settings(self, config: Config) -> dict[str, Any]:
        """The plugin's config structs, by contract."""
        section = f"plugin.{self.name}"
        own = config.data.get("plugin", {}).get(self.name, {})
        if None not in self._claims.values() and not self.stand_in:  # nothing reads the plugin's own section
            refuse_unknown(config, own, [], section)
        parsed = {}
        for struct, claimed in self._claims.items():
            if claimed is None:
                parsed[contract_of(struct)] = config.parse(own, struct, section)
            else:
                sections = {name: value for name, value in config.data.items() if name in claimed}
                parsed[contract_of(struct)] = config.parse(sections, struct)
        return parsed


def hook_signature(function: Any, contracts: Collection[str]) -> Signature:
    given = {"turn", "event"}
    spec = getattr(Specs, function.quiesce_impl.get("specname") or function.__name__, None)
    if spec:
        given.update(inspect.signature(spec).parameters)
    return Signature(function, contracts, given)


def _is_hook(member: Any) -> bool:
    return isinstance(getattr(member, "quiesce_impl", None), dict)


def _claimed_sections(struct: type, mark: Mark) -> list[str] | None:
    if not mark.options["top_level"]:
        return None
    return list(fields_of(type_info(struct)) or ())


def _own_members(module: Any) -> list[Any]:
    """In the order in which they are defined. One that has two names comes once."""
    members = {}
    for name in _names(module):
        member = getattr(module, name, None)
        if _is_own(member, module):
            members[id(member)] = member
    return list(members.values())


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
