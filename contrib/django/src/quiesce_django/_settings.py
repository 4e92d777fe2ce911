"""From Django's settings to a config and a client."""

from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from quiesce import Config
from quiesce.sync import Client

_NOT_FOR_LIBPQ = {
    "assume_role", "context", "cursor_factory", "isolation_level", "pool", "prepare_threshold", "server_side_binding",
}  # fmt: skip
_clients: dict[str, Client] = {}


def database_alias() -> str:
    from django.conf import settings

    return str(getattr(settings, "QUIESCE_DATABASE", "default"))


def config_file() -> Path | None:
    from django.conf import settings

    if hasattr(settings, "QUIESCE_CONFIG"):
        return Path(settings.QUIESCE_CONFIG)
    usual = Path(getattr(settings, "BASE_DIR", "."), "quiesce.toml")
    if usual.exists():
        return usual
    return None


def config() -> Config:
    """The project's config. Unless it has a `url`, the ledger is in Django's database."""
    loaded = Config.load(config_file())
    if "url" in loaded.data:
        return loaded
    return Config({**loaded.data, "url": _url_of(_database())}, path=loaded.path)


def client() -> Client:
    """The process's `quiesce.sync.Client`."""
    from django.db.backends.signals import connection_created

    name = str(_database().settings_dict["NAME"])  # Django's test runner changes it
    if name not in _clients:
        _clients.setdefault(name, Client(config()))  # it has not connected yet, so a rival's can be dropped
        connection_created.connect(_let_databases_be_dropped)
    return _clients[name]


def _let_databases_be_dropped(connection: Any, **_: Any) -> None:
    """Django's test runner connects to no database in order to drop or copy one, which must then have no sessions."""
    from django.db.backends.base.base import NO_DB_ALIAS

    if connection.alias == NO_DB_ALIAS:
        for each in [*_clients.values()]:
            each.close()


def _database() -> Any:
    from django.db import connections

    return connections[database_alias()]


def _url_of(database: Any) -> str:
    from django.core.exceptions import ImproperlyConfigured

    if database.vendor != "postgresql":
        raise ImproperlyConfigured(
            f'quiesce can share only a PostgreSQL database, and "{database.alias}" is {database.display_name}. '
            "Name another in QUIESCE_DATABASE, or set url in quiesce.toml."
        )
    given = database.settings_dict
    options = {key: value for key, value in given["OPTIONS"].items() if key not in _NOT_FOR_LIBPQ}
    options |= {key: given[key.upper()] for key in ("host", "port") if given[key.upper()]}
    role = given["OPTIONS"].get("assume_role")
    if role:
        options["options"] = f"{options.get('options', '')} -c role={role}".strip()
    login = quote(given["USER"], safe="")
    if given["PASSWORD"]:
        login += ":" + quote(given["PASSWORD"], safe="")
    return f"postgresql://{login}@/{quote(given['NAME'] or '', safe='')}?{urlencode(options, quote_via=quote)}"
