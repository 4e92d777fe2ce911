"""Reads secrets by reference, and keeps them out of results, errors, prompts and logs."""

import logging
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

import msgspec

from quiesce import Call, CallError, Config, InvalidInput, Plugin, hookimpl, provide, settings
from quiesce.contracts.secrets import REFERENCE, Secrets
from quiesce.shared.secrets import SecretSource
from quiesce.shared.sections import model_sections, texts_of

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_A_TOKEN = re.compile(r"(?=.*[A-Za-z])(?=.*\d)(?=.*[A-Za-z0-9]{12})[\w+=-][\w+/=-]{15,}", re.ASCII)  # whatever its name
_A_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")  # in a URL
_SHORTEST = 6  # redacting less would damage ordinary text
_A_PROVIDERS_KEY = re.compile(r"_API_KEY$|^AWS_(SECRET_ACCESS_KEY|SESSION_TOKEN|BEARER_TOKEN)|^HF_TOKEN$")
_SHORTEST_KEY = 12  # a local server's key is often a plain word, such as "ollama"


@settings(top_level=True)
class Settings(msgspec.Struct):
    secrets: dict[str, SecretSource] = {}


class _Vault:
    def __init__(self, sources: dict[str, SecretSource]) -> None:
        self._sources = sources
        self._names: dict[str, str] = {}  # by each form in which a value may appear
        self._pattern: re.Pattern[str] | None = None
        self._in_json: list[bytes] = []

    def expand(self, text: str) -> str:
        return REFERENCE.sub(lambda found: self.read(found[1], found[2]), text)

    def read(self, name: str, default: str | None = None) -> str:
        source = self._sources.get(name) or SecretSource(env=name if name.isidentifier() else "_" + name)
        value = source.read(name, required=default is None)
        if name in self._sources:
            self.learn(name, value)
        self.learn_if_secret(name, value)
        return value or default or ""

    def learn_if_secret(self, name: str, value: str) -> None:
        """A variable may as well hold a region or a folder, and redacting those would damage results."""
        if _SECRET_NAME.search(name) or _A_TOKEN.fullmatch(value.strip()):
            self.learn(name, value)
        for password in _A_PASSWORD.findall(value):
            self.learn(name, password)
            self.learn(name, unquote(password))

    def learn(self, name: str, value: str) -> None:
        value = value.strip()
        if len(value) >= _SHORTEST and value not in self._names:
            forms = value, quote(value, safe=""), _escaped(value).decode()
            self._names |= dict.fromkeys(forms, name)
            self._pattern = re.compile("|".join(map(re.escape, sorted(self._names, key=len, reverse=True))))
            self._in_json = [*map(_escaped, self._names)]

    def redact(self, text: str) -> str:
        return self._pattern.sub(lambda found: f"[secret {self._names[found[0]]}]", text) if self._pattern else text

    def redacted(self, value: Any) -> Any:
        """A copy without secrets, or None if it holds none."""
        if not self._in_json:
            return None
        encoded = msgspec.json.encode(value)
        if not any(form in encoded for form in self._in_json):
            return None
        return self._scrub(msgspec.json.decode(encoded))

    def _scrub(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.redact(key): self._scrub(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._scrub(item) for item in value]
        return self.redact(value) if isinstance(value, str) else value

    def filter(self, record: logging.LogRecord) -> bool:
        clean = self.redact(message := record.getMessage())
        if clean != message:
            record.msg = clean
            record.args = ()
        return True


def _without_password(url: re.Match[str]) -> str:
    """A client's error often quotes its URL, which the config may never have named."""
    return f"{url.string[url.start() : url.start(1)]}[secret]@"


def _escaped(text: str) -> bytes:
    return msgspec.json.encode(text)[1:-1]


@provide
def secrets(plugin: Plugin, config: Config, own: Settings) -> Iterator[Secrets]:
    vault = _Vault(own.secrets)
    for name in own.secrets:
        try:
            vault.read(name)
        except InvalidInput as error:
            raise config.error(f"secrets.{name}", str(error)) from None
    for variable in _key_variables(config):
        key = os.environ.get(variable, "").strip()
        if len(key) >= _SHORTEST_KEY:
            vault.learn(variable, key)
    for keys, variable in texts_of(config):
        if keys[-1].endswith("_env") and keys[0] != "models":
            if _SECRET_NAME.search(keys[-1]):
                vault.learn(variable, os.environ.get(variable, ""))
            vault.learn_if_secret(variable, os.environ.get(variable, ""))
    vault.learn_if_secret("url", config.url)
    _mount_hooks(plugin, vault)  # even with no secret yet, since a plugin may expand a reference at any time
    logging.getLogger("quiesce").addFilter(vault)
    yield vault
    logging.getLogger("quiesce").removeFilter(vault)


def _key_variables(config: Config) -> list[str]:
    sections = model_sections(config).values()
    named = [str(section["api_key_env"]) for section in sections if "api_key_env" in section]
    others = any(section.get("backend") == "pydantic-ai" for section in sections)
    found = filter(_A_PROVIDERS_KEY.search, os.environ) if others else ()  # each provider has a variable of its own
    return ["ANTHROPIC_API_KEY", "OPENAI_API_KEY", *named, *found]


def _mount_hooks(plugin: Plugin, vault: _Vault) -> None:
    @hookimpl(trylast=True)
    def before_call(call: Call) -> Any:
        return None if call.tool.kind == "tool" else vault.redacted(call.args)

    @hookimpl(tryfirst=True)  # so that no other hook, such as a tracer's, sees a secret
    def after_call(result: Any, error: CallError | None) -> Any:
        if error and (clean := vault.redact(str(error))) != str(error):
            raise CallError(clean, code=error.code, retry=error.retry) from error.__cause__
        return vault.redacted(result)

    @hookimpl
    def show_error(text: str) -> str:
        return vault.redact(text)

    @hookimpl
    def redact_error(text: str) -> str:
        return _A_PASSWORD.sub(_without_password, vault.redact(text))

    plugin.mount(show_error)
    plugin.mount(redact_error)
    plugin.mount(before_call)
    plugin.mount(after_call)
