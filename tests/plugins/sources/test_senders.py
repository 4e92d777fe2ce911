"""Each sender's webhooks, signed by its maker's own library."""

import hmac
import json
import re
import tomllib
from datetime import UTC, datetime
from urllib.parse import urlencode

import httpx2
import pytest
from slack_sdk.signature import SignatureVerifier
from stripe import WebhookSignature
from svix.webhooks import Webhook

from quiesce import Event, QuiesceError, on
from tests.nats_servers import free_port
from tests.support import ROOT, kernel_with

SECRET, ENCODED, NOW = "a secret for tests", "whsec_c2VjcmV0IGZvciB0ZXN0cw==", 1_798_000_000
# @shopify/shopify-api 15 and @linear/sdk 98 accept these.
SHOPIFY = '{"id":7,"note":"Grüße"}', "e2MpOJwIBbYtDU3yxoqxWyF1iyIetjHjDRCDQQw258w="
LINEAR = (
    '{"type":"Issue","action":"create","webhookTimestamp":1798000000000}',
    "578806fc5f3a0e4797bcb5d9ff73fdbefeee511eeb33cf5f18242a74c813618c",
)
TIMED = {"header": "X-Sig", "prefix": "v0=", "signed": "v0:{headers.X-Time}:{body}", "timestamp": "{headers.X-Time}"}


def route(name, scheme=None, **more):
    return {"path": f"/{name}", "scheme": scheme or name, "secret_env": "SECRET", "subject": name, **more}


@pytest.fixture
async def post(monkeypatch):
    """Posts a request, and gives the answer and the events that came of it."""
    monkeypatch.setenv("SECRET", SECRET)
    monkeypatch.setenv("ENCODED", ENCODED)
    shown = re.search(r"### Other senders\s+```toml(.*?)```", (ROOT / "docs/reference/sources.md").read_text(), re.S)
    routes = [each | {"secret_env": "SECRET"} for each in tomllib.loads(shown[1])["webhooks"]["routes"]]
    routes += [route("cloudevents"), route("stripe"), route("slack"), route("svix", "standard", secret_env="ENCODED")]
    seen, config = [], {"webhooks": {"port": free_port(), "routes": [*routes, route("timed", "hmac", hmac=TIMED)]}}

    @on(">")
    async def listen(event: Event):
        seen.append(event)

    async def send(path, body, headers, now=NOW):
        seen.clear()
        monkeypatch.setattr(kernel, "clock", lambda: now)
        answer = await client.post(
            f"http://127.0.0.1:{config['webhooks']['port']}{path}", content=body, headers=headers
        )
        await kernel.idle()
        return answer, [*seen]

    async with kernel_with(listen, config=config) as kernel, httpx2.AsyncClient(trust_env=False, timeout=30) as client:
        yield send


def stripe(body, time=NOW):
    return {"Stripe-Signature": WebhookSignature.generate_signature_header(body, SECRET, time) + ",v1=an-older-secret"}


def slack(body, time=NOW):
    signature = SignatureVerifier(SECRET).generate_signature(timestamp=str(time), body=body)
    return {"X-Slack-Request-Timestamp": str(time), "X-Slack-Signature": signature}


def svix(body, time=NOW):
    signature = Webhook(ENCODED).sign("m1", datetime.fromtimestamp(time, UTC), body)
    return {"svix-id": "m1", "svix-timestamp": str(time), "svix-signature": signature}


def shopify(body, time=None):
    about = {"Topic": "orders/create", "Webhook-Id": "w1", "Shop-Domain": "shop.example", "Hmac-Sha256": SHOPIFY[1]}
    return {f"X-Shopify-{name}": value for name, value in about.items()}


def linear(body, time=None):
    return {"Linear-Signature": LINEAR[1], "Linear-Delivery": "d1"}


def timed(body, time=NOW):
    return {
        "X-Time": str(NOW),
        "X-Sig": "v0=" + hmac.digest(SECRET.encode(), f"v0:{NOW}:{body}".encode(), "sha256").hex(),
    }


MENTION = '{"type":"event_callback","event_id":"Ev1","event":{"type":"app_mention"}}'
SENDERS = [
    (stripe, '{"id":"evt_1","type":"invoice.paid"}', 202, "stripe.invoice.paid"),
    (slack, MENTION, 200, "slack.app_mention"),
    (svix, '{"type":"email.sent"}', 202, "svix.email.sent"),
    (shopify, SHOPIFY[0], 200, "shopify.orders.create"),
    (linear, LINEAR[0], 200, "linear.Issue.create"),
    (timed, "[1]", 200, "timed"),
]


async def test_a_signed_request_is_one_event_however_often_it_comes_and_a_changed_or_old_one_is_none(post):
    for sign, body, status, subject in SENDERS:
        path = f"/{sign.__name__}"
        for refused in (await post(path, body + " ", sign(body)), await post(path, body, {})):
            assert (refused[0].status_code, refused[1]) == (401, []), path
        if sign is not shopify:  # it signs no time
            assert (await post(path, body, sign(body), NOW + 301))[0].status_code == 401
        answer, [event] = await post(path, body, sign(body))
        assert (answer.status_code, event.subject, event.data) == (status, subject, json.loads(body))
        assert event.headers == ({"x-shopify-shop-domain": "shop.example"} if sign is shopify else {})
        answer, events = await post(path, body, sign(body, NOW + 60) | {"X-Slack-Retry-Num": "1"}, NOW + 60)
        assert (answer.status_code, events) == (status, [])


async def test_slacks_unsigned_check_of_the_certificate_is_answered_and_makes_no_event(post):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    answer, events = await post("/slack", "ssl_check=1&token=abc", form)
    assert (answer.status_code, answer.content, events) == (200, b"", [])
    assert (await post("/stripe", "ssl_check=1&token=abc", form))[0].status_code == 401


async def test_a_cloud_event_in_either_mode_needs_the_token_and_is_taken_once(post):
    attributes = {"specversion": "1.0", "id": "7", "source": "/shop", "type": "order.placed"}
    token = {"Authorization": f"Bearer {SECRET}"}
    binary = {f"Ce-{name}": value for name, value in attributes.items()} | {"Ce-Subject": "caf%C3%A9"}
    assert (await post("/cloudevents", '{"total": 5}', binary))[0].status_code == 401
    assert (await post("/cloudevents", '{"total": 5}', token))[0].status_code == 400
    answer, (event,) = await post("/cloudevents", '{"total": 5}', binary | token)
    assert (answer.status_code, event.subject, event.data) == (202, "cloudevents.order.placed", {"total": 5})
    assert event.headers == {f"ce-{name}": value for name, value in attributes.items()} | {"ce-subject": "café"}
    for id, expected in (("7", []), ("8", [[1]])):
        _, events = await post("/cloudevents", json.dumps(attributes | {"id": id, "data": [1]}), token)
        assert [each.data for each in events] == expected


async def test_slacks_challenge_is_answered_and_its_forms_are_read(post):
    challenge = '{"type":"url_verification","challenge":"<c>","token":"t"}'
    answer, events = await post("/slack", challenge, slack(challenge))
    assert (answer.status_code, answer.json(), events) == (200, {"challenge": "<c>"}, [])
    assert (await post("/slack", challenge, {}))[0].status_code == 401
    forms = [
        ({"token": "t", "command": "/ask", "text": "wie?"}, "slack.command.ask", {"command": "/ask", "text": "wie?"}),
        ({"payload": '{"type":"block_actions","token":"t"}'}, "slack.block_actions", {"type": "block_actions"}),
    ]
    for form, subject, data in forms:
        headers = slack(urlencode(form)) | {"Content-Type": "application/x-www-form-urlencoded"}
        answer, [event] = await post("/slack", urlencode(form), headers)
        assert (answer.status_code, answer.text, event.subject, event.data) == (200, "", subject, data)


@pytest.mark.parametrize(
    ("how", "problem"),
    [(None, "go together"), ({"header": "X", "signed": "x"}, "must hold"), ({"header": "X", "id": "X-Id"}, "fields")],
)
async def test_a_scheme_that_could_not_work_is_refused(how, problem):
    with pytest.raises(QuiesceError, match=problem):
        async with kernel_with(config={"webhooks": {"routes": [route("hmac", hmac=how)]}}):
            pass
