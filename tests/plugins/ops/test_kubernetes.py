"""What `quiesce init --kubernetes` writes, by the usual linters and schemas, and `quiesce doctor --production`."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx2
import kubernetes_validate
import pytest
import yaml
from cloudcoil.models.keda.v1alpha1 import ScaledObject

from quiesce import Config, Kernel
from quiesce_plugins.ops.doctor._production import CHECKS, production_findings
from quiesce_plugins.ops.scaffold._init import init
from tests.nats_servers import free_port
from tests.support import ROOT, kernel_with, missing, quiesce, until

BIN = Path(sys.executable).parent
SLOW = """

import anyio
from quiesce import on


@on("slow", session="slow")
async def slow() -> str:
    await anyio.Path("began").touch()
    while not await anyio.Path("go").exists():
        await anyio.sleep(0.01)
    return "finished"
"""


def manifests(folder):
    names = yaml.safe_load((folder / "k8s/kustomization.yaml").read_text())["resources"]
    return {each["kind"]: each for name in names for each in yaml.safe_load_all((folder / "k8s" / name).read_text())}


def pod_of(folder):
    return manifests(folder)["Deployment"]["spec"]["template"]["spec"]


@pytest.mark.parametrize("name", ["My Shop_2", "123", "店"])
def test_they_pass_the_linters_and_schemas(tmp_path, name):
    folder = tmp_path / name
    init(folder, "anthropic", kubernetes=True)
    found = manifests(folder)
    scaling = found.pop("ScaledObject")
    known = ScaledObject.model_validate(scaling).model_dump(by_alias=True, exclude_none=True, mode="json")
    assert known["spec"] == scaling["spec"]  # the model drops a field that KEDA lacks
    for each in found.values():
        kubernetes_validate.validate(each, "1.33", strict=True)
    own = found["Deployment"]["metadata"]["name"]
    assert re.fullmatch(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?", own) and scaling["spec"]["scaleTargetRef"]["name"] == own
    user = pod_of(folder)["securityContext"]["runAsUser"]
    assert user and f"USER {user}:" in (folder / "Dockerfile").read_text()
    pod_of_it = found["Deployment"]["spec"]["template"]["spec"]
    pod_of_it["misspelt"] = True
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(found["Deployment"], "1.33", strict=True)


def test_the_dockerfile_passes_its_linter(tmp_path):
    linter = Path(__file__).with_name("linter") / "node_modules/.bin/dockerfile-utils"
    if not (linter.exists() and shutil.which("node")):
        missing("the Dockerfile's linter is not installed: run `make dockerfile-linter`, which needs npm")

    def remarks():
        command = [linter, "lint", "--json", "Dockerfile"]
        return json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, check=False).stdout)

    init(tmp_path, kubernetes=True)
    assert remarks() == []
    with (tmp_path / "Dockerfile").open("a") as file:
        file.write("EXPOSE health\n")
    assert remarks()


def test_they_follow_the_config_of_a_project_that_exists_and_replace_nothing(tmp_path):
    config = """
    worker = { drain = 100.5, concurrency = "${WORKERS:-16}" }
    http.token_env = "CHAT_TOKEN"
    encryption.key = "${LEDGER_KEY:-}"
    models.default = { backend = "openai", model = "${MODEL}" }
    models.cheap = { backend = "pydantic-ai", model = "google:a", api_key_env = "GEMINI_API_KEY" }
    sources = [{ url = "amqps://broker" }]
    isolated.shop = { plugin = "./shop.py", env = ["SHOP_TOKEN", "REGION"], memory_mb = 500 }
    models.unused = { backend = "anthropic" }
    agents.default.instructions = "Prices are $${AMOUNT} or ${price}."
    """
    (tmp_path / "quiesce.toml").write_text(config)
    (tmp_path / "Dockerfile").write_text("FROM mine")
    assert "Left as they were: Dockerfile" in quiesce("init", "--kubernetes", cwd=tmp_path).stdout
    assert [(tmp_path / name).read_text() for name in ("quiesce.toml", "Dockerfile")] == [config, "FROM mine"]
    pod = pod_of(tmp_path)
    assert pod["terminationGracePeriodSeconds"] == 131
    secrets = ("QUIESCE_URL", "CHAT_TOKEN", "LEDGER_KEY", "SHOP_TOKEN", "OPENAI_API_KEY", "GEMINI_API_KEY")
    env = pod["containers"][0]["env"]
    assert [each["name"] for each in env] == [*(f"{name}_FILE" for name in secrets), "MODEL", "REGION", "WORKERS"]
    assert [each["name"] for each in env if "optional" in str(each)] == ["WORKERS"]
    assert "[isolated,otel,postgres,pydantic-ai,rabbitmq]" in (tmp_path / "requirements.txt").read_text()
    assert manifests(tmp_path)["ScaledObject"]["spec"]["triggers"][0]["metadata"]["threshold"] == "16"
    kubernetes_validate.validate(manifests(tmp_path)["Deployment"], "1.33", strict=True)


async def test_the_images_command_answers_the_probes_serves_the_metric_and_drains(tmp_path):
    """Outside a container, so on loopback, and with a folder in place of the secret's volume."""
    init(tmp_path, kubernetes=True)
    with (tmp_path / "tools.py").open("a") as tools:
        tools.write(SLOW)
    url = f"sqlite:///{tmp_path}/shared.db"
    (tmp_path / "secrets").mkdir()
    (tmp_path / "secrets/QUIESCE_URL").write_text(f"{url}\n")
    image = (tmp_path / "Dockerfile").read_text()
    [container] = pod_of(tmp_path)["containers"]
    [mount] = [each["mountPath"] for each in container["volumeMounts"] if each["name"] == "secrets"]
    address = f"127.0.0.1:{free_port()}"
    env = dict(pair.split("=") for line in re.findall(r"^ENV (.*)", image, re.M) for pair in line.split())
    assert env["QUIESCE_HEALTH"] == f"0.0.0.0:{container['ports'][0]['containerPort']}"
    env |= {"QUIESCE_HEALTH": address, "HOME": str(tmp_path), "PATH": f"{BIN}{os.pathsep}{os.defpath}"}
    env |= {each["name"]: each["value"].replace(mount, f"{tmp_path}/secrets") for each in container["env"]}
    command = json.loads(re.search(r"^CMD (.*)", image, re.M)[1])
    query = manifests(tmp_path)["ScaledObject"]["spec"]["triggers"][0]["metadata"]["query"]
    metric = re.search(r"\((\w+)\{", query)[1]

    def probe(name):
        with suppress(httpx2.TransportError):
            return http.get(container[f"{name}Probe"]["httpGet"]["path"]).status_code

    async with Kernel({"url": url}, role="client") as kernel:
        with (
            httpx2.Client(base_url=f"http://{address}", trust_env=False) as http,
            subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True) as worker,
        ):
            try:
                await until(lambda: probe("readiness") == 200, 60)
                assert probe("startup") == probe("liveness") == 200
                await kernel.emit("slow")
                await until((tmp_path / "began").exists)
                await until(lambda: f"\n{metric} 1.0" in http.get("/metrics").text)
                worker.send_signal(signal.SIGTERM)
                await until(lambda: probe("readiness") == 503)
                assert probe("liveness") == 200
                (tmp_path / "go").touch()
                log = worker.communicate(timeout=30)[1]
            finally:
                worker.kill()
        assert worker.returncode == 0
        assert [turn.result for turn in await kernel.history("slow")] == ["finished"]
    assert "draining" in [json.loads(line)["message"] for line in log.splitlines()]


@pytest.mark.parametrize("address", ["8081", "host:0", "host:70000"])
async def test_a_health_address_that_is_none_is_refused(address, monkeypatch):
    monkeypatch.setenv("QUIESCE_HEALTH", address)
    async with kernel_with() as kernel:
        [health] = [each for each in kernel.plugins if each.name == "health"]
    assert "QUIESCE_HEALTH must be" in health.error


READY = {
    "shared": ('url = "postgresql://shop:${PASSWORD}@db/shop"', 'url = "sqlite:///state.db"', "problem"),
    "models": ('models.default.backend = "anthropic"', 'models.default.backend = "scripted"', "problem"),
    "secrets": (
        'sources = [{ url = "amqp://a:${PASSWORD}@b" }]',
        'sources = [{ url = "amqp://a:sesame@b" }]',
        "problem",
    ),
    "encrypt": ('encryption.key = "${PASSWORD}"', 'encryption.key = ""', "warning"),
    "budgets": ("budgets.turn.calls = 50", "", "warning"),
    "expiry": ('retention.sessions = "90d"', 'retention.handles = "90d"', "warning"),
    "health": ("", "plugin.health.metrics = false", "warning"),
    "traces": ('plugin.otel.endpoint = "http://collector"', "", "warning"),
    "drain": ("worker.drain = 30", "worker.drain = 55", "problem"),
    "pods": ("", 'http.token_env = "CHAT_TOKEN"', "problem"),
}


@pytest.fixture
def faults(tmp_path, monkeypatch):
    """Of a project that was ready when its manifests were written, once its lines and files are changed."""

    def found(lines, edits):
        (tmp_path / "quiesce.toml").write_text("\n".join((good | lines).values()))
        for name, (old, new) in edits.items():
            (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
        findings = list(production_findings(Config.load(tmp_path / "quiesce.toml")))
        assert "sesame" not in str(findings)
        return {each.check: each.status for each in findings if each.status != "ok"}

    monkeypatch.setenv("PASSWORD", "sesame")
    good = {name: line for name, (line, _, _) in READY.items()}
    (tmp_path / "quiesce.toml").write_text("\n".join(good.values()))
    init(tmp_path, kubernetes=True)
    return found


@pytest.mark.parametrize("broken", [None, *CHECKS])
def test_each_check_finds_its_own_fault_alone(faults, broken):
    assert faults({broken: READY[broken][1]} if broken else {}, {}) == ({broken: READY[broken][2]} if broken else {})


@pytest.mark.parametrize(
    ("check", "line", "status"),
    [
        ("models", 'models.main.backend = "scripted"', "problem"),
        ("models", 'models = { default = "toy", toy.backend = "scripted" }', "problem"),
        (
            "models",
            'models.default = { backend = "anthropic", fallback = ["a"] }\nmodels.a.backend = "scripted"',
            "problem",
        ),
        ("models", 'models.default.backend = "anthropic"\nmodels.cheap.backend = "scripted"', "warning"),
        ("secrets", 'nats.token = "sesame"', "problem"),
        ("secrets", 'nats.url = "nats://sesame@host"', "problem"),
        ("secrets", 'mcp.git.env.GITHUB_TOKEN = "sesame"', "problem"),
        ("secrets", 'mcp.git.headers.Authorization = "Bearer ${PASSWORD:-sesame}"', "problem"),
        ("secrets", 'mcp.git.headers.Authorization = "Bearer ${PASSWORD}"', None),
        ("secrets", 'mcp.git.url = "https://git/mcp?api_key=sesame"', "problem"),
        ("secrets", 'sinks = [{ url = "amqp://a:${PASSWORD:-sesame}@b" }]', "problem"),
        ("secrets", 'sinks = [{ url = "amqp://b", key = "{data.id}" }]', None),
        ("budgets", 'budgets = { turn = {}, session.per = "day" }', "warning"),
        ("budgets", 'budgets.turn.calls = 50\ndisabled = ["budgets"]', "warning"),
        ("expiry", 'retention.sessions = "90d"\ndisabled = ["data-retention"]', "warning"),
        ("health", 'disabled = ["health"]', "warning"),
        ("traces", 'plugin.otel.endpoint = "http://collector"\ndisabled = ["otel"]', "warning"),
        ("pods", "tools.fetch = {}", "warning"),
    ],
)
def test_a_check_passes_only_what_is_so(faults, check, line, status):
    assert faults({check: line}, {}) == ({check: status} if status else {})


@pytest.mark.parametrize(
    ("edits", "found"),
    [
        ({"Dockerfile": ("ENV QUIESCE_HEALTH", "# ENV QUIESCE_HEALTH")}, {"health": "problem"}),
        ({"Dockerfile": ("0.0.0.0", "127.0.0.1")}, {"health": "problem"}),
        ({"requirements.txt": ("./wheels/quiesce", "# ")}, {"pods": "problem"}),
        ({"k8s/kustomization.yaml": ("kind: Kustomization", "")}, {}),
        ({"k8s/workers.yaml": ("name: worker", "name: app")}, {}),
        (
            {"k8s/workers.yaml": ("name: worker", "name: app\n          lifecycle: {preStop: {sleep: {seconds: 25}}}")},
            {"drain": "problem"},
        ),
    ],
)
def test_it_reads_the_files_as_they_have_been_edited(faults, edits, found):
    assert faults({}, edits) == found


def test_the_guide_lists_the_checks():
    guide = (ROOT / "docs/guides/going-to-production.md").read_text()
    assert re.findall(r"^\| `(\w+)` \|", guide, re.M) == list(CHECKS)
