"""The console in a real browser. Models are scripted, but for the streams that are named as recorded."""

import base64
import re
import struct
import threading
import zlib
from contextlib import suppress

import pytest
from playwright.sync_api import Error, expect

from quiesce import admin
from quiesce.contracts.names import COMPACT
from quiesce_plugins.ops.evaluation._cases import CaseFile
from quiesce_plugins.ops.inspector.views import _system
from tests.nats_servers import frozen
from tests.plugins.models import anthropic_server
from tests.plugins.ops.inspector.office import BIG
from tests.plugins.ops.inspector.stage import recorded
from tests.plugins.rig import desk
from tests.support import long

MARKUP = "<img src=x onerror=\"document.title='broken'\"><script>document.title='broken'</script><b>bold</b>"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


def first_on_nats(test):
    test.first_on_nats = True
    return test


def press(within, name):
    """An action's name is its label, and then its target."""
    within.get_by_role("button", name=re.compile(f"^{name}(:|$)")).first.click()


def follow(within, name):
    within.get_by_role("link", name=name, exact=True).first.click()


def says(within, *texts):
    for text in texts:
        with suppress(Error):  # it only looks more often than `expect` does
            within.filter(has_text=text).first.wait_for(state="attached", timeout=500)
        expect(within).to_contain_text(text)


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Message")).to_have_value("")


def click_twice(page, button, between):
    """At one spot, the second once the page has shown the first's outcome."""
    box = button.bounding_box()
    page.mouse.click(box["x"] + 10, box["y"] + 10)
    between()
    page.mouse.click(box["x"] + 10, box["y"] + 10)


@first_on_nats
def test_an_approval_is_exact_stays_in_place_and_keeps_what_is_typed(page, stage):
    for order in ("R1", "R2"):
        stage.run(f"Refund {order}", f"refund-{order}", scope="ann")
    page.visit("page=approvals")
    page.get_by_label("A tool, session").fill("REFUND-R")
    cards = page.locator(".card")
    expect(cards).to_have_count(2)
    says(cards.first, str(BIG), "Scope ann", "in refund-R1", re.compile(r"asked \d+ s ago"), "Refund R1")
    place = cards.nth(1).bounding_box()
    click_twice(page, cards.first.get_by_role("button", name="Approve"), lambda: says(cards.first, "approved"))
    cards.nth(1).get_by_label("Reason").press_sequentially("too ")
    stage.run("Refund R3", "refund-R3")
    expect(cards).to_have_count(3)
    page.keyboard.type("late")
    assert cards.nth(1).bounding_box() == place
    press(cards.nth(1), "Deny")
    stage.call(stage.kernel.cancel, "refund-R3")
    says(cards.nth(2), "no longer open")
    press(page, "Clear finished")
    says(page.locator("main"), "Nothing that waits fits")
    page.visit("session=refund-R2")
    says(page.locator(".log"), "committed", "too late")
    page.visit("session=refund-R1")
    page.locator(".frame summary", has_text="refund").click()
    says(page.locator(".frame[open]"), f'"account":{BIG}', f"Refunded R1 to {BIG}")
    assert (stage.done["R1"], stage.done["R2"], stage.done["R3"]) == (1, 0, 0)


@first_on_nats
def test_a_running_turn_shows_its_text_and_its_queue_and_one_cancel_is_one(page, stage):
    page.visit("session=queue")
    send(page, "Hold first")
    turns = page.locator(".exchange")
    says(turns.first, "running", "Working on it.")
    for text in ("Hold second", "third"):
        send(page, text)
        says(turns.last, "queued", text)
    page.reload()
    says(turns.first, "Working on it.", "hold")
    press(turns.last, "Cancel turn 3")
    cancel = page.locator(".chat > .title button")
    page.evaluate("() => { Object.defineProperty(Event.prototype, 'timeStamp', { value: 0 }) }")  # however slow this is
    click_twice(page, cancel, lambda: (says(cancel, "Cancel turn 2"), expect(cancel).to_be_enabled()))
    page.reload()  # time passes for clicks again
    turns.nth(1).locator("summary", has_text="hold").click()
    stage.put("second", "released")
    says(turns.nth(1), "committed")
    says(turns.nth(1).locator("details[open]"), "released")
    says(turns.last, "cancelled")
    assert [turn.status for turn in stage.call(stage.kernel.history, "queue")] == [
        "cancelled",
        "committed",
        "cancelled",
    ]


@first_on_nats
def test_recorded_streams_show_thinking_usage_a_failover_a_refusal_and_a_cut(page, stage):
    """No recording holds a failure or a refusal. Those are recorded streams that are cut short, or end otherwise."""
    events = recorded("test_anthropic_web_fetch_tool_stream#0")
    usage = [event["usage"] for event in events if event["type"] == "message_delta"][-1]
    pieces = [(at, event["delta"]) for at, event in enumerate(events) if event["type"] == "content_block_delta"]
    thought = next(delta["thinking"] for _, delta in pieces if delta.get("thinking"))
    cut, words = next((at + 1, delta["text"]) for at, delta in pieces if delta.get("text"))
    stage.provider.queue(events)
    stage.run("Read the page", "recorded", "agent:claude")
    page.visit("session=recorded")
    turns = page.locator(".exchange")
    turns.locator(".thinking summary").first.click()
    says(turns.locator(".thinking .markdown"), thought.strip())
    says(page.locator(".facts"), f"{usage['input_tokens']:,} tokens in, {usage['output_tokens']:,} out")
    says(page.locator(".facts"), f"${(3 * usage['input_tokens'] + 15 * usage['output_tokens']) / 1e6:.3g}")

    page.visit("session=endings")
    plain = recorded("test_request_stream_fallback_for_high_max_tokens#0")
    for stop, mark in (("refusal", "refused"), ("max_tokens", "cut off")):
        stage.provider.queue([each | {"delta": {"stop_reason": stop}} if "usage" in each else each for each in plain])
        stage.run("Go on", "endings", "agent:claude")
        says(turns.last.locator(".stop"), mark)
        says(page.locator(".frame summary"), mark)

    fails, ends = threading.Event(), threading.Event()
    stage.provider.queue([*events[:cut], fails, anthropic_server.error_event("overloaded_error")])
    stage.provider.queue([*plain[:-2], ends, *plain[-2:]])
    page.get_by_label("Handler").select_option("agent:flaky")
    send(page, "Again")
    says(turns.last.locator(".assistant"), words.strip())
    fails.set()
    says(turns.last.locator("del"), words.strip())
    expect(turns.last.locator(".assistant")).to_have_text("2")
    ends.set()
    says(turns.last, "committed", "The model “flaky” failed, and “claude” took over")
    expect(turns.last).not_to_contain_text(words.strip())
    says(page.locator(".frames"), "The model “flaky” failed")


@first_on_nats
def test_dead_letters_are_grouped_and_a_retry_shows_its_new_error(page, stage):
    stage.put("fault", "no carrier")
    for parcel in range(1, 6):
        stage.run(parcel, f"parcel-{parcel}", "ship")
    page.visit("session=parcel-1")
    expect(page.locator(".attempts .error")).to_have_text([re.compile(r"^office.py:\d+: ConnectionError: no car")] * 2)
    page.visit("page=overview")
    follow(page.locator(".failures"), "ship")
    groups = page.locator(".card")
    says(groups, "5 dead letters", "no carrier for parcel …")
    groups.get_by_text("Each one").click()
    letters = groups.first.locator(".letter")
    stage.put("fault", "a closed road")
    press(letters.first, "Retry")
    says(letters.first, "failed again", "a closed road for parcel 1")
    says(groups.nth(1), "a closed road for parcel 1")
    stage.put("fault", None)
    press(letters.nth(1), "Start over")
    press(letters.nth(2), "Discard")
    says(groups.first, "2 dead letters")
    press(groups.first, "Retry all")
    says(groups.first, "Retried 2.", "none left")
    press(groups.nth(1), "Discard")
    says(page.locator("main"), "No dead letter fits")
    press(page, "Clear finished")
    expect(groups).to_have_count(0)
    assert len(page.questions) == 2 and "of parcel-3 for good" in page.questions[0]

    stage.put("jam", "no paper")
    for session in ("label-1", "label-2", "label-3"):
        stage.run(None, session, "label")
    page.get_by_label("A handler, session").fill("label-")
    groups.get_by_text("Each one").click()
    says(letters.first, "gets the recorded failure of print_label again")
    press(letters.first, "Call again")
    says(letters.first, "failed again")
    stage.put("jam", None)
    says(groups, "3 dead letters")
    press(groups, "Call all again")
    says(groups, "Retried 3.", "none left")
    stage.put("jam", "no ink")
    for session in ("label-4", "label-5"):
        stage.run(None, session, "label")
    says(groups.nth(1), "2 dead letters")
    press(groups.nth(1), "Discard all")
    says(groups.nth(1), "Discarded 2.")
    page.visit("session=label-4")
    page.locator(".frame summary").click()
    says(page.locator(".frame"), re.compile(r"Error, at office.py:\d+"), "no ink")


@first_on_nats
def test_a_group_of_dead_letters_keeps_its_buttons_as_it_shrinks(page, stage):
    stage.put("jam", "no paper")
    page.visit("page=dead")
    group = page.locator(".card")
    for session, count in [("label-1", "1 dead letter"), ("label-2", "2 dead letters")]:
        stage.run(None, session, "label")
        says(group, count)
    press(group.locator(".letter").first, "Discard")
    says(group.locator("h3"), "1 dead letter")
    press(group, "Discard all")
    says(group, "Discarded 1.", "none left")


@first_on_nats
def test_events_say_where_they_went_or_why_nowhere(page, stage):
    for subject, data in (
        *(("noise", number) for number in range(22)),
        ("orders.placed", {"id": "A7"}),
        ("orders.placed", {"number": "B8"}),
        ("order.placed", BIG),
        ("refunds.asked", {"id": "small", "cents": 40}),
        ("refunds.asked", {"id": "large", "cents": 900}),
    ):
        stage.call(stage.kernel.emit, subject, data)
    page.visit("page=events")
    rows = page.locator(".events tbody tr")
    says(rows.filter(has_text='orders.placed {"id":"A7"}'), "committed in order-A7")
    says(rows.filter(has_text="B8"), "dead letter", 'has no "id"')
    says(
        rows.filter(has_text="order.placed"), str(BIG), 'No trigger matches this subject. Did you mean "orders.placed"'
    )
    says(rows.filter(has_text="small"), "filtered", "`data.cents > 100` is false")
    says(rows.filter(has_text='"large"'), "committed in review-large")
    says(rows.filter(has_text="orders.packed"), "committed in dispatch")
    rows.first.locator("summary").click()
    stage.call(stage.kernel.emit, "latest")
    press(page, "Show 1 newer event")
    says(rows.first, "latest")
    follow(page, "Older")
    says(page.locator(".events"), "noise 0")
    follow(page, "Newest")
    page.get_by_label("Part of a subject").fill("REFUNDS")
    expect(rows).to_have_count(2)
    page.locator(".triggers tr", has_text="office.packed").get_by_role("link").click()
    says(page.locator(".detail"), "orders.placed", "↳ orders.packed")


@first_on_nats
def test_sessions_are_found_newest_first_and_the_overview_counts_them(page, stage):
    whole = "Find-me-" + "a-name-that-goes-on-" * 8
    for number in range(52):
        stage.run([0], f"find-{number}", "stock", scope="many")
    stage.run("Echo hi", whole, scope="few")
    stage.run("never", "find-waiting", "await", scope="few")
    page.visit("page=overview")
    page.get_by_label("Range").select_option("24h")
    page.get_by_label("Group").select_option("scope")
    groups = page.locator(".groups")
    says(groups.locator("tr", has_text="many").locator("td").nth(1), "52")
    follow(groups, "few")
    [turn] = stage.call(stage.kernel.history, whole)
    tokens = sum(turn.usage[0].amounts[kind] for kind in ("input_tokens", "output_tokens"))
    says(groups, "agent:default")
    expect(page.locator("figcaption", has_text="Tokens").locator("span")).to_have_text(f"{tokens:,}")
    expect(page.locator("figure").first.locator("rect")).to_have_count(1)
    page.locator("figure svg").first.hover(position={"x": 2, "y": 2})
    says(page.locator("figcaption").first, re.compile(r"\d\d.* 0$"))
    page.get_by_title("Remove this filter").click()
    says(groups, "stock")

    page.locator(".tile", has_text="Waits").click()
    expect(page.get_by_label("State")).to_have_value("waiting")
    page.keyboard.press("/")
    page.keyboard.type("IND-")
    page.mouse.move(0, 0)
    names = page.locator("tbody td:first-child")
    expect(names).to_have_text(["find-waiting"])
    page.get_by_label("State").select_option("")
    expect(names).to_have_text(["find-waiting", whole, *(f"find-{number}" for number in range(51, 3, -1))])
    follow(page, "Older")
    expect(names).to_have_text([f"find-{number}" for number in (3, 2, 1, 0)])
    follow(page, "Newest")
    page.get_by_label("Scope").fill("few")
    expect(names).to_have_count(2)
    names.first.hover()
    stage.run("Echo hi", whole)
    says(page.locator("h1"), "the order is held")
    expect(names).to_have_text(["find-waiting", whole])
    page.mouse.move(0, 0)
    expect(names).to_have_text([whole, "find-waiting"])


def test_the_rules_of_prefetching_are_shown(page, stage):
    rule = ["customer", "order", [["id", "customer", "result", ["orders", None]]], []]
    tally = {"trials": 4, "asked": 3, "made": 40, "hits": 30, "wasted_tokens": 512, "saved_calls": 27}
    stage.put("prefetch/clerk", {"agent": "clerk", "rules": [[rule, tally]]})
    page.visit("page=system")
    written = "after customer: order(id=customer.result.orders[*])"
    expect(page.locator(".prefetch td")).to_have_text(["clerk", written, "40", "30", "0", "0", "512", "27", "unpriced"])


@first_on_nats
def test_the_workers_own_plugins_and_each_outage_are_shown_until_it_is_over(page, stage, monkeypatch):
    page.visit("page=system")
    office, status, count = page.locator(".plugins tr", has_text="office"), page.locator("footer"), len(stage.workers)
    expect(office.locator(".state")).to_have_text(["active"] * count)
    for fold in ("handlers", "bundled plugins", "mounts"):
        page.locator("summary", has_text=fold).first.click()
    source = (stage.folder / "office.py").read_text()
    (stage.folder / "office.py").write_text("broken(")
    stage.call(admin.tell_workers, stage.kernel, "reload", "office")
    (stage.folder / "office.py").write_text(source)
    expect(office.locator(".error")).to_have_text([re.compile("office.py:1: SyntaxError")] * count)
    stage.call(admin.tell_workers, stage.kernel, "unload", "office")
    expect(office.locator(".state")).to_have_text(["not loaded"] * count)
    expect(page.locator("details[open]")).to_have_count(3)

    stage.stop_workers()
    says(status, "No worker is running")
    page.visit("session=stranded")
    page.get_by_label("Message").fill("1.0")
    page.get_by_label("JSON").check()
    press(page, "Send")
    says(page.locator(".log"), "no worker", "It waits for a worker with the handler agent:default")
    stage.start_workers(count)
    says(page.locator(".log"), "You said: 1.0")
    says(status, "Live")
    if stage.server:
        monkeypatch.setattr(_system, "_PATIENCE", 0.1)
        with frozen(stage.server.process):
            says(status, "The ledger does not answer")
        monkeypatch.undo()
        says(status, "Live")


@long
def test_a_question_is_text_and_an_unknown_outcome_is_settled_exactly(page, stage):
    page.visit("page=sessions")
    follow(page, "New session")
    page.get_by_label("Scope").fill("bo")
    send(page, "Ask")
    card, log = page.locator(".card.asking"), page.locator(".log")
    expect(card.locator(".asked")).to_have_text("Which colour?\nRed or green.")
    says(page.locator(".chat"), "scope bo", "It waits for an answer")
    expect(log).not_to_contain_text("failed")
    card.get_by_label("Your answer").fill("green")
    page.keyboard.press("Enter")
    expect(log.locator(".assistant")).to_have_text("green")
    send(page, "Ask")
    press(card, "Decline")
    says(log, "the user did not answer")

    page.get_by_label("Handler").select_option("settle")
    send(page, "first")
    card.get_by_label("Its result").fill("{")
    press(card, "It happened")
    says(card, "is not JSON")
    card.get_by_label("Its result").fill(f'{{"id": {BIG}}}')
    card.get_by_role("button", name="It happened").press("Enter")
    says(log, f'["approved",{{"id":{BIG}}}]')
    send(page, "second")
    card.get_by_role("button", name="It did not").press("Enter")
    says(log, '["denied",null]')


def test_a_message_after_a_compaction_goes_to_the_agent_and_a_request_says_what_changed(page, stage):
    for number in range(21):
        stage.run(f"Echo {number}", "long")
    page.visit("session=long")
    log, request = page.locator(".log"), page.locator(".request")
    page.locator(".frame summary").click()
    says(request, "41 messages, newest first", "Since the last request: 2 new messages.")
    says(request.locator("li").first, "Echo 20")
    request.locator("summary", has_text=" tools").click()
    says(request, "Refund an order.")
    press(request, "Earlier messages")
    expect(request.locator("li")).to_have_count(40)
    press(log, "Earlier turns")
    says(log.locator(".exchange").first, "Echo 0")

    stage.run(None, "long", COMPACT)
    says(log, "Turn 22")
    says(request, "41 messages")  # the turn that is being read stays
    send(page, "Echo still here")
    expect(log.locator(".assistant").last).to_have_text("still here")
    says(page.locator(".detail"), "Turn 23", "What the edge committed")
    page.locator(".frame summary").click()
    says(request, "the earlier messages were rewritten")
    log.get_by_role("link", name="Turn 2 committed").click()
    says(page.locator(".detail h1"), re.compile("^Turn 2$"))


def test_a_wait_is_timed_and_is_no_failed_attempt(page, stage):
    stage.run("signed", "parent", "delegate")
    page.visit("page=overview")
    page.locator(".stuck tr", has_text="the key signed").get_by_role("link").click()
    says(page.locator(".log"), "It waits for the key signed")
    press(page, "Search the whole log")
    says(page.locator(".detail"), "no longer in the log")
    page.locator(".detail").get_by_role("link", name="parent").click()
    says(page.locator(".log"), "It waits for the child")
    stage.put("signed", BIG)
    says(page.locator(".log pre"), str(BIG))
    says(page.locator(".attempts"), re.compile("then waited .* for the child"))
    expect(page.locator(".facts")).to_have_text(re.compile(r"^delegate · [^·]*, of which it waited [^·]* · [^·]*$"))
    [turn] = stage.call(stage.kernel.history, "parent")
    frame = page.locator(".frame", has_text="child:run")
    number, unit = frame.locator("small").inner_text().split()
    [child] = stage.call(stage.kernel.history, turn.children[0][0])
    assert float(number) * {"ms": 0.001, "s": 1}[unit] > 0.9 * (child.time - child.event.time)
    expect(frame.locator(".gap")).to_be_visible()


def test_a_store_is_a_table_that_is_searched_and_stays_up_to_date(page, stage):
    stage.run([520], "stock", "stock")
    page.visit("page=stores")
    follow(page, "stores/")
    follow(page, "orders/")
    rows = page.locator("tbody tr")
    expect(page.locator("th")).to_have_text(["Key", "customer", "cents", "account", "note"])
    says(rows.first, "A/0000", str(BIG))
    follow(page, "Next page")
    says(rows.first, "A/0050")
    follow(page, "First page")
    page.get_by_label("Field").fill("cents")
    page.get_by_label("Test").select_option(">")
    page.get_by_label("Value").fill(str(250 * 518))
    says(page.locator(".notice"), "Only 500 keys")
    follow(page, "Search the rest")
    expect(rows.locator("td:first-child")).to_have_text(["A/0519"])
    page.get_by_label("Look up").fill("A/0520")
    says(page.locator("main"), "There is no such key")
    stage.run([520, 521], "stock", "stock")
    says(page.locator("pre"), '"cents": 130000', str(BIG))
    follow(page, "All keys")
    says(page.locator("tbody"), "stores/")


def test_markdown_is_drawn_markup_stays_text_and_no_image_is_fetched(page, stage):
    picture = f"{stage.provider.url}/tracker.png"
    text = f"{MARKUP}\n\n![secret]({picture}) [docs]({stage.provider.url}) [run](javascript:alert(1))"
    stage.run("Which orders are late?", "reading")
    stage.run(f"Echo {text}", "reading")
    images = [{"type": "image", "media_type": "image/png", "data": PIXEL}, {"type": "image", "url": picture}]
    stage.run([{"type": "text", "text": "Look"}, *images], "reading")
    page.visit("session=reading&turn=1")
    turns = page.locator(".exchange")
    expect(turns.first.locator("td")).to_have_count(9)
    expect(turns.first.locator("pre code")).to_have_text("shop orders show N1039")
    says(turns.nth(1).locator(".markdown"), MARKUP, "Image not loaded: secret", "[run](javascript:alert(1))")
    expect(turns.nth(1).get_by_role("link", name="docs")).to_have_attribute("target", "_blank")
    assert page.locator("main .picture img").evaluate_all("all => all.map(each => each.naturalWidth)") == [1]
    assert page.title() == "quiesce"
    page.locator(".frame summary", has_text="compose").press("Enter")
    says(page.locator(".detail"), "await orders(region=region)", "Kept out")


SPILLS = """() => {
  const scrolls = (element) => element.closest(".table, pre, .step > summary");
  const isOut = (element) => {
    const box = element.getBoundingClientRect();
    const outer = (element.closest(".chat, .card") ?? document.body).getBoundingClientRect();
    return box.width > 0 && box.right > outer.right + 1 && !scrolls(element.parentElement);
  };
  const split = [...document.querySelectorAll("td")].flatMap((cell) => {
    const walker = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT), found = [];
    while (walker.nextNode()) for (const word of walker.currentNode.data.matchAll(/[A-Za-z0-9]+/g)) {
      const range = new Range();
      range.setStart(walker.currentNode, word.index), range.setEnd(walker.currentNode, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map((each) => each.top)).size > 1) found.push(word[0]);
    }
    return found;
  });
  const out = [...document.querySelectorAll("body *")].filter(isOut);
  return [...out.map((each) => each.outerHTML.slice(0, 80)), ...split];
}"""


@long
def test_the_layout_holds_from_400_to_1600_pixels(page, stage):
    name = "a_long_name_" * 9
    stage.run([3], "wide", "stock")
    stage.run("Which orders are late?", name, scope="s" * 60)
    stage.run(f"Refund {'9' * 90}", name)
    stage.call(stage.kernel.emit, "orders.placed", {"long": "x" * 200})
    for route, shown in (
        ("page=dead", ".card"),
        ("page=overview", ".groups"),
        ("page=sessions", "table"),
        ("page=approvals", ".card"),
        ("page=events", ".events table"),
        ("page=stores&collection=stores/orders", "td.right"),
        ("page=system", ".plugins"),
        (f"session={name}&turn=1", ".frames"),
    ):
        page.visit(route)
        page.locator(shown).first.wait_for()
        for width in (400, 930, 1600, 1300):
            page.set_viewport_size({"width": width, "height": 900})
            assert not page.evaluate(SPILLS), (route, width)
    stage.call(stage.kernel.cancel, name)


@long
def test_a_link_opens_in_a_new_tab_and_a_restart_says_what_to_do(page, stage):
    page.visit("session=restart")
    page.get_by_label("Message").fill("Echo once")
    other = page.context.new_page()
    other.goto(page.url)
    says(other.locator("footer"), "Live")
    stage.stop_console()
    says(page.locator("footer"), "Start it again, and open the link that it prints")
    press(page, "Send")
    says(page.locator(".composer"), "It is safe to press again")
    stage.start_console()
    says(page.locator("footer"), "has been restarted. Open the link that it printed")
    other.goto(stage.link)
    other.close()
    says(page.locator("footer"), "Live")
    expect(page.locator(".composer .error")).to_have_count(0)
    page.get_by_label("Message").press("Enter")
    expect(page.locator(".log .assistant")).to_have_text("once")


@long
def test_a_long_list_of_approvals_is_shown_in_parts(page, stage):
    for number in range(51):
        stage.run("first", f"crowd-{number}", "settle")
    page.visit("page=approvals&q=crowd-")
    says(page.locator("main"), "1 more")
    press(page, "Show more")
    expect(page.locator(".card")).to_have_count(51)
    for number in range(51):
        stage.call(stage.kernel.cancel, f"crowd-{number}")


def test_mounts_are_the_workers_own_after_a_reload(page, stage):
    file = stage.folder / "office.py"
    source = file.read_text()
    page.visit("page=system")
    mounts = page.locator(".mounts")
    mounts.locator("summary").click()
    says(mounts, "print_label")
    file.write_text(source.replace("def print_label", "def print_sticker"))
    try:
        stage.call(admin.tell_workers, stage.kernel, "reload", "office")
        count = len(stage.workers)
        says(mounts.locator("tr", has_text="print_sticker"), f"{count} of {count}")
        expect(mounts).not_to_contain_text("print_label")
    finally:
        file.write_text(source)
        stage.call(admin.tell_workers, stage.kernel, "reload", "office")


def group(page, name):
    return page.locator(".groups tbody tr", has_text=name).locator("td")


def test_the_dearest_comes_first_however_few_its_turns(page, stage):
    for number in range(7):
        for each in range(2):
            stage.run({"cost": 0.01}, f"cheap-{number}-{each}", "spend", scope=f"cheap-{number}")
    stage.run({"cost": 5000}, "dearest", "spend", scope="the-dearest")
    page.visit("page=overview&by=scope")
    says(page.locator(".groups tbody tr").first, "the-dearest", "$5,000.00")
    says(page.locator(".groups tbody tr").last, "all others")


def test_after_a_hand_off_each_agent_has_its_own_cost(page, stage):
    usage = stage.run("Bill me", "handed", "agent:support", scope="handed").usage
    page.visit("page=overview&scope=handed")
    for agent, model in (("support", "model:default"), ("billing", "model:dear")):
        [amounts] = [each.amounts for each in usage if each.call == model]
        expect(group(page, f"agent:{agent}").nth(5)).to_have_text(
            f"{amounts['input_tokens'] + amounts['output_tokens']:,}"
        )
        cost = group(page, f"agent:{agent}").last.inner_text()
        assert float(cost.removeprefix("$")) == pytest.approx(amounts["cost"], rel=0.01)


def test_today_has_no_price_for_the_unpriced_the_spend_of_a_waiting_turn_and_no_copied_turn(page, stage):
    stage.run("Echo hi", "free", "agent:unpriced", scope="truth")
    stage.call(admin.fork_session, stage.kernel, "free", "free-copy")
    stage.run("Refund T1", "still-waiting", scope="truth")
    [waiting] = stage.call(admin.unfinished_turns, stage.kernel, "still-waiting")
    page.visit("page=overview&scope=truth")
    page.get_by_label("Range").select_option("today")
    says(page.locator(".times").first, "12:00 AM")
    says(group(page, "agent:default").last, f"${waiting.usage[0].amounts['cost']:.3g}", "1 unfinished turn")
    expect(group(page, "agent:unpriced").last).to_have_text("Unpriced")
    says(page.locator("figcaption", has_text="Cost"), "+ unpriced")
    stage.call(stage.kernel.cancel, "still-waiting")
    expect(group(page, "agent:default").nth(1)).to_have_text("1")
    expect(group(page, "agent:default").last).to_have_text(f"${waiting.usage[0].amounts['cost']:.3g}")
    expect(group(page, "agent:unpriced").nth(1)).to_have_text("1")


def test_events_that_queue_behind_an_approval_are_counted_and_the_approval_shows_its_event(page, stage):
    for number in range(70):
        stage.call(stage.kernel.emit, "payouts.due", {"order": f"P{number}", "payee": "Ada"})
    page.visit("page=events&q=payouts")
    trigger = page.locator(".triggers tr", has_text="office.pay_out")
    says(trigger, "69 queued", "s ago")
    says(page.locator(".events tbody tr").first, "P69", "queued in payouts")
    page.visit("page=approvals&q=payouts")
    says(page.locator(".card blockquote"), 'payouts.due {"order":"P0","payee":"Ada"}')
    stage.call(admin.delete_session, stage.kernel, "payouts")


def test_an_event_is_followed_into_a_batch_a_new_start_and_past_a_change_of_its_trigger(page, stage):
    rows = page.locator(".events tbody tr")
    page.visit("page=events&q=news")
    for number in range(4):
        stage.call(stage.kernel.emit, "news", number)
    says(rows.filter(has_text="news 3"), "not delivered", "held for its batch")
    for number in range(3):
        says(rows.filter(has_text=f"news {number}"), "committed in digest, in a batch of 3")

    stage.put("fault", "no van")
    stage.call(stage.kernel.emit, "parcels.ready")
    page.visit("page=events&q=parcels")
    says(rows, "failed in depot", "no van")
    stage.put("fault", None)
    [letter] = stage.call(admin.dead_letters, stage.kernel, session="depot")
    stage.call(admin.retry_dead_letter, stage.kernel, letter.id, fresh=True)
    says(rows, "committed in depot")

    file = stage.folder / "office.py"
    source = file.read_text()
    file.write_text(source.replace('"parcels.ready", session="depot"', '"crates.ready", session="yard"'))
    try:
        stage.call(admin.tell_workers, stage.kernel, "reload", "office")
        says(page.locator(".triggers"), "crates.ready")
        says(rows, "committed in depot")
    finally:
        file.write_text(source)
        stage.call(admin.tell_workers, stage.kernel, "reload", "office")


def test_decimals_are_filtered_as_numbers_and_a_long_key_hides_no_column(page, stage):
    stage.run({"small": "7.50", "edge": "600.00", "k" * 200: "1200.00"}, "invoices", "invoice")
    page.visit("page=stores&collection=stores/invoices&field=total&op=>&value=600")
    expect(page.locator("tbody td:last-child")).to_have_text(['"1200.00"'])
    expect(page.locator("tbody td:last-child")).to_be_in_viewport(ratio=1)


def test_dead_letters_of_different_http_statuses_are_different_groups(page, stage):
    for parcel, status in enumerate((404, 503, 404)):
        stage.put("fault", f"HTTP {status}")
        stage.run(parcel, f"http-{parcel}", "ship")
    stage.put("fault", None)
    page.visit("page=dead&q=http-")
    says(page.locator(".card").first, "2 dead letters", "HTTP 404 for parcel …")
    says(page.locator(".card").nth(1), "1 dead letter", "HTTP 503")


def test_a_message_typed_before_its_session_has_loaded_goes_to_that_sessions_agent(page, stage):
    stage.run("Echo one", "slow", "agent:unpriced")
    for loads_first, text in ((True, "two"), (False, "three")):
        page.visit("page=stores")
        says(page.locator("h1"), "Stores")
        held = []
        page.route("**/page/session?*", lambda route, _, held=held: held.append(route))
        page.visit("session=slow")
        page.get_by_label("Message").fill(f"Echo {text}")
        if not loads_first:
            page.keyboard.press("Enter")
            expect(page.get_by_role("button", name="Send")).to_be_disabled()
        page.unroute("**/page/session?*")
        for route in held:
            with suppress(Error):  # it has gone on already
                route.continue_()
        if loads_first:
            says(page.locator(".log"), "one")
            page.keyboard.press("Enter")
        expect(page.locator(".log .assistant").last).to_have_text(text)
    assert {turn.handler for turn in stage.call(stage.kernel.history, "slow")} == {"agent:unpriced"}


def test_the_draft_and_the_focus_outlast_the_start_of_a_session(page, stage):
    page.visit("page=new")
    says(page.locator("h1").first, "New session")
    page.get_by_label("Message").fill("Echo first")
    page.keyboard.press("Enter")
    page.keyboard.type("and th")
    expect(page.locator(".log .assistant")).to_have_text("first")
    page.keyboard.type("en")
    expect(page.get_by_label("Message")).to_have_value("and then")
    page.visit("page=new")
    expect(page.locator(".exchange")).to_have_count(0)


def test_earlier_turns_keep_the_place_and_a_narrow_window_shows_the_chosen_turn(page, stage):
    for _ in range(25):
        stage.run({"calls": 1}, "deep", "spend")
    page.visit("session=deep")
    oldest = page.locator(".exchange", has_text="Turn 6 ")
    oldest.wait_for()
    page.locator(".log").evaluate("log => { log.scrollTop = 0; log.dispatchEvent(new Event('scroll')) }")
    place = oldest.bounding_box()["y"]
    press(page, "Earlier turns")
    expect(page.locator(".exchange")).to_have_count(25)
    assert oldest.bounding_box()["y"] == pytest.approx(place, abs=2)
    page.set_viewport_size({"width": 860, "height": 900})
    try:
        for _ in range(2):  # the second time, the address does not change
            oldest.get_by_role("link").click()
            expect(page.locator(".detail h1", has_text="Turn 6")).to_be_in_viewport()
    finally:
        page.set_viewport_size({"width": 1300, "height": 900})


def test_a_copied_a_deleted_and_a_cancelled_turn_say_what_they_are(page, stage):
    stage.run("Echo a secret", "source")
    stage.call(admin.fork_session, stage.kernel, "source", "copied")
    page.visit("session=copied&turn=1")
    says(page.locator(".detail .notice"), "A fork copied this turn", "It ran in source")
    follow(page.locator(".detail"), "source")
    says(page.locator(".detail"), "What the edge committed", "a secret")
    stage.call(admin.delete_session, stage.kernel, "source")
    says(page.locator(".detail"), "has been deleted")
    expect(page.locator("main")).not_to_contain_text("a secret")

    stage.run("never", "line", "await")
    page.visit("session=line")
    says(page.locator(".log"), "waiting")
    send(page, "second")
    press(page.locator(".exchange").nth(1), "Cancel turn 2")
    expect(page.locator(".exchange .state")).to_have_text(["waiting", "cancelled"])
    stage.call(stage.kernel.cancel, "line")


def test_an_image_is_enlarged_and_not_counted_as_text_and_html_is_shown_as_written(page, stage):
    markup = '<ul>\n  <li class="a_b_c">*one* &amp; www.example.com</li>\n</ul>'
    photo = base64.b64encode(png(900, 700)).decode()
    stage.run(
        [{"type": "text", "text": f"Echo {markup}"}, {"type": "image", "media_type": "image/png", "data": photo}],
        "photo",
    )
    page.visit("session=photo")
    says(page.locator(".detail .legend").last, "attachments 1,600", re.compile(r"user \d\d(?![\d,])"))
    assert page.locator(".log .assistant").inner_text().strip() == markup
    press(page.locator(".log"), "Enlarge an image")
    expect(page.locator("dialog[open] img")).to_have_js_property("height", 700)
    page.keyboard.press("Escape")
    expect(page.locator("dialog[open]")).to_have_count(0)


def png(width, height):
    """A black picture, which is not compressed."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(bytes((1 + -(-width // 8)) * height), 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(pixels) + chunk(b"IEND")


def test_a_turn_goes_on_from_a_step_beside_its_original_and_becomes_a_case(page, stage):
    stage.run("Chase F1", "chased")
    page.visit("session=chased")
    press(page.locator(".card"), "Approve")
    detail = page.locator(".detail")
    press(detail, "Go on from step 2")
    says(detail.locator(".effects"), 'refund {"order":"F1","account":7}', "answered from the record")
    detail.get_by_label("orders").fill("No orders.")
    detail.get_by_label("New session").fill("chased-again")
    press(detail, "Fork")
    sides = page.locator(".side")
    says(sides.last, "committed", "No orders.", "with 1 result corrected", "It went well: Refunded F1 to 7")
    says(sides.last.locator("summary", has_text="refund"), "from the record")
    says(sides.first, "Walnut lamp")
    assert sides.first.bounding_box()["y"] == sides.last.bounding_box()["y"] and stage.done["F1"] == 1
    with page.expect_download() as download:
        press(sides.last, "Make an evaluation case")
    [case] = CaseFile(download.value.path()).cases
    assert (case.input, [call.name for call in case.expected_calls]) == ("Chase F1", ["orders", "refund"])
    assert case.stand_ins[0].result == "No orders."

    follow(sides.last, "chased-again")
    says(detail, "It goes on from step 2 of chased", "See them side by side")
    press(detail, "Go on from step 1")
    detail.get_by_label("Repeat refund").check()
    press(detail, "Fork")
    says(sides.last, "It waits for an answer")
    [question] = [each for each in stage.call(desk(stage.kernel).pending) if each.args.get("order") == "F1"]
    stage.call(desk(stage.kernel).answer, question.id, True, by="ann")
    says(sides.last, "committed")
    assert stage.done["F1"] == 2
