"""The two ports, for those who write a driver. The entry-point group `quiesce.drivers` maps a URL scheme to one."""

from .._storage._bus import Bus, Driver
from .._storage._ledger import Batch, Claim, Lease, Ledger, Record, Stored, Wake
from .._storage._paging import Span
from .._values._errors import Conflict
from ._network import EXPIRY, Network

__all__ = [
    "EXPIRY", "Batch", "Bus", "Claim", "Conflict", "Driver", "Lease", "Ledger", "Network", "Record", "Span",
    "Stored", "Wake",
]  # fmt: skip
