"""What a plugin may know of config sections that are not its own. Their owners check them, and report mistakes."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from quiesce import Config, InvalidInput, Kernel, suggest
from quiesce.contracts.names import agents_among

__all__ = ["agent_sections", "filled_in", "model_sections", "texts_of", "warn_of_unknown_agents"]


def batched_models(config: Config) -> list[str]:
    return [name for name, section in model_sections(config).items() if _is_on(section.get("batch", False))]


def _is_on(value: Any) -> bool:
    return str(value).lower() not in ("false", "0", "no", "off")  # a reference gives text


def agent_sections(config: Config) -> dict[str, dict[str, Any]]:
    """Each `[agents.NAME]`, by name."""
    return _tables(filled_in(config, config.data.get("agents")))


def model_sections(config: Config) -> dict[str, dict[str, Any]]:
    """Each `[models.NAME]`, by name. Its "api_key_env" names the variable that holds its key."""
    return _tables(filled_in(config, config.data.get("models")))


def texts_of(config: Config, *, as_written: bool = False) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each text or path in the config, with the keys that lead to it.

    By convention a key that ends in "_env" names the variable that holds a secret, and one in "_file" its file.
    """
    return _texts(config.data if as_written else filled_in(config, config.data), ())


def filled_in(config: Config, value: Any) -> Any:
    """With each reference that has a value replaced by its text."""
    if isinstance(value, Mapping):
        return {key: filled_in(config, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [filled_in(config, inner) for inner in value]
    if isinstance(value, str) and "${" in value:
        with suppress(InvalidInput):
            return config.expand(value)
    return value


def _texts(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _texts(inner, (*keys, str(key)))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner, keys)
    elif isinstance(value, str | PurePath):
        yield keys, str(value)


def _tables(section: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(section, dict):
        return {}
    return {name: table if isinstance(table, dict) else {} for name, table in section.items()}


async def warn_of_unknown_agents(kernel: Kernel, config: Config, section: str, names: Iterable[str]) -> None:
    """Spawn it for a config table that is keyed by agent. It is not an error, since another worker may have one."""
    known = agents_among(kernel.mounts.handlers)
    for name in names:
        if known and name not in known:  # with none at all, the plugin "agent" has failed or is left out
            hint = suggest(name, known) or f" Use one of: {', '.join(known)}."
            problem = f'names the agent "{name}", which is not defined here.{hint}'
            logging.getLogger("quiesce").warning("%s", config.error(section, problem))
