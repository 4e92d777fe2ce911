"""Usage: run.py [PAYMENTS]. Runs the back office on nats-server and two workers, and checks the bank's own record."""

import asyncio
import base64
import hmac
import json
import math
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from http.client import HTTPConnection
from pathlib import Path

from quiesce import Kernel, LedgerError, admin

HERE = Path(__file__).parent
QUIESCE = [sys.executable, "-m", "quiesce"]
LIMIT = 4


class Office:
    """A copy of this folder, with free ports in place of the usual ones."""

    def __init__(self, stack):
        self.folder, self._stack = Path(stack.enter_context(tempfile.TemporaryDirectory())), stack
        self._secret, self._nats_port, self._webhook_port = secrets.token_bytes(24), free_port(), free_port()
        self.url = f"nats://127.0.0.1:{self._nats_port}"
        shutil.copy(HERE / "payouts.py", self.folder)
        config = (HERE / "quiesce.toml").read_text()
        (self.folder / "quiesce.toml").write_text(f"{config}\n[webhooks]\nport = {self._webhook_port}\n")
        secret = "whsec_" + base64.b64encode(self._secret).decode()
        self._env = os.environ | {"QUIESCE_URL": self.url, "PAYOUTS_WEBHOOK_SECRET": secret, "BANK_FILE": "bank.jsonl"}

    def start(self, *command):
        log = self._stack.enter_context((self.folder / "processes.log").open("a"))
        process = self._stack.enter_context(subprocess.Popen(command, cwd=self.folder, env=self._env, stderr=log))
        self._stack.callback(process.terminate)
        return process

    def start_server(self):
        server = shutil.which("nats-server") or sys.exit("this needs nats-server on PATH: `make back-office` gets one")
        self.start(server, "-c", HERE.parent / "distributed/nats-server.conf", "-p", str(self._nats_port))

    def command(self, *arguments):
        print("$ quiesce", *arguments, flush=True)
        subprocess.run([*QUIESCE, *arguments], cwd=self.folder, env=self._env, check=True)

    def post(self, run, count):
        payments = [{"supplier": f"{run}-{number}", "cents": 100 + number} for number in range(count)]
        body, now = json.dumps({"type": "payouts.due", "run": run, "payments": payments}), str(int(time.time()))
        signature = base64.b64encode(hmac.digest(self._secret, f"{run}.{now}.{body}".encode(), "sha256")).decode()
        listener = HTTPConnection("127.0.0.1", self._webhook_port)
        headers = {"webhook-id": run, "webhook-timestamp": now, "webhook-signature": f"v1,{signature}"}
        listener.request("POST", "/payouts", body, headers)
        print(f"A webhook asks for {count} payments in {run}: {listener.getresponse().status}")
        listener.close()

    def bank(self, *kinds):
        file = self.folder / "bank.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [request for request in map(json.loads, lines) if request["what"] in kinds]

    async def until(self, what, happened):
        for _ in range(2400):
            with suppress(LedgerError):
                if found := await answer if asyncio.iscoroutine(answer := happened()) else answer:
                    return found
            await asyncio.sleep(0.05)
        sys.exit(f"gave up waiting for {what}:\n{(self.folder / 'processes.log').read_text()}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def most_at_once(requests, killed, killed_at):
    """A request of the killed worker ends when the worker does."""
    open_now, most = set(), 0
    for request in sorted(requests, key=lambda request: request["time"]):
        if request["time"] > killed_at:
            open_now = {each for each in open_now if each[0] != killed}
        (open_now.add if request["what"] == "begin" else open_now.discard)((request["worker"], request["key"]))
        most = max(most, len(open_now))
    return most


async def both_workers_are_up(url):
    async with Kernel({"url": url}, role="client") as kernel:
        return len(await admin.workers(kernel)) == 2


async def main(office, count):
    office.start_server()
    await office.until("nats-server", lambda: "Server is ready" in (office.folder / "processes.log").read_text())
    workers = {worker.pid: worker for worker in (office.start(*QUIESCE, "serve") for _ in range(2))}
    await office.until("the workers", lambda: both_workers_are_up(office.url))
    async with Kernel({"url": office.url}, role="client") as kernel:
        office.post("may", count)
        await office.until("the reservation", lambda: admin.find_sessions(kernel, states=["key"]))
        office.command("sessions", "show", "run-may")
        office.command("state", "set", "signed/may", '"Ada"')
        await office.until("a third of the payments", lambda: len(office.bank("begin")) >= count / 3)
        (killed := workers[office.bank("begin")[-1]["worker"]]).kill()
        killed.wait()
        killed_at = time.time()
        print(f"\nWorker {killed.pid} is killed, after {len(office.bank('end'))} payments.")
        [may] = await office.until("the run to end", lambda: kernel.history("run-may"))
        print(f"The run ends as {may.status}: {may.result}\n")

        office.post("june", count)
        await kernel.put("signed/june", "Ada")
        before = len(office.bank("begin"))
        await office.until("the first payments", lambda: len(office.bank("begin")) >= before + count / 5)
        await kernel.cancel("run-june")
        [june] = await office.until("the cancel", lambda: kernel.history("run-june"))
        print(f"It is cancelled part way, and ends as {june.status}.\n")
        unfinished = await admin.backlog(kernel)

    keys = {request["key"]: request["supplier"] for request in office.bank("begin")}
    paid = Counter(supplier for supplier in keys.values() if supplier.startswith("may"))
    releases = office.bank("release")
    late = [
        each for each in office.bank("begin") if each["time"] > min((r["time"] for r in releases), default=math.inf)
    ]
    most = most_at_once(office.bank("begin", "end"), killed.pid, killed_at)
    checks = {
        f"each of May's {count} suppliers was paid once": len(paid) == paid.total() == may.result["paid"] == count,
        f"at most {most} transfers ran at once, and the limit is {LIMIT}": most <= LIMIT,
        "June's funds were released once, and May's were not": [each["run"] for each in releases] == ["june"],
        "no transfer began after that, and no turn is unfinished": not late and not unfinished,
    }
    for claim, holds in checks.items():
        print("ok   " if holds else "WRONG", claim)
    return all(checks.values())


if __name__ == "__main__":
    with ExitStack() as resources:
        sys.exit(not asyncio.run(main(Office(resources), int(sys.argv[1]) if sys.argv[1:] else 200)))
