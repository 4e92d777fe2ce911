import pytest

from tests.nats_servers import nats_server, on_nats  # noqa: F401
from tests.plugins.ops.inspector.rig import say, serving, write_project
from tests.support import quiesce


def test_the_api_refuses_strangers_and_bad_input_and_stores_each_message_once(tmp_path):
    write_project(tmp_path)
    with serving(tmp_path) as (_, client):
        assert client.get("sessions", headers={"authorization": "Bearer wrong"}).status_code == 401
        assert client.get("sessions", headers={"host": "other.example"}).status_code == 403
        assert client.post("send", json={"data": "x"}, headers={"origin": "http://other.example"}).status_code == 403
        assert client.post("send", content=b"{").status_code == 400
        assert "agent:default" in client.post("send", json={"data": "x", "handler": "none"}).json()["error"]
        assert client.get("../page/turn", params={"session": "s", "number": "x"}).status_code == 400
        assert "unknown field `before`" in client.get("sessions", params={"before": "s"}).json()["error"]
        assert client.get("sessions").json() == {"sessions": [], "next": None}

        sizes = []
        for number in range(8):
            say(client, f"{number} " + "word " * 200, "a/b", scope="ann")
            stored = client.get("../page/state", params={"collection": "scopes/ann/recordings/a%2Fb"}).json()["rows"]
            sizes.append(stored[-1]["size"])
        assert sizes[-1] < sizes[1] * 1.1
        [frame] = client.get("../page/turn", params={"session": "a/b", "number": 8}).json()["frames"]
        asked = {"session": "a/b", "number": 8, "call": frame["id"], "limit": 99}
        messages = client.get("../page/request", params=asked).json()["messages"]
        assert [message["content"][0]["text"][0] for message in messages[::2]] == list("76543210")
        assert [turn["number"] for turn in client.get("session?session=a/b&before=4").json()["turns"]] == [1, 2, 3]
        overview = client.get("overview").json()
        assert (overview["workers"], overview["unrouted"]) == (1, 0)
        quiesce("sessions", "delete", "a/b", cwd=tmp_path)
        assert client.get("../page/state", params={"collection": "scopes/ann/recordings"}).json()["rows"] == []


def test_a_turn_streams_and_is_recorded_on_nats(tmp_path, on_nats):  # noqa: F811
    write_project(tmp_path, f'url = "{on_nats["url"]}"\nnats.namespace = "{on_nats["nats"]["namespace"]}"\n')
    with serving(tmp_path) as (_, client):
        kinds = [update["type"] for update in say(client, "Which orders are late?", "s")]
        assert (kinds[0], kinds[-1]) == ("accepted", "committed") and "output" in kinds
        turn = client.get("../page/turn", params={"session": "s", "number": 1}).json()
        assert [frame["name"] for frame in turn["frames"]].count("orders") == 3
        assert [each["name"] for each in client.get("sessions", params={"q": "s"}).json()["sessions"]][:1] == ["s"]


@pytest.fixture
def recorded(tmp_path):
    write_project(tmp_path)
    with serving(tmp_path) as (_, client):
        say(client, "Which orders are late?", "s")
        say(client, "Refund N1039", "s", id="m")
        [asked] = client.get("attention").json()["approvals"]
        client.post("answer", json={"id": asked["id"], "approved": True})
        assert say(client, "Refund N1039", "s", id="m", through_waits=True)[-1]["type"] == "committed"
    return tmp_path


def test_replay_follows_the_record_with_no_effects_and_says_where_changed_code_departs(recorded):
    def replay(*args, status=0):
        done = quiesce("replay", *args, cwd=recorded, status=status)
        return done.stdout + done.stderr

    assert "follows the record" in replay("s")
    assert "follows the record" in replay("stock")  # it reads a key that has changed since, and the time
    assert "no finished turn" in replay("nobody", status=2)
    assert "no turn 99" in replay("s", "--turn", "99", status=2)
    assert "cannot be entered" in replay("s", "--enter", "refund", status=2)
    assert (recorded / "refunds").read_text() == "N1039"

    for name, old, new in (("shop.py", "len(ids)", "len(ids) + 1"), ("quiesce.toml", "You help", "You aid")):
        (recorded / name).write_text((recorded / name).read_text().replace(old, new))
    said = replay("s", "--turn", "1", "--enter", "compose", "--enter", "flag", status=1)
    assert "arguments.request.instructions was" in said
    assert '"flag" has changed: result was 3, and is now 4' in said
