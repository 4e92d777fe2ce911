"""The test kit. It needs the extra `testing`, and nothing else in quiesce imports it."""
# ruff: noqa: E402

import pytest

pytest.register_assert_rewrite(__name__ + "._contract", __name__ + "._model_contract")

from ._contract import DriverContract
from ._faults import FaultyLink
from ._invariants import INVARIANTS, Violation
from ._machine import check_invariants
from ._model_contract import ModelContract, OpenModel
from ._simulation import simulate
from ._virtual_time import VirtualTimeLoop

__all__ = [
    "INVARIANTS",
    "DriverContract",
    "FaultyLink",
    "ModelContract",
    "OpenModel",
    "Violation",
    "VirtualTimeLoop",
    "check_invariants",
    "simulate",
]
