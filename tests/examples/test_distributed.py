import shutil
import subprocess
import sys

from tests.support import ROOT, missing


def test_three_workers_take_every_order_though_one_is_killed():
    shutil.which("nats-server") or missing("needs nats-server 2.12+ on PATH: see docs/reference/deployment.md")
    done = subprocess.run([sys.executable, ROOT / "examples/distributed/run.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("receipts."), done.stdout.split()[-1]) == (6, str(3 * (350 + 780)))
