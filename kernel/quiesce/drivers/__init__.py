"""The two ports, for those who write a driver. The entry-point group `quiesce.drivers` maps a URL scheme to one."""

from .._bus import Bus, Driver
from .._errors import Conflict
from .._ledger import Batch, Lease, Ledger, Record, Stored, Wake

__all__ = ["Batch", "Bus", "Conflict", "Driver", "Lease", "Ledger", "Record", "Stored", "Wake"]
