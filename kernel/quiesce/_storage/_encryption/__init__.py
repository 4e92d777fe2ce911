"""Encryption at rest, as a wrapper around any driver. Nothing imports this unless a key is set.

`_master_keys` reads the operator's keys. They wrap the data keys of a `_keyring`, which the ledger itself keeps, so a
rotation rewrites one key and no record. `_ports` seals and opens all that passes, and `_encryption` joins these.
"""

from ._encryption import Encryption, encrypted
from ._keyring import Keyring, Unsealable, WrappedKeys
from ._master_keys import MasterKeys, new_key

__all__ = ["Encryption", "Keyring", "MasterKeys", "Unsealable", "WrappedKeys", "encrypted", "new_key"]
