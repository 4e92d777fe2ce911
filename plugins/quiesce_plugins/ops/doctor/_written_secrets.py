"""Secrets that stand in the config file itself, and so in version control and in the image."""

import re
import tomllib

from quiesce import Config
from quiesce.lowlevel import REFERENCE, URL_PASSWORD, decode_text
from quiesce.shared.sections import texts_of

_SECRET_NAME = re.compile(
    r"(^|[-_])(authorization|cookie|password|passwd|secret|token|(api|access|secret|private)[-_]?key)$", re.IGNORECASE
)
_IN_A_URL = re.compile(r"[?&](?:password|secret|token|access_token|api_?key|key)=([^&\s]+)", re.IGNORECASE)
_NATS_TOKEN = re.compile(r"^(?:nats|tls)://([^/\s:@]+)@")
_AUTHORIZATION_SCHEME = re.compile(r"^(bearer|basic|token)\s*", re.IGNORECASE)
_FILLED_IN = "\0"


def written_secrets(config: Config) -> list[str]:
    """Where each is. It reads the file again, since the environment may have replaced its `url`."""
    written = Config(tomllib.loads(decode_text(config.path.read_bytes())) if config.path else {})
    found = [".".join(keys) for keys, text in texts_of(written, as_written=True) if _holds_one(keys, text)]
    return list(dict.fromkeys(found))


def _holds_one(keys: tuple[str, ...], text: str) -> bool:
    if any(default and _SECRET_NAME.search(name) for name, default in REFERENCE.findall(text)):
        return True
    text = REFERENCE.sub(lambda reference: reference[2] or _FILLED_IN, text)  # a default is in the file too
    parts = [*URL_PASSWORD.findall(text), *_IN_A_URL.findall(text), *_NATS_TOKEN.findall(text)]
    is_a_variable = keys[-2:-1] == ("env",) and keys[-1].upper().endswith("_KEY")
    if keys == ("encryption", "key") or is_a_variable or _SECRET_NAME.search(keys[-1]):
        parts += _AUTHORIZATION_SCHEME.sub("", text).split(",")
    return any(part.strip() and _FILLED_IN not in part for part in parts)
