"""A Dockerfile and manifests that fit a project's config."""

import math
import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from string import Template

from quiesce import Config
from quiesce.lowlevel import REFERENCE, secrets_in, worker_settings
from quiesce.shared.sections import model_sections, texts_of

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
        self._secrets = list(dict.fromkeys(["QUIESCE_URL", *_named_secrets(config), *_model_keys(config)]))
        self._settings = [name for name in _without_default(config) if name not in self._secrets]

    def fill(self, template: str) -> str:
        entries = [f"{{ name: {name}_FILE, value: {_SECRETS}/{name} }}" for name in self._secrets]
        for name in self._settings:  # only a secret can be read from a file
            source = f'{{ secretKeyRef: {{ name: "{self._name}", key: "{name}" }} }}'
            entries.append(f'{{ name: "{name}", valueFrom: {source} }}')
        return Template(template).substitute(
            name=self._name,
            version=version("quiesce"),
            grace=math.ceil(self._worker.drain) + _TIME_TO_CLOSE,
            concurrency=self._worker.concurrency,
            env="\n".join(f"            - {entry}" for entry in entries),
        )

    def steps(self) -> str:
        files = " ".join(f"--from-file=secrets/{name}" for name in (*self._secrets, *self._settings))
        return _STEPS.format(name=self._name, files=files)


def _without_default(config: Config) -> list[str]:
    texts = [text.replace("$${", "") for _, text in texts_of(config, as_written=True)]
    names = [found[1] for text in texts for found in REFERENCE.finditer(text) if found[2] is None]
    return [name for name in dict.fromkeys(names) if name.isupper() and name not in config.data.get("secrets", {})]


def _named_secrets(config: Config) -> Iterator[str]:
    for keys, variable in texts_of(config):
        names_one = keys[-1].endswith("_env") or (keys[0], keys[-1]) == ("secrets", "env")
        if names_one and keys[0] != "models" and variable.isidentifier():
            yield variable
    for keys, text in texts_of(config, as_written=True):
        if keys == ("encryption", "key"):  # even with a default, or the deployment would quietly go unencrypted
            yield from (name for name, _ in REFERENCE.findall(text) if name not in config.data.get("secrets", {}))
    for name in _without_default(config):
        if secrets_in(name, "?") or name.endswith(("URL", "URI", "DSN")):
            yield name


def _model_keys(config: Config) -> Iterator[str]:
    """Of the models that are in use."""
    named = {"default", "main", *(text for keys, text in texts_of(config) if keys[-1] != "backend")}
    for name, section in (model_sections(config) or {"default": {"backend": "anthropic"}}).items():
        backend = section.get("backend")
        if name not in named:
            continue
        if str(section.get("api_key_env", "")).isidentifier():
            yield section["api_key_env"]
        elif backend == "anthropic" or (backend == "openai" and "base_url" not in section):
            yield f"{backend.upper()}_API_KEY"
