"""One browser, one tab and one deployment on each driver serve all of the console's tests."""

import os
from contextlib import ExitStack

import pytest

from tests.nats_servers import Server, config_for
from tests.plugins.models import anthropic_server
from tests.plugins.ops.inspector.stage import HURRY, STEPS, chromium, settings, staged


def pytest_generate_tests(metafunc):
    """The long run has each test on both drivers. Otherwise it is on SQLite, unless it is marked `first_on_nats`."""
    if "stage" in metafunc.fixturenames:
        usual = ["nats" if hasattr(metafunc.function, "first_on_nats") else "sqlite"]
        drivers = ["sqlite", "nats"] if os.environ.get("QUIESCE_LONG") else usual
        metafunc.parametrize("stage", drivers, indirect=True, scope="module")


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        context = browser.new_context(viewport={"width": 1300, "height": 900})
        context.add_init_script(HURRY)
        page = context.new_page()
        page.errors, page.requests, page.questions = [], [], []
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("console", lambda said: "Content Security" in said.text and page.errors.append(said.text))
        page.on("request", lambda request: page.requests.append(request.url))
        page.on("dialog", lambda dialog: (page.questions.append(dialog.message), dialog.accept()))
        yield page


@pytest.fixture(scope="module")
def stage(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("ANTHROPIC_API_KEY", anthropic_server.KEY)
        provider = stack.enter_context(anthropic_server.AnthropicServer())
        claude = provider.settings(model="claude-sonnet-4-5", retries=0, price={"input": 3, "output": 15})
        more = {
            "models": settings(folder)["models"] | {"claude": claude, "flaky": claude | {"fallback": ["claude"]}},
            "agents": {name: {"model": name, "instructions": "Help."} for name in ("default", "claude", "flaky")},
        }
        scripted = {"backend": "scripted", "steps": STEPS}
        more["models"] |= {"dear": scripted | {"price": {"input": 9000, "output": 9000}}, "unpriced": scripted}
        more["agents"] |= {
            "support": {"handoffs": ["billing"]},
            "billing": {"model": "dear"},
            "unpriced": {"model": "unpriced"},
        }
        server = stack.enter_context(Server(folder / "nats")) if request.param == "nats" else None
        stage = stack.enter_context(
            staged(folder, 2 if server else 1, **more, **(config_for(server) if server else {}))
        )
        stage.provider, stage.server = provider, server
        yield stage


@pytest.fixture
def page(tab, stage):
    home = stage.link.partition("#")[0]
    tab.visit = lambda route: tab.goto(f"{home}#{route}")
    if not tab.url.startswith(home):
        tab.goto(stage.link)
    for heard in (tab.errors, tab.requests, tab.questions):
        heard.clear()
    workers = len(stage.workers)
    yield tab
    stage.start_workers(workers - len(stage.workers))  # if the test failed without them
    tab.mouse.move(0, 0)
    assert not tab.errors
    assert not [url for url in tab.requests if not url.startswith((home, "data:"))]
