"""A real model triages a GitHub issue. Its worker is killed in mid-turn, and another finishes the turn."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

HERE = Path(__file__).parent
QUIESCE = [sys.executable, "-m", "quiesce", "--config", str(HERE / "quiesce.toml")]
EFFECT, ASKING = "[team channel]", "[asking the model]"


@contextmanager
def own_server(model: str = "smollm2") -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, HERE / "server.py", "--port", str(port), "--model", model]) as server:
        try:
            while not _is_listening(port):
                if server.poll() is not None:
                    sys.exit("The model's server did not start.")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def quiesce(caption: str, *arguments: str, kill: bool = False) -> list[str]:
    """With `kill`, it is killed when it next asks the model after an effect, which is by then in the journal."""
    print(f"\n# {caption}\n$ quiesce {' '.join(arguments)}", flush=True)
    lines: list[str] = []
    with subprocess.Popen([*QUIESCE, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        for line in run.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
            if kill and line.startswith(ASKING) and effects(lines):
                run.kill()
                print("(kill -9)")
                return lines
    if run.returncode:
        sys.exit(run.returncode)
    return lines


def effects(lines: list[str]) -> list[str]:
    return [line for line in lines if line.startswith(EFFECT)]


def triage(payload: Path, session: str) -> None:
    quiesce("An event is stored.", "emit", "github.issues.opened", f"@{payload}")
    first = quiesce("A worker wakes the agent, and the model chooses the calls.", "serve", "--until-idle", kill=True)
    if not effects(first):
        quiesce("The turn.", "log", session)
        sys.exit("\nThe model did not tell the team, so there was no effect to be killed after. Try another payload.")
    second = quiesce("A new worker resumes the turn from its journal.", "serve", "--until-idle")
    log = quiesce("The turn, as its one commit recorded it.", "log", session)
    quiesce("The label, from that same commit.", "state", "list")
    if not any(line.strip().startswith("committed") for line in log):
        sys.exit("\nThe turn did not commit.")
    if set(effects(first)) & set(effects(second)):
        sys.exit("\nThe team was told the same thing twice.")
    print("\nThe turn committed after the kill, and no effect was repeated.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("payload", nargs="?", type=Path, default=os.path.relpath(HERE.parent / "triage/issue.json"))
    parser.add_argument("--base-url", help="a server that is already running, in place of server.py")
    options = parser.parse_args()
    try:
        session = f"issue-{json.loads(options.payload.read_bytes())['issue']['number']}"
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"cannot read issue.number from {options.payload}: {error}")
    with (
        nullcontext(options.base_url) if options.base_url else own_server() as url,
        tempfile.TemporaryDirectory() as at,
    ):
        os.environ |= {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "", "QUIESCE_URL": f"sqlite:///{at}/state.db"}
        triage(options.payload, session)


if __name__ == "__main__":
    main()
