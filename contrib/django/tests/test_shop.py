"""The example, as its one command starts it."""

import re
import subprocess
import sys
from contextlib import suppress

import httpx2 as httpx

from tests.nats_servers import free_port
from tests.postgres_servers import programs
from tests.support import ROOT, missing, until


async def test_an_order_wakes_an_agent_and_a_manager_approves_its_refund(tmp_path):
    def page(path="/"):
        with suppress(httpx.TransportError):
            return browser.get(path).text
        return ""

    def post(path, **form):
        return browser.post(path, data=form | {"csrfmiddlewaretoken": browser.cookies["csrftoken"]})

    if not programs():
        missing("PostgreSQL's initdb is not installed")
    port = str(free_port())
    command = [sys.executable, ROOT / "examples/django_shop/run.py", "--port", port]
    log = tmp_path / "log"
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as shop,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as browser,
    ):
        try:
            password = shop.stdout.readline().split()[-1]
            await until(lambda: log.read_text().count("serving") == 2 and page("/login"), 90)
            for item in ("lamp", "sofa"):
                post("/orders", item=item, cents=900)
            assert post("/approvals/any", approve="").headers["Location"].startswith("/login")
            post("/login", username="manager", password=password)
            (approval,) = await until(lambda: re.findall(r'action="(/approvals/.*?)"', page()), 60)
            assert "Refund order 2" in page() and "refunded" not in page()
            assert [post(approval, approve="").status_code for _ in range(2)] == [302, 400]
            await until(lambda: log.read_text().count("committed") == 2, 60)
            assert re.findall("<li>(.*)</li>", page()) == ["2: sofa, 900 cents, refunded", "1: lamp, 900 cents"]
        finally:
            shop.terminate()
            print(log.read_text())
    assert shop.returncode == 0
