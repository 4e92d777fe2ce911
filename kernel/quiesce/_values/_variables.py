"""`${NAME}` in the config: where a name's value comes from, and whether it is a secret."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec

from ._errors import InvalidInput
from ._text import decode_text

REFERENCE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")  # a name, and perhaps a default
AS_WRITTEN = msgspec.Meta(extra={"references": "as written"})
NO_SECRETS = msgspec.Meta(extra={"references": "no secrets"})
URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")

_PERHAPS_ESCAPED = re.compile(r"(\$?)" + REFERENCE.pattern)
_SECRET_NAME = re.compile(r"KEY(?!WORD|SPACE)|TOKEN(?!S|IZ)|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_HARMLESS_NAME = re.compile(r"(^|_)(ID|DEPLOYMENT|HOST|HOSTNAME|NAME|NAMESPACE|GROUP|SCHEMA)$", re.IGNORECASE)
_ADDRESS_NAME = re.compile(r"(URL|URI|DSN)$", re.IGNORECASE)
_A_TOKEN = re.compile(r"(?=.*[A-Za-z])(?=.*\d)(?=.*[A-Za-z0-9]{12})[\w+=-][\w+/=-]{15,}", re.ASCII)
_BEFORE_A_PASSWORD = re.compile(r"://[^/\s:@]*:\Z")
_LARGEST_FILE = 1 << 20


class SecretSource(msgspec.Struct):
    """An entry of `[secrets]`."""

    env: str | None = None
    file: Path | None = None

    def __post_init__(self) -> None:
        if (self.env is None) == (self.file is None):
            raise ValueError('needs either "env" or "file"')
        if self.env is not None and not self.env.isidentifier():
            raise ValueError('"env" must be the name of an environment variable, not the secret itself')


def read_variable(name: str) -> str:
    """The environment variable, or else the text that the file in `NAME_FILE` has now, or else ""."""
    value = os.environ.get(name, "").strip()
    file = os.environ.get(f"{name}_FILE", "").strip()
    if value or not file:
        return value
    return _read_file(name, Path(file))


def secrets_in(name: str, value: str) -> list[str]:
    """The secret parts of a variable's value. It may as well be a region, and redacting that would damage results."""
    value = value.strip()
    found = [form for password in URL_PASSWORD.findall(value) for form in (password, unquote(password))]
    if _SECRET_NAME.search(name) or (_A_TOKEN.fullmatch(value) and not _HARMLESS_NAME.search(name)):
        found.append(value)
    return [secret for secret in found if secret]


def _may_be_in_a_file(name: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _ADDRESS_NAME.search(name))


def _read_file(name: str, path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) <= _LARGEST_FILE:
            return decode_text(data).strip()
        why = "it is larger than 1 MiB"
    except OSError as error:
        why = error.strerror or "it cannot be opened"
    except UnicodeDecodeError:
        why = "it is not UTF-8 text"
    raise InvalidInput(f'cannot read the secret "{name}" from {path}: {why}')


class Variables:
    """The values of one config's references. Nothing is cached, so a file that is rotated is read again."""

    def __init__(self, sources: Callable[[], Mapping[str, SecretSource]]) -> None:
        self._sources = sources
        self.secrets: dict[str, str] = {}  # the name of each secret that has been read, by its value

    def read(self, name: str) -> str:
        """Returns "" if the name has no value."""
        source = self._sources().get(name)
        if source and source.file:
            value = _read_file(name, source.file)
        elif source:
            value = read_variable(source.env or "")
        elif _may_be_in_a_file(name):
            value = read_variable(name)
        else:  # LOG_FILE is not the value of LOG
            value = os.environ.get(name, "").strip()
        self.secrets |= dict.fromkeys(self._secrets_in(name, value), name)
        return value

    def file_of(self, name: str) -> str:
        """The file that is set for the name, if any."""
        source = self._sources().get(name)
        if source and source.file:
            return str(source.file)
        return os.environ.get(f"{source.env if source else name}_FILE", "").strip()

    def _secrets_in(self, name: str, value: str) -> list[str]:
        if value and name in self._sources():
            return [value, *secrets_in(name, value)]
        return secrets_in(name, value)

    def expand(self, text: str, *, may_be_secret: bool = True, may_be_a_template: bool = False) -> str:
        def fill(found: re.Match[str]) -> str:
            escape, name, default = found.groups()
            if escape:
                return found[0][1:]
            value = self.read(name)
            if not may_be_secret and self._secrets_in(name, value):
                raise InvalidInput(
                    f'refers to the secret "{name}", which would be stored or shown. '
                    f"Remove it, or write $${{{name}}} to keep these very characters."
                )
            is_password = text.startswith("@", found.end()) and _BEFORE_A_PASSWORD.search(text, 0, found.start())
            if value and is_password:
                return quote(value, safe="%")
            if value or default is not None:
                return value or default
            if may_be_a_template and not (name.isupper() or is_password or found[0] == text):  # "Refund ${data}"
                return found[0]
            raise InvalidInput(f'"{name}" has no value: {self._how_to_set(name)}')

        return _PERHAPS_ESCAPED.sub(fill, text)

    def _how_to_set(self, name: str) -> str:
        source = self._sources().get(name)
        if self.file_of(name) and (source or _may_be_in_a_file(name)):
            return f"{self.file_of(name)} is empty"
        return f"set {source.env if source else name}"

    def redact(self, text: str) -> str:
        for value in sorted(self.secrets, key=len, reverse=True):
            alone = rf"(?<!\w)(?:{re.escape(value)}|{re.escape(quote(value, safe='%'))})(?!\w)"
            text = re.sub(alone, f"[secret {self.secrets[value]}]", text)
        return text
