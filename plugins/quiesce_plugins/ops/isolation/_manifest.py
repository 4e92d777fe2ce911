"""What a guest tells its worker about its plugin."""

from typing import Any

import msgspec

from quiesce import Trigger
from quiesce.shared.offers import Offer


class Declared(msgspec.Struct):
    """What is known once the plugin is imported."""

    sections: list[str]
    provides: list[str]
    needs: list[str]
    backends: int


class GuestTool(msgspec.Struct):
    offer: Offer
    takes_turn: bool
    fallback: bool


class GuestHandler(msgspec.Struct):
    name: str
    deadline: float | None
    retries: int | None
    data_schema: dict[str, Any]
    subjects: dict[str, dict[str, Any]]  # the schema of each


class GuestHook(msgspec.Struct):
    name: str
    parameters: list[str]
    tryfirst: bool
    trylast: bool


class GuestBackend(msgspec.Struct):
    name: str
    keys: dict[str, Any]  # of its settings, each with its JSON Schema
    model: Any  # the default of that setting


class Manifest(msgspec.Struct):
    """What it mounts once it has started. All but its hooks and backends may change while it runs."""

    tools: list[GuestTool]
    handlers: list[GuestHandler]
    triggers: list[Trigger]
    hooks: list[GuestHook]
    backends: list[GuestBackend]
    trouble: str | None
