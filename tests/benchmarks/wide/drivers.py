"""Each driver is given a new folder, and yields the `url` of an empty ledger."""

from contextlib import contextmanager

from tests.nats_servers import Server


@contextmanager
def sqlite(folder):
    yield f"sqlite:///{folder}/state.db"


@contextmanager
def nats(folder):
    with Server(folder / "nats", jetstream="sync_interval: always") as server:
        yield server.url


DRIVERS = {"sqlite": sqlite, "nats": nats}
