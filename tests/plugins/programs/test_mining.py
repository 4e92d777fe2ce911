import json
from pathlib import Path
from typing import Any, Literal, TypedDict

import pytest

from quiesce import Committed, tool
from quiesce.contracts.compiler import Compiler
from quiesce.contracts.messages import ToolCall, ToolResult
from tests.plugins.command import command as command
from tests.plugins.programs.test_programs import call
from tests.support import kernel_with, scripted, shared_data, until


def conversation(prompt, *calls, answer="Done."):
    messages = [{"role": "system", "content": "Help. " * 500}, {"role": "user", "content": prompt}]
    for name, arguments, result in calls:
        asked = {"id": "same", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        messages.append({"role": "assistant", "content": None, "tool_calls": [asked]})
        messages.append({"role": "tool", "tool_call_id": "same", "content": json.dumps(result)})
    return {"messages": [*messages, {"role": "assistant", "content": answer}]}


def builds(repo, count, looked_at=None, answer="Done."):
    """A list of objects within a list, under names that Python refuses."""
    jobs = [{"id": f"{repo}-{n}", "host": f"h{n}"} for n in range(count)]
    listing = {"owner": f"team of {repo}", "runs": [{"jobs": jobs[:1]}, {"jobs": jobs[1:]}]}
    logs = [("get-log", {"job": job["id"], "from": job["host"], "repo": repo, "tail": 50}, "ok") for job in jobs]
    return conversation(f"Check {repo}.", ("list", {"repo": repo}, listing), *logs[:looked_at], answer=answer)


def audit(command, mined, tried=()):
    for name, rows in (("mined.jsonl", mined), ("tried.jsonl", tried)):
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    return json.loads(command("audit", "mined.jsonl", "--json", *(["--verify", "tried.jsonl"] if tried else [])).stdout)


def test_a_loop_over_an_earlier_result_becomes_a_program_that_is_replayed_on_other_conversations(command):
    mined = [builds("api", 2), builds("web", 4), builds("cli", 3)]
    tried = [builds("db", 5), builds("ui", 3, looked_at=2), builds("os", 2, answer="Ask the team of os.")]
    report = audit(command, mined, tried)
    [found] = report["recurring"]
    assert (found["tools"], found["turns"], found["model_calls"]) == (["list_", "get_log"], 3, 9)
    assert found["loops"] == ["get_log for each of list_.runs[].jobs"] and "list_ -> get_log.job" in found["flow"]
    assert "(repo: str, tail: int = 50)" in found["program"]
    replay = report["replays"][found["id"]]
    assert (replay["turns"], replay["reproduced"], replay["saving"]["model_calls"]) == (3, 1, 5)
    assert replay["differences"] == {
        "the model stopped before the end of list_.runs[].jobs": 1,
        "the model went on to use the result of list_, which is not returned": 1,
    }
    assert 5 * 700 < report["saving"]["tokens"] + 10 * 70 < 5 * 900  # five requests less, and a tool more in ten
    assert report["replayed"]["model_calls"] == 15 and not Path(".quiesce").exists()
    assert "It reproduces 3 of 3 turns" in command("audit", "mined.jsonl").stdout


@pytest.mark.parametrize(
    ("listing", "loop"),
    [
        (lambda ids: {"hits": [{"id": id} for id in (*ids, "spare")]}, "the first 2 of search.hits"),
        (lambda ids: {"hits": {f"key {id}": {"id": id} for id in ids}}, "search.hits"),
    ],
)
def test_a_loop_may_take_the_first_few_of_a_list_or_the_values_of_an_object(listing, loop, command):
    def searches(word):
        ids = [f"{word}-1", f"{word}-2"]
        return conversation(word, ("search", {"for": word}, listing(ids)), *(("read", {"id": id}, "") for id in ids))

    report = audit(command, [*map(searches, "abc")], [searches("d")])
    assert report["recurring"][0]["loops"] == [f"read for each of {loop}"]
    assert [replay["reproduced"] for replay in report["replays"].values()] == [1]


def test_what_takes_judgement_gets_no_program(command):
    def looks(order):
        return "look_up", {"order": order}, {"euros": 20}

    rows = [conversation(f"Order {n}", looks(n), ("refund", {"order": n}, None)) for n in "abc"]
    rows += [conversation(f"Order {n}", looks(n)) for n in "defg"]
    rows += [conversation("Write", ("read", {}, n), ("mail", {"text": f"Dear {n}"}, None)) for n in ("Ada", "Bo", "Cy")]
    assert {each["tools"][1]: (each["program"], each["obstacle"]) for each in audit(command, rows)["recurring"]} == {
        "refund": (None, "the model chooses to go on to refund: it did in only 3 of 7 turns"),
        "mail": (None, "in 3 of 3 turns, the model worked out mail.text from what it had read"),
    }


def test_calls_count_as_a_batch_only_if_the_model_could_have_named_them_beforehand(command):
    def reads(*names):
        return [("read", {"file": name}, "text") for name in names]

    listed = conversation("List", ("ls", {}, ["one", "two", "three"]))["messages"]
    searching = {"messages": listed + conversation("Find it", *reads("one", "two"))["messages"][1:]}
    named = [conversation(f"Read {a} and {b}", *reads(a, b)) for a, b in ("ab", "cd", "ef")]
    [replay] = audit(command, named, [*named[:1], searching, conversation("Read a", *reads("a", "z"))])[
        "replays"
    ].values()
    assert (replay["turns"], replay["reproduced"], len(replay["differences"])) == (3, 1, 2)


def test_the_routine_of_the_recorded_episodes_is_found_in_one_trial_and_holds_in_the_other(command):
    episodes = [json.loads(line) for line in (shared_data("recorded") / "episodes.jsonl").read_text().splitlines()]
    report = audit(command, *([each for each in episodes if each["trial"] == trial] for trial in (0, 1)))
    first = report["recurring"][0]
    assert first["loops"] == ["get_reservation_details for each of get_user_details.reservations"]
    assert report["replays"][first["id"]]["reproduced"] == 8
    assert report["saving"]["model_calls"] == 62 and report["replayed"]["model_calls"] == 587


class Customer(TypedDict):
    name: str
    orders: list[str]


class Shop:
    """Its agent looks a customer up, and then acts on each of their orders."""

    def __init__(self, result_type=Any, action="track", at_most=None):
        self.action, self.at_most, self.written_by_a_model = action, at_most, False

        @tool(effect="none")
        async def customer(name: str) -> result_type:
            return {"name": name, f"secret-{name}": 1234567, "orders": [f"{name}-{n}" for n in range(len(name) - 7)]}

        @tool(effect="none")
        async def track(order: str, desk: Literal["secret-desk", "front"]) -> str:
            return f"{order} is on its way"

        @tool
        async def cancel(order: str, desk: str) -> None: ...

        self.kernel = kernel_with(customer, track, cancel, config=scripted(self.model))

    def model(self, request):
        self.written_by_a_model |= request.isolated
        results = [b.content for message in request.messages for b in message.content if isinstance(b, ToolResult)]
        if not results:
            return [ToolCall("", "customer", {"name": request.messages[0].text})]
        left = json.loads(results[0])["orders"][len(results) - 1 : self.at_most]
        return [ToolCall("", self.action, {"order": left[0], "desk": "secret-desk"})] if left else "Done."

    async def compile(self, *scopes):
        turns = []
        for name, scope in zip(("secret-al", "secret-bea", "secret-cy"), scopes, strict=True):
            turns += await self.kernel.history((await self.kernel.run("agent:default", name, scope=scope)).session)
        found = self.kernel.mounts.services(Compiler)["compiler"].recurring(turns, self.kernel.mounts)[0]
        return found, await self.kernel.run("compiler.compile", {"recurrence": found.id})


@pytest.mark.parametrize(("result_type", "scopes"), [(Any, "abc"), (Customer, "aaa")])
async def test_scoped_turns_give_their_shape_and_none_of_their_data(result_type, scopes):
    shop = Shop(result_type)
    async with shop.kernel as kernel:
        found, ending = await shop.compile(*scopes)
        assert isinstance(ending, Committed) and len(ending.result["compiled"]["cases"]) == 3
        shared = json.dumps([ending.result, found.program, await kernel.scan("compiler")])
        assert "secret" not in shared and "1234567" not in shared and not shop.written_by_a_model
        await until(lambda: f"compiled:sequence_{found.id}" in kernel.mounts.tools)
        tracked = await call(kernel, f"sequence_{found.id}", name="newcomer", desk="front")
        assert tracked == ["newcomer-0 is on its way"]


async def test_a_key_that_only_one_scope_has_shown_may_be_its_data():
    shop = Shop()
    async with shop.kernel:
        found, ending = await shop.compile(*"aaa")
    assert found.program is None and "A model is shown only turns that have no scope" in ending.error


@pytest.mark.parametrize(("action", "is_written"), [("track", True), ("cancel", False)])
async def test_a_loop_may_read_more_than_the_model_did_and_never_do_more(action, is_written):
    shop = Shop(action=action, at_most=2)
    async with shop.kernel:
        found, _ = await shop.compile(*"abc")
    assert bool(found.program) == is_written and (is_written or "stopped before the end" in found.obstacle)
