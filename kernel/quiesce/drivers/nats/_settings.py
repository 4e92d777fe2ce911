"""The `[nats]` section of the config. Secrets are named by file or environment variable, and never written in it."""

import ssl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec

from ..._values._config import Config
from ..._values._errors import InvalidInput
from ..._values._text import decode_text
from ..._values._variables import read_variable


class Tls(msgspec.Struct, frozen=True):
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    hostname: str | None = None
    handshake_first: bool = False


class Settings(msgspec.Struct, frozen=True):
    namespace: Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9][a-z0-9-]{0,63}\Z")] = "default"
    replicas: Annotated[int, msgspec.Meta(ge=1, le=5)] | None = None  # None leaves a stream as it is
    max_bytes: Annotated[int, msgspec.Meta(ge=1 << 20)] | None = None
    timeout: Annotated[float, msgspec.Meta(gt=0)] = 15.0
    inbox_prefix: Annotated[str, msgspec.Meta(pattern=r"\A[\w-]+(\.[\w-]+)*\Z")] = "_INBOX"
    credentials_file: Path | None = None
    nkey_file: Path | None = None
    nkey_env: str | None = None
    token_file: Path | None = None
    token_env: str | None = None
    user: str | None = None
    password_file: Path | None = None
    password_env: str | None = None
    tls: Tls | None = None


def servers(config: Config) -> tuple[list[str], str]:
    """The URLs to connect to, and a way to name them that shows no password."""
    urls = [url.strip() for url in config.url.split(",")]
    shown = []
    for url in urls:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("nats", "tls") and parts.hostname and parts.port != 0 and parts.path in ("", "/")
        except ValueError:
            valid = False
        if not valid:
            raise config.error("", 'url must be "nats://HOST:PORT" or "tls://HOST:PORT", or several joined by commas')
        shown.append(parts.netloc.rpartition("@")[2])
    return urls, ", ".join(shown)


def client_options(config: Config, settings: Settings) -> dict[str, Any]:
    options: dict[str, Any] = {
        "user": settings.user,
        "password": _rotating(config, "password", settings.password_file, settings.password_env),
        "token": _rotating(config, "token", settings.token_file, settings.token_env),
        "nkeys_seed_str": _secret(config, "nkey", settings.nkey_file, settings.nkey_env),
    }
    if bool(options["user"]) != bool(options["password"]):
        raise config.error("nats", '"user" goes with "password_file" or "password_env". Give both.')
    seed = options["nkeys_seed_str"]
    if seed:
        _check_seed(config, seed)
    if settings.credentials_file:
        text = _secret(config, "credentials", settings.credentials_file, None) or ""
        if "BEGIN NATS USER JWT" not in text or "BEGIN USER NKEY SEED" not in text:
            raise config.error("nats", f"{settings.credentials_file} is not a .creds file with a user's JWT and seed")
        options["user_credentials"] = str(settings.credentials_file)
    tls = settings.tls
    if tls:
        try:
            context = ssl.create_default_context(cafile=tls.ca_file)
            if tls.cert_file:
                context.load_cert_chain(tls.cert_file, tls.key_file, password="")
        except OSError as error:
            files = ", ".join(str(file) for file in (tls.ca_file, tls.cert_file, tls.key_file) if file)
            raise config.error("nats.tls", f"cannot load {files}: {error.strerror or error}") from None
        options.update(tls=context, tls_hostname=tls.hostname, tls_handshake_first=tls.handshake_first)
    return options


def _rotating(config: Config, name: str, file: Path | None, variable: str | None) -> Callable[[], str] | None:
    """The client calls it for each connection. While the file is being rewritten, the last value stands."""
    value = _secret(config, name, file, variable) or ""

    def now() -> str:
        nonlocal value
        with suppress(InvalidInput):
            value = _secret(config, name, file, variable) or value
        return value

    return now if value else None


def _secret(config: Config, name: str, file: Path | None, variable: str | None) -> str | None:
    if file and variable:
        raise config.error("nats", f'has both "{name}_file" and "{name}_env". Keep one.')
    if variable:
        value = read_variable(variable)
        if not value:
            raise config.error("nats", f"{name}_env names an environment variable that is not set")
        return value
    try:
        if file:
            return decode_text(file.read_bytes(), "replace").strip()
        return None
    except OSError as error:
        raise config.error("nats", f"cannot read {name}_file {file}: {error.strerror}") from None


def _check_seed(config: Config, seed: str) -> None:
    import nkeys  # type: ignore[import-untyped]

    try:
        nkeys.from_seed(bytearray(seed.encode()))
    except Exception:
        raise config.error("nats", 'the nkey is not a seed: it should be one word that starts with "SU"') from None
