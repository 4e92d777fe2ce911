"""The tools as a case names them: by the name that a model sees, that a program writes, or that is mounted."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from quiesce import Generation, suggest
from quiesce.contracts.agent import Hosted
from quiesce.contracts.evaluation import Made
from quiesce.contracts.tools import Catalogue, View

from ._cases import Wanted
from ._matching import difference


class Tools:
    def __init__(self, mounts: Generation, scope: str | None) -> None:
        self._shown = {name: name for name in mounts.tools}
        self._schemas: dict[str, Mapping[str, Any]] = {}
        for name in (name for agent in mounts.services(Hosted).values() for name in agent.tools):
            self._shown[name] = name
            self._schemas[name] = {}
        for catalogue in mounts.services(Catalogue).values():
            for name, offer in catalogue.offers(View(mounts, scope)).items():
                self._shown |= dict.fromkeys((offer.alias, offer.tool.name, name), name)
                self._schemas[name] = offer.tool.input_schema

    @property
    def offered(self) -> list[str]:
        return list(self._schemas)

    def shown(self, name: str) -> str:
        return self._shown.get(name, name)

    def knows(self, pattern: str) -> bool:
        return any(fnmatchcase(name, pattern) for name in self._shown)

    def unknown_argument(self, wanted: Wanted) -> str | None:
        """What is wrong, if no tool of that name or pattern takes one of the arguments."""
        schemas = [schema for name, schema in self._schemas.items() if fnmatchcase(name, self.shown(wanted.name))]
        is_open = any("properties" not in each or each.get("additionalProperties") for each in schemas)
        if is_open or not schemas:
            return None
        known = [name for schema in schemas for name in schema["properties"]]
        for name in wanted.arguments:
            if name not in known and not name.startswith("$"):
                return f'"{wanted.name}" has no argument "{name}".{suggest(name, known)}'
        return None

    def names(self, pattern: str, call: Made) -> bool:
        return fnmatchcase(call.name, self.shown(pattern))

    def fits(self, wanted: Wanted, call: Made) -> bool:
        return self.names(wanted.name, call) and self.difference(wanted, call) is None

    def difference(self, wanted: Wanted, call: Made) -> str | None:
        """An argument that is left out has its default."""
        properties = self._schemas.get(call.name, {}).get("properties")
        described = properties.items() if isinstance(properties, Mapping) else ()
        defaults = {key: each["default"] for key, each in described if isinstance(each, Mapping) and "default" in each}
        return difference(wanted.arguments, defaults | call.arguments, "")
