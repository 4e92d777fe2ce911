import json
import subprocess
import sys

import pytest

from tests.support import ROOT, shared_data


def demo(*arguments):
    command = [sys.executable, ROOT / "examples/triage/demo.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=90)


def test_the_demo_takes_an_event_to_a_commit_and_says_that_its_model_is_scripted():
    out = demo().stdout
    assert "$ quiesce serve --until-idle\nserving\n" in out and "names the model" not in out  # no warning
    assert out.count("[team channel]") == 1
    assert '"title":"Export crashes when a row is empty","label":"bug"' in out.split("quiesce state list")[1]
    assert "Filed #42 under bug" in out
    assert 'model = "scripted"  ->  model = "claude"' in out


@pytest.mark.parametrize("name", ["labeled", "opened.with-empty-body"])
def test_the_demo_takes_real_payloads(name):
    payload = shared_data("events") / "issues" / f"{name}.payload.json"
    issue = json.loads(payload.read_bytes())["issue"]
    done = demo(payload)
    assert done.returncode == 0
    assert f"Filed #{issue['number']} under docs" in done.stdout


def test_the_demo_says_when_a_payload_is_not_an_issue(tmp_path):
    (tmp_path / "ping.json").write_text('{"zen": "x"}')
    assert "is not a GitHub issue payload" in demo(tmp_path / "ping.json").stderr
