"""Starts Redis and a worker, sends complaints, kills the worker halfway, and counts the answers."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import redis

COMPLAINTS = 200


def wait_until(is_so: Callable[[], object]) -> None:
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        with suppress(redis.ConnectionError):
            if is_so():
                return
        time.sleep(0.02)
    sys.exit("It took too long.")


def main(folder: str, stack: ExitStack) -> None:
    def start(*command: str) -> subprocess.Popen[bytes]:
        process = stack.enter_context(subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL))
        stack.callback(process.kill)
        return process

    def answered() -> set[str]:
        return {fields["id"] for _, fields in client.xrange("answers")}

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {**os.environ, "REDIS_URL": f"redis://127.0.0.1:{port}"}
    shutil.copy(Path(__file__).with_name("quiesce.toml"), folder)
    start(
        shutil.which("redis-server") or sys.exit("This needs redis-server."), "--bind", "127.0.0.1", "--port", f"{port}"
    )
    client: Any = redis.Redis(host="127.0.0.1", port=port, decode_responses=True, protocol=2)
    wait_until(client.ping)
    for number in range(COMPLAINTS):
        client.xadd("complaints", {"customer": f"c{number % 10}", "text": f"Parcel {number} is late."})

    serve = (sys.executable, "-m", "quiesce", "serve", "--quiet")
    worker = start(*serve)
    wait_until(answered)
    worker.kill()
    print(f"Killed the worker after {len(answered())} answers, and started another.")
    start(*serve)
    wait_until(lambda: len(answered()) >= COMPLAINTS)
    print(f"{COMPLAINTS} complaints got {len(answered())} answers. The model was scripted.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as processes:
        main(temporary, processes)
