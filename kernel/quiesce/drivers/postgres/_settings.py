"""`[postgres]` in the config, and the server that `url` names."""

from contextlib import suppress
from typing import Annotated, Any

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict

from ..._values._config import Config, Seconds
from ..._values._errors import InvalidInput
from ..._values._variables import AS_WRITTEN


class Settings(msgspec.Struct, frozen=True):
    schema: Annotated[str, msgspec.Meta(pattern=r"^(?!pg_)[a-z_][a-z0-9_]{0,62}\Z")] = "quiesce"
    timeout: Seconds = 10.0
    listen_url: Annotated[str | None, AS_WRITTEN] = None


class Server:
    """How to connect, and how to speak of the server without its password."""

    def __init__(self, config: Config, written_url: str, key: str, timeout: float) -> None:
        self._config = config
        self._written_url = written_url
        self._key = key
        self.timeout = timeout
        self._given = self._read_url()
        address = ":".join(str(self._given[part]) for part in ("host", "port") if self._given.get(part))
        self.name = f"PostgreSQL at {address or 'its default address'}"

    def _read_url(self) -> dict[str, Any]:
        url = self._config.parse(self._written_url, str, self._key)
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):  # its message would quote the password
            given = None
        if given is None or _is_cut_wrongly(given):
            problem = f"{self._key} must be like postgresql://USER:PASSWORD@HOST:PORT/DATABASE."
            if "?" in url:  # such as another library's ?pgbouncer=true. Its name may be part of a password.
                problem += " After the ? it may have only libpq's parameters, such as sslmode."
            raise self._config.error("", f"{problem} In a password, write @ as %40, / as %2F and % as %25.")
        return given

    @property
    def options(self) -> dict[str, Any]:
        """For a new connection. The login may have been rotated, but the ledger stays where it was."""
        with suppress(InvalidInput):  # a file is being rewritten
            self._given |= {name: value for name, value in self._read_url().items() if name in ("user", "password")}
        return {
            "fallback_application_name": "quiesce",
            # For each host, so that a frozen one leaves time for the next.
            "connect_timeout": max(2, round(self.timeout / 2)),
            "target_session_attrs": "read-write",
            **self._given,
            "client_encoding": "UTF8",
        }

    def explain(self, error: BaseException) -> str:
        """The cause of an error, on one line."""
        text = str(error)
        if isinstance(error, psycopg.Error):
            text = error.diag.message_primary or text  # the rest may quote a value
        text = " ".join(text.split())
        if self._given.get("password"):
            text = text.replace(f":{self._given['password']}@", ":...@")
        return text


def _is_cut_wrongly(given: dict[str, Any]) -> bool:
    """A password with @ or / in it ends up in the host, the port or the database, all of which errors quote."""
    ports = str(given.get("port") or "").replace(",", "")
    return (
        "@" in str(given.get("host", ""))[1:] or "@" in str(given.get("dbname", "")) or bool(ports.strip("0123456789"))
    )
