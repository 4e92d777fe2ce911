"""The checklist of docs/guides/going-to-production.md. Each check gives one finding, under its name there."""

import os
import tomllib
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from quiesce import Config, InvalidInput
from quiesce.lowlevel import REFERENCE, URL_PASSWORD, decode_text, worker_settings
from quiesce.shared.sections import agent_sections, filled_in, model_sections, texts_of

from ._finding import Finding

_TIME_TO_CLOSE = 10  # seconds that the grace period must leave after the drain
_USUAL_GRACE = 30  # that of Kubernetes


def production_findings(config: Config) -> Iterator[Finding]:
    for name, check in CHECKS.items():
        try:
            yield Finding(name, *check(config))
        except InvalidInput as error:
            yield Finding(name, "problem", str(error), "Correct that, and run this again.")


_Outcome = tuple[Any, ...]  # a finding's status, its detail and any fix


def _setting(config: Config, *keys: str) -> Any:
    value: Any = config.data
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return filled_in(config, value)


def _shared(config: Config) -> _Outcome:
    fix = "Set QUIESCE_URL to a NATS or PostgreSQL server."
    if config.url.startswith("memory:"):
        return "problem", "the ledger is in memory, and is lost when the worker stops", fix
    if not config.url.startswith("sqlite:"):
        return "ok", "workers on any machine can share the ledger"
    if _deployments(config):
        return "problem", "each pod would have a SQLite ledger of its own, and lose it", fix
    return "warning", "a SQLite ledger serves one machine, and is lost with its disk", fix


def _models(config: Config) -> _Outcome:
    used = {str(agent.get("model", "default")) for agent in agent_sections(config).values()}
    scripted = [name for name, each in model_sections(config).items() if each.get("backend") == "scripted"]
    for name in sorted(used.intersection(scripted)):
        return "problem", f'an agent uses the scripted model "{name}"', "Give it a real one."
    return "ok", "no agent uses a scripted model"


def _secrets(config: Config) -> _Outcome:
    """It reads the file again, since the environment may have replaced its `url`."""
    written = Config(tomllib.loads(decode_text(config.path.read_bytes())) if config.path else {})
    found = []
    for keys, text in texts_of(written, as_written=True):
        is_secret = keys == ("encryption", "key") or keys[-1].lower() in ("authorization", "password", "x-api-key")
        if any(each and not REFERENCE.search(each) for each in ([text] if is_secret else URL_PASSWORD.findall(text))):
            found.append(".".join(keys))
    if found:
        fix = "Write ${NAME} in its place, and give the value in NAME or in the file that NAME_FILE names."
        return "problem", f"the config holds a secret, in {', '.join(found)}", fix
    return "ok", "the config holds no password or ledger key"


def _encrypt(config: Config) -> _Outcome:
    if _setting(config, "encryption", "key"):
        return "ok", "a key is set"
    return "warning", "whoever can read the ledger or a backup can read the conversations", "Set [encryption] key."


def _budgets(config: Config) -> _Outcome:
    if _setting(config, "budgets") or not agent_sections(config):
        return "ok", "budgets are set, or there is no agent"
    return "warning", "no budget limits what agents spend", "Set [budgets.turn], and money for each agent or scope."


def _expiry(config: Config) -> _Outcome:
    lacking = [] if _setting(config, "retention", "sessions") else ["sessions"]
    is_recording = str(_setting(config, "plugin", "inspector", "record")).lower() in ("true", "1", "yes", "on")
    if is_recording and not _setting(config, "retention", "recordings"):
        lacking.append("recordings")
    if lacking:
        return "warning", f"{' and '.join(lacking)} are kept for ever", "Give them an age in [retention]."
    return "ok", "old sessions are removed"


def _health(config: Config) -> _Outcome:
    image = config.root / "Dockerfile"
    is_in_image = image.is_file() and b"QUIESCE_HEALTH=" in image.read_bytes()
    if is_in_image or os.environ.get("QUIESCE_HEALTH") or _setting(config, "plugin", "health", "port"):
        return "ok", "workers serve probes and metrics"
    return "warning", "workers serve no probes or metrics", "Set [plugin.health] port, or QUIESCE_HEALTH."


def _traces(config: Config) -> _Outcome:
    if _setting(config, "plugin", "otel", "endpoint"):
        return "ok", "they are sent"
    return "warning", "none are sent", "Set [plugin.otel] endpoint."


def _drain(config: Config) -> _Outcome:
    drain = worker_settings(config).drain
    needed = drain + _TIME_TO_CLOSE
    pods = _deployments(config)
    if not pods:
        return "ok", f"there is no Deployment in k8s/. Give a worker {needed:g} s between SIGTERM and SIGKILL"
    for file, pod in pods:
        grace = pod.get("terminationGracePeriodSeconds", _USUAL_GRACE)
        if not isinstance(grace, int) or grace < needed:
            fix = f"Set terminationGracePeriodSeconds to {needed:g} or more, or lower worker.drain."
            return "problem", f"{file} kills a worker after {grace} s, and its drain may take {drain:g} s", fix
    return "ok", f"{drain:g} s fit the grace period"


def _deployments(config: Config) -> list[tuple[str, dict[str, Any]]]:
    """The pod of each Deployment in `k8s/` that has a container named "worker", after the name of its file."""
    found = []
    for file in sorted(config.root.glob("k8s/*.y*ml")):
        try:
            documents = [each for each in yaml.safe_load_all(file.read_bytes()) if each]
            pods = [each["spec"]["template"]["spec"] for each in documents if each["kind"] == "Deployment"]
            found += [(f"k8s/{file.name}", pod) for pod in pods if "worker" in [c["name"] for c in pod["containers"]]]
        except (OSError, yaml.YAMLError, LookupError, TypeError):
            raise InvalidInput(f"k8s/{file.name} cannot be read as manifests") from None
    return found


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
}
