"""What a plugin may know of config sections that are not its own. Their owners check them, and report mistakes."""

from typing import Any

from quiesce import Config

__all__ = ["agent_sections", "model_sections", "refers_to_secrets"]


def agent_sections(config: Config) -> dict[str, dict[str, Any]]:
    """Each `[agents.NAME]`, by name."""
    return _tables(config.data.get("agents"))


def model_sections(config: Config) -> dict[str, dict[str, Any]]:
    """Each `[models.NAME]`, by name. Its "api_key_env" names the variable that holds its key."""
    return _tables(config.data.get("models"))


def refers_to_secrets(config: Config) -> bool:
    """Whether there is a section whose text is given to `Secrets.expand`."""
    return any(section in config.data for section in ("secrets", "mcp", "tools"))


def _tables(section: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(section, dict):
        return {}
    return {name: table if isinstance(table, dict) else {} for name, table in section.items()}
