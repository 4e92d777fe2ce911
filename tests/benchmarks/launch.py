"""Runs each measurement in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import workload
from environments import FOLDER

HERE = Path(__file__).resolve().parent


class Failed(Exception):
    pass


@contextmanager
def scratch():
    """A folder in the checkout, since the system's temporary one is often in memory, where a sync is free."""
    workload.go_offline()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=FOLDER) as folder:
        os.environ["TMPDIR"] = folder
        yield Path(folder)


def output_of(*command, cwd=None):
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise Failed(f"{' '.join(words)} exited {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout


def figures_of(script, *arguments, python=sys.executable):
    return json.loads(output_of(python, HERE / script, *arguments).splitlines()[-1])


@contextmanager
def loopback():
    """Serve `loopback.py`, and yield its port."""
    command = [sys.executable, HERE / "loopback.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield int(server.stdout.readline())
