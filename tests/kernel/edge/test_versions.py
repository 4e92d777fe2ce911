"""A turn waits, and the code changes under it."""

import pytest

from quiesce import Turn, handler, tool
from tests.kernel.rig import anyio_backend as anyio_backend
from tests.kernel.rig import new_store, running


async def deploy(*versions):
    """Starts a turn on each version of the handler, and ends all on the last. Returns the endings and the calls."""
    store, calls = new_store(), []

    @tool
    async def charge(turn: Turn, amount: int, currency: str = "eur", tags: list[str] = []) -> None:  # noqa: B006
        calls.append((turn.session, "charge"))

    @tool
    async def audit(turn: Turn) -> None:
        calls.append((turn.session, "audit"))

    for number, version in enumerate(versions):
        async with running(handler(name="work")(version), charge, audit, store=store) as kernel:
            await kernel.run("work", session=str(number), id="m")
            if version is versions[-1]:
                await kernel.put("go", True)
                sessions = [*map(str, range(len(versions)))]
                endings = [await kernel.run("work", session=name, id="m", through_waits=True) for name in sessions]
    return endings, [[call for session, call in calls if session == name] for name in sessions]


def charging(**args):
    async def work(turn: Turn):
        await turn.call("charge", args)
        await turn.wait("go")

    return work


@pytest.mark.parametrize(
    ("old", "new"), [({}, {"currency": "eur"}), ({"currency": "eur"}, {}), ({"tags": []}, {"currency": "eur"})]
)
async def test_a_default_that_is_written_out_or_left_out_is_the_same_call(old, new):
    endings, calls = await deploy(charging(amount=5, **old), charging(amount=5, **new))
    assert endings[0].result is None and calls == [["charge"], ["charge"]]


async def test_a_step_behind_a_version_runs_only_in_turns_that_had_not_passed_it():
    def changed(latest):
        async def work(turn: Turn):
            for _ in range(early := turn.version("audit", latest)):
                await turn.call("audit")
            await turn.call("charge", {"amount": 5})
            await turn.wait("go")
            return early, turn.version("later"), turn.version("audit", latest)

        return work

    endings, calls = await deploy(charging(amount=5), changed(1), changed(2))
    assert [ending.result for ending in endings] == [[0, 1, 0], [1, 1, 1], [2, 1, 2]]
    assert calls == [["charge"], ["audit", "charge"], ["audit", "audit", "charge"]]


async def with_a_new_step(turn: Turn):
    await turn.call("audit")
    await charging(amount=5, currency="usd")(turn)


async def without_the_step(turn: Turn):
    await turn.wait("go")


@pytest.mark.parametrize(
    ("new", "said"),
    [
        (with_a_new_step, 'makes a new call to "audit", where it used to call "charge"'),
        (without_the_step, 'did not repeat its earlier call to "charge"'),
        (charging(amount=6, currency="usd"), 'call to "charge" in the arguments: amount was 5, and is now 6.'),
        (charging(amount=5, currency="gbp"), 'currency has changed, and is now "gbp"'),
        (charging(amount=5, tags=["a"]), 'currency is gone; tags is new, and is ["a"]'),
    ],
)
async def test_a_divergence_names_the_call_that_differs_and_how(new, said):
    endings, calls = await deploy(charging(amount=5, currency="usd"), new)
    assert said in endings[0].error and calls[0] == ["charge"]
