import subprocess
import sys

from tests.broker_servers import program
from tests.support import ROOT


def test_each_complaint_is_answered_through_a_killed_worker():
    program("redis-server")
    done = subprocess.run([sys.executable, ROOT / "examples/complaints/run.py"], capture_output=True, text=True)
    assert "200 complaints got 200 answers" in done.stdout, done.stderr
