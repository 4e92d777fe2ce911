"""The config file. The kernel reads its own keys, and plugins claim the rest."""

import functools
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, cast

import msgspec
import msgspec.inspect as types

from ._errors import InvalidInput, suggest
from ._event import check_subject
from ._filling import Filling
from ._text import decode_text
from ._types import adapter, check_understood, validated
from ._variables import AS_WRITTEN, REFERENCE, SecretSource, Variables

T = TypeVar("T")
Seconds = Annotated[float, msgspec.Meta(gt=0)]


class WorkerSettings(msgspec.Struct, frozen=True):
    concurrency: Annotated[int, msgspec.Meta(ge=1)] = 128
    deadline: Seconds = 900.0
    retries: Annotated[int, msgspec.Meta(ge=0)] = 3
    backoff: Annotated[float, msgspec.Meta(ge=0)] = 0.5
    lease: Seconds = 5.0
    drain: Annotated[float, msgspec.Meta(ge=0)] = 30.0
    max_depth: Annotated[int, msgspec.Meta(ge=0)] = 32
    max_deaths: Annotated[int, msgspec.Meta(ge=2)] = 5
    retention: Seconds = 7 * 86400.0
    group: str | None = None
    threads: Annotated[int, msgspec.Meta(ge=1)] = 40


class EncryptionSettings(msgspec.Struct, frozen=True):
    key: Annotated[str, AS_WRITTEN] = ""  # `encryption_key` reads it, and again after a rotation
    publish: list[str] = []

    def __post_init__(self) -> None:
        for pattern in self.publish:
            check_subject(pattern, wildcards=True)


class KernelKeys(msgspec.Struct):
    url: str = "sqlite:///.quiesce/state.db"
    plugins: list[str] = []
    disabled: list[str] = []
    worker: WorkerSettings = WorkerSettings()
    encryption: EncryptionSettings = EncryptionSettings()
    plugin: Annotated[dict[str, dict[str, Any]], AS_WRITTEN] = {}
    # Each is read by its driver, and allowed with any url, so that only the url need change.
    nats: Annotated[dict[str, Any], AS_WRITTEN] = {}
    postgres: Annotated[dict[str, Any], AS_WRITTEN] = {}


class Config:
    """The contents of `quiesce.toml`, from a file or given directly. Paths in it are relative to `root`.

    `data` is as it was written. `parse` and `expand` fill in its references, such as `${NAME}`.
    """

    def __init__(self, data: Mapping[str, Any] | None = None, *, path: Path | None = None) -> None:
        if isinstance(data, str | os.PathLike):
            raise InvalidInput(f"a config is a mapping or a Config. To read a file, pass Config.load({str(data)!r})")
        self.data: Mapping[str, Any] = dict(data or {})
        self.path = path
        self.root = path.parent if path else Path.cwd()
        self._source = path.name if path else "config"
        self._variables = Variables(lambda: self._secret_sources)
        self.url = kernel_keys(self).url

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None) -> Self:
        """Read a file, or else `quiesce.toml` if the working folder has one. `QUIESCE_URL` overrides `url`."""
        file = Path(path or "quiesce.toml").absolute()
        data: dict[str, Any] = {}
        found = path is not None or file.exists()
        if found:
            try:
                data = tomllib.loads(decode_text(file.read_bytes()))
            except OSError as error:
                raise InvalidInput(f"cannot read {file}: {error.strerror}") from None
            except UnicodeDecodeError:
                raise InvalidInput(f"{file.name}: the file is not UTF-8 text. Save it as UTF-8.") from None
            except (tomllib.TOMLDecodeError, RecursionError) as error:
                raise InvalidInput(f"{file.name}: not valid TOML: {error}") from None
        url = os.environ.get("QUIESCE_URL")
        if url:
            data["url"] = url
        elif os.environ.get("QUIESCE_URL_FILE"):
            data["url"] = "${QUIESCE_URL}"
        return cls(data, path=file if found else None)

    def parse(self, value: Any, kind: type[T], section: str = "") -> T:
        """Check part of the config against a type. References are filled in, and paths resolved against `root`."""
        value = Filling(self._variables, fields_of, self.error).fill(value, type_info(cast(Any, kind)), section)
        value = self._prepare(value, type_info(cast(Any, kind)), section)
        try:
            if adapter(kind):
                return cast(T, self._resolve(kind, value))
            return msgspec.convert(value, kind, dec_hook=self._resolve)
        except (msgspec.ValidationError, InvalidInput) as error:
            problem, _, inner = str(error).partition(" - at `$")
            where = self._pinpoint(value, kind, (section + inner.rstrip("`")).lstrip("."), section)
            raise self.error(where, problem) from None

    def expand(self, text: str) -> str:
        """Fill in each `${NAME}` or `${NAME:-default}` with its value now. One with none raises `InvalidInput`."""
        return self._variables.expand(text)

    @functools.cached_property
    def _secret_sources(self) -> dict[str, SecretSource]:
        if "secrets" not in self.data:
            return {}
        plain = Config(path=self.path)  # a reference in [secrets] is to the environment
        plain.root = self.root
        return plain.parse(self.data["secrets"], dict[str, SecretSource], "secrets")

    def error(self, section: str, problem: str) -> InvalidInput:
        """An error that names the file and the section, and shows no secret that a reference has given."""
        problem = self._variables.redact(problem)
        return InvalidInput(f"{self._source}: [{section}] {problem}" if section else f"{self._source}: {problem}")

    def _resolve(self, kind: type, value: Any) -> Any:
        pydantic = adapter(kind)
        if pydantic:
            extra = getattr(kind, "model_config", {}).get("extra", "forbid")
            return validated(functools.partial(pydantic.validate_python, extra=extra), value)
        if kind is Path and not isinstance(value, Path):
            return self.root / Path(value).expanduser()
        return value

    def _pinpoint(self, value: Any, kind: Any, where: str, section: str) -> str:
        """msgspec writes `[...]` for a table's key, so find the first entry that fails alone."""
        found = re.fullmatch(r"\.?(\w+)\[\.\.\.\](.*)", where.removeprefix(section))
        if not found:
            return where
        table, rest = found.groups()
        for name, entry in value.get(table, {}).items():
            try:
                msgspec.convert({**value, table: {name: entry}}, kind, dec_hook=self._resolve)
            except msgspec.ValidationError:
                return f"{section}.{table}.{name}{rest}".lstrip(".")
        return where

    def _prepare(self, value: Any, kind: types.Type, section: str) -> Any:
        """Refuse unknown keys, and resolve paths before Pydantic checks them."""
        if isinstance(kind, types.Metadata):
            return self._prepare(value, kind.type, section)
        if isinstance(kind, types.UnionType):
            for option in kind.types:
                value = self._prepare(value, option, section)
            return value
        if isinstance(kind, types.CollectionType) and isinstance(value, list):
            return [self._prepare(item, kind.item_type, f"{section}[{index}]") for index, item in enumerate(value)]
        if isinstance(kind, types.DictType) and isinstance(value, dict):
            return {name: self._prepare(item, kind.value_type, f"{section}.{name}") for name, item in value.items()}
        if getattr(kind, "cls", None) is Path and isinstance(value, (str, Path)):
            return self.root / Path(value).expanduser()
        if isinstance(value, dict):
            return self._prepare_table(value, kind, section)
        return value

    def _prepare_table(self, table: dict[str, Any], kind: types.Type, section: str) -> dict[str, Any]:
        fields = fields_of(kind)
        if fields is None:
            return table
        known = list(fields)
        tag_field = getattr(kind, "tag_field", None)
        if tag_field:
            if table.get(tag_field) != getattr(kind, "tag", None):  # it is another member of a union
                return table
            known.append(tag_field)
        is_pydantic = hasattr(getattr(kind, "cls", None), "__pydantic_validator__")
        if not is_pydantic:  # Pydantic knows its own aliases
            refuse_unknown(self, table, known, section)
        prepared = dict(table)
        for name in fields.keys() & table.keys():
            inner = f"{section}.{name}".lstrip(".")
            field = fields[name]
            unmarked = field.type if isinstance(field, types.Metadata) else field
            is_list_of_tables = isinstance(getattr(unmarked, "item_type", None), types.StructType)
            if is_list_of_tables and isinstance(table[name], dict):
                raise self.error(inner, f"is a list. Write each entry as [[{inner}]].")
            prepared[name] = self._prepare(table[name], fields[name], inner)
        return prepared


@functools.lru_cache(256)
def type_info(kind: Any) -> types.Type:
    check_understood(kind)
    with suppress(TypeError):  # only Pydantic understands it
        return types.type_info(kind)
    return types.CustomType(kind)


def fields_of(kind: types.Type) -> dict[str, types.Type] | None:
    """The keys that a table of this type takes, or None if it is no struct, dataclass or Pydantic model."""
    if isinstance(kind, (types.StructType, types.DataclassType)):
        return {field.encode_name: field.type for field in kind.fields}
    fields = getattr(getattr(kind, "cls", None), "model_fields", None)
    if not fields:
        return None
    return {field.alias or name: type_info(field.annotation) for name, field in fields.items()}


def kernel_keys(config: Config) -> KernelKeys:
    own = {key: config.data[key] for key in KernelKeys.__struct_fields__ if key in config.data}
    return config.parse(own, KernelKeys)


def encryption_key(config: Config) -> str:
    """Empty if encryption is off."""
    written = config.data.get("encryption", {}).get("key", "")
    key = config.parse(written, str, "encryption.key").strip()
    for name, _ in [] if key else REFERENCE.findall(written):
        file = config._variables.file_of(name)  # noqa: SLF001
        if file:  # encryption is wanted, so nothing may be stored without it
            problem = f'gets no key from {file}. It is empty, or "{name}" is not named as a secret is, like LEDGER_KEY.'
            raise config.error("encryption.key", problem)
    return key


def refuse_unknown(config: Config, keys: Iterable[str], known: list[str], section: str) -> None:
    for key in keys:
        if key not in known:
            hint = suggest(key, known) or f" It takes: {', '.join(known) or 'nothing'}."
            raise config.error(section, f'{"has" if section else "there is"} no key "{key}".{hint}')
