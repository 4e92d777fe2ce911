"""Checks a project, and says how to fix what is wrong. It calls no model unless asked to, and never prints a key."""

import logging
import os
import re
from collections.abc import AsyncIterator, Iterator
from importlib.util import find_spec
from typing import Annotated

import anyio
import typer

from quiesce import Config, InvalidInput, Kernel, QuiesceError, admin
from quiesce.cli import ConfigOption, JsonOption, harmless, open_kernel, show, synchronous
from quiesce.lowlevel import read_variable
from quiesce.shared.sections import model_sections

from ._finding import Finding
from ._live import live_findings
from ._production import production_findings
from ._stranded import stranded_sessions

_PATIENCE = 20.0
_START_A_SERVER = (
    'Start `nats-server -c FILE`, with `jetstream { store_dir: "FOLDER", sync_interval: always }` in that file. '
    "Or correct url, QUIESCE_URL or the credentials in [nats]."
)


class _Logged(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@synchronous
async def doctor(
    as_json: JsonOption = False,
    config: ConfigOption = None,
    live: Annotated[bool, typer.Option("--live", help="Also have each model make one small tool call.")] = False,
    production: Annotated[bool, typer.Option("--production", help="Also check what a deployment needs.")] = False,
) -> None:
    """Check the config, keys, ledger, server and plugins. Exits 1 if there is a problem."""
    logged = _Logged()
    logging.getLogger("quiesce").handlers = [logged]  # what plugins warn of becomes findings
    try:
        loaded = open_kernel(config).config
    except QuiesceError as error:
        findings = [Finding("config", "problem", str(error), "Correct the file, or name another with --config.")]
    else:
        findings = [Finding("config", "ok", str(loaded.path or "no quiesce.toml here, so the defaults apply"))]
        findings += [*_keys(loaded), *[finding async for finding in _ledger_and_plugins(loaded, logged)]]
        findings += await live_findings(loaded) if live else []
        findings += production_findings(loaded) if production else []
    for finding in findings:
        finding.detail = re.sub(r"://[^/\s]*@", "://", finding.detail)  # a URL may hold a password
        finding.detail = re.sub(r"(password=)[^&\s]*", r"\1...", finding.detail)
    if as_json:
        show(findings, as_json=True)
    for finding in () if as_json else findings:
        print(harmless(f"{finding.status:8} {finding.check:8} {finding.detail}"))
        if finding.fix:
            print(harmless(f"{'':8} {'fix:':8} {finding.fix}"))
    if any(finding.status == "problem" for finding in findings):
        raise typer.Exit(1)


def _keys(config: Config) -> Iterator[Finding]:
    models = model_sections(config) or {"default": {"backend": "anthropic"}}
    for name, section in models.items():
        backend = str(section.get("backend"))
        if backend == "pydantic-ai" and not find_spec("pydantic_ai"):
            yield Finding("models", "problem", f'model "{name}" needs an extra', "pip install 'quiesce[pydantic-ai]'")
        if backend not in ("anthropic", "openai") and (backend != "pydantic-ai" or "api_key_env" not in section):
            continue
        variable = str(section.get("api_key_env") or f"{backend.upper()}_API_KEY")
        if not variable.isidentifier():  # perhaps the key itself; the check of plugins reports it
            continue
        try:
            key = read_variable(variable)
        except InvalidInput as error:
            yield Finding("keys", "problem", str(error), f"Correct {variable}_FILE.")
            continue
        about = f'model "{name}": {variable}'
        own_server = backend == "openai" and (section.get("base_url") or os.environ.get("OPENAI_BASE_URL"))
        if not (key.isascii() and key.isprintable()):
            yield Finding("keys", "problem", f"{about} holds a character that no key has", f"Set {variable} again.")
        elif key:
            yield Finding("keys", "ok", f"{about} is set")
        elif own_server and "api_key_env" not in section:
            yield Finding("keys", "ok", f"{about} is not set, and its server may need none")
        else:
            fix = f'Export {variable}, or set backend = "scripted" in [models.{name}] to work without a key.'
            used = name in ("default", "main") or _names(config.data, name)
            yield Finding("keys", "problem" if used else "warning", f"{about} is not set", fix)


def _names(value: object, name: str) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return value == name or any(_names(each, name) for each in inner)


async def _ledger_and_plugins(config: Config, logged: _Logged) -> AsyncIterator[Finding]:
    remote = config.url.startswith(("nats://", "tls://"))
    try:
        with anyio.fail_after(_PATIENCE):
            async with Kernel(config, role="client") as kernel:
                workers = await admin.workers(kernel)
                dead = await admin.dead_letters(kernel)
    except (QuiesceError, OSError) as error:
        fix = "Correct url or QUIESCE_URL. A SQLite file must be a quiesce ledger, in a folder that you can write to."
        if remote:
            fix = _START_A_SERVER
        elif config.url.startswith("postgres"):
            fix = "Start PostgreSQL, or correct url, QUIESCE_URL, [postgres] or the rights of the role."
        yield Finding("server" if remote else "ledger", "problem", str(error) or f"{config.url} does not answer", fix)
        config = Config({**config.data, "url": "memory://"}, path=config.path)  # plugins can still be checked
    else:
        if remote:
            yield Finding("server", "ok", f"{config.url} answers, with JetStream")
        yield Finding("ledger", "ok", config.url)
        if dead:
            fix = "See `quiesce dead list`, then `quiesce dead retry ID` or `quiesce dead discard ID`."
            yield Finding("ledger", "warning", f"dead letters: {len(dead)}", fix)
        if workers:
            yield Finding("workers", "ok", f"{len(workers)} running")
            for finding in _troubles_of(workers):
                yield finding
        else:
            yield Finding("workers", "warning", "none is running, so events wait", "Start one with `quiesce serve`.")
    for finding in await _plugins(config, logged):
        yield finding


def _troubles_of(workers: list[admin.Worker]) -> Iterator[Finding]:
    for worker in workers:
        for name, error in worker.errors.items():
            state = worker.plugins[name]
            detail = f'on worker {worker.id}, plugin "{name}" is {state}: {error}'
            if state == "degraded":
                yield Finding("workers", "problem", detail, "Mend the cause. The plugin keeps trying by itself.")
            else:
                yield Finding("workers", "problem", detail, f"Correct it, and run `quiesce plugins reload {name}`.")


async def _plugins(config: Config, logged: _Logged) -> list[Finding]:
    logged.messages.clear()
    try:
        async with Kernel(config, role="inspector") as kernel:
            plugins = kernel.plugins
            stranded = await stranded_sessions(kernel)
            with anyio.move_on_after(1):  # their tasks make the checks that need every plugin to be loaded
                await anyio.wait_all_tasks_blocked()
    except QuiesceError as error:
        return [Finding("plugins", "problem", str(error), "Correct that in the config, and run this again.")]
    fix = "Correct it or its settings, or leave it out: see `plugins` and `disabled` in the config."
    failed = [Finding("plugins", "problem", f"{each.name}: {each.error}", fix) for each in plugins if each.error]
    warned = [text for text in logged.messages if not any(each.error and each.error in text for each in plugins)]
    fix = "Correct it, unless it is meant or concerns only other workers."
    warnings = [Finding("plugins", "warning", text, fix) for text in dict.fromkeys(warned)]
    for handler, sessions in stranded.items():
        detail = f'no worker has the handler "{handler}", which these sessions need: {", ".join(sessions[:5])}'
        detail += f" and {len(sessions) - 5} more" if len(sessions) > 5 else ""
        fix = f'Start its worker, name a handler so with @handler(name="{handler}"), or run `quiesce cancel SESSION`.'
        warnings.append(Finding("sessions", "problem", detail, fix))
    return [*(failed or [Finding("plugins", "ok", f"{len(plugins)} load")]), *warnings]
