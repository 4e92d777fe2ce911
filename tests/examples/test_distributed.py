import subprocess
import sys

from tests.nats_servers import server_program
from tests.support import ROOT


def test_three_workers_take_every_order_though_one_is_killed():
    server_program()
    done = subprocess.run([sys.executable, ROOT / "examples/distributed/run.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("receipts."), done.stdout.split()[-1]) == (6, str(3 * (350 + 780)))
