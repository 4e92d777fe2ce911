"""A new project."""

import json
from collections.abc import Callable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from quiesce import InvalidInput, suggest

_FILES = {"quiesce.toml": "quiesce.toml", "tools.py": "tools.py.txt", ".gitignore": "gitignore.txt"}
_NEXT = """
  quiesce run "Remember the milk"
  quiesce emit notes.new '{"text": "the eggs"}'
  quiesce serve --until-idle
  quiesce state get notes"""


class _Provider(NamedTuple):
    backend: str
    model: str
    first: str  # what to do before it can be used
    keys: Mapping[str, str] = {}
    prefix: str = ""


_PROVIDERS = {
    "anthropic": _Provider("anthropic", "claude-sonnet-5-5", "export ANTHROPIC_API_KEY=..."),
    "openai": _Provider("openai", "gpt-6.2-sol", "export OPENAI_API_KEY=..."),
    "gemini": _Provider(
        "pydantic-ai",
        "gemini-3.8-flash",
        "pip install 'quiesce[pydantic-ai]'\n  export GEMINI_API_KEY=...",
        {"api_key_env": "GEMINI_API_KEY"},
        "google:",
    ),
    "local": _Provider(
        "openai",
        "smollm2",
        "# start the server that base_url names in quiesce.toml",
        {"base_url": "http://127.0.0.1:8080/v1"},
    ),
}
_MODEL_HELP = f"One of {', '.join(_PROVIDERS)}, or that with a model's name, as in local:qwen3. By default, scripted."
_KUBERNETES_HELP = "Also write a Dockerfile and manifests. In a project that exists, write only those."


def init(
    folder: Annotated[Path, typer.Argument(help="Where to write it.")] = Path(),
    model: Annotated[str | None, typer.Option(help=_MODEL_HELP)] = None,
    base_url: Annotated[str | None, typer.Option(help="The model's server, if it is not the usual one.")] = None,
    kubernetes: Annotated[bool, typer.Option("--kubernetes", help=_KUBERNETES_HELP)] = False,
) -> None:
    """Write a working project: a config, a tool and a trigger."""
    is_only_deploying = kubernetes and (folder / "quiesce.toml").exists() and model is None and base_url is None
    if not is_only_deploying:
        _write_project(folder, model, base_url)
    if kubernetes:
        _write_manifests(folder)


def _write_manifests(folder: Path) -> None:
    from ._kubernetes import FILES, Manifests

    manifests = Manifests(folder)
    kept = [name for name in FILES if (folder / name).exists()]
    write_templates(folder, "kubernetes", FILES, manifests.fill)
    if kept:
        print(f"Left as they were: {', '.join(kept)}.")
    written = ", ".join(name for name in FILES if name not in kept) or "nothing"
    print(f"Wrote {written}. To deploy:\n{manifests.steps()}")


def _write_project(folder: Path, model: str | None, base_url: str | None) -> None:
    for name in ("quiesce.toml", "tools.py"):
        if (folder / name).exists():
            raise InvalidInput(f"{folder / name} already exists, so nothing was written. Give init another folder.")
    if base_url is not None and not (model and base_url.startswith(("http://", "https://"))):
        raise InvalidInput("--base-url needs --model, and an address that starts with http:// or https://")
    steps = "" if folder == Path() else f"\n  cd {folder}"
    if model is None:
        models = (files(__package__) / "project" / "scripted.toml").read_text("utf-8")
        steps += f"{_NEXT}\n\nThe model is scripted; quiesce.toml says how to switch to Claude."
    else:
        provider, models = _real_model(model, base_url)
        steps += f"\n  {provider.first}\n  quiesce doctor --live{_NEXT}"
    write_templates(folder, "project", _FILES, lambda text: text.replace("$models\n", models))
    print(f"Wrote quiesce.toml and tools.py. Try:\n{steps}")


def _real_model(choice: str, base_url: str | None) -> tuple[_Provider, str]:
    """Its provider, and the config from the agent's last line to the end of the model's section."""
    kind, _, name = choice.strip().partition(":")
    provider = _PROVIDERS.get(kind.lower())
    if provider is None:
        raise InvalidInput(f'--model has "{kind}". Use one of: {", ".join(_PROVIDERS)}.{suggest(kind, _PROVIDERS)}')
    keys = {"backend": provider.backend, "model": provider.prefix + (name or provider.model), **provider.keys}
    keys |= {"base_url": base_url} if base_url else {}
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()]
    if provider is _PROVIDERS["local"]:
        lines.append("price = { input = 0, output = 0 }")
    elif provider.backend == "openai" and base_url:
        lines.append('api = "responses"')
    return provider, "\n".join(["", "[models.default]", *lines, ""])


def write_templates(folder: Path, kind: str, names: Mapping[str, str], fill: Callable[[str], str] = str) -> None:
    """Write each file from its template, unless it exists."""
    try:
        for name, template in names.items():
            file = folder / name
            if not file.exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(fill((files(__package__) / kind / template).read_text("utf-8")), "utf-8")
    except OSError as error:
        raise InvalidInput(f"cannot write {error.filename}: {error.strerror}") from None
