"""Reading a value that the config names: from `[secrets]`, or else from the environment."""

import os
from pathlib import Path

import msgspec

from quiesce import Config, InvalidInput
from quiesce.lowlevel import decode_text

__all__ = ["SecretSource", "read_secret"]


class SecretSource(msgspec.Struct):
    env: str | None = None
    file: Path | None = None

    def __post_init__(self) -> None:
        if (self.env is None) == (self.file is None):
            raise ValueError('needs either "env" or "file"')
        if self.env is not None and not self.env.isidentifier():
            raise ValueError('"env" must be the name of an environment variable, not the secret itself')

    def read(self, name: str, *, required: bool = True) -> str:
        try:
            value = decode_text(self.file.read_bytes()) if self.file else os.environ.get(self.env or "", "")
        except (OSError, UnicodeDecodeError) as error:
            why = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise InvalidInput(f'cannot read the secret "{name}" from {self.file}: {why}') from None
        if required and not value.strip():
            raise InvalidInput(f'"{name}" has no value: set {self.file or self.env}')
        return value.strip()


def read_secret(config: Config, name: str) -> str:
    """For what runs before the `Secrets` service has started. Only that service makes a value known for redaction."""
    sources = config.parse(config.data.get("secrets", {}), dict[str, SecretSource], "secrets")
    return (sources.get(name) or SecretSource(env=name)).read(name)
