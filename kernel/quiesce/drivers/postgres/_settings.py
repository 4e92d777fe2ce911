"""`[postgres]` in the config, and the server that `url` names."""

from typing import Annotated, Any

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict

from ..._values._config import Config, Seconds


class Settings(msgspec.Struct, frozen=True):
    schema: Annotated[str, msgspec.Meta(pattern=r"^(?!pg_)[a-z_][a-z0-9_]{0,62}\Z")] = "quiesce"
    timeout: Seconds = 10.0
    listen_url: str | None = None


class Server:
    """How to connect, and how to speak of the server without its password."""

    def __init__(self, config: Config, url: str, key: str, timeout: float) -> None:
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):  # its message would quote the password
            given = None
        if given is None or _is_cut_wrongly(given):
            problem = f"{key} must be like postgresql://USER:PASSWORD@HOST:PORT/DATABASE."
            if "?" in url:  # such as another library's ?pgbouncer=true. Its name may be part of a password.
                problem += " After the ? it may have only libpq's parameters, such as sslmode."
            raise config.error("", f"{problem} In a password, write @ as %40, / as %2F and % as %25.")
        self.timeout = timeout
        self.options: dict[str, Any] = {
            "fallback_application_name": "quiesce",
            "connect_timeout": max(
                2, round(timeout / 2)
            ),  # for each host, so that a frozen one leaves time for the next
            "target_session_attrs": "read-write",
            **given,
            "client_encoding": "UTF8",
        }
        self._password = str(given.get("password") or "")
        address = ":".join(str(given[part]) for part in ("host", "port") if given.get(part))
        self.name = f"PostgreSQL at {address or 'its default address'}"

    def explain(self, error: BaseException) -> str:
        """The cause of an error, on one line."""
        text = str(error)
        if isinstance(error, psycopg.Error):
            text = error.diag.message_primary or text  # the rest may quote a value
        text = " ".join(text.split())
        if self._password:
            text = text.replace(f":{self._password}@", ":...@")
        return text


def _is_cut_wrongly(given: dict[str, Any]) -> bool:
    """A password with @ or / in it ends up in the host, the port or the database, all of which errors quote."""
    ports = str(given.get("port") or "").replace(",", "")
    return (
        "@" in str(given.get("host", ""))[1:] or "@" in str(given.get("dbname", "")) or bool(ports.strip("0123456789"))
    )
