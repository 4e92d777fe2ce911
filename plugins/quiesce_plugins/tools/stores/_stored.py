"""A row as the ledger holds it, and how one of an earlier version is read."""

from typing import Any, TypeVar, cast

import msgspec

from quiesce import Permanent
from quiesce.contracts.stores import Collection

from . import _codec

T = TypeVar("T")


class Row(msgspec.Struct):
    version: int
    key: str  # the ledger's key may hold only a digest of it
    value: msgspec.Raw


def name_of(collection: Collection[Any], key: str) -> str:
    return f'the row {key!r:.80} of collection "{collection.name}"'


def read_row(collection: Collection[T], row: Row) -> T:
    """Upgrades are not written back, so that reading never conflicts with another reader."""
    version = collection.version
    kind = collection.type
    if row.version > version:
        raise Permanent(
            f"{name_of(collection, row.key)} is at version {row.version}, and this code reads up to {version}: "
            "run the newer plugin that wrote it"
        )
    data = row.value if row.version == version else _upgrade(collection, row)
    try:
        return cast(T, _codec.decode(data, kind))
    except ValueError as error:
        fix = "raise its version and add an upgrade" if row.version == version else "check its upgrades"
        raise Permanent(f"{name_of(collection, row.key)} does not fit {kind.__name__} ({error}): {fix}") from None


def _upgrade(collection: Collection[Any], row: Row) -> bytes:
    value: Any = msgspec.json.decode(row.value)
    for old in range(row.version, collection.version):
        if old not in collection.upgrades:
            raise Permanent(
                f"{name_of(collection, row.key)} is at version {row.version}: add upgrades[{old}] to read it"
            )
        try:
            value = _codec.json_form(collection.upgrades[old](value))
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise Permanent(f"upgrades[{old}] failed on {name_of(collection, row.key)}: {cause}") from error
    return msgspec.json.encode(value)
