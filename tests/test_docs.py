"""What the docs show is run.

A guide with a `console` listing is a walk: its files are saved, and its commands are run in one shell. A listing is a
file if its first line is `# NAME.EXT`. Any lines after a command are all that it prints, and `...` stands for any text.
"""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from quiesce import Config, Kernel, QuiesceError
from quiesce.drivers.nats._settings import Settings as NatsSettings
from quiesce.drivers.postgres._settings import Settings as PostgresSettings
from quiesce_plugins.ops.isolation._settings import Settings as IsolatedSettings
from tests import api_reference
from tests.broker_servers import program
from tests.nats_servers import free_port, server_program
from tests.postgres_servers import postgres_server, programs  # noqa: F401
from tests.support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
WALKS = [page for page in PAGES if page.parent.name == "guides" and "\n```console\n" in page.read_text()]
NEXT_COMMAND = "--- next command ---"


def with_contrib():
    """The environment, with the packages under contrib/ importable. No entry point of theirs is installed."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, ROOT.glob("contrib/*/src")))}


def listings(text):
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S)


def file_name(code):
    return (named := re.match(r"# (\w+\.\w+)\n", code)) and named[1]


def blocks(language):
    """The listings that no walk runs."""
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, (kind, code) in enumerate(listings(page.read_text()), 1)
        if kind == language and not (page in WALKS and file_name(code))
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_code_in_the_docs_runs_and_loads_as_a_plugin(code, tmp_path):
    (tmp_path / "shown.py").write_text(code)
    (tmp_path / "quiesce.toml").write_text('plugins = ["shown.py"]')
    is_plugin = (
        re.search(r"^@(tool|transactional|on|handler|hookimpl|provide|lifespan)", code, re.M) and "Kernel(" not in code
    )
    arguments = ["-m", "quiesce", "serve", "--until-idle"] if is_plugin else ["shown.py"]
    done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr


def script_of(text):
    """A walk as a shell script, and each of its commands with what it should print."""
    script, steps = ["set -e"], []
    for kind, code in listings(text):
        if name := file_name(code):
            script.append(f"printf %s {shlex.quote(code)} > {name}")
        elif kind == "console":
            for step in re.split(r"^\$ ", code, flags=re.M)[1:]:
                command, _, shown = step.partition("\n")
                script += [f"echo {NEXT_COMMAND}", command]
                steps.append((command, shown.strip()))
    return "\n".join(script), steps


@pytest.mark.parametrize("page", WALKS, ids=lambda page: page.name)
def test_a_guide_works_as_it_is_written(page, tmp_path, request):
    text = page.read_text()
    for port in ("4222", "6379", "8000"):
        text = text.replace(port, str(free_port()))
    script, steps = script_of(text)
    if "redis-server" in script:
        program("redis-server")
    if "nats-server" in script:
        server_program()
    env = with_contrib() | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])}
    if "psql" in script:
        server = request.getfixturevalue("postgres_server")
        server.admin("CREATE DATABASE guide OWNER app")
        env["QUIESCE_URL"] = server.url.removesuffix("app") + "guide"
        env["PATH"] += f"{os.pathsep}{programs()}"
    with (tmp_path / "printed").open("w") as out:
        shell = subprocess.Popen(
            ["bash", "-c", script], cwd=tmp_path, env=env, stdout=out, stderr=out, start_new_session=True
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                shell.wait(120)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    printed = (tmp_path / "printed").read_text()
    assert shell.wait() == 0, printed
    printed = re.sub(r"^bash: line \d+: +\d+ Killed.*\n", "", printed, flags=re.M)  # the shell's own remark
    for (command, shown), found in zip(steps, printed.split(NEXT_COMMAND)[1:], strict=True):
        pattern = ".*".join(map(re.escape, shown.split("...")))
        assert not shown or re.fullmatch(pattern, found.strip(), re.S), f"$ {command}{found}"


@pytest.fixture
def load_config(tmp_path, monkeypatch):
    """Starts every plugin on a config, and lists the errors. The hosts and programs that it names are out of reach."""

    def refuse(*_, **__):
        raise OSError("the docs' hosts and programs are not real")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(subprocess.Popen, "_execute_child", refuse)

    (tmp_path / ".mcp.json").write_text('{"mcpServers": {}}')

    async def load(text):
        for variable in re.findall(r'(?:\$\{|env = ")([A-Z][A-Z0-9_]+)\b(?!:-)', text):
            monkeypatch.setenv(variable, "dummy")
        data = tomllib.loads(re.sub(r'file = "/[^"]+"', 'file = ".mcp.json"', text))  # any file will do as a secret
        data |= {"url": "memory://", "plugins": []}
        for agent in re.findall(r'^agent = "([\w-]+)"', text, re.M):  # a listing may name one that it does not show
            data.setdefault("agents", {}).setdefault(agent, {})
        isolated = data.pop("isolated", {})  # to load one starts a program
        try:
            config = Config(data, path=tmp_path / "quiesce.toml")
            config.parse(isolated, dict[str, IsolatedSettings], "isolated")
            config.parse(data.get("nats", {}), NatsSettings, "nats")
            config.parse(data.get("postgres", {}), PostgresSettings, "postgres")
            async with Kernel(config, role="inspector") as kernel:
                return [f"{plugin.name}: {plugin.error}" for plugin in kernel.plugins if plugin.error]
        except QuiesceError as error:
            return [str(error)]

    return load


@pytest.mark.parametrize("text", blocks("toml"))
async def test_config_in_the_docs_loads(text, load_config):
    assert not await load_config(text)


@pytest.mark.parametrize(
    "table", ["", "[worker]", "[nats.tls]", "[plugin.search]", "[agents.a]", '[models.a]\nbackend = "scripted"']
)
async def test_a_misspelt_key_would_not_load(table, load_config):
    assert "misspelt" in str(await load_config(f"{table}\nmisspelt = 1"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_the_api_reference_is_current():
    written = {file.name: file.read_text() for file in api_reference.FOLDER.iterdir()}
    made = api_reference.pages()
    assert not [name for name in written | made if written.get(name) != made.get(name)], "run `make api`"
