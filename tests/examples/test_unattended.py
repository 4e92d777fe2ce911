import shutil
import subprocess
import sys

from tests.kernel.cli.test_commands import as_json, client, serving
from tests.nats_servers import free_port
from tests.support import ROOT, quiesce, shared_data, until


def copy(name, to, extra=""):
    shutil.copytree(ROOT / "examples" / name, to, dirs_exist_ok=True)
    with (to / "quiesce.toml").open("a") as config:
        config.write(extra)
    return to


async def test_github_triage_filters_signed_webhooks_and_waits_for_approval(tmp_path, monkeypatch):
    payloads, port = sorted(shared_data("events").glob("*/*.json")), free_port()
    monkeypatch.setenv("GITHUB_WEBHOOK_SECRET", "a secret")
    folder = copy("github_triage", tmp_path, f"[webhooks]\nport = {port}\n")
    with serving(folder) as (_, log):
        await until(lambda: "serving" in log(), 60)
        for payload in payloads * 2:
            command = [sys.executable, "deliver.py", payload.parent.name, payload, str(port)]
            assert subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.startswith("202")
        await until(lambda: as_json("approvals", "list", cwd=folder), 60)
    quiesce("serve", "--until-idle", cwd=folder)
    [question] = as_json("approvals", "list", cwd=folder)
    assert question["tool"] == "post_comment" and not (folder / "comments.txt").exists()
    quiesce("approvals", "approve", question["id"], cwd=folder)
    quiesce("serve", "--until-idle", cwd=folder)
    assert (folder / "comments.txt").read_text() == "#1: Thanks, we are on it.\n"


async def test_the_pipeline_survives_a_kill_between_stages(tmp_path):
    folder = copy("pipeline", tmp_path, "[worker]\nlease = 1\n")
    quiesce("emit", "work.requested", '{"id": "slug", "goal": "Make slugs"}', cwd=folder)
    async with client(folder) as kernel:
        with serving(folder):
            await until(lambda: kernel.get("stores/work/slug-coder"), 60)
        assert not await kernel.history("work-slug")
        quiesce("serve", "--until-idle", cwd=folder)
        assert [turn.result for turn in await kernel.history("work-slug")] == [True]
        assert len(await kernel.scan("stores/work")) == 4
        turns = [turn for session in await kernel.sessions() for turn in await kernel.history(session)]
    prompts = {turn.handler: turn.log[0].data["content"][0]["text"] for turn in turns if turn.log}
    assert sum(turn.handler.startswith("agent:") for turn in turns) == len(prompts) == 4
    assert "hyphens" in prompts["agent:coder"] and "hyphens" not in prompts["agent:tester"]
