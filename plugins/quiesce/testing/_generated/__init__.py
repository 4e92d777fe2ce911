"""Generated applications, which use the bundled plugins together. A seed chooses a few parts, and their settings.

To bring a feature in, write a `Part` and add it to `PARTS`. It adds its settings to the config, mounts what it needs,
and marks methods with `@operation`, for what a job can do, and with `@action`, for what can be done between two
commits. Cancels, deletions, erasures, moves, deploys and crashes then meet it with no more code.
"""

from random import Random
from typing import Any

from quiesce import Config

from .._application import Application
from .._inside import installed_plugins
from .._mishaps import Mishaps
from .._outsiders import Deploys
from .._stories import Stories
from .._story import LEASE
from .._trouble import Crashes, Time
from ._brokers import Brokers
from ._children import Families
from ._client_tools import ClientTools
from ._conversations import Talk
from ._deploys import CheckedDeploys
from ._encryption import Encryption
from ._erasure import Erasure
from ._filters import Batches, Rules
from ._forks import Forks
from ._jobs import Jobs, Part, Program
from ._limits import Budgets, Limits
from ._model_batches import ModelBatches
from ._moves import Moves
from ._prefetching import Prefetching
from ._retention import Retention
from ._rows import Rows
from ._stopping import Stopping
from ._transactions import AppTransactions
from ._waits import Approvals, Timers

PARTS: list[type[Part]] = [
    Approvals, Batches, Budgets, CheckedDeploys, Erasure, Families, Limits, Moves, Retention, Rows, Rules, Stopping,
    Talk, Timers, Brokers, AppTransactions, Prefetching, ModelBatches, Forks, ClientTools,
]  # fmt: skip
# These work on each other's data, and by chance alone would seldom meet.
_PARTNERS: dict[type[Part], list[type[Part]]] = {Retention: [Talk, Families], Talk: [Retention, Families, Stopping]}
_ENCRYPTED = 0.15  # of the applications. It is beneath every part, so it takes no other's place.
_ON_DISK = 0.1  # of the applications that erase


def build(seed: int, kinds: list[type[Part]] | None = None) -> Application:
    """With few parts in an application, each meets the others more often."""
    chance = Random(f"application {seed}")
    chosen = chance.sample(PARTS, chance.randint(2, 6))
    for kind in (Families, Stopping):  # most other parts have something to get wrong with these
        if kind not in chosen and chance.random() < 0.4:
            chosen.append(kind)
    for part_kind in list(chosen):
        chosen += [each for each in _PARTNERS.get(part_kind, ()) if each not in chosen and chance.random() < 0.5]
    parts = [Jobs(), *(kind() for kind in kinds or chosen)]
    if not kinds and Random(f"encryption {seed}").random() < _ENCRYPTED:
        parts.append(Encryption())
    worker = {"lease": LEASE, "backoff": 0.05, "concurrency": chance.choice([4, 128, 128])}
    config: dict[str, Any] = {"worker": worker}
    for part in parts:
        part.configure(config, chance)
    needed = {"errors", *(name for part in parts for name in part.needs)}
    config["disabled"] = sorted(installed_plugins().keys() - needed)
    features = [
        *parts,
        *(each for part in parts for each in part.helpers),
        Time(),
        Mishaps({}, hang=3.0),
        Deploys(None),
    ]
    if chance.random() < 0.6:
        features.append(Crashes())
    return Application(
        Config(config),
        [Program(parts)],
        features,
        workers=chance.choice([1, 2, 2, 3]),
        lag=chance.choice([0, 0, 0.002]),
        on_disk=any(isinstance(part, Erasure) for part in parts) and chance.random() < _ON_DISK,
        writable=None,
        is_finite=True,
    )


def generated_applications(kinds: list[type[Part]] | None = None) -> Stories:
    """`kinds` replaces the parts that each seed would choose."""
    return Stories(lambda seed: build(seed, kinds), (40, 120))
