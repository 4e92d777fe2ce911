"""A Dockerfile and manifests that fit a project's config."""

import math
import re
from importlib.metadata import version
from pathlib import Path
from string import Template

from quiesce import Config
from quiesce.lowlevel import worker_settings
from quiesce.shared.needs import needed_extras, needed_secrets, needed_settings, referenced_variables

FILES = {
    "Dockerfile": "Dockerfile.txt",
    ".dockerignore": "dockerignore.txt",
    "requirements.txt": "requirements.txt",
    **{f"k8s/{name}": name for name in ("kustomization.yaml", "workers.yaml", "scaling.yaml")},
}
_TIME_TO_CLOSE = 30  # seconds after the drain
_LONGEST_NAME = 50  # KEDA puts a prefix before it, and a label holds 63 characters
_SECRETS = "/run/secrets/quiesce"
_STEPS = """
  pip wheel --no-deps --wheel-dir wheels PATH/TO/quiesce
  docker build --tag REGISTRY/{name}:1 . && docker push REGISTRY/{name}:1
  kubectl create secret generic {name} {files}
  kubectl apply --kustomize k8s

First name your registry in k8s/kustomization.yaml, and your Prometheus in k8s/scaling.yaml.
QUIESCE_URL is that of a NATS or PostgreSQL ledger, which the workers share. Keep secrets/ out of version control."""


class Manifests:
    def __init__(self, folder: Path) -> None:
        config = Config.load(folder / "quiesce.toml")
        words = re.findall(r"[a-z0-9]+", folder.resolve().name.lower())
        self._name = "-".join(words)[:_LONGEST_NAME].rstrip("-") or "workers"
        self._worker = worker_settings(config)
        self._secrets = list(dict.fromkeys(["QUIESCE_URL", *needed_secrets(config)]))
        self._settings = needed_settings(config)
        required = {*self._secrets, *self._settings}
        self._optional = [name for name in referenced_variables(config, with_default=True) if name not in required]
        self._extras = sorted({"otel", "postgres", *needed_extras(config)})

    def fill(self, template: str) -> str:
        entries = [f"{{ name: {name}_FILE, value: {_SECRETS}/{name} }}" for name in self._secrets]
        for name in (*self._settings, *self._optional):  # only a secret can be read from a file
            optional = ", optional: true" if name in self._optional else ""
            source = f'{{ secretKeyRef: {{ name: "{self._name}", key: "{name}"{optional} }} }}'
            entries.append(f'{{ name: "{name}", valueFrom: {source} }}')
        return Template(template).substitute(
            name=self._name,
            version=version("quiesce"),
            extras=",".join(self._extras),
            grace=math.ceil(self._worker.drain) + _TIME_TO_CLOSE,
            concurrency=self._worker.concurrency,
            env="\n".join(f"            - {entry}" for entry in entries),
        )

    def steps(self) -> str:
        files = " ".join(f"--from-file=secrets/{name}" for name in (*self._secrets, *self._settings))
        steps = _STEPS.format(name=self._name, files=files)
        if self._optional:
            steps += f"\nThese have their defaults, unless you add them to that Secret: {', '.join(self._optional)}."
        return steps
