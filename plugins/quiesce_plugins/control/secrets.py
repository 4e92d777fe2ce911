"""Reads secrets by reference, and keeps them out of results, errors, prompts and logs."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from quiesce import Call, CallError, Config, InvalidInput, Plugin, hookimpl, provide, settings
from quiesce.contracts.secrets import REFERENCE, Secrets
from quiesce.lowlevel import URL_PASSWORD, SecretSource, read_variable, secrets_in
from quiesce.shared.sections import model_sections, texts_of

_SECRET_SETTING = re.compile(r"key|token|secret|passw|credential")
_SHORTEST = 6  # redacting less would damage ordinary text
_A_PROVIDERS_KEY = re.compile(r"_API_KEY$|^AWS_(SECRET_ACCESS_KEY|SESSION_TOKEN|BEARER_TOKEN)|^HF_TOKEN$")
_SHORTEST_KEY = 12  # a local server's key is often a plain word, such as "ollama"
_VAULTS = "quiesce_vaults"  # kept on the factory of log records, which outlasts a reload of this module


@settings(top_level=True)
class Settings(msgspec.Struct):
    secrets: dict[str, SecretSource] = {}


class _Vault:
    def __init__(self, config: Config, sources: dict[str, SecretSource]) -> None:
        self._config = config
        self._sources = sources
        self._names: dict[str, str] = {}  # by each form in which a value may appear
        self._pattern: re.Pattern[str] | None = None
        self._in_json: list[bytes] = []
        self._learners: list[tuple[Path, Callable[[], None]]] = []  # of the values that come from files
        self._stamps: dict[int, tuple[int, ...]] = {}  # of those files, as each learner last found them

    def expand(self, text: str) -> str:
        for name, _ in REFERENCE.findall(text):
            self.learn_reference(name)
        return self._config.expand(text)

    def learn_reference(self, name: str) -> None:
        with suppress(InvalidInput):  # whoever needs the value reports that
            value = self._config.expand(f"${{{name}:-}}")
            if name in self._sources:
                self.learn(name, value)
            self.learn_if_secret(name, value)

    def learn_if_secret(self, name: str, value: str) -> None:
        if name.upper().endswith("MODEL") and not secrets_in(name, "plain"):  # some models' names look like tokens
            return
        for secret in secrets_in(name, value):
            self.learn(name, secret)

    def keep_learning(self, name: str, learn: Callable[[], None]) -> None:
        """Now, and whenever the variable's file changes: a plugin may read it again without asking this service."""
        with suppress(InvalidInput):
            learn()
        source = self._sources.get(name)
        file = os.environ.get(f"{source.env if source else name}_FILE", "").strip()
        if source and source.file:
            self._learners.append((source.file, learn))
        elif file:
            self._learners.append((Path(file), learn))

    def _learn_rotated(self) -> None:
        for number, (file, learn) in enumerate(self._learners):
            with suppress(OSError, InvalidInput):
                found = file.stat()
                stamp = found.st_ino, found.st_size, found.st_ctime_ns
                if self._stamps.get(number) != stamp:
                    learn()
                    self._stamps[number] = stamp

    def learn(self, name: str, value: str) -> None:
        value = value.strip()
        if len(value) >= _SHORTEST and value not in self._names:
            forms = value, quote(value, safe=""), quote(value, safe="%"), _escaped(value).decode()
            self._names |= dict.fromkeys(forms, name)
            self._pattern = re.compile("|".join(map(re.escape, sorted(self._names, key=len, reverse=True))))
            self._in_json = [*map(_escaped, self._names)]

    def redact(self, text: str) -> str:
        if self._learners:
            self._learn_rotated()
        return self._pattern.sub(lambda found: f"[secret {self._names[found[0]]}]", text) if self._pattern else text

    def redacted(self, value: Any) -> Any:
        """A copy without secrets, or None if it holds none."""
        if self._learners:
            self._learn_rotated()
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
        try:
            message = record.getMessage()
        except Exception:  # logging would print the arguments that do not fit, as they are
            message = record.msg = f"{record.msg} {record.args!r}"
            record.args = ()
        clean = self.redact(message)
        if clean != message and not self._redact_arguments(record, clean):
            record.msg = clean
            record.args = ()
        if record.exc_info and self._pattern:
            trace = logging.Formatter().formatException(record.exc_info)
            clean = self.redact(trace)
            if clean != trace:
                record.exc_text = clean
                record.exc_info = None
        return True

    def _redact_arguments(self, record: logging.LogRecord, clean: str) -> bool:
        """Whether that is enough. Some formatters, such as that of uvicorn's access log, take the arguments apart."""
        if isinstance(record.args, tuple):
            record.args = tuple(self.redact(each) if isinstance(each, str) else each for each in record.args)
        return record.getMessage() == clean


def _without_password(url: re.Match[str]) -> str:
    """A client's error often quotes its URL, which the config may never have named."""
    return f"{url.string[url.start() : url.start(1)]}[secret]@"


def _escaped(text: str) -> bytes:
    return msgspec.json.encode(text)[1:-1]


@provide
def secrets(plugin: Plugin, config: Config, own: Settings) -> Iterator[Secrets]:
    vault = _Vault(config, own.secrets)
    for name in own.secrets:
        try:
            config.expand(f"${{{name}}}")
        except InvalidInput as error:
            raise config.error(f"secrets.{name}", str(error)) from None
    texts = list(texts_of(config, as_written=True))
    for name in dict.fromkeys([*own.secrets, *(name for _, text in texts for name, _ in REFERENCE.findall(text))]):
        vault.keep_learning(name, partial(vault.learn_reference, name))
    for variable in _key_variables(config):
        vault.keep_learning(variable, partial(_learn_key, vault, variable))
    for keys, variable in texts_of(config):
        if keys[-1].endswith("_env") and keys[0] != "models":
            vault.keep_learning(variable, partial(_learn_named, vault, keys[-1], variable))
    vault.learn_if_secret("url", config.url)
    _mount_hooks(plugin, vault)  # even with no secret yet, since a plugin may expand a reference at any time
    vaults = _vaults_for_records()
    vaults.append(vault)
    yield vault
    vaults.remove(vault)


def _vaults_for_records() -> list[_Vault]:
    """Those that each log record passes as it is made. A filter would miss a handler that is added later."""
    make = logging.getLogRecordFactory()
    vaults: list[_Vault] = getattr(make, _VAULTS, [])
    if hasattr(make, _VAULTS):
        return vaults

    def make_redacted(*args: Any, **keywords: Any) -> logging.LogRecord:
        record = make(*args, **keywords)
        for vault in tuple(vaults):
            vault.filter(record)
        return record

    setattr(make_redacted, _VAULTS, vaults)
    logging.setLogRecordFactory(make_redacted)
    return vaults


def _learn_key(vault: _Vault, variable: str) -> None:
    key = read_variable(variable)
    if len(key) >= _SHORTEST_KEY:
        vault.learn(variable, key)


def _learn_named(vault: _Vault, setting: str, variable: str) -> None:
    value = read_variable(variable)
    if _SECRET_SETTING.search(setting.lower()):
        vault.learn(variable, value)
    vault.learn_if_secret(variable, value)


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
        return URL_PASSWORD.sub(_without_password, vault.redact(text))

    plugin.mount(show_error)
    plugin.mount(redact_error)
    plugin.mount(before_call)
    plugin.mount(after_call)
