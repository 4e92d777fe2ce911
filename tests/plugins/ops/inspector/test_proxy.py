"""`quiesce ui --proxy`, with the headers that a proxy adds, and the page as each role has it."""

import subprocess

import httpx2
import pytest
from playwright.sync_api import expect

from tests.plugins.ops.inspector.rig import say, write_project
from tests.support import QUIESCE, quiesce

SECRET = "only-the-proxy-knows-this"
GROUPS = """[
    { name = "sre", role = "operator", scopes = "all" },
    { name = "finance", role = "approver", scopes = ["acme"] },
    { name = "staff", role = "viewer", scopes = ["acme", "zeta"] },
]"""


def headers(groups):
    return {"x-quiesce-proxy-secret": SECRET, "x-forwarded-user": "ann", "x-forwarded-groups": groups}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proxy")
    write_project(folder)
    proxy = f'record = true, proxy = {{ secret_env = "PROXY_SECRET", path = "/ops/console", groups = {GROUPS} }}'
    with (folder / "shop.py").open("a") as shop:
        shop.write('@on("never")\nasync def fail() -> None:\n    raise ValueError\n')
    config = folder / "quiesce.toml"
    config.write_text(config.read_text().replace("record = true", proxy))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROXY_SECRET", SECRET)
        process = subprocess.Popen([*QUIESCE, "ui", "--proxy"], cwd=folder, stdout=subprocess.PIPE, text=True)
    with process:
        try:
            link = process.stdout.readline().strip()
            with httpx2.Client(base_url=f"{link}api/", headers=headers("sre"), timeout=60, trust_env=False) as client:
                client.link = link
                client.folder = folder
                yield client
        finally:
            process.terminate()


def test_headers_count_only_with_the_secret_and_the_first_group_decides(client):
    assert client.get("sessions", headers={"x-quiesce-proxy-secret": "a guess"}).status_code == 401
    assert client.get("sessions", headers={"x-forwarded-user": ""}).status_code == 401
    assert client.get("sessions", headers=headers("guests")).status_code == 403
    assert client.get("sessions", headers=[*headers("staff").items(), ("x-forwarded-groups", "sre")]).status_code == 400
    member = client.get("../page/member", headers=headers("staff, finance")).json()
    assert member == {"name": "ann", "role": "approver", "scopes": ["acme"]}
    assert client.get(client.link.replace("ops/console/", "api/sessions")).is_success  # a proxy may strip the path
    assert "--host needs --proxy" in quiesce("ui", "--host", "localhost", cwd=client.folder, status=2).stderr
    assert "set PROXY_SECRET" in quiesce("ui", "--proxy", "--no-worker", cwd=client.folder, status=2).stderr


def test_the_page_hides_what_a_role_cannot_do(client, tab):
    say(client, "Hello", "talk", scope="acme")
    say(client, "Refund N1", "talk", scope="acme")
    say(client, None, "broken", scope="acme", handler="shop.fail")

    def buttons(group, route, shown):
        tab.set_extra_http_headers(headers(group))
        tab.goto("about:blank")
        tab.goto(f"{client.link.rstrip('/')}#{route}")
        expect(tab.locator("#member")).to_contain_text("ann")
        expect(tab.locator("main")).to_contain_text(shown)
        return {each.strip() for each in tab.locator("main button, main a.button").all_inner_texts()}

    pages = {
        "session=talk&turn=1": ("Steps", {"Send", "Go on from step 1"}),
        "page=dead": ("broken", {"Retry", "Start over", "Discard"}),
        "page=sessions": ("talk", {"New session"}),
    }
    for route, (shown, actions) in pages.items():
        assert actions <= buttons("sre", route, shown)
        assert not actions & buttons("finance", route, shown)
    assert [each for each in buttons("sre", "session=talk", "It waits for") if each.startswith("Cancel")]
    assert not [each for each in buttons("staff", "session=talk", "It waits for") if each.startswith("Cancel")]
    assert buttons("staff", "page=approvals", "N1") == {"Clear finished"}
    assert buttons("finance", "page=approvals", "N1") == {"Clear finished", "Approve", "Deny"}
    expect(tab.get_by_role("link", name="System")).to_have_count(0)
    tab.get_by_role("button", name="Approve").click()
    tab.get_by_role("link", name="Actions").click()
    expect(tab.locator("tbody tr").first).to_contain_text("ann approverapproveacmetalk")
    tab.get_by_role("link", name="Overview").click()
    expect(tab.locator(".tiles")).to_contain_text("Dead letters1")
    assert not tab.errors
