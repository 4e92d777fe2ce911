"""The checklist of docs/guides/going-to-production.md. Each check gives one finding, under its name there."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from quiesce import Config, InvalidInput
from quiesce.lowlevel import worker_settings
from quiesce.shared.needs import needed_extras, needed_secrets, needed_settings, referenced_variables
from quiesce.shared.sections import agent_sections, filled_in, model_sections

from ._finding import Finding
from ._pods import worker_pods
from ._written_secrets import written_secrets

_TIME_TO_CLOSE = 10  # seconds that the grace period must leave after the drain
# A check's settings do nothing without its plugin.
_PLUGINS = {
    "budgets": "budgets",
    "expiry": "data-retention",
    "health": "health",
    "traces": "otel",
    "secrets": "secrets",
}


def production_findings(config: Config) -> Iterator[Finding]:
    for name, check in CHECKS.items():
        try:
            finding = Finding(name, *check(config))
            if finding.status == "ok" and _is_disabled(config, _PLUGINS.get(name)):
                detail = f'the plugin "{_PLUGINS[name]}" is disabled'
                finding = Finding(name, "warning", detail, "Take it out of `disabled`.")
            yield finding
        except InvalidInput as error:
            yield Finding(name, "problem", str(error), "Correct that, and run this again.")


_Outcome = tuple[Any, ...]  # a finding's status, its detail and any fix


def _setting(config: Config, *keys: str) -> Any:
    value: Any = config.data
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return filled_in(config, value)


def _is_on(value: Any) -> bool:
    return str(value).lower() in ("true", "1", "yes", "on")  # a reference gives text


def _is_disabled(config: Config, plugin: str | None) -> bool:
    return plugin in (_setting(config, "disabled") or ())


def _shared(config: Config) -> _Outcome:
    fix = "Set QUIESCE_URL to a NATS or PostgreSQL server."
    if config.url.startswith("memory:"):
        return "problem", "the ledger is in memory, and is lost when the worker stops", fix
    if not config.url.startswith("sqlite:"):
        return "ok", "workers on any machine can share the ledger"
    if worker_pods(config):
        return "problem", "each pod would have a SQLite ledger of its own, and lose it", fix
    return "warning", "a SQLite ledger serves one machine, and is lost with its disk", fix


def _models(config: Config) -> _Outcome:
    scripted = [name for name, each in model_sections(config).items() if each.get("backend") == "scripted"]
    for name in _models_of_agents(config):
        if name in scripted:
            return "problem", f'an agent uses the scripted model "{name}"', "Give it a real one."
    if scripted:
        return "warning", f'code or a filter may use the scripted model "{scripted[0]}"', "Take it out of the config."
    return "ok", "no model is scripted"


def _models_of_agents(config: Config) -> list[str]:
    """With those that they are other names for, and fall back on. With no [agents], there is a default one."""
    sections = _setting(config, "models")
    sections = {"default": "main"} | (sections if isinstance(sections, dict) else {})
    agents = {} if _is_disabled(config, "agent") else agent_sections(config) or {"default": {}}
    found = [str(agent.get("model", "default")) for agent in agents.values()]
    for name in found:
        section = sections.get(name)
        others = section.get("fallback") if isinstance(section, dict) else section
        found += [each for each in (others if isinstance(others, list) else [others]) if each and each not in found]
    return found


def _secrets(config: Config) -> _Outcome:
    found = written_secrets(config)
    if found:
        fix = "Write ${NAME} in its place, and give the value in NAME or in the file that NAME_FILE names."
        return "problem", f"the config holds a secret, in {', '.join(found)}", fix
    return "ok", "the config holds no password, token or key"


def _encrypt(config: Config) -> _Outcome:
    if _setting(config, "encryption", "key"):
        return "ok", "a key is set"
    return "warning", "whoever can read the ledger or a backup can read the conversations", "Set [encryption] key."


def _budgets(config: Config) -> _Outcome:
    if _has_a_limit(_setting(config, "budgets")) or _is_disabled(config, "agent"):
        return "ok", "budgets are set, or there is no agent"
    return "warning", "no budget limits what agents spend", "Set [budgets.turn], and money for each agent or scope."


def _has_a_limit(table: Any) -> bool:
    if not isinstance(table, Mapping):
        return table not in (None, "")
    return any(_has_a_limit(value) for key, value in table.items() if key != "per" or isinstance(value, Mapping))


def _expiry(config: Config) -> _Outcome:
    lacking = [] if _setting(config, "retention", "sessions") else ["sessions"]
    is_recording = _is_on(_setting(config, "plugin", "inspector", "record"))
    if is_recording and not _setting(config, "retention", "recordings"):
        lacking.append("recordings")
    if lacking:
        return "warning", f"{' and '.join(lacking)} are kept for ever", "Give them an age in [retention]."
    return "ok", "old sessions are removed"


def _health(config: Config) -> _Outcome:
    in_image = re.findall(r"^[^#\n]*\bQUIESCE_HEALTH[= ]\"?([^\s\"]+)", _text_of(config, "Dockerfile"), re.MULTILINE)
    port = _setting(config, "plugin", "health", "port")
    in_config = port and f"{_setting(config, 'plugin', 'health', 'host') or '127.0.0.1'}:{port}"
    address = in_image[-1] if in_image else in_config
    pods = worker_pods(config)
    for pod in pods:
        own = (pod.variables or {}).get("QUIESCE_HEALTH") or address
        if not own or str(own).startswith(("127.", "localhost", "::1", "[::1]")):
            return "problem", f"no probe can reach the workers of {pod.file}", "Set QUIESCE_HEALTH=0.0.0.0:8081 there."
    if not (pods or address or os.environ.get("QUIESCE_HEALTH")):
        return "warning", "workers serve no probes or metrics", "Set [plugin.health] port, or QUIESCE_HEALTH."
    metrics = _setting(config, "plugin", "health", "metrics")
    if metrics not in (None, "") and not _is_on(metrics):
        return "warning", "workers serve no metrics, so KEDA cannot scale them", "Remove [plugin.health] metrics."
    return "ok", "workers serve probes and metrics"


def _text_of(config: Config, name: str) -> str:
    file = config.root / name
    return file.read_text("utf-8", errors="replace") if file.is_file() else ""


def _traces(config: Config) -> _Outcome:
    if _setting(config, "plugin", "otel", "endpoint"):
        return "ok", "they are sent"
    return "warning", "none are sent", "Set [plugin.otel] endpoint."


def _drain(config: Config) -> _Outcome:
    drain = worker_settings(config).drain
    needed = drain + _TIME_TO_CLOSE
    pods = worker_pods(config)
    if not pods:
        status = "warning" if (config.root / "k8s").is_dir() else "ok"
        return status, f"no worker is found in k8s/. Give one {needed:g} s between SIGTERM and SIGKILL"
    for pod in pods:
        if not isinstance(pod.grace, int) or pod.grace < needed + pod.stop_delay:
            fix = f"Set terminationGracePeriodSeconds to {needed + pod.stop_delay:g} or more, or lower worker.drain."
            return "problem", f"{pod.file} kills a worker after {pod.grace} s, and its drain may take {drain:g} s", fix
    return "ok", f"{drain:g} s fit the grace period"


def _pods(config: Config) -> _Outcome:
    """The other checks read this machine's variables, so they say nothing of a pod that lacks one."""
    pods = worker_pods(config)
    if not pods:
        return "ok", "there are none to check"
    optional = ["QUIESCE_URL", *referenced_variables(config, with_default=True)]
    set_here = [name for name in optional if _is_given(name, os.environ)]
    needed = dict.fromkeys([*set_here, *needed_secrets(config), *needed_settings(config)])
    for pod in pods:
        lacking = [name for name in needed if pod.variables is not None and not _is_given(name, pod.variables)]
        if lacking:
            fix = "Add that to its env. Or remove k8s/, and run `quiesce init --kubernetes` again."
            return "problem", f"{pod.file} does not give its workers {', '.join(lacking)}", fix
    return _requirements(config)


def _is_given(name: str, variables: Mapping[str, Any]) -> bool:
    return name in variables or f"{name}_FILE" in variables


def _requirements(config: Config) -> _Outcome:
    if "requirements.txt" not in _text_of(config, "Dockerfile"):
        return "ok", "they get each variable that the config needs"
    lines = re.findall(r"^[^#\n]*\bquiesce(?![-_][a-z])[^#\n]*", _text_of(config, "requirements.txt"), re.MULTILINE)
    if not lines:
        return "problem", "requirements.txt does not install quiesce", "Add its wheel."
    installed = set(re.findall(r"[\w-]+", " ".join(re.findall(r"\[(.*?)\]", " ".join(lines)))))
    needed = needed_extras(config)
    needed += ["postgres"] if config.url.startswith("postgres") else []
    needed += ["otel"] if _setting(config, "plugin", "otel", "endpoint") else []
    lacking = [extra for extra in needed if extra not in installed]
    if lacking and "all" not in installed:
        return "warning", f"requirements.txt lacks the extras {', '.join(lacking)}", "Add them to quiesce's there."
    return "ok", "they get each variable and extra that the config needs"


CHECKS: dict[str, Callable[[Config], _Outcome]] = {
    "shared": _shared,
    "models": _models,
    "secrets": _secrets,
    "encrypt": _encrypt,
    "budgets": _budgets,
    "expiry": _expiry,
    "health": _health,
    "traces": _traces,
    "drain": _drain,
    "pods": _pods,
}
