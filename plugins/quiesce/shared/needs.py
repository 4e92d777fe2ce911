"""What a config needs of the place where it runs: variables, and extras of the package."""

from collections.abc import Iterator, Mapping

from quiesce import Config
from quiesce.lowlevel import REFERENCE, secrets_in

from .sections import model_sections, texts_of

__all__ = ["needed_extras", "needed_secrets", "needed_settings", "referenced_variables"]

_BROKERS = {"amqp": "rabbitmq", "kafka": "kafka", "mqtt": "mqtt", "redis": "redis", "sqs": "sqs"}
_IMPLIED_MODELS = ("default", "main", "cheap", "classifier", "summariser")  # used though nothing names them
_SECTIONS = [
    ("search", ("plugin", "memory", "enabled")),
    ("search", ("plugin", "search")),
    ("web", ("tools", "fetch")),
]


def referenced_variables(config: Config, *, with_default: bool) -> list[str]:
    """Those that `${NAME}` names, or else those that `${NAME:-default}` names."""
    texts = [text.replace("$${", "") for _, text in texts_of(config, as_written=True)]
    found = [each for text in texts for each in REFERENCE.finditer(text)]
    names = [each[1] for each in found if (each[2] is not None) == with_default]
    return [name for name in dict.fromkeys(names) if name.isupper() and name not in config.data.get("secrets", {})]


def needed_secrets(config: Config) -> list[str]:
    """The variables that can be given as files."""
    return list(dict.fromkeys([*_named_secrets(config), *_model_keys(config)]))


def _named_secrets(config: Config) -> Iterator[str]:
    for keys, variable in texts_of(config):
        names_one = keys[-1].endswith("_env") or (keys[0], keys[-1]) == ("secrets", "env")
        is_the_consoles = keys[:3] == ("plugin", "inspector", "proxy")  # which no worker needs
        if names_one and keys[0] != "models" and not is_the_consoles and variable.isidentifier():
            yield variable
    for keys, text in texts_of(config, as_written=True):
        if keys == ("encryption", "key"):  # even with a default, or the deployment would quietly go unencrypted
            yield from (name for name, _ in REFERENCE.findall(text) if name not in config.data.get("secrets", {}))
    for name in _required(config):
        if secrets_in(name, "?") or name.endswith(("URL", "URI", "DSN")):
            yield name


def needed_settings(config: Config) -> list[str]:
    """The other variables that must be set."""
    secrets = needed_secrets(config)
    return [name for name in _required(config) if name not in secrets]


def _required(config: Config) -> list[str]:
    given_to_guests = [text for keys, text in texts_of(config) if (keys[0], keys[2:]) == ("isolated", ("env",))]
    names = dict.fromkeys([*referenced_variables(config, with_default=False), *given_to_guests])
    return [name for name in names if name not in config.data.get("secrets", {})]


def _model_keys(config: Config) -> Iterator[str]:
    """Of the models that are in use."""
    named = {*_IMPLIED_MODELS, *(text for keys, text in texts_of(config) if keys[-1] != "backend")}
    for name, section in (model_sections(config) or {"default": {"backend": "anthropic"}}).items():
        backend = section.get("backend")
        if name not in named:
            continue
        if str(section.get("api_key_env", "")).isidentifier():
            yield section["api_key_env"]
        elif backend == "anthropic" or (backend == "openai" and "base_url" not in section):
            yield f"{backend.upper()}_API_KEY"


def needed_extras(config: Config) -> list[str]:
    """Those that the config shows. An address in a variable that is not set here shows none."""
    found: set[str] = set()
    for keys, text in texts_of(config):
        if keys in (("sources", "url"), ("sinks", "url")):
            found.update(extra for scheme, extra in _BROKERS.items() if text.startswith(scheme))
    if any(section.get("backend") == "pydantic-ai" for section in model_sections(config).values()):
        found.add("pydantic-ai")
    for name in config.data.get("isolated", ()):
        if any(_has_section(config, ("isolated", name, key)) for key in ("requires", "memory_mb", "cpus")):
            found.add("isolated")
    for extra, keys in _SECTIONS:
        if _has_section(config, keys):
            found.add(extra)
    return sorted(found)


def _has_section(config: Config, keys: tuple[str, ...]) -> bool:
    section: object = config.data
    for key in keys:
        if not isinstance(section, Mapping) or key not in section:
            return False
        section = section[key]
    return section is not False
