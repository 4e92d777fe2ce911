import hmac
import json
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

import httpx2
import pytest
from standardwebhooks import Webhook

from quiesce import Event, Kernel, LedgerError, PluginError, QuiesceError, on
from tests.nats_servers import free_port
from tests.support import kernel_with, plugin, until

SECRET = "whsec_c2VjcmV0IGZvciB0ZXN0cw=="


@pytest.fixture
def seen():
    return []


@pytest.fixture
def listen(seen):
    @on(">")
    async def listen(event: Event):
        seen.append((event.subject, event.data))

    return listen


def webhooks(**settings):
    routes = [{"path": f"/{s}", "scheme": s, "secret_env": "HOOK_SECRET", "subject": s} for s in ("github", "standard")]
    return {"webhooks": {"port": free_port(), "routes": routes, **settings}}


def client_for(config):
    return httpx2.AsyncClient(base_url=f"http://127.0.0.1:{config['webhooks']['port']}", trust_env=False, timeout=30)


def github(body, id="1", secret=SECRET):
    signature = "sha256=" + hmac.digest(secret.encode(), body, "sha256").hex()
    return {
        "content": body,
        "headers": {"X-GitHub-Event": "issues", "X-GitHub-Delivery": id, "X-Hub-Signature-256": signature},
    }


def standard(body, age=0):
    time = datetime.now(UTC) - timedelta(seconds=age)
    signature = Webhook(SECRET).sign("m1", time, body)
    headers = {
        "webhook-id": "m1",
        "webhook-timestamp": str(int(time.timestamp())),
        "webhook-signature": f"v1,old {signature}",
    }
    return {"content": body, "headers": headers}


async def test_only_signed_new_and_well_formed_requests_become_events(listen, seen, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    config, body = webhooks(max_bytes=1000), b'{"action": "opened.> x"}'

    async def endless():
        for _ in range(20):
            yield b" " * 100

    requests = [
        ("/github", github(body), 202),
        ("/github", github(body), 202),
        ("/github", github(urlencode({"payload": '{"n": 2}'}).encode(), "2"), 202),
        ("/standard", standard('{"type": "invoice.paid"}'), 202),
        ("/github", github(body, "3", "wrong"), 401),
        ("/github", {"content": body}, 401),
        ("/standard", standard("{}", age=600), 401),
        ("/standard", standard("{}") | {"content": "[]"}, 401),
        ("/github", github(b"{oops", "4"), 400),
        ("/github", github(b"[" * 99 + b"]" * 99, "5"), 400),
        ("/github", github(b" " * 1001, "6"), 413),
        ("/github", {"content": endless()}, 413),
        ("/other", github(body, "7"), 404),
    ]
    async with kernel_with(listen, config=config) as kernel, client_for(config) as client:
        assert [(await client.post(path, **sent)).status_code for path, sent, _ in requests] == [r[2] for r in requests]
        await kernel.reload("webhooks")
        assert (await client.post("/github", **github(b"{}", "8"))).status_code == 202
        await kernel.idle()
    subjects = ["github.issues.opened___x", "github.issues", "standard.invoice.paid", "github.issues"]
    assert [subject for subject, _ in seen] == subjects and seen[0][1] == json.loads(body)


async def test_a_request_is_refused_past_the_rate_or_if_it_cannot_be_stored(monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)

    async def full(*args, **kwargs):
        raise LedgerError("the disk is full")

    async with kernel_with(config=(config := webhooks(rate=0.001))) as kernel, client_for(config) as client:
        monkeypatch.setattr(kernel, "emit", full)
        assert [(await client.post("/github", **github(b"{}"))).status_code for _ in range(2)] == [503, 429]


async def test_a_missing_secret_stops_the_worker():
    with pytest.raises(PluginError, match="set HOOK_SECRET"):
        async with kernel_with(config=webhooks()):
            pass


async def test_two_routes_cannot_share_a_path():
    config = webhooks()
    config["webhooks"]["routes"][1]["path"] = "/github"
    with pytest.raises(QuiesceError, match='two routes with the path "/github"'):
        async with kernel_with(config=config):
            pass


async def test_two_workers_report_each_change_to_a_file_once(listen, seen, tmp_path):
    (folder := tmp_path / "inbox").mkdir()
    watch = [{"path": str(folder), "subject": "files", "patterns": ["*.md"]}]
    config = {"url": f"sqlite:///{tmp_path}/state.db", "watch": watch}
    async with Kernel(config, plugins=[plugin(listen)]) as kernel, Kernel(config, plugins=[plugin(listen)]):
        for count, text in enumerate(["one", "longer", None], 1):
            (folder / "draft.tmp").write_text(text or "")
            (folder / "draft.tmp").replace(folder / "a.md") if text else (folder / "a.md").unlink()
            await until(lambda count=count: len(seen) >= count, 30)
            await until(lambda: kernel.scan("watch"))
        await kernel.idle()
    assert [(subject, data["name"]) for subject, data in seen] == [
        (f"files.{c}", "a.md") for c in ("added", "modified", "deleted")
    ]


async def test_changes_made_while_no_worker_runs_are_reported_once_at_the_start(listen, seen, tmp_path):
    (folder := tmp_path / "inbox").mkdir()
    for name in ("kept.md", "edited.md", "deleted.md", "old.txt"):
        (folder / name).write_text("one")

    async def start(*patterns):
        watch = [{"path": str(folder), "subject": "files", "patterns": patterns}]
        async with Kernel({"url": f"sqlite:///{tmp_path}/db", "watch": watch}, plugins=[plugin(listen)]) as kernel:
            await kernel.idle()
        return [(subject, data["name"]) for subject, data in seen]

    assert await start("*.md") == []
    (folder / "arrived.md").write_text("one")
    (folder / "edited.md").write_text("longer")
    (folder / "deleted.md").unlink()
    changes = [("files.added", "arrived.md"), ("files.deleted", "deleted.md"), ("files.modified", "edited.md")]
    assert await start("*.md", "*.txt") == changes
    assert await start("*.md", "*.txt") == changes


async def test_a_secret_that_was_saved_with_a_line_end_still_verifies(monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET + "\r")
    async with kernel_with(config=(config := webhooks())), client_for(config) as client:
        assert (await client.post("/github", **github(b"{}"))).status_code == 202
