"""What a driver offers when its workers may be on different machines. Ask for `Network | None`."""

from quiesce.drivers import EXPIRY, Network

__all__ = ["EXPIRY", "Network"]
