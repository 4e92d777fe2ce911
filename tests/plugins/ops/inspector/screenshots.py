"""Takes the docs' pictures, with a scripted model: `python -m tests.plugins.ops.inspector.screenshots [FOLDER]`."""

import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from playwright.sync_api import expect

from quiesce import Kernel
from tests.plugins.ops.inspector.stage import chromium, settings, staged
from tests.support import ROOT

AGENTS = {"default": {"instructions": "You help the support team of a shop."}, "billing": {}, "triage": {}}


async def an_hour_of_work(config, done):
    """On a clock that is set back, and runs through that hour."""
    chance, behind = random.Random(1), 3500.0
    async with Kernel(config, role="caller", services={Counter: done}, clock=lambda: time.time() - behind) as kernel:
        while (behind := behind - chance.expovariate(1 / 14)) > 0:
            agent, scope = chance.choice(["default", "default", "billing", "triage"]), chance.choice(["acme", "globex"])
            session = f"{scope}-ticket-{chance.randrange(4100, 4160)}"
            await kernel.run(
                f"agent:{agent}", "Echo Thank you. " * chance.randrange(1, 40), session=session, scope=scope
            )


def fill(stage):
    stage.call(an_hour_of_work, settings(stage.folder, agents=AGENTS), stage.done)
    stage.start_workers(2)
    stage.run([0, 120], "stock", "stock")
    stage.put("fault", "the carrier does not answer")
    for parcel in (8812, 8813, 8820):
        stage.run(parcel, f"parcel-{parcel}", "ship")
    stage.put("jam", "the printer is out of paper")
    stage.run(None, "labels", "label")
    stage.run("signed/may", "payout-may", "delegate")
    stage.call(stage.kernel.send, "reports.weekly", session="weekly-report")
    for subject, data in (
        ("orders.placed", {"id": "A7"}),
        ("orders.placed", {"number": "B8"}),
        ("order.placed", {"id": "C9"}),
        ("refunds.asked", {"id": "A7", "cents": 40}),
        ("refunds.asked", {"id": "A5", "cents": 12900}),
    ):
        stage.call(stage.kernel.emit, subject, data)
    stage.run("Ask", "globex-chat", scope="globex")
    stage.run("Which orders are late?", "support-desk", scope="acme")
    stage.run("Refund N1039", "support-desk", scope="acme")


def main(into):
    with (
        tempfile.TemporaryDirectory() as folder,
        staged(Path(folder), 0, agents=AGENTS) as stage,
        chromium() as browser,
    ):
        fill(stage)
        page = browser.new_page(viewport={"width": 1360, "height": 1040})
        page.goto(stage.link)
        expect(page.locator(".groups")).to_contain_text("agent:triage")
        page.screenshot(path=into / "console-overview.png")
        page.goto(f"{page.url}#session=support-desk&turn=1")
        page.locator(".frame summary", has_text="compose").click()
        expect(page.locator(".card")).to_be_visible()
        page.screenshot(path=into / "inspector.png")
        page.get_by_role("link", name="Events").click()
        expect(page.locator(".events")).to_contain_text("review-A5")
        page.set_viewport_size({"width": 1360, "height": 1100})
        page.screenshot(path=into / "console-events.png")
        take_a_fork(stage, page, into)


def take_a_fork(stage, page, into):
    stage.run("Chase N1021", "ticket-4242", scope="acme")
    page.goto(f"{page.url.partition('#')[0]}#session=ticket-4242")
    page.get_by_role("button", name="Approve").click()
    page.get_by_role("button", name="Go on from step 2").click()
    page.locator(".detail").get_by_label("orders").fill('[{"id":"N1021","days":21,"item":"Walnut lamp"}]')
    page.get_by_label("New session").fill("ticket-4242-again")
    page.screenshot(path=into / "console-fork.png")
    page.get_by_role("button", name="Fork: step 2").click()
    expect(page.locator(".side").last).to_contain_text("committed")
    page.set_viewport_size({"width": 1360, "height": 520})
    page.screenshot(path=into / "console-compare.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "docs/reference")
