"""Keeps a conversation within its budget: old results become handles, and then old turns become a summary."""

from quiesce import provide, settings
from quiesce.contracts.compaction import Compactor, Evictor
from quiesce.contracts.tools import Pager

from ._compactor import Limits, StagedCompactor


@settings
class Settings(Limits):
    pass


@provide
def compactor(own: Settings, pager: Pager | None, evictors: list[Evictor]) -> Compactor:
    return StagedCompactor(own, pager, evictors)
