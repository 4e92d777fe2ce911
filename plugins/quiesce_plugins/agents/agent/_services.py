"""What the agents of one kernel share."""

from collections.abc import Mapping
from typing import NamedTuple

from quiesce import Kernel
from quiesce.contracts.agent import Agent, Interjector
from quiesce.contracts.compaction import Compactor
from quiesce.contracts.prefetch import Prefetcher
from quiesce.contracts.tools import Catalogue, Curator, Lenience, Pager, Schemas

from ._history import Histories


class Services(NamedTuple):
    catalogue: Catalogue
    schemas: Schemas
    lenience: Lenience | None
    pager: Pager | None
    histories: Histories
    interjectors: list[Interjector]
    curator: Curator | None
    compactor: Compactor | None
    prefetcher: Prefetcher | None
    agents: Mapping[str, Agent]
    kernel: Kernel
