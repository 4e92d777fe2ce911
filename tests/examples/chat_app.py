"""The example `chat_app` under uvicorn, and its page in Chromium. Run this module to take the docs' screenshots."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2

from tests.plugins.chat.real_clients import FOLDER
from tests.support import ROOT, missing

MODULES = FOLDER / "node_modules"
# By the version of `ai` that each brings.
REACT_BINDINGS = {"7": "@ai-sdk/react", "6": "ai-sdk-react-for-6", "6.0.0": "ai-sdk-react-for-6.0.0"}


class App:
    """One server process after another, on one port."""

    def __init__(self, folder, url, stack):
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._folder, self._url, self._stack = folder, url, stack
        self.address = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.start()

    def start(self):
        command = [sys.executable, "-m", "uvicorn", "app:app", "--fd", str(self._listener.fileno())]
        options = {"cwd": self._folder, "env": os.environ | self._url, "pass_fds": [self._listener.fileno()]}
        self.process = self._stack.enter_context(subprocess.Popen(command, **options))
        self._stack.callback(self.process.kill)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def get(self, path, user):
        return httpx2.get(self.address + path, headers={"authorization": f"Bearer {user}"}, timeout=60, trust_env=False)

    def approve(self, id, user):
        options = {"headers": {"authorization": f"Bearer {user}"}, "timeout": 60, "trust_env": False}
        return httpx2.post(f"{self.address}/chat/approvals/{id}", json={"approved": True}, **options)


def copy_of_the_example(folder):
    built = shutil.ignore_patterns(".quiesce", "node_modules", "dist", "use-stored-chat.ts")
    return shutil.copytree(ROOT / "examples/chat_app", folder / "app", ignore=built)


@contextmanager
def built_and_served(folder):
    """The page as the example builds it, at `/`, and again for each version of `ai`, at `/dist/VERSION/index.html`."""
    if not (MODULES / "esbuild").exists():
        missing("the chat clients are not installed: run `make chat-clients`, which needs npm")
    example = copy_of_the_example(folder)
    config = example / "quiesce.toml"
    config.write_text(config.read_text().replace("pace = 0.08", "pace = 0.015").replace("lease = 3", "lease = 2"))
    page = example / "page"
    (page / "node_modules").symlink_to(MODULES)
    with ExitStack() as stack:
        app = App(example, {}, stack)
        subprocess.run([sys.executable, "-m", "quiesce", "new", "chat-hook", page], check=True)
        build = json.loads((page / "package.json").read_text())["scripts"]["build"].split()
        build = [MODULES / ".bin" / build[0], *build[1:], "--log-level=error"]
        subprocess.run(build, cwd=page, check=True)
        for version, package in REACT_BINDINGS.items():
            alias = [] if package == "@ai-sdk/react" else [f"--alias:@ai-sdk/react={package}"]
            # React's development build runs each effect twice.
            more = [*alias, f"--outdir=dist/{version}/dist", '--define:process.env.NODE_ENV="development"']
            subprocess.run([*build, *more], cwd=page, check=True)
            shutil.copy(page / "index.html", page / "dist" / version)
        app.folder = example
        assert app.get("/chat/conversations", "ann").status_code == 200
        yield app


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def take_screenshots():
    from playwright.sync_api import expect

    from tests.plugins.ops.inspector.stage import chromium

    with tempfile.TemporaryDirectory() as folder, built_and_served(Path(folder)) as app, chromium() as browser:
        page = browser.new_page(viewport={"width": 1100, "height": 720})
        for chat, text in enumerate(["Can I change my address?", "Where is order 8?", "Where is order 7?"]):
            page.goto(f"{app.address}/#{chat}")
            expect(page.locator(".hint")).to_be_visible()
            say(page, text)
            expect(page.locator("[data-status=committed]")).to_be_visible()
        say(page, "What are your terms?")
        expect(page.get_by_role("log")).to_contain_text("sent back")
        page.get_by_role("button", name="Stop").click()
        say(page, "Refund order 8, the skates do not fit")
        expect(page.get_by_role("button", name="Approve")).to_be_visible()
        say(page, "Thanks")
        expect(page.get_by_role("log")).to_contain_text("Waiting its turn")
        page.mouse.move(0, 0)
        page.screenshot(path=ROOT / "docs/guides/chat-app.png")
        page.set_viewport_size({"width": 375, "height": 720})
        page.emulate_media(color_scheme="dark")
        page.reload()
        expect(page.get_by_role("log")).to_contain_text("Waiting its turn")
        page.screenshot(path=ROOT / "docs/guides/chat-app-phone.png")


if __name__ == "__main__":
    take_screenshots()
