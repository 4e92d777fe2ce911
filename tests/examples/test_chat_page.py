"""`useStoredChat` and the example's page, with React in Chromium. One server and one browser serve all the tests."""

import os
import secrets
import shutil
import sqlite3
import subprocess
from contextlib import closing

import httpx2
import pytest
from playwright.sync_api import expect

from tests.examples.chat_app import MODULES, REACT_BINDINGS, built_and_served, say
from tests.plugins.ops.inspector.stage import chromium
from tests.support import ROOT

# The newest and the lowest. Whatever the page adds to the hook is the same on each, and is tried on one.
VERSIONS = ["7", "6", "6.0.0"] if os.environ.get("QUIESCE_LONG") else ["7", "6.0.0"]
on_each_version = pytest.mark.parametrize("chat", VERSIONS, indirect=True)
# The page looks for changes and tries again sooner, and gives up on a silent server no sooner.
HURRY = "{ const later = setTimeout; setTimeout = (run, delay) => later(run, delay <= 5000 ? delay / 8 : delay) }"
SHOWN = """() => [...document.querySelectorAll("article")].map((each) =>
    [each.dataset.id, each.dataset.status ?? null, [...each.querySelectorAll(".text")].map((p) => p.textContent)])"""
ANSWERED = "anything else that I can do."


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    with built_and_served(tmp_path_factory.mktemp("chat")) as app:
        yield app


@pytest.fixture(scope="module")
def browser(app):
    with chromium() as browser:
        context = browser.new_context(viewport={"width": 1000, "height": 600})
        context.add_init_script(HURRY)
        yield context


class Chat:
    def __init__(self, app, browser, version):
        self.app, self.browser, self.id = app, browser, secrets.token_hex(4)
        self.url = f"{app.address}/dist/{version}/index.html#{self.id}"
        self.errors = []
        self.sql("DELETE FROM refunds")
        self.sql("UPDATE orders SET status = 'delivered'")

    def tab(self):
        page = self.browser.new_page()
        page.on("pageerror", lambda error: self.errors.append(error))
        page.on("console", lambda said: "same key" in said.text and self.errors.append(said.text))
        page.goto(self.url)
        page.log = page.get_by_role("log")
        page.press = lambda name: page.get_by_role("button", name=name, exact=True).first.click()
        return page

    def sql(self, statement):
        with closing(sqlite3.connect(self.app.folder / ".quiesce/shop.db")) as db, db:
            return [row[0] for row in db.execute(statement)]

    def refunds(self):
        return self.sql("SELECT number FROM refunds ORDER BY number")

    def stored(self):
        messages = self.app.get(f"/chat/conversations/{self.id}/messages?format=ai-sdk", "ann").json()
        return [
            [each["id"], each.get("metadata", {}).get("status"), [p["text"] for p in each["parts"] if "text" in p]]
            for each in messages
        ]

    def settles(self, *pages, on):
        """Waits until each page is at rest with that many messages, which must be the stored ones."""
        for page in pages:
            expect(page.locator("article")).to_have_count(on)
            expect(page.locator("main")).to_have_attribute("data-status", "ready")
            expect(page.get_by_role("button", name="Stop")).to_have_count(0)
            assert page.evaluate(SHOWN) == self.stored()
        return [" ".join(texts) for _, _, texts in self.stored()]


@pytest.fixture
def chat(request, app, browser):
    chat = Chat(app, browser, getattr(request, "param", "6"))
    yield chat
    browser.set_offline(False)
    for page in browser.pages:
        page.close()
    assert not chat.errors


def test_the_hook_passes_the_type_checker_on_each_version(app):
    page = app.folder / "page"
    for package in REACT_BINDINGS.values():
        paths = f'{{"paths": {{"@ai-sdk/react": ["./node_modules/{package}/dist/index.d.ts"]}}}}'
        config = f'{{"extends": "./tsconfig.json", "include": ["use-stored-chat.ts"], "compilerOptions": {paths}}}'
        (page / "other.json").write_text(config)
        subprocess.run([MODULES / ".bin/tsc", "-p", "other.json"], cwd=page, check=True)


@on_each_version
def test_an_approval_counts_at_once_though_a_message_has_followed_it_and_a_sibling_waits(chat):
    page = chat.tab()
    say(page, "Refund order 7 and order 8")
    expect(page.get_by_label("Approval")).to_have_count(2)
    expect(page.get_by_label("Approval").first.locator("dd")).to_have_text(["7", "Refund order 7 and order 8"])
    say(page, "Thanks")
    expect(page.log).to_contain_text("Waiting its turn")
    page.press("Approve")
    expect(page.log).to_contain_text("Refund: done")
    assert chat.refunds() == [7]
    page.press("Deny")
    said = chat.settles(page, on=4)
    assert "is refunded" in said[1] and "denied" in said[1] and said[2] == "Thanks" and chat.refunds() == [7]


@on_each_version
def test_what_is_sent_in_an_outage_says_so_and_is_stored_once_and_in_order(chat):
    page = chat.tab()
    expect(page.locator(".hint")).to_be_visible()
    network = "down"

    def pass_on(route):  # it stays in place, since removing a route races with the requests that are in it
        nonlocal network
        if network == "losing a reply" and route.request.url.endswith("/ai-sdk/support"):
            network = "up"
            route.fetch()
            route.abort()
        elif network == "down":
            route.abort()
        else:
            route.continue_()

    page.route("**/chat/**", pass_on)
    say(page, "one")
    say(page, "two")
    expect(page.get_by_role("main").get_by_role("alert")).to_contain_text("No connection")
    page.reload()
    expect(page.locator("[data-status=sending] .text")).to_have_text(["one", "two"])
    network = "losing a reply"
    assert chat.settles(page, on=4)[::2] == ["one", "two"]
    assert network == "up"


@on_each_version
def test_large_photos_hold_up_no_later_message_and_one_that_is_refused_says_so(chat, tmp_path):
    def photo(name):
        (tmp_path / name).write_bytes(bytes(3 << 20))
        return tmp_path / name

    page = chat.tab()
    for name in ("a.png", "b.png"):
        page.get_by_label("Attachment").set_input_files(photo(name))
        say(page, "See this")
        expect(page.log).to_contain_text(f"I have {name}")
    page.get_by_label("Attachment").set_input_files([photo("c.png"), photo("d.png")])
    say(page, "And these")
    expect(page.locator("[data-status=unsent]")).to_contain_text("Not sent: the body may have at most")
    say(page, "Hello")
    expect(page.log).to_contain_text("Ask me")
    page.reload()
    expect(page.locator("[data-status=unsent]")).to_contain_text("And these")
    page.press("Discard")
    assert chat.settles(page, on=6)[::2] == ["See this", "See this", "Hello"]


@on_each_version
def test_two_tabs_show_the_same_whenever_one_opens_and_whichever_sends(chat):
    first = chat.tab()
    say(first, "Where is order 7?")
    expect(first.log).to_contain_text("Order 7, your")
    second = chat.tab()
    assert chat.settles(first, second, on=2)[1].endswith(ANSWERED)
    say(first, "What are your terms?")
    expect(second.log).to_contain_text("1. An order may")
    say(second, "from the second")
    expect(first.log).to_contain_text("from the second")
    say(first, "from the first")
    expect(second.log).to_contain_text("from the first")
    second.press("Stop")
    assert chat.settles(first, second, on=8)[4::2] == ["from the second", "from the first"]


@on_each_version
def test_an_edit_a_regeneration_and_a_stop_in_mid_answer_leave_no_ghost(chat):
    page = chat.tab()
    say(page, "What are your terms?")
    expect(page.log).to_contain_text("1. An order may")
    ghost = page.locator(".assistant").get_attribute("data-id")
    page.press("Regenerate")
    expect(page.locator(f".assistant:not([data-id='{ghost}'])")).to_contain_text("1. An order may")
    expect(page.locator("article")).to_have_count(2)
    page.press("Edit")
    page.get_by_label("Edited message").fill("Hello")
    page.press("Save")
    assert chat.settles(page, on=2)[0] == "Hello"
    say(page, "Your terms again")
    expect(page.log).to_contain_text("1. An order may")
    page.press("Stop")
    expect(page.locator("[data-status=cancelled]")).to_contain_text("Stopped")
    chat.settles(page, on=4)


@on_each_version
def test_a_client_s_tool_runs_in_the_tab_that_asked_and_in_no_other(chat):
    other, page = chat.tab(), chat.tab()
    say(page, "Make it dark")
    assert chat.settles(page, other, on=2)[1].startswith("The page is dark now.")
    schemes = [each.evaluate("document.documentElement.style.colorScheme") for each in (page, other)]
    assert schemes == ["dark", ""]


def test_a_client_s_result_outlasts_a_reload_and_its_tool_does_not_run_again(chat):
    page = chat.tab()
    page.route(
        "**/ai-sdk/support",
        lambda route: route.abort() if "toolCallId" in route.request.post_data else route.fallback(),
    )
    say(page, "Make it dark")
    expect(page.get_by_role("alert")).to_contain_text("No connection")
    page.reload()
    page.unroute("**/ai-sdk/support")
    assert chat.settles(page, on=2)[1].startswith("The page is dark now.")
    assert page.evaluate("document.documentElement.style.colorScheme") == ""


BARE_PAGE = """
import { createRoot } from "react-dom/client";
import { Support } from "./support";
import { useStoredChat } from "./use-stored-chat";

const props = { id: location.hash.slice(1), user: "ann", headers: { authorization: "Bearer ann" } };

function ByHand() {
  const chat = useStoredChat({ ...props, api: "/chat", agent: "support" });
  const call = chat.messages.at(-1)?.parts.find((part) => "toolCallId" in part && part.providerExecuted === false);
  const output = "The page is mine.";
  const give = (toolCallId: string) => chat.addToolOutput({ tool: "set_theme", toolCallId, output });
  return call && "toolCallId" in call && <button onClick={() => give(call.toolCallId)}>Give</button>;
}

createRoot(document.getElementById("root")!).render(location.search ? <ByHand /> : <Support {...props} />);
"""
NEVER_ENDS = "export const applyTheme = (theme: string) => new Promise(() => (document.title += ` ${theme}`));"


def test_in_the_guide_s_page_a_tool_that_never_ends_is_interrupted_answered_by_hand_or_passed_over(chat):
    source = chat.app.folder / "page"
    guide = (ROOT / "docs/guides/chat-app.md").read_text()
    (source / "support.tsx").write_text(guide.partition("```tsx\n")[2].partition("```")[0])
    (source / "theme.ts").write_text(NEVER_ENDS)
    (source / "bare.tsx").write_text(BARE_PAGE)
    subprocess.run([MODULES / ".bin/tsc"], cwd=source, check=True)
    build = ["bare.tsx", "--bundle", "--format=esm", "--outfile=dist/bare/dist/main.js", "--log-level=error"]
    subprocess.run([MODULES / ".bin/esbuild", *build], cwd=source, check=True)
    shutil.copy(source / "index.html", source / "dist/bare")
    chat.url = f"{chat.app.address}/dist/bare/index.html#{chat.id}"
    page, other = chat.tab(), chat.tab()
    say(page, "Make it dark")
    expect(page).to_have_title("Support dark")
    page.reload()
    expect(page.locator("form")).to_contain_text("its outcome is unknown")
    expect(page).to_have_title("Support")
    say(page, "Make it light")
    expect(other.get_by_text("waiting")).to_be_visible()
    say(other, "Never mind")
    expect(page.locator("form")).to_contain_text("the user went on")
    say(page, "Make it dark")
    other.goto(chat.url.replace("#", "?by-hand#"))
    other.press("Give")
    expect(page.locator("form")).to_contain_text("The page is mine.")


def test_an_edit_that_fails_or_loses_its_message_keeps_its_text(chat):
    page = chat.tab()
    say(page, "one")
    say(page, "two")
    chat.settles(page, on=4)
    page.get_by_role("button", name="Edit").last.click()
    page.get_by_label("Edited message").fill("deux")
    other = chat.tab()
    chat.settles(other, on=4)
    other.route("**/ai-sdk/support", lambda route: route.abort(), times=1)
    other.press("Edit")
    other.get_by_label("Edited message").fill("un")
    other.press("Save")
    expect(other.locator(".user .text")).to_have_text(["one", "two", "un"])
    other.press("Try again")
    assert chat.settles(other, on=2)[0] == "un"
    expect(page.locator(".user .text")).to_have_text(["un"])
    page.press("Save")
    assert chat.settles(page, other, on=4)[::2] == ["un", "deux"]


def test_a_stop_keeps_the_text_of_an_edit_that_is_still_queued(chat):
    page = chat.tab()
    say(page, "Refund order 7")
    expect(page.get_by_label("Approval")).to_be_visible()
    say(page, "Thnaks")
    expect(page.log).to_contain_text("Waiting its turn")
    page.get_by_role("button", name="Edit").last.click()
    page.get_by_label("Edited message").fill("Thanks")
    page.press("Save")
    expect(page.locator(".user:not([data-status])").last).to_contain_text("Thanks")
    page.press("Stop")
    assert chat.settles(page, on=6)[::2] == ["Refund order 7", "Thnaks", "Thanks"]


def test_the_page_goes_on_after_a_kill_and_follows_the_end_only_while_the_reader_is_there(chat):
    page = chat.tab()
    page.set_viewport_size({"width": 360, "height": 360})
    say(page, "Your terms " + "x" * 200)
    expect(page.get_by_text("3. An order may")).to_be_visible()
    assert page.log.evaluate("log => log.scrollTop > 0 && log.scrollHeight - log.scrollTop - log.clientHeight < 40")
    assert page.log.evaluate("log => log.scrollWidth <= log.clientWidth && document.body.scrollWidth <= innerWidth")
    page.log.evaluate("log => { log.scrollTop = 0 }")
    said = page.locator(".assistant .text").inner_text()
    expect(page.locator(".assistant .text")).not_to_have_text(said)
    assert page.log.evaluate("log => log.scrollTop") == 0
    chat.app.kill()
    expect(page.locator("main")).to_have_attribute("data-status", "error")
    page.get_by_label("Message", exact=True).fill("a draft")
    said = page.locator(".assistant .text").inner_text()
    chat.app.start()
    expect(page.locator(".assistant .text")).not_to_have_text(said)
    page.press("Stop")
    chat.settles(page, on=2)
    page.reload()
    expect(page.get_by_label("Message", exact=True)).to_have_value("a draft")
    page.press("Chats")
    expect(page.get_by_role("link", name="Your terms xxx")).to_be_visible()


def test_the_list_pages_renames_and_deletes_and_shows_nothing_of_another_customer(chat):
    with httpx2.Client(headers={"authorization": "Bearer bob"}, trust_env=False) as bob:
        for number in range(25):
            bob.post(f"{chat.app.address}/chat/conversations", json={"title": f"<i>Bob {number}"}).raise_for_status()
    page = chat.tab()
    say(page, "Private to Ann")
    expect(page.get_by_role("link", name="Private to Ann")).to_be_visible()
    held = []
    page.route("**/chat/**", lambda route: held.append(route))
    say(page, "Private and unsent")
    page.get_by_label("Message", exact=True).fill("Private draft")
    page.get_by_label("Customer").select_option("bob")
    page.evaluate("id => { location.hash = id }", chat.id)
    expect(page.get_by_label("Message", exact=True)).to_have_value("")
    assert "Private" not in page.content()
    page.unroute("**/chat/**")
    page.reload()
    expect(page.get_by_role("link")).to_have_count(20)
    expect(page.locator(".hint")).to_be_visible()
    page.press("Older chats")
    expect(page.get_by_role("link")).to_have_count(25)
    page.get_by_role("link", name="<i>Bob 0").click()
    page.press("Rename <i>Bob 0")
    page.get_by_label("Title").fill("Hammock")
    page.keyboard.press("Enter")
    page.once("dialog", lambda dialog: dialog.accept())
    page.press("Delete Hammock")
    expect(page.get_by_role("link")).to_have_count(24)
    assert "Private" not in page.content() + chat.app.get("/chat/conversations?limit=50", "bob").text
