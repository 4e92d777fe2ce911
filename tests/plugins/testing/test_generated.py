"""The bundled plugins hold together in generated applications, and each check catches a bug that is planted for it."""

import re

import msgspec
import pytest

from quiesce import Turn
from quiesce._edge import _commit
from quiesce._storage import _outbox, _session
from quiesce._triggers import _intake
from quiesce.admin import _erasure, _expiry, _export, _rehearsal, _sessions
from quiesce.drivers.sqlite import SqliteLedger
from quiesce.shared.client_calls import ClientCalls
from quiesce.testing import _generated
from quiesce.testing._generated import PARTS, generated_applications
from quiesce.testing._generated._encryption import Encryption
from quiesce.testing._plans import Plan, draw_plan
from quiesce_plugins.agents.agent import _effects_made
from quiesce_plugins.context.prefetch import _prefetcher
from quiesce_plugins.control.limits import _queues
from quiesce_plugins.models.batches import _following
from quiesce_plugins.ops.retention import _sweep
from quiesce_plugins.sources.brokers import _sink, _source
from quiesce_plugins.tools.stores import _finding
from tests.kernel.testing.test_invariants import plant, spare_the_children


def play(parts, seed, only=None):
    scenario = generated_applications(parts)
    steps = [step for step in draw_plan(scenario, seed).steps if only is None or step.action in only]
    return scenario.play(Plan(seed, tuple(steps[:40])))


@pytest.mark.parametrize("seed", range(4))
def test_an_application_with_half_of_the_parts_breaks_nothing(seed):
    outcome = play(PARTS[seed % 2 :: 2], seed)
    assert outcome.failure is None and outcome.turns > 10


@pytest.mark.parametrize("half", range(2))
def test_encryption_with_rotations_breaks_nothing(half):
    outcome = play([Encryption, *PARTS[half::2]], 10 + half)
    assert outcome.failure is None and outcome.turns > 10
    assert any("the key is rotated" in line for line in outcome.story)


# Each bug is a function of the product, written wrongly. `real` is the one that it replaces.


async def lose_a_row(real, self):
    return dict(list((await real(self)).items())[1:])


async def lose_the_ties_of_later_pages(real, self):
    rows = await real(self)
    after = self._query.after
    return {key: row for key, row in rows.items() if not after or self._code_of(row) != self._cursor_code()}


async def delete_without_undoing(real, kernel, session, undo):
    return _sessions.Family([], [session])


async def tell_no_parent(real, self, turn, batch):
    if turn.status == "cancelled":
        batch.wakes.clear()
    await real(self, turn, batch)


async def keep_the_events(real, runtime, belongs, known):
    return []


async def scrub_nothing(real, self):
    pass


def forget_the_priority(real, self, session, delivery):
    real(self, session, msgspec.structs.replace(delivery, priority=0))


async def forget_the_journals(real, self, log, value):
    if not value.startswith(b'{"type":"progress"'):
        await real(self, log, value)


async def keep_the_permit(real, self, names, id, spent):
    pass


async def pass_everything(real, *args):
    return "follows", ""


async def remove_whatever_is_old(real, self, status, before, **options):
    if (status.time or 0) < min(before.values()):
        await _sessions.empty(self._kernel._runtime, status.name)
    return {}


async def need_nothing(real, runtime, session):
    return False


async def keep_the_children(real, kernel, session, undo):
    family = await real(kernel, session, undo)
    return _sessions.Family(family.unfinished, [session])


async def keep_the_repeats(real, runtime, arrivals):
    return arrivals


def lose_the_last_of_a_batch(real, self, arrivals):
    return real(self, arrivals[:-1])


def hold_none_back(real, self, arrivals):
    return arrivals, []


def pass_over_a_failure(real, request, failure):
    real(request, None)


async def move_only_events(real, runtime, batch, posted):
    if posted.startswith(b"[null"):
        await real(runtime, batch, posted)


async def move_the_last_first(real, runtime, batch, posted):
    await real(runtime, batch, posted)
    batch.appends.reverse()


async def see_no_repeat(real, runtime, batch, id, receipt):
    return True


def let_it_act(real, self):
    pass


def take_it_for_declared(real, rule, offers):
    return True


async def submit_again(real, self, batch, others):
    await self._api.find(batch.name, "", len(batch.members), others)
    await self._stored.remove(batch)


async def keep_the_record(real, self, batch):
    pass


def know_no_effect(real, self, index):
    return False


async def let_the_last_result_win(real, self, waiting, content, *, is_error):
    await self._kernel.put(self._open_key(waiting), waiting)
    return await real(self, waiting, content, is_error=is_error)


def pass_no_trace_on(real, headers, turn):
    return {}


PLANTED = {
    "a map leaves the trace": ("traced", "Families", [(_commit, "passed_on", pass_no_trace_on)]),
    "a second tab's result counts": (
        "client results",
        "ClientTools",
        [(ClientCalls, "give_result", let_the_last_result_win)],
    ),
    "a fork forgets effects": ("forks repeat nothing", "Forks", [(_effects_made.Made, "is_effect", know_no_effect)]),
    "a read ahead writes": ("reads only", "Prefetching", [(Turn, "only_read", let_it_act)]),
    "a scope's key is learnt": ("shapes only", "Prefetching", [(_prefetcher, "_is_declared", take_it_for_declared)]),
    "a batch in doubt is sent again": ("paid once", "ModelBatches", [(_following.Follower, "_find", submit_again)]),
    "a batch is never closed": ("tidied", "ModelBatches", [(_following.Follower, "_close", keep_the_record)]),
    "the outbox loses": ("posted", "AppTransactions", [(_outbox, "_add", move_only_events)]),
    "the outbox reorders": ("posted in order", "AppTransactions", [(_outbox, "_add", move_the_last_first)]),
    "the outbox repeats": ("posted", "AppTransactions", [(_outbox, "_is_first", see_no_repeat)]),
    "a source repeats": ("sources", "Brokers", [(_intake, "_without_repeats", keep_the_repeats)]),
    "a source loses": ("sources", "Brokers", [(_source.Source, "_put_in_order", lose_the_last_of_a_batch)]),
    "a source ignores its order": ("sources", "Brokers", [(_source.Source, "_put_in_order", hold_none_back)]),
    "a sink loses": ("sinks", "Brokers", [(_sink, "_answer", pass_over_a_failure)]),
    "a query loses a row": ("queries", "Rows", [(_finding.IndexSearch, "rows", lose_a_row)]),
    "pages lose ties": ("pages", "Rows", [(_finding.IndexSearch, "rows", lose_the_ties_of_later_pages)]),
    "a cancel spares children": ("stopped", "Stopping Families", [(_commit, "cancel_family", spare_the_children)]),
    "a deletion undoes nothing": (
        "undone after a deletion",
        "Stopping",
        [(_sessions, "_stop_family", delete_without_undoing)],
    ),
    "a deletion keeps children": ("deleted", "Stopping Families", [(_sessions, "_stop_family", keep_the_children)]),
    "a cancel leaves a parent waiting": (
        "a session can never finish",
        "Stopping Families",
        [(_session.Session, "end_turn", tell_no_parent)],
    ),
    "an erasure keeps events": ("erased", "Erasure", [(_erasure, "_drop_events", keep_the_events)]),
    "an erasure leaves bytes on disk": ("erased from files", "Erasure", [(SqliteLedger, "scrub", scrub_nothing)]),
    "a move forgets priorities": ("moved in order", "Moves", [(_export._Writer, "_note_queued", forget_the_priority)]),
    "a move forgets waits": ("moved", "Moves", [(_export._Writer, "_append", forget_the_journals)]),
    "a free permit is not handed on": ("permits", "Limits", [(_queues.Queues, "give_back", keep_the_permit)]),
    "deploy check passes anything": (
        "a session can never finish|a dead letter of .*",
        "CheckedDeploys",
        [(_rehearsal, "_judge", pass_everything)],
    ),
    "retention cuts the way to a job": ("retained", "Retention Families", [(_expiry, "is_needed", need_nothing)]),
    "retention removes a live session": (
        "retained",
        "Retention",
        [(_sweep.Retention, "_expire", remove_whatever_is_old)],
    ),
}
# To save time, the plans keep only the steps that the planted bugs need.
STEPS = {"submit", "pause", "rest", "cancel", "delete", "erase", "move", "deploy", "send_an_errand", "grow_old"}
STEPS |= {"take_stock", "send_to_the_broker", "upset_the_broker", "post", "end_a_transaction"}
STEPS |= {"settle_a_bill", "fork_at_a_step", "open_a_page", "answer_from_two_tabs"}


@pytest.mark.parametrize("name", PLANTED)
def test_a_check_catches_its_planted_bug(name, monkeypatch):
    check, parts, bugs = PLANTED[name]
    for bug in bugs:
        plant(monkeypatch, *bug)
    monkeypatch.setattr(_generated, "_ON_DISK", float("disk" in name))
    kinds = [kind for kind in PARTS if kind.__name__ in parts.split()]
    for seed in range(60):
        failure = play(kinds, seed, STEPS).failure
        if failure and re.fullmatch(check, failure.kind):
            return
    pytest.fail("no seed found it")
