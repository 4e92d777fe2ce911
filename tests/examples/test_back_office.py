import subprocess
import sys

from tests.nats_servers import server_program
from tests.support import ROOT


def test_a_payout_run_outlasts_a_killed_worker_within_its_limit_and_a_cancelled_one_is_undone():
    server_program()
    done = subprocess.run([sys.executable, ROOT / "examples/back_office/run.py", "30"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("\nok ") == 4 and 'waits for the key "signed/may"' in done.stdout
