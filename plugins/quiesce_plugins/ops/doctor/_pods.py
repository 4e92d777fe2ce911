"""The workers' pods, as the manifests in `k8s/` have them."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from quiesce import Config, InvalidInput

_USUAL_GRACE = 30  # that of Kubernetes


class Pod(NamedTuple):
    file: str
    grace: Any
    stop_delay: float  # of a `preStop` sleep, which the grace period must cover too
    variables: dict[str, Any] | None  # None if `envFrom` may give any


def worker_pods(config: Config) -> list[Pod]:
    found: list[Pod] = []
    for file in sorted(config.root.glob("k8s/**/*.y*ml")):
        name = file.relative_to(config.root).as_posix()
        try:
            for document in yaml.safe_load_all(file.read_bytes()):
                found += _pods_in(name, document)
        except (OSError, yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError):
            raise InvalidInput(f"{name} cannot be read as manifests") from None
    return found


def _pods_in(file: str, document: Any) -> Iterator[Pod]:
    if not isinstance(document, dict) or document.get("kind") not in ("Deployment", "StatefulSet"):
        return
    if "selector" not in document.get("spec", {}):  # it is a patch, and no whole one
        return
    pod = document["spec"]["template"]["spec"]
    for container in filter(_is_a_worker, pod["containers"]):
        variables = {each["name"]: each.get("value") for each in container.get("env", ())}
        grace = pod.get("terminationGracePeriodSeconds", _USUAL_GRACE)
        yield Pod(file, grace, _stop_delay(container), None if container.get("envFrom") else variables)


def _is_a_worker(container: dict[str, Any]) -> bool:
    command = " ".join(map(str, [*container.get("command", ()), *container.get("args", ())]))
    if command:
        return bool(re.search(r"\bserve\b", command)) and ("quiesce" in command or "command" not in container)
    return container["name"] == "worker" or any(
        each["name"].startswith("QUIESCE_") for each in container.get("env", ())
    )


def _stop_delay(container: dict[str, Any]) -> float:
    hook = container.get("lifecycle", {}).get("preStop", {})
    command = " ".join(map(str, hook.get("exec", {}).get("command", ())))
    slept = sum(map(float, re.findall(r"\bsleep\s+(\d+)", command)))
    return slept + float(hook.get("sleep", {}).get("seconds", 0))
