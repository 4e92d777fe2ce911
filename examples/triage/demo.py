"""Usage: demo.py [PAYLOAD]. Takes a GitHub issue event from the event log to a commit, with the real commands."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

HERE = Path(__file__).parent


def quiesce(caption: str, *arguments: str) -> None:
    print(f"\n# {caption}\n$ quiesce {shlex.join(arguments)}", flush=True)
    command = [sys.executable, "-m", "quiesce", "--config", str(HERE / "quiesce.toml"), *arguments]
    if status := subprocess.run(command, stderr=subprocess.STDOUT).returncode:
        sys.exit(status)


def main() -> None:
    payload = Path(sys.argv[1] if len(sys.argv) > 1 else os.path.relpath(HERE / "issue.json"))
    try:
        event = json.loads(payload.read_bytes())
        number, action = event["issue"]["number"], event.get("action", "opened")
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {payload}: {error}")
    except (KeyError, TypeError):
        sys.exit(f"{payload} is not a GitHub issue payload: it has no issue.number")

    with tempfile.TemporaryDirectory() as folder:
        os.environ["QUIESCE_URL"] = f"sqlite:///{folder}/state.db"
        quiesce("An event is stored. No worker is running yet.", "emit", f"github.issues.{action}", f"@{payload}")
        quiesce("A worker routes it, and the trigger wakes the agent.", "serve", "--until-idle")
        quiesce("The turn, as its one commit recorded it.", "log", f"issue-{number}")
        quiesce("The typed store and the counter, from that same commit.", "state", "list")

    if tomllib.loads((HERE / "quiesce.toml").read_text())["agents"]["triage"]["model"] == "scripted":
        print(
            "\nThe model was scripted; the rest was real. To use Claude, set ANTHROPIC_API_KEY and change one line of"
        )
        print('examples/triage/quiesce.toml:  model = "scripted"  ->  model = "claude"')


if __name__ == "__main__":
    main()
