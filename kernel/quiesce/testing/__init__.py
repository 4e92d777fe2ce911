"""The test kit. It needs the extra `testing`, and nothing else in quiesce imports it."""

import pytest

pytest.register_assert_rewrite(__name__ + "._contract")

from ._contract import DriverContract, OpenDriver  # noqa: E402
from ._faults import FaultyLink  # noqa: E402
from ._virtual_time import VirtualTimeLoop  # noqa: E402

__all__ = ["DriverContract", "FaultyLink", "OpenDriver", "VirtualTimeLoop"]
